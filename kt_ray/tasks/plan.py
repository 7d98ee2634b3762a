"""Cutting a model's fits into tasks. The plan depends on the data alone, so a run resumes on any cluster."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kt_core.manifest import FitPart, SystemFacts
from kt_core.storage.paths import file_name
from kt_ray.tasks.saving import ALL_STUDENTS

_TASKS_PER_MODEL = 16
_FEWEST_ROWS_PER_TASK = 70_000
_MOST_ROWS_PER_TASK = 1_000_000
_ROWS_WORTH_OF_A_SKILL = 500  # The fixed cost of fitting a skill, in rows.


class Planned(NamedTuple):
    """One task's share."""

    parts: list[FitPart]
    rows: int  # Roughly how many it learns from.


def plan_skills(census: pd.DataFrame, systems: Mapping[str, SystemFacts]) -> Iterator[Planned]:
    """For a per-skill model. Neighbours in the order of names share a task, since that is how they lie in the files."""
    skills = census.groupby(["system", "skill"], as_index=False)["responses"].sum()
    shares = skills["system"].map({name: facts.training_share for name, facts in systems.items()})
    skills["rows"] = skills["responses"] * shares
    for number, (_, packed) in enumerate(skills.groupby(_pack(skills["rows"].to_numpy()))):
        parts = [
            FitPart(
                name=f"{file_name(system)}.{number:04}",
                system=system,
                skills=(names.iloc[0], names.iloc[-1]),
                folds=tuple(systems[system].tested_folds),
            )
            for system, names in packed.groupby("system")["skill"]
        ]
        yield Planned(parts, int(packed["rows"].sum()))


def _pack(sizes: NDArray[np.float64]) -> NDArray[np.int64]:
    """The number of each skill's task, so that the tasks cost about the same."""
    cost = sizes + _ROWS_WORTH_OF_A_SKILL
    target = np.clip(cost.sum() / _TASKS_PER_MODEL, _FEWEST_ROWS_PER_TASK, _MOST_ROWS_PER_TASK)
    return ((np.cumsum(cost) - cost / 2) // target).astype(np.int64)


def plan_all_students(answers: pd.DataFrame) -> Iterator[Planned]:
    """For a model of the whole log that reports parameters by skill: one more fit of each system."""
    for system, rows in answers.groupby(["system", "fold"])["responses"].sum().groupby("system").max().items():
        part = FitPart(name=f"{file_name(system)}.all", system=system, skills=None, folds=(ALL_STUDENTS,))
        yield Planned([part], int(rows))


def plan_folds(answers: pd.DataFrame) -> Iterator[Planned]:
    """For a model of the whole log. `answers` is that of the `TrainingSample`."""
    for (system, fold), rows in answers.groupby(["system", "fold"])["responses"].sum().items():
        part = FitPart(name=f"{file_name(system)}.fold{fold}", system=system, skills=None, folds=(fold,))
        yield Planned([part], int(rows))
