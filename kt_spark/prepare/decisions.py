"""What the driver decides about a log from the evidence of all its rows, and every task then applies."""

from __future__ import annotations

from dataclasses import dataclass

from kt_core.hashing import Hashes
from kt_spark.prepare.evidence.clues import FileOrder


@dataclass(frozen=True)
class Decisions:
    file_order: FileOrder
    # The systems whose `order` column gives way to their times.
    sorted_by_time: frozenset[str] = frozenset()
    # If any times are blank: hashes of the students who have rows from `until` on.
    late_students: Hashes | None = None
    retries_dropped: frozenset[str] = frozenset()
    # The patterns, by `find_copies.KEY`, whose answers are dropped as copies.
    copies: frozenset[tuple[str, ...]] = frozenset()
