"""Working out, on the driver and from a header alone, how a log is to be read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from fnmatch import fnmatch
from typing import Any

from pyspark import SparkContext

from kt_core.errors import InputError, SettingsError, suggest
from kt_core.settings import Reading
from kt_core.storage.location import Location
from kt_spark.reading.container import Container, normalised
from kt_spark.reading.decode import Decoder, Piece, explained, header_of, open_container
from kt_spark.reading.files import LogFile, Snapshot, fingerprint, list_files
from kt_spark.reading.formats import FORMATS, PLAIN, PLAIN_DEFAULTS, SideTable
from kt_spark.reading.layout import FILE_NAME, ROW_NUMBER, Layout, Wanted, match, match_side_table, skill_models
from kt_spark.reading.source import Reader, Source
from kt_spark.reading.times import Clock

_CATALOG = ("table:", "sql:")


def open_source(
    reading: Reading, extra: dict[str, str], run_folder: Location | None, spark: Callable[[], SparkContext]
) -> Source:
    """`extra` maps further roles to the columns that must give them. Spark is asked for only by a table."""
    wanted = Wanted({**reading.columns.model_dump(exclude_none=True), **extra}, reading.format, reading.skill_model)
    if any(log.startswith(_CATALOG) for log in reading.logs):
        return _catalog_source(reading, wanted, spark())
    files, skipped = list_files(reading.logs, run_folder)
    stated_sides = {str(Location.of(path)) for path in reading.side_tables.values()}

    def is_side(file: LogFile, tables: list[SideTable]) -> bool:
        name = file.location.name.lower()
        return str(file.location) in stated_sides or any(fnmatch(name, table.file_pattern) for table in tables)

    all_side_tables = [table for format in FORMATS for table in format.side_tables]
    first = next((file for file in files if not is_side(file, all_side_tables)), files[0])
    container = _open(first, wanted, reading)
    header = header_of(container, first)
    layout = match(str(first.location), header, container.example, wanted)
    own = list(layout.format.side_tables)
    log_files = [file for file in files if file is first or not (own and is_side(file, own))]
    reader = _reader(reading, wanted, layout, first.location, files)
    snapshot = Snapshot.of([*log_files, *(file for file, _ in reader.side_tables.values())])
    description = _describe(reader) | {
        "files": len(log_files),
        "bytes": sum(file.size for file in log_files),
        "skipped_files": skipped,
        "skill_models": list(skill_models(header)),
        "fingerprint": snapshot.fingerprint,
    }
    rough_rows = sum(file.rough_rows for file in log_files)
    return Source(reader, log_files, None, description, rough_rows, snapshot, container.row_word)


def open_table(snapshot: Snapshot, columns: dict[str, str], optional: tuple[str, ...]) -> Source:
    """Any table that is not a log, with these roles and those of `optional` that it has."""
    files, reading, wanted = snapshot.files, Reading(), Wanted(columns)
    header = _open(files[0], wanted, reading).header
    present = {name: name for name in optional if name in map(normalised, header)}
    roles = match_side_table(str(files[0].location), header, columns | present)
    decoder = Decoder(wanted, roles, None, None, "utf-8", Clock(False, None, "UTC"))
    rough_rows = sum(file.rough_rows for file in files)
    return Source(Reader(reading, Layout(PLAIN, roles), decoder), files, None, {}, rough_rows, snapshot)


def _open(file: LogFile, wanted: Wanted, reading: Reading) -> Container:
    with explained(file.location):
        container = open_container(Piece(0, file), wanted, reading.encoding)[0]
        _ = container.header  # JSON is parsed only now, and may fail.
    return container


def _describe(reader: Reader) -> dict[str, Any]:
    sides = {name: str(file.location) for name, (file, _) in reader.side_tables.items()}
    return reader.layout.describe() | {"logs": reader.reading.logs, "side_tables": sides}


def _reader(reading: Reading, wanted: Wanted, layout: Layout, near: Location | None, files: list[LogFile]) -> Reader:
    defaults = {**PLAIN_DEFAULTS, **layout.format.defaults}
    filled = reading.model_copy(update={key: value for key, value in defaults.items() if getattr(reading, key) is None})
    clock = Clock(bool(reading.day_first), filled.time_unit, filled.time_zone)
    decoder = Decoder(
        wanted, layout.columns, layout, reading.encoding, defaults["encoding"], clock, str(filled.skill_separator)
    )
    tables = {table.name: table for table in layout.format.side_tables}
    for name in reading.side_tables.keys() - tables.keys():
        choices = suggest(name, tables) if tables else "It has none."
        raise SettingsError(f"side_tables: the {layout.format.name} format has no table {name!r}. {choices}")
    side_tables = {}
    for name, table in tables.items():
        is_ordered = table.gives == "timestamp" and "order" in layout.columns and name not in reading.side_tables
        if not (table.gives in layout.columns or is_ordered):
            file = _find_side_table(table, reading, near, files)
            columns = match_side_table(str(file.location), _open(file, wanted, reading).header, table.columns)
            side_tables[name] = file, replace(decoder, columns=columns, layout=None)
    return Reader(filled, layout, decoder, side_tables, has_row_order=near is not None)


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


def _catalog_source(reading: Reading, wanted: Wanted, context: SparkContext) -> Source:
    from pyspark.errors import AnalysisException, ParseException
    from pyspark.sql import SparkSession
    from pyspark.sql import functions as F

    if len(reading.logs) > 1:
        raise InputError("A table or query must be its system's only log. Combine them in one sql: query.")
    (log,) = reading.logs
    kind, _, text = log.partition(":")
    spark = SparkSession.builder.getOrCreate()
    try:
        # As a subquery, the text can only read.
        frame = spark.table(text) if kind == "table" else spark.sql(f"SELECT * FROM (\n{text.rstrip('; ')}\n)")
        header = frame.columns
    except (AnalysisException, ParseException) as error:
        raise InputError(f"Spark cannot read {log}: {str(error).strip().splitlines()[0]}") from None
    layout = match(log, header, (), wanted)
    if {FILE_NAME, ROW_NUMBER} & {*layout.columns.values()}:
        raise InputError(f"{log} has no files or row numbers. Use columns of its own for the student and order.")
    numbered = frame.toDF(*map("c{}".format, range(len(header))))  # A name with a dot would not resolve.
    keys = list(map(normalised, header))
    by_role = numbered.select(
        [F.col(f"c{keys.index(normalised(name))}").alias(role) for role, name in layout.columns.items()]
    )
    rows, digest = by_role.agg(
        F.count("*"), F.expr("sum(cast(xxhash64(to_json(struct(*))) as decimal(38, 0)))")
    ).collect()[0]
    reader = _reader(reading, wanted, layout, None, [])
    sides = fingerprint([file for file, _ in reader.side_tables.values()])
    placed = by_role.selectExpr(
        "0 as file", "monotonically_increasing_id() as row", "cast(null as string) as problem", "*"
    )
    return Source(reader, [], placed, _describe(reader) | {"fingerprint": f"{rows}:{digest}:{sides}"}, rows, None)
