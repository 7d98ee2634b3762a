"""What can be told of a file's times without reading its rows: from Parquet's statistics, or from its folders' names.

In: a log's files and a window. Out: the files that the window can need.
"""

from __future__ import annotations

import math
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq

from kt_spark.logs.files.headers import bare, places_of
from kt_spark.logs.files.listing import LogFile
from kt_spark.logs.values.dates import Clock
from kt_spark.logs.values.times import parse_times

_DATE_PARTITIONS = ("date", "dt", "ds", "day", "event_date", "event_day", "log_date")
_LEAST_EPOCH = 1e9  # A smaller number may be a spreadsheet's day, or a date written as digits.
_MOST_SECONDS = 1e11


class FileTimes(NamedTuple):
    """Microseconds since 1970. What is not known is infinite."""

    earliest: float = -math.inf
    latest: float = math.inf
    rows: int | None = None  # Known only from statistics, and then no time in the file is blank.


class ByWindow(NamedTuple):
    needed: list[LogFile]  # All that may have rows before `until`.
    in_window: list[LogFile]  # Those of them that may have rows from `since` on.
    skipped: list[FileTimes]


def by_window(
    files: list[LogFile], column: str, clock: Clock, since: int | None, until: int | None, has_order: bool
) -> ByWindow:
    """Statistics go before names, since a late event may be filed under the day on which it arrived."""

    def times_of(file: LogFile) -> FileTimes:
        return _from_statistics(file, column, clock) or _from_partition(file, column, clock.zone)

    times = dict(zip(files, files[0].location.for_each(times_of, files), strict=True))
    late = {file for file in files if until is not None and times[file].earliest >= until}
    if has_order and any(times[file].rows is None for file in files if file not in late):
        # A response with a blank time is placed by its student's later rows, so those that can be read are needed.
        late = {file for file in late if times[file].rows is None}
    if len(late) == len(files):  # One is needed for its columns. And the names may be those of exports, not of events.
        late = set()
    needed = [file for file in files if file not in late]
    in_window = [file for file in needed if since is None or times[file].latest >= since]
    return ByWindow(needed, in_window, [times[file] for file in late])


def _from_statistics(file: LogFile, column: str, clock: Clock) -> FileTimes | None:
    """None unless it is a Parquet file that can be read."""
    if file.member is not None or not file.name.lower().endswith((".parquet", ".pq")):
        return None
    try:
        footer = pq.read_metadata(file.location.path, filesystem=file.location.filesystem)
    except OSError, pa.ArrowException:
        return None  # It may be half written. If the window needs it, reading it will say so.
    places = places_of(column, [footer.schema.column(i).path for i in range(footer.num_columns)])
    groups = [footer.row_group(k).column(places[0]).statistics for k in range(footer.num_row_groups)] if places else []
    if not groups or not all(own and own.has_min_max and own.null_count == 0 for own in groups):
        return FileTimes()
    ends = pa.array([min(own.min for own in groups), max(own.max for own in groups)])
    is_count = pa.types.is_integer(ends.type) and ends[0].as_py() >= _LEAST_EPOCH
    if not (is_count or pa.types.is_timestamp(ends.type) or pa.types.is_date(ends.type)):
        return FileTimes()
    parsed = parse_times(ends, clock)
    # The unit of a larger count is settled only by the whole log.
    if parsed.time.null_count or (is_count and clock.unit is None and ends[1].as_py() >= _MOST_SECONDS):
        return FileTimes()
    earliest, latest = parsed.time.to_pylist()
    return FileTimes(earliest, latest, footer.num_rows) if earliest <= latest else FileTimes()


def _from_partition(file: LogFile, column: str, zone: str) -> FileTimes:
    """Such as date=2024-06-01, or year=2024/month=6/day=1. A name shows only when the file's rows begin."""
    values = {bare(name): value for name, value in file.partition}
    try:
        if "year" in values and "month" in values:
            start = datetime(int(values["year"]), int(values["month"]), int(values.get("day", 1)))
        else:
            start = datetime.fromisoformat(
                next(values[bare(name)] for name in (column, *_DATE_PARTITIONS) if bare(name) in values)
            )
    except StopIteration, ValueError:
        return FileTimes()
    start = start if start.tzinfo else start.replace(tzinfo=ZoneInfo(zone))
    return FileTimes((start - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1))
