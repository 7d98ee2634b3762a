"""One system's log, wherever it is kept, as a frame with one text column per role."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from typing import Any

import pyarrow as pa
from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from kt_core.errors import InputError, SettingsError, suggest
from kt_core.settings import Reading
from kt_core.storage import Location
from kt_spark.reading.container import normalised
from kt_spark.reading.decode import Decoder, Piece, explained, header_of, open_container
from kt_spark.reading.files import LogFile, fingerprint, list_files
from kt_spark.reading.formats import FORMATS, PLAIN_DEFAULTS, SideTable
from kt_spark.reading.frames import Batches, BatchFilter, decode_files, keyed_table, unchanged
from kt_spark.reading.layout import (
    FILE_NAME,
    ROW_NUMBER,
    Layout,
    Wanted,
    match,
    match_side_table,
    skill_models,
)
from kt_spark.reading.times import Clock
from kt_spark.session import named

_CATALOG = ("table:", "sql:")


def is_catalog(reading: Reading) -> bool:
    return any(log.startswith(_CATALOG) for log in reading.logs)


@dataclass(frozen=True)
class Source:
    # With the format's defaults filled in.
    reading: Reading
    layout: Layout
    decoder: Decoder
    files: list[LogFile]
    side_tables: dict[str, tuple[LogFile, Decoder]]
    # A table or query of Spark's catalog, in place of files.
    frame: DataFrame | None
    # For the manifest.
    description: dict[str, Any]
    rough_rows: int
    row_word: str = "row"

    def where(self, file: int, row: int) -> str:
        if self.frame is not None:
            return self.reading.logs[0]
        return f"{self.files[file].location}, {self.row_word} {row}"

    def rows(self, spark: SparkSession, day_first: bool, narrow: BatchFilter = unchanged) -> DataFrame:
        """Every row of the log, with the format's own rules applied. `narrow` runs on each batch first."""
        log = self.decoded(spark, day_first, narrow)
        format = self.layout.format
        absent = {*format.columns, "skill", "order", "timestamp", "item", "response", "step"} - {*log.columns}
        log = log.withColumns(dict.fromkeys(sorted(absent), F.lit(None).cast("string")))
        if format.derive is None:
            return log
        sides = {
            name: keyed_table(spark, [file], _with_day_first(decoder, day_first), [next(iter(decoder.columns))])
            for name, (file, decoder) in self.side_tables.items()
        }
        return format.derive(log.withColumn("multi_skill", F.lit(self.reading.multi_skill)), **sides)

    def decoded(self, spark: SparkSession, day_first: bool, narrow: BatchFilter = unchanged) -> DataFrame:
        decoder = _with_day_first(self.decoder, day_first)
        if self.frame is None:
            return decode_files(spark, self.files, decoder, narrow)
        selected = self.frame.select(
            F.lit(0).alias("file"),
            F.monotonically_increasing_id().alias("row"),
            F.lit(None).cast("string").alias("problem"),
            *(named(name).alias(role) for role, name in decoder.columns.items()),
        )

        def finish(batches: Iterable[pa.RecordBatch]) -> Batches:
            return map(narrow, map(decoder.finish, batches))

        return selected.mapInArrow(finish, from_arrow_schema(decoder.schema))


def open_source(
    reading: Reading, extra: dict[str, str], run_folder: Location | None, spark: Callable[[], SparkSession]
) -> Source:
    """Recognise a log from its header. `extra` maps further roles to the columns that must give them.

    Spark is asked for only if the log is in its catalog.
    """
    wanted = Wanted({**reading.columns.model_dump(exclude_none=True), **extra}, reading.format, reading.skill_model)
    if is_catalog(reading):
        return _catalog_source(reading, wanted, spark())
    files, skipped = list_files(reading.logs, run_folder)
    side_patterns = [table.file_pattern for format in FORMATS for table in format.side_tables]
    stated_sides = {str(Location.of(path)) for path in reading.side_tables.values()}

    def is_side(file: LogFile, patterns: list[str]) -> bool:
        name = file.location.name.lower()
        return str(file.location) in stated_sides or any(fnmatch(name, pattern) for pattern in patterns)

    first = next((file for file in files if not is_side(file, side_patterns)), files[0])
    with explained(first.location):
        container, _ = open_container(Piece(0, first), wanted, reading.encoding)
    header = header_of(container, first)
    layout = match(str(first.location), header, container.example, wanted)
    own_patterns = [table.file_pattern for table in layout.format.side_tables]
    log_files = [file for file in files if file is first or not (own_patterns and is_side(file, own_patterns))]
    source = _source(reading, wanted, layout, first.location, files)
    description = source.description | {
        "files": len(log_files),
        "bytes": sum(file.size for file in log_files),
        "skipped_files": skipped,
        "skill_models": list(skill_models(header)),
        "fingerprint": fingerprint([*log_files, *(file for file, _ in source.side_tables.values())]),
    }
    rough_rows = sum(file.rough_rows for file in log_files)
    return replace(source, files=log_files, description=description, rough_rows=rough_rows, row_word=container.row_word)


def _source(reading: Reading, wanted: Wanted, layout: Layout, near: Location | None, files: list[LogFile]) -> Source:
    defaults = {**PLAIN_DEFAULTS, **layout.format.defaults}
    filled = reading.model_copy(update={key: value for key, value in defaults.items() if getattr(reading, key) is None})
    decoder = Decoder(
        wanted,
        layout.columns,
        layout,
        reading.encoding,
        defaults["encoding"],
        Clock(False, filled.time_unit, filled.time_zone),
        str(filled.skill_separator),
    )
    tables = {table.name: table for table in layout.format.side_tables}
    for name in reading.side_tables.keys() - tables.keys():
        choices = suggest(name, tables) if tables else "It has none."
        raise SettingsError(f"side_tables: the {layout.format.name} format has no table {name!r}. {choices}")
    side_tables = {}
    for name, table in tables.items():
        has_order = table.gives == "timestamp" and "order" in layout.columns
        if name in reading.side_tables or not (table.gives in layout.columns or has_order):
            file = _find_side_table(table, reading, near, files)
            with explained(file.location):
                header = open_container(Piece(0, file), wanted, reading.encoding)[0].header
            columns = match_side_table(str(file.location), header, table.columns)
            side_tables[name] = file, replace(decoder, columns=columns, layout=None)
    description = layout.describe() | {
        "logs": reading.logs,
        "side_tables": {name: str(file.location) for name, (file, _) in side_tables.items()},
    }
    return Source(filled, layout, decoder, [], side_tables, None, description, 0)


def _find_side_table(table: SideTable, reading: Reading, near: Location | None, files: list[LogFile]) -> LogFile:
    """As stated; or among the log's files; or beside them; or where the publishers put it."""
    if table.name in reading.side_tables:
        return list_files([reading.side_tables[table.name]]).files[0]

    def places() -> Iterator[list[LogFile]]:
        yield files
        if near is not None:
            for folder in (near.parent, near.parent.parent / "contents", near.parent.parent / "metadata"):
                yield [LogFile.of(folder, entry) for entry in folder.entries() if entry.is_file]

    found: list[LogFile] = []
    for place in places():
        if found := [file for file in place if fnmatch(file.location.name.lower(), table.file_pattern)]:
            break
    if len(found) == 1:
        return found[0]
    state = f"{len(found)} files match it" if found else "none is beside the log"
    by_row = f" If the rows are in order already, --set columns.order={ROW_NUMBER}." * (table.gives == "timestamp")
    raise InputError(
        f"{reading.logs[0]} has no {table.gives} without its {table.name} table ({table.file_pattern}, with "
        f"{', '.join(map(str, table.columns.values()))}), and {state}. "
        f"Name it with --set side_tables.{table.name}=FILE.{by_row}"
    )


def _catalog_source(reading: Reading, wanted: Wanted, spark: SparkSession) -> Source:
    if len(reading.logs) > 1:
        raise InputError("A table or query must be its system's only log. Combine them in one sql: query.")
    (log,) = reading.logs
    kind, _, text = log.partition(":")
    try:
        # As a subquery, the text can only read.
        frame = spark.table(text) if kind == "table" else spark.sql(f"SELECT * FROM (\n{text.rstrip('; ')}\n)")
    except (AnalysisException, ParseException) as error:
        raise InputError(f"Spark cannot read {log}: {str(error).splitlines()[0]}") from None
    layout = match(log, frame.columns, (), wanted)
    if {FILE_NAME, ROW_NUMBER} & {*layout.columns.values()}:
        raise InputError(f"{log} has no files or row numbers. Use columns of its own for the student and order.")
    spelling = {normalised(name): name for name in frame.columns}
    layout = Layout(layout.format, {role: spelling[normalised(name)] for role, name in layout.columns.items()})
    values = [named(name).cast("string") for name in layout.columns.values()]
    row_hash = F.xxhash64(F.to_json(F.array(*values))).cast("decimal(38,0)")
    rows, digest = frame.agg(F.count("*"), F.sum(row_hash)).collect()[0]
    source = _source(reading, wanted, layout, None, [])
    sides = fingerprint([file for file, _ in source.side_tables.values()])
    description = source.description | {"fingerprint": f"{rows}:{digest}:{sides}"}
    return replace(source, frame=frame, description=description, rough_rows=rows)


def _with_day_first(decoder: Decoder, day_first: bool) -> Decoder:
    return replace(decoder, clock=decoder.clock._replace(day_first=day_first))
