"""The two sweeps behind every metric: ranking predictions, and summing influences by student.

A unit is a set of responses, such as a skill's. A stratum is a unit within a range of opportunities. A
bucket is one model's predictions on a unit, or a slice of them between two values of p.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kt_core.kernel import inlined, kernel

Array = NDArray[Any]

# In the order of kt_core.schemas.METRICS.
AUC, AUC_WITHIN_FOLD, RMSE, BRIER, LOG_LOSS, ACCURACY, BASE_RATE, CALIBRATION = range(8)
N_METRICS = 8
_EPSILON = float(np.finfo(np.float64).eps)


@inlined
def _terms(p: float, y: int) -> tuple[float, float, float, float, float]:
    """One response's value for each metric that is a mean, BRIER to CALIBRATION."""
    chance = min(max(p if y else 1 - p, _EPSILON), 1 - _EPSILON)
    return (p - y) ** 2, -np.log(chance), 1.0 * ((p >= 0.5) == y), 1.0 * y, p - y


@kernel
def rank(rows: Array, ranges_of: Array, places: Array, counts: Array, sums: Array) -> None:
    """Place each row among the rows with the other answer, in its bucket and in each of its ranges.

    rows      : sorted by bucket, then p
    ranges_of : (opportunity class, k), the ranges that a class lies in, padded with -1
    places    : out (row, k, 2): twice the other rows below it, ties counting half; pooled, and in its fold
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
                terms = _terms(rows[t].p, y) if sweep == 1 else (0.0, 0.0, 0.0, 0.0, 0.0)
                for k in range(ranges_of.shape[1]):
                    r = ranges_of[opportunity, k]
                    if r < 0:
                        break
                    if sweep == 1:
                        pooled[r, y] += 1
                        counts[bucket, r, fold, y] += 1
                        for i in range(5):
                            sums[bucket, r, BRIER + i] += terms[i]
                        continue
                    everywhere, in_fold = pooled[r, 1 - y], counts[bucket, r, fold, 1 - y]
                    places[t, k, 0] += everywhere
                    places[t, k, 1] += in_fold
                    sums[bucket, r, AUC] += y * everywhere
                    sums[bucket, r, AUC_WITHIN_FOLD] += y * in_fold
        start = end


class Known(NamedTuple):
    """What the ranking found, and the figures to derive. Stratum s is unit * n_ranges + range."""

    ranges_of: Array
    unit: Array  # (bucket,)
    model: Array  # (bucket,)
    below_row: Array  # (bucket,): its row of `below`.
    below: Array  # (row, range, fold + 1, answer): responses in lower buckets. The last fold is all folds.
    counts: Array  # (stratum, fold + 1, answer)
    scale: Array  # (stratum, 3): one over the pairs, the pairs within folds, and the responses; or 0.
    value: Array  # (stratum, model, metric); 0 where undefined.
    # Stratum s adds weights[e] (metric,) of itself to figure[e], for e in first_entry[s]:first_entry[s + 1].
    first_entry: Array
    figure: Array
    weights: Array


@kernel
def add_influences(rows: Array, places: Array, known: Known, products: Array, students: Array) -> None:
    """Sum each student's influences on each stratum and derived figure, and add up their products.

    rows     : sorted by student, then bucket
    products : in and out (stratum or figure, pair of models i >= j, metric)
    students : in and out (stratum or figure,)
    """
    ranges_of, below, counts, scale, value = (
        known.ranges_of,
        known.below,
        known.counts,
        known.scale,
        known.value,
    )
    first_entry, figure, weights = known.first_entry, known.figure, known.weights
    n_strata, n_models, _ = value.shape
    n_ranges, all_folds = below.shape[1], below.shape[2] - 1
    # Slots for one unit's ranges, then one for each derived figure.
    influence = np.zeros((n_ranges + students.size - n_strata, n_models, N_METRICS))
    is_open = np.zeros(influence.shape[0], np.bool_)
    open_figures, n_open = np.empty(influence.shape[0], np.int64), 0
    for t in range(rows.size):
        bucket, p, y, fold = rows[t].bucket, rows[t].p, rows[t].correct, rows[t].fold
        unit, m, lower = known.unit[bucket], known.model[bucket], known.below_row[bucket]
        terms = _terms(p, y)
        for k in range(ranges_of.shape[1]):
            r = ranges_of[rows[t].opportunity, k]
            if r < 0:
                break
            s = unit * n_ranges + r
            is_open[r] = True
            for auc in (AUC, AUC_WITHIN_FOLD):
                f = fold if auc == AUC_WITHIN_FOLD else all_folds
                others, under = counts[s, f, 1 - y], places[t, k, auc] / 2 + below[lower, r, f, 1 - y]
                concordant = under if y else others - under
                influence[r, m, auc] += (concordant - value[s, m, auc] * others) * scale[s, auc]
            for i in range(5):
                influence[r, m, BRIER + i] += (terms[i] - value[s, m, BRIER + i]) * scale[s, 2]

        student_ends = t + 1 == rows.size or rows[t + 1].student != rows[t].student
        if student_ends or known.unit[rows[t + 1].bucket] != unit:
            for r in range(n_ranges):
                if not is_open[r]:
                    continue
                s = unit * n_ranges + r
                for i in range(n_models):
                    influence[r, i, RMSE] = influence[r, i, BRIER] / max(2 * value[s, i, RMSE], _EPSILON)
                for e in range(first_entry[s], first_entry[s + 1]):
                    slot = n_ranges + figure[e]
                    if not is_open[slot]:
                        is_open[slot], open_figures[n_open] = True, slot
                        n_open += 1
                    for i in range(n_models):
                        for q in range(N_METRICS):
                            influence[slot, i, q] += weights[e, q] * influence[r, i, q]
                _close(influence, is_open, r, products, students, s)
        if student_ends:
            for i in range(n_open):
                slot = open_figures[i]
                _close(influence, is_open, slot, products, students, n_strata + slot - n_ranges)
            n_open = 0


@inlined
def _close(influence: Array, is_open: Array, slot: int, products: Array, students: Array, row: int) -> None:
    pair = 0
    for i in range(influence.shape[1]):
        for j in range(i + 1):
            for q in range(N_METRICS):
                products[row, pair, q] += influence[slot, i, q] * influence[slot, j, q]
            pair += 1
    for i in range(influence.shape[1]):
        for q in range(N_METRICS):
            influence[slot, i, q] = 0
    is_open[slot] = False
    students[row] += 1
