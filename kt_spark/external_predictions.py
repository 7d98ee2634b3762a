"""Predictions made elsewhere, scored like a model's.

In: a run's responses, and a column of the log or a file with a prediction for each. Out: files of `predictions/`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from kt_core.column_names import LOGGED
from kt_core.errors import ColdstartError, InputError
from kt_core.hashing import combine, hash_text
from kt_core.manifest import StoredFile
from kt_core.predictions import prediction_rows
from kt_core.settings import GivenPredictions
from kt_core.storage import paths
from kt_core.storage.workspace import Workspace
from kt_spark.arrays import columns_of, numbers, plain
from kt_spark.engine.distributed import Distributed, Engine
from kt_spark.engine.exchange import Exchange, Parcel, join_tables, split_table
from kt_spark.logs.files.snapshot import Snapshot
from kt_spark.logs.recognise import open_table
from kt_spark.logs.values.ids import canonical_ids
from kt_spark.stored_responses import StoredResponses

_GIVEN = "given p"


class ExternalPredictions:
    """Checked when it is made, and written afterwards."""

    def __init__(
        self,
        engine: Engine,
        responses: StoredResponses,
        model: str,
        given: GivenPredictions,
        snapshot: Snapshot | None,
        n_systems: int,
        allow_missing: bool,
    ) -> None:
        """`snapshot` is that of the file of predictions, if they are not a column of the log."""
        self._model = model

        def with_logged(number: int) -> _Matched:
            rows = _scored(responses.read(number))
            return _Matched(number, rows, np.asarray(rows[LOGGED + model]))

        self._matched: Distributed[Any]
        if snapshot is None:
            self._matched = responses.numbers(engine).map(with_logged)
        else:
            self._matched = _joined(engine, responses, given, snapshot, n_systems)
        found = self._matched.map(_summary).collect()
        rows, missing = sum(part.rows for part in found), sum(part.missing for part in found)
        self.missing = missing
        systems = {name for part in found for name in part.systems}
        if lacking := systems - {name for part in found for name in part.systems_with_any}:
            raise InputError(
                f"Predictions {model!r} have no usable value in system {min(lacking)!r}. Check the column and the ids."
            )
        if missing and not allow_missing:
            response, value = min(example for part in found for example in part.examples)
            raise InputError(
                f"Predictions {model!r} (column {given.column!r} of {given.file or 'the log'}) are missing or outside "
                f"0 to 1 for {missing:,} of {rows:,} rows; response {response!r} has {value}. Complete them, or "
                "compare on the rows that all models have with --set evaluation.missing_predictions=shared_rows."
            )

    def write(self, workspace: Workspace, content_id: str) -> list[StoredFile]:
        """A file for each one of responses, row for row. A row with nothing usable gets a null `p`."""
        model = self._model

        def write(matched: _Matched) -> list[StoredFile]:
            number, rows, p = matched
            predictions = prediction_rows(rows, model, np.where((p >= 0) & (p <= 1), p, np.nan))
            return workspace.write_student_rows(paths.predictions(model, number, content_id), predictions)

        return self._matched.flat_map(write).collect()


class _Matched(NamedTuple):
    """The scored rows of the file of responses with this number, and what was given for each, or NaN."""

    number: int
    rows: pa.Table
    p: NDArray[np.float64]


def _scored(responses: pa.Table) -> pa.Table:
    return responses.filter(responses["scored"])


class _Summary(NamedTuple):
    rows: int
    missing: int
    systems: list[str]
    systems_with_any: list[str]
    examples: list[tuple[str, str]]


def _summary(matched: _Matched) -> _Summary:
    _, table, p = matched
    systems = table["system"].cast(pa.string())
    usable = (p >= 0) & (p <= 1)
    examples = []
    if not usable.all():
        row = int(np.argmin(usable))
        examples.append((table["response_id"][row].as_py(), "none" if np.isnan(p[row]) else f"{p[row]:g}"))
    with_any = systems.filter(usable).unique().to_pylist()
    return _Summary(p.size, int((~usable).sum()), systems.unique().to_pylist(), with_any, examples)


def _joined(
    engine: Engine, responses: StoredResponses, given: GivenPredictions, snapshot: Snapshot, n_systems: int
) -> Distributed[Any]:
    """On response_id, and on system and skill too if the file has them.

    The keys of both sides meet by a shuffle, and a second one takes each prediction back to its row's file.
    """
    source = open_table(snapshot, {"response_id": "response_id", "p": given.column}, ("system", "skill"))
    keys = [role for role in source.reader.layout.columns if role != "p"]
    if n_systems > 1 and "system" not in keys:
        raise InputError(f"{given.file} needs a column `system`, since this run has several.")
    destinations = len(responses.files)

    def send(is_given: bool, table: pa.Table) -> Iterator[Parcel]:
        parcels = split_table(table, hash_text(table["response_id"]) % np.uint64(destinations))
        return ((destination, (is_given, part)) for destination, part in parcels)

    def send_own(number: int) -> Iterator[Parcel]:
        rows = plain(_scored(responses.read(number, [*keys, "scored"])).select(keys))
        places = {"file": np.full(len(rows), number, np.int32), "row": np.arange(len(rows), dtype=np.int32)}
        return send(False, pa.table(columns_of(rows) | places))

    def send_given(batches: Iterator[pa.RecordBatch]) -> Iterator[Parcel]:
        for batch in batches:
            broken = batch.filter(batch["problem"].is_valid())
            if len(broken):
                raise InputError(f"{given.file}, row {broken['row'][0]}: {broken['problem'][0]}")
            listed = {key: canonical_ids(batch[key]) if key == "skill" else batch[key] for key in keys}
            yield from send(True, pa.table(listed | {_GIVEN: numbers(batch["p"])}))

    def join(_: int, parts: list[tuple[bool, pa.Buffer]]) -> Iterator[Parcel | ColdstartError]:
        own, theirs = ([part for is_given, part in parts if is_given == wanted] for wanted in (False, True))
        if not own:
            return
        rows = join_tables(own)
        listed = (
            join_tables(theirs) if theirs else rows.select(keys).slice(0, 0).append_column(_GIVEN, pa.array([], "f8"))
        )
        index, wanted = (combine(*(hash_text(table[key]) for key in keys)) for table in (listed, rows))
        distinct = pd.DataFrame({"key": index, "p": np.asarray(listed[_GIVEN])}).drop_duplicates()
        if (clashes := distinct.index[distinct.duplicated("key")]).size:
            response = listed["response_id"][clashes[0]].as_py()
            yield InputError(
                f"{given.file} has different predictions for {response!r}. Keep one, or add a skill column."
            )
        else:
            p = distinct.set_index("key")["p"].reindex(wanted).to_numpy()
            yield from split_table(pa.table({"row": rows["row"], _GIVEN: p}), np.asarray(rows["file"]))

    def in_place(number: int, parts: list[pa.Buffer]) -> list[_Matched]:
        p = np.asarray(join_tables(parts).sort_by("row")[_GIVEN])
        return [_Matched(number, _scored(responses.read(number)), p)]

    met = Exchange(responses.numbers(engine).flat_map(send_own).union(source.scan(engine, send_given)), destinations)
    met.reports()  # Raises if the file cannot be read.
    returned = Exchange(met.map(join), destinations)
    returned.reports()
    return returned.map(in_place)
