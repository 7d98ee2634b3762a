"""Ranking predictions, which gives the exact value of every metric in every stratum.

In: the rows of some buckets. Out: each row's places among the rows that have the other answer, and each bucket's
totals. The driver then adds the totals up. A bucket's p all lie above those of the bucket before, so a right answer
outranks every wrong one in a lower bucket, and no task needs a whole stratum.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kt_core.grouping import Index, run_starts
from kt_core.jit.kernel import kernel
from kt_spark.engine.exchange import TO_DRIVER, Parcel, Records, join_records, take
from kt_spark.evaluate.buckets import ROW, Buckets
from kt_spark.evaluate.metrics import AUC, AUC_WITHIN_FOLD, BRIER, N_METRICS, RMSE
from kt_spark.evaluate.spans import Spans

Array = NDArray[Any]

_BITS_OF_A_DOUBLE = 52


def totals_type(n_ranges: int, n_folds: int) -> np.dtype:
    """The last fold of `counts` is all the folds together."""
    counts, sums = ("counts", "i4", (n_ranges, n_folds + 1, 2)), ("sums", "f8", (n_ranges, N_METRICS))
    return np.dtype([("bucket", "i8"), counts, sums])


def rank(
    destination: int, parts: list[tuple[int, Array]], first_bucket: int, spans: Spans, of_totals: np.dtype
) -> Iterator[Parcel]:
    """The totals for the driver, and for each block the places of the rows that it sent, in the order it sent them."""
    from kt_spark.evaluate.places import place_rows  # It imports numba, which the driver does without.

    records = join_records((part for _, part in parts), ROW)
    order = _by_bucket_and_p(records)
    first_place = np.zeros(records.size + 1, np.uint32)
    np.cumsum(spans.n_ranges_of.take(records["span"]), dtype=np.uint32, out=first_place[1:])
    rows, places = take(records, order), np.empty((first_place[-1], 2), np.uint32)
    starts = np.flatnonzero(run_starts(rows["bucket"]))
    totals = np.zeros(starts.size, of_totals)
    totals["bucket"] = first_bucket + rows["bucket"][starts].astype(np.int64)
    place_rows(
        rows, np.append(starts, rows.size), first_place.take(order), spans, places, totals["counts"], totals["sums"]
    )
    yield TO_DRIVER, totals.view(np.uint8)
    ends = first_place[np.cumsum([part.size // ROW.itemsize for _, part in parts])]
    for (block, _), own in zip(parts, np.split(places, ends[:-1]), strict=True):
        yield block, (destination, own)


def _by_bucket_and_p(records: Records) -> Index:
    """NumPy sorts values five times as fast as it finds their order. So each row's number is sorted along with its
    bucket and the leading bits of its p, in one integer, and only rows that those bits cannot part are sorted again."""
    row_bits = records.size.bit_length()
    keys = _keys(records, row_bits, min(63 - row_bits - int(records["bucket"].max()).bit_length(), _BITS_OF_A_DOUBLE))
    keys.sort()
    return _order_from_keys(keys, row_bits, records)


@kernel
def _keys(records: Records, row_bits: int, p_bits: int) -> Index:
    keys = np.empty(records.size, np.int64)
    for row in range(records.size):
        leading = np.int64(records[row].p * ((1 << p_bits) - 1))
        keys[row] = (np.int64(records[row].bucket) << p_bits | leading) << row_bits | row
    return keys


@kernel
def _order_from_keys(keys: Index, row_bits: int, records: Records) -> Index:
    """The rows' numbers from the sorted keys, with each run that ties on the leading bits sorted by its whole p."""
    order, p = keys & ((1 << row_bits) - 1), np.empty(keys.size)
    for t, row in enumerate(order):
        p[t] = records[row].p
    start, is_in_order = 0, True
    for end in range(1, keys.size + 1):
        if end < keys.size and keys[end] >> row_bits == keys[start] >> row_bits:
            is_in_order &= p[end - 1] <= p[end]
            continue
        if not is_in_order:
            order[start:end] = order[start:end][np.argsort(p[start:end], kind="mergesort")]
        start, is_in_order = end, True
    return order


class Ranking(NamedTuple):
    """What the totals of all buckets show. Stratum s is unit * n_ranges + range."""

    below_index: Index  # (bucket,): its place in `below`.
    # (place, range, fold + 1, answer): responses in lower buckets, and half of those in its siblings.
    below: Array
    counts: Array  # (stratum, fold + 1, answer)
    scale: Array  # (stratum, metric): one over the pairs or responses that the metric is a mean of; or 0.
    value: Array  # (stratum, model, metric); NaN where undefined.

    @property
    def answers(self) -> Array:
        """(stratum, wrong or right)"""
        return self.counts[:, -1]


def add_up(reported: Records, buckets: Buckets) -> Ranking:
    cell, first, n_models = buckets.cell, buckets.first_of_cell[:-1], buckets.n_models
    totals = np.zeros(cell.size, reported.dtype)
    totals[reported["bucket"]] = reported
    counts, sums = totals["counts"], totals["sums"]

    # The pairs of a right answer in one bucket with a wrong one in another.
    cut = np.flatnonzero(np.diff(buckets.first_of_cell)[cell] > 1)
    below = _below(counts[cut].astype(np.float64), cell[cut], buckets.highest[cut])
    across = 2 * counts[cut][..., 1] * below[..., 0]
    sums[cut, :, AUC] += across[..., -1]
    sums[cut, :, AUC_WITHIN_FOLD] += across[..., :-1].sum(axis=-1)
    below_index = np.zeros(cell.size, np.int64)
    below_index[cut] = 1 + np.arange(cut.size)

    # From buckets to strata. Every model has the same counts.
    n_ranges = counts.shape[1]
    sums = np.add.reduceat(sums, first).reshape(-1, n_models, n_ranges, N_METRICS).swapaxes(1, 2)
    sums = sums.reshape(-1, n_models, N_METRICS)
    sums[..., [AUC, AUC_WITHIN_FOLD]] /= 2
    of_first_model = cell % n_models == 0
    starts = np.flatnonzero(run_starts(cell[of_first_model]))
    counts = np.add.reduceat(counts[of_first_model].astype(np.float64), starts).reshape(-1, *counts.shape[2:])
    pairs, responses = counts.prod(axis=2), counts[:, -1].sum(axis=1)
    sizes = np.repeat(responses[:, None], N_METRICS, axis=1)
    sizes[:, AUC], sizes[:, AUC_WITHIN_FOLD] = pairs[:, -1], pairs[:, :-1].sum(axis=1)
    with np.errstate(invalid="ignore"):
        value = sums / sizes[:, None]
    value[..., RMSE] = np.sqrt(value[..., BRIER])
    return Ranking(
        below_index=below_index,
        below=np.concatenate([np.zeros((1, *below.shape[1:])), below]),
        counts=counts,
        scale=np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0),
        value=value,
    )


def _below(counts: Array, cell: Index, highest: Array) -> Array:
    """For buckets in order: the counts of the lower buckets of each one's cell, and half of those of its siblings."""
    before = np.concatenate([np.zeros((1, *counts.shape[1:])), np.cumsum(counts, axis=0)])
    family = np.cumsum(run_starts(cell, highest))
    first_sibling, after_siblings = (np.searchsorted(family, family, side) for side in ("left", "right"))
    return np.asarray(
        (before[first_sibling] + before[after_siblings] - counts) / 2 - before[np.searchsorted(cell, cell)]
    )
