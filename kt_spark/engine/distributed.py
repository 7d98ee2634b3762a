"""What the stages ask of an engine: to spread items over tasks, transform them there, and bring results back.

`spark.py` does that with Spark's RDDs. `in_process.py` does it with lists, for one frame in a notebook.
"""

from __future__ import annotations

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from kt_core.errors import ColdstartError

MAX_TASKS = 1 << 15


class Distributed[Item](ABC):
    """Items that are shared among tasks. Nothing need be computed until something is collected."""

    @abstractmethod
    def map_tasks[Made](self, use: Callable[[int, Iterable[Item]], Iterable[Made]]) -> Distributed[Made]:
        """`use` is given each task's number and items."""

    @abstractmethod
    def collect(self) -> list[Item]:
        """Brings every item to the driver."""

    @abstractmethod
    def collect_task(self, number: int) -> list[Item]: ...

    @abstractmethod
    def shuffle(self, n_tasks: int) -> Distributed[Item]:
        """Each item is a pair that starts with a number, and goes to that task. A negative one counts from the end."""

    @abstractmethod
    def in_fewer_tasks(self, n_tasks: int) -> Distributed[Item]: ...

    @abstractmethod
    def union(self, other: Distributed[Any]) -> Distributed[Any]: ...

    @abstractmethod
    def kept(self) -> Distributed[Item]:
        """The same items, stored when they are first computed, until `release` is called."""

    @abstractmethod
    def release(self) -> None:
        """Frees the disks of what `kept` or `shuffle` returned."""

    def map[Made](self, use: Callable[[Item], Made]) -> Distributed[Made]:
        return self.map_tasks(lambda _, items: map(use, items))

    def flat_map[Made](self, use: Callable[[Item], Iterable[Made]]) -> Distributed[Made]:
        return self.map_tasks(lambda _, items: (made for item in items for made in use(item)))

    def filter(self, is_wanted: Callable[[Item], bool]) -> Distributed[Item]:
        return self.map_tasks(lambda _, items: filter(is_wanted, items))


class Engine(ABC):
    @property
    @abstractmethod
    def cores(self) -> int: ...

    @abstractmethod
    def spread[Item](self, items: Sequence[Item], n_tasks: int) -> Distributed[Item]:
        """The items, in order, shared evenly among that many tasks."""

    @property
    def is_local(self) -> bool:
        """Whether its tasks run on the driver's machine."""
        return True

    def tasks_for(self, rows: int, rows_each: int) -> int:
        """Enough tasks to keep each one small, in whole rounds of the cores."""
        rounds = max(1, math.ceil(rows / (rows_each * self.cores)))
        return min(self.cores * rounds, MAX_TASKS)

    def balanced_bundles[Item](
        self, items: Sequence[Item], rows: Sequence[float], rows_each: int
    ) -> Distributed[list[Item]]:
        """The items in bundles with like numbers of rows, one bundle to a task."""
        n_tasks = max(1, min(len(items), self.tasks_for(int(sum(rows)), rows_each)))
        bundles: list[list[Item]] = [[] for _ in range(n_tasks)]
        loads = [(0.0, task) for task in range(n_tasks)]
        for index in sorted(range(len(items)), key=lambda index: -rows[index]):
            load, lightest = loads[0]
            bundles[lightest].append(items[index])
            heapq.heapreplace(loads, (load + rows[index], lightest))
        return self.spread(bundles, n_tasks)


def without_errors[Item](found: Sequence[Item | ColdstartError]) -> list[Item]:
    """Tasks return an error in the user's input as a value: raised, it would be retried and then mangled.

    This raises it on the driver, and raises the same one whichever task met it first.
    """
    if errors := [one for one in found if isinstance(one, ColdstartError)]:
        raise min(errors, key=str)
    return [one for one in found if not isinstance(one, ColdstartError)]
