"""DAS3H (Choffin, Popineau, Bourda and Vie, 2019): logistic regression on recent practice, in windows of time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from kt_core.jit.kernel import kernel
from kt_ray.models.base import Model, Prediction, Weights, require_positive, sigmoid
from kt_ray.models.histories import Histories
from kt_ray.models.logistic import regression
from kt_ray.models.logistic.regression import Block, one_hot

WINDOWS = {"hour": 3600.0, "day": 86_400.0, "week": 7 * 86_400.0, "month": 30 * 86_400.0, "ever": np.inf}


@dataclass(frozen=True)
class DAS3H(Model):
    """logit p = easiness of skill + ease of item + the sum over the windows of a log(1 + rights) + b log(1 + attempts)

    The counts are of the student's earlier responses on the skill, and each skill has its own a and b for each window.
    A log with no times has only the last window.
    """

    by_skill: ClassVar[tuple[str, ...]] = (
        "easiness",
        *(f"{counted}_{window}" for window in WINDOWS for counted in ("rights", "attempts")),
    )

    ridge: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "ridge")

    def fit(self, train: Histories, rng: np.random.Generator) -> Weights:
        blocks = [Block(_features(train), train.skill, train.skills.size), one_hot(train.item, train.items.size)]
        of_skills, of_items = regression.by_block(regression.fit_weights(blocks, train.correct, self.ridge), blocks)
        # The last item stands for an unknown one.
        return dict(zip(self.by_skill, of_skills.T, strict=True)) | {"item_ease": np.append(of_items, 0)}

    def predict(self, weights: Weights, data: Histories) -> Prediction:
        of_skills = np.column_stack([weights[name] for name in self.by_skill])[data.skill]
        return Prediction(sigmoid((of_skills * _features(data)).sum(axis=1) + weights["item_ease"][data.item]))


def _features(data: Histories) -> NDArray[np.float64]:
    apart, rows = data.by_skill()
    features = np.ones((data.n_rows, 1 + 2 * len(WINDOWS)))
    now, windows = data.time_known_beforehand()[rows], np.array(list(WINDOWS.values()))
    features[rows, 1:] = np.log1p(_counts(apart.offsets, apart.correct, apart.time, now, windows))
    return features


@kernel
def _counts(offsets: NDArray[Any], correct: NDArray[Any], time: NDArray[Any], now: NDArray[Any], windows: Any) -> Any:
    """(row, 2 * window): the earlier right answers, and all the earlier ones, that are less than a window old."""
    counts = np.zeros((correct.size, 2 * windows.size))
    for s in range(offsets.size - 1):
        for w, window in enumerate(windows):
            oldest, rights = offsets[s], 0
            for t in range(offsets[s], offsets[s + 1]):
                while window < np.inf and oldest < t and not now[t] - time[oldest] < window:
                    rights -= correct[oldest]
                    oldest += 1
                counts[t, 2 * w], counts[t, 2 * w + 1] = rights, t - oldest
                rights += correct[t]
    return counts
