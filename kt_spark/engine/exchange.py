"""A shuffle that moves many rows at a time, as bytes.

In: parcels, each a destination's number and some rows. Out: in one task, all the parts sent to a destination.
A task may also send a small report to the driver, so that one pass over the data both moves it and describes it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import groupby
from operator import add, itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kt_core.errors import ColdstartError
from kt_core.grouping import rows_by_number
from kt_spark.engine.distributed import Distributed, without_errors

# Rows as a NumPy array with named fields.
Records = NDArray[Any]
Parcel = tuple[int, Any]
# The destination of a report.
TO_DRIVER = -1
# The most to bring to the driver in one job. Spark refuses more than 1 GB by default.
BYTES_PER_COLLECTION = 64 << 20


class Exchange:
    """Spark keeps a shuffle's files, so reading the reports and then the parts makes the parcels only once."""

    def __init__(self, parcels: Distributed[Any], destinations: int, bytes_of_reports: int = 0) -> None:
        """An error among the parcels is raised by `reports`."""
        self.destinations = destinations
        self._n_report_tasks = n_report_tasks = 1 + bytes_of_reports // BYTES_PER_COLLECTION

        def addressed(sender: int, made: Iterable[Any]) -> Iterator[Parcel]:
            for one in made:
                destination, part = (TO_DRIVER, one) if isinstance(one, ColdstartError) else one
                if destination == TO_DRIVER:  # Reports are shared among the last tasks, which count from the end.
                    destination = -1 - sender % n_report_tasks
                yield destination, part

        self._shuffled = parcels.map_tasks(addressed).shuffle(destinations + n_report_tasks)

    def reports(self) -> list[Any]:
        tasks = range(self.destinations, self.destinations + self._n_report_tasks)
        return without_errors([report for task in tasks for _, report in self._shuffled.collect_task(task)])

    def map[Made](self, use: Callable[[int, list[Any]], Iterable[Made]]) -> Distributed[Made]:
        """What `use` makes of each destination's number and parts."""
        return self.map_tasks(lambda arrivals: (made for arrival in arrivals for made in use(*arrival)))

    def map_tasks[Made](
        self, use: Callable[[Iterator[tuple[int, list[Any]]]], Iterable[Made]], n_tasks: int | None = None
    ) -> Distributed[Made]:
        """With `n_tasks`, each task gives `use` several destinations in turn, so that it can add them up."""
        tasks = self._shuffled if n_tasks is None else self._shuffled.in_fewer_tasks(n_tasks)
        return tasks.map_tasks(lambda _, parcels: use(_arrivals(parcels)))

    def release(self) -> None:
        self._shuffled.release()


def _arrivals(parcels: Iterable[Parcel]) -> Iterator[tuple[int, list[Any]]]:
    for destination, arrived in groupby((parcel for parcel in parcels if parcel[0] >= 0), itemgetter(0)):
        yield destination, [part for _, part in arrived]


def totals(parcels: Distributed[Parcel], n_totals: int, size: int) -> list[Any]:
    """For each destination from 0 on, the sum of its parts. They are added in the cluster, and have `size` bytes."""

    def add_up(_: int, arrived: Iterable[Parcel]) -> list[Any]:
        return [reduce(add, (part for _, part in arrived))]

    summed = parcels.shuffle(n_totals).map_tasks(add_up)
    if size < BYTES_PER_COLLECTION:
        return summed.collect()
    return [summed.collect_task(number)[0] for number in range(n_totals)]


def split_records(records: Records, destination: NDArray[Any]) -> Iterator[Parcel]:
    return ((number, take(records, rows).tobytes()) for number, rows in rows_by_number(destination))


def join_records(parts: Iterable[Any], dtype: np.dtype) -> Records:
    return np.concatenate([np.empty(0, np.uint8), *(np.frombuffer(part, np.uint8) for part in parts)]).view(dtype)


def take(records: Records, rows: NDArray[Any]) -> Records:
    """`records[rows]`, as plain bytes: NumPy copies a record field by field, which is much slower."""
    return records.view(f"V{records.itemsize}").take(rows).view(records.dtype)


def split_table(table: pa.Table, destination: NDArray[Any]) -> Iterator[Parcel]:
    """A column of dictionary type would send its whole dictionary with every parcel."""
    parts = list(rows_by_number(destination))
    if len(parts) > 1:  # Taking all the rows at once is quicker than taking each part's.
        table = table.combine_chunks().take(np.concatenate([rows for _, rows in parts]))
    for number, rows in parts:
        own, table = table[: rows.size], table[rows.size :]
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(own)
        yield number, sink.getvalue()


def join_tables(parts: Iterable[pa.Buffer]) -> pa.Table:
    return pa.concat_tables(pa.ipc.open_stream(part).read_all() for part in parts).combine_chunks()
