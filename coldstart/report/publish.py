"""Writing a run's page, tables and figures."""

from coldstart.report.exports import export_tables
from coldstart.report.figures import exporting_figures
from coldstart.report.page import render_report
from coldstart.report.tables import tables_of
from coldstart.report.view import SystemView
from coldstart.results import Results


def write_report(results: Results) -> None:
    root = results.folder.root
    for name in ("tables", "figures"):
        (root / name).remove()
    views = [SystemView(results, system) for system in results.systems]
    with exporting_figures(views, root / "figures"):
        tables = [tables_of(view) for view in views]
        if views:
            export_tables(views, tables, root / "tables")
        (root / "report.html").write_text(render_report(results, views, tables))
