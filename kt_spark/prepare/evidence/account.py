"""The account of a log: every row read is kept or has a reason. Tasks' accounts add up to the whole."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from kt_spark.prepare.evidence.spellings import Spellings

BAD_ROW = "bad_row"
BLANK_ROW = "blank_row"
AFTER_UNTIL = "after_until"
INACTIVE = "student_not_in_window"
FORGOTTEN = "forgotten"
# The reasons for dropping a row that cost the window no response.
NO_LOSS = (BLANK_ROW, AFTER_UNTIL, INACTIVE, FORGOTTEN, "repeated_header", "duplicate", "merged")


# A log holds every attempt if at least 100 responses, and a tenth of all, repeat the item before; and if a repeat is
# over 5 times as likely after a wrong answer as after a right one.
_FEWEST_REPEATS, _LEAST_SHARE_OF_REPEATS, _TIMES_MORE_AFTER_WRONG = 100, 0.1, 5


class Sequel(NamedTuple):
    """How a response follows that student's one before."""

    is_after_right: bool
    is_same_item: bool
    is_same_answer: bool


@dataclass
class Account:
    """What became of one system's rows."""

    dropped: Counter[str] = field(default_factory=Counter)
    dropped_in_window: Counter[str] = field(default_factory=Counter)  # Without the reasons of NO_LOSS.
    # Responses kept, by the rules that applied to them.
    kept_with: Counter[str] = field(default_factory=Counter)
    students_by_fold: Counter[str] = field(default_factory=Counter)
    in_window_by_fold: Counter[str] = field(default_factory=Counter)  # Responses.
    sequels: Counter[Sequel] = field(default_factory=Counter)
    # Steps from one row to the next, and the signs among them that the `order` column is not the order of practice.
    disorder: Counter[str] = field(default_factory=Counter)
    student_ids: Spellings = field(default_factory=Spellings)
    has_time_of_day: bool = False
    kept: int = 0
    digest: int = 0  # Of the responses kept: equal for logs that differ only in what is dropped.
    earliest: int | None = None
    latest: int | None = None
    notes: list[str] = field(default_factory=list)

    def add(self, other: Account) -> None:
        for name, counts in vars(other).items():
            if isinstance(counts, Counter):
                getattr(self, name).update(counts)
        self.student_ids.add(other.student_ids)
        self.has_time_of_day |= other.has_time_of_day
        self.kept += other.kept
        self.digest ^= other.digest
        self.saw(pa.array([other.earliest, other.latest], pa.int64()))

    def saw(self, times: pa.Array) -> None:
        """Widens `earliest` and `latest` to cover these times."""
        ends = [time for time in (self.earliest, self.latest, *pc.min_max(times).as_py().values()) if time is not None]
        self.earliest, self.latest = min(ends, default=None), max(ends, default=None)

    @property
    def read(self) -> int:
        return self.kept + self.dropped.total()

    @property
    def retry_share(self) -> float:
        return (self.kept_with["retries"] + self.dropped["retry"]) / max(1, self.kept + self.dropped["retry"])

    @property
    def logs_every_attempt(self) -> bool:
        """Such a log is full of repeated items, and they follow wrong answers."""
        repeats, totals = Counter[bool](), Counter[bool]()
        for sequel, n in self.sequels.items():
            totals[sequel.is_after_right] += n
            if sequel.is_same_item:
                repeats[sequel.is_after_right] += n
        after_wrong, after_right = (repeats[was_right] / max(1, totals[was_right]) for was_right in (False, True))
        are_many = repeats.total() >= max(_FEWEST_REPEATS, _LEAST_SHARE_OF_REPEATS * totals.total())
        return are_many and after_wrong > _TIMES_MORE_AFTER_WRONG * after_right

    @property
    def share_alike(self) -> float:
        """The share of responses whose answer is that of the one before."""
        return sum(n for sequel, n in self.sequels.items() if sequel.is_same_answer) / max(1, self.sequels.total())

    def describe(self) -> dict[str, Any]:
        return {
            "rows": {"read": self.read, "kept": self.kept, "dropped": dict(sorted((+self.dropped).items()))},
            "kept_with": dict(sorted((+self.kept_with).items())),
            "students": self.students_by_fold.total(),
            "retry_share": self.retry_share,
            "earliest": _as_text(self.earliest),
            "latest": _as_text(self.latest),
            "dropped_in_window": dict(sorted((+self.dropped_in_window).items())),
            "digest": f"{self.digest:016x}",
            "notes": self.notes,
        }


def _as_text(microseconds: int | None) -> str | None:
    if microseconds is None:
        return None
    return (datetime.fromtimestamp(0, UTC) + timedelta(microseconds=microseconds)).isoformat()
