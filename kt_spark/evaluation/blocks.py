"""Moving NumPy records between Spark partitions in blocks.

Spark shuffles a few large binary values far faster than it shuffles the same records as rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

Records = NDArray[Any]
# Records, and the partition that they are for.
Block = tuple[int, Records]
TO_DRIVER = -1
MAX_DESTINATIONS = 1 << 15

_SCHEMA = pa.schema({"destination": pa.int32(), "content": pa.binary()})
_BYTES_PER_BLOCK = 8 << 20


def emit(frame: DataFrame, make: Callable[[Iterable[pa.RecordBatch]], Iterable[Block]]) -> DataFrame:
    """The blocks that `make` gives for each partition of `frame`."""

    def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        destinations: list[int] = []
        contents: list[bytes] = []
        size = 0
        for destination, records in make(batches):
            step = max(1, _BYTES_PER_BLOCK // records.itemsize)
            for first in range(0, records.size, step):
                destinations.append(destination)
                contents.append(records[first : first + step].tobytes())
                size += len(contents[-1])
                if size >= _BYTES_PER_BLOCK:
                    yield pa.record_batch([destinations, contents], _SCHEMA)
                    destinations, contents, size = [], [], 0
        yield pa.record_batch([destinations, contents], _SCHEMA)

    return frame.mapInArrow(run, from_arrow_schema(_SCHEMA))


def deliver(
    blocks: DataFrame, partitions: int, dtype: np.dtype, use: Callable[[Iterator[Records]], Iterable[Block]]
) -> DataFrame:
    """The blocks that `use` makes in each partition. It gets the records of one destination at a time."""

    def gather(batches: Iterable[pa.RecordBatch]) -> Iterator[Records]:
        arrivals = (pair for batch in batches for pair in zip(*batch.columns, strict=True))
        for _, group in groupby(arrivals, key=lambda pair: pair[0].as_py()):
            yield joined([content.as_buffer() for _, content in group], dtype)

    addressed = blocks.where(F.col("destination") != TO_DRIVER).repartition(partitions, "destination")
    return emit(addressed.sortWithinPartitions("destination"), lambda batches: use(gather(batches)))


def collect(blocks: DataFrame, dtype: np.dtype) -> Records:
    contents = blocks.where(blocks["destination"] == TO_DRIVER).select("content")._collect_as_arrow()
    return joined([content.as_buffer() for batch in contents for content in batch["content"]], dtype)


def split(records: Records, destination: NDArray[Any]) -> Iterator[Block]:
    order = np.argsort(destination.astype(np.uint16), kind="stable")
    ends = np.cumsum(np.bincount(destination))
    for number, part in enumerate(np.split(take(records, order), ends[:-1])):
        yield number, part


def take(records: Records, rows: NDArray[Any]) -> Records:
    """`records[rows]`, as plain bytes: NumPy copies a record field by field, which is much slower."""
    return records.view(f"V{records.itemsize}").take(rows).view(records.dtype)


def joined(parts: Iterable[Any], dtype: np.dtype) -> Records:
    """Buffers or arrays of records, end to end."""
    return np.concatenate([np.empty(0, np.uint8), *(np.frombuffer(part, np.uint8) for part in parts)]).view(dtype)
