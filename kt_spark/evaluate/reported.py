"""Which estimates a run reports, and the tables that they go in.

In: the units and the ranges of opportunities. Out: the strata behind each scope and each gap between groups; and,
once the `Estimates` are made, a table of them with their intervals.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import combinations

import numpy as np
import pandas as pd

from kt_core.metrics import METRICS
from kt_core.schemas import DEGREES
from kt_spark.evaluate import intervals
from kt_spark.evaluate.estimates import Estimates
from kt_spark.evaluate.units import GROUP, OVERALL, SKILL, UNIT

SCOPE = ["system", "scope", "skill"]
# Up to this many groups, every pair gets a gap. With more, each is set against the largest.
_ALL_PAIRS_UP_TO = 10
_ROWS_PER_PART = 2_000_000


class Reported:
    """Collects derived estimates for `estimate`, and remembers the rows of its result that each set has."""

    def __init__(self, units: pd.DataFrame, ranges: Sequence[str], with_stayers: bool = False) -> None:
        self._members: list[pd.DataFrame] = []
        self._n_derived = 0
        # With stayers, each unit has every range twice: for everyone, and then for stayers alone.
        labels = [*ranges, *ranges] if with_stayers else [*ranges]
        strata = units[UNIT].merge(pd.DataFrame({"opportunities": labels}), how="cross")
        self._n_strata = len(strata)
        strata["stratum"] = strata["partner"] = strata["row"] = np.arange(self._n_strata)
        is_of_stayers = strata["row"] % len(labels) >= len(ranges)
        self.strata, self.strata_of_stayers = strata[~is_of_stayers], strata[is_of_stayers]

    def add(self, members: pd.DataFrame, by: list[str]) -> pd.DataFrame:
        """One estimate for each value of `by` among these strata, which have a `sign`: its labels and `row`."""
        derived = members.groupby(by, sort=False, dropna=False).ngroup() + self._n_derived
        members = members.assign(derived=derived, row=derived + self._n_strata)
        self._members.append(members[["derived", "sign", "stratum", "partner"]])
        self._n_derived += derived.nunique()
        return members.drop_duplicates("row")[[*by, "row"]]

    def add_scopes(self, scoped: pd.DataFrame) -> pd.DataFrame:
        """The labels and `row` of each estimate in a result of `scopes`. Only the means have to be derived."""
        is_mean, labels = scoped["scope"].isin(["top_skills", "all_skills"]), [*SCOPE, "opportunities"]
        return pd.concat([self.add(scoped[is_mean], labels), scoped.loc[~is_mean, [*labels, "row"]]])

    def members(self) -> pd.DataFrame:
        return pd.concat(self._members, ignore_index=True)


def top_skills(units: pd.DataFrame, n: int) -> pd.DataFrame:
    """Each system's skills with most responses; among equals, the first by name."""
    skills = units[units["kind"] == SKILL].sort_values(["rows", "name"], ascending=[False, True])
    return skills.groupby("system").head(n)[["system", "name"]]


def scopes(strata: pd.DataFrame, top: pd.DataFrame) -> pd.DataFrame:
    """The strata behind each scope, labelled by SCOPE."""
    skills = strata[strata["kind"] == SKILL]
    parts = [
        strata[strata["kind"] == OVERALL].assign(scope="overall"),
        skills.merge(top, on=["system", "name"]).assign(scope="top_skills"),
        skills.assign(scope="all_skills"),
        skills.assign(scope="skill", skill=skills["name"]),
    ]
    return pd.concat(parts, ignore_index=True).assign(sign=1)


def group_gaps(strata: pd.DataFrame, units: pd.DataFrame) -> pd.DataFrame:
    """The strata of each gap between groups, with `group`, `versus` and `sign`."""
    groups = units[units["kind"].str.startswith(GROUP)].sort_values(["rows", "name"], ascending=[False, True])
    pairs = []
    for (system, kind), names in groups.groupby(["system", "kind"])["name"]:
        largest, *others = names.tolist()
        every = combinations(names, 2) if len(names) <= _ALL_PAIRS_UP_TO else ((largest, name) for name in others)
        pairs += [(system, kind, group, versus) for versus, group in every]
    gaps = pd.DataFrame(pairs, columns=["system", "kind", "group", "versus"], dtype=str)
    gaps = gaps[gaps["group"].isin(strata["name"].unique())]  # Those too small to show have no strata.
    signed = [gaps.assign(name=gaps["group"], sign=1), gaps.assign(name=gaps["versus"], sign=-1)]
    return pd.concat(signed).merge(strata, on=["system", "kind", "name"])


def tabulate(
    estimates: Estimates,
    labels: pd.DataFrame,
    models: Sequence[str],
    between_models: bool = False,
    is_contrast: bool = False,
) -> Iterator[pd.DataFrame]:
    """One row per labelled estimate that has responses, per model (or later model less earlier), per metric.

    It comes in parts, since with many skills and many pairs of models it has tens of millions of rows.
    """
    labels = labels[estimates.responses[labels["row"].to_numpy(np.int64)] > 0]
    subjects: list[tuple[int, int | None]] = [(m, None) for m in range(len(models))]
    if between_models:
        subjects = [(m, baseline) for m in range(len(models)) for baseline in range(m)]
    at_once = max(1, _ROWS_PER_PART // (1 + len(labels) * len(METRICS)))
    for first in range(0, max(len(subjects), 1), at_once):
        yield _tabulated(estimates, labels, models, subjects[first : first + at_once], between_models, is_contrast)


def _tabulated(
    estimates: Estimates,
    labels: pd.DataFrame,
    models: Sequence[str],
    subjects: list[tuple[int, int | None]],
    between_models: bool,
    is_contrast: bool,
) -> pd.DataFrame:
    rows = labels["row"].to_numpy(np.int64)
    value, se = np.empty((2, len(subjects), rows.size, len(METRICS)))
    for i, (model, baseline) in enumerate(subjects):
        value[i], se[i] = estimates.of_model(rows, model, baseline)
    is_share = np.array([metric.is_share for metric in METRICS.values()])
    reasons = {
        intervals.UNDEFINED: np.isnan(value),
        intervals.FEW_STUDENTS: estimates.few_students[rows, None],
        intervals.FEW_CLUSTERS: estimates.few_clusters[rows, None],
        intervals.FEW_OF_ONE_ANSWER: estimates.few_of_one_answer[rows, None],
        intervals.SMALL_SKILLS: estimates.rests_on_small_strata[rows],
    }
    # The number of the first reason that applies, or -1.
    note = np.select(list(reasons.values()), list(range(len(reasons))), -1)
    # A gate on an error still needs its standard error when every answer is suddenly wrong.
    without_se = reasons | {intervals.FEW_OF_ONE_ANSWER: reasons[intervals.FEW_OF_ONE_ANSWER] & is_share}
    se[reduce(np.logical_or, without_se.values())] = np.nan
    usable_se, degrees = np.where(note < 0, se, np.nan), estimates.degrees[rows, None]
    if between_models or is_contrast:
        low, high = intervals.interval(value, usable_se, degrees)
    else:
        low, high = intervals.interval_of_metric(value, usable_se, degrees, np.arange(len(METRICS)))

    subject, row, metric = np.indices(value.shape, dtype=np.int32).reshape(3, -1)
    names = {"model": [m for m, _ in subjects]} | ({"baseline": [b for _, b in subjects]} if between_models else {})
    text = {name: pd.Categorical(labels[name].astype("string")).take(row) for name in labels.columns.drop("row")}
    return pd.DataFrame(
        {
            "system": text.pop("system"),
            **{name: pd.Categorical.from_codes(np.array(codes, int)[subject], models) for name, codes in names.items()},
            **text,
            "metric": pd.Categorical.from_codes(metric, list(METRICS)),
            "value": value.ravel(),
            "low": low.ravel(),
            "high": high.ravel(),
            "se": se.ravel(),
            "responses": estimates.responses[rows][row],
            "students": estimates.students[rows][row],
            "note": pd.Categorical.from_codes(note.ravel(), list(reasons)),
            DEGREES: estimates.degrees[rows][row],
        }
    )
