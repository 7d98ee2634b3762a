"""BKT's recurrence, which every kind of BKT predicts with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kt_core.jit.kernel import kernel
from kt_ray.models.histories import Histories

Floats = NDArray[np.float64]


def trace(data: Histories, of_history: Mapping[str, Any], guess: Any, slip: Any) -> tuple[Floats, Floats]:
    """P(correct) and P(not mastered) before each answer. `data` has a history for each student and skill.

    `of_history` has prior, learn and perhaps forget. `guess` and `slip` are by row. Any of them may be one number.
    """
    prior, learn, forget = (
        np.full(data.n_students, of_history.get(name, 0.0)) for name in ("prior", "learn", "forget")
    )
    return _trace(
        data.correct, data.offsets, prior, learn, forget, np.full(data.n_rows, guess), np.full(data.n_rows, slip)
    )


@kernel
def _trace(
    correct: NDArray[np.int8],
    offsets: NDArray[np.int64],
    prior: Floats,
    learn: Floats,
    forget: Floats,
    guess: Floats,
    slip: Floats,
) -> tuple[Floats, Floats]:
    """With u = P(not mastered), first 1 - prior:

        p = u guess + (1 - u)(1 - slip)
        q = u guess / p if correct, else u (1 - guess) / (1 - p);   next u = q (1 - learn) + (1 - q) forget

    It is u that is tracked, because 1 - u rounds to 1 after a run of right answers and never comes back.
    """
    p, unmastered = np.empty(correct.size), np.empty(correct.size)
    for s in range(offsets.size - 1):
        u = 1 - prior[s]
        for t in range(offsets[s], offsets[s + 1]):
            unmastered[t] = u
            p[t] = u * guess[t] + (1 - u) * (1 - slip[t])
            q = u * guess[t] / p[t] if correct[t] else u * (1 - guess[t]) / (1 - p[t])
            u = max(q * (1 - learn[s]) + (1 - q) * forget[s], 1e-300)
    return p, unmastered
