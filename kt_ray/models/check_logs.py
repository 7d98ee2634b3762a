"""The simulated histories on which `check_model` tries a model."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kt_ray.models.histories import BREAK_SECONDS, Histories

STUDENTS = 240
_SKILLS, _ITEMS_PER_SKILL = 5, 6


class _AnyColumn(dict[str, NDArray[Any]]):
    """A model may ask for a column of its own log by name. It then gets the first of these, which holds numbers."""

    def __missing__(self, name: str) -> NDArray[Any]:
        return next(iter(self.values()))


def example_log(
    rng: np.random.Generator, per_skill: bool, coin_flips: bool = False, lengths: NDArray[np.int64] | None = None
) -> Histories:
    """Students of different abilities, with `lengths` responses; by default 240 students with under 40 each.

    A third of the responses have two skills, unless the model sees only one. Wrong answers take longer, as they do
    in real logs, so a model that is able to read the time spent will learn to. They have more hints, too.
    """
    if lengths is None:
        lengths = rng.integers(1, 40, STUDENTS)
    student = np.repeat(np.arange(lengths.size), lengths)
    position = np.arange(student.size) - np.searchsorted(student, student) + 1
    skill = rng.integers(1 if per_skill else _SKILLS, size=student.size)
    item = skill * _ITEMS_PER_SKILL + rng.integers(_ITEMS_PER_SKILL, size=student.size)
    logit = rng.normal(0, 1.2, lengths.size)[student] + np.sin(item) + 0.03 * np.minimum(position, 40)
    correct = rng.logistic(size=student.size) < (0 if coin_flips else logit)
    has_two_skills = rng.random(student.size) < (0 if per_skill else 1 / 3)
    rows = np.repeat(np.arange(student.size), np.where(has_two_skills, 2, 1))
    is_second = np.diff(rows, prepend=-1) == 0
    thinking = rng.uniform(2, np.where(correct, 40, 200))
    breaks = (rng.random(student.size) < 0.1) * rng.uniform(2 * BREAK_SECONDS, 3 * 86_400, student.size)
    hints = 1.0 * rng.poisson(np.where(correct, 0.1, 1.5))
    return Histories(
        offsets=np.searchsorted(student[rows], np.arange(lengths.size + 1)),
        position=position[rows].astype(np.int32),
        skill=((skill[rows] + is_second) % _SKILLS).astype(np.int32),
        item=item[rows].astype(np.int32),
        time=np.cumsum(np.where(breaks > 0, breaks, thinking))[rows],
        correct=correct[rows].astype(np.int8),
        skills=np.array([f"skill {k}" for k in range(_SKILLS)], object),
        items=np.array([f"item {k}" for k in range(_SKILLS * _ITEMS_PER_SKILL)], object),
        before=_AnyColumn(
            grade=(3.0 + student % 4)[rows], school=np.array(["north", "south"], object)[student % 2][rows]
        ),
        after=_AnyColumn(hints=hints[rows], action=np.where(hints > 0, "hint", "answer").astype(object)[rows]),
    )
