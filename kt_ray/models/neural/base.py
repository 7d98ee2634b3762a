"""What a neural model subclasses. It supplies `network`, and gets `fit` and `predict` from the training loop."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from kt_ray.models.base import Model, Prediction, RowPredictor, Weights
from kt_ray.models.histories import Histories
from kt_ray.models.neural.recipe import Recipe
from kt_ray.models.shards import Shards


@dataclass(frozen=True)
class NeuralModel(Recipe):
    """PyTorch is imported only to fit or predict, so that checking settings stays quick."""

    def fit(self, train: Histories, rng: np.random.Generator) -> Weights:
        return self.fit_to_shards([train], rng)

    def fit_to_shards(self, shards: Shards | list[Histories], rng: np.random.Generator) -> Weights:
        from kt_ray.models.neural import training

        return training.fit(self, shards, rng)

    def predict(self, weights: Weights, data: Histories) -> Prediction:
        return self.predictor(weights)(data, slice(None))

    def predictor(self, weights: Weights) -> RowPredictor:
        from kt_ray.models.neural import training

        network_for = cache(partial(training.trained_network, self, weights))

        def predict(data: Histories, rows: Any) -> Prediction:
            seen, places = self.as_seen(data)
            p = np.empty(data.n_rows)
            p[places] = training.predict(network_for(data.n_known_skills, data.items.size), seen)
            return Prediction(p[rows])

        return predict

    @property
    def predicts_on_gpu(self) -> bool:
        """A file of responses takes a core a few seconds, which is what it takes to start a process on a GPU."""
        return False


def learns_from_shards(model: Model) -> bool:
    """A subclass with a `fit` of its own expects all its training students at once."""
    return type(model).fit is NeuralModel.fit
