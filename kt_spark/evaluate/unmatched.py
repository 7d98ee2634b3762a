"""Lining up predictions whose files do not match row for row, by a shuffle that brings each student's together.

That is so for two runs that are compared, for a run of format version 1, and for a model that was kept as it was while
the responses were written anew. A split by a column needs the shuffle too, to bring each cluster together.
In: files of `predictions`. Out: `Blocks`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kt_core.column_names import CLUSTER
from kt_core.errors import RunFolderError
from kt_core.grouping import group_ids, is_first, run_starts, sorting_within
from kt_core.keys import pair_key
from kt_core.training_sample import key_of
from kt_spark.engine.distributed import Distributed
from kt_spark.engine.exchange import Exchange, Parcel, Records, join_records, split_records, take
from kt_spark.evaluate.line_up import MISMATCH, Blocks, LinedUp, stays_until
from kt_spark.evaluate.units import EvaluationPlan, SideFile

_COPIED = ("p", "p_mastered", "position", "opportunity", "model", "fold", "correct", "fallback")


def shuffled_blocks(
    files: Distributed[list[SideFile]], plan: EvaluationPlan, unit_keys: NDArray[Any], n_blocks: int
) -> Blocks:
    wide: list[Any] = [("student", "u8"), ("cluster", "u8"), ("p", "f8"), ("p_mastered", "f8")]
    wide.append(("units", "i4", (2 + plan.n_other_kinds,)))
    narrow = [("position", "i4"), ("opportunity", "i4"), ("model", "u2"), ("fold", "u1"), ("correct", "u1")]
    dtype = np.dtype([*wide, *narrow, ("fallback", "?")])

    def send(bundle: list[SideFile]) -> Iterator[Parcel]:
        index = pd.Index(unit_keys)
        for source in bundle:
            for table in plan.read(source, *_COPIED):
                records = np.empty(len(table), dtype)
                for name in _COPIED:
                    records[name] = np.asarray(table[name])
                for name, column in (("student", "student"), ("cluster", CLUSTER if plan.is_clustered else "student")):
                    records[name] = key_of(table["system"], table[column])
                records["units"] = np.column_stack(plan.unit_numbers(table, source.side, index))
                yield from split_records(records, records["cluster"] % np.uint64(n_blocks))

    arrived = Exchange(files.flat_map(send), n_blocks).map(lambda number, parts: [(number, parts)])
    return Blocks(n_blocks, arrived, lambda parts: _side_by_side(join_records(parts, dtype), plan))


def _side_by_side(records: Records, plan: EvaluationPlan) -> LinedUp:
    """The order of the result does not depend on the order in which the records arrived."""
    n_models = len(plan.models)
    row = group_ids(records["student"], pair_key(records["units"][:, 0], records["position"]))
    rows = take(records, np.flatnonzero(is_first(row)))
    cell = records["model"].astype(np.int64) * rows.size + row
    if cell.size != rows.size * n_models or np.bincount(cell).max(initial=1) > 1:
        raise RunFolderError(MISMATCH)
    p, mastered = np.empty((2, n_models, rows.size))
    p.ravel()[cell], mastered.ravel()[cell] = records["p"], records["p_mastered"]

    if plan.n_other_kinds:  # In format version 1, predictions made elsewhere do not show which skills were unseen.
        np.maximum.at(rows["units"], row, records["units"])
    cluster = pd.factorize(rows["cluster"], sort=True)[0]
    response = pair_key(rows["units"][:, 1], rows["position"])  # Two runs' systems are different units.
    order = sorting_within(cluster, rows["student"].astype(np.int64), response, rows["units"][:, 0])
    rows = take(rows, order)
    student = np.cumsum(run_starts(cluster[order], rows["student"])) - 1
    return LinedUp(
        student=student,
        cluster=cluster[order],
        starts_response=run_starts(student, response[order]),
        stays=stays_until(student, rows["units"][:, 0].copy(), rows["opportunity"].copy(), plan.stay_until or 1),
        units=rows["units"].T.copy(),
        opportunity=rows["opportunity"].copy(),
        fold=rows["fold"].copy(),
        correct=rows["correct"].copy(),
        p=p.take(order, axis=1),
        p_mastered=mastered[[name in plan.with_state for name in plan.models]].take(order, axis=1),
        fallback=(np.bincount(row, records["fallback"]) > 0)[order],
    ).with_every_model()
