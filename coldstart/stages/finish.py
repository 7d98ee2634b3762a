"""The last stage: judge the gates, write the report, and mark the run as finished."""

from __future__ import annotations

from datetime import datetime
from itertools import product
from typing import Any

from coldstart import console, gates
from coldstart.compare import changes_between
from coldstart.report.prometheus import prometheus
from coldstart.report.publish import write_report
from coldstart.results import Results
from coldstart.run_state import REPORT_FILES, RunState, digest
from coldstart.stages.fit import read_census
from coldstart.window import span
from kt_core.errors import EmptyWindowError, SettingsError, suggest
from kt_spark.account import BAD_ROW, BLANK_ROW


def baseline_of(state: RunState) -> Results | None:
    return Results.load(state.settings.baseline) if state.settings.baseline else None


def finish(state: RunState, again: bool = False) -> None:
    folder, settings, baseline = state.folder, state.settings, baseline_of(state)
    judged_by = settings.model_dump(mode="json", include={"gates", "fail_on_inconclusive", "max_age"})
    identity = digest([state.require("evaluate")["id"], baseline and baseline.id, judged_by])
    done = state.manifest["finished"] and state.stage("report")
    if not again and done and done["id"] == identity and all((folder.root / name).exists() for name in REPORT_FILES):
        console.say("report: reused")
        return
    with console.stage("report", state.manifest["timings"]):
        _check_gate_names(state)
        results = Results(folder, state.manifest)
        changes = baseline and changes_between(baseline, results, state.engines)
        state.engines.stop_meanwhile()
        verdicts = gates.judge(settings, results.metrics, changes, _staleness(state, baseline))
        state.reopen("report")
        folder.table("changes").remove()
        if changes is not None:
            folder.table("changes").write_frame(changes)
        state.manifest["depends_on"] = [
            run.manifest["stages"]["prepare"]["id"] for run in (state.source, baseline) if run
        ]
        _publish(state, results, verdicts)
        state.manifest["stages"]["report"] = {"id": identity}
    state.manifest["finished"] = True
    state.save()


def finish_empty(state: RunState, error: EmptyWindowError) -> None:
    """A run with nothing to score is complete too, so that whatever watches the folder hears of it."""
    state.reopen()
    _publish(state, Results(state.folder, state.manifest), gates.summary([], [str(error)], [], False))
    state.manifest["finished"] = True
    state.save()


def _publish(state: RunState, results: Results, verdicts: dict[str, Any]) -> None:
    state.manifest["status"] = verdicts["status"]
    (state.folder.root / "gates.json").write_json(verdicts)
    (state.folder.root / "gates.prom").write_text(prometheus(verdicts, results))
    write_report(results)


def _staleness(state: RunState, baseline: Results | None) -> list[str]:
    max_age, systems = span(state.settings.max_age or ""), state.manifest["systems"]
    # Blank and bad rows that name no system are counted under one that has nothing else.
    real = [
        name
        for name, facts in systems.items()
        if facts["rows"]["kept"] or {*facts["rows"]["dropped"]} - {BLANK_ROW, BAD_ROW}
    ]
    problems = []
    for name in dict.fromkeys([*real, *(baseline.systems if baseline else [])]):
        latest = systems.get(name, {}).get("latest")
        if not systems.get(name, {}).get("scored"):
            problems.append(f"System {name!r} has no responses to score.")
        elif max_age is not None and latest is None:
            problems.append(f"System {name!r} has no times, so its age cannot be checked against max_age.")
        elif max_age is not None and datetime.fromisoformat(latest) < state.window.as_of - max_age:
            problems.append(f"System {name!r} is stale: its last response was at {latest}, longer ago than max_age.")
    return problems


def _check_gate_names(state: RunState) -> None:
    """A gate on a misspelt name would be inconclusive for ever. One that the models know may just be absent tonight."""
    folders = [state.folder, *([state.source.folder] if state.source else [])]
    for gate, column in product(state.settings.gates, ("system", "skill")):
        if (name := getattr(gate, column)) is not None:
            known = sorted({one for folder in folders for one in read_census(folder)[column]})
            if name not in known:
                raise SettingsError(f"gates: there is no {column} {name!r}. {suggest(name, known)}")
