"""Times as people write them, as microseconds since 1970."""

from __future__ import annotations

import re
import warnings
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

# What a date such as 3/4/2024 says about the order of day and month.
UNDECIDED, DAY_FIRST, MONTH_FIRST = 1, 2, 3

_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
_SPELLED = (
    r"(?i)^(?P<date>.*?)[t\s,]*(?:at )?(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d)(?:[.,](?P<fraction>\d+))?)?\s*(?P<half>[ap]\.?m\.?)?"
    r"\s*(?:z|utc|gmt)?\s*(?P<sign>[+-]?)(?P<rest>.*)$"
)


class Clock(NamedTuple):
    day_first: bool
    unit: str | None
    zone: str


def parse_times(values: pa.Array, clock: Clock) -> tuple[pa.Array, pa.Array]:
    """Microseconds, null where a value cannot be read; and what each value says of day and month."""
    silent = pa.nulls(len(values), pa.int8())
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        zone = getattr(values.type, "tz", None)
        instants = values.cast(pa.timestamp("us", zone), safe=False)
        return (instants.cast(pa.int64()) if zone else _in_zone(instants, clock.zone)), silent
    if not pa.types.is_string(values.type):
        return _from_epoch(values.cast(pa.float64(), safe=False), clock.unit), silent
    is_compact = pc.match_substring_regex(values, r"^(19|20)\d\d[01]\d[0-3]\d(\d{6})?$")
    is_number = pc.match_substring_regex(values, r"^-?\d+([.,]\d+)?(e\+?\d+)?$")
    # Eight digits may as well be seconds, and sort the same either way; fourteen cannot be.
    is_compact = pc.and_(is_compact, pc.equal(pc.binary_length(values), 14 if clock.unit is None else 0))
    is_number = pc.and_not(is_number, is_compact)
    numbers = pc.replace_substring(pc.if_else(is_number, values, None), ",", ".").cast(pa.float64())
    counted = _from_epoch(numbers, clock.unit)
    if numbers.null_count == values.null_count:
        return counted, silent
    if pc.any(is_compact).as_py():
        values = pc.replace_substring_regex(values, r"^(\d{8})(\d\d)(\d\d)(\d\d)$", r"\1 \2:\3:\4")
    spelled, evidence = _from_text(pc.if_else(is_number, None, values), clock)
    return pc.coalesce(counted, spelled), evidence


def _from_epoch(numbers: pa.Array, unit: str | None) -> pa.Array:
    """Without a stated unit, the one that puts the number between 1973 and 2286; small ones are seconds.

    A number between those ranges is refused. So a clock that starts at zero cannot change units unnoticed.
    """
    values = numbers.to_numpy(zero_copy_only=False)
    size = np.abs(values)
    ranges = [size < 1e10, *((low <= size) & (size < 100 * low) for low in (1e11, 1e14, 1e17))]
    scale = _MICROSECONDS[unit] if unit else np.select(ranges, list(_MICROSECONDS.values()), np.nan)
    microseconds = np.rint(values * scale)
    unreadable = ~(np.abs(microseconds) < 6e16)
    return pa.array(np.where(unreadable, 0, microseconds).astype(np.int64), mask=unreadable)


def _in_zone(wall_clock: pa.Array, zone: str) -> pa.Array:
    if zone != "UTC":
        wall_clock = pc.assume_timezone(wall_clock, zone, ambiguous="earliest", nonexistent="latest")
    return wall_clock.cast(pa.int64())


def _from_text(values: pa.Array, clock: Clock) -> tuple[pa.Array, pa.Array]:
    """A log has many times but few dates, so the clock is read in bulk and each date once, by dateutil."""
    for iso in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        try:
            return parse_times(values.cast(iso), clock)
        except pa.ArrowInvalid:
            continue
    parts = pc.extract_regex(values, _SPELLED)
    part = dict(zip((field.name for field in parts.type), parts.flatten(), strict=True))

    def number(text: pa.Array) -> np.ndarray:
        return np.asarray(pc.utf8_lpad(text.fill_null(""), 1, "0").cast(pa.int64()))

    hour = number(part["hour"])
    half = pc.utf8_lower(pc.utf8_slice_codeunits(part["half"].fill_null(""), 0, 1)).to_numpy(zero_copy_only=False)
    impossible = hour > np.where(half == "", 23, 12)
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "p"))
    seconds = 3600 * hour + 60 * number(part["minute"]) + number(part["second"])
    fraction = number(pc.utf8_slice_codeunits(pc.utf8_rpad(part["fraction"], 6, "0"), 0, 6))
    zulu = pc.if_else(pc.match_substring_regex(values, r"(?i)\d\s*([ap]m\s*)?(z|utc|gmt)\b"), "+00:00", "")
    zone = pc.if_else(pc.equal(part["sign"], ""), zulu, part["sign"])
    midnight = pc.binary_join_element_wise(part["date"], " 00:00 ", zone, "")
    midnight = pc.binary_join_element_wise(midnight, part["rest"], pc.if_else(pc.equal(part["sign"], ""), " ", ""))
    dates = pc.coalesce(midnight, values).dictionary_encode()
    read = [_read_date(text, clock.day_first) for text in dates.dictionary.to_pylist()]
    start, has_zone, evidence = (
        pa.array([date[i] for date in read], kind).take(dates.indices)
        for i, kind in enumerate((pa.int64(), pa.bool_(), pa.int8()))
    )
    instant = pc.add(start, pa.array(seconds * 1_000_000 + fraction, mask=impossible))
    return pc.if_else(has_zone, instant, _in_zone(instant.cast(pa.timestamp("us")), clock.zone)), evidence


@lru_cache(maxsize=100_000)
def _read_date(text: str, day_first: bool) -> tuple[int | None, bool, int | None]:
    """Microseconds, whether the text names its zone, and what it says of day and month."""
    evidence = None
    if numeric := re.match(r"\D*(\d{1,2})[-/. ]+(\d{1,2})[-/. ]+\d{2}", text):
        first, second = int(numeric[1]), int(numeric[2])
        if first != second:
            evidence = DAY_FIRST if first > 12 else MONTH_FIRST if second > 12 else UNDECIDED
    try:
        with warnings.catch_warnings(action="error"):  # dateutil only warns of a zone that it cannot place.
            # dateutil fills what is missing from its default, so two defaults agree only on a whole date.
            one, other = (
                parser.parse(text, default=default, dayfirst=day_first and bool(numeric))
                for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
            )
    except (ValueError, OverflowError, Warning):
        return None, False, None
    if one != other:
        return None, False, None
    has_zone = one.tzinfo is not None
    return round((one if has_zone else one.replace(tzinfo=UTC)).timestamp() * 1e6), has_zone, evidence
