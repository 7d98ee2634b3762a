"""What a model sees: students' responses in order, as flat arrays."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kt_core.grouping import run_starts, sorting_within
from kt_core.jit.kernel import kernel

UNKNOWN = -1
# A gap between two responses that is shorter than this may be the time that the student spent on the second.
BREAK_SECONDS = 1800


@dataclass(frozen=True)
class Histories:
    """One row per response and skill. Student s owns rows `offsets[s]:offsets[s + 1]`, in order.

    Rows of one student that share a `position` are one response with several skills. They have the same
    answer, so a model must predict all of them before it learns from any.
    """

    offsets: NDArray[np.int64]
    position: NDArray[np.int32]
    skill: NDArray[np.int32]  # Index into `skills`.
    item: NDArray[np.int32]  # Index into `items`; UNKNOWN if the log has none, or training never met it.
    time: NDArray[np.float64]  # Seconds; NaN if the log has none.
    correct: NDArray[np.int8]
    skills: NDArray[np.object_]
    items: NDArray[np.object_]
    # The run's `features` by name, with a value for each row: a float or NaN, or for a category a str or None.
    before: dict[str, NDArray[Any]] = field(default_factory=dict)
    after: dict[str, NDArray[Any]] = field(default_factory=dict)  # Known only once the row has been answered.
    # How many of `skills`, at its end, training never met. Only a model that `predicts_new_skills` is given any.
    n_new_skills: int = 0

    def __repr__(self) -> str:
        names = f"{self.skills.size:,} skills, {self.items.size:,} items"
        return f"Histories({self.n_students:,} students, {self.n_rows:,} rows, {names})"

    @property
    def n_rows(self) -> int:
        return self.correct.size

    @property
    def n_students(self) -> int:
        return self.offsets.size - 1

    @property
    def n_known_skills(self) -> int:
        return self.skills.size - self.n_new_skills

    def of_skill(self, known: NDArray[Any], new: Any) -> NDArray[Any]:
        """For each row, its skill's entry in `known`, or the value `new` if training never met the skill."""
        return np.append(known, new)[np.minimum(self.skill, len(known))]

    def time_known_beforehand(self) -> NDArray[np.float64]:
        """For each row, the time of its response if that follows a break, and otherwise of the response before.

        A log's time is often that of the answer. It then holds how long the student thought, which is a leak.
        """
        starts = self.response_offsets()
        row_before = np.repeat(starts[:-1], np.diff(starts)) - 1
        time_before = np.where(row_before >= self.offsets[self.student()], self.time[row_before], np.nan)
        return np.where(self.time - time_before >= BREAK_SECONDS, self.time, time_before)

    def student(self) -> NDArray[np.int64]:
        """The index of each row's student."""
        return np.repeat(np.arange(self.n_students), np.diff(self.offsets))

    def response_offsets(self) -> NDArray[np.int64]:
        """Response r owns rows `result[r]:result[r + 1]`."""
        starts = np.ones(self.n_rows + 1, dtype=np.bool_)
        starts[1:-1] = self.position[1:] != self.position[:-1]
        starts[self.offsets] = True
        return np.flatnonzero(starts)

    def rows_of(self, students: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The rows of these students, in the order given, and each student's offset among those rows."""
        return _rows_of(self.offsets, students)

    def select(self, students: NDArray[np.int64]) -> Histories:
        """These students, in the order given."""
        return self.take(*self.rows_of(students))

    def where(self, keep: NDArray[np.bool_]) -> Histories:
        """These rows. A student left with none is left out."""
        rows = np.flatnonzero(keep)
        offsets = np.searchsorted(rows, self.offsets)
        return self.take(rows, offsets[run_starts(offsets)])

    def chunks(self, responses: int) -> Histories:
        """The same rows, with each history cut into pieces of at most this many responses."""
        starts = self.response_offsets()
        first = np.searchsorted(starts, self.offsets)
        within = np.arange(starts.size - 1) - np.repeat(first[:-1], np.diff(first))
        return replace(self, offsets=np.append(starts[:-1][within % responses == 0], self.n_rows))

    def by_skill(self) -> tuple[Histories, NDArray[np.int64]]:
        """Each student's rows on each skill as a history of its own, and where its rows came from."""
        student, rows = self.student(), sorting_within(self.skill)
        rows = rows[sorting_within(student[rows])]
        return self.take(rows, np.append(np.flatnonzero(run_starts(student, self.skill[rows])), rows.size)), rows

    def compact(self) -> Histories:
        """The same rows, naming only the skills and items that occur in them."""
        skill, skills_used = renumber(self.skill, self.skills.size)
        item, items_used = renumber(self.item, self.items.size)
        skills, items = self.skills[skills_used], self.items[items_used]
        return replace(self, skill=skill, skills=skills, item=item, items=items, n_new_skills=0)

    def recode(self, skills: NDArray[np.object_], items: NDArray[np.object_]) -> Histories:
        """The same rows, indexing other lists of names. A name that these lack becomes UNKNOWN."""
        skill = index_in(self.skills, skills)[self.skill]
        return replace(self, skill=skill, skills=skills, item=index_in(self.items, items)[self.item], items=items)

    def take(self, rows: NDArray[np.int64], offsets: NDArray[np.int64]) -> Histories:
        """These rows, as the histories that these offsets mark out."""
        columns = (self.position, self.skill, self.item, self.time, self.correct)
        position, skill, item, time, correct = (column.take(rows) for column in columns)
        before, after = (type(own)({name: own[name].take(rows) for name in own}) for own in (self.before, self.after))
        names = (self.skills, self.items)
        return Histories(offsets, position, skill, item, time, correct, *names, before, after, self.n_new_skills)  # type: ignore[arg-type]


def codes_of(names: NDArray[np.object_]) -> dict[str, int]:
    return {name: code for code, name in enumerate(names.tolist())}


def index_in(names: NDArray[np.object_], known: NDArray[np.object_] | Mapping[str, int]) -> NDArray[np.int32]:
    index = known if isinstance(known, Mapping) else codes_of(known)
    # The extra last entry is the one that a code of UNKNOWN looks up.
    return np.array([*(index.get(name, UNKNOWN) for name in names.tolist()), UNKNOWN], dtype=np.int32)


@kernel
def _rows_of(offsets: NDArray[np.int64], students: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    starts = np.zeros(students.size + 1, np.int64)
    for k, s in enumerate(students):
        starts[k + 1] = starts[k] + offsets[s + 1] - offsets[s]
    rows = np.empty(starts[-1], np.int64)
    for k, s in enumerate(students):
        for t in range(starts[k + 1] - starts[k]):
            rows[starts[k] + t] = offsets[s] + t
    return rows, starts


@kernel
def renumber(codes: NDArray[np.int32], n_names: int) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """The codes counted from 0 with no gaps, and the old code of each new one. UNKNOWN stays."""
    used = np.zeros(n_names + 1, np.bool_)
    for code in codes:
        used[code] = True
    new_code = np.full(n_names + 1, UNKNOWN, np.int32)
    n_used = 0
    for name in range(n_names):
        new_code[name] = n_used
        n_used += used[name]
    renumbered = np.empty_like(codes)
    for t in range(codes.size):
        renumbered[t] = new_code[codes[t]]
    return renumbered, np.flatnonzero(used[:n_names])
