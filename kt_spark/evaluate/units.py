"""The units: the sets of responses that get estimates. They are each skill, all responses, cold starts and groups.

In: the files of `predictions`. Out: a table of the units that occur in them, and a sample of their predictions.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kt_core.hashing import Hashes, combine, hash_text
from kt_core.manifest import StoredFile
from kt_core.storage.run_folder import RunFolder
from kt_spark.arrays import group_ids, is_first, mask
from kt_spark.engine.distributed import Distributed, Engine

SKILL, OVERALL, COLD_START, GROUP = "skill", "overall", "cold_start", "group:"
COLD_STARTS = NEW_STUDENT, UNSEEN_ITEM = "new_student", "unseen_item"
# The columns that name a unit. `side` tells two runs apart in a comparison.
UNIT = ["side", "system", "kind", "name"]
NO_UNIT = -1

_ROWS_PER_TASK = 4_000_000


class Predictions(NamedTuple):
    """The files of a run's `predictions`."""

    run: RunFolder
    files: list[StoredFile]


class RowGroup(NamedTuple):
    side: int
    run: RunFolder
    file: StoredFile
    number: int


class Membership(NamedTuple):
    """Which unit of one kind each row of a table is in."""

    kind: str
    names: pa.Array  # Of each row's unit; null if it is in none.
    rows: NDArray[np.int64]  # Those that are in one.
    keys: Hashes  # For each of those, a hash that stands for its unit.


@dataclass(frozen=True)
class EvaluationPlan:
    """What is to be evaluated. Executors get a copy."""

    models: Sequence[str]
    groups: Sequence[str] = ()
    # None leaves out the other kinds of cold start.
    new_student_responses: int | None = None

    @property
    def n_other_kinds(self) -> int:
        """The kinds of unit besides skills and whole systems."""
        n_cold_starts = 0 if self.new_student_responses is None else len(COLD_STARTS)
        return n_cold_starts + len(self.groups)

    def read(self, part: RowGroup, *more: str) -> pa.Table:
        """The rows of these models, with text as dictionaries and `model` as an index."""
        columns = list(dict.fromkeys(["system", "model", "skill", "p", "position", "item_seen", *self.groups, *more]))
        text = [name for name in ("system", "model", "skill", "student", *self.groups) if name in columns]
        with part.run.open_parquet(part.file, read_dictionary=text) as file:
            table = file.read_row_group(part.number, columns, use_threads=False).combine_chunks()
        model = pc.index_in(table["model"], pa.array(self.models))
        table = table.set_column(1, "model", model)
        return table.filter(model.is_valid()) if model.null_count else table

    def memberships(self, table: pa.Table, side: int) -> Iterator[Membership]:
        """One for each kind of unit: first the skills, then whole systems, then the others."""
        system = hash_text(table["system"], side)
        for number, (kind, names) in enumerate(self._names_of_units(table)):
            rows = np.flatnonzero(np.asarray(names.is_valid()))
            yield Membership(kind, names, rows, combine(system[rows], hash_text(names, number)[rows]))

    def _names_of_units(self, table: pa.Table) -> Iterator[tuple[str, pa.Array | pa.ChunkedArray]]:
        def one_unit(name: str, inside: NDArray[np.bool_]) -> pa.Array:
            return pa.DictionaryArray.from_arrays(pa.array(np.zeros(inside.size, np.int8), mask=~inside), [name])

        yield SKILL, table["skill"]
        yield OVERALL, one_unit("", np.ones(len(table), np.bool_))
        if self.new_student_responses is not None:
            yield COLD_START, one_unit(NEW_STUDENT, np.asarray(table["position"]) <= self.new_student_responses)
            yield COLD_START, one_unit(UNSEEN_ITEM, mask(pc.invert(table["item_seen"])))
        for group in self.groups:
            yield GROUP + group, table[group]


def row_groups_of(engine: Engine, sides: Sequence[Predictions]) -> Distributed[list[RowGroup]]:
    """The row groups of each side's `predictions`."""
    row_groups, costs = [], []
    for side, (run, files) in enumerate(sides):
        for file in files:
            with run.open_parquet(file) as opened:
                metadata = opened.metadata
            for group in range(metadata.num_row_groups):
                row_groups.append(RowGroup(side, run, file, group))
                costs.append(metadata.row_group(group).num_rows)
    return engine.balanced_bundles(row_groups, costs, _ROWS_PER_TASK)


def survey(
    row_groups: Distributed[list[RowGroup]], plan: EvaluationPlan, sample_share: float
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The units (UNIT, key, and predictions in all) in a fixed order, and a sample of (key, model, p)."""

    def count_and_sample(bundle: list[RowGroup]) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        units, samples = [], []
        for part in bundle:
            table = plan.read(part)
            p, model = np.asarray(table["p"]), np.asarray(table["model"])
            is_sampled = np.random.default_rng(part.number).random(len(table)) < sample_share
            for kind, names, rows, keys in plan.memberships(table, part.side):
                unit = group_ids(keys)
                first, sampled = is_first(unit), is_sampled[rows]
                labels = {"system": table["system"].take(rows[first]), "name": names.take(rows[first])}
                found = {name: column.to_pylist() for name, column in labels.items()}
                units.append(
                    pd.DataFrame(
                        {
                            "side": part.side,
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

    found = row_groups.flat_map(count_and_sample).collect()
    return _summed([units for units, _ in found]), pd.concat(sample for _, sample in found)


def _summed(units: list[pd.DataFrame]) -> pd.DataFrame:
    whole = pd.concat([part for part in units if len(part)] or units[:1])
    return whole.groupby([*UNIT, "key"], as_index=False)["predictions"].sum()
