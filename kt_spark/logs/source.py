"""One system's log, wherever it is kept, as batches with one text column per role."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from kt_core.errors import ColdstartError
from kt_core.settings import Reading
from kt_spark.arrays import Columns, columns_of
from kt_spark.engine.distributed import Distributed, Engine, without_errors
from kt_spark.logs.decode import Decoder
from kt_spark.logs.files.listing import LogFile
from kt_spark.logs.files.snapshot import Snapshot
from kt_spark.logs.formats.declarations import SKILLS_TABLE
from kt_spark.logs.formats.layout import Layout
from kt_spark.logs.formats.lookup import Lookup
from kt_spark.logs.pieces import pieces_of
from kt_spark.logs.side_tables import read_side_tables, with_skills
from kt_spark.logs.values.dates import Clock

if TYPE_CHECKING:
    from kt_spark.engine.catalog import CatalogTable


_USUAL_ROLES = ("skill", "order", "timestamp", "item", "response")


@dataclass(frozen=True)
class Reader:
    """What an executor needs to turn a log's pieces into rows."""

    # With the format's defaults filled in.
    reading: Reading
    layout: Layout
    decoder: Decoder
    side_tables: dict[str, tuple[LogFile, Decoder]] = field(default_factory=dict)
    # What the format's `references` found in the whole log.
    references: Lookup | None = None
    # False for a table, whose rows come in an order that depends on the cluster.
    has_row_order: bool = True
    # Neither the user nor the format has said what joins several skills, so the log's own cells settle it.
    is_separator_open: bool = False
    # With `ids: loose`: the one spelling to use for each of a skill's others.
    skill_spellings: dict[str, str] = field(default_factory=dict)

    def settled(self, clock: Clock, skill_separator: str, skill_spellings: dict[str, str]) -> Reader:
        sides = {name: (file, replace(decoder, clock=clock)) for name, (file, decoder) in self.side_tables.items()}
        reading = self.reading.model_copy(update={"skill_separator": skill_separator})
        decoder = replace(self.decoder, clock=clock)
        return replace(self, reading=reading, decoder=decoder, side_tables=sides, skill_spellings=skill_spellings)

    def by_role(self, batch: pa.RecordBatch) -> Columns:
        """A role that the log lacks is all null."""
        absent = pa.nulls(len(batch), pa.string())
        return dict.fromkeys([*_USUAL_ROLES, *self.layout.format.columns], absent) | columns_of(batch)

    def derived(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Columns]:
        """With the format's own rules applied."""
        sides = read_side_tables(self.side_tables) | ({"references": self.references} if self.references else {})
        derive = self.layout.format.derive
        for log in map(self.by_role, batches):
            if derive is not None:
                log |= derive(log, sides, self.reading)
            if SKILLS_TABLE in sides:
                log = with_skills(log, sides[SKILLS_TABLE], self.reading.ids == "checked")
            yield log


@dataclass(frozen=True)
class Source:
    reader: Reader
    files: list[LogFile]
    # A table or query of Spark's catalog, by role, in place of files.
    catalog_table: CatalogTable | None
    # For the manifest.
    description: dict[str, Any]
    rough_rows: int
    # Of its files and side tables. None for a table of the catalog, whose changes nothing shows.
    snapshot: Snapshot | None
    row_word: str = "row"
    files_in_window: list[LogFile] | None = None  # Those that may have rows from `since` on, if that is known.
    rows_after_until: int = 0  # Of the files that are not read, as far as their statistics show.

    def where(self, file: int, row: int) -> str:
        if self.catalog_table is not None:
            return self.reader.reading.logs[0]
        return f"{self.files[file]}, {self.row_word} {row}"

    def narrowed(self, roles: Collection[str]) -> Source:
        """For a pass that needs only these."""
        decoder = self.reader.decoder
        columns = {role: name for role, name in decoder.columns.items() if role in roles}
        return replace(self, reader=replace(self.reader, decoder=replace(decoder, columns=columns)))

    def scan[Made](
        self, engine: Engine, use: Callable[[Iterator[pa.RecordBatch]], Iterable[Made]]
    ) -> Distributed[Made | ColdstartError]:
        """What `use` makes of each task's batches; or, for a file that cannot be read, its error."""
        decoder = self.reader.decoder

        def guarded(batches: Iterator[pa.RecordBatch]) -> Iterator[Made | ColdstartError]:
            try:
                yield from use(batches)
            except ColdstartError as error:
                yield error

        if self.catalog_table is None:
            return pieces_of(engine, self.files, decoder).flat_map(lambda pieces: guarded(decoder.decode(pieces)))

        return self.catalog_table.scan(lambda batches: guarded(map(decoder.finish, batches)))

    def collect[Made](self, engine: Engine, use: Callable[[Iterator[pa.RecordBatch]], Iterable[Made]]) -> list[Made]:
        return without_errors(self.scan(engine, use).collect())
