"""The no-leak suite. Every built-in model passes it, and anyone's can be put through it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from safetensors import numpy as safetensors

from kt_core.errors import ColdstartError
from kt_ray.models.base import Model, validation_score
from kt_ray.models.fitted import Fitted, fit
from kt_ray.models.histories import UNKNOWN, Histories

_SKILLS, _ITEMS_PER_SKILL, _STUDENTS = 5, 6, 240
_TOLERANCE = 1e-6


class ModelCheckError(ColdstartError):
    """A model failed one of the checks."""


def example_log(rng: np.random.Generator, per_skill: bool, coin_flips: bool = False) -> Histories:
    """Students of different abilities. A third of the responses have two skills, unless the model sees only one."""
    student = np.repeat(np.arange(_STUDENTS), rng.integers(1, 40, _STUDENTS))
    position = np.arange(student.size) - np.searchsorted(student, student) + 1
    skill = rng.integers(1 if per_skill else _SKILLS, size=student.size)
    item = skill * _ITEMS_PER_SKILL + rng.integers(_ITEMS_PER_SKILL, size=student.size)
    logit = rng.normal(0, 1.2, _STUDENTS)[student] + np.sin(item) + 0.03 * position
    correct = rng.logistic(size=student.size) < (0 if coin_flips else logit)
    rows = np.repeat(np.arange(student.size), 1 + (rng.random(student.size) < 1 / 3) * (not per_skill))
    is_second = np.diff(rows, prepend=-1) == 0
    return Histories(
        offsets=np.searchsorted(student[rows], np.arange(_STUDENTS + 1)),
        position=position[rows].astype(np.int32),
        skill=((skill[rows] + is_second) % _SKILLS).astype(np.int32),
        item=item[rows].astype(np.int32),
        time=np.cumsum(rng.exponential(600, student.size))[rows],
        correct=correct[rows].astype(np.int8),
        skills=np.array([f"skill {k}" for k in range(_SKILLS)], object),
        items=np.array([f"item {k}" for k in range(_SKILLS * _ITEMS_PER_SKILL)], object),
    )


def check_model(model: Model, seed: int = 0) -> list[str]:
    """What the model was found to do. Raises ModelCheckError at the first thing that it does not."""
    rng = np.random.default_rng(seed)
    passed: list[str] = []

    def require(claim: str, holds: bool) -> None:
        if not holds:
            raise ModelCheckError(f"{model!r} fails this check: {claim}. See the rules in docs/models.md.")
        passed.append(claim)

    def trained(
        change: Callable[[Histories], Histories] = lambda log: log, coin_flips: bool = False
    ) -> tuple[Fitted, Histories]:
        train, test = (
            change(example_log(np.random.default_rng([seed, k]), model.per_skill, coin_flips)) for k in (0, 1)
        )
        return fit(model, train, np.random.default_rng(seed)), test

    fitted, test = trained()
    p = _predictions(fitted, test)
    student = test.student()
    starts = test.response_offsets()
    response = np.repeat(np.arange(starts.size - 1), np.diff(starts))
    no_leak = no_peeking = True
    for _ in range(6):
        cut = (1 + rng.integers(test.position[test.offsets[1:] - 1]))[student]
        flipped = (test.position == cut) | ((test.position > cut) & (rng.random(starts.size) < 0.5)[response])
        changed = replace(test, correct=test.correct ^ flipped)
        so_far = test.position <= cut
        no_leak &= _same(_predictions(fitted, changed)[so_far], p[so_far], 0)
        no_peeking &= _same(_predictions(fitted, test.where(so_far)), p[so_far])
    require("changing answers from one response on changes no prediction up to and including it", no_leak)
    require("no prediction depends on whether there are later responses", no_peeking)
    last_rows = np.isin(np.arange(test.n_rows), test.offsets[1:] - 1)
    without_others = last_rows | (response != response[test.offsets[1:] - 1][student])
    alone = _same(_predictions(fitted, test.where(without_others)), p[without_others])
    require("no prediction depends on the other skills of its response", alone)
    batches = [rng.permutation(_STUDENTS)[:size] for size in (1, 7, _STUDENTS)]
    alone = all(_same(_predictions(fitted, test.select(some)), p[test.rows_of(some)[0]]) for some in batches)
    require("no prediction depends on the other students in the batch", alone)
    require("the same seed gives the same predictions", _same(_predictions(trained()[0], test), p, 0))
    saved = safetensors.load(
        safetensors.save({name: np.array(value, order="C") for name, value in fitted.weights.items()})
    )
    require("saved weights predict the same", _same(_predictions(replace(fitted, weights=saved), test), p, 0))
    on_coins, coins = trained(coin_flips=True)
    require(
        "on coin flips, AUC is about 0.5", abs(validation_score(coins.correct, on_coins.predict(coins).p) - 0.5) < 0.04
    )

    def bare(log: Histories) -> Histories:
        return replace(log, item=np.full_like(log.item, UNKNOWN), time=np.full_like(log.time, np.nan))

    on_bare, bare_test = trained(bare)
    finite = all(np.isfinite(one.predict(bare_test).p).all() for one in (on_bare, fitted))
    require("it predicts without items or times", finite)
    return passed


def _predictions(fitted: Fitted, data: Histories) -> NDArray[np.float64]:
    made = fitted.predict(data)
    return np.stack([made.p, made.p if made.p_mastered is None else made.p_mastered], axis=1)


def _same(one: NDArray[np.float64], other: NDArray[np.float64], tolerance: float = _TOLERANCE) -> bool:
    return bool(np.allclose(one, other, rtol=0, atol=tolerance, equal_nan=True))
