"""Parquet and Feather files, whose columns have types."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kt_spark.logs.files.container import Batch, Container, Share
from kt_spark.logs.files.listing import LogFile
from kt_spark.logs.files.streams import open_seekable

_ROWS_PER_BATCH = 250_000


class Parquet(Container):
    """Tasks can share its row groups."""

    def __init__(self, file: LogFile, share: Share) -> None:
        self.file = pq.ParquetFile(open_seekable(file), coerce_int96_timestamp_unit="us")
        self.header = self.file.schema_arrow.names
        self.share = share

    def batches(self, columns: list[int]) -> Iterator[Batch]:
        names = [self.header[i] for i in columns]
        metadata, schema = self.file.metadata, self.file.schema
        # Spark writes its times as INT96, in UTC. Arrow reads that type as having no zone.
        in_utc = {schema.column(i).path for i in range(len(schema)) if schema.column(i).physical_type == "INT96"}
        sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        first, last = (len(sizes) * k // self.share.n for k in (self.share.k, self.share.k + 1))
        row = 1 + sum(sizes[:first])
        for group in range(first, last):
            for batch in self.file.iter_batches(_ROWS_PER_BATCH, [group], names, use_threads=False):
                values = [
                    batch[name].cast(pa.timestamp("us", "UTC")) if name in in_utc else batch[name] for name in names
                ]
                yield Batch(row + np.arange(len(batch)), values)
                row += len(batch)


class Feather(Container):
    def __init__(self, file: LogFile) -> None:
        self.reader = pa.ipc.open_file(open_seekable(file))
        self.header = self.reader.schema.names

    def batches(self, columns: list[int]) -> Iterator[Batch]:
        row = 1
        for number in range(self.reader.num_record_batches):
            batch = self.reader.get_batch(number)
            yield Batch(row + np.arange(len(batch)), [batch.column(i) for i in columns])
            row += len(batch)
