"""Logistic regression with a ridge penalty, on a sparse design that is put together from blocks of columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kt_ray.models.base import sigmoid
from kt_ray.models.histories import Histories


class Block(NamedTuple):
    """The same few features for every row, with a set of weights for each group, such as each skill."""

    values: NDArray[Any]  # (row, feature)
    group: NDArray[Any] | int = 0  # (row,). A row outside 0 to `n_groups` gets nothing from this block.
    n_groups: int = 1

    @property
    def n_weights(self) -> int:
        return int(self.n_groups * self.values.shape[1])


def one_hot(group: NDArray[Any], n_groups: int) -> Block:
    return Block(np.ones((group.size, 1)), group, n_groups)


def design(blocks: Sequence[Block]) -> Any:
    """A sparse matrix (row, weight). Each block's weights follow the one before, by group and then by feature."""
    from scipy import sparse

    values, columns, first = [], [], 0
    for block in blocks:
        group, width = np.broadcast_to(block.group, len(block.values))[:, None], block.values.shape[1]
        is_known = (group >= 0) & (group < block.n_groups)
        values.append(block.values * is_known)
        columns.append((first + width * group + np.arange(width)) * is_known)
        first += block.n_weights
    indices = np.hstack(columns)
    starts = np.arange(0, indices.size + 1, indices.shape[1])
    return sparse.csr_array((np.hstack(values).ravel(), indices.ravel(), starts), (len(indices), first))


def fit_weights(blocks: Sequence[Block], correct: NDArray[np.int8], ridge: float) -> NDArray[np.float64]:
    """Those with the least summed log loss plus ridge / 2 * |weights|^2."""
    from scipy.optimize import minimize

    features = design(blocks)
    features.eliminate_zeros()
    # Scaling each weight by its curvature cuts the steps needed severalfold.
    scale = 1 / np.sqrt(0.2 * np.bincount(features.indices, features.data**2, features.shape[1]) + ridge)

    def loss(scaled: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        weights = scaled * scale
        logit = features @ weights
        value = np.logaddexp(0, logit).sum() - logit @ correct + ridge / 2 * weights @ weights
        return value, scale * (features.T @ (sigmoid(logit) - correct) + ridge * weights)

    found = minimize(loss, np.zeros(scale.size), jac=True, method="L-BFGS-B", options={"ftol": 1e-7, "maxiter": 300})
    return np.asarray(found.x * scale)


def by_block(weights: NDArray[np.float64], blocks: Sequence[Block]) -> list[NDArray[np.float64]]:
    """For each block, its weights (group, feature)."""
    parts = np.split(weights, np.cumsum([block.n_weights for block in blocks])[:-1])
    return [own.reshape(block.n_groups, block.values.shape[1]) for own, block in zip(parts, blocks, strict=True)]


def earlier_answers(data: Histories) -> NDArray[np.int64]:
    """(row, 2): how many of the history's earlier responses were right, and how many wrong."""
    starts = data.response_offsets()
    response = np.repeat(np.arange(starts.size - 1), np.diff(starts))
    first = response[data.offsets[:-1]][data.student()]
    rights = np.append(0, np.cumsum(data.correct[starts[:-1]], dtype=np.int64))
    earlier_rights = rights[response] - rights[first]
    return np.stack([earlier_rights, response - first - earlier_rights], axis=1)


def earlier_answers_on_skill(data: Histories) -> NDArray[np.int64]:
    """The same, of the responses on each row's own skill."""
    apart, rows = data.by_skill()
    counts = np.empty((data.n_rows, 2), np.int64)
    counts[rows] = earlier_answers(apart)
    return counts
