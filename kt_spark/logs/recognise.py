"""Working out, on the driver and from a header alone, how a log is to be read. In: its settings. Out: a `Source`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from itertools import islice
from typing import Any

from kt_core.errors import InputError, SettingsError, suggest
from kt_core.settings import Reading
from kt_core.storage.location import Location
from kt_spark.logs.decode import Decoder, header_of
from kt_spark.logs.file_times import ByWindow, by_window
from kt_spark.logs.files.archives import unpacked
from kt_spark.logs.files.container import Container, Share
from kt_spark.logs.files.headers import places_of
from kt_spark.logs.files.kinds import open_container
from kt_spark.logs.files.listing import Listing, LogFile, list_files
from kt_spark.logs.files.snapshot import Snapshot, fingerprint
from kt_spark.logs.files.streams import explained
from kt_spark.logs.formats.declarations import FORMATS, PLAIN, PLAIN_DEFAULTS, SKILLS_TABLE, SideTable
from kt_spark.logs.formats.layout import (
    FILE_NAME,
    ROW_NUMBER,
    ColumnSearch,
    Layout,
    match,
    match_side_table,
    match_skills_table,
    skill_models,
)
from kt_spark.logs.source import Reader, Source
from kt_spark.logs.values.dates import Clock
from kt_spark.study import Study

_CATALOG = ("table:", "sql:")
_FILES_TRIED = 20


def open_source(
    reading: Reading, study: Study, run_folder: Location | None, start_spark: Callable[[], object]
) -> Source:
    """Spark is started only for a table of its catalog."""
    named = reading.columns.model_dump(exclude_none=True) | study.extra_columns()
    has_skills_table = SKILLS_TABLE in reading.side_tables
    search = ColumnSearch(named, reading.format, reading.skill_model, has_skills_table, study.guesses_item)
    if _is_in_catalog(reading):
        start_spark()
        return _catalog_source(reading, study, search)
    listing = list_files(reading.logs, run_folder)
    stated_sides = {str(Location.of(path)) for path in reading.side_tables.values()}
    stored = [file for file in listing.files if str(file.location) not in stated_sides] or listing.files
    files, skipped = unpacked(Listing(stored, listing.skipped), search.count_known, reading.sheets)

    def is_side(file: LogFile, tables: list[SideTable]) -> bool:
        return any(fnmatch(file.name.lower(), table.file_pattern) for table in tables)

    all_side_tables = [table for format in FORMATS for table in format.side_tables]
    candidates = [file for file in files if not is_side(file, all_side_tables)] or files
    present = _columns_in(candidates, {named[role] for role in study.optional_roles}, search, reading)
    search = replace(search, optional=[role for role in study.optional_roles if named[role] in present])
    first, container, layout = _first_layout(candidates, search, reading)
    own = list(layout.format.side_tables)
    log_files = [file for file in files if file is first or not (own and is_side(file, own))]
    reader = _reader(reading, study, search, layout, first.location, files)
    log_files, in_window, late = _by_window(log_files, reader, study)
    used = {file.location.path for file in log_files}
    stored = [file for file in stored if file.location.path in used]
    snapshot = Snapshot.of([*stored, *(file.stored_file for file, _ in reader.side_tables.values())])
    description = _describe(reader) | {
        "files": len(log_files),
        "bytes": sum(file.size for file in stored),
        "skipped_files": skipped,
        "files_after_until": len(late),
        "skill_models": list(skill_models(container.header)),
        "fingerprint": snapshot.fingerprint,
    }
    rough_rows = sum(file.rough_rows for file in log_files)
    late_rows = sum(times.rows or 0 for times in late)
    return Source(reader, log_files, None, description, rough_rows, snapshot, container.row_word, in_window, late_rows)


def _is_in_catalog(reading: Reading) -> bool:
    return any(log.startswith(_CATALOG) for log in reading.logs)


def _by_window(files: list[LogFile], reader: Reader, study: Study) -> ByWindow:
    """An event of xAPI or Caliper may amend an earlier one, so all their files are read."""
    layout = reader.layout
    if not study.has_window or "timestamp" not in layout.columns or layout.format.references:
        return ByWindow(files, files, [])
    has_order = "order" in layout.columns
    return by_window(files, layout.columns["timestamp"], reader.decoder.clock, study.since, study.until, has_order)


def columns_among(reading: Reading, names: Collection[str], in_newest_file: bool = False) -> set[str]:
    """Those of these columns that some file of the log has. A table of the catalog is taken to have them all."""
    if _is_in_catalog(reading):
        return set(names)
    search = ColumnSearch(reading.columns.model_dump(exclude_none=True) | {name: name for name in names})
    files = unpacked(list_files(reading.logs), search.count_known, reading.sheets).files
    return _columns_in(files, names, search, reading, in_newest_file)


def _columns_in(
    files: list[LogFile], names: Collection[str], search: ColumnSearch, reading: Reading, in_newest_file: bool = False
) -> set[str]:
    """The newest files are looked at first, since that is where a new column is."""
    found: set[str] = set()
    for file in reversed(files):
        if len(found) == len(names):
            break
        with suppress(InputError):  # If the file is needed, reading it will say what is wrong.
            header = header_of(_open(file, search, reading), file)
            found |= {name for name in names if places_of(name, [*header, FILE_NAME, ROW_NUMBER])}
            if in_newest_file and header:
                break
    return found


def _first_layout(files: list[LogFile], search: ColumnSearch, reading: Reading) -> tuple[LogFile, Container, Layout]:
    """Of the first file that has the log's columns. Others that lack them are dealt with as they are read."""
    opened = ((file, _open(file, search, reading)) for file in files)
    errors = []
    for file, container in islice(((file, one) for file, one in opened if one.header), _FILES_TRIED):
        try:
            return file, container, match(str(file), header_of(container, file), container.example, search)
        except InputError as error:
            errors.append(error)
    raise errors[0] if errors else InputError(f"{', '.join(reading.logs)} is empty. Export it again.")


def has_column(snapshot: Snapshot, name: str) -> bool:
    search = ColumnSearch({name: name})
    first = unpacked(Listing(snapshot.files, []), search.count_known).files[0]
    return bool(places_of(name, _open(first, search, Reading()).header))


def open_table(snapshot: Snapshot, columns: dict[str, str], optional: tuple[str, ...]) -> Source:
    """Any table that is not a log, with these roles and those of `optional` that it has."""
    reading, search = Reading(), ColumnSearch(columns)
    files = unpacked(Listing(snapshot.files, []), search.count_known).files
    header = _open(files[0], search, reading).header
    present = {name: name for name in optional if places_of(name, header)}
    roles = match_side_table(str(files[0]), header, columns | present)
    rough_rows = sum(file.rough_rows for file in files)
    return Source(Reader(reading, Layout(PLAIN, roles), Decoder(search, roles)), files, None, {}, rough_rows, snapshot)


def _open(file: LogFile, search: ColumnSearch, reading: Reading) -> Container:
    with explained(file):
        container = open_container(file, Share(), search.count_known, reading.encoding or "utf-8")
        _ = container.header  # JSON is parsed only now, and may fail.
    return container


def _describe(reader: Reader) -> dict[str, Any]:
    sides = {name: str(file) for name, (file, _) in reader.side_tables.items()}
    return reader.layout.describe() | {"logs": reader.reading.logs, "side_tables": sides}


def _reader(
    reading: Reading, study: Study, search: ColumnSearch, layout: Layout, near: Location | None, files: list[LogFile]
) -> Reader:
    defaults = {**PLAIN_DEFAULTS, **layout.format.defaults}
    filled = reading.model_copy(update={key: value for key, value in defaults.items() if getattr(reading, key) is None})
    decoder = Decoder(
        search,
        layout.columns,
        layout,
        str(filled.encoding),
        Clock(filled.time_zone, filled.time_unit, bool(filled.day_first), bool(filled.year_first)),
        tuple(filled.missing_values),
        loose_ids=filled.ids == "loose",
        keeps_ids_as_written=study.keeps_ids_as_written,
    )
    tables = {table.name: table for table in layout.format.side_tables}
    if unknown := reading.side_tables.keys() - {SKILLS_TABLE, *tables}:
        choices = suggest(min(unknown), [SKILLS_TABLE, *tables])
        raise SettingsError(f"side_tables: the {layout.format.name} format has no table {min(unknown)!r}. {choices}")
    side_tables = {}
    for name, table in tables.items():
        if _is_needed(table, reading, layout):
            file = _find_side_table(table, reading, search, near, files)
            columns = match_side_table(str(file), _open(file, search, reading).header, table.columns)
            side_tables[name] = file, replace(decoder, columns=columns, layout=None)
    if search.has_skills_table:
        file = _stated_table(SKILLS_TABLE, reading, search)
        columns = match_skills_table(str(file), _open(file, search, reading).header, {**layout.columns, **search.named})
        side_tables[SKILLS_TABLE] = file, replace(decoder, columns=columns, layout=None)
    is_separator_open = reading.skill_separator is None and layout.format.may_join_skills_otherwise
    return Reader(
        filled, layout, decoder, side_tables, has_row_order=near is not None, is_separator_open=is_separator_open
    )


def _is_needed(table: SideTable, reading: Reading, layout: Layout) -> bool:
    if table.gives in layout.columns:
        return False
    if table.gives == "timestamp":
        return "order" not in layout.columns or table.name in reading.side_tables
    return SKILLS_TABLE not in reading.side_tables or "right_answer" in table.columns


def _stated_table(name: str, reading: Reading, search: ColumnSearch) -> LogFile:
    path = reading.side_tables[name]
    files = unpacked(list_files([path]), search.count_known).files
    if len(files) > 1:
        raise InputError(f"side_tables.{name}: {path} holds {len(files)} files. Name one.")
    return files[0]


def _find_side_table(
    table: SideTable, reading: Reading, search: ColumnSearch, near: Location | None, files: list[LogFile]
) -> LogFile:
    """As stated; or among the log's files; or beside them; or where the publishers put it."""
    if table.name in reading.side_tables:
        return _stated_table(table.name, reading, search)

    def places() -> Iterator[list[LogFile]]:
        yield files
        if near is not None:
            for folder in (near.parent, near.parent.parent / "contents", near.parent.parent / "metadata"):
                yield [LogFile.of(folder, entry) for entry in folder.entries() if entry.is_file]

    found: list[LogFile] = []
    for place in places():
        if found := [file for file in place if fnmatch(file.name.lower(), table.file_pattern)]:
            break
    if len(found) == 1:
        return found[0]
    state = f"{len(found)} files match it" if found else "none is beside the log"
    advice = f"Name it with --set side_tables.{table.name}=FILE."
    if table.gives == "timestamp":
        advice += f" If the rows are in order already, --set columns.order={ROW_NUMBER}."
    raise InputError(
        f"{reading.logs[0]} has no {table.gives} without its {table.name} table ({table.file_pattern}, with "
        f"{', '.join(map(str, table.columns.values()))}), and {state}. {advice}"
    )


def _catalog_source(reading: Reading, study: Study, search: ColumnSearch) -> Source:
    from kt_spark.engine.catalog import CatalogTable  # Spark SQL is slow to import, and files do not need it.

    if len(reading.logs) > 1:
        raise InputError("A table or query must be its system's only log. Combine them in one sql: query.")
    (log,) = reading.logs
    table = CatalogTable.open(log)
    layout = match(log, table.header, (), search)
    if layout.uses_file_name_or_row_number:
        raise InputError(f"{log} has no files or row numbers. Use columns of its own for the student and order.")
    table = table.by_role({role: places_of(name, table.header)[0] for role, name in layout.columns.items()})
    rows, digest = table.count_and_digest()
    reader = _reader(reading, study, search, layout, None, [])
    sides = fingerprint([file.stored_file for file, _ in reader.side_tables.values()])
    return Source(reader, [], table, _describe(reader) | {"fingerprint": f"{rows}:{digest}:{sides}"}, rows, None)
