"""A shuffle whose values are blocks of rows."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark import RDD, SparkContext

from kt_core.errors import ColdstartError

Item = TypeVar("Item")
Records = NDArray[Any]
# A destination, and what goes there.
Parcel = tuple[int, Any]
# The destination of small reports, which come to the driver.
TO_DRIVER = -1
MAX_DESTINATIONS = 1 << 15


class Exchange:
    """Spark keeps a shuffle's files, so reading the reports and then the blocks makes the parcels only once."""

    def __init__(self, parcels: RDD[Parcel | ColdstartError], destinations: int) -> None:
        """An error among the parcels is raised by `reports`."""
        self.destinations = destinations
        addressed = parcels.map(lambda made: (TO_DRIVER, made) if isinstance(made, ColdstartError) else made)
        self._shuffled = addressed.partitionBy(destinations + 1, lambda destination: destination % (destinations + 1))

    def reports(self) -> list[Any]:
        shuffled = self._shuffled
        return without_errors(shuffled.context.runJob(shuffled, partial(map, itemgetter(1)), [self.destinations]))

    def map(self, use: Callable[[int, list[Any]], Iterable[Item]]) -> RDD[Item]:
        """What `use` makes of each destination's number and blocks."""
        return self._shuffled.mapPartitions(lambda parcels: (made for one in _sorted(parcels) for made in use(*one)))

    def fold(self, use: Callable[[Iterator[list[Any]]], Item], tasks: int) -> list[Item]:
        """For results so large that there must be few: each task takes several destinations in turn."""
        fewer = self._shuffled.coalesce(tasks)
        return fewer.mapPartitions(lambda parcels: [use(blocks for _, blocks in _sorted(parcels))]).collect()


def _sorted(parcels: Iterable[Parcel]) -> Iterator[tuple[int, list[Any]]]:
    for destination, arrived in groupby((parcel for parcel in parcels if parcel[0] != TO_DRIVER), itemgetter(0)):
        yield destination, [block for _, block in arrived]


def without_errors(found: list[Item | ColdstartError]) -> list[Item]:
    """Raises the same error whichever task met it first."""
    if errors := [one for one in found if isinstance(one, ColdstartError)]:
        raise min(errors, key=str)
    return [one for one in found if not isinstance(one, ColdstartError)]


def destinations_for(context: SparkContext, rows: int, rows_each: int) -> int:
    """Enough to keep each one small, in whole rounds of the cluster's cores."""
    cores = context.defaultParallelism
    return min(cores * max(1, -(-rows // (rows_each * cores))), MAX_DESTINATIONS)


def dealt(context: SparkContext, items: Sequence[Item], costs: Sequence[float], cost_each: float) -> RDD[list[Item]]:
    """The items in bundles of like cost, one to a task."""
    n_tasks = max(1, min(len(items), destinations_for(context, int(sum(costs)), int(cost_each))))
    bundles: list[list[Item]] = [[] for _ in range(n_tasks)]
    loads = [(0.0, task) for task in range(n_tasks)]
    for index in sorted(range(len(items)), key=lambda index: -costs[index]):
        load, task = loads[0]
        bundles[task].append(items[index])
        heapq.heapreplace(loads, (load + costs[index], task))
    return context.parallelize(bundles, n_tasks)


def _by_destination(destination: NDArray[Any]) -> Iterator[tuple[int, NDArray[np.int64]]]:
    small = destination.astype(np.uint16)  # NumPy sorts these by radix.
    parts = np.split(np.argsort(small, kind="stable"), np.cumsum(np.bincount(small))[:-1])
    return ((number, rows) for number, rows in enumerate(parts) if rows.size)


def split_records(records: Records, destination: NDArray[Any]) -> Iterator[Parcel]:
    return ((number, take(records, rows).tobytes()) for number, rows in _by_destination(destination))


def join_records(blocks: Iterable[Any], dtype: np.dtype) -> Records:
    return np.concatenate([np.empty(0, np.uint8), *(np.frombuffer(block, np.uint8) for block in blocks)]).view(dtype)


def take(records: Records, rows: NDArray[Any]) -> Records:
    """`records[rows]`, as plain bytes: NumPy copies a record field by field, which is much slower."""
    return records.view(f"V{records.itemsize}").take(rows).view(records.dtype)


def split_table(table: pa.Table, destination: NDArray[Any]) -> Iterator[Parcel]:
    table = table.combine_chunks()
    for number, rows in _by_destination(destination):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table.take(rows))
        yield number, sink.getvalue().to_pybytes()


def join_tables(blocks: Iterable[bytes]) -> pa.Table:
    return pa.concat_tables(pa.ipc.open_stream(block).read_all() for block in blocks).combine_chunks()
