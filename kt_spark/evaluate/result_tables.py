"""The evaluate stage: `predictions` in, every table of results out."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd

from kt_core.settings import Evaluation
from kt_spark.engine.distributed import Engine
from kt_spark.evaluate import summaries
from kt_spark.evaluate.claims import equivalence, held_to_pooled_auc
from kt_spark.evaluate.estimates import Estimates
from kt_spark.evaluate.estimator import BUCKET_ROWS, Estimator
from kt_spark.evaluate.reported import Reported, group_gaps, scopes, tabulate, top_skills
from kt_spark.evaluate.summaries import Tables
from kt_spark.evaluate.units import COLD_START, GROUP, OVERALL, EvaluationPlan, Predictions

MIN_GROUP_STUDENTS = 10


def evaluate(
    engine: Engine,
    predictions: Predictions,
    models: Sequence[str],
    settings: Evaluation,
    groups: Sequence[str] = (),
    with_state: Sequence[str] = (),
    with_unknown_folds: Sequence[str] = (),
    bucket_rows: int = BUCKET_ROWS,
) -> tuple[Tables, dict[str, Any]]:
    """The tables by name, and facts for the manifest.

    `with_state` lists the models that give P(mastered), and `with_unknown_folds` those whose predictions were made
    elsewhere, on folds that need not be the run's.
    """
    estimator = Estimator(
        engine, [predictions], EvaluationPlan(models, groups, settings.new_student_responses), bucket_rows
    )
    units = estimator.units
    reported = Reported(units, settings.ranges())
    top = top_skills(units, settings.top_skills)
    scoped = scopes(reported.strata, top)
    by_scope = reported.add_scopes(scoped)
    summary = scoped[scoped["scope"] != "skill"]
    early = summary[summary["opportunities"] == settings.early]
    late = summary[summary["opportunities"] == settings.late].assign(sign=-1)
    lead_change = reported.add(pd.concat([early, late]), ["system", "scope"])
    lead_change = lead_change.assign(early=settings.early, late=settings.late)
    gaps = reported.add(group_gaps(reported.strata, units), ["system", "kind", "group", "versus", "opportunities"])

    summarise = partial(summaries.summarise, models=models, with_state=with_state, settings=settings)
    estimates, block_summaries = estimator.estimate(settings.ranges(), reported.members(), summarise)
    cold = reported.strata[reported.strata["kind"] == COLD_START].rename(columns={"name": "cold_start"})
    cold = cold[["system", "cold_start", "opportunities", "row"]]
    tables = {
        "metrics": tabulate(estimates, by_scope, models),
        "differences": tabulate(estimates, by_scope, models, between_models=True),
        "lead_changes": tabulate(estimates, lead_change, models, between_models=True),
        "cold_starts": tabulate(estimates, cold, models),
        "cold_start_differences": tabulate(estimates, cold, models, between_models=True),
    }
    for name in ("differences", "lead_changes", "cold_start_differences"):
        tables[name] = held_to_pooled_auc(tables[name], with_unknown_folds)
    tables |= summaries.conclude(block_summaries, units)
    tables["equivalence"] = equivalence(tables["differences"], tables["attrition"], top, settings.equivalence_margin)
    group_tables, withheld = _group_tables(estimates, reported.strata, gaps, models)
    n_predictions = int(units.loc[units["kind"] == OVERALL, "predictions"].sum())
    facts = {
        "predictions": n_predictions,
        "top_skills": top.groupby("system")["name"].agg(list).to_dict(),
        "groups_withheld": withheld,
    }
    return tables | group_tables, facts


def _group_tables(
    estimates: Estimates, strata: pd.DataFrame, gaps: pd.DataFrame, models: Sequence[str]
) -> tuple[Tables, dict[str, int]]:
    """An estimate on too few students could point to one of them, so it is left out, name and all."""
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
