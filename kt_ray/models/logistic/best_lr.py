"""Best-LR (Gervet, Koedinger, Schneider and Mitchell, 2020): logistic regression on log counts of earlier answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kt_ray.models import other_columns
from kt_ray.models.base import Model, Prediction, Weights, require_positive, sigmoid
from kt_ray.models.histories import Histories
from kt_ray.models.logistic import regression
from kt_ray.models.logistic.regression import Block, one_hot


@dataclass(frozen=True)
class BestLR(Model):
    """With s and f the logs of one more than the earlier right and wrong answers:

    logit p = (a + a_skill) + (b + b_skill) s_skill + (c + c_skill) f_skill + d s_all + e f_all + ease of item

    A new skill has no weights of its own, so it gets the shared ones. The switches give the nested models that show
    where a lead comes from, and those do without the run's `features`.
    """

    predicts_new_skills: ClassVar[bool] = True

    other_skills: bool = True
    items: bool = True
    ridge: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "ridge")

    def fit(self, train: Histories, rng: np.random.Generator) -> Weights:
        encoding = other_columns.learn(train) if self.other_skills and self.items else {}
        return encoding | {"weights": regression.fit_weights(self._blocks(encoding, train), train.correct, self.ridge)}

    def predict(self, weights: Weights, data: Histories) -> Prediction:
        return Prediction(sigmoid(regression.design(self._blocks(weights, data)) @ weights["weights"]))

    def _blocks(self, encoding: Weights, data: Histories) -> list[Block]:
        own = np.column_stack([np.ones(data.n_rows), np.log1p(regression.earlier_answers_on_skill(data))])
        numbers, categories = other_columns.encode(encoding, data)
        # A block that is switched off holds zeros, so that every model has its weights in the same places.
        return [
            Block(own),
            Block(np.log1p(regression.earlier_answers(data)) * self.other_skills),
            Block(own, data.skill, data.n_known_skills),
            Block(((data.item >= 0) * self.items)[:, None], data.item + 1, data.items.size + 1),
            Block(np.hstack([np.nan_to_num(numbers), np.isnan(numbers)])),
            *(one_hot(*category) for category in categories),
        ]
