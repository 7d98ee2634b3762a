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

from kt_core.column_names import LOGGED, logged_state
from kt_core.errors import ColdstartError, InputError
from kt_core.hashing import combine, hash_text
from kt_core.manifest import StoredFile
from kt_core.predictions import prediction_rows
from kt_core.settings import GivenPredictions
from kt_core.storage import paths
from kt_core.storage.workspace import Workspace
from kt_spark.arrays import columns_of, plain
from kt_spark.engine.distributed import Distributed, Engine
from kt_spark.engine.exchange import Exchange, Parcel, join_tables, split_table
from kt_spark.listed_predictions import VALUES, Listed
from kt_spark.stored_responses import StoredResponses


class ExternalPredictions:
    """Checked when it is made, and written afterwards."""

    def __init__(
        self,
        engine: Engine,
        responses: StoredResponses,
        model: str,
        given: GivenPredictions,
        listed: Listed | None,
        allow_missing: bool,
    ) -> None:
        """`listed` holds the predictions, if they are not a column of the log."""
        self._model = model

        def with_logged(number: int) -> _Matched:
            rows = _scored(responses.read(number))
            state = np.asarray(rows[logged_state(model)]) if given.state else np.full(len(rows), np.nan)
            return _Matched(number, rows, np.asarray(rows[LOGGED + model]), state)

        self._matched: Distributed[Any]
        if listed is None:
            self._matched = responses.numbers(engine).map(with_logged)
        else:
            self._matched = _joined(engine, responses, given, listed)
        found = self._matched.map(_summary).collect()
        rows, missing = sum(part.rows for part in found), sum(part.missing for part in found)
        self.missing, self.with_state = missing, sum(part.with_state for part in found)
        if given.state and self.with_state < rows - missing:
            raise InputError(
                f"Predictions {model!r}: the column {given.state!r} is missing or outside 0 to 1 for "
                f"{rows - missing - self.with_state:,} rows that have a prediction. Complete it, or unset `state`."
            )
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
            number, rows, *given = matched
            p, state = (np.where(_is_probability(values), values, np.nan) for values in given)
            predictions = prediction_rows(rows, model, p, state)
            return workspace.write_student_rows(paths.predictions(model, number, content_id), predictions)

        return self._matched.flat_map(write).collect()


class _Matched(NamedTuple):
    """The scored rows of the file of responses with this number, and what was given for each, or NaN."""

    number: int
    rows: pa.Table
    p: NDArray[np.float64]
    state: NDArray[np.float64]


def _is_probability(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    return (values >= 0) & (values <= 1)


def _scored(responses: pa.Table) -> pa.Table:
    return responses.filter(responses["scored"])


class _Summary(NamedTuple):
    rows: int
    missing: int
    with_state: int
    systems: list[str]
    systems_with_any: list[str]
    examples: list[tuple[str, str]]


def _summary(matched: _Matched) -> _Summary:
    _, table, p, state = matched
    systems = table["system"].cast(pa.string())
    usable = _is_probability(p)
    examples = []
    if not usable.all():
        row = int(np.argmin(usable))
        examples.append((table["response_id"][row].as_py(), "none" if np.isnan(p[row]) else f"{p[row]:g}"))
    with_state = int((usable & _is_probability(state)).sum())
    with_any = systems.filter(usable).unique().to_pylist()
    return _Summary(p.size, int((~usable).sum()), with_state, systems.unique().to_pylist(), with_any, examples)


def _joined(engine: Engine, responses: StoredResponses, given: GivenPredictions, listed: Listed) -> Distributed[Any]:
    """The keys of both sides meet by a shuffle, and a second one takes each prediction back to its row's file."""
    keys, destinations = listed.keys, len(responses.files)

    def send(is_given: bool, table: pa.Table | ColdstartError) -> Iterator[Parcel | ColdstartError]:
        if isinstance(table, ColdstartError):
            yield table
            return
        for destination, part in split_table(table, hash_text(table["response_id"]) % np.uint64(destinations)):
            yield destination, (is_given, part)

    def send_own(number: int) -> Iterator[Parcel | ColdstartError]:
        rows = plain(_scored(responses.read(number, [*keys, "correct", "scored"])))
        places = {"file": np.full(len(rows), number, np.int32), "row": np.arange(len(rows), dtype=np.int32)}
        return send(False, pa.table(columns_of(rows) | places))

    def join(_: int, parts: list[tuple[bool, pa.Buffer]]) -> Iterator[Parcel | ColdstartError]:
        own, theirs = ([part for is_given, part in parts if is_given == wanted] for wanted in (False, True))
        if not own:
            return
        rows = join_tables(own)
        found = pd.DataFrame(np.nan, range(len(rows)), VALUES)
        if theirs:
            table = join_tables(theirs)
            index, wanted = (combine(*(hash_text(side[key]) for key in keys)) for side in (table, rows))
            distinct = table.select(VALUES).to_pandas().assign(key=index).drop_duplicates()
            if (clashes := distinct.index[distinct.duplicated("key")]).size:
                response = table["response_id"][clashes[0]].as_py()
                yield InputError(
                    f"{given.file} has different predictions for {response!r}. Keep one, or add a skill column."
                )
                return
            found = distinct.set_index("key").reindex(wanted)
        if (others := np.flatnonzero(found["correct"].to_numpy() == 1 - np.asarray(rows["correct"]))).size:
            response = rows["response_id"][others[0]].as_py()
            yield InputError(f"{given.file} has another answer than the log for {response!r}. Is it of this log?")
            return
        values = {name: found[name].to_numpy() for name in ("p", "state")}
        yield from split_table(pa.table({"row": rows["row"], **values}), np.asarray(rows["file"]))

    def in_place(number: int, parts: list[pa.Buffer]) -> list[_Matched]:
        found = join_tables(parts).sort_by("row")
        return [_Matched(number, _scored(responses.read(number)), np.asarray(found["p"]), np.asarray(found["state"]))]

    from_file = listed.tables.flat_map(lambda table: send(True, table))
    met = Exchange(responses.numbers(engine).flat_map(send_own).union(from_file), destinations)
    met.reports()  # Raises if the file cannot be read.
    returned = Exchange(met.map(join), destinations)
    returned.reports()
    return returned.map(in_place)
