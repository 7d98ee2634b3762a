"""What a neural model subclasses. It supplies `network`, and gets `fit` and `predict` from the training loop."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kt_ray.models.base import Prediction, Weights
from kt_ray.models.histories import Histories
from kt_ray.models.neural.recipe import Recipe


@dataclass(frozen=True)
class NeuralModel(Recipe):
    """PyTorch is imported only to fit or predict, so that checking settings stays quick."""

    def fit(self, train: Histories, rng: np.random.Generator) -> Weights:
        from kt_ray.models.neural import training

        return training.fit(self, train, rng)

    def predict(self, weights: Weights, data: Histories) -> Prediction:
        from kt_ray.models.neural import training

        return Prediction(training.predict(self, weights, data))
