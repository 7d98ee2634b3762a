"""The sets of responses that get figures: each skill, all responses, each cold start and each group."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyspark import RDD, SparkContext

from kt_core.hashing import Hashes, combine, hash_text
from kt_core.manifest import StoredFile
from kt_core.storage.run_folder import RunFolder
from kt_spark.arrays import group_ids, is_first, mask
from kt_spark.exchange import dealt

SKILL, OVERALL, COLD_START, GROUP = "skill", "overall", "cold_start", "group:"
NEW_STUDENT, UNSEEN_ITEM = "new_student", "unseen_item"
# The columns that name a unit. `side` tells two runs apart in a comparison.
UNIT = ["side", "system", "kind", "name"]
NO_UNIT = -1

_ROWS_PER_TASK = 4_000_000


class Predictions(NamedTuple):
    """The files of a run's `predictions`."""

    run: RunFolder
    files: list[StoredFile]


class Piece(NamedTuple):
    side: int
    run: RunFolder
    file: StoredFile
    row_group: int


@dataclass(frozen=True)
class Design:
    """What is to be evaluated. Executors get a copy."""

    models: Sequence[str]
    groups: Sequence[str] = ()
    # None leaves out the other kinds of cold start.
    new_student_responses: int | None = None

    def read(self, piece: Piece, *more: str) -> pa.Table:
        """The rows of these models, with text as dictionaries and `model` as an index."""
        columns = list(dict.fromkeys(["system", "model", "skill", "p", "position", "item_seen", *self.groups, *more]))
        text = [name for name in ("system", "model", "skill", "student", *self.groups) if name in columns]
        with piece.run.open_parquet(piece.file, read_dictionary=text) as file:
            table = file.read_row_group(piece.row_group, columns, use_threads=False).combine_chunks()
        model = pc.index_in(table["model"], pa.array(self.models))
        table = table.set_column(1, "model", model)
        return table.filter(model.is_valid()) if model.null_count else table

    def memberships(self, table: pa.Table) -> Iterator[tuple[str, pa.Array | pa.ChunkedArray]]:
        """For each kind of unit, the name of each row's own, or null. The skill is first, and overall second."""

        def one_unit(name: str, inside: NDArray[np.bool_]) -> pa.Array:
            return pa.DictionaryArray.from_arrays(pa.array(np.zeros(inside.size, np.int8), mask=~inside), [name])

        yield SKILL, table["skill"]
        yield OVERALL, one_unit("", np.ones(len(table), np.bool_))
        if self.new_student_responses is not None:
            yield COLD_START, one_unit(NEW_STUDENT, np.asarray(table["position"]) <= self.new_student_responses)
            yield COLD_START, one_unit(UNSEEN_ITEM, mask(pc.invert(table["item_seen"])))
        for group in self.groups:
            yield GROUP + group, table[group]

    def unit_keys(self, table: pa.Table, side: int) -> Iterator[tuple[str, pa.Array, NDArray[np.int64], Hashes]]:
        """For each kind: the kind, the names, the rows that are in such a unit, and their units' hashes."""
        system = hash_text(table["system"], side)
        for number, (kind, names) in enumerate(self.memberships(table)):
            rows = np.flatnonzero(np.asarray(names.is_valid()))
            yield kind, names, rows, combine(system[rows], hash_text(names, number)[rows])


def pieces_of(context: SparkContext, sides: Sequence[Predictions]) -> RDD[list[Piece]]:
    """The row groups of each side's `predictions`."""
    pieces, costs = [], []
    for side, (run, files) in enumerate(sides):
        for file in files:
            with run.open_parquet(file) as opened:
                metadata = opened.metadata
            for group in range(metadata.num_row_groups):
                pieces.append(Piece(side, run, file, group))
                costs.append(metadata.row_group(group).num_rows)
    return dealt(context, pieces, costs, _ROWS_PER_TASK)


def survey(pieces: RDD[list[Piece]], design: Design, sample_share: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The units (UNIT, key, and predictions in all) in a fixed order, and a sample of (key, model, p)."""

    def look(bundle: list[Piece]) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        units, samples = [], []
        for piece in bundle:
            table = design.read(piece)
            p, model = np.asarray(table["p"]), np.asarray(table["model"])
            is_sampled = np.random.default_rng(piece.row_group).random(len(table)) < sample_share
            for kind, names, rows, keys in design.unit_keys(table, piece.side):
                unit = group_ids(keys)
                first, sampled = is_first(unit), is_sampled[rows]
                labels = {"system": table["system"].take(rows[first]), "name": names.take(rows[first])}
                found = {name: column.to_pylist() for name, column in labels.items()}
                units.append(
                    pd.DataFrame(
                        {
                            "side": piece.side,
                            "kind": kind,
                            **found,
                            "key": keys[first],
                            "predictions": np.bincount(unit),
                        }
                    )
                )
                samples.append(
                    pd.DataFrame({"key": keys[sampled], "model": model[rows[sampled]], "p": p[rows[sampled]]})
                )
        if units:
            yield _summed(units), pd.concat(samples).dropna()

    found = pieces.flatMap(look).collect()
    return _summed([units for units, _ in found]), pd.concat(sample for _, sample in found)


def _summed(units: list[pd.DataFrame]) -> pd.DataFrame:
    whole = pd.concat([part for part in units if len(part)] or units[:1])
    return whole.groupby([*UNIT, "key"], as_index=False)["predictions"].sum()
