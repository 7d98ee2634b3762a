"""Cutting a model's fits into tasks. The plan depends on the data alone, so a run resumes on any cluster."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kt_core.run_folder import RunFolder, file_name
from kt_core.schemas import LAST_FALLBACK_OPPORTUNITY
from kt_core.storage import Location
from kt_ray.models.base import Model

# The fit on all students, which gives a per-skill model's reported parameters and predicts nothing.
ALL_STUDENTS = -1
_TASKS_PER_SYSTEM = 32
_FEWEST_ROWS_PER_TASK = 70_000
_MOST_ROWS_PER_TASK = 4_000_000
_ROWS_WORTH_OF_A_SKILL = 500


@dataclass(frozen=True)
class Task:
    responses: Location
    run: RunFolder  # Where the task writes.
    name: str
    model: Model
    system: str
    # Unique among the model's tasks, and part of the name of each file that the task writes.
    part: str
    # A per-skill task has the skills from the first to the last of these, in every fold.
    skills: tuple[str, str] | None
    folds: tuple[int, ...]
    rows: int
    seed: int
    max_training_responses: int
    # Training rows by (skill, fold); the skill is None for a whole-log model.
    training_rows: dict[tuple[str | None, int], int]
    # (fold, opportunity): the training students' rate of right answers, for skills that they never met.
    fallback: NDArray[np.float64]
    # If given, nothing is fitted: this folder holds the saved fits.
    saved: Location | None = None

    @property
    def receipt(self) -> Location:
        """Written last, so a task with a receipt is finished."""
        return self.run.model(self.name) / f"{self.part}.json"


def plan(name: str, model: Model, census: pd.DataFrame, trained_on: pd.DataFrame, **shared: Any) -> list[Task]:
    """`census` counts the responses to predict; `trained_on` those that the models learn, or learned, from."""
    tasks = []
    for system, counts in census.groupby("system"):
        training = trained_on[trained_on["system"] == system]
        folds = tuple(range(training["fold"].max() + 1))
        prefix = file_name(str(system))
        common = {"name": name, "model": model, "system": system, "fallback": _fallback(training), **shared}
        by_skill = training.pivot_table("responses", "skill", "fold", "sum", fill_value=0)
        available = by_skill.rsub(by_skill.sum(axis=1), axis=0)
        available[ALL_STUDENTS] = by_skill.sum(axis=1)
        if model.per_skill:
            sizes = counts.groupby("skill")["responses"].sum()
            for number, (_, packed) in enumerate(sizes.groupby(_pack(sizes.to_numpy()))):
                tasks.append(
                    Task(
                        part=f"{prefix}.{number:04}",
                        skills=(packed.index[0], packed.index[-1]),
                        folds=folds,
                        rows=int(packed.sum()),
                        training_rows=available.reindex(packed.index, fill_value=0).stack().to_dict(),
                        **common,
                    )
                )
        else:
            for fold in folds:
                rows = int(available[fold].sum())
                part = f"{prefix}.fold{fold}"
                tasks.append(
                    Task(
                        part=part,
                        skills=None,
                        folds=(fold,),
                        rows=rows,
                        training_rows={(None, fold): rows},
                        **common,
                    )
                )
    return tasks


def _pack(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Neighbours in the order of names share a task, since that is how they lie in the files."""
    cost = sizes + _ROWS_WORTH_OF_A_SKILL
    target = np.clip(cost.sum() / _TASKS_PER_SYSTEM, _FEWEST_ROWS_PER_TASK, _MOST_ROWS_PER_TASK)
    return ((np.cumsum(cost) - cost / 2) // target).astype(np.int64)


def _fallback(census: pd.DataFrame) -> NDArray[np.float64]:
    """Each opportunity's rate among the other folds, drawn toward their overall rate where it is thin."""
    counts = np.zeros((census["fold"].max() + 1, LAST_FALLBACK_OPPORTUNITY, 2))
    cells = (census["fold"], np.minimum(census["opportunity"], LAST_FALLBACK_OPPORTUNITY) - 1)
    np.add.at(counts, cells, census[["rights", "responses"]].to_numpy())
    rights, responses = np.moveaxis(counts.sum(axis=0) - counts, 2, 0)
    overall = (rights.sum(axis=1, keepdims=True) + 1) / (responses.sum(axis=1, keepdims=True) + 2)
    return np.asarray((rights + 2 * overall) / (responses + 2))
