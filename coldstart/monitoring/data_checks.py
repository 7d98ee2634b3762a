"""Checks that a window's data look like the baseline's. Broken data are a commoner fault than a worse model.

A check passes if its figure is within the limit, and fails if it is clearly beyond. In between, there are too few
students to tell. In: two runs' manifests and metrics. Out: a `Check` for each system and figure.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from coldstart.monitoring.verdicts import FAIL, INCONCLUSIVE, PASS, limits_of
from coldstart.run_tables import RunTables
from kt_core.settings import Checks
from kt_spark.prepare.evidence.account import NO_LOSS

# Standard errors that a figure must be beyond its limit. A healthy night has several checks, and must pass them all.
_MULTIPLIER = 2.6
_SECONDS_PER_DAY = 86_400


class Check(NamedTuple):
    verdict: str
    before: float
    after: float
    setting: str  # The one that holds the nearer limit.
    limit: float
    message: str
    advice: str
    model: str | None = None
    check: str = ""
    system: str = ""


class Period(NamedTuple):
    """What is checked of one system in one run."""

    days: float | None
    responses: int
    students: int
    dropped: dict[str, int]  # By reason.
    fallback_share: float
    # Rows of `metrics`.
    base_rate: dict[str, Any]
    calibration: dict[str, dict[str, Any]]  # By model.

    @property
    def dropped_share(self) -> float:
        return sum(self.dropped.values()) / (sum(self.dropped.values()) + self.responses)


def data_checks(baseline: RunTables, results: RunTables, limits: Checks) -> list[Check]:
    systems = [system for system in results.systems if system in baseline.systems]
    before, after = _periods(baseline, systems), _periods(results, systems)
    return [check for system in systems for check in checks_of(system, before[system], after[system], limits)]


def _periods(run: RunTables, systems: list[str]) -> dict[str, Period]:
    everything = [("opportunities", "=", "all"), ("metric", "in", ["base_rate", "calibration"])]
    metrics = run.read("metrics", filters=[*everything, ("scope", "=", "overall")]).to_pylist()
    rows = {(row["system"], row["metric"], row["model"]): row for row in metrics}
    new_skills = run.read("cold_starts", filters=[*everything, ("cold_start", "=", "unseen_skill")]).to_pylist()
    on_new_skills = {row["system"]: row["responses"] for row in new_skills}
    periods = {}
    for system in systems:
        facts, window = run.ledger.systems[system], run.ledger.window
        base_rate = rows[system, "base_rate", run.models[0]]
        counts = [fit.systems[system] for fit in run.ledger.fits.values() if system in fit.systems]
        shares = [own.fallback / own.rows for own in counts if own.rows]
        dropped = facts.dropped_in_window
        if dropped is None:  # Format version 1 counted over the whole log, so its counts are scaled to the window.
            scale = facts.scored / facts.rows.kept
            dropped = {reason: round(n * scale) for reason, n in facts.rows.dropped.items() if reason not in NO_LOSS}
        periods[system] = Period(
            days=_days_between(window.since or facts.earliest, window.until or facts.latest),
            responses=facts.scored,
            students=base_rate["students"],
            dropped=dropped,
            fallback_share=max([on_new_skills.get(system, 0) / base_rate["responses"], *shares]),
            base_rate=base_rate,
            calibration={model: rows[system, "calibration", model] for model in run.models},
        )
    return periods


def _days_between(start: str | None, end: str | None) -> float | None:
    if not (start and end):
        return None
    return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds() / _SECONDS_PER_DAY


def checks_of(system: str, before: Period, after: Period, limits: Checks) -> Iterator[Check]:
    for check in (_volume, _dropped_share, _fallback_share, _base_rate, _calibration):
        for found in check(before, after, limits):
            yield found._replace(check=check.__name__.removeprefix("_"), system=system)


def _verdict(excess: float, doubt: float) -> str:
    """`excess` is how far a figure lies beyond its limit, and `doubt` is how far chance alone could take it."""
    if excess <= 0:
        return PASS
    return FAIL if excess > doubt else INCONCLUSIVE


def _volume(before: Period, after: Period, limits: Checks) -> Iterator[Check]:
    if not (before.days and after.days):
        return
    rates = (before.responses / before.days, after.responses / after.days)
    ratio = rates[1] / rates[0]
    is_low = ratio < max(1, limits.min_volume or 0)
    setting, limit = ("min_volume", limits.min_volume) if is_low else ("max_volume", limits.max_volume)
    if not limit:
        return
    # A count of students varies by its root, and their responses by about as much again. A fall is judged by the
    # students that there would be at the limit, since an outage may leave very few.
    expected = max(after.students, after.students * limit / ratio)
    doubt = _MULTIPLIER * math.sqrt(2 / expected + 2 / before.students)
    verdict = _verdict(math.log(limit / ratio if is_low else ratio / limit), doubt)
    message = f"The volume is {rates[1]:,.0f} responses a day, which is {ratio:.0%} of the baseline's {rates[0]:,.0f}."
    advice = "Look for missing files or events, or a holiday." if is_low else "Look for events that were sent twice."
    yield Check(verdict, *rates, setting, limit, message, advice)


def _dropped_share(before: Period, after: Period, limits: Checks) -> Iterator[Check]:
    if (limit := limits.max_dropped_rise) is None:
        return
    then, now = before.dropped_share, after.dropped_share
    message = f"{now:.0%} of the rows were dropped, against {then:.0%} in the baseline."
    if after.dropped:
        message += f" The commonest reason is {max(after.dropped, key=lambda reason: after.dropped[reason])}."
    advice = "Look at the rows that the export now leaves incomplete."
    yield Check(_rise(then, now, limit, after), then, now, "max_dropped_rise", limit, message, advice)


def _fallback_share(before: Period, after: Period, limits: Checks) -> Iterator[Check]:
    if (limit := limits.max_fallback_rise) is None:
        return
    then, now = before.fallback_share, after.fallback_share
    message = f"{now:.0%} of the responses are on skills that training never met, against {then:.0%} in the baseline."
    advice = "If skills were renamed, restore their names. If they are new, fit the models again."
    yield Check(_rise(then, now, limit, after), then, now, "max_fallback_rise", limit, message, advice)


def _base_rate(before: Period, after: Period, limits: Checks) -> Iterator[Check]:
    if (limit := limits.max_base_rate_change) is None:
        return
    then, now = before.base_rate["value"], after.base_rate["value"]
    message = f"The base rate is {now:.0%} right answers, against {then:.0%} in the baseline."
    verdict = _change(before.base_rate, after.base_rate, limit)
    yield Check(verdict, then, now, "max_base_rate_change", limit, message, "Check how the export writes outcomes.")


def _calibration(before: Period, after: Period, limits: Checks) -> Iterator[Check]:
    if (limit := limits.max_calibration_change) is None:
        return
    for model in (name for name in after.calibration if name in before.calibration):
        then, now = before.calibration[model]["value"], after.calibration[model]["value"]
        message = (
            f"The calibration of {model}, its mean prediction less the base rate, is {now:+z.2f}, against "
            f"{then:+z.2f} in the baseline."
        )
        verdict = _change(before.calibration[model], after.calibration[model], limit)
        advice = "If the outcomes are sound, fit the models again."
        yield Check(verdict, then, now, "max_calibration_change", limit, message, advice, model)


def _rise(before: float, after: float, limit: float, period: Period) -> str:
    """At worst, all of a student's rows share one fate."""
    highest = min(before + limit, 1)
    return _verdict(after - highest, _MULTIPLIER * math.sqrt(highest * (1 - highest) / period.students))


def _change(before: dict[str, Any], after: dict[str, Any], limit: float) -> str:
    lower, higher = sorted((before, after), key=lambda row: row["value"])
    reach = (limits_of(lower, _MULTIPLIER)[1] - lower["value"], higher["value"] - limits_of(higher, _MULTIPLIER)[0])
    return _verdict(higher["value"] - lower["value"] - limit, math.hypot(*reach))
