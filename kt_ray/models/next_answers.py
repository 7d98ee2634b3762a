"""Predicting one student's next answer to each of several candidate questions.

The history is replayed through the model's ordinary `predict`, with a candidate as its last response. No model reads
the answer that it predicts, so the candidate's made-up answer plays no part.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kt_core.grouping import Index, rows_by_number
from kt_ray.models.base import Model, Prediction
from kt_ray.models.fitted import Fits, NumbersBySkill
from kt_ray.models.histories import Histories
from kt_ray.models.tabular import Predicted, fallback_at


class Question(NamedTuple):
    rows: Histories  # The student's past rows, and after them those of every candidate, all at the next position.
    candidate: Index  # For each of the latter, the number of its candidate, from 0.

    @property
    def n_past(self) -> int:
        return self.rows.n_rows - self.candidate.size

    def replayed(self, past: NDArray[np.bool_], own: NDArray[np.bool_]) -> tuple[Histories, Index]:
        """A history for each row of these masks, over past rows and candidates' rows; and where the latter stand."""
        chosen = np.hstack([past, own])
        rows = np.nonzero(chosen)[1]
        return self.rows.take(rows, np.append(0, np.cumsum(chosen.sum(axis=1)))), np.flatnonzero(rows >= self.n_past)


def predict_next(
    model: Model, fits: Fits | NumbersBySkill, fold: int, fallback_rates: NDArray[np.float64], question: Question
) -> Predicted:
    """For each of the candidates' rows."""
    n_past, n_rows, skill = question.n_past, question.candidate.size, question.rows.skill
    has_same_skill = skill[n_past:, None] == skill[:n_past]
    if model.per_skill:
        made = _by_skill(model, fits, fold, *question.replayed(has_same_skill, np.eye(n_rows, dtype=np.bool_)))
    else:
        assert isinstance(fits, dict)
        # Each candidate follows a copy of the history of its own, unless the model lets them all share one.
        copy = np.zeros_like(question.candidate) if model.predicts_rows_apart else question.candidate
        own = copy == np.arange(copy[-1] + 1)[:, None]
        made = fits[None, fold].predict_rows(*question.replayed(np.ones((len(own), n_past), np.bool_), own))
    fallback = np.isnan(made.p)
    p = np.where(fallback, fallback_at(fallback_rates, fold, 1 + has_same_skill.sum(axis=1)), made.p)
    return Predicted(p, np.full(n_rows, np.nan) if made.p_mastered is None else made.p_mastered, fallback)


def _by_skill(model: Model, fits: Fits | NumbersBySkill, fold: int, data: Histories, rows: Index) -> Prediction:
    if isinstance(fits, NumbersBySkill):
        return fits.predict(model, data, np.full(data.n_students, fold)).at(rows)
    p, mastered = np.full((2, data.n_rows), np.nan)
    for skill, students in rows_by_number(data.skill[rows]):
        if fitted := fits.get((data.skills[skill], fold)):
            fitted.predict_into(p, mastered, data, students, np.arange(data.n_rows))
    return Prediction(p[rows], mastered[rows])
