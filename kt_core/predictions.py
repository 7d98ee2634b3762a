"""From rows of `responses` to rows of `predictions`."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kt_core.column_names import LOGGED, TRAINS_FOLDS, is_feature
from kt_core.schemas import PREDICTIONS, with_extra_columns


def prediction_rows(
    responses: pa.Table,
    model: str,
    p: NDArray[np.float64],
    p_mastered: NDArray[np.float64] | None = None,
    fallback: NDArray[np.bool_] | None = None,
) -> pa.Table:
    """NaN becomes null."""
    n = len(responses)
    kept = [
        name
        for name in responses.column_names
        if not (name == TRAINS_FOLDS or name.startswith(LOGGED) or is_feature(name))
    ]
    predicted = {
        "model": pa.DictionaryArray.from_arrays(np.zeros(n, np.int32), [model]),
        "p": pa.array(p, from_pandas=True),
        "p_mastered": pa.nulls(n, pa.float64()) if p_mastered is None else pa.array(p_mastered, from_pandas=True),
        "fallback": pa.repeat(False, n) if fallback is None else pa.array(fallback),
    }
    return with_extra_columns(PREDICTIONS, {name: responses[name] for name in kept} | predicted)
