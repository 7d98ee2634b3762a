"""The evaluate stage: `predictions` in, every table of results out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd
import pyarrow as pa

from kt_core.settings import Evaluation
from kt_spark.engine.distributed import Engine
from kt_spark.evaluate import summaries
from kt_spark.evaluate.across_systems import across_systems
from kt_spark.evaluate.claims import equivalence, held_to_pooled_auc, tested_differences, tested_gaps
from kt_spark.evaluate.estimates import Estimates
from kt_spark.evaluate.estimator import MIN_GROUP_STUDENTS, Estimator
from kt_spark.evaluate.repeats import mean_over_repeats
from kt_spark.evaluate.reported import Reported, group_gaps, scopes, tabulate, top_skills
from kt_spark.evaluate.units import COLD_START, GROUP, OVERALL, EvaluationPlan, Predictions

# Each table comes in parts, which are made only as they are asked for.
Tables = dict[str, Iterable[pd.DataFrame]]
# The rows of `differences` that are not of single skills. They are few enough to hold whole, and are not stored apart.
_LEADS = "leads"


def evaluate(
    engine: Engine,
    predictions: Predictions,
    models: Sequence[str],
    settings: Evaluation,
    groups: Sequence[str] = (),
    with_state: Sequence[str] = (),
    with_unknown_folds: Sequence[str] = (),
    bucket_rows: int | None = None,
    is_clustered: bool = False,
    other_repeats: Sequence[Callable[[str], pa.Table]] = (),
) -> tuple[Tables, dict[str, Any]]:
    """The tables by name, and facts for the manifest.

    `with_state` lists the models that give P(mastered), and `with_unknown_folds` those whose predictions were made
    elsewhere, on folds that need not be the run's. Each of `other_repeats` gives that repeat's table of a name.
    """
    stay_until = settings.last_opportunity
    plan = EvaluationPlan(models, groups, settings.new_student_responses, with_state, stay_until, is_clustered)
    estimator = Estimator(engine, [predictions], plan, bucket_rows)
    top = top_skills(estimator.units, settings.top_skills)
    tables, withheld = _estimated(estimator, plan, top, settings)
    if other_repeats:
        tables["metrics"] = list(tables["metrics"])
        each = [pd.concat(tables["metrics"]), *(read("metrics").to_pandas() for read in other_repeats)]
        tables = {name: _over_repeats(name, parts, other_repeats) for name, parts in tables.items()}
        tables["repeats"] = [one[one["scope"] != "skill"].assign(repeat=k + 1) for k, one in enumerate(each)]
    facts = {
        "predictions": estimator.survey.n_predictions,
        "top_skills": top.groupby("system")["name"].agg(list).to_dict(),
        "groups_withheld": withheld,
    }
    return _with_claims(tables, top, settings, with_unknown_folds), facts


def _estimated(
    estimator: Estimator, plan: EvaluationPlan, top: pd.DataFrame, settings: Evaluation
) -> tuple[Tables, dict[str, int]]:
    """The tables of one cross-validation, and how many groups of each column were withheld."""
    units, with_small_groups, models = estimator.units, estimator.survey.units, plan.models
    reported = Reported(units, settings.ranges(), with_stayers=True)
    by_scope, lead_change = _add_scopes(reported, scopes(reported.strata, top), settings)
    stayers, stayer_lead_change = _add_scopes(reported, scopes(reported.strata_of_stayers, top), settings)
    gaps = group_gaps(reported.strata, with_small_groups)
    gaps = reported.add(gaps, ["system", "kind", "group", "versus", "opportunities"])
    cold = reported.strata[reported.strata["kind"] == COLD_START].rename(columns={"name": "cold_start"})
    cold = cold[["system", "cold_start", "opportunities", "row"]]

    systems = units.index[units["kind"] == OVERALL].to_numpy()
    summarise = partial(summaries.summarise, plan=plan, systems=systems, settings=settings)
    estimates, sums = estimator.estimate(settings.ranges(), reported.members(), summarise)
    of_models = {"metrics": by_scope, "stayers": stayers, "cold_starts": cold}
    of_pairs = {
        "differences": by_scope,
        _LEADS: by_scope[by_scope["scope"] != "skill"],
        "lead_changes": lead_change,
        "stayer_differences": stayers[stayers["scope"] != "skill"],
        "stayer_lead_changes": stayer_lead_change,
        "cold_start_differences": cold,
    }
    group_tables, withheld = _group_tables(estimates, reported.strata, gaps, with_small_groups, models)
    return {
        **{name: tabulate(estimates, labels, models) for name, labels in of_models.items()},
        **{name: tabulate(estimates, labels, models, between_models=True) for name, labels in of_pairs.items()},
        **{name: [table] for name, table in summaries.conclude(sums, units, systems, models).items()},
        **group_tables,
    }, withheld


def _add_scopes(reported: Reported, scoped: pd.DataFrame, settings: Evaluation) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The labels of each scope's estimates, and of its early estimate less its late one."""
    summary = scoped[scoped["scope"] != "skill"]
    early = summary[summary["opportunities"] == settings.early]
    late = summary[summary["opportunities"] == settings.late].assign(sign=-1)
    by_scope, change = reported.add_scopes(scoped), reported.add(pd.concat([early, late]), ["system", "scope"])
    return by_scope, change.assign(early=settings.early, late=settings.late)


def _over_repeats(
    name: str, parts: Iterable[pd.DataFrame], others: Sequence[Callable[[str], pa.Table]]
) -> Iterator[pd.DataFrame]:
    stored_as = "differences" if name == _LEADS else name
    tables = [read(stored_as).to_pandas() for read in others]
    if name == _LEADS:
        tables = [table[table["scope"] != "skill"] for table in tables]
    yield mean_over_repeats(stored_as, [pd.concat(parts), *tables])


def _with_claims(tables: Tables, top: pd.DataFrame, settings: Evaluation, with_unknown_folds: Sequence[str]) -> Tables:
    widened = partial(held_to_pooled_auc, with_unknown_folds=with_unknown_folds)
    for name in (_LEADS, "lead_changes", "stayer_differences", "stayer_lead_changes", "cold_start_differences"):
        tables[name] = map(widened, tables[name])
    leads, changes, attrition = (pd.concat(tables.pop(name)) for name in (_LEADS, "lead_changes", "attrition"))
    tables |= {
        "differences": (tested_differences(part, with_unknown_folds) for part in tables["differences"]),
        "lead_changes": [changes],
        "attrition": [attrition],
        "equivalence": [equivalence(leads.reset_index(drop=True), attrition, top, settings.equivalence_margin)],
    }
    if "group_gaps" in tables:
        tables["group_gaps"] = map(tested_gaps, tables["group_gaps"])
    if top["system"].nunique() > 1:
        tables["across_systems"] = [across_systems(changes, with_unknown_folds)]
    return tables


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
