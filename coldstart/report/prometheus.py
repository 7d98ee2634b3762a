"""Files for the textfile collector of Prometheus: a run's own gates.prom, and the one `prometheus_file` of a job."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from coldstart.monitoring.gates import plain_rows
from coldstart.monitoring.verdicts import EXIT_STATUS, FAIL, INCONCLUSIVE, PASS
from coldstart.run_tables import RunTables
from kt_core.schemas import ESTIMATE_KEY
from kt_core.storage.location import Location

_VERDICT_CODES = {PASS: 0, INCONCLUSIVE: 1, FAIL: 2}
_GATE_KEY = (*ESTIMATE_KEY, "rule", "limit")
_WINDOW_END = "window_end_timestamp_seconds"


class _Gauges(Collector):
    def __init__(self, gauges: Iterable[GaugeMetricFamily]) -> None:
        self._gauges = list(gauges)

    def collect(self) -> Iterable[GaugeMetricFamily]:
        return self._gauges

    def text(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)


def _gauge(name: str, meaning: str, samples: Iterable[tuple[Mapping[str, Any], float]]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"coldstart_{name}", meaning)
    # Two gates may overlap, and Prometheus refuses a file that has the same labels twice.
    by_labels = {tuple(labels.items()): value for labels, value in samples}
    for labels, value in by_labels.items():
        gauge.add_sample(gauge.name, {key: str(text) for key, text in labels if text is not None}, value)
    return gauge


def _exit_status(status: int) -> GaugeMetricFamily:
    return _gauge("exit_status", "0 done, 1 crashed, 2 bad input, 3 a gate failed, 4 stale or empty.", [({}, status)])


def _of_results(verdicts: dict[str, Any], results: RunTables) -> Iterator[GaugeMetricFamily]:
    yield _exit_status(EXIT_STATUS[verdicts["status"]])
    systems = results.ledger.systems
    yield _gauge("responses_scored", "Responses in the window.", [({"system": s}, systems[s].scored) for s in systems])
    yield _gauge("rows_read", "Rows of the log.", [({"system": s}, systems[s].rows.read) for s in systems])
    dropped = [({"system": s, "reason": why}, n) for s in systems for why, n in systems[s].rows.dropped.items()]
    yield _gauge("rows_dropped", "Rows of the log that were dropped.", dropped)
    for name, keys in {"gate": _GATE_KEY, "check": ("check", "system", "model")}.items():
        found = [
            ({key: one[key] for key in keys}, _VERDICT_CODES[one["verdict"]]) for one in verdicts.get(f"{name}s", [])
        ]
        yield _gauge(f"{name}_verdict", "0 pass, 1 inconclusive, 2 fail.", found)
    if not results.is_empty:
        metrics, spans = results.metrics, [results.evaluation.early, results.evaluation.late, "all"]
        overall = metrics[(metrics["scope"] == "overall") & metrics["opportunities"].isin(spans)]
        rows = plain_rows(overall.dropna(subset="value"))
        estimates = [({key: row[key] for key in ESTIMATE_KEY}, row["value"]) for row in rows]
        yield _gauge("metric", "Estimates over all responses.", estimates)


def prometheus(verdicts: dict[str, Any], results: RunTables) -> bytes:
    return _Gauges(_of_results(verdicts, results)).text()


def write_job_file(path: str, started: float, window_end: datetime | None, outcome: RunTables | int) -> None:
    """`outcome` is the exit status of a run that failed. A backfill leaves the file of a later night as it is."""
    file, now = Location.of(path), time.time()
    if window_end is not None and window_end.timestamp() < _window_end_in(file) <= now:
        return
    gauges = [_exit_status(outcome)] if isinstance(outcome, int) else [*_of_results(outcome.gates, outcome)]
    gauges.append(_gauge("last_run_timestamp_seconds", "When the last run ended.", [({}, now)]))
    gauges.append(_gauge("run_duration_seconds", "How long it took.", [({}, now - started)]))
    if window_end is not None:
        gauges.append(_gauge(_WINDOW_END, "The end of its window.", [({}, window_end.timestamp())]))
    file.write_bytes(_Gauges(gauges).text())


def _window_end_in(file: Location) -> float:
    with suppress(OSError, ValueError):
        for family in text_string_to_metric_families(file.read_bytes().decode()):
            if family.name == f"coldstart_{_WINDOW_END}":
                return float(family.samples[0].value)
    return 0.0
