"""How each metric is computed, and its place in the arrays that the kernels fill.

Most metrics are a mean over responses: to add one, name it in `MEANS` and give its term in `mean_terms`. The two AUCs
come from ranking, and RMSE is the root of the Brier score.
"""

from __future__ import annotations

import numpy as np

from kt_core.jit.kernel import inlined
from kt_core.metrics import METRICS

_place = list(METRICS).index

N_METRICS = len(METRICS)
AUC, AUC_WITHIN_FOLD, RMSE, BRIER = _place("auc"), _place("auc_within_fold"), _place("rmse"), _place("brier")
MEANS = tuple(map(_place, ("brier", "log_loss", "accuracy", "base_rate", "calibration")))
EPSILON = float(np.finfo(np.float64).eps)

if without_formula := set(range(N_METRICS)) - {AUC, AUC_WITHIN_FOLD, RMSE, *MEANS}:
    raise NotImplementedError(f"The metric {list(METRICS)[min(without_formula)]} has no formula in {__name__}.")


@inlined
def mean_terms(p: float, y: int) -> tuple[float, ...]:
    """One response's term in each of `MEANS`, in that order. `y` is 1 for a right answer."""
    chance_of_answer = min(max(abs(1 - y - p), EPSILON), 1 - EPSILON)
    return (p - y) ** 2, -np.log(chance_of_answer), 1.0 * ((p >= 0.5) == y), 1.0 * y, p - y
