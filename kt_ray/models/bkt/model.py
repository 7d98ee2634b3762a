"""Bayesian Knowledge Tracing: a student has mastered a skill or has not, and each answer is evidence."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from kt_ray.models.base import Model, Prediction, Weights, takes_weights_by_history
from kt_ray.models.bkt.trace import trace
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
        lengths = np.diff(data.offsets)
        guess, slip = (np.repeat(np.full(data.n_students, weights[name]), lengths) for name in ("guess", "slip"))
        p, unmastered = trace(data, weights, guess, slip)
        return Prediction(p, 1 - unmastered)
