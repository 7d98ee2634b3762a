"""Settling how a log writes its times. In: the clues from all its rows. Out: a `Clock`, or the setting to give."""

from __future__ import annotations

from kt_core.errors import InputError
from kt_core.settings import Reading
from kt_spark.logs.values.dates import YEAR_CANNOT_BE_FIRST, Clock, Clue

_LONGEST_LOG_YEARS = 12


def settled_clock(clock: Clock, reading: Reading, places: dict[Clue, str], date_ends: set[int]) -> Clock:
    """`clock` is the one that the log was read with. `places` has the first row that gave each clue."""
    year_first = _year_first(reading, date_ends)
    if not year_first:
        clock = clock._replace(day_first=_day_first(reading.day_first, places))
    if Clue.DATE_AND_HOUR in places and not {Clue.CALENDAR_TIME, Clue.SMALL_NUMBER} & places.keys():
        clock = clock._replace(unit="yyyymmdd")
    # Beside real dates a small number cannot be a count of seconds, so it is a date or else an error.
    deciding = Clue.CALENDAR_TIME if Clue.SMALL_NUMBER in places else Clue.DATE_AS_NUMBER
    return clock._replace(year_first=year_first, small_numbers_are_dates=deciding in places)


def _year_first(reading: Reading, date_ends: set[int]) -> bool:
    """In 24-04-16, the year is the field that changes least from one date of the log to another."""
    if reading.year_first is not None:
        return reading.year_first
    if not date_ends or YEAR_CANNOT_BE_FIRST in date_ends:
        return False
    firsts, lasts = {ends // 100 for ends in date_ends}, {ends % 100 for ends in date_ends}
    first_spread, last_spread = max(firsts) - min(firsts), max(lasts) - min(lasts)
    if max(firsts) > 31 or last_spread > max(first_spread, _LONGEST_LOG_YEARS):
        return True
    if first_spread > last_spread or reading.day_first is not None:
        return False
    raise InputError(
        f"The dates of {', '.join(reading.logs)} have years of two digits, and none shows whether "
        f"{min(firsts):02} or {min(lasts):02} is the year. "
        "Say which with --set year_first=true or --set year_first=false."
    )


def _day_first(stated: bool | None, places: dict[Clue, str]) -> bool:
    if Clue.DAY_FIRST in places and Clue.MONTH_FIRST in places:
        raise InputError(
            f"The date at {places[Clue.DAY_FIRST]} has its day first, and that at {places[Clue.MONTH_FIRST]} its "
            "month. Write all dates one way; 2024-01-31 is safest."
        )
    if Clue.DAY_FIRST in places or Clue.MONTH_FIRST in places:
        shown = Clue.DAY_FIRST in places
        if stated is not None and stated != shown:
            clue, first = (Clue.DAY_FIRST, "day") if shown else (Clue.MONTH_FIRST, "month")
            raise InputError(f"{places[clue]}: this date has its {first} first, against day_first. Unset it.")
        return shown
    if Clue.DAY_OR_MONTH_FIRST in places and stated is None:
        raise InputError(
            f"{places[Clue.DAY_OR_MONTH_FIRST]}: this date could have its day or its month first, and no date in the "
            "log settles it. Say which with --set day_first=true or --set day_first=false."
        )
    return bool(stated)
