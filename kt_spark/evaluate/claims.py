"""What the differences between models allow one to claim: a lead, or that two models are equivalent.

In: the table `differences`. Out: its p-values, the table `equivalence`, and wider intervals for predictions made on
unknown folds.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import stdtr

from kt_core.ranges import parse_range
from kt_core.schemas import DEGREES

PAIR = ["system", "model", "baseline", "scope"]
_ROUNDING = 1e-12
UNKNOWN_FOLDS = "the interval also covers that of the pooled AUC, since one model's folds are not known"


def with_p_values(table: pd.DataFrame) -> pd.DataFrame:
    """Two-sided, for a difference of zero. A row with no interval gets none."""
    rows = table.loc[table["low"].notna(), ["value", "se", DEGREES]]
    # Two models that predict alike differ by rounding alone, and with no variance.
    t = (rows["value"].abs() / rows["se"]).where(rows["value"].abs() > _ROUNDING, 0)
    return table.assign(p_value=2 * stdtr(rows[DEGREES].clip(lower=1), -t))


def with_holm(table: pd.DataFrame, family: list[str]) -> pd.DataFrame:
    """Adds `p_adjusted`. The chance that it is below x for any row of a family that does not differ is x at most."""
    rows = table.loc[table["p_value"].notna(), [*family, "p_value"]].sort_values("p_value")
    families = rows.groupby(family, observed=True, dropna=False, sort=False)
    scaled = rows["p_value"] * (families.cumcount(ascending=False) + 1)
    return table.assign(p_adjusted=scaled.groupby(families.ngroup()).cummax().clip(upper=1))


def tested_differences(differences: pd.DataFrame, with_unknown_folds: Sequence[str]) -> pd.DataFrame:
    """For one pair and metric, a family is all the skills in one range, or all the ranges of another scope."""
    table = held_to_pooled_auc(with_p_values(differences), with_unknown_folds)
    table["range_of_skill"] = table["opportunities"].where(table["scope"] == "skill")
    return with_holm(table, [*PAIR, "metric", "range_of_skill"]).drop(columns="range_of_skill")


def tested_gaps(gaps: pd.DataFrame) -> pd.DataFrame:
    """For one model, metric and range, a family is all the gaps, in all the columns of groups."""
    return with_holm(with_p_values(gaps), ["system", "model", "metric", "opportunities"])


def involves(pairs: pd.DataFrame, models: Sequence[str]) -> pd.Series:
    """Whether each row has one of these as its model or as its baseline."""
    return pairs["model"].isin(models) | pairs["baseline"].isin(models)


def held_to_pooled_auc(differences: pd.DataFrame, with_unknown_folds: Sequence[str]) -> pd.DataFrame:
    """Widens these models' intervals in `auc_within_fold`, so that a claim about them has to hold pooled too.

    Scoring within folds hides the differences between one model's five fits. That helps only the models whose folds
    those are: BKT on other folds would lose to itself.
    """
    involved = involves(differences, with_unknown_folds)
    if not involved.any():
        return differences
    # Every estimate has a row for each metric, so these two are in the same order.
    within, pooled = (involved & (differences["metric"] == metric) for metric in ("auc_within_fold", "auc"))
    widened = differences.assign(note=differences["note"].astype(object))
    for end, outer in (("low", np.minimum), ("high", np.maximum), ("p_value", np.maximum)):
        if end in differences:
            widened.loc[within, end] = outer(differences[end][within].to_numpy(), differences[end][pooled].to_numpy())
    widened.loc[within & widened["low"].notna(), "note"] = UNKNOWN_FOLDS
    return widened


def equivalence(
    differences: pd.DataFrame, attrition: pd.DataFrame, top_skills: pd.DataFrame, margin: float
) -> pd.DataFrame:
    """For each pair of models, the first opportunity from which every later one lies within the margin.

    The whole 95% interval of the difference in `auc_within_fold` must be inside it: a wide interval that
    includes zero shows nothing. The claim reaches as far as `through`, the last opportunity reported alone.

    Rows that got the fallback are the same for all models, and would make any two look alike. So the margin shrinks
    with the share of pairs of responses that the models themselves ranked.
    """
    rows = differences[(differences["metric"] == "auc_within_fold") & (differences["scope"] != "skill")]
    rows = rows[rows["opportunities"].astype("str").str.isdigit()]
    rows = rows.assign(k=[parse_range(label)[0] for label in rows["opportunities"]]).sort_values("k")
    cells = pd.MultiIndex.from_arrays([rows["system"].astype("str"), rows["scope"].astype("str"), rows["k"]])
    rows["room"] = margin * _share_of_pairs_modelled(attrition, top_skills).reindex(cells).to_numpy()
    found = []
    for pair, curve in rows.groupby(PAIR, observed=True):
        inside = (curve["low"] > -curve["room"]) & (curve["high"] < curve["room"])
        differs = (curve["low"] > margin) | (curve["high"] < -margin)
        stays_inside = inside[::-1].cummin()[::-1]  # At this opportunity and at every later one.
        from_here_on = curve["k"][stays_inside]
        if len(from_here_on):
            verdict = "equivalent"
        elif differs.iloc[-1]:
            verdict = "different"
        else:
            verdict = "undecided"
        found.append((*pair, margin, verdict, from_here_on.min(), curve["k"].max()))
    table = pd.DataFrame(found, columns=[*PAIR, "margin", "verdict", "from_opportunity", "through"])
    return table.astype(
        dict.fromkeys([*PAIR, "verdict"], "str") | {"margin": float, "from_opportunity": "Int64", "through": int}
    )


def _share_of_pairs_modelled(attrition: pd.DataFrame, top_skills: pd.DataFrame) -> pd.Series:
    """By system, scope and opportunity: the share of pairs of responses in which neither got the fallback."""
    cell = ["system", "opportunity"]
    skills = attrition.assign(pairs=(1 - attrition["fallback"] / attrition["students"]) ** 2)
    totals = skills.groupby(cell)[["fallback", "students"]].sum()
    by_scope = {
        "overall": (1 - totals["fallback"] / totals["students"]) ** 2,
        "top_skills": skills.merge(top_skills.rename(columns={"name": "skill"})).groupby(cell)["pairs"].mean(),
        "all_skills": skills.groupby(cell)["pairs"].mean(),
    }
    return pd.concat(by_scope).swaplevel(0, 1)
