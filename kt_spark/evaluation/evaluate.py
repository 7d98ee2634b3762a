"""The evaluate stage: `predictions` in, every table of results out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pandas as pd
from pyspark.sql import DataFrame

from kt_core.ranges import single_opportunities
from kt_core.settings import Evaluation
from kt_spark.evaluation import summaries
from kt_spark.evaluation.buckets import plan_buckets
from kt_spark.evaluation.claims import equivalence
from kt_spark.evaluation.estimator import BUCKET_ROWS, Estimates, estimate
from kt_spark.evaluation.figures import SCOPE, Figures, group_gaps, scopes, tabulate, top_skills
from kt_spark.evaluation.units import COLD_START, GROUP, by_response, scorable, unit_rows

MIN_GROUP_STUDENTS = 10

Tables = dict[str, pd.DataFrame]


@dataclass(frozen=True)
class Predictions:
    """The table, and the facts about it that spare Spark a pass."""

    frame: DataFrame
    models: Sequence[str]
    groups: Sequence[str] = ()
    has_several_skills: bool = True
    has_gaps: bool = False
    # The models that give P(mastered).
    with_state: Sequence[str] = ()

    def rows(self) -> tuple[DataFrame, DataFrame]:
        """One row per model and (response, skill); and one per model and response."""
        rows = scorable(self.frame, self.models, self.has_gaps)
        return rows, by_response(rows, self.groups, self.has_several_skills)


def evaluate(
    predictions: Predictions, settings: Evaluation, bucket_rows: int = BUCKET_ROWS
) -> tuple[Tables, dict[str, Any]]:
    """The tables by name, and facts for the manifest."""
    models = predictions.models
    rows, responses = predictions.rows()
    last_single = int(max(single_opportunities(settings.ranges()), key=int, default=1))
    phases = list(dict.fromkeys([settings.early, settings.late]))
    jobs: dict[str, Callable[[], pd.DataFrame]] = {
        "mastery": lambda: summaries.mastery(rows, models, settings.mastery_thresholds, predictions.with_state),
        "calibration": lambda: summaries.calibration(responses, models, phases),
        "attrition": lambda: summaries.attrition(rows),
    }
    if len(models) > 1:
        jobs["gap_shares"] = lambda: summaries.gap_shares(responses, models, last_single)
    # A second stream of jobs keeps the cores busy while the driver plans the first.
    beside = ThreadPoolExecutor(1)
    try:
        running = {name: beside.submit(job) for name, job in jobs.items()}
        members = unit_rows(rows, responses, predictions.groups, settings.new_student_responses)
        tables, facts = metric_tables(members, models, settings, bucket_rows)
        return tables | {name: job.result() for name, job in running.items()}, facts
    finally:
        beside.shutdown(wait=False, cancel_futures=True)


def metric_tables(
    members: DataFrame, models: Sequence[str], settings: Evaluation, bucket_rows: int = BUCKET_ROWS
) -> tuple[Tables, dict[str, Any]]:
    units, buckets = plan_buckets(members, len(models), bucket_rows)
    figures = Figures(units, settings.ranges())
    top = top_skills(units, settings.top_skills)
    scoped = scopes(figures.strata, top)
    is_mean = scoped["scope"].isin(["top_skills", "all_skills"])
    labels = [*SCOPE, "opportunities"]
    reported = pd.concat([figures.add(scoped[is_mean], labels), scoped.loc[~is_mean, [*labels, "row"]]])
    summary = scoped[scoped["scope"] != "skill"]
    early = summary[summary["opportunities"] == settings.early]
    late = summary[summary["opportunities"] == settings.late].assign(sign=-1)
    lead_change = figures.add(pd.concat([early, late]), ["system", "scope"])
    lead_change = lead_change.assign(early=settings.early, late=settings.late)
    gaps = figures.add(group_gaps(figures.strata, units), ["system", "kind", "group", "versus", "opportunities"])

    estimates = estimate(members, buckets, settings.ranges(), figures.members())
    cold = figures.strata[figures.strata["kind"] == COLD_START].rename(columns={"name": "cold_start"})
    cold = cold[["system", "cold_start", "opportunities", "row"]]
    tables = {
        "metrics": tabulate(estimates, reported, models),
        "differences": tabulate(estimates, reported, models, between_models=True),
        "lead_changes": tabulate(estimates, lead_change, models, between_models=True),
        "cold_starts": tabulate(estimates, cold, models),
        "cold_start_differences": tabulate(estimates, cold, models, between_models=True),
    }
    tables["equivalence"] = equivalence(tables["differences"], settings.equivalence_margin)
    group_tables, withheld = _group_tables(estimates, figures.strata, gaps, models)
    facts = {"top_skills": top.groupby("system")["name"].agg(list).to_dict(), "groups_withheld": withheld}
    return tables | group_tables, facts


def _group_tables(
    estimates: Estimates, strata: pd.DataFrame, gaps: pd.DataFrame, models: Sequence[str]
) -> tuple[Tables, dict[str, int]]:
    """A figure on too few students could point to one of them, so it is left out, name and all."""
    groups = strata[strata["kind"].str.startswith(GROUP)].rename(columns={"name": "group"})
    if groups.empty:
        return {}, {}
    groups = groups.assign(column=groups["kind"].str.removeprefix(GROUP))
    large = estimates.students[groups["row"]] >= MIN_GROUP_STUDENTS
    withheld = groups[~large & (groups["opportunities"] == "all")]["column"].value_counts().to_dict()
    shown = groups.loc[large, ["system", "kind", "column", "group", "opportunities", "row"]]
    gaps = gaps.merge(shown.drop(columns="row")).merge(shown.drop(columns="row").rename(columns={"group": "versus"}))
    gaps = gaps[["system", "column", "group", "versus", "opportunities", "row"]]
    return {
        "groups": tabulate(estimates, shown.drop(columns="kind"), models),
        "group_gaps": tabulate(estimates, gaps, models, is_contrast=True),
    }, withheld
