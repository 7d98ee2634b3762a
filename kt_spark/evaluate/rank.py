"""Ranking predictions, which gives the exact value of every metric in every stratum.

In: the rows of some buckets. Out: each row with its place among the rows that have the other answer, and each
bucket's totals. The driver then adds the totals up. A bucket's p all lie above those of the bucket before, so a right
answer outranks every wrong one in a lower bucket, and no task needs a whole stratum.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kt_core.jit.kernel import kernel
from kt_core.ranges import parse_range
from kt_spark.engine.exchange import Records, take
from kt_spark.evaluate.buckets import ROW, Buckets
from kt_spark.evaluate.metrics import AUC, AUC_WITHIN_FOLD, BRIER, MEANS, N_METRICS, RMSE, mean_terms

Array = NDArray[Any]

# A row has two places: among all the rows with the other answer, and among those of its own fold.
POOLED, IN_FOLD = 0, 1


def ranges_of_opportunities(ranges: Sequence[str]) -> Array:
    """(opportunity, k): the ranges that each opportunity lies in, then -1. The last row serves all later ones."""
    limits = [parse_range(label) for label in ranges]
    last = int(max(end for pair in limits for end in pair if end < np.inf)) + 1
    lists = [[r for r, (low, high) in enumerate(limits) if low <= n <= high] for n in range(last + 1)]
    width = max(map(len, lists))
    return np.array([found + [-1] * (width - len(found)) for found in lists], dtype=np.int64)


def ranked_type(ranges_of: Array) -> np.dtype:
    return np.dtype([("row", ROW), ("places", "u4", (ranges_of.shape[1], 2))])


def totals_type(n_ranges: int, n_folds: int) -> np.dtype:
    return np.dtype([("bucket", "i8"), ("counts", "i4", (n_ranges, n_folds, 2)), ("sums", "f8", (n_ranges, N_METRICS))])


def rank(records: Records, ranges_of: Array, of_totals: np.dtype) -> tuple[Records, Records]:
    """The rows with their places, and the totals of each bucket that they lie in."""
    # Probabilities sort as their bits do. With the answer as last key, sums do not depend on arrival order.
    order = np.argsort(records["p"].view(np.int64) * 2 + records["correct"])
    bucket = (records["bucket"] - records["bucket"].min()).take(order)
    order = order.take(np.argsort(bucket.astype(np.min_scalar_type(bucket.max())), kind="stable"))
    ranked = np.zeros(records.size, ranked_type(ranges_of))
    ranked["row"] = rows = take(records, order)
    present = rows["bucket"][np.flatnonzero(np.diff(rows["bucket"], prepend=-1))]
    totals = np.zeros(present.size, of_totals)
    totals["bucket"] = present
    _place_rows(rows, ranges_of, ranked["places"], totals["counts"], totals["sums"])
    return ranked, totals


@kernel
def _place_rows(rows: Array, ranges_of: Array, places: Array, counts: Array, sums: Array) -> None:
    """Place each row among the rows with the other answer, in its bucket and in each of its ranges.

    rows      : sorted by bucket, then p
    ranges_of : from `ranges_of_opportunities`
    places    : out (row, k, POOLED or IN_FOLD): twice the other rows below it, with ties counting half
    counts    : out (bucket, range, fold, answer)
    sums      : out (bucket, range, metric): twice the concordant pairs for AUCs, and the sum for means
    """
    pooled = np.zeros((counts.shape[1], 2), np.int64)
    bucket, start = -1, 0
    while start < rows.size:
        if start == 0 or rows[start].bucket != rows[start - 1].bucket:
            bucket += 1
            pooled[:] = 0
        end = start + 1
        while end < rows.size and rows[end].p == rows[start].p and rows[end].bucket == rows[start].bucket:
            end += 1
        # The count before these ties are added, plus the count after, is twice the count with ties as half.
        for sweep in range(3):
            for t in range(start, end):
                y, fold, opportunity = rows[t].correct, rows[t].fold, rows[t].opportunity
                if sweep == 1:
                    terms = mean_terms(rows[t].p, y)
                    for k in range(ranges_of.shape[1]):
                        r = ranges_of[opportunity, k]
                        if r < 0:
                            break
                        pooled[r, y] += 1
                        counts[bucket, r, fold, y] += 1
                        for i in range(len(MEANS)):
                            sums[bucket, r, MEANS[i]] += terms[i]
                    continue
                for k in range(ranges_of.shape[1]):
                    r = ranges_of[opportunity, k]
                    if r < 0:
                        break
                    everywhere, in_fold = pooled[r, 1 - y], counts[bucket, r, fold, 1 - y]
                    places[t, k, POOLED] += everywhere
                    places[t, k, IN_FOLD] += in_fold
                    sums[bucket, r, AUC] += y * everywhere
                    sums[bucket, r, AUC_WITHIN_FOLD] += y * in_fold
        start = end


class Ranking(NamedTuple):
    """What the totals of all buckets show. Stratum s is unit * n_ranges + range."""

    ranges_of: Array
    unit: Array  # (bucket,)
    model: Array  # (bucket,)
    below_index: Array  # (bucket,): its place in `below`.
    below: Array  # (place, range, fold + 1, answer): responses in lower buckets. The last fold is all folds.
    counts: Array  # (stratum, fold + 1, answer)
    scale: Array  # (stratum, metric): one over the pairs or responses that the metric is a mean of; or 0.
    value: Array  # (stratum, model, metric); NaN where undefined.

    @property
    def answers(self) -> Array:
        """(stratum, wrong or right)"""
        return self.counts[:, -1]


def add_up(totals: Records, buckets: Buckets, ranges_of: Array) -> Ranking:
    cell, first, n_models = buckets.cell, buckets.first_bucket[:-1], buckets.n_models
    counts = np.zeros((cell.size, *totals["counts"].shape[1:]), np.int64)
    sums = np.zeros((cell.size, *totals["sums"].shape[1:]))
    counts[totals["bucket"]], sums[totals["bucket"]] = totals["counts"], totals["sums"]
    counts = np.concatenate([counts, counts.sum(axis=2, keepdims=True)], axis=2)

    # The pairs of a right answer in one bucket with a wrong one in a lower bucket.
    before = np.cumsum(counts, axis=0) - counts
    upper = np.flatnonzero(np.arange(cell.size) != first[cell])
    below = (before[upper] - before[first[cell[upper]]]).astype(np.float64)
    across = 2 * counts[upper][..., 1] * below[..., 0]
    sums[upper, :, AUC] += across[..., -1]
    sums[upper, :, AUC_WITHIN_FOLD] += across[..., :-1].sum(axis=-1)
    below_index = np.zeros(cell.size, np.int64)
    below_index[upper] = 1 + np.arange(upper.size)

    # From buckets to strata. Every model has the same counts.
    n_ranges = counts.shape[1]
    sums = np.add.reduceat(sums, first).reshape(-1, n_models, n_ranges, N_METRICS).swapaxes(1, 2)
    sums = sums.reshape(-1, n_models, N_METRICS)
    sums[..., [AUC, AUC_WITHIN_FOLD]] /= 2
    counts = np.add.reduceat(counts, first)[::n_models].reshape(-1, *counts.shape[2:]).astype(np.float64)
    pairs, responses = counts.prod(axis=2), counts[:, -1].sum(axis=1)
    sizes = np.repeat(responses[:, None], N_METRICS, axis=1)
    sizes[:, AUC], sizes[:, AUC_WITHIN_FOLD] = pairs[:, -1], pairs[:, :-1].sum(axis=1)
    with np.errstate(invalid="ignore"):
        value = sums / sizes[:, None]
    value[..., RMSE] = np.sqrt(value[..., BRIER])
    return Ranking(
        ranges_of=ranges_of,
        unit=cell // n_models,
        model=cell % n_models,
        below_index=below_index,
        below=np.concatenate([np.zeros((1, *below.shape[1:])), below]),
        counts=counts,
        scale=np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0),
        value=value,
    )
