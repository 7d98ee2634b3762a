"""What gates and checks can say, and what a run says when it has heard them all."""

from __future__ import annotations

import math
from typing import Any

from kt_spark.evaluate.intervals import wilson

PASS, FAIL, INCONCLUSIVE, STALE = "pass", "fail", "inconclusive", "stale"
EXIT_STATUS = {PASS: 0, INCONCLUSIVE: 0, FAIL: 3, STALE: 4}
# A run's health, for people. Unlike its status, it tells broken data from worse models, and doubt from trouble.
HEALTHY, BAD_DATA, WORSE, TOO_FEW, UNCHECKED = "healthy", "bad data", "gate failed", "too few to tell", "no gates"
TROUBLE = (BAD_DATA, WORSE, STALE)


def limits_of(estimate: dict[str, Any], multiplier: float) -> tuple[float, float]:
    """The interval of a row of `metrics` or `changes`, which is infinite if nothing is known.

    A share has no standard error if the students are few, or their answers all alike. It then gets Wilson's interval
    with each student as one trial, which is as wide as it could need to be.
    """
    value, se, n = estimate["value"], estimate["se"], estimate["students"]
    if se is not None:
        return value - multiplier * se, value + multiplier * se
    if value is None or estimate["metric"] not in ("base_rate", "accuracy") or "before" in estimate:
        return -math.inf, math.inf
    if estimate["scope"] not in ("overall", "skill"):
        return -math.inf, math.inf
    return wilson(value, n, multiplier)


def summary(
    gates: list[dict[str, Any]],
    checks: list[dict[str, Any]],
    stale: list[str],
    worse: list[dict[str, Any]],
    strict: bool,
) -> dict[str, Any]:
    """The contents of gates.json."""
    found = {one["verdict"] for one in (*gates, *checks)}
    if stale:
        status = STALE
    elif FAIL in found or (strict and INCONCLUSIVE in found):
        status = FAIL
    else:
        status = INCONCLUSIVE if INCONCLUSIVE in found else PASS
    verdicts = {"status": status, "stale": stale, "checks": checks, "gates": gates, "skills_that_dropped": worse}
    return verdicts | {"health": health_of(verdicts)}


def health_of(verdicts: dict[str, Any]) -> str:
    """A night is healthy if its data pass, even though a week's students seldom settle every gate on the models."""
    of_checks, of_gates = ({one["verdict"] for one in verdicts.get(name, [])} for name in ("checks", "gates"))
    if verdicts["stale"]:
        return STALE
    if FAIL in of_checks | of_gates:
        return BAD_DATA if FAIL in of_checks else WORSE
    if not of_checks | of_gates:
        return UNCHECKED
    is_in_doubt = INCONCLUSIVE in (of_checks or of_gates) or verdicts["status"] == FAIL
    return TOO_FEW if is_in_doubt else HEALTHY
