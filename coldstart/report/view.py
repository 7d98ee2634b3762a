"""One system's share of a run's tables, with the look-ups that the report needs."""

from __future__ import annotations

import math
from copy import copy
from functools import cache, cached_property, reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from coldstart.configuration.catalog import BUILT_IN, EXPLANATION
from coldstart.report.cells import Estimate
from coldstart.report.model_names import Palette
from coldstart.run_tables import RunTables
from kt_core.grouping import Index
from kt_core.manifest import SystemFacts
from kt_core.ranges import single_opportunities
from kt_spark.evaluate.intervals import MIN_CLUSTERS

FINDINGS_METRIC = "auc_within_fold"
LONGEST_CURVE = 20
# From this share of rows with the fallback, nothing is concluded about the models.
_FALLBACK_TO_WITHHOLD = 0.5
_USUAL_CHALLENGERS = ("dkvmn", "boost", "simplekt", "dkt")


class _BySystem:
    """A run's tables, each read once and sorted into its systems."""

    def __init__(self, results: RunTables) -> None:
        self._results = results
        self._tables: dict[str, tuple[pa.Table, dict[str, Index]]] = {}

    def _wanted(self, name: str) -> Any:
        """With many skills and models, the rows on single skills are tens of millions. The report shows few of them."""
        is_rate = (pc.field("metric") == "base_rate") & (pc.field("model") == self._results.models[0])
        if name == "training_sizes":
            return pc.field("scope") != "skill"
        if name == "stayers":
            return (pc.field("scope") != "skill") | is_rate
        if name == "learning_curves":
            return pc.field("opportunity") <= LONGEST_CURVE
        if name == "differences":
            is_shown = (pc.field("metric") == FINDINGS_METRIC) & pc.field("low").is_valid()
            return (pc.field("scope") != "skill") | is_shown
        return None

    def rows(self, name: str, system: str) -> pa.Table:
        if name not in self._tables:
            table = self._results.read(name, filters=self._wanted(name))
            names = table["system"].combine_chunks().dictionary_encode()
            places = pd.Series(names.indices).groupby(names.indices.to_numpy()).indices
            self._tables[name] = table.combine_chunks(), {names.dictionary[k].as_py(): places[k] for k in places}
        table, rows = self._tables[name]
        return table if len(rows) == 1 and system in rows else table.take(rows.get(system, np.empty(0, np.int64)))


def views_of(results: RunTables) -> list[SystemView]:
    tables = _BySystem(results)
    return [SystemView(results, system, tables) for system in results.systems]


def has_too_many_systems_to_draw(results: RunTables) -> bool:
    return len(results.systems) > results.ledger.settings.get("max_systems_drawn", math.inf)


class SystemView:
    def __init__(self, results: RunTables, system: str, tables: _BySystem) -> None:
        self._rows = cache(lambda name: tables.rows(name, system))
        self.results, self.system, self.settings = results, system, results.evaluation
        self.early, self.late = self.settings.early, self.settings.late
        self.singles = single_opportunities(self.settings.ranges())
        self.top_skills = results.top_skills(system)
        self._lookups: dict[tuple[str, str], dict[tuple[str, ...], Estimate]] = {}
        self.palette = Palette(results.models)
        self._uses_titles = False

    def with_titles(self) -> SystemView:
        """For the page. On a terminal and in Python, a model goes by the name that one types."""
        view = copy(self)
        view._uses_titles = True
        return view

    def name(self, model: str) -> str:
        return self.palette.titles[model] if self._uses_titles else model

    @property
    def facts(self) -> SystemFacts:
        return self.results.ledger.systems[self.system]

    @property
    def first_span(self) -> str:
        """The first opportunity that is reported alone; or, if none is, the early range."""
        return self.singles[0] if self.singles else self.early

    @cached_property
    def explains(self) -> bool:
        """Whether the run has all the models that `--explain` fits."""
        return all(name in self.results.models for *pair, _ in EXPLANATION for name in pair)

    @cached_property
    def models(self) -> list[str]:
        """Those to show everywhere: not the ones that were only fitted to explain a lead."""
        asked = [*(self.results.ledger.settings["models"] or []), *self._compared]
        helpers = {"lr-own", "lr-skills", "lr-item", "dkvmn-apart"} - {*asked} if self.explains else set()
        return [name for name in self.results.models if name not in helpers]

    @cached_property
    def fallback_shares(self) -> dict[str, float]:
        """Of the rows scored, for each model that gave any of them the fallback."""
        counts = {name: self.results.ledger.fits[name].systems.get(self.system) for name in self.models}
        return {name: own.fallback / own.rows for name, own in counts.items() if own and own.fallback}

    @property
    def has_too_few_clusters(self) -> bool:
        return 0 < (self.facts.clusters or 0) < MIN_CLUSTERS

    @property
    def fallback_share(self) -> float:
        return max(self.fallback_shares.values(), default=0.0)

    @property
    def has_too_much_fallback(self) -> bool:
        """Whether so many rows got the fallback that the models cannot be judged."""
        return self.fallback_share >= _FALLBACK_TO_WITHHOLD

    def table(self, name: str, **equal: Any) -> pd.DataFrame:
        """This system's rows of a table, where each named column has the value given, or one of a list."""
        return self._selected(name, equal).to_pandas(use_threads=False)

    def _selected(self, name: str, equal: dict[str, Any]) -> pa.Table:
        table, matches = self._rows(name), []
        for column, value in equal.items():
            choices = pa.array(value if isinstance(value, list) else [value], table[column].type)
            matches.append(pc.is_in(table[column], choices))
        return table.filter(reduce(pc.and_, matches)) if matches else table

    def records(self, name: str, **equal: Any) -> list[Any]:
        """The same rows, with their columns as attributes. For a few rows this is far quicker than a frame."""
        table = self._selected(name, equal)
        missing = {field.name: math.nan if pa.types.is_floating(field.type) else None for field in table.schema}
        return [
            SimpleNamespace(**{key: missing[key] if value is None else value for key, value in row.items()})
            for row in table.to_pylist()
        ]

    def _lookup(self, name: str, metric: str, *keys: str) -> dict[tuple[str, ...], Estimate]:
        if (name, metric) not in self._lookups:
            rows = self._selected(name, {"metric": metric, "scope": ["overall", "top_skills", "all_skills"]})
            labels = zip(*(rows[key].to_pylist() for key in keys), strict=True)
            estimates = map(
                Estimate, *(rows[field].to_numpy().tolist() for field in ("value", "low", "high")), strict=True
            )
            self._lookups[name, metric] = dict(zip(labels, estimates, strict=True))
        return self._lookups[name, metric]

    def estimate(self, model: str, span: str, scope: str = "overall", metric: str = FINDINGS_METRIC) -> Estimate:
        return self._lookup("metrics", metric, "model", "opportunities", "scope").get((model, span, scope), Estimate())

    def lead(self, model: str, over: str, span: str, scope: str = "overall") -> Estimate:
        lookup = self._lookup("differences", FINDINGS_METRIC, "model", "baseline", "opportunities", "scope")
        return _either_way(lookup, model, over, span, scope)

    def lead_change(self, model: str, over: str, scope: str = "overall", table: str = "lead_changes") -> Estimate:
        """The early lead less the late one."""
        lookup = self._lookup(table, FINDINGS_METRIC, "model", "baseline", "scope")
        return _either_way(lookup, model, over, scope)

    def holds(self, model: str, scope: str = "overall") -> str:
        """Whether the paper's finding holds: the model is ahead early, and by more than it is later."""
        change = self.lead_change(model, self.reference, scope)
        early = self.lead(model, self.reference, self.early, scope)
        if self.has_too_much_fallback:
            return "cannot tell"
        clear = [one for one in (change, early) if one.excludes_zero]
        if not all(one.value > 0 for one in clear):
            return "no"
        return "yes" if len(clear) == 2 else "cannot tell"

    def of_pair(self, name: str, model: str, other: str, **equal: Any) -> pd.DataFrame:
        """Rows about two models, whichever of them is the baseline."""
        return self.table(name, model=[model, other], baseline=[model, other], **equal)

    def ranking(self, span: str) -> list[str]:
        """The models whose estimate is defined, best first."""
        values = {name: self.estimate(name, span).value for name in self.models}
        return sorted((name for name, value in values.items() if not math.isnan(value)), key=lambda name: -values[name])

    def level_with_best(self, span: str) -> list[str]:
        """The other models of the ranking that the best one does not clearly lead."""
        best, *others = self.ranking(span)
        return [other for other in others if not self.lead(best, other, span).excludes_zero]

    @cached_property
    def reference(self) -> str:
        """The model that leads are measured from. It is not chosen by its results."""
        others = [name for name in self.models if name not in self._own_models]
        return next(
            name for name in (*self._compared[1:], "bkt", "pfa", *others, *self.models) if name in self.results.models
        )

    @property
    def _compared(self) -> list[str]:
        return list(self.results.ledger.settings.get("compare", []))

    @property
    def _own_models(self) -> list[str]:
        """The user's own classes, and predictions that they made elsewhere."""
        fits = self.results.ledger.fits
        return [name for name, fit in fits.items() if fit.description is None or fit.description.model not in BUILT_IN]

    @property
    def challengers(self) -> list[str]:
        return [name for name in self.models if name != self.reference]

    @cached_property
    def leader(self) -> str | None:
        """The model that the findings set against the reference. Choosing it by its results would flatter it."""
        in_turn = (*self._compared[:1], *self._own_models, *_USUAL_CHALLENGERS, *reversed(self.models))
        return next((name for name in in_turn if name in self.results.models and name != self.reference), None)

    @property
    def pair(self) -> tuple[str, str]:
        """The leader and the reference, with the one that is ahead at first attempts in front."""
        model, over = str(self.leader), self.reference
        return (over, model) if self.lead(model, over, self.early).value < 0 else (model, over)


def _either_way(lookup: dict[tuple[str, ...], Estimate], model: str, over: str, *rest: str) -> Estimate:
    return lookup.get((model, over, *rest)) or lookup.get((over, model, *rest), Estimate()).negated()
