"""Quality gates: each passes, fails, or is inconclusive, by its interval."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from coldstart.monitoring.data_checks import Check
from coldstart.monitoring.verdicts import FAIL, INCONCLUSIVE, PASS, limits_of, summary
from coldstart.run_tables import RunTables
from kt_core.errors import SettingsError, suggest
from kt_core.metrics import METRICS
from kt_core.schemas import DEGREES, ESTIMATE_KEY
from kt_core.settings import Gate, Settings

DEFAULT_GATE = Gate(max_drop=0.02)
_ALPHA = 0.05


def gates_of(settings: Settings) -> list[Gate]:
    if settings.gates or not settings.baseline:
        return settings.gates
    phases = [settings.evaluation.early, settings.evaluation.late]
    return [DEFAULT_GATE.model_copy(update={"opportunities": phases})]


def check(settings: Settings, models: Sequence[str], baseline: RunTables | None) -> None:
    """A gate that could never apply would pass for ever, so it is refused."""
    if baseline is not None and not {*models} & {*baseline.models}:
        raise SettingsError(f"The baseline has {', '.join(baseline.models) or 'no models'}, and this run none of them.")
    for gate in gates_of(settings):
        if gate.max_drop is not None and baseline is None:
            raise SettingsError("A gate with max_drop needs a run to compare with: --baseline RUN.")
        if gate.max_drop is not None and not METRICS[gate.metric].better:
            raise SettingsError(f"gates: {gate.metric} is not better when higher or lower. Use floor and ceiling.")
        if gate.model is not None and gate.model not in models:
            raise SettingsError(f"gates: this run has no model {gate.model!r}. {suggest(gate.model, models)}")
        if unmeasured := set(gate.opportunities) - set(settings.evaluation.ranges()):
            raise SettingsError(f"gates: add {min(unmeasured)} to evaluation.opportunities, so that it is measured.")


def check_baseline(baseline: RunTables, frozen: Mapping[str, str | None]) -> None:
    """`frozen` has a digest of the weights of each saved model that this run scores with.

    A gate asks whether the same models do worse on new data. Other models would hide a fall, or make one.
    """
    baseline.folder.check(baseline.ledger.predictions())
    for name, weights in frozen.items():
        earlier = baseline.ledger.fits.get(name)
        if earlier is not None and earlier.weights != weights:
            raise SettingsError(
                f"The baseline {baseline.folder} was scored with another fit of {name} than this run uses. Score the "
                "baseline again with these models, or set the two side by side with `coldstart compare`."
            )


def judge(
    settings: Settings,
    metrics: pd.DataFrame,
    changes: pd.DataFrame | None,
    stale: list[str],
    checks: Sequence[Check] = (),
) -> dict[str, Any]:
    cases = [(gate, row) for gate in gates_of(settings) for row in _estimates(gate, metrics, changes)]
    verdicts = [_verdict(gate, row, len(cases)) for gate, row in cases]
    worse = [] if changes is None else clear_drops(changes, [settings.evaluation.early, settings.evaluation.late])
    return summary(verdicts, [check._asdict() for check in checks], stale, worse, settings.fail_on_inconclusive)


def _estimates(gate: Gate, metrics: pd.DataFrame, changes: pd.DataFrame | None) -> list[dict[str, Any]]:
    """The rows that a gate is about. A range or name that has no estimate gets an empty one, never none."""
    table = metrics if gate.max_drop is None or changes is None else changes
    named = {name: value for name in ESTIMATE_KEY if isinstance(value := getattr(gate, name), str)}
    for name, value in named.items():
        table = table[table[name] == value]
    rows = []
    for label in gate.opportunities:
        found = plain_rows(table[table["opportunities"] == label])
        rows += found or [
            dict.fromkeys([*ESTIMATE_KEY, "value", "se"]) | named | {"opportunities": label, "students": 0}
        ]
    return rows


def plain_rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    return list(table.astype(object).where(table.notna(), None).to_dict("records"))


def _multiplier(degrees: Any, n_tests: int) -> Any:
    """Bonferroni: all the intervals together hold at 95%."""
    return stdtrit(np.maximum(degrees, 1), 1 - _ALPHA / 2 / n_tests)


def _verdict(gate: Gate, row: dict[str, Any], n_gates: int) -> dict[str, Any]:
    rule, limit = next(
        (name, getattr(gate, name)) for name in ("floor", "ceiling", "max_drop") if getattr(gate, name) is not None
    )
    result = {name: row[name] for name in (*ESTIMATE_KEY, "value", "students")} | {"rule": rule, "limit": limit}
    result |= {"before": row.get("before"), "after": row.get("after"), "students_needed": None, "reason": None}
    low, high = limits_of(row, float(_multiplier(row.get(DEGREES) or 1, n_gates)))
    if math.isinf(low):
        reason = row.get("note") or "no responses match this gate"
        return result | {"verdict": INCONCLUSIVE, "low": None, "high": None, "reason": reason}

    def room(value: float) -> float:
        """How far the value is within the limit. It is negative beyond it."""
        if rule == "floor":
            return float(value - limit)
        if rule == "ceiling":
            return float(limit - value)
        return float(limit + METRICS[gate.metric].better * value)

    least, most = sorted((room(low), room(high)))
    if least >= 0:
        verdict = PASS
    elif most < 0:
        verdict = FAIL
    else:
        verdict = INCONCLUSIVE
    if verdict == INCONCLUSIVE and row["se"] is None:
        result["reason"] = row["note"]
    elif verdict == INCONCLUSIVE and room(row["value"]) != 0:
        se_needed = row["se"] * abs(room(row["value"])) / ((high - low) / 2)
        result["students_needed"], result["reason"] = _students_needed(row, se_needed)
    return result | {"verdict": verdict, "low": low, "high": high}


def _students_needed(row: dict[str, Any], se_needed: float) -> tuple[int | None, str]:
    """In this run. More of them shrink only this run's part of the variance: the baseline's part stays."""
    of_baseline = (row.get("se_before") or 0.0) ** 2
    if se_needed**2 <= of_baseline:
        return None, "more students in this run would not settle it: the baseline needs more too"
    times = (row["se"] ** 2 - of_baseline) / (se_needed**2 - of_baseline)
    needed = math.ceil(row["students"] * times)
    return needed, f"about {needed:,} students would settle it ({times:.1f} times this run's)"


def clear_drops(changes: pd.DataFrame, ranges: Sequence[str]) -> list[dict[str, Any]]:
    """The skills whose AUC within fold fell beyond doubt, allowing for the number looked at; worst first."""
    rows = changes[(changes["scope"] == "skill") & (changes["metric"] == "auc_within_fold") & changes["se"].notna()]
    rows = rows[rows["opportunities"].isin(ranges)]
    half = _multiplier(rows[DEGREES], max(1, len(rows))) * rows["se"]
    rows = rows.assign(low=rows["value"] - half, high=rows["value"] + half)
    columns = ["system", "model", "skill", "opportunities", "value", "low", "high"]
    return plain_rows(rows[rows["high"] < -1e-9].sort_values("value")[columns])
