"""Cutting the predictions into buckets small enough to sort in one task, and sending them there.

A bucket is one model's predictions on one unit or, if those are many, a slice of them between two values of p. Where
very many tie on one value, several buckets share that value as siblings.
In: the units with a sample of their predictions, and then lined-up rows. Out: parcels of `ROW` records.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kt_core.grouping import Index
from kt_core.jit.kernel import kernel
from kt_spark.engine.distributed import MAX_TASKS
from kt_spark.engine.exchange import Parcel
from kt_spark.evaluate.line_up import Members

Array = NDArray[Any]

# `bucket` counts from the first of its destination. A row names no student: its place comes back in the order sent.
ROW = np.dtype([("p", "f8"), ("bucket", "u2"), ("span", "u1"), ("twice_fold_plus_answer", "u1")])
SAMPLES_PER_BUCKET = 200
_MOST_BUCKETS_PER_DESTINATION = 30_000


class Buckets(NamedTuple):
    """Buckets are numbered by unit, then model, then rising p. A cell is unit * n_models + model."""

    n_models: int
    first_of_cell: Index  # (cell + 1,)
    highest: NDArray[np.float64]  # (bucket,): the highest p that it takes.
    n_siblings: Index  # (bucket,): how many buckets have that same highest p, itself included.
    destination: Index  # (bucket,): the task that ranks it.
    first_of_destination: Index  # (destination,): its first bucket.

    @property
    def cell(self) -> Index:
        return np.repeat(np.arange(self.first_of_cell.size - 1), np.diff(self.first_of_cell))

    @property
    def n_destinations(self) -> int:
        return self.first_of_destination.size

    def send(self, kinds: Iterable[Members], block: int) -> Iterator[Parcel]:
        """A ROW for each prediction and unit that it is in. Each parcel starts with the number of the block."""
        located = [(members, locate(members, self, block)) for members in kinds]
        by_bucket = sum(np.bincount(bucket.ravel(), minlength=self.highest.size) for _, bucket in located)
        counts = np.bincount(self.destination, by_bucket).astype(np.int64)
        records, starts = np.empty(counts.sum(), ROW), np.cumsum(counts) - counts
        ends = starts.copy()
        for members, bucket in located:
            _deal(members, bucket, self, ends, records)
        for destination in np.flatnonzero(counts).tolist():
            yield destination, (block, records[starts[destination] : ends[destination]].view(np.uint8))


@kernel
def locate(members: Members, buckets: Buckets, block: int) -> NDArray[np.int32]:
    """(member, model): the bucket of each prediction. Blocks take turns among siblings."""
    rows, unit, p = members.rows, members.unit, members.p
    first_of_cell, highest, n_siblings = buckets.first_of_cell, buckets.highest, buckets.n_siblings
    found = np.empty((rows.size, len(p)), np.int32)
    for t, row in enumerate(rows):
        for m in range(len(p)):
            cell = unit[row] * len(p) + m
            bucket, n_left = first_of_cell[cell], first_of_cell[cell + 1] - first_of_cell[cell]
            while n_left > 1:  # A binary search with no branch to mispredict.
                half = n_left // 2
                bucket += half * (highest[bucket + half - 1] < p[m, row])
                n_left -= half
            found[t, m] = bucket + block % n_siblings[bucket] if n_siblings[bucket] > 1 else bucket
    return found


@kernel
def _deal(members: Members, located: Array, buckets: Buckets, next_free: Index, records: Array) -> None:
    """Writes each prediction into `records`, at the `next_free` place of its destination."""
    p, span, fold, correct = members.p, members.span, members.fold, members.correct
    destination_of, first_of_destination = buckets.destination, buckets.first_of_destination
    for t, row in enumerate(members.rows):
        for m in range(len(p)):
            destination = destination_of[located[t, m]]
            record = records[next_free[destination]]
            next_free[destination] += 1
            record.p = p[m, row]
            record.bucket = located[t, m] - first_of_destination[destination]
            record.span = span[row]
            record.twice_fold_plus_answer = 2 * fold[row] + correct[row]


def plan_buckets(units: pd.DataFrame, sample: pd.DataFrame, n_models: int, bucket_rows: int, cores: int) -> Buckets:
    """Buckets of about `bucket_rows` or fewer, cut at quantiles of the sample.

    The cuts only balance the work: the metrics are exact wherever they fall.
    """
    sizes = np.repeat(units["rows"].to_numpy(np.float64), n_models)
    n_wanted = np.ceil(sizes / bucket_rows).astype(np.int64)
    sample = sample.assign(cell=pd.Index(units["key"]).get_indexer(sample["key"]) * n_models + sample["model"])
    sample = sample[sample["cell"] >= 0]
    cuts = {cell: _cuts(p, n_wanted[cell]) for cell, p in sample[n_wanted[sample["cell"]] > 1].groupby("cell")["p"]}
    n_buckets = np.ones(sizes.size, np.int64)
    n_buckets[list(cuts)] += np.array([own.size for own in cuts.values()], np.int64)
    first_of_cell = np.append(0, np.cumsum(n_buckets))
    highest, n_siblings = np.full(first_of_cell[-1], np.inf), np.ones(first_of_cell[-1], np.int64)
    for cell, own in cuts.items():
        place = slice(first_of_cell[cell], first_of_cell[cell] + own.size)
        highest[place], n_siblings[place] = own, np.searchsorted(own, own, "right") - np.searchsorted(own, own)

    # Even a bucket of one row counts for something, so that their numbers within a destination fit a ROW.
    loads = np.maximum(np.repeat(sizes / n_buckets, n_buckets), 2 * bucket_rows / _MOST_BUCKETS_PER_DESTINATION)
    n_destinations = min(cores * np.ceil(loads.sum() / (2 * bucket_rows * cores)), MAX_TASKS)
    middles = (np.cumsum(loads) - loads / 2) / loads.sum()
    _, firsts, destination = np.unique(
        (middles * n_destinations).astype(np.int64), return_index=True, return_inverse=True
    )
    return Buckets(n_models, first_of_cell, highest, n_siblings, destination, firsts)


def _cuts(p: pd.Series, n_buckets: int) -> NDArray[np.float64]:
    """A value that comes several times among the quantiles gets that many buckets of its own."""
    quantiles = np.quantile(p, np.arange(1, n_buckets) / n_buckets, method="lower")
    values, times = np.unique(quantiles, return_counts=True)
    just_below = np.setdiff1d(np.nextafter(values[times > 1], -np.inf), values)
    return np.sort(np.concatenate([quantiles, just_below]))
