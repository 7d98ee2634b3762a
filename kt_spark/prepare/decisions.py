"""What the driver decides about a log from the evidence of all its rows, and every task then applies."""

from __future__ import annotations

from dataclasses import dataclass

from kt_core.hashing import Hashes
from kt_spark.prepare.clusters import Clusters
from kt_spark.prepare.evidence.clues import FileOrder
from kt_spark.prepare.evidence.tally import Tally


@dataclass(frozen=True)
class Decisions:
    file_order: FileOrder
    # The systems whose `order` column gives way to their times.
    sorted_by_time: frozenset[str] = frozenset()
    # If any times are blank: hashes of the students who have rows from `until` on.
    late_students: Hashes | None = None
    clusters: Clusters | None = None
    retries_dropped: frozenset[str] = frozenset()
    # The patterns, by `find_copies.KEY`, whose answers are dropped as copies.
    copies: frozenset[tuple[str, ...]] = frozenset()


def with_restarting_order(tally: Tally) -> frozenset[str]:
    """The systems whose order goes against their times mostly for students in whom its numbers come twice."""
    disorder = {name: account.disorder for name, account in tally.accounts.items()}
    return frozenset(name for name, signs in disorder.items() if 2 * signs["restarts"] > signs["steps_back"])
