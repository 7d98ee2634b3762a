"""What changed from one run to another."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from coldstart.configuration.differences import differences
from coldstart.engines import Engines
from coldstart.monitoring.gates import clear_drops
from coldstart.run_tables import RunTables
from kt_core.errors import RunFolderError
from kt_core.schemas import DEGREES, ESTIMATE_KEY
from kt_core.settings import Settings
from kt_spark.evaluate.between_runs import paired_changes, with_both_ends
from kt_spark.evaluate.intervals import interval
from kt_spark.evaluate.units import Predictions


@dataclass(frozen=True, repr=False)
class Comparison:
    """Every change is the second run's estimate less the first's."""

    changes: pd.DataFrame
    # False if a run was pruned: its students are then taken to be others, which widens the intervals.
    is_paired: bool
    skills_that_dropped: pd.DataFrame
    shifts: pd.DataFrame
    drift: pd.DataFrame
    differences: list[str]

    def __repr__(self) -> str:
        counts = f"{len(self.changes):,} changes, {len(self.skills_that_dropped)} skills_that_dropped"
        return f"Comparison({counts}, shifts, drift, {len(self.differences)} differences, is_paired={self.is_paired})"


def compare(before: RunTables, after: RunTables) -> Comparison:
    with Engines(Settings()) as engines:
        changes = changes_between(before, after, engines)
    dropped = clear_drops(changes, [after.evaluation.early, after.evaluation.late])
    return Comparison(
        changes,
        _can_pair(before, after),
        pd.DataFrame(dropped),
        _shifts(before, after),
        _drift(before, after),
        _what_differs(before, after),
    )


def _can_pair(*runs: RunTables) -> bool:
    return not any(run.ledger.pruned for run in runs)


def changes_between(before: RunTables, after: RunTables, engines: Engines) -> pd.DataFrame:
    models = [name for name in after.models if name in before.models]
    if not models or not {*before.systems} & {*after.systems}:
        raise RunFolderError(f"{before!r} and {after!r} share no model or no system, so they cannot be compared.")
    if not _can_pair(before, after):
        return _unpaired_changes(before, after)
    sides = [Predictions.of(run.folder, run.ledger, models) for run in (before, after)]
    for side in sides:
        side.run.check(side.files)
    is_clustered = all(any(facts.clusters for facts in run.ledger.systems.values()) for run in (before, after))
    return paired_changes(engines.spark(), sides[0], sides[1], models, after.evaluation, is_clustered)


def _unpaired_changes(before: RunTables, after: RunTables) -> pd.DataFrame:
    """From the two runs' metrics alone, as if they had no student in common."""
    sides = [_on_shared_skills(own, other, before) for own, other in ((before, after), (after, before))]
    both = sides[0].merge(sides[1], on=ESTIMATE_KEY, suffixes=("_before", "_after"))
    changes = both[ESTIMATE_KEY].assign(
        value=both["value_after"] - both["value_before"], se=np.hypot(both["se_before"], both["se_after"])
    )
    changes[DEGREES] = both[f"{DEGREES}_before"] + both[f"{DEGREES}_after"]
    low, high = interval(changes["value"].to_numpy(), changes["se"].to_numpy(), changes[DEGREES].to_numpy())
    changes = changes.assign(low=low, high=high, note=both["note_after"].fillna(both["note_before"]))
    return with_both_ends(changes, *sides)


def _on_shared_skills(run: RunTables, other: RunTables, before: RunTables) -> pd.DataFrame:
    """The run's metrics, with each mean over skills taken on those where the other run has the estimate too."""
    metrics, of_mean = run.metrics, ["system", "model", "opportunities", "metric"]
    skills = metrics[metrics["scope"] == "skill"].dropna(subset="value")
    shared = skills.merge(other.metrics.dropna(subset="value")[ESTIMATE_KEY])
    sizes = before.metrics.merge(shared[ESTIMATE_KEY]).query("opportunities == 'all' and metric == 'base_rate'")
    sizes = sizes.drop_duplicates(["system", "skill"]).sort_values(["responses", "skill"], ascending=[False, True])
    top = sizes.groupby("system").head(before.evaluation.top_skills)[["system", "skill"]]
    own_top = pd.DataFrame([(one, skill) for one in run.systems for skill in run.top_skills(one)], columns=top.columns)
    parts = [metrics[metrics["scope"].isin(["overall", "skill"])]]
    scopes = {"top_skills": (shared.merge(top), skills.merge(own_top)), "all_skills": (shared, skills)}
    for scope, (members, stored_members) in scopes.items():
        groups = members.groupby(of_mean)
        # The covariances between skills are not stored. The mean of their standard errors is an upper bound.
        means = groups.agg(value=("value", "mean"), se=("se", "mean"), responses=("responses", "sum"))
        means = means.assign(students=groups["students"].max(), note=None, **{DEGREES: groups[DEGREES].max()})
        lacks_se = groups["se"].count() < groups.size()
        means.loc[lacks_se, ["se", "note"]] = np.nan, "no interval: a run was pruned, and some skills have none"
        is_as_stored = groups["skill"].agg(set) == stored_members.groupby(of_mean)["skill"].agg(set).reindex(
            means.index
        )
        stored = metrics[metrics["scope"] == scope].set_index(of_mean).reindex(means.index)
        parts.append(pd.concat([stored[is_as_stored], means[~is_as_stored]]).reset_index().assign(scope=scope))
    return pd.concat(parts, ignore_index=True)


def _shifts(before: RunTables, after: RunTables) -> pd.DataFrame:
    """Volume, base rate and the share of responses that are cold starts: these move metrics by themselves."""

    def facts(run: RunTables) -> pd.Series:
        metrics = run.metrics
        rates = metrics[
            (metrics["scope"] == "overall") & (metrics["metric"] == "base_rate") & (metrics["model"] == run.models[0])
        ]
        everything = rates[rates["opportunities"] == "all"].set_index("system")
        early = rates[rates["opportunities"] == run.evaluation.early].set_index("system")["responses"]
        table = everything[["responses", "students"]].assign(
            base_rate=everything["value"], cold_start_share=(early / everything["responses"]).fillna(0)
        )
        return table.rename_axis(columns="figure").stack()

    table = pd.DataFrame({"before": facts(before), "after": facts(after)})
    return table.assign(change=table["after"] - table["before"]).reset_index()


def _drift(before: RunTables, after: RunTables) -> pd.DataFrame:
    """Each per-skill parameter, as fitted on all students, in both runs."""
    keys = ["system", "model", "skill", "parameter"]
    first, second = (run.parameters.query("fold.isna() and item.isna()")[[*keys, "value"]] for run in (before, after))
    table = first.rename(columns={"value": "before"}).merge(second.rename(columns={"value": "after"}), on=keys)
    return table.assign(change=table["after"] - table["before"])


def _what_differs(before: RunTables, after: RunTables) -> list[str]:
    def facts(run: RunTables) -> dict[str, object]:
        manifest = run.manifest
        return {
            "data": {name: system["digest"][:12] for name, system in manifest["systems"].items()},
            "window": {name: manifest["window"][name] for name in ("since", "until")},
            "settings": {
                name: value for name, value in manifest["settings"].items() if name not in ("out", "since", "until")
            },
            "versions": manifest["versions"],
        }

    return differences(facts(before), facts(after))
