"""Bayesian Knowledge Tracing: a student has mastered a skill or has not, and each answer is evidence."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from kt_core.jit.kernel import kernel
from kt_ray.models.base import Model, Prediction, Weights, by_history, takes_weights_by_history
from kt_ray.models.histories import Histories

Limits = tuple[float, float]
PARAMETERS = ("prior", "learn", "guess", "slip", "forget")


@dataclass(frozen=True)
class BKT(Model):
    """Each parameter is given as its (lowest, highest) value, or as one number to fix it."""

    per_skill: ClassVar[bool] = True

    search: Literal["fast", "grid"] = "fast"
    objective: Literal["squared_error", "likelihood"] = "squared_error"
    prior: Limits | float = (0.01, 0.99)
    learn: Limits | float = (0.01, 0.99)
    guess: Limits | float = (0.01, 0.3)
    slip: Limits | float = (0.01, 0.3)
    forget: Limits | float = 0.0

    def __post_init__(self) -> None:
        for name in PARAMETERS:
            low, high = self._limits(name)
            if not 0 <= low <= high <= 1:
                raise ValueError(f"{name} must be a probability, or [lowest, highest] between 0 and 1")
            if name in ("guess", "slip") and not (low >= 1e-4 and high <= 1 - 1e-4):
                raise ValueError(f"{name} must stay within [0.0001, 0.9999], or some answers are impossible")

    def _limits(self, name: str) -> Limits:
        value = getattr(self, name)
        return (value, value) if isinstance(value, int | float) else (value[0], value[1])

    def bounds(self) -> dict[str, Limits]:
        limits = {name: self._limits(name) for name in PARAMETERS}
        return {name: (low, high) for name, (low, high) in limits.items() if low < high}

    def fit(self, train: Histories, rng: np.random.Generator) -> Weights:
        from kt_ray.models.bkt import search as bkt_search  # It imports numba, which checking settings does without.

        limits = tuple(self._limits(name) for name in PARAMETERS)
        search = bkt_search.exhaustive if self.search == "grid" else bkt_search.descend_from_seeds
        best = search(train, limits, self.objective == "likelihood")
        weights = {name: np.array(value) for name, value in zip(PARAMETERS, best, strict=True)}
        if limits[-1][1] == 0:
            del weights["forget"]
        return weights

    @takes_weights_by_history
    def predict(self, weights: Weights, data: Histories) -> Prediction:
        values = np.column_stack([by_history(weights.get(name, 0.0), data) for name in PARAMETERS])
        return Prediction(*_trace(data.correct, data.offsets, values))


@kernel
def _trace(
    correct: NDArray[np.int8],
    offsets: NDArray[np.int64],
    parameters: NDArray[np.float64],
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """P(correct) and P(mastered) before each answer is seen. With u = P(not mastered), first 1 - prior:

        p = u guess + (1 - u)(1 - slip)
        q = u guess / p if correct, else u (1 - guess) / (1 - p);   next u = q (1 - learn) + (1 - q) forget

    It is u that is tracked, because 1 - u rounds to 1 after a run of right answers and never comes back.
    """
    p = np.empty(correct.size)
    mastered = np.empty(correct.size)
    for s in range(offsets.size - 1):
        prior, learn, guess, slip, forget = parameters[s]
        u = 1 - prior
        for t in range(offsets[s], offsets[s + 1]):
            mastered[t] = 1 - u
            p[t] = u * guess + (1 - u) * (1 - slip)
            q = u * guess / p[t] if correct[t] else u * (1 - guess) / (1 - p[t])
            u = max(q * (1 - learn) + (1 - q) * forget, 1e-300)
    return p, mastered
