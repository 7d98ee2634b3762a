"""Performance Factors Analysis: a logistic model of the counts of earlier right and wrong answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from kt_core.jit.kernel import kernel
from kt_core.jit.linear import solve_in_place
from kt_ray.models.base import Model, Prediction, Weights, require_positive, takes_weights_by_history
from kt_ray.models.histories import Histories

Floats = NDArray[np.float64]

PARAMETERS = ("easiness", "success", "failure")
# Responses with counts below this are grouped by their counts. Beyond it, few share any.
_GROUPED_BELOW = 48


@dataclass(frozen=True)
class PFA(Model):
    """p = sigmoid(easiness + success * earlier right answers + failure * earlier wrong answers)."""

    per_skill: ClassVar[bool] = True

    solver: Literal["newton", "basin_hopping"] = "newton"
    ridge: float = 1e-6  # Keeps the weights finite on a skill that everyone answers correctly.

    def __post_init__(self) -> None:
        require_positive(self, "ridge")

    def fit(self, train: Histories, rng: np.random.Generator) -> Weights:
        groups = _groups(train.correct, train.offsets)
        if self.solver == "newton":
            best = _newton(groups, self.ridge)
        else:
            from scipy.optimize import basinhopping

            best = basinhopping(
                lambda weights: _derivatives(weights, groups, self.ridge)[:2],
                np.zeros(3),
                minimizer_kwargs={"method": "L-BFGS-B", "jac": True},
                seed=rng,
            ).x
        return {name: np.array(value) for name, value in zip(PARAMETERS, best, strict=True)}

    @takes_weights_by_history
    def predict(self, weights: Weights, data: Histories) -> Prediction:
        return Prediction(
            _trace(data.correct, data.offsets, *(np.full(data.n_students, weights[name]) for name in PARAMETERS))
        )


@kernel
def _trace(
    correct: NDArray[np.int8], offsets: NDArray[np.int64], easiness: Floats, success: Floats, failure: Floats
) -> Floats:
    p = np.empty(correct.size)
    for s in range(offsets.size - 1):
        rights = 0
        for t in range(offsets[s], offsets[s + 1]):
            wrongs = t - offsets[s] - rights
            p[t] = 1 / (1 + np.exp(-(easiness[s] + success[s] * rights + failure[s] * wrongs)))
            rights += correct[t]
    return p


@kernel
def _groups(correct: NDArray[np.int8], offsets: NDArray[np.int64]) -> Floats:
    """Rows of (1, earlier rights, earlier wrongs, responses, right responses)."""
    groups = np.empty((correct.size, 5))
    group_of = np.full((_GROUPED_BELOW, _GROUPED_BELOW), -1, np.int32)
    n_groups = 0
    for s in range(offsets.size - 1):
        rights = 0
        for t in range(offsets[s], offsets[s + 1]):
            wrongs = t - offsets[s] - rights
            shared = max(rights, wrongs) < _GROUPED_BELOW
            g = group_of[rights, wrongs] if shared else -1
            if g < 0:
                g = n_groups
                n_groups += 1
                groups[g, 0], groups[g, 1], groups[g, 2], groups[g, 3], groups[g, 4] = 1, rights, wrongs, 0, 0
                if shared:
                    group_of[rights, wrongs] = g
            groups[g, 3] += 1
            groups[g, 4] += correct[t]
            rights += correct[t]
    return groups[:n_groups]


@kernel
def _derivatives(weights: Floats, groups: Floats, ridge: float) -> tuple[float, Floats, Floats]:
    """The summed log loss plus ridge / 2 * |weights|^2, with its gradient and Hessian."""
    loss, gradient, hessian = 0.0, np.zeros(3), np.zeros((3, 3))
    for i in range(3):
        loss += ridge / 2 * weights[i] ** 2
        gradient[i], hessian[i, i] = ridge * weights[i], ridge
    for g in range(groups.shape[0]):
        z = weights[0] + weights[1] * groups[g, 1] + weights[2] * groups[g, 2]
        responses, rights = groups[g, 3], groups[g, 4]
        odds = np.exp(-abs(z))
        p = (1 if z > 0 else odds) / (1 + odds)
        loss += responses * (max(z, 0) + np.log1p(odds)) - rights * z
        for i in range(3):
            gradient[i] += (responses * p - rights) * groups[g, i]
            for j in range(3):
                hessian[i, j] += responses * p * (1 - p) * groups[g, i] * groups[g, j]
    return loss, gradient, hessian


@kernel
def _newton(groups: Floats, ridge: float) -> Floats:
    """The loss is convex, so Newton steps, halved until they descend, reach its one minimum."""
    weights = np.zeros(3)
    loss, gradient, hessian = _derivatives(weights, groups, ridge)
    for _ in range(100):
        step = gradient.copy()
        solve_in_place(hessian, step)
        if (step * gradient).sum() < 1e-12 * (1 + loss):
            return weights - step
        trial = _derivatives(weights - step, groups, ridge)
        while trial[0] > loss:
            step /= 2
            trial = _derivatives(weights - step, groups, ridge)
        weights -= step
        loss, gradient, hessian = trial
    return weights
