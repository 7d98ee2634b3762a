"""Moving NumPy records between Spark partitions in blocks.

Spark shuffles a few large binary values far faster than it shuffles the same records as rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

Records = NDArray[Any]
# Records, and the partition that they are for.
Block = tuple[int, Records]
TO_DRIVER = -1

_SCHEMA = "destination int, content binary"
_BYTES_PER_BLOCK = 32 << 20


def emit(frame: DataFrame, make: Callable[[Iterable[pa.RecordBatch]], Iterable[Block]]) -> DataFrame:
    """The blocks that `make` gives for each partition of `frame`."""

    def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for destination, records in make(batches):
            step = max(1, _BYTES_PER_BLOCK // records.itemsize)
            for first in range(0, records.size, step):
                content = pa.array([records[first : first + step].tobytes()], pa.binary())
                yield pa.record_batch({"destination": pa.array([destination], pa.int32()), "content": content})

    return frame.mapInArrow(run, _SCHEMA)


def deliver(blocks: DataFrame, partitions: int, dtype: np.dtype, use: Callable[[Records], Iterable[Block]]) -> DataFrame:
    """Bring each destination's records together, and emit the blocks that `use` makes of them."""

    def gather(batches: Iterable[pa.RecordBatch]) -> Iterator[Block]:
        current, parts = None, []
        for batch in batches:
            for destination, content in zip(batch["destination"].to_pylist(), batch["content"], strict=True):
                if parts and destination != current:
                    yield from use(_joined(parts, dtype))
                current = destination
                parts.append(content.as_buffer())
        if parts:
            yield from use(_joined(parts, dtype))

    addressed = blocks.where(F.col("destination") != TO_DRIVER)
    return emit(addressed.repartition(partitions, "destination").sortWithinPartitions("destination"), gather)


def collect(blocks: DataFrame, dtype: np.dtype) -> Records:
    contents = blocks.where(blocks["destination"] == TO_DRIVER).select("content")._collect_as_arrow()
    return _joined([content.as_buffer() for batch in contents for content in batch["content"]], dtype)


def split(records: Records, destination: NDArray[Any]) -> Iterator[Block]:
    order = np.argsort(destination.astype(np.uint16), kind="stable")
    ends = np.cumsum(np.bincount(destination))
    for number, part in enumerate(np.split(take(records, order), ends[:-1])):
        yield number, part


def take(records: Records, rows: NDArray[Any]) -> Records:
    """`records[rows]`, as plain bytes: NumPy copies a record field by field, which is much slower."""
    return records.view(f"V{records.itemsize}").take(rows).view(records.dtype)


def _joined(parts: list[pa.Buffer], dtype: np.dtype) -> Records:
    joined = np.concatenate([np.empty(0, np.uint8), *(np.frombuffer(part, np.uint8) for part in parts)])
    parts.clear()
    return joined.view(dtype)
