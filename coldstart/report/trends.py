"""The table and page of trends across runs."""

from __future__ import annotations

import posixpath
from typing import Any
from urllib.parse import quote

import pandas as pd

from coldstart import console
from coldstart.monitoring.history import History
from coldstart.monitoring.verdicts import TROUBLE
from coldstart.report import charts
from coldstart.report.cells import Estimate, Table
from coldstart.report.exports import to_csv
from coldstart.report.health import health
from coldstart.report.html import Shown, copies_of, render
from coldstart.report.model_names import Palette
from coldstart.run_tables import RunTables
from kt_core.errors import RunFolderError
from kt_core.storage import paths
from kt_core.storage.location import Location
from kt_core.storage.run_folder import require_writable

_NEEDS_A_LOOK = (*TROUBLE, "damaged", "unfinished")


def publish_history(history: History, out: str | None = None) -> None:
    rows = history.table()
    dated = rows.assign(date=rows["date"].dt.strftime("%Y-%m-%d %H:%M"))
    console.show_table("AUC within fold over all responses, by run", dated)
    folder = history.folder if out is None else Location.of(out)
    require_writable(folder)
    (folder / paths.HISTORY_PAGE).write_text(_page(history, rows, folder))
    (folder / paths.HISTORY_TABLE).write_text(to_csv(dated))
    console.show(f"\nPage: {folder / paths.HISTORY_PAGE}")
    if history.problems:
        raise RunFolderError("\n".join(["The history leaves out what cannot be read:", *history.problems]))


def _page(history: History, rows: pd.DataFrame, folder: Location) -> str:
    scored = rows.dropna(subset="model")
    models = list(scored["model"].unique())
    palette, runs = Palette(models), {history.name_of(run): run for run in history.runs}
    trouble = rows[rows["health"].isin(_NEEDS_A_LOOK)].drop_duplicates("run")
    x = {"type": "temporal", "title": "End of window", "scale": {"type": "utc"}}
    marks = charts.trouble_marks(
        pd.DataFrame({"x": trouble["date"], "run": trouble["run"], "trouble": trouble["health"]}), x
    )
    specs: dict[str, charts.Spec] = {}
    for (system, span), own in scored.groupby(["system", "opportunities"]):
        title = f"{system}: opportunities {span}" if scored["system"].nunique() > 1 else f"Opportunities {span}"
        styles, guide = charts.Styles(palette, models), marks if len(trouble) else None
        specs[f"trend_{len(specs) + 1}"] = charts.curves(
            own.assign(x=own["date"]), styles, title, x, "AUC within fold", guide
        )
    lines = [_line(runs[name], own, palette) for name, own in rows.groupby("run", sort=False)][::-1]
    table = Shown.of(Table("history", "Each run, the latest first", pd.DataFrame(lines)), {}, 1, len(lines))
    return render(
        "history.html",
        table=table,
        latest=lines[0],
        links=[_link(runs[line["run"]], folder) for line in lines],
        is_trouble=[line["verdict"] in _NEEDS_A_LOOK for line in lines],
        charts=specs,
        data={"charts": specs, "copies": copies_of({"history": table})},
        problems=history.problems,
    )


def _line(run: RunTables, rows: pd.DataFrame, palette: Palette) -> dict[str, Any]:
    """With several systems, their estimates are left to the charts."""
    first = rows.iloc[0]
    problems = (
        health(run.gates, len(run.ledger.systems) > 1, palette.titles).problems if first["health"] in TROUBLE else []
    )
    line = {"run": first["run"], "until": f"{first['date']:%Y-%m-%d}", "verdict": first["health"]}
    line |= {
        "why": problems[0].text if problems else "",
        "responses": sum(one.scored for one in run.ledger.systems.values()),
    }
    if rows["system"].nunique() == 1:
        line |= {f"{palette.titles[row.model]} at {row.opportunities}": Estimate.of(row) for row in rows.itertuples()}
    return line


def _link(run: RunTables, folder: Location) -> str | None:
    """To the run's report, which is told the way back."""
    if not run.ledger.finished:
        return None
    there = posixpath.relpath(run.folder.root.path, folder.path)
    back = posixpath.relpath(folder.path, run.folder.root.path)
    return f"./{quote(there)}/{paths.REPORT}#history={quote(f'{quote(back)}/{paths.HISTORY_PAGE}')}"
