"""From a standard error to a 95% interval, and when to give none."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit, stdtrit

from kt_core.metrics import METRICS

Array = NDArray[Any]

# With fewer than these, an interval from the normal approximation covers too seldom.
MIN_STUDENTS = 30
MIN_EACH_ANSWER = 10
MIN_CLUSTERS = 10
# A mean over skills gets no interval if skills below this size would make up more than this share of its variance.
SMALL_STRATUM = 10
MAX_SHARE_OF_SMALL_STRATA = 0.2

FEW_STUDENTS = f"no interval: fewer than {MIN_STUDENTS} students"
FEW_CLUSTERS = f"no interval: fewer than {MIN_CLUSTERS} clusters"
FEW_OF_ONE_ANSWER = f"no interval: fewer than {MIN_EACH_ANSWER} right or {MIN_EACH_ANSWER} wrong answers"
SMALL_SKILLS = "no interval: this mean depends too much on skills with very few students or answers of one kind"
UNDEFINED = "undefined: no right and wrong answers to compare"


def interval(value: Array, se: Array, degrees: Array, is_share: Array | bool = False) -> tuple[Array, Array]:
    """Student's t, with n - 1 degrees of freedom for n students. A share's interval is made on the
    logit scale, where it stays between 0 and 1 and leans away from the nearer end, as the estimate does."""
    distinct, index = np.unique(degrees, return_inverse=True)
    half = stdtrit(np.maximum(distinct, 1), 0.975)[index].reshape(np.shape(degrees)) * se
    with np.errstate(divide="ignore", invalid="ignore"):
        on_logit = is_share & (value > 0) & (value < 1) & (half > 0)
        centre, stretch = logit(value), half / (value * (1 - value))
        low = np.where(on_logit, np.minimum(expit(centre - stretch), value), value - half)
        return low, np.where(on_logit, np.maximum(expit(centre + stretch), value), value + half)


def interval_of_metric(value: Array, se: Array, degrees: Array, metric: Array) -> tuple[Array, Array]:
    """For a model's own figures, which have limits, as a difference has not. `metric` is an index into METRICS."""
    lowest, highest, is_share = np.array([(one.lowest, one.highest, one.is_share) for one in METRICS.values()]).T
    low, high = interval(value, se, degrees, is_share[metric] > 0)
    return np.maximum(low, lowest[metric]), np.minimum(high, highest[metric])


def wilson(share: Any, n: Any, multiplier: float) -> tuple[Any, Any]:
    """Wilson's interval for a share of n independent trials. It serves for few trials, and for a share of 0 or 1."""
    centre = share + multiplier**2 / (2 * n)
    half = multiplier * (share * (1 - share) / n + (multiplier / (2 * n)) ** 2) ** 0.5
    return (centre - half) / (1 + multiplier**2 / n), (centre + half) / (1 + multiplier**2 / n)
