"""The tally: all the evidence that one task has gathered, which it reports to the driver to be added up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kt_core.grouping import Index, Mask, rows_by_number
from kt_spark.arrays import mask
from kt_spark.prepare.evidence.account import NO_LOSS, Account
from kt_spark.prepare.evidence.clues import Clues

# A row that stops the run, even when bad rows are being set aside.
FATAL = "fatal"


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
    since: int | None = None  # Where the window starts.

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
                total._keep_earlier(kind, example)
        return total

    def drop(self, systems: pa.Array, times: pa.Array, dropped: Mask, reason: str) -> None:
        """Counts these rows as dropped. `systems` and `times` are those of every row."""
        if not dropped.any():
            return
        # A row whose time is broken is placed by the rows around it.
        times = pc.fill_null_backward(pc.fill_null_forward(times)).filter(dropped)
        is_recent = np.ones(len(times), np.bool_) if self.since is None else mask(pc.greater_equal(times, self.since))
        for system, own in by_system(systems.filter(dropped)):
            self.accounts[system].dropped[reason] += own.size
            if reason not in NO_LOSS:
                self.accounts[system].dropped_in_window[reason] += int(is_recent[own].sum())

    def remember(self, kind: str | int, rows: Located, found: Mask, text: pa.Array | str = "") -> None:
        """Keeps the first of the rows `found`, so that a message can point to it."""
        if found.any():
            at = np.flatnonzero(found)
            file, row = np.asarray(rows.file)[at], np.asarray(rows.row)[at]
            first = np.argmin(place_in_log(file, row))
            said = text if isinstance(text, str) else text[at[first]].as_py()
            self._keep_earlier(kind, Example(int(file[first]), int(row[first]), said))

    def _keep_earlier(self, kind: str | int, example: Example) -> None:
        self.examples[kind] = min(example, self.examples.get(kind, example))


def place_in_log(file: NDArray[np.integer], row: NDArray[np.integer]) -> Index:
    """One number that sorts by file and then by row. It rises by 1 from a row to the next."""
    return np.asarray(file.astype(np.int64, copy=False) << 40 | row)


def by_system(systems: pa.Array) -> Iterator[tuple[str, Index]]:
    """Each system that occurs, and its rows."""
    encoded = systems.dictionary_encode()
    for code, rows in rows_by_number(np.asarray(encoded.indices)):
        yield encoded.dictionary[code].as_py(), rows
