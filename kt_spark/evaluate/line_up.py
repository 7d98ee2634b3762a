"""Bringing each student's predictions together, side by side for all models.

In: row groups of `predictions`, with one row for each model. Out: blocks of `LinedUp` rows, with a column for each.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kt_core.errors import RunFolderError
from kt_core.hashing import combine, hash_text
from kt_core.keys import pair_key
from kt_spark.arrays import group_ids, is_first, run_starts, sorting
from kt_spark.engine.distributed import Distributed
from kt_spark.engine.exchange import Exchange, Parcel, Records, split_records, take
from kt_spark.evaluate.units import NO_UNIT, EvaluationPlan, RowGroup

Array = NDArray[Any]


@dataclass(frozen=True)
class LinedUp:
    """Each student's rows together and in order. Units are given by their numbers in the table of units."""

    student: Array
    skill: Array  # The unit of the row's skill.
    system: Array  # The unit of all the responses of its system.
    other_units: Array  # (row, kind): its cold starts and groups, or NO_UNIT.
    opportunity: Array
    fold: Array
    correct: Array
    p: Array  # (row, model)
    p_mastered: Array | None = None
    fallback: Array | None = None  # Whether any model gave the row the fallback.

    @classmethod
    def of(cls, records: Records, p: Array) -> LinedUp:
        names = ("student", "skill", "system", "other_units", "opportunity", "fold", "correct")
        return cls(**{name: records[name] for name in names}, p=p)

    @property
    def history(self) -> Array:
        """Numbers the students from 0. One who is in both runs of a comparison has two numbers."""
        return np.cumsum(run_starts(self.student, self.system)) - 1


def record_type(plan: EvaluationPlan) -> np.dtype:
    wide = [("student", "u8"), ("p", "f8"), ("p_mastered", "f8")]
    units = [("skill", "i4"), ("system", "i4"), ("other_units", "i4", (plan.n_other_kinds,))]
    narrow = [("position", "i4"), ("opportunity", "i4"), ("model", "u2"), ("fold", "u1"), ("correct", "u1")]
    return np.dtype([*wide, *units, *narrow, ("fallback", "?")])


def by_student(
    row_groups: Distributed[list[RowGroup]], plan: EvaluationPlan, unit_keys: Array, destinations: int
) -> Exchange:
    dtype = record_type(plan)

    def send(bundle: list[RowGroup]) -> Iterator[Parcel]:
        index = pd.Index(unit_keys)
        for part in bundle:
            table = plan.read(part, "student", "p_mastered", "opportunity", "fold", "correct", "fallback")
            records = np.empty(len(table), dtype)
            for name in ("p", "p_mastered", "position", "opportunity", "model", "fold", "correct", "fallback"):
                records[name] = np.asarray(table[name])
            records["student"] = student = combine(hash_text(table["system"]), hash_text(table["student"]))
            skills, systems, *others = plan.memberships(table, part.side)
            records["skill"], records["system"] = index.get_indexer(skills.keys), index.get_indexer(systems.keys)
            records["other_units"] = NO_UNIT
            for kind, members in enumerate(others):
                records["other_units"][members.rows, kind] = index.get_indexer(members.keys)
            yield from split_records(records, student % np.uint64(destinations))

    return Exchange(row_groups.flat_map(send), destinations)


def side_by_side(records: Records, n_models: int) -> tuple[LinedUp, LinedUp]:
    """Two views of a block: one with a row for each response and skill, and one with a row for each response.

    A response that any model has no prediction for is left out of both.
    """
    row = group_ids(records["student"], pair_key(records["skill"], records["position"]))
    cell = row * n_models + records["model"]
    rows = take(records, np.flatnonzero(is_first(row)))
    if cell.size != rows.size * n_models or np.bincount(cell).max(initial=1) > 1:
        raise RunFolderError(
            "The models do not each have one prediction for every response. Fit again with --overwrite."
        )
    p, mastered = np.empty((2, rows.size, n_models))
    p.ravel()[cell], mastered.ravel()[cell] = records["p"] + 0.0, records["p_mastered"]  # -0.0 would sort apart.
    fallback = np.bincount(row, records["fallback"]) > 0

    student = pd.factorize(combine(rows["student"], rows["system"]), sort=True)[0]
    response_key = pair_key(student, rows["position"])
    order = sorting(response_key, rows["skill"])
    response = np.cumsum(run_starts(response_key[order])) - 1
    has_every_p = np.bincount(response, np.isnan(p.sum(axis=1))[order]) == 0
    order = order[has_every_p[response]]
    rows = take(rows, order)
    of_skills = replace(LinedUp.of(rows, p[order]), p_mastered=mastered[order], fallback=fallback[order])
    return of_skills, _one_row_per_response(of_skills, rows, np.flatnonzero(run_starts(response_key[order])))


def _one_row_per_response(of_skills: LinedUp, rows: Records, starts: Array) -> LinedUp:
    """A response with several skills has the mean of their predictions, at the lowest of their opportunities."""
    if starts.size == rows.size:
        return of_skills
    mean = np.add.reduceat(of_skills.p, starts) / np.diff(starts, append=rows.size)[:, None]
    return replace(LinedUp.of(take(rows, starts), mean), opportunity=np.minimum.reduceat(rows["opportunity"], starts))
