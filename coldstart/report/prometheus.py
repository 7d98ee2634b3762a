"""gates.prom, for the textfile collector of Prometheus. In: a run's verdicts and tables. Out: the file's content."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from coldstart.monitoring.gates import EXIT_STATUS, FAIL, INCONCLUSIVE, PASS, plain_rows
from coldstart.run_tables import RunTables
from kt_core.schemas import ESTIMATE_KEY

_VERDICT_CODES = {PASS: 0, INCONCLUSIVE: 1, FAIL: 2}
_GATE_KEY = (*ESTIMATE_KEY, "rule", "limit")


class _RunCollector(Collector):
    def __init__(self, verdicts: dict[str, Any], results: RunTables) -> None:
        self._verdicts, self._results = verdicts, results

    def collect(self) -> Iterable[GaugeMetricFamily]:
        verdicts, results = self._verdicts, self._results
        yield _gauge(
            "exit_status", "0 done, 3 a gate failed, 4 stale or empty.", [({}, EXIT_STATUS[verdicts["status"]])]
        )
        scored = [({"system": name}, facts.scored) for name, facts in results.ledger.systems.items()]
        yield _gauge("responses_scored", "Responses in the window.", scored)
        gates = [({key: gate[key] for key in _GATE_KEY}, _VERDICT_CODES[gate["verdict"]]) for gate in verdicts["gates"]]
        yield _gauge("gate_verdict", "0 pass, 1 inconclusive, 2 fail.", gates)
        if not results.is_empty:
            metrics, spans = results.metrics, [results.evaluation.early, results.evaluation.late, "all"]
            overall = metrics[(metrics["scope"] == "overall") & metrics["opportunities"].isin(spans)]
            rows = plain_rows(overall.dropna(subset="value"))
            estimates = [({key: row[key] for key in ESTIMATE_KEY}, row["value"]) for row in rows]
            yield _gauge("metric", "Estimates over all responses.", estimates)


def _gauge(name: str, meaning: str, samples: Iterable[tuple[Mapping[str, Any], float]]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"coldstart_{name}", meaning)
    # Two gates may overlap, and Prometheus refuses a file that has the same labels twice.
    by_labels = {tuple(labels.items()): value for labels, value in samples}
    for labels, value in by_labels.items():
        gauge.add_sample(gauge.name, {key: str(text) for key, text in labels if text is not None}, value)
    return gauge


def prometheus(verdicts: dict[str, Any], results: RunTables) -> bytes:
    registry = CollectorRegistry()
    registry.register(_RunCollector(verdicts, results))
    return generate_latest(registry)
