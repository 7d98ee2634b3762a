"""The evaluate stage: `predictions` in, every table of results out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd

from kt_core.settings import Evaluation
from kt_spark.engine.distributed import Engine
from kt_spark.evaluate import summaries
from kt_spark.evaluate.claims import equivalence, held_to_pooled_auc
from kt_spark.evaluate.estimates import Estimates
from kt_spark.evaluate.estimator import MIN_GROUP_STUDENTS, Estimator
from kt_spark.evaluate.reported import Reported, group_gaps, scopes, tabulate, top_skills
from kt_spark.evaluate.units import COLD_START, GROUP, OVERALL, EvaluationPlan, Predictions

# Each table comes in parts, which are made only as they are asked for.
Tables = dict[str, Iterable[pd.DataFrame]]


def evaluate(
    engine: Engine,
    predictions: Predictions,
    models: Sequence[str],
    settings: Evaluation,
    groups: Sequence[str] = (),
    with_state: Sequence[str] = (),
    with_unknown_folds: Sequence[str] = (),
    bucket_rows: int | None = None,
) -> tuple[Tables, dict[str, Any]]:
    """The tables by name, and facts for the manifest.

    `with_state` lists the models that give P(mastered), and `with_unknown_folds` those whose predictions were made
    elsewhere, on folds that need not be the run's.
    """
    plan = EvaluationPlan(models, groups, settings.new_student_responses, with_state)
    estimator = Estimator(engine, [predictions], plan, bucket_rows)
    units, with_small_groups = estimator.units, estimator.survey.units
    reported = Reported(units, settings.ranges())
    top = top_skills(units, settings.top_skills)
    scoped = scopes(reported.strata, top)
    by_scope = reported.add_scopes(scoped)
    summary = scoped[scoped["scope"] != "skill"]
    early = summary[summary["opportunities"] == settings.early]
    late = summary[summary["opportunities"] == settings.late].assign(sign=-1)
    lead_change = reported.add(pd.concat([early, late]), ["system", "scope"])
    lead_change = lead_change.assign(early=settings.early, late=settings.late)
    gaps = group_gaps(reported.strata, with_small_groups)
    gaps = reported.add(gaps, ["system", "kind", "group", "versus", "opportunities"])

    systems = units.index[units["kind"] == OVERALL].to_numpy()
    summarise = partial(summaries.summarise, plan=plan, systems=systems, settings=settings)
    estimates, sums = estimator.estimate(settings.ranges(), reported.members(), summarise)
    cold = reported.strata[reported.strata["kind"] == COLD_START].rename(columns={"name": "cold_start"})
    cold = cold[["system", "cold_start", "opportunities", "row"]]

    def between_models(labels: pd.DataFrame) -> Iterator[pd.DataFrame]:
        parts = tabulate(estimates, labels, models, between_models=True)
        return (held_to_pooled_auc(part, with_unknown_folds) for part in parts)

    small = summaries.conclude(sums, units, systems)
    leads = pd.concat(between_models(by_scope[by_scope["scope"] != "skill"]), ignore_index=True)
    small["equivalence"] = equivalence(leads, small["attrition"], top, settings.equivalence_margin)
    tables: Tables = {
        "metrics": tabulate(estimates, by_scope, models),
        "differences": between_models(by_scope),
        "lead_changes": between_models(lead_change),
        "cold_starts": tabulate(estimates, cold, models),
        "cold_start_differences": between_models(cold),
        **{name: [table] for name, table in small.items()},
    }
    group_tables, withheld = _group_tables(estimates, reported.strata, gaps, with_small_groups, models)
    facts = {
        "predictions": estimator.survey.n_predictions,
        "top_skills": top.groupby("system")["name"].agg(list).to_dict(),
        "groups_withheld": withheld,
    }
    return tables | group_tables, facts


def _group_tables(
    estimates: Estimates, strata: pd.DataFrame, gaps: pd.DataFrame, units: pd.DataFrame, models: Sequence[str]
) -> tuple[Tables, dict[str, int]]:
    """An estimate on too few students could point to one of them, so it is left out, name and all."""
    n_groups = units.loc[units["kind"].str.startswith(GROUP), "kind"].str.removeprefix(GROUP).value_counts()
    if n_groups.empty:
        return {}, {}
    groups = strata[strata["kind"].str.startswith(GROUP)].rename(columns={"name": "group"})
    groups = groups.assign(column=groups["kind"].str.removeprefix(GROUP))
    large = estimates.students[groups["row"]] >= MIN_GROUP_STUDENTS
    shown = groups.loc[large, ["system", "kind", "column", "group", "opportunities", "row"]]
    n_shown = shown.loc[shown["opportunities"] == "all", "column"].value_counts()
    withheld = {column: n for column, n in n_groups.sub(n_shown, fill_value=0).astype(int).to_dict().items() if n}
    gaps = gaps.merge(shown.drop(columns="row")).merge(shown.drop(columns="row").rename(columns={"group": "versus"}))
    gaps = gaps[["system", "column", "group", "versus", "opportunities", "row"]]
    return {
        "groups": tabulate(estimates, shown.drop(columns="kind"), models),
        "group_gaps": tabulate(estimates, gaps, models, is_contrast=True),
    }, withheld
