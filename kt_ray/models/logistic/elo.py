"""Elo ratings for students, overall and on each skill, against fitted difficulties of skills and items."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from kt_core.jit.kernel import kernel
from kt_ray.models.base import Model, Prediction, Weights, require_positive, sigmoid
from kt_ray.models.histories import Histories

Floats = NDArray[np.float64]

_ROUNDS = 6


@dataclass(frozen=True)
class Elo(Model):
    """p = sigmoid(ease of skill + ease of item + overall rating + rating on the skill)

    After each answer both ratings move by (answer - p) times a step that shrinks from its first size to its last.
    A new skill has the mean ease of the others.
    """

    predicts_new_skills: ClassVar[bool] = True

    first_step: float = 0.5
    last_step: float = 0.1
    first_skill_step: float = 0.5
    last_skill_step: float = 0.3
    item_ridge: float = 2.0

    def __post_init__(self) -> None:
        require_positive(self, "item_ridge")

    def ratings(self, data: Histories, ease: Floats) -> Floats:
        """(row, 2): the overall and the skill's rating before each row, given each row's ease."""
        steps = (self.first_step, self.last_step, self.first_skill_step, self.last_skill_step)
        return _ratings(data.offsets, data.response_offsets(), data.skill, data.correct, ease, data.skills.size, *steps)

    def fit(self, train: Histories, rng: np.random.Generator) -> Weights:
        """Rate the students and take a Newton step on the eases, in turn."""
        weights = {"skill_ease": np.zeros(train.skills.size), "item_ease": np.zeros(train.items.size + 1)}
        for _ in range(_ROUNDS):
            rating = self.ratings(train, _ease(weights, train)).sum(axis=1)
            for name, index, ridge in (
                ("skill_ease", train.skill, 1.0),
                ("item_ease", train.item + 1, self.item_ridge),
            ):
                p, ease = sigmoid(_ease(weights, train) + rating), weights[name]
                slope = np.bincount(index, train.correct - p, ease.size) - ridge * ease
                ease += np.clip(slope / (np.bincount(index, p * (1 - p), ease.size) + ridge), -1, 1)
            weights["item_ease"][0] = 0  # Stands for no item, or an unknown one.
        return weights

    def predict(self, weights: Weights, data: Histories) -> Prediction:
        ease = _ease(weights, data)
        return Prediction(sigmoid(ease + self.ratings(data, ease).sum(axis=1)))


def _ease(weights: Weights, data: Histories) -> Floats:
    of_skill = data.of_skill(weights["skill_ease"], new=weights["skill_ease"].mean())
    return np.asarray(of_skill + weights["item_ease"][data.item + 1])


@kernel
def _ratings(
    offsets: NDArray[Any],
    responses: NDArray[Any],
    skill: NDArray[Any],
    correct: NDArray[Any],
    ease: Floats,
    n_skills: int,
    first_step: float,
    last_step: float,
    first_skill_step: float,
    last_skill_step: float,
) -> Floats:
    ratings = np.empty((skill.size, 2))
    on_skill, practice = np.zeros(n_skills), np.zeros(n_skills)
    r = 0
    for s in range(offsets.size - 1):
        overall, answered = 0.0, 0
        while responses[r] < offsets[s + 1]:
            surprise = 0.0
            for t in range(responses[r], responses[r + 1]):
                k = skill[t]
                ratings[t, 0], ratings[t, 1] = overall, on_skill[k]
                own = correct[t] - 1 / (1 + np.exp(-(ease[t] + overall + on_skill[k])))
                # A response's skills are distinct, so this changes nothing that its other rows read.
                on_skill[k] += own * (last_skill_step + (first_skill_step - last_skill_step) / (1 + 0.3 * practice[k]))
                practice[k] += 1
                surprise += own / (responses[r + 1] - responses[r])
            overall += surprise * (last_step + (first_step - last_step) / (1 + 0.15 * answered))
            answered += 1
            r += 1
        for t in range(offsets[s], offsets[s + 1]):
            on_skill[skill[t]] = practice[skill[t]] = 0
    return ratings
