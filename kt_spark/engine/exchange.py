"""A shuffle that moves many rows at a time, as bytes.

In: parcels, each a destination's number and some rows. Out: in one task, all the parts sent to a destination.
A task may also send a small report to the driver, so that one pass over the data both moves it and describes it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kt_core.errors import ColdstartError
from kt_spark.engine.distributed import Distributed, Made, without_errors

# Rows as a NumPy array with named fields.
Records = NDArray[Any]
Parcel = tuple[int, Any]
# The destination of a report.
TO_DRIVER = -1


class Exchange:
    """Spark keeps a shuffle's files, so reading the reports and then the parts makes the parcels only once."""

    def __init__(self, parcels: Distributed[Any], destinations: int) -> None:
        """An error among the parcels is raised by `reports`."""
        self.destinations = destinations
        addressed = parcels.map(lambda made: (TO_DRIVER, made) if isinstance(made, ColdstartError) else made)
        self._shuffled = addressed.shuffle(destinations + 1)

    def reports(self) -> list[Any]:
        return without_errors([report for _, report in self._shuffled.collect_task(self.destinations)])

    def map(self, use: Callable[[int, list[Any]], Iterable[Made]]) -> Distributed[Made]:
        """What `use` makes of each destination's number and parts."""

        def in_task(_: int, parcels: Iterable[Parcel]) -> Iterator[Made]:
            for destination, parts in _arrivals(parcels):
                yield from use(destination, parts)

        return self._shuffled.map_tasks(in_task)

    def accumulate(self, use: Callable[[Iterator[list[Any]]], Made], n_tasks: int) -> list[Made]:
        """For results so large that there must be few: each task gives `use` several destinations' parts in turn."""

        def in_task(_: int, parcels: Iterable[Parcel]) -> list[Made]:
            return [use(parts for _, parts in _arrivals(parcels))]

        return self._shuffled.in_fewer_tasks(n_tasks).map_tasks(in_task).collect()


def _arrivals(parcels: Iterable[Parcel]) -> Iterator[tuple[int, list[Any]]]:
    for destination, arrived in groupby((parcel for parcel in parcels if parcel[0] != TO_DRIVER), itemgetter(0)):
        yield destination, [part for _, part in arrived]


def _by_destination(destination: NDArray[Any]) -> Iterator[tuple[int, NDArray[np.int64]]]:
    small = destination.astype(np.uint16)  # NumPy sorts these by radix.
    parts = np.split(np.argsort(small, kind="stable"), np.cumsum(np.bincount(small))[:-1])
    return ((number, rows) for number, rows in enumerate(parts) if rows.size)


def split_records(records: Records, destination: NDArray[Any]) -> Iterator[Parcel]:
    return ((number, take(records, rows).tobytes()) for number, rows in _by_destination(destination))


def join_records(parts: Iterable[Any], dtype: np.dtype) -> Records:
    return np.concatenate([np.empty(0, np.uint8), *(np.frombuffer(part, np.uint8) for part in parts)]).view(dtype)


def take(records: Records, rows: NDArray[Any]) -> Records:
    """`records[rows]`, as plain bytes: NumPy copies a record field by field, which is much slower."""
    return records.view(f"V{records.itemsize}").take(rows).view(records.dtype)


def split_table(table: pa.Table, destination: NDArray[Any]) -> Iterator[Parcel]:
    table = table.combine_chunks()
    for number, rows in _by_destination(destination):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table if rows.size == len(table) else table.take(rows))
        yield number, sink.getvalue().to_pybytes()


def join_tables(parts: Iterable[bytes]) -> pa.Table:
    return pa.concat_tables(pa.ipc.open_stream(part).read_all() for part in parts).combine_chunks()
