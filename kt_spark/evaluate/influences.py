"""Summing influences by student, which gives the variance of every estimate and its covariance between models.

A response's influence is how far it moves an estimate: for a mean, `(x - mean) / n`. A student's responses are not
independent, so theirs are summed first. In: the ranked rows, shuffled by student. Out: for each estimate and pair of
models, the sum over students of the product of their two influences.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kt_core.jit.kernel import inlined, kernel
from kt_core.keys import pair_key
from kt_spark.engine.exchange import Exchange, join_records, take
from kt_spark.evaluate.metrics import AUC, AUC_WITHIN_FOLD, BRIER, EPSILON, MEANS, N_METRICS, RMSE, mean_terms
from kt_spark.evaluate.rank import IN_FOLD, POOLED, Ranking, ranked_type

Array = NDArray[Any]

_BYTES_TO_DRIVER = 1 << 30


class _Shares(NamedTuple):
    """Stratum s adds weights[e] (metric,) of itself to the estimate derived[e], for e in first_entry[s]:[s + 1]."""

    first_entry: Array
    derived: Array
    weights: Array


def sum_influences(
    ranked: Exchange, ranking: Ranking, members: pd.DataFrame, weights: Array, n_estimates: int, cores: int
) -> tuple[Array, Array]:
    """The products (estimate, pair of models, metric), and each estimate's students. Strata come first.

    `members` must be sorted by stratum, and `weights` is (member, metric).
    """
    n_strata, n_models, _ = ranking.value.shape
    first_entry = np.searchsorted(members["stratum"].to_numpy(np.int64), np.arange(n_strata + 1))
    shares = _Shares(first_entry, members["derived"].to_numpy(np.int64, copy=True), weights)
    ranking = ranking._replace(value=np.ascontiguousarray(np.nan_to_num(ranking.value)))
    shape = (n_estimates, n_models * (n_models + 1) // 2, N_METRICS)

    def add(destinations: Iterator[list[bytes]]) -> tuple[Array, Array]:
        products, students = np.zeros(shape), np.zeros(n_estimates, np.int64)
        for parts in destinations:
            records = join_records(parts, ranked_type(ranking.ranges_of))
            student = pd.factorize(records["row"]["student"], sort=True)[0]
            records = take(records, np.argsort(pair_key(student, records["row"]["bucket"]), kind="stable"))
            _add_influences(records["row"], records["places"], ranking, shares, products, students)
        return products, students

    # Every task sends the driver a full set of sums, so there are few tasks.
    n_tasks = max(2, min(cores, _BYTES_TO_DRIVER // (8 * int(np.prod(shape)))))
    products, students = zip(*ranked.accumulate(add, n_tasks), strict=True)
    return reduce(np.add, products), reduce(np.add, students)


@kernel
def _add_influences(
    rows: Array, places: Array, ranking: Ranking, shares: _Shares, products: Array, students: Array
) -> None:
    """Sum each student's influences on each stratum and derived estimate, and add up their products.

    rows     : sorted by student, then bucket
    products : in and out (stratum or derived estimate, pair of models i >= j, metric)
    students : in and out (stratum or derived estimate,)
    """
    ranges_of, below, counts = ranking.ranges_of, ranking.below, ranking.counts
    scale, value = ranking.scale, ranking.value
    first_entry, derived, weights = shares.first_entry, shares.derived, shares.weights
    n_strata, n_models, _ = value.shape
    n_ranges, all_folds = below.shape[1], below.shape[2] - 1
    # Slots for one unit's ranges, then one for each derived estimate.
    influence = np.zeros((n_ranges + students.size - n_strata, n_models, N_METRICS))
    is_open = np.zeros(influence.shape[0], np.bool_)
    open_derived, n_open = np.empty(influence.shape[0], np.int64), 0
    for t in range(rows.size):
        bucket, p, y, fold = rows[t].bucket, rows[t].p, rows[t].correct, rows[t].fold
        unit, m, lower = ranking.unit[bucket], ranking.model[bucket], ranking.below_index[bucket]
        terms = mean_terms(p, y)
        for k in range(ranges_of.shape[1]):
            r = ranges_of[rows[t].opportunity, k]
            if r < 0:
                break
            s = unit * n_ranges + r
            is_open[r] = True
            for place in (POOLED, IN_FOLD):
                auc = AUC if place == POOLED else AUC_WITHIN_FOLD
                f = all_folds if place == POOLED else fold
                others, under = counts[s, f, 1 - y], places[t, k, place] / 2 + below[lower, r, f, 1 - y]
                concordant = under if y else others - under
                influence[r, m, auc] += (concordant - value[s, m, auc] * others) * scale[s, auc]
            for i in range(len(MEANS)):
                influence[r, m, MEANS[i]] += (terms[i] - value[s, m, MEANS[i]]) * scale[s, MEANS[i]]

        student_ends = t + 1 == rows.size or rows[t + 1].student != rows[t].student
        if student_ends or ranking.unit[rows[t + 1].bucket] != unit:
            for r in range(n_ranges):
                if not is_open[r]:
                    continue
                s = unit * n_ranges + r
                for i in range(n_models):
                    influence[r, i, RMSE] = influence[r, i, BRIER] / max(2 * value[s, i, RMSE], EPSILON)
                for e in range(first_entry[s], first_entry[s + 1]):
                    slot = n_ranges + derived[e]
                    if not is_open[slot]:
                        is_open[slot], open_derived[n_open] = True, slot
                        n_open += 1
                    for i in range(n_models):
                        for q in range(N_METRICS):
                            influence[slot, i, q] += weights[e, q] * influence[r, i, q]
                _close(influence, is_open, r, products, students, s)
        if student_ends:
            for i in range(n_open):
                slot = open_derived[i]
                _close(influence, is_open, slot, products, students, n_strata + slot - n_ranges)
            n_open = 0


@inlined
def _close(influence: Array, is_open: Array, slot: int, products: Array, students: Array, estimate: int) -> None:
    """The student is done with this slot: add the products of their influences to `estimate`, and clear it."""
    pair = 0
    for i in range(influence.shape[1]):
        for j in range(i + 1):
            for q in range(N_METRICS):
                products[estimate, pair, q] += influence[slot, i, q] * influence[slot, j, q]
            pair += 1
    for i in range(influence.shape[1]):
        for q in range(N_METRICS):
            influence[slot, i, q] = 0
    is_open[slot] = False
    students[estimate] += 1
