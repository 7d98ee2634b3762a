"""Spans: sets of opportunities that lie in just the same ranges. With ranges 1, 1-2 and all they are 1, 2 and 3+."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kt_core.ranges import parse_range


class Spans(NamedTuple):
    of_opportunity: NDArray[np.uint8]  # The last entry serves all later opportunities.
    n_ranges_of: NDArray[np.int64]  # (span,): how many ranges it lies in.
    ranges_of: NDArray[np.int64]  # (span, k): those ranges.
    n_ranges: int

    @classmethod
    def of(cls, ranges: Sequence[str]) -> Spans:
        low, high = np.array([parse_range(label) for label in ranges]).T
        opportunities = np.arange(max(low.max(), high[high < np.inf].max(initial=0)) + 2)[:, None]
        is_inside, span = np.unique((low <= opportunities) & (opportunities <= high), axis=0, return_inverse=True)
        ranges_of = np.argsort(~is_inside, axis=1, kind="stable")
        return cls(span.ravel().astype(np.uint8), is_inside.sum(axis=1), np.ascontiguousarray(ranges_of), len(ranges))

    def of_rows(self, opportunity: NDArray[Any]) -> NDArray[np.uint8]:
        return self.of_opportunity.take(opportunity, mode="clip")
