"""Best-LR (Gervet, Koedinger, Schneider and Mitchell, 2020): logistic regression on log counts of earlier answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kt_ray.models.base import Model, Prediction, Weights, require_positive, sigmoid
from kt_ray.models.histories import Histories


@dataclass(frozen=True)
class BestLR(Model):
    """With s and f the logs of one more than the earlier right and wrong answers:

    logit p = (a + a_skill) + (b + b_skill) s_skill + (c + c_skill) f_skill + d s_all + e f_all + ease of item

    The two switches give the nested models that show where a lead comes from.
    """

    other_skills: bool = True
    items: bool = True
    ridge: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "ridge")

    def fit(self, train: Histories, rng: np.random.Generator) -> Weights:
        from scipy.optimize import minimize

        features = self._features(train)
        # Scaling each weight by its curvature cuts the steps needed severalfold.
        scale = 1 / np.sqrt(0.2 * np.bincount(features.indices, features.data**2, features.shape[1]) + self.ridge)

        def loss(scaled: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            weights = scaled * scale
            logit = features @ weights
            value = np.logaddexp(0, logit).sum() - logit @ train.correct + self.ridge / 2 * weights @ weights
            return value, scale * (features.T @ (sigmoid(logit) - train.correct) + self.ridge * weights)

        found = minimize(
            loss, np.zeros(scale.size), jac=True, method="L-BFGS-B", options={"ftol": 1e-7, "maxiter": 300}
        )
        return {"weights": found.x * scale}

    def predict(self, weights: Weights, data: Histories) -> Prediction:
        return Prediction(sigmoid(self._features(data) @ weights["weights"]))

    def _features(self, data: Histories) -> Any:
        from scipy import sparse

        apart, rows = data.by_skill()
        own = np.ones((data.n_rows, 3))
        own[rows, 1:] = _log_counts(apart)
        values = [own, own, _log_counts(data) * self.other_skills, ((data.item >= 0) * self.items)[:, None]]
        n_fixed = 5 + 3 * data.skills.size
        columns: list[Any] = [
            [0, 1, 2],
            5 + 3 * data.skill[:, None] + np.arange(3),
            [3, 4],
            n_fixed + 1 + data.item[:, None],
        ]
        indices = np.hstack([np.broadcast_to(index, value.shape) for index, value in zip(columns, values, strict=True)])
        starts = np.arange(0, indices.size + 1, indices.shape[1])
        shape = (data.n_rows, n_fixed + 1 + data.items.size)
        return sparse.csr_array((np.hstack(values).ravel(), indices.ravel(), starts), shape)


def _log_counts(data: Histories) -> NDArray[np.float64]:
    """(row, 2): log(1 + the history's earlier right responses), and the same for wrong ones."""
    starts = data.response_offsets()
    response = np.repeat(np.arange(starts.size - 1), np.diff(starts))
    first = response[data.offsets[:-1]][data.student()]
    rights = np.append(0, np.cumsum(data.correct[starts[:-1]], dtype=np.int64))
    earlier_rights = rights[response] - rights[first]
    return np.log1p(np.stack([earlier_rights, response - first - earlier_rights], axis=1))
