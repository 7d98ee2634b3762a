"""Files to rows of text, in Spark's executors. In: pieces of a log's files. Out: batches with a column for each role.

Spark's own CSV reader replaces bytes it cannot decode, pads short rows, merges unlike headers by position
and forgets row numbers. Arrow's readers let each of those be an error that says where it is.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.errors import InputError
from kt_spark.arrays import contains
from kt_spark.logs.files.container import LIST_SEPARATOR, Batch, Container, Share
from kt_spark.logs.files.delimited import Delimited
from kt_spark.logs.files.headers import normalised, places_of, skill_model_of
from kt_spark.logs.files.kinds import open_container
from kt_spark.logs.files.listing import LogFile
from kt_spark.logs.files.snapshot import changed_while_read
from kt_spark.logs.files.streams import explained
from kt_spark.logs.formats.layout import FILE_NAME, ROW_NUMBER, ColumnSearch, Layout, match
from kt_spark.logs.values.cells import as_text, is_number_or_time
from kt_spark.logs.values.dates import Clock
from kt_spark.logs.values.ids import canonical_ids, loose_form
from kt_spark.logs.values.skills import USUAL_SEPARATOR
from kt_spark.logs.values.times import TIME_COLUMNS, no_times, parse_times
from kt_spark.study import CLUSTER_ROLE

MAX_FIELD_BYTES = 32_768
_ROWS_PER_BATCH = 200_000
# The roles that hold ids, to which the settings `ids` and `missing_values` apply. Skills wait until they are split.
_ID_ROLES = ("student", CLUSTER_ROLE, "item", "response", "statement", "context_statement", "parents")
# Other names, which only get one spelling each. A group may well be called NA.
_NAME_ROLES = ("system", "fold", "group", "subject", "parent", "step")
_LIST_ROLES = ("skill", "parents")

# What every decoded row has besides its roles.
BOOKKEEPING = pa.schema(
    [("file", pa.int32()), ("row", pa.int64()), ("blank", pa.bool_()), *TIME_COLUMNS, ("problem", pa.string())]
)


class Piece(NamedTuple):
    """A file, or a share of one."""

    number: int
    file: LogFile
    share: Share = Share()


def header_of(container: Container, file: LogFile) -> list[str]:
    own = set(map(normalised, container.header))
    return [*container.header, *(name for name, _ in file.partition if normalised(name) not in own)]


@dataclass(frozen=True)
class Decoder:
    search: ColumnSearch
    # Role -> column, as found in the first file.
    columns: Mapping[str, str]
    # What every other file must match; None for a side table.
    layout: Layout | None = None
    encoding: str = "utf-8"
    clock: Clock = field(default_factory=Clock)
    missing_values: tuple[str, ...] = ()
    loose_ids: bool = False
    keeps_ids_as_written: bool = False
    # Filled in as files are read: `Container.page_end` by the number of the file.
    page_ends: dict[int, str] = field(default_factory=dict, compare=False)
    _matched: set[tuple[str, ...]] = field(default_factory=set, compare=False)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*BOOKKEEPING, *(pa.field(role, pa.string()) for role in self.columns)])

    def open(self, piece: Piece) -> Container:
        return open_container(piece.file, piece.share, self.search.count_known, self.encoding)

    def decode(self, pieces: Iterable[Piece]) -> Iterator[pa.RecordBatch]:
        waiting: list[pa.RecordBatch] = []
        n_waiting = 0
        for piece in pieces:
            with explained(piece.file):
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
        file = piece.file
        # An executor with a disk of its own may have an older copy at the same path.
        if file.location.is_local and os.path.getsize(file.location.path) < file.size:
            raise changed_while_read(file)
        container = self.open(piece)
        if container.header:
            self._check_matches(str(file), header_of(container, file), container)
            places = {role: self._places(name, container.header, file) for role, name in self.columns.items()}
            needed = sorted({i for found in places.values() for i in found})
            constants = {normalised(name): value for name, value in file.partition}
            constants[FILE_NAME] = file.name.partition(".")[0]
            for batch in container.batches(needed):
                values = dict(zip(needed, batch.columns, strict=True))
                yield self._by_role(piece.number, batch, values, places, constants)
        if container.page_end is not None:
            self.page_ends[piece.number] = container.page_end

    @staticmethod
    def _places(name: str, header: list[str], file: LogFile) -> list[int]:
        """DataShop gives several skills by repeating their column."""
        found = places_of(name, header)
        if len(found) > 1 and skill_model_of(name) is None:
            raise InputError(f"{file} has {len(found)} columns called {name!r}. Rename all but one.")
        return found

    def _check_matches(self, where: str, header: list[str], container: Container) -> None:
        if self.layout is None or tuple(header) in self._matched:
            return
        if self.layout.format.is_events and all(name in header for name in self.layout.format.signature):
            return  # A file may hold only kinds of event that lack some keys.
        own = match(where, header, container.example, self.search)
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
                columns[role] = pc.binary_join_element_wise(*parts, LIST_SEPARATOR)
            elif found:
                columns[role] = values[found[0]]
            elif self.columns[role] == ROW_NUMBER:
                columns[role] = pa.array((file << 32) + batch.rows)
            else:
                columns[role] = pa.repeat(constants.get(normalised(self.columns[role]), ""), n)
        return pa.RecordBatch.from_pydict(columns)

    def finish(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Roles as trimmed text, null where empty; ids in one spelling; and the time parsed."""
        n, problem = len(batch), batch["problem"]
        times, blank, roles = no_times(n), problem.is_null(), {}
        for role, name in self.columns.items():
            values = batch[role]
            if pa.types.is_dictionary(values.type):
                values = values.dictionary_decode()
            if not (role == "timestamp" and is_number_or_time(values.type)):
                values = self.text_of(role, name, values)
            if name not in (FILE_NAME, ROW_NUMBER):
                blank = pc.and_(blank, values.is_null())
            if role == "timestamp":
                times = parse_times(values, self.clock)
                # The text is kept only to show in an error.
                values = pc.if_else(times.time.is_null(), values, None).cast(pa.string())
            if (pc.max(pc.binary_length(values)).as_py() or 0) > MAX_FIELD_BYTES:
                too_long = pc.greater(pc.binary_length(values), MAX_FIELD_BYTES).fill_null(False)
                message = f"column {name!r}: over {MAX_FIELD_BYTES:,} bytes, the limit. Look for a stray quote."
                problem = pc.if_else(too_long, message, problem)
                values = pc.if_else(too_long, pc.utf8_slice_codeunits(values, 0, 80), values)
            roles[role] = values
        bookkeeping = [batch["file"], batch["row"], blank, *times, problem]
        return pa.RecordBatch.from_arrays([*bookkeeping, *roles.values()], schema=self.schema)

    def text_of(self, role: str, name: str, values: pa.Array) -> pa.Array:
        """The column of this name, as trimmed text in one spelling."""
        is_id = role in _ID_ROLES
        text = as_text(values, name, is_id=is_id)
        if role.startswith("feature:"):
            return pc.if_else(pc.is_in(text, pa.array(self.missing_values, pa.string())), None, text)
        if pa.types.is_integer(values.type) or not (is_id or role.partition(":")[0] in _NAME_ROLES):
            return text
        if role not in _LIST_ROLES and contains(text, LIST_SEPARATOR):
            text = pc.replace_substring(text, LIST_SEPARATOR, USUAL_SEPARATOR)
        if self.keeps_ids_as_written:
            return text
        text = canonical_ids(text, self.missing_values if is_id else ())
        return loose_form(text) if is_id and self.loose_ids else text
