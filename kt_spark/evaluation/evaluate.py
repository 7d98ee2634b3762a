"""The evaluate stage: `predictions` in, every table of results out."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd
from pyspark import SparkContext

from kt_core.settings import Evaluation
from kt_spark.evaluation import summaries
from kt_spark.evaluation.claims import equivalence, held_to_pooled_auc
from kt_spark.evaluation.estimates import Estimates
from kt_spark.evaluation.estimator import BUCKET_ROWS, Estimator
from kt_spark.evaluation.figures import Figures, group_gaps, scopes, tabulate, top_skills
from kt_spark.evaluation.summaries import Tables
from kt_spark.evaluation.units import COLD_START, GROUP, OVERALL, Design, Predictions

MIN_GROUP_STUDENTS = 10


def evaluate(
    context: SparkContext,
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
    estimator = Estimator(context, [predictions], Design(models, groups, settings.new_student_responses), bucket_rows)
    units = estimator.units
    figures = Figures(units, settings.ranges())
    top = top_skills(units, settings.top_skills)
    scoped = scopes(figures.strata, top)
    reported = figures.add_scopes(scoped)
    summary = scoped[scoped["scope"] != "skill"]
    early = summary[summary["opportunities"] == settings.early]
    late = summary[summary["opportunities"] == settings.late].assign(sign=-1)
    lead_change = figures.add(pd.concat([early, late]), ["system", "scope"])
    lead_change = lead_change.assign(early=settings.early, late=settings.late)
    gaps = figures.add(group_gaps(figures.strata, units), ["system", "kind", "group", "versus", "opportunities"])

    summarise = partial(summaries.summarise, models=models, with_state=with_state, settings=settings)
    estimates, blocks = estimator.estimate(settings.ranges(), figures.members(), summarise)
    cold = figures.strata[figures.strata["kind"] == COLD_START].rename(columns={"name": "cold_start"})
    cold = cold[["system", "cold_start", "opportunities", "row"]]
    tables = {
        "metrics": tabulate(estimates, reported, models),
        "differences": tabulate(estimates, reported, models, between_models=True),
        "lead_changes": tabulate(estimates, lead_change, models, between_models=True),
        "cold_starts": tabulate(estimates, cold, models),
        "cold_start_differences": tabulate(estimates, cold, models, between_models=True),
    }
    for name in ("differences", "lead_changes", "cold_start_differences"):
        tables[name] = held_to_pooled_auc(tables[name], with_unknown_folds)
    tables |= summaries.conclude(blocks, units)
    tables["equivalence"] = equivalence(tables["differences"], tables["attrition"], top, settings.equivalence_margin)
    group_tables, withheld = _group_tables(estimates, figures.strata, gaps, models)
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
