"""BKT's loss on one skill, for many parameter values at once.

Students who have given the same answers so far are in the same state, so the kernels walk the tree of
answer prefixes instead of the responses. The recurrence is that of `trace.py`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kt_core.jit.kernel import inlined, kernel
from kt_core.jit.simd import LANES, load, log, registers, store, zeros

# In the order of `bkt.PARAMETERS`.
PRIOR, LEARN, GUESS, SLIP, FORGET = range(5)
N_PARAMETERS = 5
_N_PAIRS = N_PARAMETERS**2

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
def _node_loss(p: Any, wrongs: Any, rights: Any, likelihood: bool) -> Any:
    if likelihood:
        return 0 - rights * log(p) - wrongs * log(1 - p)
    return rights + p * ((wrongs + rights) * p - (rights + rights))


@kernel
def screen(tree: Tree, points: NDArray[np.float32], likelihood: bool) -> NDArray[np.float32]:
    """The loss at each point, in single precision: good for ranking, not for choosing among near ties.

    points : (N_PARAMETERS, n), C-contiguous, n a multiple of LANES
    """
    n = points.shape[1]
    block = 16 * LANES  # Enough independent chains to hide the latency of division, and still in L1.
    losses = np.empty(n, np.float32)
    state = np.empty((tree[:, TARGET].max() + 1, block), np.float32)
    # For each vector of points: the chance of a wrong answer without mastery and with it, the same for a
    # right answer, forget, 1 - learn - forget, dp / du, and the loss so far.
    terms = np.empty((block // LANES, 8, LANES), np.float32)
    for first in range(0, n, block):
        size = min(block, n - first)
        for k in range(0, size, LANES):
            guess, slip = load(points, GUESS * n + first + k), load(points, SLIP * n + first + k)
            # The floor keeps clear of subnormal numbers, which are slow.
            forget = load(points, FORGET * n + first + k) + 1e-30
            keep = 1 - load(points, LEARN * n + first + k) - forget
            u, gap = 1 - load(points, PRIOR * n + first + k), guess + slip - 1
            loss = _node_loss(1 - slip + u * gap, tree[0, WRONGS], tree[0, RIGHTS], likelihood)
            store(state, k, u)
            for i, term in enumerate((1 - guess, slip, guess, 1 - slip, forget, keep, gap, loss)):
                store(terms, 8 * k + i * LANES, term)
        for node in range(1, tree.shape[0]):
            wrongs, rights = np.float32(tree[node, WRONGS]), np.float32(tree[node, RIGHTS])
            source, target = tree[node, SOURCE] * block, tree[node, TARGET] * block
            chances = 2 * LANES * tree[node, ANSWER]
            for k in range(0, size, LANES):
                u, at = load(state, source + k), 8 * k
                unmastered, b = u * load(terms, at + chances), load(terms, at + chances + LANES)
                q = unmastered / (unmastered + (b - u * b))
                u = load(terms, at + 4 * LANES) + q * load(terms, at + 5 * LANES)
                store(state, target + k, u)
                p = load(terms, at + 3 * LANES) + u * load(terms, at + 6 * LANES)
                loss = load(terms, at + 7 * LANES) + _node_loss(p, wrongs, rights, likelihood)
                store(terms, at + 7 * LANES, loss)
        for k in range(0, size, LANES):
            store(losses, first + k, load(terms, 8 * k + 7 * LANES))
    return losses


@inlined
def _add_row(gradient: Any, curvature: Any, i: int, dp: Any, slope: Any, bend: Any) -> None:
    store(gradient, i * LANES, load(gradient, i * LANES) + slope * dp[i])
    for j in range(i + 1):
        cell = (i * N_PARAMETERS + j) * LANES
        store(curvature, cell, load(curvature, cell) + bend * dp[i] * dp[j])


@inlined
def _as_array(vectors: Any, n: int) -> NDArray[np.float64]:
    array = np.empty((n, LANES))
    for i in range(n):
        store(array, i * LANES, load(vectors, i * LANES))
    return array


@kernel
def derivatives(
    tree: Tree, points: NDArray[np.float64], likelihood: bool, of_forget: bool
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
    """The loss (LANES,), its gradient (5, LANES) and the lower triangle of its Gauss-Newton matrix
    (5, 5, LANES), at the points (5, LANES). Without `of_forget`, the entries of forget are left at zero."""
    stride = (N_PARAMETERS + 1) * LANES
    state = np.empty((tree[:, TARGET].max() + 1, stride))  # du / d(each parameter), then u.
    gradient, curvature = registers(points, N_PARAMETERS), registers(points, _N_PAIRS)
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
            store(state, target + i * LANES, du[i] if of_forget or i != FORGET else zero)
        # A call for each row, so that every index is a constant and `dp` stays in registers.
        _add_row(gradient, curvature, PRIOR, dp, slope, bend)
        _add_row(gradient, curvature, LEARN, dp, slope, bend)
        _add_row(gradient, curvature, GUESS, dp, slope, bend)
        _add_row(gradient, curvature, SLIP, dp, slope, bend)
        if of_forget:
            _add_row(gradient, curvature, FORGET, dp, slope, bend)
    curvatures = _as_array(curvature, _N_PAIRS).reshape(N_PARAMETERS, N_PARAMETERS, LANES)
    losses = np.empty(LANES)
    store(losses, 0, loss)
    return losses, _as_array(gradient, N_PARAMETERS), curvatures
