"""BKT whose starting mastery of a skill depends on how the student has done on other skills."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from kt_core.grouping import rows_by_number
from kt_core.jit.kernel import kernel
from kt_ray.models.base import Model, Prediction, Weights, require_positive, sigmoid
from kt_ray.models.bkt.model import BKT
from kt_ray.models.bkt.trace import Floats, trace
from kt_ray.models.histories import Histories

_PLAIN = BKT()
_WEIGHTS = {"form_weight": (0.0, 60.0), "breadth_weight": (-3.0, 3.0)}
# Each weight is sought in steps of about this size.
_SCALE = np.array([10.0, 0.5])
# The weights are fitted to this many of each history's first responses. Later ones hardly depend on them.
_OPPORTUNITIES_FITTED = 4


@dataclass(frozen=True)
class BKTPrior(Model):
    """A student has a `total` and a `count`, which start at 0. After each response, at opportunity n of its skill:

        total = decay * total + (answer - the skill's first_rate, or later_rate if n > 1) / sqrt(n)
        count = decay * count + 1 / sqrt(n)

    When they meet a new skill, its starting mastery is the sigmoid of

        start + form_weight * total / (count + pseudo_count) + breadth_weight * log(1 + the skills they have met)

    From there it is plain BKT, with the learn, guess and slip that `bkt` finds.
    """

    by_skill: ClassVar[tuple[str, ...]] = ("start", "learn", "guess", "slip", "first_rate", "later_rate")

    decay: float = 0.98
    pseudo_count: float = 8.0

    def __post_init__(self) -> None:
        require_positive(self, "pseudo_count")
        if not 0 < self.decay <= 1:
            raise ValueError("decay must be above 0 and at most 1")

    def bounds(self) -> dict[str, tuple[float, float]]:
        return _PLAIN.bounds() | _WEIGHTS

    def fit(self, train: Histories, rng: np.random.Generator) -> Weights:
        """Plain BKT for each skill, and then the two weights with the least squared error."""
        from scipy.optimize import minimize

        apart, rows = train.by_skill()
        firsts = apart.offsets[:-1]
        skill = apart.skill[firsts]
        of_skills = [_PLAIN.fit(apart.select(histories), rng) for _, histories in rows_by_number(skill)]
        weights = {name: np.array([own[name] for own in of_skills]) for name in of_skills[0]}
        practice = np.arange(apart.n_rows) - np.repeat(firsts, np.diff(apart.offsets))
        for name, counted in (("first_rate", practice == 0), ("later_rate", practice > 0)):
            rights, responses = (np.bincount(apart.skill, own) for own in (counted & (apart.correct == 1), counted))
            weights[name] = (rights + 2 * train.correct.mean()) / (responses + 2)

        # A skill's average student keeps the prior that BKT found.
        prior, evidence = weights.pop("prior"), self._evidence(weights, train)[rows[firsts]]
        average = np.column_stack([np.bincount(skill, own) / np.bincount(skill) for own in evidence.T])
        early = apart.where(practice < _OPPORTUNITIES_FITTED)

        def with_weights(scaled: Floats) -> Weights:
            start = np.log(prior / (1 - prior)) - average @ (scaled * _SCALE)
            return weights | {"start": start} | dict(zip(_WEIGHTS, map(np.array, scaled * _SCALE), strict=True))

        def loss(scaled: Floats) -> float:
            return float(np.mean((_trace(with_weights(scaled), early, evidence)[0] - early.correct) ** 2))

        bounds = np.array(list(_WEIGHTS.values())) / _SCALE[:, None]
        return with_weights(minimize(loss, [1.0, 0.0], bounds=bounds, options={"ftol": 1e-6}).x)

    def predict(self, weights: Weights, data: Histories) -> Prediction:
        apart, rows = data.by_skill()
        p, unmastered = np.empty((2, data.n_rows))
        p[rows], unmastered[rows] = _trace(weights, apart, self._evidence(weights, data)[rows[apart.offsets[:-1]]])
        return Prediction(p, 1 - unmastered)

    def _evidence(self, weights: Weights, data: Histories) -> Floats:
        rates, responses = np.column_stack([weights["first_rate"], weights["later_rate"]]), data.response_offsets()
        return _evidence(data.offsets, responses, data.skill, data.correct, rates, self.decay, self.pseudo_count)


def _trace(weights: Weights, apart: Histories, evidence: Floats) -> tuple[Floats, Floats]:
    skill = apart.skill[apart.offsets[:-1]]
    shift = sum(weights[name] * own for name, own in zip(_WEIGHTS, evidence.T, strict=True))
    of_history = {"prior": sigmoid(weights["start"][skill] + shift), "learn": weights["learn"][skill]}
    return trace(apart, of_history, weights["guess"][apart.skill], weights["slip"][apart.skill])


@kernel
def _evidence(
    offsets: NDArray[Any],
    responses: NDArray[Any],
    skill: NDArray[Any],
    correct: NDArray[Any],
    rates: Floats,
    decay: float,
    pseudo_count: float,
) -> Floats:
    """(row, 2): the form and the breadth before it. A response with several skills adds the mean of their terms."""
    evidence, opportunity = np.empty((skill.size, 2)), np.zeros(len(rates))
    r = 0
    for s in range(offsets.size - 1):
        total = count = n_met = breadth = 0.0
        while responses[r] < offsets[s + 1]:
            for t in range(responses[r], responses[r + 1]):
                evidence[t, 0], evidence[t, 1] = total / (count + pseudo_count), breadth
            total, count = decay * total, decay * count
            for t in range(responses[r], responses[r + 1]):
                opportunity[skill[t]] += 1
                n = opportunity[skill[t]]
                share = 1 / (np.sqrt(n) * (responses[r + 1] - responses[r]))
                total, count = total + share * (correct[t] - rates[skill[t], int(n > 1)]), count + share
                if n == 1:
                    n_met += 1
                    breadth = np.log1p(n_met)
            r += 1
        for t in range(offsets[s], offsets[s + 1]):
            opportunity[skill[t]] = 0
    return evidence
