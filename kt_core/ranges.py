"""Ranges of opportunities, as they are written in settings and tables: `3`, `3-8`, `3+` and `all`."""

import math
import re

_HIGHEST_NAMED = 1000


def parse_range(label: str) -> tuple[int, float]:
    """The first and last opportunity of a range. An open range ends at infinity."""
    if label == "all":
        return 1, math.inf
    match = re.fullmatch(r"([1-9]\d*)(?:(\+)|-([1-9]\d*))?", label)
    if match:
        first, last = int(match[1]), int(match[3] or match[1])
        if first <= last <= _HIGHEST_NAMED:
            return first, math.inf if match[2] else last
    raise ValueError(f"a range of opportunities is written 3, 3-8, 3+ or all, from 1 to {_HIGHEST_NAMED}")


def single_opportunities(labels: list[str]) -> list[str]:
    return sorted((label for label in labels if label.isdigit()), key=int)
