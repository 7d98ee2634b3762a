"""The table and page of trends across runs."""

from __future__ import annotations

from coldstart import console
from coldstart.monitoring.history import History
from coldstart.report import charts
from coldstart.report.exports import to_csv
from coldstart.report.page import render
from coldstart.report.tables import Table
from kt_core.errors import RunFolderError
from kt_core.storage import paths
from kt_core.storage.location import Location
from kt_core.storage.run_folder import require_writable


def publish_history(history: History, out: str | None = None) -> None:
    rows = history.table()
    scored = rows.dropna(subset="model")
    models = list(scored["model"].unique())
    styles = charts.Palette(models).encodings(models)
    x = {"type": "temporal", "title": "End of window", "scale": {"type": "utc"}}
    specs = [
        charts.curves(own.assign(x=own["date"]), styles, f"{system}: opportunities {span}", x, "AUC within fold")
        for (system, span), own in scored.groupby(["system", "opportunities"])
    ]
    shown = rows.assign(date=rows["date"].dt.strftime("%Y-%m-%d %H:%M"))
    table = Table("history", "AUC within fold over all responses, by run", shown)
    data = [{"charts": dict(enumerate(specs))}]
    page = render("history.html", table=table._replace(frame=shown[::-1]), data=data, problems=history.problems)
    console.show_table(table.title, shown)
    folder = history.folder if out is None else Location.of(out)
    require_writable(folder)
    (folder / paths.HISTORY_PAGE).write_text(page)
    (folder / paths.HISTORY_TABLE).write_text(to_csv(shown))
    console.show(f"\nPage: {folder / paths.HISTORY_PAGE}")
    if history.problems:
        raise RunFolderError("\n".join(["The history leaves out what cannot be read:", *history.problems]))
