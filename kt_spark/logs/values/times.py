"""Times as people write them. In: a column of text, numbers or timestamps. Out: microseconds since 1970."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kt_spark.logs.values.dates import Clock, Clue, read_date

Floats = NDArray[np.float64]

_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
_SPELLED = (
    r"(?i)^(?P<date>.*?)[t\s,]*(?:at )?(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d)(?:[.,](?P<fraction>\d+))?)?\s*(?P<half>[ap]\.?m\b\.?)?"
    r"\s*(?:z\b|utc|gmt)?\s*(?P<sign>[+-]?)(?P<rest>.*)$"
)
# A number is taken for a date only if that falls from 1990 to 2039. A spreadsheet counts days from 1899-12-30.
_FIRST_YEAR, _END_YEAR = 1990, 2040
_FIRST_SERIAL, _END_SERIAL, _SERIAL_OF_1970 = 32_874, 51_136, 25_569
_SECONDS_TO_1990 = 631_152_000


class Times(NamedTuple):
    """Its fields become columns of the decoded rows."""

    time: pa.Array  # Null where a value cannot be read.
    time_clue: pa.Array  # A `Clue`, or null.
    date_ends: pa.Array  # As `Date.ends`.
    # The clocks went back, so this wall-clock time came twice. `time` is the first of the two.
    in_repeated_hour: pa.Array


TIME_COLUMNS = pa.schema(zip(Times._fields, (pa.int64(), pa.int8(), pa.int16(), pa.bool_()), strict=True))


def no_times(n: int) -> Times:
    return Times(*(pa.nulls(n, kind) for kind in TIME_COLUMNS.types))


def parse_times(values: pa.Array, clock: Clock) -> Times:
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        zone = getattr(values.type, "tz", None)
        instants = values.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())
        return _in_zone(instants, "UTC" if zone else clock.zone)
    if not pa.types.is_string(values.type):
        return _from_numbers(np.asarray(values.cast(pa.float64(), safe=False)), clock)
    is_number = pc.match_substring_regex(values, r"^-?\d+([.,]\d+)?(e\+?\d+)?$")
    numbers = pc.replace_substring(pc.if_else(is_number, values, None), ",", ".").cast(pa.float64())
    if numbers.null_count == values.null_count:
        return _from_numbers(np.asarray(numbers), clock)
    spelled = _from_text(pc.if_else(is_number, None, values), clock)
    return spelled if numbers.null_count == len(values) else _either(_from_numbers(np.asarray(numbers), clock), spelled)


def _either(first: Times, second: Times) -> Times:
    return Times(*(pc.coalesce(one, other) for one, other in zip(first, second, strict=True)))


def _in_zone(wall_clock: pa.Array, zone: str) -> Times:
    times = no_times(len(wall_clock))
    if zone == "UTC":
        return times._replace(time=wall_clock)
    earlier, later = (
        pc.assume_timezone(wall_clock.cast(pa.timestamp("us")), zone, ambiguous=which, nonexistent="latest")
        for which in ("earliest", "latest")
    )
    return times._replace(time=earlier.cast(pa.int64()), in_repeated_hour=pc.not_equal(earlier, later))


def _as_microseconds(values: Floats) -> pa.Array:
    unreadable = ~(np.abs(values) < 6e16)  # NaN, or over about 1,900 years from 1970.
    return pa.array(np.rint(np.where(unreadable, 0, values)).astype(np.int64), mask=unreadable)


def _from_numbers(values: Floats, clock: Clock) -> Times:
    if clock.unit in _MICROSECONDS:
        return _in_zone(_as_microseconds(values * _MICROSECONDS[clock.unit]), "UTC")
    # Rounded to a hundredth of a second, since a spreadsheet saves too few digits for more.
    as_serial = np.rint((values - _SERIAL_OF_1970) * 8_640_000) * 1e4
    as_digits = _from_digits(values)
    if clock.unit is not None:
        return _in_zone(_as_microseconds(as_serial if clock.unit == "days" else as_digits), clock.zone)

    # Without a stated unit, it is the one that puts the number between 1973 and 2286, and small ones are seconds.
    # A number between those ranges is refused, so a clock that starts at zero cannot change units unnoticed.
    size = np.abs(values)
    ranges = [size < 1e10, *((low <= size) & (size < 100 * low) for low in (1e11, 1e14, 1e17))]
    counted = values * np.select(ranges, list(_MICROSECONDS.values()), np.nan)
    is_small, is_digits = values < _SECONDS_TO_1990, ~np.isnan(as_digits)
    is_serial = (values >= _FIRST_SERIAL) & (values < _END_SERIAL)
    is_date = is_digits & (size >= 1e11)  # With minutes or seconds, the digits can be nothing else.
    if clock.small_numbers_are_dates:
        is_date |= is_small
    dates = _in_zone(_as_microseconds(np.where(is_date, np.where(is_serial, as_serial, as_digits), np.nan)), clock.zone)
    clues = np.select(
        [is_small & (is_serial | is_digits | (values == 0)), is_small, is_digits & ~is_date],
        [Clue.DATE_AS_NUMBER, Clue.SMALL_NUMBER, Clue.DATE_AND_HOUR],
    )
    time = pc.coalesce(dates.time, _as_microseconds(np.where(is_date, np.nan, counted)))
    return dates._replace(time=time, time_clue=pa.array(clues.astype(np.int8), mask=clues == 0))


def _from_digits(values: Floats) -> Floats:
    """Microseconds for 20240131, which may go on with the hour, the minute and the second. NaN for other numbers."""
    found = np.full(values.size, np.nan)
    for missing_digits in (6, 4, 2, 0):
        padded = values * 10.0**missing_digits
        rows = np.flatnonzero((padded >= _FIRST_YEAR * 1e10) & (padded < _END_YEAR * 1e10))
        rows = rows[values[rows] % 1 == 0]
        text = pa.array(padded[rows].astype(np.int64)).cast(pa.string())
        instants = pc.strptime(text, "%Y%m%d%H%M%S", "s", error_is_null=True)
        is_real = pc.equal(pc.strftime(instants, "%Y%m%d%H%M%S"), text)  # strptime takes the 30th of February.
        found[rows] = np.asarray(pc.if_else(is_real, instants.cast(pa.int64()), None).cast(pa.float64())) * 1e6
    return found


def is_calendar_time(times: pa.Array) -> pa.Array:
    return pc.greater_equal(times, _SECONDS_TO_1990 * 1_000_000)


def _from_text(values: pa.Array, clock: Clock) -> Times:
    """A log has many times but few dates, so the clock is read in bulk and each date once."""
    for iso in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        try:
            return parse_times(values.cast(iso), clock)
        except pa.ArrowInvalid:
            continue
    parts = pc.extract_regex(values, _SPELLED)
    part = dict(zip((field.name for field in parts.type), parts.flatten(), strict=True))
    midnights = pc.coalesce(_midnight(values, part), values).dictionary_encode()
    dates = [read_date(text, clock) for text in midnights.dictionary.to_pylist()]

    def of_rows(of_dates: list[Any], kind: pa.DataType) -> pa.Array:
        return pa.array(of_dates, kind).take(midnights.indices)

    wall_clock = pc.add(of_rows([date.microseconds for date in dates], pa.int64()), _since_midnight(part))
    times = no_times(len(values))._replace(
        time_clue=of_rows([date.clue for date in dates], pa.int8()),
        date_ends=of_rows([date.ends for date in dates], pa.int16()),
    )
    for zone in {date.zone for date in dates if date.zone}:
        is_there = of_rows([date.zone == zone for date in dates], pa.bool_())
        times = _either(times, _in_zone(pc.if_else(is_there, wall_clock, None), zone))
    return times


def _midnight(values: pa.Array, part: dict[str, pa.Array]) -> pa.Array:
    """Each value with 00:00 for its time of day."""
    has_offset = pc.not_equal(part["sign"], "")
    # A name after an offset only repeats it, as in +0100 (CET).
    offset = pc.replace_substring_regex(part["rest"], r"\(.*\)|\[.*\]|[A-Za-z_/]+", "")
    offset = pc.binary_join_element_wise(part["sign"], offset, "")
    is_utc = pc.match_substring_regex(values, r"(?i)\d\s*([ap]m\s*)?(z|utc|gmt)\b")
    named = pc.binary_join_element_wise(pc.if_else(is_utc, "+00:00", ""), part["rest"], " ")
    return pc.binary_join_element_wise(part["date"], "00:00", pc.if_else(has_offset, offset, named), " ")


def _since_midnight(part: dict[str, pa.Array]) -> pa.Array:
    def number(text: pa.Array) -> NDArray[np.int64]:
        return np.asarray(pc.utf8_lpad(text.fill_null(""), 1, "0").cast(pa.int64()))

    hour = number(part["hour"])
    half = pc.utf8_lower(pc.utf8_slice_codeunits(part["half"].fill_null(""), 0, 1)).to_numpy(zero_copy_only=False)
    impossible = hour > np.where(half == "", 23, 12)
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "p"))
    seconds = 3600 * hour + 60 * number(part["minute"]) + number(part["second"])
    fraction = number(pc.utf8_slice_codeunits(pc.utf8_rpad(part["fraction"], 6, "0"), 0, 6))
    return pa.array(seconds * 1_000_000 + fraction, mask=impossible)
