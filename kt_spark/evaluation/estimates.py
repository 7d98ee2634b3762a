"""Estimates for strata, and for the figures derived from them: means over strata, and differences of means."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kt_spark.evaluation.intervals import MIN_EACH_ANSWER, MIN_STUDENTS
from kt_spark.evaluation.kernels import AUC, AUC_WITHIN_FOLD, N_METRICS

Array = NDArray[Any]


@dataclass(frozen=True)
class Estimates:
    """Row unit * n_ranges + range is a stratum. The derived figures follow the strata."""

    n_strata: int
    value: Array  # (row, model, metric); NaN where undefined.
    products: Array  # (row, pair of models, metric): the sum over students of the product of influences.
    responses: Array
    students: Array
    few_students: Array
    few_of_one_answer: Array

    def of_model(self, rows: Array, model: int, baseline: int | None = None) -> tuple[Array, Array]:
        """Values and standard errors (row, metric) of a model, or of its lead over an earlier one."""

        def product(i: int, j: int) -> Array:
            return self.products[rows, i * (i + 1) // 2 + j]

        value, variance = self.value[rows, model], product(model, model)
        if baseline is not None:
            value = value - self.value[rows, baseline]
            variance = variance + product(baseline, baseline) - 2 * product(model, baseline)
        n = self.students[rows, None]
        return value, np.sqrt(np.maximum(variance, 0) * n / np.maximum(n - 1, 1))


def _sum_by_side(members: pd.DataFrame, values: Array) -> Array:
    """(figure, side, ...): the sum of `values` (member, ...) on each figure's plus and minus side."""
    total = np.zeros((members["figure"].max() + 1 if len(members) else 0, 2, *values.shape[1:]))
    np.add.at(total, _side(members), values)
    return total


def _side(members: pd.DataFrame) -> tuple[Array, Array]:
    return members["figure"].to_numpy(np.int64), (members["sign"] < 0).to_numpy(np.int64)


def _is_defined(value: Array, members: pd.DataFrame) -> Array:
    """(member, metric). Whether a metric is defined depends on the answers alone, so any model shows it."""
    own, partner = (value[members[name].to_numpy(np.int64), 0] for name in ("stratum", "partner"))
    return np.asarray(~np.isnan(own) & ~np.isnan(partner))


def derive(value: Array, members: pd.DataFrame) -> tuple[Array, Array]:
    """The figures' values (figure, model, metric), and each member's weight in its figure (member, metric)."""
    own = value[members["stratum"].to_numpy(np.int64)]
    defined = _is_defined(value, members)
    n_defined = _sum_by_side(members, defined)
    weights = members["sign"].to_numpy()[:, None] * defined / np.maximum(n_defined[_side(members)], 1)
    derived = _sum_by_side(members, weights[:, None] * np.nan_to_num(own)).sum(axis=1)
    has_side = _sum_by_side(members, np.ones((len(members), 1))) > 0
    undefined = (has_side & (n_defined == 0)).any(axis=1)
    return np.where(undefined[:, None], np.nan, derived), np.ascontiguousarray(weights, dtype=np.float64)


def conclude(value: Array, products: Array, students: Array, answers: Array, members: pd.DataFrame) -> Estimates:
    """`answers` is (stratum, wrong or right). A derived figure is thin if either of its sides is."""
    _allow_for_small_members(value, products, students, answers, members)
    n_strata = len(answers)
    stratum = members["stratum"].to_numpy(np.int64)
    has_side = _sum_by_side(members, np.ones(len(members))) > 0
    side_answers = _sum_by_side(members, answers[stratum])
    few_students = students < MIN_STUDENTS
    few_students[n_strata:] |= (has_side & (_sum_by_side(members, students[stratum]) < MIN_STUDENTS)).any(axis=1)
    few_in_figure = (has_side & (side_answers.min(axis=2, initial=np.inf) < MIN_EACH_ANSWER)).any(axis=1)
    return Estimates(
        n_strata,
        value,
        products,
        np.concatenate([answers.sum(axis=1), side_answers.sum(axis=(1, 2))]).astype(np.int64),
        students,
        few_students,
        np.concatenate([answers.min(axis=1) < MIN_EACH_ANSWER, few_in_figure]),
    )


def _allow_for_small_members(
    value: Array, products: Array, students: Array, answers: Array, members: pd.DataFrame
) -> None:
    """A skill with a handful of students weighs as much in a mean as any, and influences miss much of its variance.

    So its own variance gets the factor n / (n - 1), and more is added for the chance, exp(-n), that another
    sample of students would leave it out of the mean.
    """
    members = members[members.groupby(["figure", "sign"])["stratum"].transform("size") > 1]
    stratum, side = members["stratum"].to_numpy(np.int64), _side(members)
    own = value[stratum]
    defined = _is_defined(value, members)
    own = np.where(defined[:, None], own, np.nan)
    n_defined = np.maximum(_sum_by_side(members, defined)[side], 1)[:, None]
    deviation = np.nan_to_num(own - _sum_by_side(members, np.nan_to_num(own))[side] / n_defined)
    n = np.repeat(students[stratum, None], N_METRICS, axis=1).astype(np.float64)
    n[:, [AUC, AUC_WITHIN_FOLD]] = np.minimum(n[:, 0], answers[stratum].min(axis=1))[:, None]
    absent = np.exp(-n)[:, None]
    i, j = np.tril_indices(value.shape[1])
    extra = (
        products[stratum] / np.maximum(n - 1, 1)[:, None] + absent * (1 - absent) * deviation[:, i] * deviation[:, j]
    )
    np.add.at(products, len(answers) + side[0], extra * (defined & (n < MIN_STUDENTS))[:, None] / n_defined**2)
