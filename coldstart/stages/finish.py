"""The last stage: judge the gates, write the report, and mark the run as finished."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from coldstart import console, gates
from coldstart.compare import changes_between
from coldstart.report.publish import write_report
from coldstart.results import Results
from coldstart.run_state import REPORT_FILES, RunState, digest
from coldstart.stages.evaluate import write_frame
from coldstart.window import span
from kt_core.errors import EmptyWindowError


def baseline_of(state: RunState) -> Results | None:
    return Results.load(state.settings.baseline) if state.settings.baseline else None


def finish(state: RunState, again: bool = False) -> None:
    folder, settings, baseline = state.folder, state.settings, baseline_of(state)
    judged_by = settings.model_dump(mode="json", include={"gates", "fail_on_inconclusive", "max_age"})
    identity = digest([state.require("evaluate")["id"], baseline and baseline.id, judged_by])
    done = state.stage("report")
    if not again and done and done["id"] == identity and all((folder.root / name).exists() for name in REPORT_FILES):
        console.say("report: reused")
        return
    with console.stage("report", state.manifest["timings"]):
        results = Results(folder, state.manifest)
        changes = baseline and changes_between(baseline, results, state.engines)
        verdicts = gates.judge(settings, results.metrics, changes, _staleness(state))
        state.reopen("report")
        folder.table("changes").remove()
        if changes is not None:
            write_frame(folder.table("changes"), changes)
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
    (state.folder.root / "gates.prom").write_text(gates.prometheus(verdicts, results))
    write_report(results)


def _staleness(state: RunState) -> list[str]:
    max_age, problems = span(state.settings.max_age or ""), []
    for name, system in state.manifest["systems"].items():
        if system["students"] + system["rows"]["dropped"].get("student_not_in_window", 0) and not system["scored"]:
            problems.append(f"System {name!r} has no responses in the window.")
        elif max_age is not None and system["latest"] is None:
            problems.append(f"System {name!r} has no times, so its age cannot be checked against max_age.")
        elif max_age is not None and datetime.fromisoformat(system["latest"]) < state.window.as_of - max_age:
            problems.append(
                f"System {name!r} is stale: its last response, at {system['latest']}, is over {state.settings.max_age} old."
            )
    return problems
