"""One model on one pandas frame, with no Spark or Ray."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from coldstart.registry import build_model
from kt_core.errors import InputError
from kt_ray.models import fitted
from kt_ray.models.base import Model
from kt_ray.models.histories import Histories
from kt_ray.models.tabular import sorted_histories


@dataclass(frozen=True)
class FittedModel:
    model: Model
    # By skill; a whole-log model has one fit, under None.
    fits: dict[str | None, fitted.Fitted]
    # For skills that the training frame lacked.
    base_rate: float

    @property
    def parameters(self) -> pd.DataFrame:
        numbers = {
            skill: {k: float(v) for k, v in one.weights.items() if not v.ndim} for skill, one in self.fits.items()
        }
        return pd.DataFrame.from_dict(numbers, orient="index").rename_axis("skill")

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        """`p`, `p_mastered` and `fallback` for each row, under the frame's own index."""
        histories, rows = _histories(frame, self.model)
        p, mastered = np.full((2, len(frame)), np.nan)
        for skill, students in fitted.fitting_units(histories, self.model):
            if skill in self.fits:
                self.fits[skill].predict_into(p, mastered, histories, students, rows)
        columns = {"p": np.where(np.isnan(p), self.base_rate, p), "p_mastered": mastered, "fallback": np.isnan(p)}
        return pd.DataFrame(columns, index=frame.index)


def fit(one: Model | str, frame: pd.DataFrame, seed: int = 0) -> FittedModel:
    """Fit on every student of a frame with one row per response and skill.

    Its columns are student_id, skill, correct (0 or 1), order or timestamp, and optionally item_id.
    """
    chosen = build_model(one, {}) if isinstance(one, str) else one
    histories, _ = _histories(frame, chosen)
    fits = {
        skill: fitted.fit(chosen, histories.select(students), np.random.default_rng(seed))
        for skill, students in fitted.fitting_units(histories, chosen)
    }
    return FittedModel(chosen, fits, (histories.correct.sum() + 1) / (histories.n_rows + 2))


def _histories(frame: pd.DataFrame, chosen: Model) -> tuple[Histories, np.ndarray]:
    """Takes only clean data: the rules for anything else belong to `run`."""
    moment = "order" if "order" in frame or "timestamp" not in frame else "timestamp"
    needed = ["student_id", "skill", "correct", moment]
    advice = "Clean the frame, or give it to coldstart.run, which reads logs as they come."
    if frame.empty or not {*needed} <= {*frame.columns} or frame[needed].isna().any(axis=None):
        raise InputError(f"The frame needs rows, and the columns {', '.join(needed)} with no gaps. {advice}")
    if not frame["correct"].isin([0, 1]).all() or frame[moment].dtype.kind not in "iufM":
        raise InputError(f"`correct` must be 0 or 1, and `{moment}` numbers or datetimes. {advice}")
    rows = frame.reset_index(drop=True).sort_values(moment, kind="stable")
    key = ["student_id", moment, *["item_id"] * ("item_id" in frame)]
    is_keyed = moment == "order" or "item_id" in frame
    response = (
        rows.groupby(key, sort=False, dropna=False).ngroup() if is_keyed else pd.Series(range(len(rows)), rows.index)
    )
    text = frame["skill"].astype(str)
    if rows.assign(response=response).duplicated(["response", "skill"]).any() or text.str.contains("~~").any():
        raise InputError(f"The frame must have exactly one row for each response and skill. {advice}")
    if (rows["correct"].groupby(response).nunique() > 1).any():
        raise InputError(f"Rows that share {', '.join(key)} are one response, but their outcomes differ. {advice}")
    table = {
        "student": frame["student_id"].astype(str),
        "position": response.sort_index(),
        "skill": text,
        "correct": frame["correct"].astype(int),
    }
    if "item_id" in frame:
        table["item"] = frame["item_id"].convert_dtypes().astype("string")
    if "timestamp" in frame and frame["timestamp"].dtype.kind in "iufM":
        is_date = frame["timestamp"].dtype.kind == "M"
        table["timestamp"] = (
            frame["timestamp"] if is_date else pd.to_datetime(frame["timestamp"], unit="s")
        ).dt.as_unit("us")
    return sorted_histories(pa.table({name: pa.array(column) for name, column in table.items()}), chosen.per_skill)
