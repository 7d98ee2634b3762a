"""Estimates for strata, and those derived from them: means over strata, and differences of means.

In: the strata's values, the sums of influences, and `members`, which lists the strata behind each derived estimate.
Out: `Estimates`, with standard errors, and with what speaks against giving an interval.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kt_spark.evaluate.influences import CLUSTERS, SQUARES, STUDENTS
from kt_spark.evaluate.intervals import (
    MAX_SHARE_OF_SMALL_STRATA,
    MIN_CLUSTERS,
    MIN_EACH_ANSWER,
    MIN_STUDENTS,
    SMALL_STRATUM,
)
from kt_spark.evaluate.metrics import AUC, AUC_WITHIN_FOLD, N_METRICS

Array = NDArray[Any]


@dataclass(frozen=True)
class Estimates:
    """Arrays with a row for each stratum, at unit * n_ranges + range, and after those one for each derived estimate."""

    value: Array  # (row, model, metric); NaN where undefined.
    products: Array  # (slot, pair of models, metric): the sum over students of the product of influences.
    slot: Array  # (row,): its place in `products`.
    responses: Array
    students: Array
    degrees: Array  # Of freedom.
    few_students: Array
    few_clusters: Array
    few_of_one_answer: Array
    rests_on_small_strata: Array  # (row, metric)

    def of_model(self, rows: Array, model: int, baseline: int | None = None) -> tuple[Array, Array]:
        """Values and standard errors (row, metric) of a model, or of its lead over an earlier one."""

        def product(i: int, j: int) -> Array:
            """Pairs of models i >= j are stored in the order 00, 10, 11, 20 and so on."""
            return self.products[self.slot[rows], i * (i + 1) // 2 + j]

        value, variance = self.value[rows, model], product(model, model)
        if baseline is not None:
            value = value - self.value[rows, baseline]
            variance = variance + product(baseline, baseline) - 2 * product(model, baseline)
        degrees = self.degrees[rows, None]
        return value, np.sqrt(np.maximum(variance, 0) * (degrees + 1) / np.maximum(degrees, 1))


def _sum_by_sign(members: pd.DataFrame, values: Array) -> Array:
    """(derived, sign, ...): the sum of `values` (member, ...) over the strata added, and over those subtracted."""
    total = np.zeros((members["derived"].max() + 1 if len(members) else 0, 2, *values.shape[1:]))
    np.add.at(total, _derived_and_sign(members), values)
    return total


def _derived_and_sign(members: pd.DataFrame) -> tuple[Array, Array]:
    return members["derived"].to_numpy(np.int64), (members["sign"] < 0).to_numpy(np.int64)


def _strata_in_mean(members: pd.DataFrame) -> pd.Series:
    """For each member, how many strata its estimate has with that sign."""
    return members.groupby(["derived", "sign"])["stratum"].transform("size")


def _is_defined(value: Array, members: pd.DataFrame) -> Array:
    """(member, metric). Whether a metric is defined depends on the answers alone, so any model shows it."""
    own, partner = (value[members[name].to_numpy(np.int64), 0] for name in ("stratum", "partner"))
    return np.asarray(~np.isnan(own) & ~np.isnan(partner))


def derive(value: Array, members: pd.DataFrame) -> tuple[Array, Array]:
    """The derived values (derived, model, metric), and each member's weight in its estimate (member, metric)."""
    own = value[members["stratum"].to_numpy(np.int64)]
    defined = _is_defined(value, members)
    n_defined = _sum_by_sign(members, defined)
    weights = members["sign"].to_numpy()[:, None] * defined / np.maximum(n_defined[_derived_and_sign(members)], 1)
    derived = _sum_by_sign(members, weights[:, None] * np.nan_to_num(own)).sum(axis=1)
    has_sign = _sum_by_sign(members, np.ones((len(members), 1))) > 0
    undefined = (has_sign & (n_defined == 0)).any(axis=1)
    return np.where(undefined[:, None], np.nan, derived), np.ascontiguousarray(weights, dtype=np.float64)


def conclude(
    value: Array, products: Array, slot: Array, sizes: Array, answers: Array, members: pd.DataFrame
) -> Estimates:
    """`answers` is (stratum, wrong or right). A difference has too few students or answers if either part has."""
    n_strata = len(answers)
    stratum = members["stratum"].to_numpy(np.int64)
    has_sign = _sum_by_sign(members, np.ones(len(members))) > 0
    answers_by_sign = _sum_by_sign(members, answers[stratum])
    responses = np.concatenate([answers.sum(axis=1), answers_by_sign.sum(axis=(1, 2))])
    students = independent = sizes[CLUSTERS].astype(np.int64)
    if sizes[STUDENTS].any():  # Only under a split by a column are students counted apart from clusters.
        # Schools differ so much in size that they count as fewer: as Kish's effective number.
        students, independent = sizes[STUDENTS].astype(np.int64), responses**2 / np.maximum(sizes[SQUARES], 1)
        # The variance of a gap comes mostly from its smaller side, so that side decides.
        is_single = _strata_in_mean(members).to_numpy() == 1
        np.minimum.at(
            independent, n_strata + members["derived"].to_numpy(np.int64)[is_single], independent[stratum[is_single]]
        )

    def are_few(counts: Array, least: int) -> Array:
        few: Array = counts < least
        few[n_strata:] |= (has_sign & (_sum_by_sign(members, counts[stratum]) < least)).any(axis=1)
        return few

    few_in_derived = (has_sign & (answers_by_sign.min(axis=2, initial=np.inf) < MIN_EACH_ANSWER)).any(axis=1)
    return Estimates(
        value=value,
        products=products,
        slot=slot,
        responses=responses.astype(np.int64),
        students=students,
        degrees=independent - 1.0,
        few_students=are_few(students, MIN_STUDENTS),
        few_clusters=are_few(sizes[CLUSTERS], MIN_CLUSTERS),
        few_of_one_answer=np.concatenate([answers.min(axis=1) < MIN_EACH_ANSWER, few_in_derived]),
        rests_on_small_strata=_rests_on_small_strata(value, students, answers, members),
    )


def _rests_on_small_strata(value: Array, students: Array, answers: Array, members: pd.DataFrame) -> Array:
    """(row, metric): whether too much of a mean's variance comes from strata too small to show their own.

    A skill with three students weighs as much in a mean over skills as any other, and its influences miss much of
    its variance. A stratum's variance is taken to be as one over its size, which for AUC is that of its rarer answer.
    """
    members = members[_strata_in_mean(members) > 1]
    stratum = members["stratum"].to_numpy(np.int64)
    size = np.repeat(students[stratum, None], N_METRICS, axis=1).astype(np.float64)
    for auc in (AUC, AUC_WITHIN_FOLD):
        size[:, auc] = np.minimum(students[stratum], answers[stratum].min(axis=1))
    variance = np.where(_is_defined(value, members), 1 / np.maximum(size, 1), 0)
    of_small = _sum_by_sign(members, np.where(size < SMALL_STRATUM, variance, 0))
    found = (of_small > MAX_SHARE_OF_SMALL_STRATA * _sum_by_sign(members, variance)).any(axis=1)
    rests = np.zeros((len(value), N_METRICS), np.bool_)
    rests[len(answers) : len(answers) + len(of_small)] = found
    return rests
