"""One system's share of a run's tables, with the look-ups that the report needs."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from coldstart.configuration.catalog import EXPLANATION
from coldstart.run_tables import RunTables
from kt_core.ranges import single_opportunities

FINDINGS_METRIC = "auc_within_fold"


class Estimate(NamedTuple):
    """A value and its 95% interval. Any of them may be NaN."""

    value: float = float("nan")
    low: float = float("nan")
    high: float = float("nan")

    @property
    def has_interval(self) -> bool:
        return not math.isnan(self.low)

    @property
    def excludes_zero(self) -> bool:
        return self.low > 1e-12 or self.high < -1e-12

    def negated(self) -> Estimate:
        return Estimate(-self.value, -self.high, -self.low)

    def text(self, pattern: str = ".3f") -> str:
        if math.isnan(self.value):
            return "-"
        ends = f" ({self.low:z{pattern}} to {self.high:z{pattern}})" if self.has_interval else ""
        return f"{self.value:z{pattern}}{ends}"

    @classmethod
    def of(cls, row: Any) -> Estimate:
        return cls(row.value, row.low, row.high)


class SystemView:
    def __init__(self, results: RunTables, system: str) -> None:
        self.results, self.system, self.settings = results, system, results.evaluation
        self.early, self.late = self.settings.early, self.settings.late
        self.singles = single_opportunities(self.settings.ranges())
        self.top_skills = results.top_skills(system)
        self._lookups: dict[str, dict[tuple[str, ...], Estimate]] = {}

    @cached_property
    def explains(self) -> bool:
        return all(name in self.results.models for *pair, _ in EXPLANATION for name in pair)

    @cached_property
    def models(self) -> list[str]:
        """Those to show everywhere: not the ones that were only fitted to explain a lead."""
        asked = self.results.ledger.settings["models"] or []
        helpers = {"lr-own", "lr-skills", "lr-item", "dkvmn-apart"} - {*asked} if self.explains else set()
        return [name for name in self.results.models if name not in helpers]

    @cached_property
    def fallback_share(self) -> float:
        """Of the rows scored, for the model that gave most of them the fallback."""
        counts = (fit.systems.get(self.system) for fit in self.results.ledger.fits.values())
        return max((own.fallback / own.rows for own in counts if own and own.rows), default=0.0)

    def table(self, name: str, **equal: Any) -> pd.DataFrame:
        """This system's rows of a table, where each named column has the value given, or one of a list."""
        table = self.results.table(name)
        keep = table["system"] == self.system
        for column, value in equal.items():
            keep &= table[column].isin(value) if isinstance(value, list) else table[column] == value
        return table[keep]

    def _lookup(self, name: str, *keys: str) -> dict[tuple[str, ...], Estimate]:
        if name not in self._lookups:
            rows = self.table(name, scope=["overall", "top_skills", "all_skills"])
            self._lookups[name] = {
                tuple(getattr(row, key) for key in keys): Estimate.of(row) for row in rows.itertuples()
            }
        return self._lookups[name]

    def estimate(self, model: str, span: str, scope: str = "overall", metric: str = FINDINGS_METRIC) -> Estimate:
        lookup = self._lookup("metrics", "model", "opportunities", "scope", "metric")
        return lookup.get((model, span, scope, metric), Estimate())

    def lead(self, model: str, over: str, span: str, scope: str = "overall", metric: str = FINDINGS_METRIC) -> Estimate:
        lookup = self._lookup("differences", "model", "baseline", "opportunities", "scope", "metric")
        return _either_way(lookup, model, over, span, scope, metric)

    def lead_change(self, model: str, over: str, scope: str = "overall") -> Estimate:
        """The early lead less the late one."""
        lookup = self._lookup("lead_changes", "model", "baseline", "scope", "metric")
        return _either_way(lookup, model, over, scope, FINDINGS_METRIC)

    def of_pair(self, name: str, model: str, other: str, **equal: Any) -> pd.DataFrame:
        """Rows about two models, whichever of them is the baseline."""
        return self.table(name, model=[model, other], baseline=[model, other], **equal)

    def ranking(self, span: str) -> list[str]:
        """The models whose estimate is defined, best first."""
        values = {name: self.estimate(name, span).value for name in self.models}
        return sorted((name for name, value in values.items() if not math.isnan(value)), key=lambda name: -values[name])

    @cached_property
    def reference(self) -> str:
        """The model that leads are measured from. It is not chosen by its results."""
        return next(name for name in ("bkt", "pfa", *self.models) if name in self.models)

    @property
    def challengers(self) -> list[str]:
        return [name for name in self.models if name != self.reference]

    @cached_property
    def leader(self) -> str | None:
        """The best of the others at first attempts."""
        return next((name for name in self.ranking(self.early) if name != self.reference), None)


def _either_way(lookup: dict[tuple[str, ...], Estimate], model: str, over: str, *rest: str) -> Estimate:
    return lookup.get((model, over, *rest)) or lookup.get((over, model, *rest), Estimate()).negated()
