"""Every skill: a line in a table with its flags, and the curves that the page draws when it is chosen."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from coldstart.report.cells import Share, Table
from coldstart.report.view import FINDINGS_METRIC, SystemView
from kt_spark.evaluate.intervals import MIN_STUDENTS

MASTERED, LEAST_GAIN = 0.85, 0.01
FLAGS = ("too little data", "no learning", "already mastered", "BKT on its bounds")
_MISSING = -1


def skill_table(view: SystemView) -> Table:
    """The most practised come first."""
    rates = _rates(view, "metrics").sort_values("students", ascending=False, kind="stable")
    has_data = rates["students"] >= MIN_STUDENTS
    has_early, has_late = (rates[f"{phase}_students"] >= MIN_STUDENTS for phase in ("early", "late"))
    is_mastered = has_early & (rates["early"] >= MASTERED)
    # Those who do well leave early, which can hide learning. So a gain among stayers counts too.
    gain = rates["late"] - rates["early"]
    if view.results.has("stayers"):
        stayers = _rates(view, "stayers").query(f"students >= {MIN_STUDENTS}")
        gain = np.fmax(gain, (stayers["late"] - stayers["early"]).reindex(rates.index))
    is_flat = has_early & has_late & ~is_mastered & (gain < LEAST_GAIN)
    bounded = _parameters(view).query("model == 'bkt' and on_bound")["skill"]
    flags = zip(~has_data, is_flat, is_mastered, rates.index.isin(bounded), strict=True)
    frame = {
        "skill": rates.index,
        "students": rates["students"].to_numpy(np.int64),
        f"right at {view.early}": list(map(Share, rates["early"])),
        f"right at {view.late}": list(map(Share, rates["late"])),
        "flags": [", ".join(name for name, is_set in zip(FLAGS, own, strict=True) if is_set) for own in flags],
    }
    return Table("skills", "All skills", pd.DataFrame(frame))


def _rates(view: SystemView, table: str) -> pd.DataFrame:
    spans = [view.early, view.late, "all"]
    rows = view.table(table, scope="skill", metric="base_rate", model=view.results.models[0], opportunities=spans)
    early, late, whole = (rows[rows["opportunities"] == span].set_index("skill") for span in spans)
    columns = {"students": whole["students"], "early": early["value"], "late": late["value"]}
    return pd.DataFrame(columns | {"early_students": early["students"], "late_students": late["students"]}, whole.index)


def _parameters(view: SystemView) -> pd.DataFrame:
    """Of the fits on all students."""
    return view.table("parameters", model=view.models, fold=[None], item=[None]).dropna(subset="skill")


def skill_details(view: SystemView, skills: pd.Series, most_numbers: int) -> list[dict[str, Any]]:
    """For as many of these skills as fit. Shares are in thousandths.

    `learning` has (opportunity, students, observed, low, high, and each model's prediction), end to end.
    `auc` has (value, low, high) for each model and each opportunity that is reported alone.
    """
    index, models, singles = pd.Index(skills), view.models, view.singles
    learning: list[Any] = [np.empty(0)] * len(index)
    if view.results.has("learning_curves"):
        by_model = [view.table("learning_curves", model=model) for model in models]
        cells = by_model[0]
        shares = np.column_stack([cells[["observed", "low", "high"]], *(own["predicted"] for own in by_model)])
        learning = _by_skill(np.column_stack([cells[["opportunity", "students"]], _thousandths(shares)]), cells, index)
    rows = view.table("metrics", scope="skill", metric=FINDINGS_METRIC, model=models, opportunities=singles)
    rows = rows[rows["low"].notna() & rows["skill"].isin(index)]
    auc = np.full((len(index), len(models), len(singles), 3), _MISSING)
    axes = (index, pd.Index(models), pd.Index(singles))
    places = tuple(
        axis.get_indexer(rows[name]) for axis, name in zip(axes, ("skill", "model", "opportunities"), strict=True)
    )
    auc[places] = _thousandths(rows[["value", "low", "high"]].to_numpy())
    has_auc, fitted = (auc != _MISSING).any(axis=(1, 2, 3)), _parameters(view)
    columns = [
        fitted["model"].map(view.palette.titles),
        fitted["parameter"],
        fitted["value"].round(3),
        fitted["on_bound"],
    ]
    parameters = _by_skill(np.column_stack([column.to_numpy(object) for column in columns]), fitted, index)

    sizes = [own.size + fits.size // 2 for own, fits in zip(learning, parameters, strict=True)] + has_auc * auc[0].size
    return [
        {
            "learning": learning[k].ravel().tolist(),
            "auc": auc[k].ravel().tolist() if has_auc[k] else [],
            "parameters": parameters[k].tolist(),
        }
        for k in range(max(1, int(np.searchsorted(np.cumsum(sizes), most_numbers))))
    ]


def _thousandths(shares: Any) -> Any:
    return np.where(np.isnan(shares), _MISSING, np.rint(1000 * shares)).astype(np.int64)


def _by_skill(values: Any, rows: pd.DataFrame, skills: pd.Index) -> list[Any]:
    """The lines of `values` for each skill. `rows` says whose each line is."""
    skill = skills.get_indexer(rows["skill"])
    order = np.argsort(skill, kind="stable")
    return np.split(values[order], np.searchsorted(skill[order], np.arange(len(skills))))[1:]
