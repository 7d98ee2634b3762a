"""A scheduled run's verdict in words: what was checked, what went wrong, and what to do next."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from coldstart.monitoring.verdicts import (
    BAD_DATA,
    FAIL,
    HEALTHY,
    INCONCLUSIVE,
    PASS,
    STALE,
    TOO_FEW,
    UNCHECKED,
    WORSE,
    health_of,
)
from coldstart.report.cells import Estimate
from coldstart.report.study_findings import listed
from kt_core.metrics import METRICS

_HEADLINES = {
    HEALTHY: "Healthy: the data pass every check, and no model is clearly worse.",
    BAD_DATA: "Bad data: this window is not like the baseline.",
    WORSE: "A gate failed: a model is clearly beyond its limit.",
    STALE: "Stale: the log has no recent responses.",
    TOO_FEW: "Too few students to tell. Nothing is clearly wrong.",
    UNCHECKED: "",
}
_MOST_LISTED = 10


class Problem(NamedTuple):
    text: str
    advice: str
    system: str | None = None
    skill: str | None = None


class Health(NamedTuple):
    word: str
    headline: str  # Empty if nothing was checked.
    problems: list[Problem]
    checked: str  # What passed, and what could not be told.


def health(verdicts: dict[str, Any], has_several_systems: bool, titles: Mapping[str, str]) -> Health:
    """`verdicts` are the contents of gates.json, and `titles` has any other names to give the models."""
    word, checks, gates = health_of(verdicts), verdicts.get("checks", []), verdicts["gates"]
    problems = [
        Problem(text, "Check that the export ran, and that it wrote where `logs` points.") for text in verdicts["stale"]
    ]
    for check in (one for one in checks if one["verdict"] == FAIL):
        advice = (
            f"{check['advice']} If this is expected, change checks.{check['setting']}, which is {check['limit']:g}."
        )
        problems.append(Problem(check["message"], advice, check["system"]))
    problems += [_of_gate(gate, word, titles) for gate in gates if gate["verdict"] == FAIL]
    if has_several_systems:
        problems = [one._replace(text=f"{one.system}: {one.text}") if one.system else one for one in problems]
    checked = [_checked(checks, gates)]
    if len(problems) > _MOST_LISTED:
        checked.insert(0, f"{len(problems) - _MOST_LISTED:,} more problems are in gates.json.")
    headline = _HEADLINES[word] if checks or word != HEALTHY else "Healthy: every gate passed."
    return Health(word, headline, problems[:_MOST_LISTED], " ".join(checked))


def _of_gate(gate: dict[str, Any], word: str, titles: Mapping[str, str]) -> Problem:
    scope = gate["scope"].replace("overall", "all responses").replace("_", " ")
    where = f"on the skill {gate['skill']!r}" if gate["skill"] else f"over {scope}"
    subject = f"{METRICS[gate['metric']].title} of {titles.get(gate['model'], gate['model'])} {where}"
    if gate["opportunities"] != "all":
        subject += f", at opportunities {gate['opportunities']},"
    if gate["rule"] != "max_drop":
        text = f"{subject} is {gate['value']:.3f}. Its {gate['rule']} is {gate['limit']:g}."
    elif gate.get("before") is None:
        text = f"{subject} changed by {gate['value']:.3f}. The limit is {gate['limit']:g} worse."
    else:
        text = f"{subject} went from {gate['before']:.3f} to {gate['after']:.3f}. The limit is {gate['limit']:g} worse."
    advice = "Look for a change in that skill's items or tagging." if gate["skill"] else "See which skills fell."
    advice += " If the change is real, fit the models again."
    return Problem(text, "Mend the data first." if word == BAD_DATA else advice, gate["system"], gate["skill"])


def _checked(checks: list[dict[str, Any]], gates: list[dict[str, Any]]) -> str:
    # A check has a verdict for each system, and perhaps each model. The worst is entered last, so it stays.
    worst = {
        one["check"].replace("_", " "): one["verdict"]
        for verdict in (PASS, INCONCLUSIVE, FAIL)
        for one in checks
        if one["verdict"] == verdict
    }
    said = []
    starts = {PASS: "The data are like the baseline's in", INCONCLUSIVE: "There are too few students to judge"}
    for verdict, start in starts.items():
        if names := [name for name in worst if worst[name] == verdict]:
            said.append(f"{start} {listed(names)}.")
    if gates:
        n_passed, n_open = (sum(gate["verdict"] == verdict for gate in gates) for verdict in (PASS, INCONCLUSIVE))
        too_few = f", and {n_open:,} had too few students to tell" if n_open else ""
        said.append(f"Of {len(gates):,} gates on the models, {n_passed:,} passed{too_few}.")
    return " ".join(said)


def gate_table(gates: list[dict[str, Any]]) -> pd.DataFrame:
    """Failures first."""

    def number(gate: dict[str, Any], key: str) -> float:
        return math.nan if gate.get(key) is None else float(gate[key])

    rows = [
        {
            "verdict": gate["verdict"],
            "system": gate["system"],
            "model": gate["model"],
            "where": f"{gate['skill'] or gate['scope']} at {gate['opportunities']}",
            "rule": f"{gate['metric']} {gate['rule']} {gate['limit']:g}",
            "before": number(gate, "before"),
            "after": number(gate, "after"),
            "estimate or change": Estimate(number(gate, "value"), number(gate, "low"), number(gate, "high")),
            "note": gate["reason"] or "",
        }
        for gate in gates
    ]
    return pd.DataFrame(sorted(rows, key=lambda row: row["verdict"]))


def check_table(checks: list[dict[str, Any]]) -> pd.DataFrame:
    rows = [
        {key: check[key] for key in ("verdict", "system", "before", "after")}
        | {"what was found": check["message"], "limit": f"checks.{check['setting']} {check['limit']:g}"}
        for check in checks
    ]
    return pd.DataFrame(sorted(rows, key=lambda row: row["verdict"]))
