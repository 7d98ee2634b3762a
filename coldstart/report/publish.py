"""A run's page, tables and charts, as the contents of their files."""

from collections.abc import Sequence

from coldstart.report.drawing import drawing
from coldstart.report.exports import exported_tables
from coldstart.report.page import render_report
from coldstart.report.skills import skill_table
from coldstart.report.system_charts import charts_of
from coldstart.report.tables import tables_of
from coldstart.report.view import has_too_many_systems_to_draw, views_of
from coldstart.run_tables import RunTables
from kt_core.storage import paths


def report_files(results: RunTables, baseline: RunTables | None, figure_formats: Sequence[str]) -> dict[str, bytes]:
    """By path."""
    views = views_of(results)
    charts = charts_of(views) if figure_formats and not has_too_many_systems_to_draw(results) else {}
    with drawing({name: chart.spec for name, chart in charts.items()}, figure_formats) as drawn:
        tables = [tables_of(view) | {"skills": skill_table(view)} for view in views]
        files = {paths.REPORT: render_report(results, views, tables, baseline).encode()}
        if views:
            files |= {f"tables/{name}": text.encode() for name, text in exported_tables(views, tables).items()}
        return files | {f"figures/{name}": content for name, content in drawn().items()}
