"""One date in words or digits, such as `25 Mar 2024 00:00 EDT`, as an instant and what it shows of the log's habits."""

from __future__ import annotations

import re
import warnings
from datetime import UTC, datetime
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from dateutil import parser

YEAR_CANNOT_BE_FIRST = -1
# Hours from UTC, for the names that mean one thing. CST, IST, BST and the like are read only with `time_zone`.
_ZONE_HOURS = {
    **{"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "AKST": -9, "AKDT": -8, "HST": -10},
    **{"WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2, "EET": 2, "EEST": 3, "MSK": 3, "SAST": 2},
    **{"SGT": 8, "HKT": 8, "AWST": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
}
_DAY_AND_MONTH = re.compile(r"\D*(\d{1,2})[-/. ]+(\d{1,2})[-/. ]+\d{2}")
_SHORT_YEAR = re.compile(r"\D*(\d{1,2})[-/. ]+(\d{1,2}|[A-Za-z]{3,})[-/. ]+(\d{1,2})(?![\d:])")
_ZONE_BY_PLACE = re.compile(r"\[?\b([A-Z][A-Za-z]+(?:/[A-Z][A-Za-z_-]+)+)\]?")


class Clue(IntEnum):
    """What one value shows of how the log writes its times."""

    DAY_OR_MONTH_FIRST = 1  # 3/4/2024
    DAY_FIRST = 2  # 25/3/2024
    MONTH_FIRST = 3  # 3/25/2024
    DATE_AS_NUMBER = 4  # 45322.5 or 20240131, unless they are seconds. Zero is taken with them, as no time.
    DATE_AND_HOUR = 5  # 2024013115, unless it is seconds.
    SMALL_NUMBER = 6  # A count from the start of the log.
    CALENDAR_TIME = 7  # Any other time, from 1990 on.


class Clock(NamedTuple):
    """How a log writes its times. What the user has not set is settled from the clues."""

    zone: str = "UTC"
    unit: str | None = None
    day_first: bool = False
    year_first: bool = False  # For a year of two digits.
    small_numbers_are_dates: bool = False


class Date(NamedTuple):
    microseconds: int | None = None  # On the wall clock of `zone`.
    zone: str | None = None
    clue: Clue | None = None
    # For three short fields, such as 24-04-16: the first times 100, plus the last. Either may be the year.
    ends: int | None = None


@lru_cache(maxsize=100_000)
def read_date(text: str, clock: Clock) -> Date:
    zone = clock.zone
    if place := _ZONE_BY_PLACE.search(text):
        zone, text = place[1], text.replace(place[0], "")
    short = _SHORT_YEAR.match(text)
    ends = _ends(*short.groups()) if short else None
    year_first = clock.year_first and short is not None
    numeric = None if year_first else _DAY_AND_MONTH.match(text)
    try:
        ZoneInfo(zone)
        with warnings.catch_warnings(action="error"):  # dateutil only warns of a zone that it cannot place.
            # dateutil fills what is missing from its default, so two defaults agree only on a whole date.
            one, other = (
                parser.parse(
                    text,
                    default=default,
                    dayfirst=clock.day_first and numeric is not None,
                    yearfirst=year_first,
                    tzinfos=_zone_offsets(clock.zone),
                )
                for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
            )
    except ValueError, OverflowError, KeyError, OSError, Warning:
        return Date(ends=ends)
    if one != other or (year_first and ends == YEAR_CANNOT_BE_FIRST):
        return Date(ends=ends)
    clue = _order_of(int(numeric[1]), int(numeric[2])) if numeric else None
    microseconds = round((one if one.tzinfo else one.replace(tzinfo=UTC)).timestamp() * 1e6)
    return Date(microseconds, "UTC" if one.tzinfo else zone, clue, ends)


def _ends(first: str, middle: str, last: str) -> int:
    is_month = middle.isalpha() or 1 <= int(middle) <= 12
    if len(first) == 2 and is_month and 1 <= int(last) <= 31:
        return 100 * int(first) + int(last)
    return YEAR_CANNOT_BE_FIRST


def _order_of(first: int, second: int) -> Clue | None:
    if first == second:
        return None
    if first > 12:
        return Clue.DAY_FIRST
    return Clue.MONTH_FIRST if second > 12 else Clue.DAY_OR_MONTH_FIRST


@cache
def _zone_offsets(zone: str) -> dict[str, int]:
    """In seconds. The names that the log's own zone has in winter and summer come before the usual ones."""
    offsets = {name: 3600 * hours for name, hours in _ZONE_HOURS.items()}
    for month in (1, 7):
        moment = datetime(2024, month, 15, tzinfo=ZoneInfo(zone))
        if (offset := moment.utcoffset()) is not None:
            offsets[str(moment.tzname())] = int(offset.total_seconds())
    return offsets
