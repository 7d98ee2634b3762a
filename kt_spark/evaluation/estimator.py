"""Exact metrics for every stratum, and their covariances between models, clustered by student.

Predictions are shuffled three times. By student, to line the models up; by bucket, to be ranked, which gives
every point estimate; and by student again, to sum each one's influences.
Influences add, so the last pass also serves any figure that is a mean of strata, or a difference of two means.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pyspark import SparkContext

from kt_core.errors import ColdstartError
from kt_core.ranges import parse_range
from kt_spark.evaluation import kernels
from kt_spark.evaluation.buckets import ROW, SAMPLES_PER_BUCKET, Buckets, plan_buckets
from kt_spark.evaluation.estimates import Estimates, conclude, derive
from kt_spark.evaluation.kernels import AUC, AUC_WITHIN_FOLD, BRIER, N_METRICS, RMSE
from kt_spark.evaluation.students import Rows, by_student, record_type, side_by_side
from kt_spark.evaluation.units import Design, Predictions, pieces_of, survey
from kt_spark.exchange import TO_DRIVER, Exchange, Parcel, destinations_for, join_records, split_records, take

Array = NDArray[Any]

BUCKET_ROWS = 500_000
_BYTES_TO_DRIVER = 1 << 30


class Estimator:
    """Made in two steps, since the figures to derive depend on `units`."""

    def __init__(self, context: SparkContext, sides: Sequence[Predictions], design: Design, bucket_rows: int) -> None:
        self._context, self._design, self._bucket_rows = context, design, bucket_rows
        self._pieces = pieces_of(context, sides)
        self.units, sample = survey(self._pieces, design, SAMPLES_PER_BUCKET / bucket_rows)
        self._buckets = plan_buckets(self.units, sample, len(design.models), bucket_rows, context.defaultParallelism)

    def estimate(
        self, ranges: Sequence[str], members: pd.DataFrame, summarise: Callable[[Rows, Rows], Any] | None = None
    ) -> tuple[Estimates, list[Any]]:
        """The estimates, and what `summarise` made of each block of students.

        `members` defines the derived figures, in columns figure (from 0), sign, stratum and partner. A figure is
        the mean of its strata with sign 1, less the mean of any with sign -1. A mean is over the strata where the
        metric is defined, both in the stratum and in its partner. Most strata are their own partners.
        """
        design, buckets, ranges_of = self._design, self._buckets, _ranges_of_classes(ranges)
        n_predictions = self.units.loc[self.units["kind"] == "overall", "predictions"].sum()
        destinations = destinations_for(self._context, n_predictions, 2 * self._bucket_rows)
        students = by_student(self._pieces, design, self.units["key"].to_numpy(), destinations)

        def to_buckets(number: int, blocks: list[bytes]) -> Iterator[Parcel | ColdstartError]:
            try:
                rows = side_by_side(join_records(blocks, record_type(design)), len(design.models))
            except ColdstartError as error:
                yield error
                return
            if rows[0].fold.size:
                yield from buckets.send(*rows, len(ranges_of) - 1)
                yield TO_DRIVER, (number, int(rows[0].fold.max()) + 1, summarise and summarise(*rows))

        in_buckets = Exchange(students.map(to_buckets), buckets.n_destinations)
        reports = sorted(in_buckets.reports(), key=lambda report: report[0])
        if not reports:
            raise ColdstartError("No response has a prediction from every model, so there is nothing to compare.")
        counts = ("counts", "i4", (len(ranges), max(report[1] for report in reports), 2))
        totals_type = np.dtype([("bucket", "i8"), counts, ("sums", "f8", (len(ranges), N_METRICS))])
        ranked_type = np.dtype([("row", ROW), ("places", "u4", (ranges_of.shape[1], 2))])

        def to_students(_: int, blocks: list[bytes]) -> Iterator[Parcel]:
            ranked, totals = _rank(join_records(blocks, ROW), ranges_of, ranked_type, totals_type)
            yield TO_DRIVER, totals.tobytes()
            yield from split_records(ranked, ranked["row"]["student"] % np.uint64(buckets.n_destinations))

        ranked = Exchange(in_buckets.map(to_students), buckets.n_destinations)
        known, value = _summarise(join_records(ranked.reports(), totals_type), buckets, ranges_of, members)
        products, n_students = _sum_influences(self._context, ranked, ranked_type, known, len(value))
        return conclude(value, products, n_students, known.counts[:, -1], members), [report[2] for report in reports]


def _ranges_of_classes(ranges: Sequence[str]) -> Array:
    """(opportunity, k): the ranges that each opportunity lies in. The last row serves all later ones."""
    limits = [parse_range(label) for label in ranges]
    last_class = int(max(end for pair in limits for end in pair if end < np.inf)) + 1
    lists = [[r for r, (low, high) in enumerate(limits) if low <= n <= high] for n in range(last_class + 1)]
    width = max(map(len, lists))
    return np.array([found + [-1] * (width - len(found)) for found in lists], dtype=np.int64)


def _rank(records: Array, ranges_of: Array, ranked_type: np.dtype, totals_type: np.dtype) -> tuple[Array, Array]:
    # Probabilities sort as their bits do. With the answer as last key, sums do not depend on arrival order.
    order = np.argsort(records["p"].view(np.int64) * 2 + records["correct"])
    bucket = (records["bucket"] - records["bucket"].min()).take(order)
    order = order.take(np.argsort(bucket.astype(np.min_scalar_type(bucket.max())), kind="stable"))
    ranked = np.zeros(records.size, ranked_type)
    ranked["row"] = rows = take(records, order)
    present = rows["bucket"][np.flatnonzero(np.diff(rows["bucket"], prepend=-1))]
    totals = np.zeros(present.size, totals_type)
    totals["bucket"] = present
    kernels.rank(rows, ranges_of, ranked["places"], totals["counts"], totals["sums"])
    return ranked, totals


def _summarise(totals: Array, buckets: Buckets, ranges_of: Array, members: pd.DataFrame) -> tuple[kernels.Known, Array]:
    """What the second pass needs, and the value of every stratum and figure."""
    cell, first, n_models = buckets.cell, buckets.first_bucket[:-1], buckets.n_models
    counts = np.zeros((cell.size, *totals["counts"].shape[1:]), np.int64)
    sums = np.zeros((cell.size, *totals["sums"].shape[1:]))
    counts[totals["bucket"]], sums[totals["bucket"]] = totals["counts"], totals["sums"]
    counts = np.concatenate([counts, counts.sum(axis=2, keepdims=True)], axis=2)
    before = np.cumsum(counts, axis=0) - counts
    upper = np.flatnonzero(np.arange(cell.size) != first[cell])
    below = (before[upper] - before[first[cell[upper]]]).astype(np.float64)
    # A right answer outranks every wrong one in a lower bucket.
    across = 2 * counts[upper][..., 1] * below[..., 0]
    sums[upper, :, AUC] += across[..., -1]
    sums[upper, :, AUC_WITHIN_FOLD] += across[..., :-1].sum(axis=-1)

    n_ranges = counts.shape[1]
    sums = np.add.reduceat(sums, first).reshape(-1, n_models, n_ranges, N_METRICS).swapaxes(1, 2)
    counts = np.add.reduceat(counts, first)[::n_models].reshape(-1, *counts.shape[2:]).astype(np.float64)
    pairs = counts.prod(axis=2)
    sizes = np.stack([pairs[:, -1], pairs[:, :-1].sum(axis=1), counts[:, -1].sum(axis=1)], axis=1)
    divisor = np.concatenate([2 * sizes[:, :2], np.repeat(sizes[:, 2:], N_METRICS - 2, axis=1)], axis=1)
    with np.errstate(invalid="ignore"):
        value = sums.reshape(-1, n_models, N_METRICS) / divisor[:, None]
    value[..., RMSE] = np.sqrt(value[..., BRIER])

    members = members.sort_values("stratum", kind="stable")
    stratum = members["stratum"].to_numpy(np.int64)
    derived, weights = derive(value, members)
    below_row = np.zeros(cell.size, np.int64)
    below_row[upper] = 1 + np.arange(upper.size)
    known = kernels.Known(
        ranges_of=ranges_of,
        unit=cell // n_models,
        model=cell % n_models,
        below_row=below_row,
        below=np.concatenate([np.zeros((1, *below.shape[1:])), below]),
        counts=counts,
        scale=np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0),
        value=np.ascontiguousarray(np.nan_to_num(value)),
        first_entry=np.searchsorted(stratum, np.arange(len(value) + 1)),
        figure=members["figure"].to_numpy(np.int64, copy=True),
        weights=weights,
    )
    return known, np.concatenate([value, derived])


def _sum_influences(
    context: SparkContext, ranked: Exchange, ranked_type: np.dtype, known: kernels.Known, n_rows: int
) -> tuple[Array, Array]:
    n_models = known.value.shape[1]
    shape = (n_rows, n_models * (n_models + 1) // 2, N_METRICS)

    def add(destinations: Iterator[list[bytes]]) -> tuple[Array, Array]:
        products, students = np.zeros(shape), np.zeros(n_rows, np.int64)
        for blocks in destinations:
            records = join_records(blocks, ranked_type)
            student = pd.factorize(records["row"]["student"], sort=True)[0]
            records = take(records, np.argsort(student << 32 | records["row"]["bucket"], kind="stable"))
            kernels.add_influences(records["row"], records["places"], known, products, students)
        return products, students

    # Every task sends the driver a full set of sums, so there are few tasks.
    tasks = max(2, min(context.defaultParallelism, _BYTES_TO_DRIVER // (8 * int(np.prod(shape)))))
    products, students = zip(*ranked.fold(add, tasks), strict=True)
    return reduce(np.add, products), reduce(np.add, students)
