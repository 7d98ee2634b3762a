"""Predictions made elsewhere, scored like a model's.

In: a run's responses, and a column of the log or a file with a prediction for each. Out: files of `predictions/`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from kt_core.column_names import LOGGED
from kt_core.errors import ColdstartError, InputError
from kt_core.hashing import combine, hash_text
from kt_core.manifest import StoredFile
from kt_core.predictions import prediction_rows
from kt_core.settings import GivenPredictions
from kt_core.storage import paths
from kt_core.storage.workspace import Workspace
from kt_spark.arrays import numbers
from kt_spark.engine.distributed import Distributed, Engine, without_errors
from kt_spark.engine.exchange import Exchange, Parcel, join_tables, split_table
from kt_spark.logs.files.listing import Snapshot
from kt_spark.logs.recognise import open_table
from kt_spark.logs.values.ids import canonical_ids

_GIVEN = "given p"


class ExternalPredictions:
    """Checked when it is made, and written afterwards."""

    def __init__(
        self,
        engine: Engine,
        responses: Distributed[pa.Table],
        model: str,
        given: GivenPredictions,
        snapshot: Snapshot | None,
        n_systems: int,
        allow_missing: bool,
    ) -> None:
        """`snapshot` is that of the file of predictions, if they are not a column of the log."""
        self._model = model
        scored = responses.map(lambda rows: rows.filter(rows["scored"]))
        if snapshot is None:
            self._tables: Distributed[Any] = scored.map(lambda rows: rows.append_column(_GIVEN, rows[LOGGED + model]))
        else:
            self._tables = _joined(engine, scored, given, snapshot, n_systems)
        found = without_errors(self._tables.map(_summary).collect())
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

    def write(self, workspace: Workspace, fit_id: str) -> list[StoredFile]:
        """A row with nothing usable gets a null `p`."""
        model = self._model

        def as_predictions(table: pa.Table) -> pa.Table:
            p = np.asarray(table[_GIVEN])
            return prediction_rows(table.drop_columns(_GIVEN), model, np.where((p >= 0) & (p <= 1), p, np.nan))

        def write(number: int, tables: Iterable[pa.Table]) -> list[StoredFile]:
            path = paths.predictions(model, f"{number:05}", fit_id)
            return workspace.write_student_rows(path, map(as_predictions, tables))

        return self._tables.map_tasks(write).collect()


class _Summary(NamedTuple):
    rows: int
    missing: int
    systems: list[str]
    systems_with_any: list[str]
    examples: list[tuple[str, str]]


def _summary(table: pa.Table | ColdstartError) -> _Summary | ColdstartError:
    if isinstance(table, ColdstartError):
        return table
    p, systems = np.asarray(table[_GIVEN]), table["system"]
    usable = (p >= 0) & (p <= 1)
    examples = []
    if not usable.all():
        row = int(np.argmin(usable))
        examples.append((table["response_id"][row].as_py(), "none" if np.isnan(p[row]) else f"{p[row]:g}"))
    with_any = systems.filter(usable).unique().to_pylist()
    return _Summary(p.size, int((~usable).sum()), systems.unique().to_pylist(), with_any, examples)


def _joined(
    engine: Engine, responses: Distributed[pa.Table], given: GivenPredictions, snapshot: Snapshot, n_systems: int
) -> Distributed[Any]:
    """On response_id, and on system and skill too if the file has them."""
    source = open_table(snapshot, {"response_id": "response_id", "p": given.column}, ("system", "skill"))
    keys = [role for role in source.reader.layout.columns if role != "p"]
    if n_systems > 1 and "system" not in keys:
        raise InputError(f"{given.file} needs a column `system`, since this run has several.")
    destinations = responses.n_tasks

    def send(is_given: bool, table: pa.Table) -> Iterator[Parcel]:
        parcels = split_table(table, hash_text(table["response_id"]) % np.uint64(destinations))
        return ((destination, (is_given, part)) for destination, part in parcels)

    def send_given(batches: Iterator[pa.RecordBatch]) -> Iterator[Parcel]:
        for batch in batches:
            broken = batch.filter(batch["problem"].is_valid())
            if len(broken):
                raise InputError(f"{given.file}, row {broken['row'][0]}: {broken['problem'][0]}")
            listed = {key: canonical_ids(batch[key]) if key == "skill" else batch[key] for key in keys}
            yield from send(True, pa.table(listed | {_GIVEN: numbers(batch["p"])}))

    def join(_: int, parts: list[tuple[bool, bytes]]) -> Iterator[pa.Table | ColdstartError]:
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
            yield rows.append_column(_GIVEN, pa.array(distinct.set_index("key")["p"].reindex(wanted).to_numpy()))

    from_file = source.scan(engine, send_given)
    exchange = Exchange(responses.flat_map(lambda table: send(False, table)).union(from_file), destinations)
    exchange.reports()  # Raises if the file cannot be read.
    return exchange.map(join)
