"""What a table's cell can hold besides text and plain numbers. It stays a number until it is shown or exported."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd


@dataclass(frozen=True, slots=True)
class Estimate:
    """A value and its 95% interval. Any of them may be NaN."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    pattern: str = ".3f"

    @classmethod
    def of(cls, row: Any, pattern: str = ".3f") -> Estimate:
        return cls(row.value, row.low, row.high, pattern)

    @property
    def has_interval(self) -> bool:
        return not math.isnan(self.low)

    @property
    def excludes_zero(self) -> bool:
        return self.low > 1e-12 or self.high < -1e-12

    def negated(self) -> Estimate:
        return replace(self, value=-self.value, low=-self.high, high=-self.low)

    def parts(self) -> tuple[str, str]:
        """The value, and the interval in brackets if there is one."""
        if math.isnan(self.value):
            return "-", ""
        ends = f"({self.low:z{self.pattern}} to {self.high:z{self.pattern}})" if self.has_interval else ""
        return f"{self.value:z{self.pattern}}", ends

    def __str__(self) -> str:
        return " ".join(self.parts()).rstrip()


@dataclass(frozen=True, slots=True)
class Share:
    value: float

    def __str__(self) -> str:
        return "-" if math.isnan(self.value) else f"{self.value:.1%}"


class Table(NamedTuple):
    name: str
    title: str
    frame: pd.DataFrame


def cell_text(value: Any) -> str:
    if isinstance(value, str):
        return " ".join(value.split())
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:z.3f}"
    return "-" if value is None or value is pd.NA else str(value)
