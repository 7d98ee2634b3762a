"""The floor for every other model: each skill's rate of right answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kt_ray.models.base import Model, Prediction, Weights, require_positive, takes_weights_by_history
from kt_ray.models.histories import Histories


@dataclass(frozen=True)
class SkillMean(Model):
    per_skill: ClassVar[bool] = True

    pseudo_count: float = 1.0  # Right answers, and as many wrong ones, added to every skill.

    def __post_init__(self) -> None:
        require_positive(self, "pseudo_count")

    def fit(self, train: Histories, rng: np.random.Generator) -> Weights:
        return {"mean": np.array((train.correct.sum() + self.pseudo_count) / (train.n_rows + 2 * self.pseudo_count))}

    @takes_weights_by_history
    def predict(self, weights: Weights, data: Histories) -> Prediction:
        return Prediction(np.repeat(np.full(data.n_students, weights["mean"]), np.diff(data.offsets)))
