"""Cutting the predictions into buckets small enough to sort in one task, and sending them there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from kt_core.errors import RunFolderError
from kt_spark.evaluation import blocks
from kt_spark.evaluation.units import UNIT
from kt_spark.session import to_table

ROW = np.dtype(
    [
        ("student", "i8"),
        ("p", "f8"),
        ("bucket", "i4"),
        ("opportunity", "u2"),
        ("fold", "u1"),
        ("correct", "u1"),
    ]
)
_SAMPLES_PER_BUCKET = 200
_MIN_DESTINATIONS = 16


@dataclass(frozen=True)
class Buckets:
    """Buckets are numbered by unit, then model, then rising p. A cell is unit * n_models + model."""

    n_models: int
    n_folds: int
    n_rows: int
    keys: NDArray[np.int64]  # The units' hashes, sorted,
    unit_of_key: NDArray[np.int64]  # and their numbers.
    first_bucket: NDArray[np.int64]  # (cell + 1,)
    cuts: dict[int, NDArray[np.float64]]  # For each cell that is cut, the values of p between its buckets.
    destination: NDArray[np.int64]  # (bucket,)

    @property
    def cell(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(self.first_bucket.size - 1), np.diff(self.first_bucket))

    @property
    def n_destinations(self) -> int:
        return int(self.destination[-1]) + 1

    def send(self, rows: DataFrame, last_class: int) -> DataFrame:
        """Blocks of ROW records. Opportunities from `last_class` on lie in the same ranges."""
        numeric = rows.select(
            F.xxhash64(*UNIT).alias("key"),
            F.col("model").cast("short"),
            F.xxhash64("system", "student").alias("student"),
            F.least("opportunity", F.lit(last_class)).cast("short").alias("opportunity"),
            F.col("fold").cast("byte"),
            F.col("correct").cast("byte"),
            "p",
        )

        def address(batches: Iterable[pa.RecordBatch]) -> Iterator[blocks.Block]:
            waiting: list[blocks.Records] = []
            for batch in batches:
                waiting.append(self._records(batch))
                if sum(map(len, waiting)) >= 2_000_000:
                    yield from self._split(waiting)
            yield from self._split(waiting)

        return blocks.emit(numeric, address)

    def _records(self, batch: pa.RecordBatch) -> blocks.Records:
        records = np.empty(len(batch), ROW)
        for name in ("student", "opportunity", "fold", "correct"):
            records[name] = batch[name].to_numpy()
        records["p"] = p = batch["p"].to_numpy() + 0.0  # Turns -0.0, which sorts apart as bits, into 0.0.
        unit = self.unit_of_key[np.searchsorted(self.keys, batch["key"].to_numpy())]
        cell = unit * self.n_models + batch["model"].to_numpy()
        bucket = self.first_bucket[cell]
        for cut_cell in self.cuts.keys() & np.flatnonzero(np.bincount(cell)).tolist():
            inside = cell == cut_cell
            bucket[inside] += np.searchsorted(self.cuts[cut_cell], p[inside])
        records["bucket"] = bucket
        return records

    def _split(self, waiting: list[blocks.Records]) -> Iterator[blocks.Block]:
        records = blocks.joined(waiting, ROW)
        waiting.clear()
        return blocks.split(records, self.destination[records["bucket"]])


def plan_buckets(rows: DataFrame, n_models: int, bucket_rows: int) -> tuple[pd.DataFrame, Buckets]:
    """The units (UNIT and `responses`, in a fixed order), and buckets of about `bucket_rows` or fewer."""
    counted = rows.groupBy(*UNIT, "model").agg(F.count("*").alias("responses"), F.max("fold").alias("fold"))
    cells = to_table(counted.withColumn("key", F.xxhash64(*UNIT))).to_pandas()
    per_unit = cells.groupby([*UNIT, "key"], as_index=False)["responses"].agg(["min", "max", "size"])
    uneven = per_unit[(per_unit["min"] != per_unit["max"]) | (per_unit["size"] != n_models)]
    if len(uneven):
        raise RunFolderError(
            f"The models do not all predict the same responses of system {uneven['system'].iloc[0]!r}: "
            "a file in predictions/ is missing or was added. Fit again with --overwrite."
        )
    units = per_unit.rename(columns={"max": "responses"})[[*UNIT, "key", "responses"]]
    sizes = np.repeat(units["responses"].to_numpy(), n_models)
    size = max(min(bucket_rows, sizes.sum() // _MIN_DESTINATIONS + 1), 2 * sizes.sum() // blocks.MAX_DESTINATIONS + 1)
    cuts = _cuts(rows, units, n_models, max(size, bucket_rows))
    pieces = np.array([len(cuts.get(cell, ())) + 1 for cell in range(sizes.size)])
    bucket_sizes = np.repeat(sizes / pieces, pieces)
    by_key = np.argsort(units["key"].to_numpy())
    buckets = Buckets(
        n_models=n_models,
        n_folds=int(cells["fold"].max()) + 1,
        n_rows=int(sizes.sum()),
        keys=units["key"].to_numpy()[by_key],
        unit_of_key=by_key,
        first_bucket=np.append(0, np.cumsum(pieces)),
        cuts=cuts,
        destination=((np.cumsum(bucket_sizes) - bucket_sizes) // size).astype(np.int64),
    )
    return units.drop(columns="key"), buckets


def _cuts(rows: DataFrame, units: pd.DataFrame, n_models: int, size: int) -> dict[int, NDArray[np.float64]]:
    """Quantiles of a sample. They only balance the work: the metrics are exact wherever the cuts fall."""
    large = units[units["responses"] > size]
    if large.empty:
        return {}
    sampled = rows.sample(min(1.0, _SAMPLES_PER_BUCKET / size), seed=0).withColumn("key", F.xxhash64(*UNIT))
    sample = to_table(sampled.where(F.col("key").isin(large["key"].tolist())).select("key", "model", "p"))
    unit_of = dict(zip(large["key"], large.index, strict=True))
    cuts = {}
    for (key, model), p in sample.to_pandas().groupby(["key", "model"])["p"]:
        pieces = -(-units["responses"][unit_of[key]] // size)
        cuts[unit_of[key] * n_models + model] = np.unique(np.quantile(p, np.arange(1, pieces) / pieces))
    return cuts
