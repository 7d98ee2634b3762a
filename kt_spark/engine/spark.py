"""The engine that runs use: `Distributed` items as the RDDs of a Spark context."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from pyspark import RDD, SparkContext, StorageLevel

from kt_core.progress import Progress
from kt_spark.engine.distributed import Distributed, Engine
from kt_spark.engine.parking import Parking, fetched, parked


@dataclass(frozen=True)
class SparkEngine(Engine):
    context: SparkContext

    @property
    def cores(self) -> int:
        return self.context.defaultParallelism

    @property
    def is_local(self) -> bool:
        return is_local(self.context)

    def spread[Item](self, items: Sequence[Item], n_tasks: int) -> Distributed[Item]:
        return InSpark(self.context.parallelize(items, n_tasks))

    @contextmanager
    def reporting(self, progress: Progress) -> Iterator[None]:
        """Reports on the tasks of whichever Spark stage is running, every second."""
        tracker, finished = self.context.statusTracker(), threading.Event()

        def watch() -> None:
            with suppress(Exception):  # If the JVM has gone, the main thread is about to say so.
                while not finished.wait(1):
                    running = tracker.getActiveStageIds()
                    if running and (stage := tracker.getStageInfo(running[0])):
                        progress(stage.numCompletedTasks, stage.numTasks)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            finished.set()


def is_local(context: SparkContext) -> bool:
    """Whether its tasks run beside the driver, on the same disk."""
    return re.fullmatch(r"local(\[.*\])?", str(context.master)) is not None


class InSpark[Item](Distributed[Item]):
    def __init__(self, rdd: RDD[Any], parkings: Sequence[Parking] = ()) -> None:
        """It holds on to the `parkings` that its items may have to be fetched from."""
        self._rdd, self._parkings = rdd, tuple(parkings)
        self._on_release: list[Callable[[], object]] = []

    def map_tasks[Made](self, use: Callable[[int, Iterable[Item]], Iterable[Made]]) -> Distributed[Made]:
        return InSpark(self._rdd.mapPartitionsWithIndex(use), self._parkings)

    def collect(self) -> list[Item]:
        return self._rdd.collect()

    def collect_task(self, number: int) -> list[Item]:
        return self._rdd.context.runJob(self._rdd, iter, [number])

    def shuffle(self, n_tasks: int) -> Distributed[Item]:
        return self._stored(self._rdd, lambda pairs: pairs.partitionBy(n_tasks, lambda task: task % n_tasks))

    def in_fewer_tasks(self, n_tasks: int) -> Distributed[Item]:
        return InSpark(self._rdd.coalesce(n_tasks), self._parkings)

    def union(self, other: Distributed[Any]) -> Distributed[Any]:
        assert isinstance(other, InSpark)
        return InSpark(self._rdd.context.union([self._rdd, other._rdd]), self._parkings + other._parkings)

    def kept(self) -> Distributed[Item]:
        pairs = self._stored(self._rdd.keyBy(lambda _: None), lambda pairs: pairs.persist(StorageLevel.DISK_ONLY))
        items: InSpark[Item] = InSpark(pairs._rdd.values(), pairs._parkings)
        items._on_release = pairs._on_release
        return items

    def release(self) -> None:
        for step in self._on_release:
            step()

    def _stored(self, pairs: RDD[Any], store: Callable[[RDD[Any]], RDD[Any]]) -> InSpark[Item]:
        """The pairs once Spark has stored them. On one machine it stores only their tickets."""
        result: InSpark[Item]
        if is_local(pairs.context):
            parking = Parking(pairs.context._temp_dir)  # Spark deletes that folder when it stops.
            stored = store(pairs.mapPartitions(partial(parked, parking.folder)))
            result = InSpark(stored.map(fetched), (*self._parkings, parking))
            result._on_release.append(parking.clear)
        else:
            stored = store(pairs)
            result = InSpark(stored)
        result._on_release.append(stored.unpersist)
        return result
