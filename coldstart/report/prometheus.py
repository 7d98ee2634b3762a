"""gates.prom: a run's verdicts and headline figures as gauges."""

from __future__ import annotations

from typing import Any

from coldstart.gates import EXIT_STATUS, FAIL, INCONCLUSIVE, PASS, plain_rows
from coldstart.results import Results
from kt_core.schemas import FIGURE


def prometheus(verdicts: dict[str, Any], results: Results) -> str:
    """For the node exporter's textfile collector."""
    lines = []

    def gauge(name: str, meaning: str, samples: list[tuple[dict[str, Any], float]]) -> None:
        lines.extend([f"# HELP coldstart_{name} {meaning}", f"# TYPE coldstart_{name} gauge"])
        for labels, value in samples:
            pairs = ",".join(f'{key}="{_escaped(text)}"' for key, text in labels.items() if text is not None)
            lines.append(f"coldstart_{name}{{{pairs}}} {value}" if pairs else f"coldstart_{name} {value}")

    gauge("exit_status", "0 done, 3 a gate failed, 4 stale or empty.", [({}, EXIT_STATUS[verdicts["status"]])])
    systems = results.ledger.systems
    gauge(
        "responses_scored",
        "Responses in the window.",
        [({"system": name}, facts.scored) for name, facts in systems.items()],
    )
    by_labels = {tuple(gate[key] for key in (*FIGURE, "rule", "limit")): gate["verdict"] for gate in verdicts["gates"]}
    codes = {PASS: 0, INCONCLUSIVE: 1, FAIL: 2}
    samples = [
        (dict(zip((*FIGURE, "rule", "limit"), key, strict=True)), codes[verdict]) for key, verdict in by_labels.items()
    ]
    gauge("gate_verdict", "0 pass, 1 inconclusive, 2 fail.", list(samples))
    if not results.is_empty:
        metrics, settings = results.metrics, results.evaluation
        overall = metrics[
            (metrics["scope"] == "overall") & metrics["opportunities"].isin([settings.early, settings.late, "all"])
        ]
        rows = plain_rows(overall.dropna(subset="value"))
        gauge(
            "metric",
            "Figures over all responses.",
            [({key: row[key] for key in FIGURE}, row["value"]) for row in rows],
        )
    return "\n".join(lines) + "\n"


def _escaped(text: Any) -> str:
    return str(text).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
