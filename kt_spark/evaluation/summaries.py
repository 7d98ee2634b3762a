"""Tables that need no ranking: attrition, calibration, where the Brier gap arises, and mastery.

Each figure here is a ratio of two sums, so a student's influence on it is (top - ratio * bottom) / all bottoms.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from kt_core.ranges import parse_range
from kt_spark.evaluation import intervals
from kt_spark.session import to_table

CALIBRATION_BINS = 10


def attrition(rows: DataFrame) -> pd.DataFrame:
    reached = rows.where("model = 0").groupBy("system", "skill", "opportunity").agg(F.count("*").alias("students"))
    return to_table(reached).to_pandas().sort_values(["system", "skill", "opportunity"], ignore_index=True)


def _ratios(by_student: DataFrame, keys: Sequence[str], *sums: str) -> pd.DataFrame:
    """sum(top) / sum(bottom) for each key, from one row per key and student. `sums` are summed beside it."""
    moments = {"tt": "top * top", "tb": "top * bottom", "bb": "bottom * bottom"}
    totals = by_student.groupBy(*keys).agg(
        F.expr("count_if(bottom != 0) as students"),
        *(F.expr(f"sum(double({name})) as {name}") for name in ("top", "bottom", *sums)),
        *(F.expr(f"sum(1D * {product}) as {name}") for name, product in moments.items()),
    )
    table = to_table(totals).to_pandas().sort_values(list(keys), ignore_index=True)
    ratio = table["top"] / table["bottom"].where(table["bottom"] != 0)
    spread = (table["tt"] - 2 * ratio * table["tb"] + ratio**2 * table["bb"]).clip(lower=0)
    n = table["students"]
    se = np.sqrt(spread * n / (n - 1).clip(lower=1)) / table["bottom"].abs()
    return table.assign(value=ratio, se=se.where(n >= intervals.MIN_STUDENTS))


def _with_interval(table: pd.DataFrame, is_share: pd.Series | bool) -> pd.DataFrame:
    arrays = (table[name].to_numpy() for name in ("value", "se", "students"))
    low, high = intervals.interval(*arrays, np.asarray(is_share))
    return table.assign(low=low, high=high)


def _named(table: pd.DataFrame, models: Sequence[str], *columns: str) -> pd.DataFrame:
    return table.assign(**{name: table[name].map(dict(enumerate(models))).astype("str") for name in columns})


def calibration(responses: DataFrame, models: Sequence[str], ranges: Sequence[str]) -> pd.DataFrame:
    """The share of right answers in each tenth of p."""
    limits = [parse_range(label) for label in ranges]
    inside = [f"opportunity between {low} and {int(min(high, 2**31 - 1))}" for low, high in limits]
    binned = responses.selectExpr(
        "system", "student", "model", "p", "correct",
        f"int(least(floor(p * {CALIBRATION_BINS}), {CALIBRATION_BINS - 1})) as bin",
        f"stack({len(ranges)}, {', '.join(f'{i}, {test}' for i, test in enumerate(inside))}) as (span, inside)",
    ).where("inside")  # fmt: skip
    keys = ["system", "model", "span", "bin"]
    by_student = binned.groupBy(*keys, "student").agg(*map(F.expr, ["sum(correct) top", "count(*) bottom", "sum(p) p"]))
    table = _named(_with_interval(_ratios(by_student, keys, "p"), True), models, "model")
    table = table.assign(
        opportunities=np.array(ranges)[table["span"]],
        p=table["p"] / table["bottom"],
        responses=table["bottom"].astype(int),
    )
    return table[["system", "model", "opportunities", "bin", "p", "value", "low", "high", "responses", "students"]]


def gap_shares(responses: DataFrame, models: Sequence[str], last: int) -> pd.DataFrame:
    """For each pair of models, the share of their total Brier gap that arises at each opportunity.

    A share of a total that may be zero means nothing, so it is null unless the gap itself is clear.
    """
    n_models = len(models)
    errors = responses.selectExpr(
        "system",
        "student",
        "model",
        f"least(opportunity, {last + 1}) as k",
        "(p - correct) * (p - correct) as error",
    )
    cells = [f"sum(if(model = {m}, error, 0D))" for m in range(n_models)]
    at_k = errors.groupBy("system", "student", "k").agg(
        F.expr(f"struct(count(*) / {n_models} as n, array({', '.join(cells)}) as error) as cell")
    )
    # A student counts toward the bottom of every opportunity's share, reached or not.
    by_student = at_k.groupBy("system", "student").agg(
        F.expr("map_from_entries(collect_list(struct(k, cell))) as cells"),
        F.expr(f"array({', '.join(f'sum(cell.error[{m}])' for m in range(n_models))}) as total"),
    )
    pairs = ", ".join(f"struct({m} as model, {b} as baseline)" for b, m in combinations(range(n_models), 2))
    terms = (
        by_student.selectExpr("*", f"inline(array({pairs}))")
        .selectExpr("*", f"explode(sequence(1, {last + 1})) as k")
        .selectExpr(
            "system", "model", "baseline", "k",
            "nvl(cells[k].error[model] - cells[k].error[baseline], 0) as top",
            "total[model] - total[baseline] as bottom",
            "nvl(cells[k].n, 0) as responses",
        )
    )  # fmt: skip
    table = _with_interval(_ratios(terms, ["system", "model", "baseline", "k"], "responses"), False)
    total_variance = table["bb"] - table["bottom"] ** 2 / table["students"].clip(lower=1)
    is_clear = (table["bottom"] ** 2 > 1.96**2 * total_variance) & (table["students"] >= intervals.MIN_STUDENTS)
    table.loc[~is_clear, ["value", "low", "high"]] = np.nan
    everywhere = table.groupby(["system", "model", "baseline"])["responses"].transform("sum")
    table = _named(table, models, "model", "baseline").assign(
        opportunities=[str(k) if k <= last else f"{k}+" for k in table["k"]],
        share_of_responses=table["responses"] / everywhere,
        brier_gap=table["bottom"] / everywhere,
        responses=table["responses"].round().astype(int),
    )
    columns = ["value", "low", "high", "share_of_responses", "brier_gap", "responses"]
    return table.loc[table["responses"] > 0, ["system", "model", "baseline", "opportunities", *columns]]


# Top and bottom for one student on one skill. `at` is the opportunity before which mastery is declared.
_MASTERY = {
    "mastered": ("int(at is not null)", "1"),
    "stopped_before_mastery": ("int(at is null)", "1"),
    "practice_to_mastery": ("nvl(at - 1, 0)", "int(at is not null)"),
    "practice_of_all": ("nvl(at - 1, n)", "1"),
    "accuracy_after": ("nvl(rights - rights_at, 0)", "nvl(n - at + 1, 0)"),
}
_AGREEMENT = {
    "same_verdict": ("int((a is null) = (b is null))", "1"),
    "same_opportunity": ("int(a <=> b)", "1"),
    "same_state": ("n - abs(nvl(a, n + 1) - nvl(b, n + 1))", "n"),
}


def mastery(
    rows: DataFrame, models: Sequence[str], thresholds: Sequence[float], has_state: Sequence[str]
) -> pd.DataFrame:
    """Mastery is declared at the first prediction to reach the threshold. Every model is judged on p; those
    in `has_state` on P(mastered) as well. Rows with a `baseline` say how often two models decide alike."""
    deciders = [(m, "p") for m in range(len(models))] + [(models.index(name), "p_mastered") for name in has_state]
    # One number holds the first opportunity to reach the threshold and the right answers before it.
    firsts = [
        f"min(if(model = {m} and {basis} >= {threshold!r}D, shiftleft(long(opportunity), 32) + rights_before, null))"
        for threshold in thresholds
        for m, basis in deciders
    ]
    practice = rows.groupBy("system", "student", "skill").agg(
        F.expr(f"array({', '.join(firsts)}) as firsts"),
        F.expr("max(opportunity) as n"),
        F.expr("max(rights_before + correct) as rights"),
    )
    subjects = [(t, d, None) for t in range(len(thresholds)) for d in range(len(deciders))]
    subjects += [(t, m, b) for t in range(len(thresholds)) for b, m in combinations(range(len(models)), 2)]
    listed = ", ".join(
        f"struct({t * len(deciders) + d} as own, {-1 if b is None else t * len(deciders) + b} as other)"
        for t, d, b in subjects
    )
    decided = practice.selectExpr("*", f"inline(array({listed}))").selectExpr(
        "system", "student", "own", "other", "n", "rights",
        "shiftright(get(firsts, own), 32) as at", "get(firsts, own) & 4294967295 as rights_at",
        "shiftright(get(firsts, own), 32) as a", "shiftright(get(firsts, other), 32) as b",
    )  # fmt: skip
    measures = _MASTERY | _AGREEMENT
    sums = ", ".join(f"struct(sum({top}) as top, sum({bottom}) as bottom)" for top, bottom in measures.values())
    by_student = (
        decided.groupBy("system", "student", "own", "other")
        .agg(F.expr(f"array({sums}) as sums"))
        .selectExpr("system", "own", "other", "posexplode(sums) as (measure, ratio)")
        .where(f"(measure < {len(_MASTERY)}) = (other < 0)")
        .selectExpr("system", "own", "other", "measure", "ratio.*")
    )
    table = _ratios(by_student, ["system", "own", "other", "measure"])
    metric = pd.Series(list(measures))[table["measure"]].reset_index(drop=True)
    decider = table["own"] % len(deciders)
    table = _with_interval(table, ~metric.str.startswith("practice")).assign(
        model=[models[deciders[d][0]] for d in decider],
        basis=[deciders[d][1] for d in decider],
        baseline=pd.Series(
            [None if other < 0 else models[other % len(deciders)] for other in table["other"]], dtype="str"
        ),
        threshold=np.array(thresholds)[table["own"] // len(deciders)],
        metric=metric,
        cases=table["bottom"].astype(int),
    )
    return table[
        [
            "system",
            "model",
            "basis",
            "baseline",
            "threshold",
            "metric",
            "value",
            "low",
            "high",
            "cases",
            "students",
        ]
    ]
