"""Summing influences by student, which gives the variance of every estimate and its covariance between models.

A response's influence is how far it moves an estimate: for a mean, `(x - mean) / n`. A student's responses are not
independent, so theirs are summed first. In: a block's rows, and the places that came back for them. Out: for each
estimate and pair of models, the sum over students of the product of their two influences. Under a split by a column,
a whole cluster takes the place of a student.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kt_core.grouping import Index
from kt_core.jit.kernel import inlined, kernel
from kt_spark.evaluate.buckets import Buckets, locate
from kt_spark.evaluate.intervals import MIN_STUDENTS
from kt_spark.evaluate.line_up import Members
from kt_spark.evaluate.metrics import AUC, AUC_WITHIN_FOLD, BRIER, EPSILON, MEANS, N_METRICS, RMSE, mean_terms
from kt_spark.evaluate.rank import Ranking
from kt_spark.evaluate.spans import IN_FOLD, POOLED, Spans

Array = NDArray[Any]

# Most estimates of a log with many skills are too small for an interval. They share this slot, which stays zero.
_NO_SLOT = 0
# For each estimate: its clusters, the sum of the squares of their responses, and its students if those are others.
CLUSTERS, SQUARES, STUDENTS = range(3)


class Wanted(NamedTuple):
    """The estimates whose influences are summed. Strata come first, and then the derived estimates."""

    slot: Index  # (estimate,): its place among the products.
    # Stratum s adds weights[e] (metric,) of itself to the estimate derived[e], for e in first_entry[s]:[s + 1].
    first_entry: Index
    derived: Index
    weights: Array

    @classmethod
    def of(cls, ranking: Ranking, members: pd.DataFrame, weights: Array) -> Wanted:
        """`members` must be sorted by stratum, and `weights` is (member, metric)."""
        stratum, derived = (members[name].to_numpy(np.int64, copy=True) for name in ("stratum", "derived"))
        responses = ranking.answers.sum(axis=1)
        is_large = np.concatenate([responses, np.bincount(derived, responses[stratum])]) >= MIN_STUDENTS
        first_entry = np.searchsorted(stratum, np.arange(responses.size + 1))
        return cls(np.where(is_large, np.cumsum(is_large), _NO_SLOT), first_entry, derived, weights)

    def shape_of_products(self, n_models: int) -> tuple[int, int, int]:
        """(slot, pair of models i >= j, metric)"""
        return int(self.slot.max()) + 1, n_models * (n_models + 1) // 2, N_METRICS


class Influences:
    """One task's sums, over the blocks that it is given."""

    def __init__(self, buckets: Buckets, spans: Spans, ranking: Ranking, wanted: Wanted) -> None:
        self._buckets, self._spans, self._wanted = buckets, spans, wanted
        self._ranking = ranking._replace(value=np.ascontiguousarray(np.nan_to_num(ranking.value)))
        self.products = np.zeros(wanted.shape_of_products(buckets.n_models))
        self.sizes = np.zeros((3, wanted.slot.size))  # By CLUSTERS, SQUARES and STUDENTS.

    def add(self, block: int, kinds: Iterable[Members], returned: dict[int, Array]) -> None:
        """`returned` has the places from each destination. The rows are walked in the order that they were sent in."""
        buckets, sizes = self._buckets, np.array([len(own) for own in returned.values()])
        places = np.concatenate(list(returned.values()))
        next_place = np.zeros(buckets.n_destinations, np.int64)
        next_place[list(returned)] = np.cumsum(sizes) - sizes
        for members in kinds:
            returns = _Returns(locate(members, buckets, block), buckets.destination, next_place, places)
            _add_influences(members, returns, self._spans, self._ranking, self._wanted, self.products, self.sizes)
        assert (next_place[list(returned)] == np.cumsum(sizes)).all(), "A block was not read as it had been before."

    def count_students(self, kinds: Iterable[Members]) -> None:
        """For members that have students as their clusters. It is the same walk, with no models."""
        ranking, sizes = self._ranking._replace(value=self._ranking.value[:, :0].copy()), np.zeros_like(self.sizes)
        no_index = np.empty(0, np.int64)
        nothing = _Returns(np.empty((0, 0), np.int32), no_index, no_index, np.empty((0, 2), np.uint32))
        for members in kinds:
            _add_influences(members, nothing, self._spans, ranking, self._wanted, self.products, sizes)
        self.sizes[STUDENTS] += sizes[CLUSTERS]


class _Returns(NamedTuple):
    """The places that came back to a block, and how to find those of each prediction."""

    bucket: Array  # (member, model)
    destination: Index  # (bucket,)
    next_place: Index  # (destination,): in and out.
    places: Array


@kernel
def _add_influences(
    members: Members,
    returns: _Returns,
    spans: Spans,
    ranking: Ranking,
    wanted: Wanted,
    products: Array,
    sizes: Array,
) -> None:
    """Sum each student's influences on each stratum and derived estimate, and add up their products."""
    rows, student, unit, span_of, fold_of, correct, p = members
    bucket_of, destination_of, next_place, places = returns
    below_index, below, counts, scale, value = ranking
    slot_of, first_entry, derived, weights = wanted
    n_ranges_of, ranges_of, n_ranges = spans.n_ranges_of, spans.ranges_of, spans.n_ranges
    n_strata, n_models, _ = value.shape
    all_folds = counts.shape[1] - 1
    # The student's influences: on the ranges of one unit, and then on each derived estimate.
    influence = np.zeros((n_ranges + slot_of.size - n_strata, n_models, N_METRICS))
    # The student's responses in each of those; and for a range, the pairs that they are in.
    responses, pairs = np.zeros(len(influence)), np.zeros((n_ranges, 2))
    # The derived estimates that the student has moved so far: as flags, and as a list.
    is_open, open_derived, n_open = np.zeros(len(influence), np.bool_), np.empty(len(influence), np.int64), 0
    for t, row in enumerate(rows):
        span, fold, y, first_stratum = span_of[row], fold_of[row], int(correct[row]), unit[row] * n_ranges
        for k in range(n_ranges_of[span]):
            r = ranges_of[span, k]
            responses[r] += 1
            pairs[r, POOLED] += counts[first_stratum + r, all_folds, 1 - y]
            pairs[r, IN_FOLD] += counts[first_stratum + r, fold, 1 - y]
        for m in range(n_models):
            destination, lower = destination_of[bucket_of[t, m]], below_index[bucket_of[t, m]]
            place, terms = next_place[destination], mean_terms(p[m, row], y)
            next_place[destination] += n_ranges_of[span]
            for k in range(n_ranges_of[span]):
                r = ranges_of[span, k]
                for among, f, auc in ((POOLED, all_folds, AUC), (IN_FOLD, np.int64(fold), AUC_WITHIN_FOLD)):
                    # A right answer is concordant with the rows under it, and a wrong one with all the others.
                    under = places[place + k, among] / 2 + below[lower, r, f, 1 - y]
                    influence[r, m, auc] += (2 * y - 1) * under + (1 - y) * counts[first_stratum + r, f, 1 - y]
                for i in range(len(MEANS)):
                    influence[r, m, MEANS[i]] += terms[i]

        student_ends = t + 1 == rows.size or student[rows[t + 1]] != student[row]
        if student_ends or unit[rows[t + 1]] != unit[row]:
            for r in range(n_ranges):
                if not responses[r]:
                    continue
                s = first_stratum + r
                for m in range(n_models):
                    for q in range(N_METRICS):
                        if q == AUC:
                            n = pairs[r, POOLED]
                        elif q == AUC_WITHIN_FOLD:
                            n = pairs[r, IN_FOLD]
                        else:
                            n = responses[r]
                        influence[r, m, q] = (influence[r, m, q] - value[s, m, q] * n) * scale[s, q]
                    influence[r, m, RMSE] = influence[r, m, BRIER] / max(2 * value[s, m, RMSE], EPSILON)
                pairs[r, POOLED] = pairs[r, IN_FOLD] = 0
                for e in range(first_entry[s], first_entry[s + 1]):
                    own = n_ranges + derived[e]
                    if not is_open[own]:
                        is_open[own], open_derived[n_open] = True, own
                        n_open += 1
                    responses[own] += responses[r]
                    for m in range(n_models):
                        for q in range(N_METRICS):
                            influence[own, m, q] += weights[e, q] * influence[r, m, q]
                _count(responses, r, sizes, s)
                _close(influence, r, products, slot_of[s])
        if student_ends:
            for i in range(n_open):
                own = open_derived[i]
                is_open[own] = False
                _count(responses, own, sizes, n_strata + own - n_ranges)
                _close(influence, own, products, slot_of[n_strata + own - n_ranges])
            n_open = 0


@inlined
def _count(responses: Array, own: int, sizes: Array, estimate: int) -> None:
    """Adds the student to the sizes of this estimate, and clears their count of responses."""
    sizes[CLUSTERS, estimate] += 1
    sizes[SQUARES, estimate] += responses[own] ** 2
    responses[own] = 0


@inlined
def _close(influence: Array, own: int, products: Array, slot: int) -> None:
    """The student is done with this estimate: add the products of their influences to its slot, and clear them."""
    if slot != _NO_SLOT:
        pair = 0
        for i in range(influence.shape[1]):
            for j in range(i + 1):
                for q in range(N_METRICS):
                    products[slot, pair, q] += influence[own, i, q] * influence[own, j, q]
                pair += 1
    for i in range(influence.shape[1]):
        for q in range(N_METRICS):
            influence[own, i, q] = 0
