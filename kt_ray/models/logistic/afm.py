"""The Additive Factors Model (Cen, Koedinger and Junker, 2006): each practice helps alike, whatever its outcome."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kt_ray.models.base import Model, Prediction, Weights, require_positive, sigmoid
from kt_ray.models.histories import Histories
from kt_ray.models.logistic import regression
from kt_ray.models.logistic.regression import Block, one_hot


@dataclass(frozen=True)
class AFM(Model):
    """logit p = the student's ability + easiness of skill + learning rate of skill * earlier opportunities on it

    Abilities are fitted so that the weak students, who stay longer, do not flatten the learning rates. The students
    who are predicted were not fitted, so they have the average ability, which is 0.
    """

    by_skill: ClassVar[tuple[str, ...]] = ("easiness", "learning_rate")

    abilities: bool = True
    ridge: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "ridge")

    def fit(self, train: Histories, rng: np.random.Generator) -> Weights:
        blocks = [Block(np.column_stack([np.ones(train.n_rows), _practice(train)]), train.skill, train.skills.size)]
        if self.abilities:
            blocks.append(one_hot(train.student(), train.n_students))
        of_skills = regression.by_block(regression.fit_weights(blocks, train.correct, self.ridge), blocks)[0]
        return dict(zip(self.by_skill, of_skills.T, strict=True))

    def predict(self, weights: Weights, data: Histories) -> Prediction:
        easiness, rate = (weights[name][data.skill] for name in self.by_skill)
        return Prediction(sigmoid(easiness + rate * _practice(data)))


def _practice(data: Histories) -> np.ndarray:
    return np.asarray(regression.earlier_answers_on_skill(data).sum(axis=1))
