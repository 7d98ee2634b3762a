"""The rows that pass from step to step of prepare, once `check_rows` has read their values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.grouping import Index, Mask, is_whole_range
from kt_spark.arrays import Columns, columns_of
from kt_spark.logs.files.container import LIST_SEPARATOR


@dataclass(frozen=True)
class Rows:
    """Columns of equal length. A column that the log lacks is all null, or all false."""

    system: pa.Array
    student: pa.Array
    student_hash: pa.Array  # Decides the block that the student is sent to.
    fold: pa.Array  # As a label, because a log's own folds can be called anything.
    # Where the row came from: the number of its file, and its number there.
    file: pa.Array
    row: pa.Array
    problem: pa.Array  # Why the row is bad. Null if it is not.

    time: pa.Array  # Microseconds since 1970.
    in_repeated_hour: pa.Array  # The clocks went back, so this local time came twice.
    order: pa.Array
    whole_order: pa.Array  # The same as an integer, since a long id does not fit a double.
    response: pa.Array  # The log's own id for the response.

    item: pa.Array
    skills: pa.Array  # A list of names.
    skill_rank: pa.Array  # Of a response's rows, the one with the lowest has its first skill.
    correct: pa.Array
    is_hint: pa.Array
    is_partial_credit: pa.Array
    is_scaffold: pa.Array
    is_retry: pa.Array  # As the log itself says, if it counts attempts.

    # The columns that the settings add, by role: groups, and predictions that were logged with the answers.
    extra: Columns

    def __len__(self) -> int:
        return len(self.row)

    def to_table(self) -> pa.Table:
        return pa.table({name: getattr(self, name) for name in _FIXED} | self.extra)

    @classmethod
    def from_table(cls, table: pa.Table) -> Rows:
        """The names that every later step groups by become dictionaries, so that they are hashed only once."""
        columns = columns_of(table)
        columns |= {name: columns[name].dictionary_encode() for name in ("system", "student", "fold", "item")}
        fixed = {name: columns.pop(name) for name in _FIXED}
        return cls(**fixed, extra=columns)

    def take(self, rows: Index) -> Rows:
        return self if is_whole_range(rows, len(self)) else self._with_each(lambda column: column.take(rows))

    def filter(self, keep: Mask) -> Rows:
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def _with_each(self, change: Callable[[pa.Array], pa.Array]) -> Rows:
        fixed = {name: change(getattr(self, name)) for name in _FIXED}
        return Rows(**fixed, extra={role: change(column) for role, column in self.extra.items()})


_FIXED = [field.name for field in fields(Rows) if field.name != "extra"]


def skills_as_text(skills: pa.Array) -> pa.Array:
    """Each list of skills as one string, so that lists can be compared and sorted."""
    return pc.binary_join(skills, LIST_SEPARATOR)
