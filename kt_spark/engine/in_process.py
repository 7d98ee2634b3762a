"""An engine made of lists, so that `coldstart.fit` can read a frame by a run's own rules without starting Spark."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from kt_spark.engine.distributed import Distributed, Engine


class InProcessEngine(Engine):
    cores = 1

    def spread[Item](self, items: Sequence[Item], n_tasks: int) -> Distributed[Item]:
        return _Listed(_split(items, n_tasks))


class _Listed[Item](Distributed[Item]):
    """Each step is computed at once, so there is nothing more to keep or release."""

    def __init__(self, tasks: list[list[Any]]) -> None:
        self._tasks = tasks

    def map_tasks[Made](self, use: Callable[[int, Iterable[Item]], Iterable[Made]]) -> Distributed[Made]:
        return _Listed([list(use(number, items)) for number, items in enumerate(self._tasks)])

    def collect(self) -> list[Item]:
        return [item for items in self._tasks for item in items]

    def collect_task(self, number: int) -> list[Item]:
        return self._tasks[number]

    def shuffle(self, n_tasks: int) -> Distributed[Item]:
        arrived: list[list[Any]] = [[] for _ in range(n_tasks)]
        for pairs in self._tasks:
            for pair in pairs:
                arrived[pair[0]].append(pair)
        return _Listed(arrived)

    def in_fewer_tasks(self, n_tasks: int) -> Distributed[Item]:
        return _Listed([[item for items in several for item in items] for several in _split(self._tasks, n_tasks)])

    def union(self, other: Distributed[Any]) -> Distributed[Any]:
        assert isinstance(other, _Listed)
        return _Listed(self._tasks + other._tasks)

    def kept(self) -> Distributed[Item]:
        return self

    def release(self) -> None:
        pass


def _split[Item](items: Sequence[Item], n: int) -> list[list[Item]]:
    return [list(items[len(items) * k // n : len(items) * (k + 1) // n]) for k in range(n)]
