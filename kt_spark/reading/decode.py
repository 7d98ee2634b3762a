"""Files to rows of text, in Spark's executors.

Spark's own CSV reader replaces bytes it cannot decode, pads short rows, merges unlike headers by position
and forgets row numbers. Arrow's readers let each of those be an error that says where it is.
"""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.errors import InputError
from kt_core.storage.location import Location
from kt_spark.reading.container import ENCODING_ADVICE, Batch, Container, Share, normalised, open_bytes
from kt_spark.reading.delimited import MAX_ROW_BYTES, Delimited
from kt_spark.reading.files import LogFile, changed_while_read
from kt_spark.reading.json_records import LIST_SEPARATOR, Json
from kt_spark.reading.layout import FILE_NAME, ROW_NUMBER, Layout, Wanted, match
from kt_spark.reading.parquet import Parquet
from kt_spark.reading.sequences import PyktTable, Stanzas
from kt_spark.reading.times import Clock, parse_times

MAX_FIELD_BYTES = 32_768
_HEAD_BYTES = 1 << 18
_ROWS_PER_BATCH = 200_000

# What every decoded row has besides its roles.
BOOKKEEPING = pa.schema(
    {
        "file": pa.int32(),
        "row": pa.int64(),
        "blank": pa.bool_(),
        "time": pa.int64(),
        "date_order": pa.int8(),
        "problem": pa.string(),
    }
)


class Piece(NamedTuple):
    """A file, or a share of one."""

    number: int
    file: LogFile
    share: Share = Share()


@contextmanager
def explained(location: Location) -> Iterator[None]:
    """Turn a library's failure to read a file into a message for its owner."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(f"{location} has text that cannot be decoded ({error}). {ENCODING_ADVICE}") from None
    except (OSError, pa.ArrowException) as error:
        if "straddl" in str(error):
            raise InputError(
                f"{location} has a row of over {MAX_ROW_BYTES >> 20} MB, the limit. Look for an unclosed quote."
            ) from None
        raise InputError(
            f"Cannot read {location}: {error}. If it is truncated or damaged, copy or export it again."
        ) from None


def open_container(piece: Piece, wanted: Wanted, encoding: str | None) -> tuple[Container, str | None]:
    """The file as the kind that its first bytes show, and its encoding if it or the user has stated one."""
    location = piece.file.location
    with open_bytes(location) as stream:
        start = stream.read(_HEAD_BYTES)
    if start.startswith(b"PAR1"):
        return Parquet(location, piece.share), encoding
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{location} is a workbook or a zip archive. Save it as CSV, or unpack it.")
    encoding = "utf-8" if start.startswith(codecs.BOM_UTF8) else encoding
    text_encoding = encoding or "utf-8"
    head = start.decode(text_encoding, errors="replace").removeprefix("\ufeff")
    if not head.strip():
        raise InputError(f"{location} is empty. Export it again, or leave it out.")
    if re.match(r'\s*(\[\s*[{\]]|\{\s*")', head):
        return Json(location, text_encoding, piece.share), encoding
    container = Stanzas.recognise(location, head, text_encoding) or Delimited(
        location, head, wanted.count_known, piece.share
    )
    return PyktTable(location, text_encoding) if PyktTable.matches(container.header) else container, encoding


def header_of(container: Container, file: LogFile) -> list[str]:
    own = set(map(normalised, container.header))
    return [*container.header, *(name for name, _ in file.partition if normalised(name) not in own)]


@dataclass(frozen=True)
class Decoder:
    wanted: Wanted
    # Role -> column, as found in the first file.
    columns: Mapping[str, str]
    # What every other file must match; None for a side table.
    layout: Layout | None
    stated_encoding: str | None
    default_encoding: str
    clock: Clock
    skill_separator: str = LIST_SEPARATOR
    _matched: set[tuple[str, ...]] = field(default_factory=set, compare=False)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*BOOKKEEPING, *(pa.field(role, pa.string()) for role in self.columns)])

    def decode(self, pieces: Iterable[Piece]) -> Iterator[pa.RecordBatch]:
        waiting: list[pa.RecordBatch] = []
        n_waiting = 0
        for piece in pieces:
            for batch in self._read(piece):
                # Small files are finished together, since each step has a cost per call.
                if waiting and (n_waiting >= _ROWS_PER_BATCH or batch.schema != waiting[0].schema):
                    yield self.finish(pa.concat_batches(waiting))
                    waiting, n_waiting = [], 0
                waiting.append(batch)
                n_waiting += len(batch)
        if waiting:
            yield self.finish(pa.concat_batches(waiting))

    def _read(self, piece: Piece) -> Iterator[pa.RecordBatch]:
        location = piece.file.location
        with explained(location):
            # An executor with a disk of its own may have an older copy at the same path.
            if location.is_local and os.path.getsize(location.path) < piece.file.size:
                raise changed_while_read(piece.file)
            yield from self._read_unexplained(piece)

    def _read_unexplained(self, piece: Piece) -> Iterator[pa.RecordBatch]:
        container, encoding = open_container(piece, self.wanted, self.stated_encoding)
        where, header = str(piece.file.location), header_of(container, piece.file)
        self._check_matches(where, header, container)
        keys = [normalised(name) for name in container.header]
        places = {
            role: [i for i, key in enumerate(keys) if key == normalised(name)] for role, name in self.columns.items()
        }
        repeats_skill = self.layout is not None and self.layout.format.has_skill_models
        for role, found in places.items():
            if len(found) > 1 and not (role == "skill" and repeats_skill):
                raise InputError(f"{where} has {len(found)} columns called {self.columns[role]!r}. Rename all but one.")
        needed = sorted({i for found in places.values() for i in found})
        constants = {normalised(name): value for name, value in piece.file.partition}
        constants[FILE_NAME] = piece.file.location.name.partition(".")[0]
        for batch in container.batches(needed, encoding or self.default_encoding):
            yield self._by_role(piece.number, batch, dict(zip(needed, batch.columns, strict=True)), places, constants)

    def _check_matches(self, where: str, header: list[str], container: Container) -> None:
        if self.layout is None or tuple(header) in self._matched:
            return
        own = match(where, header, container.example, self.wanted)
        if not own.same_as(self.layout) and (container.example or not isinstance(container, Delimited)):
            raise InputError(
                f"{where} reads as {own.describe()}, but the first file as {self.layout.describe()}. "
                "Give the files the same columns, or name them as separate systems with NAME=LOG."
            )
        self._matched.add(tuple(header))

    def _by_role(
        self,
        file: int,
        batch: Batch,
        values: Mapping[int, pa.Array],
        places: Mapping[str, list[int]],
        constants: Mapping[str, str],
    ) -> pa.RecordBatch:
        n = batch.rows.size
        columns = {
            "file": pa.array(np.full(n, file, dtype=np.int32)),
            "row": pa.array(batch.rows),
            "problem": pa.nulls(n, pa.string()) if batch.problems is None else batch.problems,
        }
        for role, found in places.items():
            if len(found) > 1:
                parts = (values[i].cast(pa.string()).fill_null("") for i in found)
                columns[role] = pc.binary_join_element_wise(*parts, self.skill_separator)
            elif found:
                columns[role] = values[found[0]]
            elif self.columns[role] == ROW_NUMBER:
                columns[role] = pa.array((file << 32) + batch.rows)
            else:
                columns[role] = pa.repeat(constants.get(normalised(self.columns[role]), ""), n)
        return pa.RecordBatch.from_pydict(columns)

    def finish(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Roles as trimmed text, null where empty, and the time parsed."""
        n, problem = len(batch), batch["problem"]
        time, date_order = pa.nulls(n, pa.int64()), pa.nulls(n, pa.int8())
        blank, roles = problem.is_null(), {}
        for role, name in self.columns.items():
            values = batch[role]
            is_typed_time = role == "timestamp" and _is_number_or_time(values.type)
            text = pa.nulls(n, pa.string()) if is_typed_time else _as_text(values, name, self.skill_separator)
            if name not in (FILE_NAME, ROW_NUMBER):
                blank = pc.and_(blank, (values if is_typed_time else text).is_null())
            if role == "timestamp":
                time, date_order = parse_times(values if is_typed_time else text, self.clock)
                # The text is kept only to show in an error.
                text = _where(time.is_null(), values if is_typed_time else text).cast(pa.string())
            if (pc.max(pc.binary_length(text)).as_py() or 0) > MAX_FIELD_BYTES:
                too_long = pc.greater(pc.binary_length(text), MAX_FIELD_BYTES).fill_null(False)
                message = f"column {name!r}: over {MAX_FIELD_BYTES:,} bytes, the limit. Look for a stray quote."
                problem = pc.if_else(too_long, message, problem)
                text = pc.if_else(too_long, pc.utf8_slice_codeunits(text, 0, 80), text)
            roles[role] = text
        bookkeeping = [batch["file"], batch["row"], blank, time, date_order, problem]
        return pa.RecordBatch.from_arrays([*bookkeeping, *roles.values()], schema=self.schema)


def _is_number_or_time(kind: pa.DataType) -> bool:
    tests: tuple[Callable[[pa.DataType], bool], ...] = (
        pa.types.is_timestamp,
        pa.types.is_date,
        pa.types.is_integer,
        pa.types.is_floating,
    )
    return any(test(kind) for test in tests)


def _where(keep: pa.Array, values: pa.Array) -> pa.Array:
    return pc.if_else(keep, values, pa.scalar(None, values.type))


def _as_text(values: pa.Array, column: str, separator: str) -> pa.Array:
    try:
        if pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
            values = pc.binary_join(values.cast(pa.list_(pa.string())), separator)
        elif pa.types.is_floating(values.type):
            # pandas stores whole numbers as floats once a column has a gap.
            values = _where(pc.invert(pc.is_nan(values)), values)
            whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
            as_integer = _where(whole, values).cast(pa.int64(), safe=False).cast(pa.string())
            values = pc.coalesce(as_integer, values.cast(pa.string()))
        text = pc.utf8_trim_whitespace(values.cast(pa.string()))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"Column {column!r} holds {values.type}, not text or numbers ({error}).") from None
    return _where(pc.not_equal(text, ""), text)
