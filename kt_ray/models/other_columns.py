"""A run's `features` as the inputs of a model, with nothing in them that is not known before the answer.

A `before` column is used as it is. Of an `after` column, a row gets only the student's earlier responses: the latest
value, their mean, and their mean on the row's skill.
"""

from __future__ import annotations

import json
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kt_core.jit.kernel import kernel
from kt_ray.models.base import Weights
from kt_ray.models.histories import Histories, index_in

_KEY = "other_columns.json"
_FEWEST_ROWS_OF_A_CATEGORY = 5
_AFTER_CATEGORIES = 8  # Only the most common get a history of their own.
_MOST_DEVIATIONS = 5


class Encoded(NamedTuple):
    numbers: NDArray[np.float64]  # (row, input), near 0 with a spread near 1. NaN where there is no value.
    # For each `before` category: each row's number, or -1 if it is rare or missing; and how many there are.
    categories: list[tuple[NDArray[np.int32], int]]


def learn(train: Histories) -> Weights:
    """The centre and spread of each column of numbers, and the names in each column of categories."""
    if not (train.before or train.after):
        return {}
    learned = {
        "before": {name: _describe(values, None) for name, values in train.before.items()},
        "after": {name: _describe(values, _AFTER_CATEGORIES) for name, values in train.after.items()},
    }
    return {_KEY: np.frombuffer(json.dumps(learned).encode(), np.uint8)}


def _describe(values: NDArray[Any], most_names: int | None) -> dict[str, Any]:
    if values.dtype == object:
        counts = Counter(name for name in values.tolist() if name is not None)
        return {"names": [name for name, n in counts.most_common(most_names) if n >= _FEWEST_ROWS_OF_A_CATEGORY]}
    given = _compressed(values[~np.isnan(values)])
    return {"centre": given.mean(), "spread": given.std() or 1.0} if given.size else {"centre": 0.0, "spread": 1.0}


def _compressed(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Like a logarithm, since times and counts have long tails."""
    return np.arcsinh(values)


def _standardised(values: NDArray[np.float64], learned: dict[str, Any]) -> NDArray[np.float64]:
    deviations = (_compressed(values) - learned["centre"]) / learned["spread"]
    return np.asarray(np.clip(deviations, -_MOST_DEVIATIONS, _MOST_DEVIATIONS))


def encode(weights: Weights, data: Histories) -> Encoded:
    """`weights` holds what `learn` returned."""
    numbers, categories = [np.empty((data.n_rows, 0))], []
    if _KEY not in weights:
        return Encoded(numbers[0], [])
    learned = json.loads(weights[_KEY].tobytes())
    for name, own in learned["before"].items():
        if "names" in own:
            categories.append((_numbered(data.before[name], own["names"]), len(own["names"])))
        else:
            numbers.append(_standardised(data.before[name], own)[:, None])
    responses = data.response_offsets()
    for name, own in learned["after"].items():
        if "names" in own:
            number = _numbered(data.after[name], own["names"])
            series = [1.0 * (number == k) for k in range(len(own["names"]))]
        else:
            series = [_standardised(data.after[name], own)]
        numbers += [_so_far(data.offsets, responses, data.skill, data.skills.size, values) for values in series]
    return Encoded(np.hstack(numbers), categories)


def _numbered(values: NDArray[np.object_], names: list[str]) -> NDArray[np.int32]:
    return index_in(values, np.array(names, object))[:-1]


@kernel
def _so_far(offsets: NDArray[Any], responses: NDArray[Any], skill: NDArray[Any], n_skills: int, values: Any) -> Any:
    """(row, 3): of the earlier responses, the latest value, the mean, and the mean on this skill. NaN is skipped."""
    found, on_skill = np.empty((values.size, 3)), np.zeros((n_skills, 2))
    r = 0
    for s in range(offsets.size - 1):
        latest, total, count = np.nan, 0.0, 0.0
        while responses[r] < offsets[s + 1]:
            value = values[responses[r]]
            for t in range(responses[r], responses[r + 1]):
                own = on_skill[skill[t]]
                found[t, 0], found[t, 1], found[t, 2] = latest, total / count, own[0] / own[1]
                if not np.isnan(value):  # A response's skills are distinct, so its other rows do not read this.
                    own[0], own[1] = own[0] + value, own[1] + 1
            if not np.isnan(value):
                latest, total, count = value, total + value, count + 1
            r += 1
        for t in range(offsets[s], offsets[s + 1]):
            on_skill[skill[t]] = 0
    return found
