"""From which opportunity on two models are equivalent."""

from __future__ import annotations

import pandas as pd

from kt_core.ranges import parse_range

PAIR = ["system", "model", "baseline", "scope"]


def equivalence(differences: pd.DataFrame, margin: float) -> pd.DataFrame:
    """For each pair of models, the first opportunity from which every later one lies within the margin.

    The whole 95% interval of the difference in `auc_within_fold` must be inside it: a wide interval that
    includes zero shows nothing. The claim reaches as far as `through`, the last opportunity reported alone.
    """
    rows = differences[(differences["metric"] == "auc_within_fold") & (differences["scope"] != "skill")]
    rows = rows[rows["opportunities"].astype("str").str.isdigit()]
    rows = rows.assign(k=[parse_range(label)[0] for label in rows["opportunities"]]).sort_values("k")
    found = []
    for pair, curve in rows.groupby(PAIR, observed=True):
        inside = (curve["low"] > -margin) & (curve["high"] < margin)
        differs = (curve["low"] > margin) | (curve["high"] < -margin)
        from_here_on = curve["k"][inside[::-1].cummin()[::-1]]
        verdict = "equivalent" if len(from_here_on) else "different" if differs.iloc[-1] else "undecided"
        found.append((*pair, margin, verdict, from_here_on.min(), curve["k"].max()))
    table = pd.DataFrame(found, columns=[*PAIR, "margin", "verdict", "from_opportunity", "through"])
    return table.astype(
        dict.fromkeys([*PAIR, "verdict"], "str") | {"margin": float, "from_opportunity": "Int64", "through": int}
    )
