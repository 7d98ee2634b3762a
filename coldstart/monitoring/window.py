"""The period that a run scores, resolved to instants once and then stored."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from kt_core.errors import SettingsError
from kt_core.manifest import WindowDates
from kt_core.settings import Settings

_UNITS = {"h": "hours", "d": "days", "w": "weeks"}
_ASKED = ("since", "until", "as_of", "time_zone")


@dataclass(frozen=True)
class Window:
    since: datetime | None
    until: datetime | None
    as_of: datetime
    trains_before: datetime | None = None

    @classmethod
    def resolve(cls, settings: Settings, stored: WindowDates | None = None) -> Window:
        """A run that is asked the same thing again keeps its dates, though the day has changed."""
        if stored is not None and stored.as_of is not None and stored.asked == _asked(settings):
            ends = (stored.since, stored.until, stored.trains_before)
            since, until, trains_before = (datetime.fromisoformat(end) if end else None for end in ends)
            return cls(since, until, datetime.fromisoformat(stored.as_of), trains_before)
        today = datetime.now(ZoneInfo(settings.time_zone)).replace(hour=0, minute=0, second=0, microsecond=0)
        as_of = moment("as_of", settings.as_of, today) or today
        since, until = moment("since", settings.since, as_of), moment("until", settings.until, as_of)
        trains_before = moment("split", settings.split_date, as_of)
        if since is not None and trains_before is not None and since < trains_before:
            raise SettingsError(
                "since comes before the date of the split, so it would score the time that is trained on."
            )
        since = since or trains_before
        starts_with_span = span(settings.since or settings.split_date or "") is not None
        if until is None and (settings.as_of is not None or starts_with_span):
            until = as_of
        if since is not None and until is not None and since >= until:
            raise SettingsError(f"since ({since.isoformat()}) must come before until ({until.isoformat()}).")
        if settings.max_age is not None and span(settings.max_age) is None:
            raise SettingsError(f"max_age: write a span such as 36h or 2d, not {settings.max_age!r}.")
        return cls(since, until, as_of, trains_before)

    def describe(self, settings: Settings) -> WindowDates:
        dates = {name: instant.isoformat() for name, instant in vars(self).items() if instant}
        return WindowDates(**dates, asked=_asked(settings))


def _asked(settings: Settings) -> dict[str, str | None]:
    of_split = {"split": settings.split} if settings.split_date else {}
    return {name: getattr(settings, name) for name in _ASKED} | of_split


def span(text: str) -> timedelta | None:
    match = re.fullmatch(r"(\d{1,5})\s*([hdw])", text.strip().lower())
    return timedelta(**{_UNITS[match[2]]: int(match[1])}) if match else None


def moment(setting: str, text: str | None, now: datetime) -> datetime | None:
    """A date or time, in the zone of `now` unless it names one; or a span before `now`."""
    if text is None:
        return None
    if (before := span(text)) is not None:
        return now - before
    try:
        instant = datetime.fromisoformat(text.strip())
    except ValueError:
        raise SettingsError(f"{setting}: write a date such as 2024-01-31 or a span such as 7d, not {text!r}.") from None
    return instant if instant.tzinfo else instant.replace(tzinfo=now.tzinfo)


def day(instant: str) -> str:
    """An ISO time for people: without the time of day, if that is midnight."""
    return instant[:10] if instant[11:19] == "00:00:00" else instant[:16].replace("T", " ")


def microseconds(instant: datetime | None) -> int | None:
    return None if instant is None else (instant - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)
