"""BKT with a guess and a slip for each item, after Pardos and Heffernan's KT-IDEM (2011)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from kt_core.jit.kernel import kernel
from kt_ray.models.base import Model, Prediction, Weights, require_positive
from kt_ray.models.bkt.model import BKT
from kt_ray.models.bkt.trace import Floats, trace
from kt_ray.models.histories import Histories

_PLAIN = BKT(objective="likelihood")
_LEAST_CHANCE = 1e-4


@dataclass(frozen=True)
class BKTItems(Model):
    """It starts from the skill's plain BKT, and takes steps of expectation-maximisation.

    Each item begins with `shrinkage` made-up answers at the skill's own guess, and as many at its slip. So an item with
    few answers stays near its skill, and one that training never met is the same as its skill.
    """

    per_skill: ClassVar[bool] = True
    by_item: ClassVar[tuple[str, ...]] = ("item_guess", "item_slip")

    shrinkage: float = 7.0
    steps: int = 20

    def __post_init__(self) -> None:
        require_positive(self, "shrinkage", "steps")

    def bounds(self) -> dict[str, tuple[float, float]]:
        return _PLAIN.bounds()

    def fit(self, train: Histories, rng: np.random.Generator) -> Weights:
        weights, n_items = _PLAIN.fit(train, rng), train.items.size
        weights |= {f"item_{name}": np.full(n_items, weights[name]) for name in ("guess", "slip")}
        firsts, lasts, has_item = train.offsets[:-1], train.offsets[1:] - 1, train.item >= 0
        for _ in range(self.steps if n_items else 0):
            guess, slip = _by_row(weights, train)
            p, unmastered = trace(train, weights, guess, slip)
            unmastered = _with_hindsight(train.correct, train.offsets, p, unmastered, guess, float(weights["learn"]))
            learned = unmastered[firsts].sum() - unmastered[lasts].sum()
            found = {
                "prior": 1 - unmastered[firsts].mean(),
                "learn": learned / max(unmastered.sum() - unmastered[lasts].sum(), _LEAST_CHANCE),
            }
            weights |= {name: np.array(np.clip(value, *self.bounds()[name])) for name, value in found.items()}
            chances = {"guess": (unmastered, train.correct), "slip": (1 - unmastered, 1 - train.correct)}
            for name, (could, did) in chances.items():
                tries, hits = (
                    np.bincount(train.item[has_item], own[has_item], n_items) for own in (could, could * did)
                )
                shrunk = (hits + self.shrinkage * weights[name]) / (tries + self.shrinkage)
                weights[f"item_{name}"] = np.clip(shrunk, _LEAST_CHANCE, 1 - _LEAST_CHANCE)
        return weights

    def predict(self, weights: Weights, data: Histories) -> Prediction:
        p, unmastered = trace(data, weights, *_by_row(weights, data))
        return Prediction(p, 1 - unmastered)


def _by_row(weights: Weights, data: Histories) -> list[Floats]:
    """The guess and the slip. An unknown item is -1, so it gets the skill's own, which is put last."""
    return [np.append(weights[f"item_{name}"], weights[name])[data.item] for name in ("guess", "slip")]


@kernel
def _with_hindsight(
    correct: NDArray[np.int8], offsets: NDArray[np.int64], p: Floats, unmastered: Floats, guess: Floats, learn: float
) -> Floats:
    """P(not mastered) at each row, given all of the history's answers. It is only for fitting."""
    known = np.empty(p.size)
    for s in range(offsets.size - 1):
        for t in range(offsets[s + 1] - 1, offsets[s] - 1, -1):
            known[t] = unmastered[t] * (guess[t] / p[t] if correct[t] else (1 - guess[t]) / (1 - p[t]))
            if t + 1 < offsets[s + 1]:
                # The student was still unmastered at the next row, or had learned just then.
                known[t] = known[t + 1] + (1 - known[t + 1]) * known[t] * learn / (1 - unmastered[t + 1])
    return known
