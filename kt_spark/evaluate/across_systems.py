"""One estimate of the paper's finding from all systems. In: the table `lead_changes`. Out: `across_systems`.

It is a random-effects meta-analysis, in which each system has a true value of its own. Their spread is DerSimonian and
Laird's estimate. The interval of their mean is Hartung and Knapp's, which allows for how few the systems are.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from kt_core.schemas import RESULT_TABLES
from kt_spark.evaluate.claims import involves

_SUBJECT = ["model", "baseline", "scope", "metric"]


def across_systems(lead_changes: pd.DataFrame, with_unknown_folds: Sequence[str] = ()) -> pd.DataFrame:
    """Over the systems that have an interval, where there are two or more."""
    usable = lead_changes[lead_changes["low"].notna() & (lead_changes["se"] > 0)]
    rows = [
        dict(zip(_SUBJECT, subject, strict=True)) | _pooled(own["value"].to_numpy(), own["se"].to_numpy() ** 2)
        for subject, own in usable.groupby(_SUBJECT, observed=True)
        if len(own) > 1
    ]
    table = pd.DataFrame(rows, columns=RESULT_TABLES["across_systems"].names)
    # As for one system, a claim about predictions on unknown folds has to hold in the pooled AUC too.
    is_involved = involves(table, with_unknown_folds)
    of_both = table[is_involved & table["metric"].isin(["auc", "auc_within_fold"])].groupby(_SUBJECT[:-1])
    for end, outer in {"low": "min", "high": "max", "next_low": "min", "next_high": "max"}.items():
        table.loc[is_involved & (table["metric"] == "auc_within_fold"), end] = of_both[end].transform(outer)
    return table


def _pooled(value: NDArray[np.float64], variance: NDArray[np.float64]) -> dict[str, Any]:
    n = value.size

    def mean_and_squares(weights: NDArray[np.float64]) -> tuple[float, float]:
        """The weighted mean, and the weighted sum of squares around it."""
        mean = float(np.average(value, weights=weights))
        return mean, float(weights @ (value - mean) ** 2)

    precision = 1 / variance
    _, cochran_q = mean_and_squares(precision)
    # The variance between the systems' true values.
    between = max(cochran_q - (n - 1), 0) / (precision.sum() - precision @ precision / precision.sum())
    weights = 1 / (variance + between)
    mean, squares = mean_and_squares(weights)
    se = np.sqrt(max(squares / (n - 1), 1) / weights.sum())
    half = stdtrit(n - 1, 0.975) * se
    # Where a further system would lie. Two systems cannot say.
    reach = stdtrit(n - 2, 0.975) * np.sqrt(between + se**2) if n > 2 else np.nan
    ends = {"low": mean - half, "high": mean + half, "next_low": mean - reach, "next_high": mean + reach}
    return {"value": mean, "se": se, "spread": np.sqrt(between), "systems": n, **ends}
