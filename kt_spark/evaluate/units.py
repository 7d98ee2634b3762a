"""The units: the sets of responses that get estimates. They are each skill, all responses, cold starts and groups.

In: the files of `predictions`. Out: a table of the units that occur in them, and a sample of their predictions.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kt_core.column_names import CLUSTER
from kt_core.grouping import group_ids, is_first
from kt_core.hashing import Hashes, combine, hash_text
from kt_core.manifest import Manifest, StoredFile
from kt_core.storage import version_1
from kt_core.storage.run_folder import RunFolder
from kt_spark.arrays import mask
from kt_spark.engine.distributed import Distributed, Engine

SKILL, OVERALL, COLD_START, GROUP = "skill", "overall", "cold_start", "group:"
COLD_STARTS = NEW_STUDENT, UNSEEN_ITEM, UNSEEN_SKILL = "new_student", "unseen_item", "unseen_skill"
# The columns that name a unit. `side` tells two runs apart in a comparison.
UNIT = ["side", "system", "kind", "name"]
NO_UNIT = -1

_ROWS_PER_TASK = 16_000_000


class Predictions(NamedTuple):
    """The files of a run's `predictions`."""

    run: RunFolder
    files: list[StoredFile]
    # If the models' files match row for row: for each file of responses, the file of each model.
    matching: list[tuple[StoredFile, ...]] | None = None

    @classmethod
    def of(cls, run: RunFolder, manifest: Manifest, models: Sequence[str]) -> Predictions:
        fits = [manifest.fits[name] for name in models]
        do_match = all(fit.layout is not None and fit.layout == fits[0].layout for fit in fits)
        matching = list(zip(*(fit.predictions() for fit in fits), strict=True)) if do_match else None
        return cls(run, manifest.predictions(list(models)), matching)


class SideFile(NamedTuple):
    side: int
    run: RunFolder
    file: StoredFile


class Membership(NamedTuple):
    """Which unit of one kind each row of a table is in."""

    kind: str
    of_row: NDArray[Any]  # An index into the three that follow.
    systems: pa.Array
    names: pa.Array  # Null for the entry of the rows that are in no unit.
    keys: Hashes  # A hash that stands for the unit.


@dataclass(frozen=True)
class EvaluationPlan:
    """What is to be evaluated. Executors get a copy."""

    models: Sequence[str]
    groups: Sequence[str] = ()
    # None leaves out the other kinds of cold start.
    new_student_responses: int | None = None
    with_state: Sequence[str] = ()  # The models whose P(mastered) is wanted.
    stay_until: int | None = None  # The opportunity that a stayer reaches. None leaves stayers out.
    is_clustered: bool = False  # Whether intervals take whole schools or classes as independent, in place of students.

    @property
    def n_other_kinds(self) -> int:
        """The kinds of unit besides skills and whole systems."""
        n_cold_starts = 0 if self.new_student_responses is None else len(COLD_STARTS)
        return n_cold_starts + len(self.groups)

    def columns(self, *more: str) -> list[str]:
        """Those that say which units a row is in, and these."""
        of_units = ["system", "student", "skill", "position", "item_seen", "skill_seen", "fallback", *self.groups]
        if self.is_clustered:
            of_units.append(CLUSTER)
        return list(dict.fromkeys([*of_units, *more]))

    def read(self, source: SideFile, *more: str) -> Iterator[pa.Table]:
        """The rows of these models, a row group at a time, with `model` as an index."""
        for table in source.run.read_groups(source.file, self.columns("model", "p", *more)):
            table = version_1.with_skill_seen(table)
            names = table["model"].combine_chunks()
            model = pc.index_in(names.dictionary, pa.array(self.models)).take(names.indices)
            table = table.drop_columns("model").append_column("model", model)
            yield table.filter(model.is_valid()) if model.null_count else table

    def memberships(self, table: pa.Table, side: int) -> Iterator[Membership]:
        """One for each kind of unit: first the skills, then whole systems, then the others."""
        system = table["system"].combine_chunks()
        for number, (kind, code, names) in enumerate(self._names_of_units(table)):
            names = pa.concat_arrays([pa.nulls(1, pa.string()), names])
            if len(system.dictionary) == 1:
                systems = pa.repeat(system.dictionary[0], len(names))
            else:
                pair = group_ids(np.asarray(system.indices), code)
                first = np.flatnonzero(is_first(pair))
                code, systems, names = pair, system.take(first).dictionary_decode(), names.take(code[first])
            # A name may be empty, and null is hashed as if it were.
            keys = combine(hash_text(systems, side), hash_text(names, number), np.asarray(names.is_valid()))
            yield Membership(kind, code, systems, names, keys)

    def unit_numbers(self, table: pa.Table, side: int, unit_keys: pd.Index) -> list[NDArray[np.int32]]:
        """For each kind, each row's place among `unit_keys`, or NO_UNIT."""
        return [unit_keys.get_indexer(one.keys).astype(np.int32)[one.of_row] for one in self.memberships(table, side)]

    def _names_of_units(self, table: pa.Table) -> Iterator[tuple[str, NDArray[Any], pa.Array]]:
        """Each kind, the number of each row's name, counted from 1 with 0 for none, and the names."""

        def of_column(name: str) -> tuple[NDArray[Any], pa.Array]:
            column = table[name].combine_chunks()
            return np.asarray(column.indices.fill_null(-1)) + 1, column.dictionary

        yield SKILL, *of_column("skill")
        yield OVERALL, np.ones(len(table), np.int8), pa.array([""])
        if self.new_student_responses is not None:
            is_new = np.asarray(table["position"]) <= self.new_student_responses
            yield COLD_START, is_new.view(np.int8), pa.array([NEW_STUDENT])
            yield COLD_START, mask(pc.invert(table["item_seen"])).view(np.int8), pa.array([UNSEEN_ITEM])
            yield COLD_START, mask(pc.invert(table["skill_seen"])).view(np.int8), pa.array([UNSEEN_SKILL])
        for group in self.groups:
            yield GROUP + group, *of_column(group)


def files_of(engine: Engine, sides: Sequence[Predictions]) -> Distributed[list[SideFile]]:
    files = [SideFile(side, own.run, file) for side, own in enumerate(sides) for file in own.files]
    return engine.balanced_bundles(files, [one.file.rows or 0 for one in files], _ROWS_PER_TASK)


class Survey(NamedTuple):
    # UNIT, key and `rows` for each model, in a fixed order. For a group, `students` is at least how many it has.
    units: pd.DataFrame
    sample: pd.DataFrame  # Of key, model and p.
    n_predictions: int
    n_folds: int


def survey(files: Distributed[list[SideFile]], plan: EvaluationPlan, sample_share: float) -> Survey:
    def of_bundle(bundle: list[SideFile]) -> Iterator[Survey]:
        rng = np.random.default_rng(len(bundle))
        parts = [
            _survey_of(table, source.side, plan, rng.choice(len(table), rng.binomial(len(table), min(sample_share, 1))))
            for source in bundle
            for table in plan.read(source, "fold")
            if len(table)
        ]
        if parts:
            yield _joined(parts)

    return _joined(files.flat_map(of_bundle).collect())


def _survey_of(table: pa.Table, side: int, plan: EvaluationPlan, sampled: NDArray[np.int64]) -> Survey:
    # Every model has the same rows, so those of the first are the ones to count.
    is_counted = np.asarray(table["model"]) == 0
    counted = table if is_counted.all() else table.filter(is_counted)
    units = []
    for kind, of_row, systems, names, keys in plan.memberships(counted, side):
        rows = students = np.bincount(of_row, minlength=keys.size)
        if kind.startswith(GROUP):
            is_new = is_first(group_ids(of_row, np.asarray(counted["student"].combine_chunks().indices)))
            students = np.bincount(of_row[is_new], minlength=keys.size)
        found = pa.table({"system": systems, "name": names, "key": keys, "rows": rows, "students": students})
        units.append(found.filter(mask(names.is_valid()) & (rows > 0)).to_pandas().assign(side=side, kind=kind))
    sample = table.take(sampled)
    values = {name: np.asarray(sample[name]) for name in ("model", "p")}
    samples = (pd.DataFrame({"key": one.keys[one.of_row], **values}) for one in plan.memberships(sample, side))
    return Survey(pd.concat(units), pd.concat(samples).dropna(), len(table), pc.max(table["fold"]).as_py() + 1)


def _joined(parts: list[Survey]) -> Survey:
    units = pd.concat(part.units for part in parts).groupby([*UNIT, "key"], as_index=False).sum()
    sample = pd.concat(part.sample for part in parts)
    return Survey(units, sample, sum(part.n_predictions for part in parts), max(part.n_folds for part in parts))
