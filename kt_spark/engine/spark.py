"""The engine that runs use: `Distributed` items as the RDDs of a Spark context."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from pyspark import RDD, SparkContext, StorageLevel

from kt_core.progress import Progress
from kt_spark.engine.distributed import Distributed, Engine, Item, Made


@dataclass(frozen=True)
class SparkEngine(Engine):
    context: SparkContext

    @property
    def cores(self) -> int:
        return self.context.defaultParallelism

    def spread(self, items: Sequence[Item], n_tasks: int) -> Distributed[Item]:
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


class InSpark(Distributed[Item]):
    def __init__(self, rdd: RDD[Any]) -> None:
        self._rdd = rdd

    @property
    def n_tasks(self) -> int:
        return self._rdd.getNumPartitions()

    def map_tasks(self, use: Callable[[int, Iterable[Item]], Iterable[Made]]) -> Distributed[Made]:
        return InSpark(self._rdd.mapPartitionsWithIndex(use))

    def collect(self) -> list[Item]:
        return self._rdd.collect()

    def collect_task(self, number: int) -> list[Item]:
        return self._rdd.context.runJob(self._rdd, iter, [number])

    def shuffle(self, n_tasks: int) -> Distributed[Item]:
        return InSpark(self._rdd.partitionBy(n_tasks, lambda task: task % n_tasks))

    def in_fewer_tasks(self, n_tasks: int) -> Distributed[Item]:
        return InSpark(self._rdd.coalesce(n_tasks))

    def union(self, other: Distributed[Any]) -> Distributed[Any]:
        assert isinstance(other, InSpark)
        return InSpark(self._rdd.context.union([self._rdd, other._rdd]))

    def kept(self) -> Distributed[Item]:
        return InSpark(self._rdd.persist(StorageLevel.DISK_ONLY))

    def release(self) -> None:
        self._rdd.unpersist()
