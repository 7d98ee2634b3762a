"""From a table of responses to `Histories`, and to a prediction for each of its rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kt_core.column_names import AFTER, BEFORE
from kt_core.grouping import run_starts, sorting_within
from kt_ray.models.base import Model
from kt_ray.models.fitted import Fits, NumbersBySkill, fitting_units
from kt_ray.models.histories import UNKNOWN, Histories, renumber


def sorted_histories(responses: pa.Table, per_skill: bool) -> tuple[Histories, NDArray[np.int64]]:
    """The histories in a table, and the table row behind each of their rows.

    The table has student, position, skill and correct, and may have item, timestamp and features. The result does
    not depend on its row order. With `per_skill`, a history is one student's rows on one skill, and the
    histories of a skill stand together.
    """
    student, _ = _codes(responses["student"])
    skill, skills = _codes(responses["skill"])
    position = responses["position"].to_numpy().astype(np.int32)
    rows = sorting_within(student, position, skill)
    if per_skill:
        rows = rows[sorting_within(skill[rows])]
    starts = run_starts(student[rows], skill[rows]) if per_skill else run_starts(student[rows])
    absent = pa.chunked_array([pa.nulls(len(responses))])
    present = responses.column_names
    item, items = _codes(responses["item"] if "item" in present else absent)
    microseconds = (responses["timestamp"] if "timestamp" in present else absent).cast(pa.int64())
    histories = Histories(
        offsets=np.append(np.flatnonzero(starts), rows.size),
        position=position[rows],
        skill=skill[rows],
        item=item[rows],
        time=microseconds.to_numpy()[rows] / 1e6,
        correct=responses["correct"].to_numpy().astype(np.int8)[rows],
        skills=skills,
        items=items,
        before=_features(responses, BEFORE, rows),
        after=_features(responses, AFTER, rows),
    )
    return histories, rows


def _features(responses: pa.Table, prefix: str, rows: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
    found = {}
    for name in responses.column_names:
        if name.startswith(prefix) and pa.types.is_floating(responses[name].type):
            found[name.removeprefix(prefix)] = responses[name].to_numpy()[rows]
        elif name.startswith(prefix):
            codes, names = _codes(responses[name])
            found[name.removeprefix(prefix)] = np.array([*names, None], object)[codes[rows]]
    return found


class Predicted(NamedTuple):
    p: NDArray[np.float64]
    p_mastered: NDArray[np.float64]  # NaN where the model has no such state.
    fallback: NDArray[np.bool_]


def predict_responses(
    model: Model, fits: Fits | NumbersBySkill, fallback_rates: NDArray[np.float64], responses: pa.Table
) -> Predicted:
    """Each student gets the fit of their own fold. A skill that it never met gets the (fold, opportunity) rate."""
    histories, rows = sorted_histories(responses, model.per_skill)
    folds = responses["fold"].to_numpy()
    fold_of = folds[rows[histories.offsets[:-1]]]
    p, mastered = np.full((2, len(responses)), np.nan)
    if isinstance(fits, NumbersBySkill):
        made = fits.predict(model, histories, fold_of)
        p[rows], mastered[rows] = made.p, made.p_mastered
    else:
        present = np.unique(fold_of).tolist()
        for skill, students in fitting_units(histories, model):
            for fold in present:
                held_out = students[fold_of[students] == fold]
                if held_out.size and (skill, fold) in fits:
                    fits[skill, fold].predict_into(p, mastered, histories, held_out, rows)
    fallback = np.isnan(p)
    p[fallback] = fallback_at(fallback_rates, folds[fallback], responses["opportunity"].to_numpy()[fallback])
    return Predicted(p, mastered, fallback)


def fallback_at(rates: NDArray[np.float64], fold: Any, opportunity: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(rates[fold, np.minimum(opportunity, rates.shape[1]) - 1])


def _codes(column: pa.ChunkedArray) -> tuple[NDArray[np.int32], NDArray[np.object_]]:
    """Codes that sort as the names do."""
    if pa.types.is_null(column.type):
        column = column.cast(pa.string())
    encoded = column.combine_chunks().dictionary_encode()
    # A column that was a dictionary already may list names that none of its rows has.
    indices, used = renumber(np.array(encoded.indices.fill_null(UNKNOWN), np.int32), len(encoded.dictionary))
    names = encoded.dictionary.take(used)
    order = pc.sort_indices(names).to_numpy()
    code = np.full(order.size + 1, UNKNOWN, np.int32)
    code[order] = np.arange(order.size)
    return code[indices], np.asarray(names.take(order))
