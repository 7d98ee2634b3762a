"""Cutting a model's fits into tasks. The plan depends on the data alone, so a run resumes on any cluster."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kt_core.manifest import Fit, StoredFile, SystemFacts
from kt_core.storage.location import Location
from kt_core.storage.paths import file_name
from kt_core.storage.run_folder import RunFolder
from kt_core.storage.workspace import Workspace
from kt_core.training_sample import TrainingSample
from kt_ray.models.base import Model

# The fit on all students, which gives a per-skill model's reported parameters and predicts nothing.
ALL_STUDENTS = -1
_TASKS_PER_SYSTEM = 32
_FEWEST_ROWS_PER_TASK = 70_000
_MOST_ROWS_PER_TASK = 4_000_000
_ROWS_WORTH_OF_A_SKILL = 500


class SavedFit(NamedTuple):
    """A model that an earlier run fitted."""

    run: RunFolder
    fit: Fit


@dataclass(frozen=True)
class Task:
    prepared: RunFolder  # The run that holds `responses`.
    responses: list[StoredFile]
    workspace: Workspace  # Where the task writes.
    name: str
    fit_id: str
    model: Model
    system: str
    # Unique among the model's tasks, and part of the name of each file that the task writes.
    part: str
    # A per-skill task has the skills from the first to the last of these, in every fold.
    skills: tuple[str, str] | None
    folds: tuple[int, ...]
    rows: int  # A measure of its cost.
    seed: int
    # (fold, opportunity): the training sample's rate of right answers, for skills that it never met.
    fallback: NDArray[np.float64]
    # If given, nothing is fitted.
    saved: SavedFit | None = None
    # A digest of the user's code that the model needs its worker to import, if there is any.
    own_code: str | None = None

    @property
    def receipt(self) -> Location:
        """It holds the task's `FitPart`, and is written last, so a task with a receipt is finished."""
        return self.workspace.root / f"{self.part}.json"


def plan(
    model: Model, census: pd.DataFrame, systems: Mapping[str, SystemFacts], sample: TrainingSample, **shared: Any
) -> list[Task]:
    """`census` counts the responses to predict. `shared` holds the fields of `Task` that all the tasks share."""
    tasks = []
    for system, counts in census.groupby("system"):
        facts, prefix = systems[system], file_name(system)
        common = {"model": model, "system": system, "fallback": sample.fallback(system, len(facts.folds)), **shared}
        if model.per_skill:
            sizes = counts.groupby("skill")["responses"].sum()
            for number, (_, packed) in enumerate(sizes.groupby(_pack(sizes.to_numpy()))):
                skills, folds = (packed.index[0], packed.index[-1]), tuple(facts.tested_folds)
                tasks.append(
                    Task(part=f"{prefix}.{number:04}", skills=skills, folds=folds, rows=packed.sum(), **common)
                )
        else:
            for fold in facts.tested_folds:
                rows = counts.loc[counts["fold"] != fold, "responses"].sum()
                tasks.append(Task(part=f"{prefix}.fold{fold}", skills=None, folds=(fold,), rows=rows, **common))
    return tasks


def _pack(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Neighbours in the order of names share a task, since that is how they lie in the files."""
    cost = sizes + _ROWS_WORTH_OF_A_SKILL
    target = np.clip(cost.sum() / _TASKS_PER_SYSTEM, _FEWEST_ROWS_PER_TASK, _MOST_ROWS_PER_TASK)
    return ((np.cumsum(cost) - cost / 2) // target).astype(np.int64)
