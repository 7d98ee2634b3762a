"""Each skill at each opportunity: how many students reach it, how many are right, and what the models predict.

In: lined-up rows, a block at a time. Out: sums that add up over blocks, and then `attrition` and `learning_curves`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from kt_core.grouping import group_ids, is_first
from kt_core.keys import pair_key, pair_of
from kt_spark.evaluate.intervals import MIN_CLUSTERS, wilson
from kt_spark.evaluate.line_up import LinedUp


def sums_by_cell(rows: LinedUp, is_clustered: bool) -> pd.DataFrame:
    """Indexed by a `pair_key` of skill and opportunity. A student has one row in a cell at most."""
    cell, keys = pd.factorize(pair_key(rows.skill, rows.opportunity), sort=True)
    sums: dict[str, Any] = {
        "students": np.bincount(cell),
        "fallback": np.bincount(cell[rows.fallback], minlength=keys.size),
    }
    sums |= {"rights": np.bincount(cell, rows.correct)} | {f"p{m}": np.bincount(cell, p) for m, p in enumerate(rows.p)}
    if is_clustered:
        part = group_ids(cell, rows.cluster)
        n, rights = np.bincount(part), np.bincount(part, rows.correct)
        terms: dict[str, Any] = {
            "clusters": n > 0,
            "n_n": n * n,
            "n_rights": n * rights,
            "rights_rights": rights * rights,
        }
        sums |= {name: np.bincount(cell[is_first(part)], term) for name, term in terms.items()}
    return pd.DataFrame(sums, keys)


def curve_tables(sums: pd.DataFrame, units: pd.DataFrame, models: Sequence[str]) -> dict[str, pd.DataFrame]:
    skill, opportunity = pair_of(sums.index.to_numpy())
    cells = units.loc[skill, ["system", "name"]].rename(columns={"name": "skill"}).reset_index(drop=True)
    sums = sums.reset_index(drop=True)
    cells = cells.assign(opportunity=opportunity, students=sums["students"])
    observed = sums["rights"] / sums["students"]
    low, high = wilson(observed, _effective_students(sums, observed), 1.96)
    curves = cells.assign(observed=observed, low=low, high=high)
    by_model = (curves.assign(model=name, predicted=sums[f"p{m}"] / sums["students"]) for m, name in enumerate(models))
    return {
        "attrition": cells.assign(fallback=sums["fallback"]),
        "learning_curves": pd.concat(by_model, ignore_index=True),
    }


def _effective_students(sums: pd.DataFrame, observed: pd.Series) -> pd.Series:
    """Classmates answer alike, so under a split by a column they count as fewer, by the design effect."""
    if "clusters" not in sums:
        return sums["students"]
    clustered = sums["rights_rights"] - 2 * observed * sums["n_rights"] + observed**2 * sums["n_n"]
    effect = clustered * sums["clusters"] / (sums["clusters"] - 1) / (sums["students"] * observed * (1 - observed))
    return (sums["students"] / effect.fillna(1).clip(1, sums["students"])).where(sums["clusters"] >= MIN_CLUSTERS)
