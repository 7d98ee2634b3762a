"""Spans: sets of opportunities that lie in just the same ranges. With ranges 1, 1-2 and all they are 1, 2 and 3+.

A stayer is a student who reaches the last listed opportunity of a skill. Their figures come from the same ranking as
everyone's: each range has a twin that holds only stayers, and each span a twin that lies in both kinds of range.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kt_core.jit import LANES
from kt_core.ranges import parse_range

# In each of its ranges a row has two places: among all the rows with the other answer, and among those of its fold.
POOLED, IN_FOLD = 0, 1


class Spans(NamedTuple):
    of_opportunity: NDArray[np.uint8]  # The last entry serves all later opportunities.
    # These are unsigned, which spares the kernels a test for an index that counts from the end.
    n_ranges_of: NDArray[np.uint8]  # (span,): how many ranges it lies in.
    ranges_of: NDArray[np.uint8]  # (span, k): those ranges.
    is_inside: NDArray[np.uint32]  # (span, range), with spare ranges up to a whole number of vectors.
    n_ranges: int
    to_stayers: int  # What to add to a span, or 0 if there are no twins.

    @classmethod
    def of(cls, ranges: Sequence[str], with_stayers: bool = False) -> Spans:
        low, high = np.array([parse_range(label) for label in ranges]).T
        opportunities = np.arange(max(low.max(), high[high < np.inf].max(initial=0)) + 2)[:, None]
        is_inside, span = np.unique((low <= opportunities) & (opportunities <= high), axis=0, return_inverse=True)
        to_stayers = len(is_inside) if with_stayers else 0
        if with_stayers:
            is_inside = np.block([[is_inside, np.zeros_like(is_inside)], [is_inside, is_inside]])
        n_ranges = is_inside.shape[1]
        return cls(
            of_opportunity=span.ravel().astype(np.uint8),
            n_ranges_of=is_inside.sum(axis=1, dtype=np.uint8),
            ranges_of=np.argsort(~is_inside, axis=1, kind="stable").astype(np.uint8, order="C"),
            is_inside=np.pad(is_inside, [(0, 0), (0, -n_ranges % LANES)]).astype(np.uint32, order="C"),
            n_ranges=n_ranges,
            to_stayers=to_stayers,
        )

    def of_rows(self, opportunity: NDArray[Any]) -> NDArray[np.uint8]:
        return self.of_opportunity.take(opportunity, mode="clip")
