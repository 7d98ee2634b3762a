"""Tables that need no ranking: the `curves`, calibration, where the Brier gap arises, and mastery.

Each estimate here is a ratio of two sums, so a student's influence on it is (top - ratio * bottom) / all bottoms.
A block of students gives the sums and sums of products that the ratio and its variance are made from.
In: lined-up rows, a block at a time. Out: each block's sums, which `conclude` turns into the finished tables.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kt_core.grouping import run_starts
from kt_core.jit.kernel import kernel
from kt_core.ranges import parse_range, single_opportunities
from kt_core.schemas import DEGREES
from kt_core.settings import Evaluation
from kt_spark.evaluate import intervals
from kt_spark.evaluate.curves import curve_tables, sums_by_cell
from kt_spark.evaluate.line_up import LinedUp, grouped_by_unit
from kt_spark.evaluate.units import EvaluationPlan

Array = NDArray[Any]
Tables = dict[str, pd.DataFrame]


class Ratio(NamedTuple):
    """An estimate of the form sum(top) / sum(bottom). Each array has one value for each student."""

    labels: tuple[Any, ...]
    top: Array
    bottom: Array
    extra: Array  # A further number to sum, which the table shows beside the estimate.


_BINS = 10
_SUMS = ["students", "clusters", "top", "bottom", "top_squared", "top_by_bottom", "bottom_squared", "extra"]
_LABELS = {
    "calibration": ["model", "opportunities", "bin"],
    "gap_shares": ["model", "baseline", "opportunities"],
    "mastery": ["model", "basis", "baseline", "threshold", "metric"],
}


@dataclass(frozen=True)
class Sums:
    """What some blocks add to each table. `+` joins those of other blocks."""

    labels: dict[str, list[tuple[Any, ...]]]  # By table, those of each of its ratios.
    ratios: dict[str, Array]  # By table: (system, ratio, one of _SUMS).
    cells: pd.DataFrame  # As `sums_by_cell` gives them.

    def __add__(self, other: Sums) -> Sums:
        ratios = {name: sums + other.ratios[name] for name, sums in self.ratios.items()}
        return Sums(self.labels, ratios, pd.concat([self.cells, other.cells]).groupby(level=0).sum())


def summarise(
    of_skills: LinedUp, of_responses: LinedUp, plan: EvaluationPlan, systems: Array, settings: Evaluation
) -> Sums:
    """One block's share of each table. `systems` has the number of each system's unit."""
    starts = np.flatnonzero(run_starts(of_responses.student))
    first_students = np.flatnonzero(run_starts(of_responses.cluster[starts]))
    system = np.searchsorted(systems, of_responses.system[starts[first_students]])
    ratios = {
        "calibration": _calibration(of_responses, plan.models, settings),
        "gap_shares": _gap_shares(of_responses, plan.models, settings),
        "mastery": _mastery(of_skills, plan, settings.mastery_thresholds),
    }
    labels: dict[str, list[tuple[Any, ...]]] = {name: [] for name in ratios}
    sums = {}
    for name, found in ratios.items():
        by_ratio = []
        for ratio in found:
            labels[name].append(ratio.labels)
            columns = [(ratio.bottom != 0).astype(np.float64), ratio.top, ratio.bottom, ratio.extra]
            if plan.is_clustered:
                columns = [np.add.reduceat(column, first_students) for column in columns]
            students, top, bottom, extra = columns
            terms = (students, students > 0, top, bottom, top * top, top * bottom, bottom * bottom, extra)
            by_ratio.append([np.bincount(system, term, systems.size) for term in terms])
        sums[name] = np.reshape(by_ratio, (-1, len(_SUMS), systems.size)).transpose(2, 0, 1)
    return Sums(labels, sums, sums_by_cell(of_skills, plan.is_clustered))


def _per_student(student: Array, column: Array, width: int, weights: Array | None = None) -> Array:
    """(column, student): the sum of the weights."""
    n = student[-1] + 1
    return np.bincount(column * n + student, weights, width * n).reshape(width, n).astype(np.float64)


def _calibration(rows: LinedUp, models: Sequence[str], settings: Evaluation) -> Iterator[Ratio]:
    for span in dict.fromkeys([settings.early, settings.late]):
        low, high = parse_range(span)
        inside = (low <= rows.opportunity) & (rows.opportunity <= high)
        for model, p in zip(models, rows.p, strict=True):
            # Rows outside the range go into a spare bin, which is not reported.
            bins = np.where(inside, np.minimum((p * _BINS).astype(np.int64), _BINS - 1), _BINS)
            rights, counts, total = (_per_student(rows.student, bins, _BINS + 1, by) for by in (rows.correct, None, p))
            yield from (Ratio((model, span, k), rights[k], counts[k], total[k]) for k in range(_BINS))


def _gap_shares(rows: LinedUp, models: Sequence[str], settings: Evaluation) -> Iterator[Ratio]:
    last = int(max(single_opportunities(settings.ranges()), key=int, default=1))
    column = np.minimum(rows.opportunity, last + 1).astype(np.int64) - 1
    counts = _per_student(rows.student, column, last + 1)
    errors = [_per_student(rows.student, column, last + 1, (p - rows.correct) ** 2) for p in rows.p]
    for baseline, model in combinations(range(len(models)), 2):
        gap = errors[model] - errors[baseline]
        total = gap.sum(axis=0)
        for k in range(last + 1):
            label = f"{k + 1}+" if k == last else str(k + 1)
            yield Ratio((models[model], models[baseline], label), gap[k], total, counts[k])


def _mastery(rows: LinedUp, plan: EvaluationPlan, thresholds: Sequence[float]) -> Iterator[Ratio]:
    """A case is one student on one skill. Mastery is declared at the first prediction to reach the threshold.

    Only a case that is scored from its first response counts. Of one that began before `since`, it is not known
    whether mastery had been declared already.
    """
    order = grouped_by_unit(rows.student, rows.skill)
    bounds = np.append(np.flatnonzero(run_starts(rows.student[order], rows.skill[order])), order.size)
    opportunity, rights = rows.opportunity[order], np.append(0, np.cumsum(rows.correct[order], dtype=np.int64))
    is_whole = opportunity[bounds[:-1]] == 1
    starts, ends = bounds[:-1][is_whole], bounds[1:][is_whole]
    student, n_students, ones = rows.student[order[starts]], rows.student[-1] + 1, np.ones(starts.size)
    models, with_state = plan.models, [model for model in plan.models if model in plan.with_state]
    deciders = {(model, "p"): p[order] for model, p in zip(models, rows.p, strict=True)}
    deciders |= {(model, "p_mastered"): p[order] for model, p in zip(with_state, rows.p_mastered, strict=True)}
    first_case = np.searchsorted(student, np.arange(n_students + 1))

    def ratios(labels: tuple[Any, ...], measures: dict[str, tuple[Array, Array]]) -> Iterator[Ratio]:
        for metric, terms in measures.items():
            top, bottom = (_sums_between(term.astype(np.float64, copy=False), first_case) for term in terms)
            yield Ratio((*labels, metric), top, bottom, bottom)

    for threshold in thresholds:
        # The row at which each case is declared mastered; or its end, if the student stopped first.
        at = {}
        for (model, basis), p in deciders.items():
            at[model, basis] = first = _first_reaching(p, threshold, starts, ends)
            declared = first < ends
            # The responses before mastery was declared; or all of them, if it never was.
            practice = opportunity[np.minimum(first, ends - 1)] - declared
            measures = {
                "mastered": (declared, ones),
                "stopped_before_mastery": (~declared, ones),
                "practice_to_mastery": (practice * declared, declared),
                "practice_of_all": (practice, ones),
                "accuracy_after": (rights[ends] - rights[first], ends - first),
            }
            yield from ratios((model, basis, None, threshold), measures)
        for baseline, model in combinations(models, 2):
            one, other = at[model, "p"], at[baseline, "p"]
            either = (one < ends) | (other < ends)
            measures = {
                "either_declares": (either, ones),
                "same_opportunity_if_declared": (either & (one == other), either),
                "same_verdict": ((one < ends) == (other < ends), ones),
                "same_opportunity": (one == other, ones),
                "same_state": (ends - starts - np.abs(one - other), ends - starts),
            }
            yield from ratios((model, "p", baseline, threshold), measures)


@kernel
def _first_reaching(p: Array, threshold: float, starts: Array, ends: Array) -> Array:
    first = starts.copy()
    for case in range(first.size):
        while first[case] < ends[case] and not p[first[case]] >= threshold:
            first[case] += 1
    return first


@kernel
def _sums_between(values: Array, bounds: Array) -> Array:
    running = np.zeros(values.size + 1)
    for i in range(values.size):
        running[i + 1] = running[i] + values[i]  # They are whole numbers, so differences of these are exact.
    return running[bounds[1:]] - running[bounds[:-1]]


def conclude(sums: Sums, units: pd.DataFrame, systems: Array, models: Sequence[str]) -> Tables:
    """The finished tables, from the sums of all blocks."""

    def ratios(name: str) -> pd.DataFrame:
        labels = units.loc[systems, ["system"]].merge(pd.DataFrame(sums.labels[name], columns=_LABELS[name]), "cross")
        table = labels.join(pd.DataFrame(sums.ratios[name].reshape(-1, len(_SUMS)), columns=_SUMS))
        return _with_intervals(table, name)

    interval = ["value", "low", "high", "se", DEGREES]
    calibration = ratios("calibration").query("bottom > 0")
    calibration = calibration.assign(
        p=calibration["extra"] / calibration["bottom"], responses=calibration["bottom"].astype(int)
    )
    mastery = ratios("mastery")
    return {
        **curve_tables(sums.cells, units, models),
        "calibration": calibration[["system", *_LABELS["calibration"], "p", *interval, "responses", "students"]],
        "gap_shares": _clear_gaps(ratios("gap_shares"))[
            ["system", *_LABELS["gap_shares"], *interval, "share_of_responses", "brier_gap", "responses"]
        ],
        "mastery": mastery.assign(cases=mastery["bottom"].astype(int))[
            ["system", *_LABELS["mastery"], *interval, "cases", "students"]
        ],
    }


def _with_intervals(table: pd.DataFrame, name: str) -> pd.DataFrame:
    table = table.astype(dict.fromkeys(_SUMS, float)).astype({"students": int})
    ratio, n = table["top"] / table["bottom"].where(table["bottom"] != 0), table["clusters"]
    # The sum over clusters of (top - ratio * bottom) squared.
    spread = table["top_squared"] - 2 * ratio * table["top_by_bottom"] + ratio**2 * table["bottom_squared"]
    se = (np.sqrt(spread.clip(lower=0) * n / (n - 1).clip(lower=1)) / table["bottom"].abs()).where(_are_enough(table))
    low, high = intervals.interval(ratio.to_numpy(), se.to_numpy(), n.to_numpy() - 1, is_share(table, name))
    return table.assign(value=ratio, low=low, high=high, se=se, **{DEGREES: n - 1})


def _are_enough(table: pd.DataFrame) -> pd.Series:
    return (table["students"] >= intervals.MIN_STUDENTS) & (table["clusters"] >= intervals.MIN_CLUSTERS)


def is_share(table: pd.DataFrame, name: str) -> Array | bool:
    """Whether each row's value is a share, from 0 to 1. For any table but those of a model's metrics."""
    if name == "mastery":
        return ~table["metric"].str.startswith("practice").to_numpy(bool)
    return name == "calibration"


def _clear_gaps(table: pd.DataFrame) -> pd.DataFrame:
    """A share of a total that may be zero means nothing, so it is null unless the gap itself is clear."""
    variance = table["bottom_squared"] - table["bottom"] ** 2 / table["clusters"].clip(lower=1)
    is_clear = (table["bottom"] ** 2 > 1.96**2 * variance) & _are_enough(table)
    table.loc[~is_clear, ["value", "low", "high", "se"]] = np.nan
    everywhere = table.groupby(["system", "model", "baseline"])["extra"].transform("sum")
    shares = {"share_of_responses": table["extra"] / everywhere, "brier_gap": table["bottom"] / everywhere}
    return table.assign(**shares, responses=table["extra"].astype(int)).query("responses > 0")
