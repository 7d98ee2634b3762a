"""Choosing among a model's settings on validation students, inside each fold."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from kt_ray.models.base import Model, Prediction, RowPredictor, Weights, split_off_validation
from kt_ray.models.fitted import fit, predictor_of
from kt_ray.models.histories import Histories

_VALIDATION_SHARE = 0.2


def _of_first_candidate(name: str) -> Any:
    return property(lambda self: getattr(self.candidates[0], name))


@dataclass(frozen=True)
class Tuned(Model):
    """The candidate with the least validation log loss, fitted again on all the training students."""

    candidates: tuple[Model, ...]

    # What a model says of itself is the same for all candidates, since they are of one class.
    per_skill = _of_first_candidate("per_skill")
    uses_gpu = _of_first_candidate("uses_gpu")
    predicts_on_gpu = _of_first_candidate("predicts_on_gpu")
    predicts_new_skills = _of_first_candidate("predicts_new_skills")
    predicts_rows_apart = _of_first_candidate("predicts_rows_apart")
    by_skill = _of_first_candidate("by_skill")
    by_item = _of_first_candidate("by_item")

    def bounds(self) -> dict[str, tuple[float, float]]:
        """Those that all candidates share."""
        first, *others = (candidate.bounds() for candidate in self.candidates)
        return {name: limits for name, limits in first.items() if all(other.get(name) == limits for other in others)}

    def fit(self, train: Histories, rng: np.random.Generator) -> Weights:
        learning, validation = split_off_validation(train, _VALIDATION_SHARE, rng)
        seed = rng.integers(2**63)
        losses = []
        for candidate in self.candidates:
            p = fit(candidate, learning, np.random.default_rng(seed)).predict(validation).p
            chance = np.where(validation.correct, p, 1 - p)
            losses.append(-np.nansum(np.log(np.maximum(chance, 1e-15))))
        best = int(np.argmin(losses))
        return {**self.candidates[best].fit(train, rng), "candidate": np.array(float(best))}

    def predict(self, weights: Weights, data: Histories) -> Prediction:
        return self.candidates[int(weights["candidate"])].predict(weights, data)

    def predictor(self, weights: Weights) -> RowPredictor:
        return predictor_of(self.candidates[int(weights["candidate"])], weights)


def candidates_of(model: Model) -> tuple[Model, ...]:
    """The models that a tuned model chooses among. Any other model is its own only candidate."""
    return model.candidates if isinstance(model, Tuned) else (model,)
