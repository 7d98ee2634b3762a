"""BKT's loss on one skill, for many parameter values at once.

Students who have given the same answers so far are in the same state, so the kernels walk the tree of
answer prefixes instead of the responses. The recurrence is that of `bkt._trace`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kt_core.kernel import inlined, kernel
from kt_ray.models.simd import LANES, load, log, store, zeros

PARAMETERS = ("prior", "learn", "guess", "slip", "forget")
PRIOR, LEARN, GUESS, SLIP, FORGET = range(5)
N_PARAMETERS = len(PARAMETERS)

# One row per node, depth first, in these columns. A node reads its parent's state from slot SOURCE and
# keeps its own in slot TARGET. A last child takes over its parent's slot, so few are needed.
Tree = NDArray[np.int32]
ANSWER, SOURCE, TARGET, WRONGS, RIGHTS = range(5)


@kernel
def prefix_tree(correct: NDArray[np.int8], offsets: NDArray[np.int64]) -> Tree:
    """A node is a run of answers; it counts the wrong and right answers that came next."""
    children = np.zeros((correct.size + 1, 2), np.int32)
    counts = np.zeros((correct.size + 1, 2), np.int32)
    n_nodes = 1
    for s in range(offsets.size - 1):
        node = 0
        for t in range(offsets[s], offsets[s + 1]):
            answer = correct[t]
            counts[node, answer] += 1
            if t + 1 < offsets[s + 1] and children[node, answer] == 0:
                children[node, answer] = n_nodes
                n_nodes += 1
            node = children[node, answer]

    tree = np.empty((n_nodes, 5), np.int32)
    pending = np.zeros((n_nodes + 1, 4), np.int32)
    n_pending = 1
    for row in range(n_nodes):
        n_pending -= 1
        node, slot = pending[n_pending, 3], pending[n_pending, TARGET]
        for column in (ANSWER, SOURCE, TARGET):
            tree[row, column] = pending[n_pending, column]
        tree[row, WRONGS], tree[row, RIGHTS] = counts[node, 0], counts[node, 1]
        target = slot
        for branch in range(2):
            if children[node, branch]:
                pending[n_pending, ANSWER], pending[n_pending, SOURCE] = branch, slot
                pending[n_pending, TARGET], pending[n_pending, 3] = target, children[node, branch]
                n_pending += 1
                target += 1
    return tree


@inlined
def _node_loss(p: Any, wrongs: int, rights: int, likelihood: bool) -> Any:
    if likelihood:
        return 0 - rights * log(p) - wrongs * log(1 - p)
    return rights + p * ((wrongs + rights) * p - 2 * rights)


@kernel
def screen(tree: Tree, points: NDArray[np.float32], likelihood: bool) -> NDArray[np.float32]:
    """The loss at each point, in single precision: good for ranking, not for choosing among near ties.

    points : (N_PARAMETERS, n), C-contiguous, n a multiple of LANES
    """
    n = points.shape[1]
    block = 16 * LANES  # Enough independent chains to hide the latency of division, and still in L1.
    loss = np.zeros(n, np.float32)
    state = np.empty((tree[:, TARGET].max() + 1, block), np.float32)
    for first in range(0, n, block):
        for node in range(tree.shape[0]):
            answer, wrongs, rights = tree[node, ANSWER], tree[node, WRONGS], tree[node, RIGHTS]
            source, target = tree[node, SOURCE] * block - first, tree[node, TARGET] * block - first
            for k in range(first, min(first + block, n), LANES):
                guess, slip = load(points, GUESS * n + k), load(points, SLIP * n + k)
                if node == 0:
                    u = 1 - load(points, PRIOR * n + k)
                else:
                    u = load(state, source + k)
                    a, b = (guess, 1 - slip) if answer else (1 - guess, slip)
                    q = u * a / (u * a + (b - u * b))
                    # The floor keeps clear of subnormal numbers, which are slow.
                    forget = load(points, FORGET * n + k) + 1e-30
                    u = forget + q * (1 - load(points, LEARN * n + k) - forget)
                store(state, target + k, u)
                p = (1 - slip) - u * (1 - slip - guess)
                store(loss, k, load(loss, k) + _node_loss(p, wrongs, rights, likelihood))
    return loss


@kernel
def derivatives(
    tree: Tree, points: NDArray[np.float64], likelihood: bool
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
    """The loss (LANES,), its gradient (5, LANES) and the lower triangle of its Gauss-Newton matrix
    (5, 5, LANES), at the points (5, LANES)."""
    stride = (N_PARAMETERS + 1) * LANES
    state = np.empty((tree[:, TARGET].max() + 1, stride))  # du / d(each parameter), then u.
    gradient = np.zeros((N_PARAMETERS, LANES))
    curvature = np.zeros((N_PARAMETERS, N_PARAMETERS, LANES))
    zero = loss = zeros(points)
    guess, slip = load(points, GUESS * LANES), load(points, SLIP * LANES)
    forget = load(points, FORGET * LANES) + 1e-120
    keep = 1 - load(points, LEARN * LANES) - forget
    gap = guess + slip - 1  # dp / du
    for node in range(tree.shape[0]):
        if node == 0:
            u = 1 - load(points, PRIOR * LANES)
            du = (zero - 1, zero, zero, zero, zero)
        else:
            source = tree[node, SOURCE] * stride
            u = load(state, source + N_PARAMETERS * LANES)
            # a and b: the chance of this answer without mastery, and with it.
            a, b, sign = (guess, 1 - slip, 1.0) if tree[node, ANSWER] else (1 - guess, slip, -1.0)
            inverse = 1 / (b + u * (a - b))
            q = u * a * inverse
            scale = keep * inverse * inverse
            carry, direct = scale * a * b, scale * u * (1 - u) * sign
            du = (
                carry * load(state, source + PRIOR * LANES),
                carry * load(state, source + LEARN * LANES) - q,
                carry * load(state, source + GUESS * LANES) + direct * b,
                carry * load(state, source + SLIP * LANES) + direct * a,
                carry * load(state, source + FORGET * LANES) + (1 - q),
            )
            u = forget + q * keep
        target = tree[node, TARGET] * stride
        store(state, target + N_PARAMETERS * LANES, u)
        p = (1 - slip) + u * gap
        dp = (gap * du[0], gap * du[1], gap * du[2] + u, gap * du[3] + (u - 1), gap * du[4])
        wrongs, rights = tree[node, WRONGS], tree[node, RIGHTS]
        loss += _node_loss(p, wrongs, rights, likelihood)
        weight = 1 / (p * (1 - p)) if likelihood else zero + 2
        slope, bend = weight * ((wrongs + rights) * p - rights), weight * (wrongs + rights)
        for i in range(N_PARAMETERS):
            store(state, target + i * LANES, du[i])
            store(gradient, i * LANES, load(gradient, i * LANES) + slope * dp[i])
            for j in range(i + 1):
                cell = (i * N_PARAMETERS + j) * LANES
                store(curvature, cell, load(curvature, cell) + bend * dp[i] * dp[j])
    losses = np.empty(LANES)
    store(losses, 0, loss)
    return losses, gradient, curvature
