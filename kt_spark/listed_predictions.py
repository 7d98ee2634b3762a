"""Reading a file of predictions made elsewhere. In: the file. Out: its values, with the keys of the run's responses."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kt_core.errors import InputError
from kt_core.settings import GivenPredictions, Reading
from kt_spark.arrays import columns_of, numbers, plain
from kt_spark.engine.distributed import Distributed, Engine
from kt_spark.logs.files.snapshot import Snapshot
from kt_spark.logs.recognise import has_column, open_source, open_table
from kt_spark.logs.values.ids import canonical_ids
from kt_spark.prepare.examine import examine
from kt_spark.study import Study

# Each is NaN where the file does not give it. `correct` shows whether the file is of the same log.
VALUES = ["p", "state", "correct"]


class Listed(NamedTuple):
    keys: list[str]  # response_id, and perhaps system and skill.
    tables: Distributed[Any]  # With those and VALUES; or an error.


def read_listed(
    engine: Engine, given: GivenPredictions, snapshot: Snapshot, n_systems: int, logs: dict[str, Reading], study: Study
) -> Listed:
    """`logs` says how each of the run's logs is read."""
    columns = {"p": given.column} | ({"state": given.state} if given.state else {})
    if has_column(snapshot, "response_id"):
        return _by_response_id(engine, str(given.file), columns, snapshot, n_systems)
    if len(logs) > 1:
        raise InputError(f"{given.file} needs the columns response_id and system, since this run has several logs.")
    ((name, reading),) = logs.items()
    # Rows that the run dropped as retries or copies only find no match, so the file need not show the same rules.
    changed = {"logs": [given.file], "retries": "keep", "copied_answers": "keep"}
    as_log = reading.model_copy(update=changed | {"columns": reading.columns.model_copy(update={"fold": None})})
    return _by_the_logs_columns(engine, name, as_log, replace(study, logged=columns))


def _by_response_id(engine: Engine, file: str, columns: dict[str, str], snapshot: Snapshot, n_systems: int) -> Listed:
    source = open_table(snapshot, {"response_id": "response_id", **columns}, ("system", "skill"))
    keys = [role for role in source.reader.layout.columns if role not in columns]
    if n_systems > 1 and "system" not in keys:
        raise InputError(f"{file} needs a column `system`, since this run has several.")

    def read(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
        for batch in batches:
            broken = batch.filter(batch["problem"].is_valid())
            if len(broken):
                raise InputError(f"{file}, row {broken['row'][0]}: {broken['problem'][0]}")
            listed = {key: canonical_ids(batch[key]) if key == "skill" else batch[key] for key in keys}
            yield _with_all_values(listed | {name: numbers(batch[name]) for name in columns})

    return Listed(keys, source.scan(engine, read))


def _by_the_logs_columns(engine: Engine, system: str, reading: Reading, study: Study) -> Listed:
    """The file is read as the log was, which gives each of its rows the same response_id."""
    # Only what bears on the ids is kept. With `frozen`, the file's students need not fill the folds.
    study = replace(study, frozen=True, since=None, until=None, groups={}, features={})
    try:
        source = open_source(reading, study, None, lambda: None)
    except InputError as error:
        raise InputError(f"{reading.logs[0]} has no response_id, so it needs the log's own columns. {error}") from None
    if source.reader.layout.uses_file_name_or_row_number:
        raise InputError(f"{reading.logs[0]} needs a response_id, since the log's rows are known by their places.")
    keys = ["response_id", "system", "skill"]

    def listed(responses: pa.Table) -> pa.Table:
        rows = columns_of(plain(responses.select([*keys, *study.logged, "correct"])))
        return _with_all_values(rows | {"correct": rows["correct"].cast(pa.float64())})

    return Listed(keys, examine(engine, system, source, study).blocks.map(lambda block: listed(block.responses)))


def _with_all_values(columns: dict[str, Any]) -> pa.Table:
    absent = np.full(len(columns["p"]), np.nan)
    return pa.table(columns | {name: absent for name in VALUES if name not in columns})
