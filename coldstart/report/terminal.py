"""Results on standard output."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import pandas as pd

from coldstart.console import show, show_table
from coldstart.report import tables
from coldstart.report.cells import Estimate
from coldstart.report.findings import findings
from coldstart.report.health import gate_table, health
from coldstart.report.study_findings import across_systems
from coldstart.report.view import FINDINGS_METRIC, SystemView, has_too_many_systems_to_draw, views_of
from coldstart.run_tables import RunTables
from kt_core.settings import Evaluation

if TYPE_CHECKING:
    from coldstart.monitoring.compare import Comparison

_WIDTH = 100
_ROWS_SHOWN = 20


def show_results(results: RunTables) -> None:
    views = views_of(results)
    are_many = has_too_many_systems_to_draw(results)
    if not are_many:
        for view in views:
            if len(views) > 1:
                show(f"\n=== {view.system} ===")
            _show_system(view)
    if len(views) > 1:
        side_by_side = tables.across_systems(views)
        show_table(side_by_side.title, side_by_side.frame)
        show("\n" + textwrap.fill(across_systems(views), _WIDTH))
    if are_many:
        show("\nEach system's findings and charts are in the report. For files in figures/, raise max_systems_drawn.")
    verdicts = results.gates
    if verdicts["gates"]:
        show_table("Gates", gate_table(verdicts["gates"]).head(_ROWS_SHOWN))
    _show_drops(pd.DataFrame(verdicts["skills_that_dropped"]))
    state = health(verdicts, len(results.ledger.systems) > 1, {})
    if state.headline:
        lines = [state.headline, *(f"- {problem.text} {problem.advice}" for problem in state.problems), state.checked]
        show("\n" + "\n".join(filter(None, lines)))
    show(f"\nReport: {results.folder.root / 'report.html'}")


def _show_system(view: SystemView) -> None:
    for table in (build(view) for build in (*tables.PAPER, tables.overall)):
        if "model" in table.frame and "skill" in table.frame:
            means = table.frame.head(len(view.models)).drop(columns="skill")
            show_table(f"{table.title}: mean of these skills", means.map(_without_interval))
        else:
            show_table(table.title, table.frame)
    for finding in findings(view):
        show("\n" + textwrap.fill(str(finding), _WIDTH))


def _without_interval(cell: Any) -> Any:
    return cell.value if isinstance(cell, Estimate) else cell


def _show_drops(dropped: pd.DataFrame) -> None:
    if len(dropped):
        show_table("Skills whose AUC within fold clearly fell", dropped.head(_ROWS_SHOWN))


def show_comparison(comparison: Comparison, settings: Evaluation) -> None:
    changes = comparison.changes
    rows = changes[(changes["scope"] == "overall") & changes["metric"].isin([FINDINGS_METRIC, "rmse"])]
    rows = rows[rows["opportunities"].isin(["1", settings.early, settings.late, "all"])].sort_values(
        "metric", kind="stable"
    )
    pairing = "paired by student" if comparison.is_paired else "not paired, since a run was pruned"
    show_table(
        f"Changes over all responses, {pairing}",
        rows[["system", "model", "metric", "opportunities", "before", "after"]].assign(
            change=[Estimate.of(row) for row in rows.itertuples()]
        ),
    )
    _show_drops(comparison.skills_that_dropped)
    show_table("Shifts in the data", comparison.shifts)
    drift = comparison.drift.assign(size=comparison.drift["change"].abs()).sort_values("size")
    if len(drift):
        summary = drift.groupby(["system", "model", "parameter"], as_index=False).agg(
            median_change=("change", "median"), largest_change=("change", "last"), on_skill=("skill", "last")
        )
        show_table("Parameter drift", summary)
    show("\nWhat differs\n" + "\n".join(f"- {line}" for line in comparison.differences or ["nothing"]))
