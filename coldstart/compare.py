"""What changed from one run to another."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from coldstart.engines import Engines
from coldstart.gates import FIGURE, clear_drops
from coldstart.results import Results
from coldstart.run_state import differences
from kt_core.errors import RunFolderError
from kt_core.settings import Settings
from kt_spark.evaluation import changes as paired
from kt_spark.evaluation.intervals import interval


@dataclass(frozen=True)
class Comparison:
    """Every change is the second run's figure less the first's."""

    changes: pd.DataFrame
    # False if a run was pruned: its students are then taken to be others, which widens the intervals.
    is_paired: bool
    skills_that_dropped: pd.DataFrame
    shifts: pd.DataFrame
    drift: pd.DataFrame
    differences: list[str]


def compare(before: Results, after: Results) -> Comparison:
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


def _can_pair(*runs: Results) -> bool:
    return not any(run.manifest.get("pruned") for run in runs)


def changes_between(before: Results, after: Results, engines: Engines) -> pd.DataFrame:
    models = [name for name in after.models if name in before.models]
    if not models or not {*before.systems} & {*after.systems}:
        raise RunFolderError(f"{before!r} and {after!r} share no model or no system, so they cannot be compared.")
    both = before.metrics.merge(after.metrics, on=FIGURE, suffixes=("_before", "_after"))
    if _can_pair(before, after):
        sides = (before.folder.predictions, after.folder.predictions)
        changes = paired.changes(engines.spark(), *sides, models, after.evaluation)
        changes = changes.astype(dict.fromkeys([*FIGURE, "note"], object))
    else:
        changes = both[FIGURE].assign(
            value=both["value_after"] - both["value_before"],
            se=np.hypot(both["se_before"], both["se_after"]),
            responses=both["responses_before"] + both["responses_after"],
            students=both["students_before"] + both["students_after"],
            note=both["note_after"].fillna(both["note_before"]),
        )
        changes["low"], changes["high"] = interval(*(changes[name].to_numpy() for name in ("value", "se", "students")))
    ends = both[FIGURE].assign(before=both["value_before"], after=both["value_after"])
    return changes.merge(ends, on=FIGURE, how="left")


def _shifts(before: Results, after: Results) -> pd.DataFrame:
    """Volume, base rate and the share of responses that are cold starts: these move metrics by themselves."""

    def facts(run: Results) -> pd.Series:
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


def _drift(before: Results, after: Results) -> pd.DataFrame:
    """Each per-skill parameter, as fitted on all students, in both runs."""
    keys = ["system", "model", "skill", "parameter"]
    first, second = (run.parameters[run.parameters["fold"].isna()][[*keys, "value"]] for run in (before, after))
    table = first.rename(columns={"value": "before"}).merge(second.rename(columns={"value": "after"}), on=keys)
    return table.assign(change=table["after"] - table["before"])


def _what_differs(before: Results, after: Results) -> list[str]:
    def facts(run: Results) -> dict[str, object]:
        manifest = run.manifest
        return {
            "data": {name: log["fingerprint"][:12] for name, log in manifest["inputs"].items()},
            "window": {name: manifest["window"][name] for name in ("since", "until")},
            "settings": {
                name: value for name, value in manifest["settings"].items() if name not in ("out", "since", "until")
            },
            "versions": manifest["versions"],
        }

    return differences(facts(before), facts(after))
