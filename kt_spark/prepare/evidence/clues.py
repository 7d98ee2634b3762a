"""What the rows of a log show about how it was written, and what that settles.

One value cannot say whether 45322 is a date or a count of seconds, or whether `a;b` is one skill. So a log is read on a
first guess while each task gathers clues. The driver settles the questions from them all, and if it had guessed wrong,
the log is read again.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kt_core.hashing import Hashes

# Steps between rows are counted apart for rows of one student, which are the better evidence.
_FEWEST_STEPS = 3
_TIMES_AS_MANY = 4


class Step(NamedTuple):
    """From one row of a file to the next, in time or else in order."""

    file: int
    is_one_student: bool
    is_forward: bool


@dataclass
class Clues:
    date_ends: set[int] = field(default_factory=set)  # Each `Date.ends` that was met.
    skill_cells: set[str] = field(default_factory=set)
    steps: Counter[Step] = field(default_factory=Counter)
    has_blank_times: bool = False
    # Hashes of the students who have rows from `until` on. Kept only for a log with an order, which may lack times.
    late_students: Hashes = field(default_factory=lambda: np.empty(0, np.uint64))

    def add(self, other: Clues) -> None:
        self.date_ends |= other.date_ends
        self.skill_cells |= other.skill_cells
        self.steps.update(other.steps)
        self.has_blank_times |= other.has_blank_times
        self.late_students = np.union1d(self.late_students, other.late_students)

    def count_steps(self, file: NDArray[np.int32], student: Hashes, moment: NDArray[np.float64]) -> None:
        """For rows as they stand in their files."""
        change = np.diff(moment)
        is_step = (file[1:] == file[:-1]) & (np.abs(change) > 0)
        if is_step.any():
            # The three fields of a `Step`, packed into one number.
            kinds = 4 * (file[1:] - file.min()) + 2 * (student[1:] == student[:-1]) + (change > 0)
            totals = np.bincount(kinds[is_step])
            for kind in np.flatnonzero(totals).tolist():
                self.steps[Step(int(file.min()) + kind // 4, bool(kind & 2), bool(kind & 1))] += int(totals[kind])


class FileOrder(NamedTuple):
    is_sorted: bool  # Whether the files list each student's rows by time, one way or the other.
    newest_first: frozenset[int]  # The files that list them backward.


def file_order(clues: Clues, n_files: int) -> FileOrder:
    """A file that shows too little by itself is taken to be like the rest."""
    of_file: dict[int, Counter[tuple[bool, bool]]] = {}
    for step, n in clues.steps.items():
        of_file.setdefault(step.file, Counter())[step.is_one_student, step.is_forward] += n
    directions = {file: _direction(steps) for file, steps in of_file.items()}
    usual = _direction(sum(of_file.values(), Counter()))
    backward = frozenset(file for file in range(n_files) if (directions.get(file) or usual) < 0)
    each_file_is_sorted = bool(directions) and all(directions.values())
    return FileOrder(usual != 0 or each_file_is_sorted, backward)


def _direction(steps: Counter[tuple[bool, bool]]) -> int:
    """1 for oldest first, -1 for newest first, and 0 for neither."""
    forward, backward = steps[True, True], steps[True, False]
    if forward + backward < _FEWEST_STEPS:
        forward, backward = forward + steps[False, True], backward + steps[False, False]
    if backward >= max(_FEWEST_STEPS, _TIMES_AS_MANY * forward):
        return -1
    return 1 if forward >= max(1, _TIMES_AS_MANY * backward) else 0
