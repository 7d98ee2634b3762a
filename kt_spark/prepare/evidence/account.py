"""The account of a log: every row read is kept or has a reason. Tasks' tallies add up to the whole."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kt_spark.arrays import Mask
from kt_spark.prepare.evidence.clues import Clues
from kt_spark.prepare.evidence.spellings import Spellings

BAD_ROW = "bad_row"
BLANK_ROW = "blank_row"
AFTER_UNTIL = "after_until"
INACTIVE = "student_not_in_window"
# A row that stops the run, even when bad rows are being set aside.
FATAL = "fatal"


@dataclass
class Account:
    """Of one system."""

    dropped: Counter[str] = field(default_factory=Counter)
    # Responses kept, by the rules that applied to them.
    kept_with: Counter[str] = field(default_factory=Counter)
    students_by_fold: Counter[str] = field(default_factory=Counter)
    in_window_by_fold: Counter[str] = field(default_factory=Counter)  # Responses.
    # Responses by (the answer before, whether the item is the same, whether the answer is).
    follow: Counter[tuple[int, bool, bool]] = field(default_factory=Counter)
    # Steps from one row to the next, and the signs among them that the `order` column is not the order of practice.
    disorder: Counter[str] = field(default_factory=Counter)
    student_ids: Spellings = field(default_factory=Spellings)
    has_time_of_day: bool = False
    kept: int = 0
    digest: int = 0  # Of the responses kept: equal for logs that differ only in what is dropped.
    latest: int | None = None
    notes: list[str] = field(default_factory=list)

    def add(self, other: Account) -> None:
        for name in ("dropped", "kept_with", "students_by_fold", "in_window_by_fold", "follow", "disorder"):
            getattr(self, name).update(getattr(other, name))
        self.student_ids.add(other.student_ids)
        self.has_time_of_day |= other.has_time_of_day
        self.kept += other.kept
        self.digest ^= other.digest
        self.saw(pa.array([other.latest], pa.int64()))

    def saw(self, times: pa.Array) -> None:
        self.latest = max((time for time in (self.latest, pc.max(times).as_py()) if time is not None), default=None)

    @property
    def read(self) -> int:
        return self.kept + self.dropped.total()

    @property
    def retry_share(self) -> float:
        return (self.kept_with["retries"] + self.dropped["retry"]) / max(1, self.kept + self.dropped["retry"])

    @property
    def logs_every_attempt(self) -> bool:
        """Such a log is full of repeated items, and they follow wrong answers."""
        repeats = [sum(self.follow[before, True, alike] for alike in (False, True)) for before in (0, 1)]
        totals = [max(1, sum(n for key, n in self.follow.items() if key[0] == before)) for before in (0, 1)]
        return sum(repeats) >= max(100, 0.1 * sum(totals)) and repeats[0] / totals[0] > 5 * repeats[1] / totals[1]

    @property
    def share_alike(self) -> float:
        """Of responses whose answer is that of the one before."""
        return sum(n for key, n in self.follow.items() if key[2]) / max(1, self.follow.total())

    def describe(self) -> dict[str, Any]:
        epoch = datetime.fromtimestamp(0, UTC)
        return {
            "rows": {"read": self.read, "kept": self.kept, "dropped": dict(sorted((+self.dropped).items()))},
            "kept_with": dict(sorted((+self.kept_with).items())),
            "students": self.students_by_fold.total(),
            "retry_share": self.retry_share,
            "latest": None if self.latest is None else (epoch + timedelta(microseconds=self.latest)).isoformat(),
            "digest": f"{self.digest:016x}",
            "notes": self.notes,
        }


class Located(Protocol):
    """Rows that know where they came from."""

    @property
    def file(self) -> pa.Array: ...

    @property
    def row(self) -> pa.Array: ...


class Example(NamedTuple):
    file: int
    row: int
    text: str


@dataclass
class Tally:
    accounts: defaultdict[str, Account] = field(default_factory=lambda: defaultdict(Account))
    # The first row of each kind: BAD_ROW, FATAL, a clue from its time, or a sign of disorder.
    examples: dict[str | int, Example] = field(default_factory=dict)
    systems: set[str] = field(default_factory=set)  # Those that have rows which were not dropped on sight.
    clues: Clues = field(default_factory=Clues)
    # `Container.page_end`, by the number of the file.
    page_ends: dict[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, tallies: Iterable[Tally]) -> Tally:
        total = cls()
        for tally in tallies:
            total.clues.add(tally.clues)
            total.systems |= tally.systems
            total.page_ends |= tally.page_ends
            for system, account in tally.accounts.items():
                total.accounts[system].add(account)
            for kind, example in tally.examples.items():
                total.examples[kind] = min(example, total.examples.get(kind, example))
        return total

    def drop(self, systems: pa.Array, dropped: Mask, reason: str) -> None:
        """Counts these rows as dropped. `systems` has the system of every row."""
        if dropped.any():
            for counted in pc.value_counts(systems.filter(dropped)).to_pylist():
                self.accounts[counted["values"]].dropped[reason] += counted["counts"]

    def remember(self, kind: str | int, rows: Located, found: Mask, text: pa.Array | str = "") -> None:
        """Keeps the first of the rows `found`, so that a message can point to it."""
        if found.any():
            at = np.flatnonzero(found)
            file, row = np.asarray(rows.file)[at], np.asarray(rows.row)[at]
            first = np.argmin(file.astype(np.int64) << 40 | row)
            said = text if isinstance(text, str) else text[at[first]].as_py()
            example = Example(int(file[first]), int(row[first]), said)
            self.examples[kind] = min(example, self.examples.get(kind, example))


def by_system(systems: pa.Array) -> Iterable[tuple[str, Mask]]:
    encoded = systems.dictionary_encode()
    index = np.asarray(encoded.indices)
    return ((name, index == code) for code, name in enumerate(encoded.dictionary.to_pylist()))
