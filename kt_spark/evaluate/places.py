"""The kernel of `rank`: one sweep up each sorted bucket, which keeps count of the answers in every range at once."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kt_core.grouping import Index
from kt_core.jit.kernel import kernel
from kt_core.jit.simd import LANES, load, prefetch, store
from kt_spark.evaluate.metrics import AUC, AUC_WITHIN_FOLD, MEANS, mean_terms
from kt_spark.evaluate.spans import IN_FOLD, POOLED, Spans

Array = NDArray[Any]

_ROWS_AHEAD = 12


@kernel
def place_rows(
    rows: Array, starts: Index, first_place: Array, spans: Spans, places: Array, counts: Array, sums: Array
) -> None:
    """Place each row among the rows with the other answer, in its bucket and in each of its ranges.

    rows        : sorted by bucket, then p; the b-th bucket has rows[starts[b]:starts[b + 1]]
    first_place : (row,): where its k places begin
    places      : out (place, POOLED or IN_FOLD): twice the other rows below it, with ties counting half
    counts      : out (bucket, range, fold, answer)
    sums        : out (bucket, range, metric): twice the concordant pairs for AUCs, and the sum for means
    """
    _, n_ranges_of, ranges_of, is_inside, n_ranges, _ = spans
    width, all_folds = is_inside.shape[1], counts.shape[2] - 1
    so_far = np.empty((2 * counts.shape[2], width), np.uint32)  # (2 * fold + answer, range): twice the rows.
    terms_by_span, concordant = np.empty((n_ranges_of.size, len(MEANS))), np.empty((n_ranges, 2), np.int64)

    def count(t: int, times: int) -> None:
        own, pooled = rows[t].twice_fold_plus_answer, 2 * all_folds + (rows[t].twice_fold_plus_answer & 1)
        for lane in range(0, width, LANES):
            step = times * load(is_inside, rows[t].span * width + lane)
            store(so_far, own * width + lane, load(so_far, own * width + lane) + step)
            store(so_far, pooled * width + lane, load(so_far, pooled * width + lane) + step)

    for b in range(starts.size - 1):
        so_far[:], terms_by_span[:], concordant[:] = 0, 0, 0
        start = starts[b]
        while start < starts[b + 1]:
            end, p = start + 1, rows[start].p
            while end < starts[b + 1] and rows[end].p == p:
                end += 1
            # Rows that tie are counted once before they are placed, and once after, so they count half.
            are_ties = end - start > 1
            if are_ties:
                for t in range(start, end):
                    count(t, 1)
            for t in range(start, end):
                span, y, place = rows[t].span, rows[t].twice_fold_plus_answer & 1, first_place[t]
                # Sorted rows have their places anywhere, and waiting for memory would take most of the time.
                ahead = 2 * first_place[min(t + _ROWS_AHEAD, rows.size - 1)]
                prefetch(places, ahead)
                prefetch(places, ahead + 2 * LANES)
                others, others_in_fold = np.uint8(2 * all_folds + 1 - y), rows[t].twice_fold_plus_answer ^ 1
                for k in range(n_ranges_of[span]):
                    r = ranges_of[span, k]
                    pooled, in_fold = so_far[others, r], so_far[others_in_fold, r]
                    places[place + k, POOLED], places[place + k, IN_FOLD] = pooled, in_fold
                    concordant[r, POOLED] += y * pooled
                    concordant[r, IN_FOLD] += y * in_fold
                terms = mean_terms(p, y)
                for i in range(len(MEANS)):
                    terms_by_span[span, i] += terms[i]
            for t in range(start, end):
                count(t, 1 if are_ties else 2)
            start = end
        for r in range(n_ranges):
            sums[b, r, AUC], sums[b, r, AUC_WITHIN_FOLD] = concordant[r, POOLED], concordant[r, IN_FOLD]
            for own in range(len(so_far)):
                counts[b, r, own // 2, own % 2] = so_far[own, r] // 2
        for span in range(n_ranges_of.size):
            for k in range(n_ranges_of[span]):
                for i in range(len(MEANS)):
                    sums[b, ranges_of[span, k], MEANS[i]] += terms_by_span[span, i]
