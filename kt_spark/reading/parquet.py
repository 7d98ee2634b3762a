"""Parquet files, whose row groups can be shared among tasks."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow.parquet as pq

from kt_core.storage.location import Location
from kt_spark.reading.container import Batch, Container, Share

_ROWS_PER_BATCH = 250_000


class Parquet(Container):
    def __init__(self, location: Location, share: Share) -> None:
        self.file = pq.ParquetFile(location.path, filesystem=location.filesystem)
        self.header = self.file.schema_arrow.names
        self.share = share

    def batches(self, columns: list[int], encoding: str) -> Iterator[Batch]:
        names = [self.header[i] for i in columns]
        metadata = self.file.metadata
        sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        first, last = (len(sizes) * k // self.share.n for k in (self.share.k, self.share.k + 1))
        row = 1 + sum(sizes[:first])
        for group in range(first, last):
            for batch in self.file.iter_batches(_ROWS_PER_BATCH, [group], names, use_threads=False):
                yield Batch(row + np.arange(len(batch)), [batch[name] for name in names])
                row += len(batch)
