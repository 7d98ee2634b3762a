"""Tables that need no ranking: attrition, calibration, where the Brier gap arises, and mastery.

Each estimate here is a ratio of two sums, so a student's influence on it is (top - ratio * bottom) / all bottoms.
A block of students gives the sums and sums of products that the ratio and its variance are made from.
In: lined-up rows, a block at a time. Out: each block's sums, which `conclude` turns into the finished tables.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kt_core.keys import pair_key
from kt_core.ranges import parse_range, single_opportunities
from kt_core.settings import Evaluation
from kt_spark.arrays import group_ids, is_first, run_starts, sorting
from kt_spark.evaluate import intervals
from kt_spark.evaluate.line_up import LinedUp

Array = NDArray[Any]
Tables = dict[str, pd.DataFrame]


class Ratio(NamedTuple):
    """An estimate of the form sum(top) / sum(bottom). Each array has one value for each student."""

    labels: tuple[Any, ...]
    top: Array
    bottom: Array
    extra: Array  # A further number to sum, which the table shows beside the estimate.


_BINS = 10
_SUMS = ["students", "top", "bottom", "top_squared", "top_by_bottom", "bottom_squared", "extra"]
_LABELS = {
    "calibration": ["model", "opportunities", "bin"],
    "gap_shares": ["model", "baseline", "opportunities"],
    "mastery": ["model", "basis", "baseline", "threshold", "metric"],
}


def summarise(
    of_skills: LinedUp, of_responses: LinedUp, models: Sequence[str], with_state: Sequence[str], settings: Evaluation
) -> Tables:
    """One block's share of each table. `unit` is a skill's in attrition, and a whole system's in the others."""
    history = of_responses.history
    system = of_responses.system[is_first(history)]
    ratios = {
        "calibration": _calibration(of_responses, history, models, settings),
        "gap_shares": _gap_shares(of_responses, history, models, settings),
        "mastery": _mastery(of_skills, models, with_state, settings.mastery_thresholds),
    }
    skill = of_skills.skill
    cell = group_ids(skill, of_skills.opportunity)
    first = is_first(cell)
    attrition = pd.DataFrame(
        {
            "unit": skill[first].astype(np.int64),
            "opportunity": of_skills.opportunity[first].astype(np.int64),
            "students": np.bincount(cell),
            "fallback": np.bincount(cell, of_skills.fallback).astype(np.int64),
        }
    )
    return {name: _sums_by_system(found, system, _LABELS[name]) for name, found in ratios.items()} | {
        "attrition": attrition
    }


def _sums_by_system(ratios: Iterator[Ratio], system: Array, labels: list[str]) -> pd.DataFrame:
    units, index = np.unique(system, return_inverse=True)
    rows = []
    for number, (label, top, bottom, extra) in enumerate(ratios):
        terms = (bottom != 0, top, bottom, top * top, top * bottom, bottom * bottom, extra)
        sums = np.array([np.bincount(index, term) for term in terms]).T
        rows += [(unit, number, *label, *own) for unit, own in zip(units, sums, strict=True)]
    return pd.DataFrame(rows, columns=["unit", "number", *labels, *_SUMS])


def _per_student(history: Array, column: Array, width: int, weights: Array | None = None) -> Array:
    """(column, student): the sum of the weights."""
    n = history[-1] + 1
    return np.bincount(column * n + history, weights, width * n).reshape(width, n).astype(np.float64)


def _calibration(rows: LinedUp, history: Array, models: Sequence[str], settings: Evaluation) -> Iterator[Ratio]:
    for span in dict.fromkeys([settings.early, settings.late]):
        low, high = parse_range(span)
        inside = (low <= rows.opportunity) & (rows.opportunity <= high)
        for model, p in zip(models, rows.p.T, strict=True):
            bins = np.where(inside, np.minimum((p * _BINS).astype(np.int64), _BINS - 1), _BINS)
            rights, counts, total = (_per_student(history, bins, _BINS + 1, by) for by in (rows.correct, None, p))
            yield from (Ratio((model, span, k), rights[k], counts[k], total[k]) for k in range(_BINS))


def _gap_shares(rows: LinedUp, history: Array, models: Sequence[str], settings: Evaluation) -> Iterator[Ratio]:
    last = int(max(single_opportunities(settings.ranges()), key=int, default=1))
    column = np.minimum(rows.opportunity, last + 1).astype(np.int64) - 1
    counts = _per_student(history, column, last + 1)
    errors = [_per_student(history, column, last + 1, (p - rows.correct) ** 2) for p in rows.p.T]
    for baseline, model in combinations(range(len(models)), 2):
        gap = errors[model] - errors[baseline]
        total = gap.sum(axis=0)
        for k in range(last + 1):
            label = f"{k + 1}+" if k == last else str(k + 1)
            yield Ratio((models[model], models[baseline], label), gap[k], total, counts[k])


def _mastery(
    rows: LinedUp, models: Sequence[str], with_state: Sequence[str], thresholds: Sequence[float]
) -> Iterator[Ratio]:
    """A case is one student on one skill. Mastery is declared at the first prediction to reach the threshold.

    Only a case that is scored from its first response counts. Of one that began before `since`, it is not known
    whether mastery had been declared already.
    """
    assert rows.p_mastered is not None
    case = group_ids(pair_key(rows.history, rows.skill))
    order = sorting(case)
    order = order[(rows.opportunity[is_first(case)] == 1)[case[order]]]
    starts = np.flatnonzero(run_starts(case[order]))
    ends = np.append(starts, order.size)[1:]
    student, rights = rows.history[order[starts]], np.append(0, np.cumsum(rows.correct[order], dtype=np.int64))
    opportunity, ones, n_students = rows.opportunity[order], np.ones(starts.size), rows.history[-1] + 1
    deciders = {(model, "p"): rows.p[order, m] for m, model in enumerate(models)}
    deciders |= {(model, "p_mastered"): rows.p_mastered[order, models.index(model)] for model in with_state}

    def ratios(labels: tuple[Any, ...], measures: dict[str, tuple[Array, Array]]) -> Iterator[Ratio]:
        for metric, terms in measures.items():
            top, bottom = (np.bincount(student, term, n_students) for term in terms)
            yield Ratio((*labels, metric), top, bottom, bottom)

    for threshold in thresholds:
        # The row at which each case is declared mastered; or its end, if the student stopped first.
        at = {}
        for (model, basis), p in deciders.items():
            reaching = np.append(np.flatnonzero(p >= threshold), order.size)
            at[model, basis] = first = np.minimum(reaching[np.searchsorted(reaching, starts)], ends)
            declared = first < ends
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


def conclude(blocks: Sequence[Tables], units: pd.DataFrame) -> Tables:
    """The finished tables, from every block's share."""

    def total(name: str, keys: list[str]) -> pd.DataFrame:
        table = pd.concat(block[name] for block in blocks).groupby(keys, as_index=False, dropna=False).sum()
        return table.join(units[["system", "name"]], on="unit")

    def ratios(name: str) -> pd.DataFrame:
        return _with_intervals(total(name, ["unit", "number", *_LABELS[name]]), name)

    interval = ["value", "low", "high"]
    attrition = total("attrition", ["unit", "opportunity"]).rename(columns={"name": "skill"})
    calibration = ratios("calibration").query("bottom > 0")
    calibration = calibration.assign(
        p=calibration["extra"] / calibration["bottom"], responses=calibration["bottom"].astype(int)
    )
    mastery = ratios("mastery")
    return {
        "attrition": attrition[["system", "skill", "opportunity", "students", "fallback"]],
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
    ratio, n = table["top"] / table["bottom"].where(table["bottom"] != 0), table["students"]
    spread = (table["top_squared"] - 2 * ratio * table["top_by_bottom"] + ratio**2 * table["bottom_squared"]).clip(
        lower=0
    )
    se = (np.sqrt(spread * n / (n - 1).clip(lower=1)) / table["bottom"].abs()).where(n >= intervals.MIN_STUDENTS)
    is_share = ~table["metric"].str.startswith("practice").to_numpy() if name == "mastery" else name == "calibration"
    low, high = intervals.interval(ratio.to_numpy(), se.to_numpy(), n.to_numpy(), is_share)
    return table.assign(value=ratio, low=low, high=high)


def _clear_gaps(table: pd.DataFrame) -> pd.DataFrame:
    """A share of a total that may be zero means nothing, so it is null unless the gap itself is clear."""
    variance = table["bottom_squared"] - table["bottom"] ** 2 / table["students"].clip(lower=1)
    is_clear = (table["bottom"] ** 2 > 1.96**2 * variance) & (table["students"] >= intervals.MIN_STUDENTS)
    table.loc[~is_clear, ["value", "low", "high"]] = np.nan
    everywhere = table.groupby(["system", "model", "baseline"])["extra"].transform("sum")
    shares = {"share_of_responses": table["extra"] / everywhere, "brier_gap": table["bottom"] / everywhere}
    return table.assign(**shares, responses=table["extra"].astype(int)).query("responses > 0")
