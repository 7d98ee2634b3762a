"""Bringing each student's predictions together, side by side for all models."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pyspark import RDD

from kt_core.errors import RunFolderError
from kt_core.hashing import combine, hash_text
from kt_spark.arrays import changes, group_ids, is_first, sorting
from kt_spark.evaluation.units import NO_UNIT, Design, Piece
from kt_spark.exchange import Exchange, Parcel, Records, split_records, take

Array = NDArray[Any]


@dataclass(frozen=True)
class Rows:
    """Each student's rows together and in order. `units` is (row, kind), and `p` is (row, model)."""

    student: Array
    units: Array
    opportunity: Array
    fold: Array
    correct: Array
    p: Array
    p_mastered: Array | None = None
    fallback: Array | None = None  # Whether any model gave the row the fallback.

    @property
    def history(self) -> Array:
        """Numbers the students from 0."""
        return np.cumsum(changes(self.student, self.units[:, 1])) - 1


def record_type(design: Design) -> np.dtype:
    n_kinds = 2 + 2 * (design.new_student_responses is not None) + len(design.groups)
    wide = [("student", "u8"), ("p", "f8"), ("p_mastered", "f8"), ("units", "i4", (n_kinds,))]
    narrow = [("position", "i4"), ("opportunity", "i4"), ("model", "u2"), ("fold", "u1"), ("correct", "u1")]
    return np.dtype([*wide, *narrow, ("fallback", "?")])


def by_student(pieces: RDD[list[Piece]], design: Design, unit_keys: Array, destinations: int) -> Exchange:
    dtype = record_type(design)

    def send(bundle: list[Piece]) -> Iterator[Parcel]:
        index = pd.Index(unit_keys)
        for piece in bundle:
            table = design.read(piece, "student", "p_mastered", "opportunity", "fold", "correct", "fallback")
            records = np.empty(len(table), dtype)
            for name in ("p", "p_mastered", "position", "opportunity", "model", "fold", "correct", "fallback"):
                records[name] = np.asarray(table[name])
            records["student"] = student = combine(hash_text(table["system"]), hash_text(table["student"]))
            records["units"] = NO_UNIT
            for kind, (_, _, rows, keys) in enumerate(design.unit_keys(table, piece.side)):
                records["units"][rows, kind] = index.get_indexer(keys)
            yield from split_records(records, student % np.uint64(destinations))

    return Exchange(pieces.flatMap(send), destinations)


def side_by_side(records: Records, n_models: int) -> tuple[Rows, Rows]:
    """One row per response and skill; and one per response, with the mean of its skills' predictions at its
    lowest opportunity. A response that any model has no prediction for is left out of both."""
    skill = records["units"][:, 0].astype(np.int64)
    row = group_ids(records["student"], skill << 32 | records["position"])
    cell = row * n_models + records["model"]
    rows = take(records, np.flatnonzero(is_first(row)))
    if cell.size != rows.size * n_models or np.bincount(cell).max(initial=1) > 1:
        raise RunFolderError(
            "The models do not each have one prediction for every response. Fit again with --overwrite."
        )
    p, mastered = np.empty((2, rows.size, n_models))
    p.ravel()[cell], mastered.ravel()[cell] = records["p"] + 0.0, records["p_mastered"]  # -0.0 would sort apart.
    history = pd.factorize(combine(rows["student"], rows["units"][:, 1]), sort=True)[0] << 32 | rows["position"]
    order = sorting(history, rows["units"][:, 0])
    response = np.cumsum(changes(history[order])) - 1
    order = order[(np.bincount(response, np.isnan(p.sum(axis=1))[order]) == 0)[response]]
    rows, p = take(rows, order), p[order]
    columns = (rows[name] for name in ("student", "units", "opportunity", "fold", "correct"))
    fallback = np.bincount(row, records["fallback"]) > 0
    of_skills = Rows(*columns, p, mastered[order], fallback[order])  # type: ignore[call-arg]
    starts = np.flatnonzero(changes(history[order]))
    if starts.size == rows.size:
        return of_skills, of_skills
    heads, mean = take(rows, starts), np.add.reduceat(p, starts) / np.diff(starts, append=rows.size)[:, None]
    lowest = np.minimum.reduceat(rows["opportunity"], starts)
    return of_skills, Rows(heads["student"], heads["units"], lowest, heads["fold"], heads["correct"], mean)
