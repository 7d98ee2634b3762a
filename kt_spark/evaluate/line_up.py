"""Blocks of whole students, with the predictions of all models side by side.

In: the models' files of `predictions` that match one file of responses. Out: their rows, `LinedUp`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from kt_core.errors import RunFolderError
from kt_core.grouping import Index, run_starts
from kt_core.jit.kernel import kernel
from kt_core.manifest import StoredFile
from kt_spark.engine.distributed import Distributed, Engine
from kt_spark.evaluate.spans import Spans
from kt_spark.evaluate.units import NO_UNIT, EvaluationPlan, Predictions

Array = NDArray[Any]
MISMATCH = "The models do not each have one prediction for every response. Fit again with --overwrite."


@dataclass(frozen=True)
class LinedUp:
    """Each student's rows together and in order. The last axis of every array is the row."""

    student: Index  # Numbered from 0. One who is in both runs of a comparison has one number.
    cluster: Index  # Numbered from 0, each with its students together. Unless the plan `is_clustered`, the student.
    starts_response: Array
    stays: Array  # Whether the student is a stayer on the row's skill.
    # (kind, row): its skill, its whole system, then its cold starts and groups, by their numbers among the units.
    units: NDArray[np.int32]
    opportunity: NDArray[np.int32]
    fold: NDArray[np.uint8]
    correct: NDArray[np.uint8]
    p: Array  # (model, row)
    p_mastered: Array  # (model that has one, row)
    fallback: Array  # Whether any model gave the row the fallback.

    @property
    def skill(self) -> Array:
        return self.units[0]

    @property
    def system(self) -> Array:
        return self.units[1]

    def take(self, rows: Index) -> LinedUp:
        taken = LinedUp(*(getattr(self, field.name).take(rows, axis=-1) for field in fields(self)))
        student, cluster = (np.cumsum(run_starts(own)) - 1 for own in (taken.student, taken.cluster))
        return replace(taken, student=student, cluster=cluster)

    def with_every_model(self) -> LinedUp:
        """Without the responses that any model has no prediction for."""
        lacks_p = np.isnan(self.p.sum(axis=0))
        if not lacks_p.any():
            return self
        response = np.cumsum(self.starts_response) - 1
        return self.take(np.flatnonzero(np.bincount(response, lacks_p)[response] == 0))

    def one_row_per_response(self) -> LinedUp:
        """A response with several skills has the mean of their predictions, at the lowest of their opportunities.

        It is in a cold start only if all its rows are, so it is on an unseen skill only if it has no other.
        Likewise it is a stayer's only if they stay on all its skills.
        """
        if self.starts_response.all():
            return self
        starts = np.flatnonzero(self.starts_response)
        mean = np.add.reduceat(self.p, starts, axis=1) / np.diff(starts, append=self.student.size)
        lowest = {name: getattr(self, name) for name in ("opportunity", "units", "stays")}
        lowest = {name: np.minimum.reduceat(own, starts, axis=-1) for name, own in lowest.items()}
        return replace(self.take(starts), p=mean, **lowest)


@kernel
def stays_until(student: Index, skill: NDArray[np.int32], opportunity: NDArray[np.int32], last: int) -> Array:
    """For rows in order: whether the student has both the first opportunity of the row's skill and that last one.

    In a window, one who began earlier is no stayer: they would be among the late figures, and not the early ones.
    """
    stays = np.empty(student.size, np.uint8)
    begun_by, reached_by = np.full(skill.max() + 1, -1), np.full(skill.max() + 1, -1)
    for row in range(student.size - 1, -1, -1):
        if opportunity[row] >= last:
            reached_by[skill[row]] = student[row]
        stays[row] = reached_by[skill[row]] == student[row]
    for row in range(student.size):
        if opportunity[row] == 1:
            begun_by[skill[row]] = student[row]
        stays[row] &= begun_by[skill[row]] == student[row]
    return stays


class Members(NamedTuple):
    """The rows that are in a unit of one kind, as the kernels take them. The other arrays are those of `LinedUp`."""

    rows: Index  # Each cluster's, grouped by unit.
    cluster: Array
    unit: Array
    span: Array
    fold: Array
    correct: Array
    p: Array


def members_of(of_skills: LinedUp, of_responses: LinedUp, spans: Spans) -> Iterator[Members]:
    """For each kind of unit. A skill has a row for each of its responses, and any other unit has each response once."""
    kinds = [(of_skills, of_skills.units[0], True), (of_responses, of_responses.units[1], True)]
    kinds += [(of_responses, unit, False) for unit in of_responses.units[2:]]
    for rows, unit, with_stayers in kinds:
        span = spans.of_rows(rows.opportunity)
        if with_stayers:
            span += rows.stays * np.uint8(spans.to_stayers)
        yield Members(grouped_by_unit(rows.cluster, unit), rows.cluster, unit, span, rows.fold, rows.correct, rows.p)


@kernel
def grouped_by_unit(student: Index, unit: NDArray[np.int32]) -> Index:
    """The rows that are in a unit, with each student's rows in each unit together, and otherwise in order."""
    rows, n_rows = np.empty(unit.size, np.int64), 0
    # Each of a student's rows is linked to their next in the same unit.
    following = np.full(unit.size, -1)
    latest = np.full(unit.max() + 1 if unit.size else 0, -1)
    is_head = np.zeros(unit.size, np.bool_)
    for row in range(unit.size):
        if unit[row] != NO_UNIT:
            before, latest[unit[row]] = latest[unit[row]], row
            if before >= 0 and student[before] == student[row]:
                following[before] = row
            else:
                is_head[row] = True
    for head in np.flatnonzero(is_head):
        row = int(head)
        while row >= 0:
            rows[n_rows], row = row, following[row]
            n_rows += 1
    return rows[:n_rows]


class Blocks(NamedTuple):
    """Each block is read twice: to send its predictions off to be ranked, and when their places come back."""

    n_blocks: int
    handles: Distributed[tuple[int, Any]]  # Each block's number, and what `read` takes.
    read: Callable[[Any], LinedUp]


def matching_blocks(engine: Engine, predictions: Predictions, plan: EvaluationPlan, unit_keys: Array) -> Blocks:
    assert predictions.matching is not None
    run, handles = predictions.run, list(enumerate(predictions.matching))

    def read(files: tuple[StoredFile, ...]) -> LinedUp:
        own = ["position", "p", "fallback"]
        tables: list[pa.Table] = []
        for model, file in zip(plan.models, files, strict=True):
            # The models' files differ only in their own columns, so the others are read from the first.
            columns = own if tables else plan.columns("opportunity", "fold", "correct", *own)
            if model in plan.with_state:
                columns = [*columns, "p_mastered"]
            tables.append(run.read_block(file, columns))
        rows = tables[0]
        if not all(table["position"].equals(rows["position"]) for table in tables):
            raise RunFolderError(MISMATCH)
        starts = run_starts(*(np.asarray(rows[name].combine_chunks().indices) for name in ("system", "student")))
        states = [np.asarray(table["p_mastered"]) for table in tables if "p_mastered" in table.column_names]
        student, opportunity = np.cumsum(starts) - 1, np.array(rows["opportunity"], np.int32)
        units = np.stack(plan.unit_numbers(rows, 0, pd.Index(unit_keys)))
        return LinedUp(
            student=student,
            cluster=student,
            stays=stays_until(student, units[0], opportunity, plan.stay_until or 1),
            starts_response=starts | run_starts(np.asarray(rows["position"])),
            units=units,
            opportunity=opportunity,
            fold=np.array(rows["fold"], np.uint8),
            correct=np.array(rows["correct"], np.uint8),
            p=np.stack([np.asarray(table["p"]) for table in tables]),
            p_mastered=np.array(states).reshape(len(states), len(rows)),
            fallback=np.any([np.asarray(table["fallback"]) for table in tables], axis=0),
        ).with_every_model()

    return Blocks(len(handles), engine.spread(handles, len(handles)), read)
