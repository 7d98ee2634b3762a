"""Finding the BKT parameters of least loss: by descent from good seeds, or over a whole grid."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from kt_core.jit.kernel import kernel
from kt_core.jit.linear import solve_in_place
from kt_core.jit.simd import LANES
from kt_ray.models.bkt.tree import (
    FORGET,
    GUESS,
    LEARN,
    N_PARAMETERS,
    PRIOR,
    SLIP,
    Tree,
    derivatives,
    prefix_tree,
    screen,
)
from kt_ray.models.histories import Histories

Floats = NDArray[np.float64]
# The lowest and highest value of each parameter.
Box = tuple[tuple[float, float], ...]

# Where to seed the search between each parameter's limits. Rival optima differ most in the learning rate.
_SEED_LEVELS = (
    (0.02, 0.25, 0.5, 0.75, 0.97),
    (0.0, 0.03, 0.1, 0.25, 0.5, 0.95),
    (0.0, 0.5, 1.0),
    (0.03, 0.3, 0.65, 1.0),
    (0.0, 0.1, 0.4),
)
_GRID_STEP = 0.01
_MAX_STEPS = 200
_TOLERANCE = 1e-8  # A descent ends when a step gains less than this share of the loss.
_NEAR_THE_BOTTOM = 3e-3  # After a step that gains less than this share, the loss is taken to be quadratic.
_SAME_BASIN = 0.02  # A descent that comes this near the best one, in every parameter, is given up.
_TINY_TREE = 32  # But not with so little data, where descents that meet can still part.
_NODES_TO_SCREEN, _STUDENTS_TO_SCREEN = 300, 50  # At least.
_FINALISTS = 8 * LANES
_SMALL_TREE = 256  # Little data leaves more rival optima, and makes a second round of descents cheap.


def _grid_points(axes: Sequence[Floats]) -> Floats:
    """Every combination (parameter, point), the last repeated to fill whole vectors."""
    points = np.stack(np.meshgrid(*axes, indexing="ij")).reshape(len(axes), -1)
    return np.pad(points, ((0, 0), (0, -points.shape[1] % LANES)), mode="edge")


def exhaustive(train: Histories, box: Box, likelihood: bool) -> Floats:
    """The best point of the grid. The best few for each prior are settled in double precision."""
    tree = prefix_tree(train.correct, train.offsets)
    axes = [np.linspace(low, high, round((high - low) / _GRID_STEP) + 1) for low, high in box]
    points = _grid_points([axes[PRIOR][:1], *axes[1:]])
    rough_points = points.astype(np.float32)
    best, least = points[:, 0], np.inf
    for prior in axes[PRIOR]:
        points[PRIOR] = rough_points[PRIOR] = prior
        rough = screen(tree, rough_points, likelihood)
        n_finalists = min(_FINALISTS, rough.size)
        for batch in np.sort(rough.argpartition(n_finalists - 1)[:n_finalists]).reshape(-1, LANES):
            loss = derivatives(tree, np.ascontiguousarray(points[:, batch]), likelihood, False)[0]
            if loss.min() < least:
                best, least = points[:, batch[loss.argmin()]].copy(), loss.min()
    return best


def descend_from_seeds(train: Histories, box: Box, likelihood: bool) -> Floats:
    """The best of LANES bounded Levenberg-Marquardt descents, started from good and unlike seeds."""
    tree, (seeds, limits) = prefix_tree(train.correct, train.offsets), _seeds(box)
    loss = screen(_sample_tree(train, tree), seeds.astype(np.float32), likelihood)
    best_first = loss.argsort(kind="stable")
    found = [_descend(tree, _starts(seeds, best_first, (LEARN, GUESS, PRIOR, -1)), limits, likelihood)]
    # Limits that let mastery lower the chance of a right answer add optima of that kind.
    if len(tree) < _SMALL_TREE or box[GUESS][1] + box[SLIP][1] > 1:
        found.append(_descend(tree, _starts(seeds, best_first, (SLIP, PRIOR, GUESS, -1)), limits, likelihood))
    return min(found, key=lambda result: result[0])[1]


def _sample_tree(train: Histories, whole: Tree) -> Tree:
    """Seeds need only a rough order, which evenly spaced students give as well as all of them.

    Descents need them all: begun on a sample, they can gather in the wrong basin.
    """
    spacing = min(len(whole) // _NODES_TO_SCREEN, train.n_students // _STUDENTS_TO_SCREEN)
    if spacing < 2:
        return whole
    rows, offsets = train.rows_of(np.arange(0, train.n_students, spacing))
    return prefix_tree(train.correct[rows], offsets)


@lru_cache(maxsize=16)
def _seeds(box: Box) -> tuple[Floats, Floats]:
    """Seed points (parameter, point), and the limits (parameter, 2) as an array."""
    axes = [
        np.unique(low + (high - low) * np.array(levels)) for (low, high), levels in zip(box, _SEED_LEVELS, strict=True)
    ]
    return _grid_points(axes), np.array(box, dtype=np.float64)


@kernel
def _starts(seeds: Floats, best_first: NDArray[np.int64], vary: tuple[int, ...]) -> Floats:
    """For each parameter of `vary` in turn, the best seeds with a value that no start has yet; -1 takes any.

    The best seeds overall tend to lie in one basin.
    """
    starts = np.empty((N_PARAMETERS, LANES))
    n_starts = 0
    for parameter in vary:
        for seed in best_first:
            if n_starts == LANES:
                return starts
            tried = False
            for lane in range(n_starts if parameter >= 0 else 0):
                tried |= starts[parameter, lane] == seeds[parameter, seed]
            if not tried:
                for i in range(N_PARAMETERS):
                    starts[i, n_starts] = seeds[i, seed]
                n_starts += 1
    return starts


@kernel
def _descend(tree: Tree, trial: Floats, limits: Floats, likelihood: bool) -> tuple[float, Floats]:
    points = np.zeros((LANES, N_PARAMETERS))
    gradient = np.zeros((LANES, N_PARAMETERS))
    move, turn = np.empty(N_PARAMETERS), np.empty(N_PARAMETERS)
    curvature = np.empty((LANES, N_PARAMETERS, N_PARAMETERS))
    loss = np.full(LANES, np.inf)
    damping = np.full(LANES, 1e-2)
    moving = np.ones(LANES, np.bool_)
    for _ in range(_MAX_STEPS):
        new_loss, new_gradient, new_curvature = derivatives(
            tree, trial, likelihood, limits[FORGET, 0] < limits[FORGET, 1]
        )
        least = min(loss.min(), new_loss.min())
        for lane in range(LANES):
            if not moving[lane]:
                continue
            change = abs(loss[lane] - new_loss[lane])
            if new_loss[lane] < loss[lane]:
                for i in range(N_PARAMETERS):
                    move[i], turn[i] = trial[i, lane] - points[lane, i], new_gradient[i, lane] - gradient[lane, i]
                    points[lane, i], gradient[lane, i] = trial[i, lane], new_gradient[i, lane]
                    for j in range(i + 1):
                        curvature[lane, i, j] = curvature[lane, j, i] = new_curvature[i, j, lane]
                if change < _NEAR_THE_BOTTOM * new_loss[lane]:
                    _correct_curvature(curvature[lane], move, turn)
                loss[lane] = new_loss[lane]
                damping[lane] *= 0.3
            else:
                damping[lane] = max(8 * damping[lane], 1e-3)
            # A descent that would need a thousand more such steps to draw level is given up.
            moving[lane] = change > _TOLERANCE * loss[lane] + 1e-3 * (loss[lane] - least)
        best = loss.argmin()
        for lane in range(LANES):
            distance = 0.0
            for i in range(N_PARAMETERS):
                distance = max(distance, abs(points[lane, i] - points[best, i]))
            moving[lane] &= lane == best or distance > _SAME_BASIN or len(tree) < _TINY_TREE
            if moving[lane]:
                step = _step(points[lane], gradient[lane], curvature[lane], damping[lane], limits)
                for i in range(N_PARAMETERS):
                    trial[i, lane] = min(max(points[lane, i] + step[i], limits[i, 0]), limits[i, 1])
        if not moving.any():
            break
    return loss.min(), points[loss.argmin()]


@kernel
def _correct_curvature(curvature: Floats, move: Floats, turn: Floats) -> None:
    """One BFGS update, so that it agrees with how the last move turned the gradient.

    Answers are far from their predictions even at the optimum, so Gauss-Newton alone takes too short steps.
    """
    expected_turn = np.zeros(N_PARAMETERS)
    expected = seen = 0.0
    for i in range(N_PARAMETERS):
        for j in range(N_PARAMETERS):
            expected_turn[i] += curvature[i, j] * move[j]
        expected += move[i] * expected_turn[i]
        seen += move[i] * turn[i]
    if seen > 0.05 * expected > 0:
        for i in range(N_PARAMETERS):
            for j in range(N_PARAMETERS):
                curvature[i, j] += turn[i] * turn[j] / seen - expected_turn[i] * expected_turn[j] / expected


@kernel
def _step(point: Floats, gradient: Floats, curvature: Floats, damping: float, limits: Floats) -> Floats:
    """The least of the damped quadratic model within the limits, by holding each parameter that would
    leave them at its limit and solving again for the others."""
    n = N_PARAMETERS
    held = np.empty(n, np.bool_)
    for i in range(n):
        held[i] = point[i] <= limits[i, 0] if gradient[i] >= 0 else point[i] >= limits[i, 1]
    step = np.zeros(n)
    system = np.empty((n, n))
    while True:
        for i in range(n):
            for j in range(n):
                system[i, j] = 0.0 if held[i] else curvature[i, j]
            system[i, i] = 1.0 if held[i] else curvature[i, i] * (1 + damping) + 1e-3 * damping + 1e-12
            step[i] = step[i] if held[i] else -gradient[i]
        solve_in_place(system, step)
        first_out, nearest, limit_step = -1, 1.0, 0.0
        for i in range(n):
            room = limits[i, 1 if step[i] > 0 else 0] - point[i]
            if not held[i] and abs(room) < nearest * abs(step[i]):
                first_out, nearest, limit_step = i, abs(room / step[i]), room
        if first_out < 0:
            return step
        held[first_out], step[first_out] = True, limit_step
