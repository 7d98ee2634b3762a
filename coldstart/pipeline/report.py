"""The report stage: the tables of results in; the gates' verdicts, the page, tables and charts out."""

from __future__ import annotations

import json
from datetime import datetime
from itertools import product
from typing import Any

from coldstart import console
from coldstart.monitoring import gates
from coldstart.monitoring.compare import changes_between
from coldstart.monitoring.data_checks import data_checks
from coldstart.monitoring.saved_models import SourceRun
from coldstart.monitoring.verdicts import summary
from coldstart.monitoring.window import span
from coldstart.pipeline.open_run import OpenRun
from coldstart.pipeline.release import release_digest
from coldstart.pipeline.responses import read_census
from coldstart.report.prometheus import prometheus
from coldstart.report.publish import report_files
from coldstart.run_tables import RunTables
from kt_core.errors import EmptyWindowError, SettingsError, suggest
from kt_core.manifest import Stage, digest
from kt_core.schemas import CHANGES
from kt_core.storage import paths
from kt_core.storage.location import table_of
from kt_spark.prepare.evidence.account import BAD_ROW, BLANK_ROW

_SETTINGS_THAT_MATTER = {
    "gates",
    "checks",
    "fail_on_inconclusive",
    "max_age",
    "models",
    "compare",
    "figure_formats",
    "max_systems_drawn",
}


def baseline_of(run: OpenRun) -> RunTables | None:
    return RunTables.load(run.settings.baseline) if run.settings.baseline else None


def report(run: OpenRun, again: bool = False) -> None:
    manifest, baseline = run.manifest, baseline_of(run)
    stage_id, done = _stage_id(run, baseline), manifest.stages.report
    if not again and manifest.finished and done and done.id == stage_id and run.folder.is_whole(done.files):
        console.say("report: reused")
        return
    with console.stage("report", manifest.timings):
        _check_gate_names(run)
        results, stage = RunTables(run.folder, manifest), Stage(id=stage_id)
        changes, checks = None, []
        if baseline is not None:
            checks = data_checks(baseline, results, run.settings.checks)
            changes = changes_between(baseline, results, run.engines)
            stage.files.append(run.draft.workspace.write_table(paths.table("changes"), table_of(changes, CHANGES)))
        run.engines.stop_meanwhile()
        manifest.depends_on = [run.source.prepared.id] if run.source else []
        if baseline is not None and baseline.ledger.stages.prepare is not None:
            manifest.depends_on.append(baseline.ledger.stages.prepare.id)
        verdicts = gates.judge(run.settings, results.metrics, changes, _staleness(run, baseline), checks)
        _publish(run, stage, results, verdicts)


def _stage_id(run: OpenRun, baseline: RunTables | None) -> str:
    manifest = run.manifest
    return digest(
        [
            run.require(manifest.stages.evaluate, "evaluate").id,
            manifest.model_dump(mode="json", include={"systems"}),
            run.settings.model_dump(mode="json", include=_SETTINGS_THAT_MATTER),
            run.window.as_of.isoformat(),
            baseline and baseline.id,
            release_digest(),
        ]
    )


def report_empty_window(run: OpenRun, error: EmptyWindowError) -> None:
    """A run with nothing to score is complete too, so that whatever watches the folder hears of it."""
    verdicts = summary(gates=[], checks=[], stale=[str(error)], worse=[], strict=False)
    _publish(run, Stage(id=digest(verdicts)), RunTables(run.folder, run.manifest), verdicts)


def _publish(run: OpenRun, stage: Stage, results: RunTables, verdicts: dict[str, Any]) -> None:
    run.record_settings()
    run.manifest.stages.report, run.manifest.status = stage, verdicts["status"]
    write = run.draft.workspace.write_bytes
    as_json = json.dumps(verdicts, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    stage.files.append(write(paths.GATES, as_json.encode()))
    stage.files.append(write(paths.PROMETHEUS, prometheus(verdicts, results)))
    files = report_files(results, baseline_of(run), run.settings.figure_formats)
    stage.files += [write(path, content) for path, content in files.items()]
    run.manifest.finished = True


def _staleness(run: OpenRun, baseline: RunTables | None) -> list[str]:
    max_age, systems = span(run.settings.max_age or ""), run.manifest.systems
    # Blank and bad rows that name no system are counted under one that has nothing else.
    real = [name for name, facts in systems.items() if facts.rows.kept or {*facts.rows.dropped} - {BLANK_ROW, BAD_ROW}]
    problems = []
    for name in dict.fromkeys([*real, *(baseline.systems if baseline else [])]):
        if name not in systems or not systems[name].scored:
            problems.append(f"System {name!r} has no responses to score.")
        elif max_age is None:
            continue
        elif (latest := systems[name].latest) is None:
            problems.append(f"System {name!r} has no times, so its age cannot be checked against max_age.")
        elif datetime.fromisoformat(latest) < run.window.as_of - max_age:
            problems.append(f"System {name!r} is stale: its last response was at {latest}, longer ago than max_age.")
    return problems


def _check_gate_names(run: OpenRun) -> None:
    """A gate on a misspelt name would be inconclusive for ever. One that the models know may just be absent tonight."""
    runs: list[OpenRun | SourceRun] = [run] if run.source is None else [run, run.source]
    for gate, column in product(run.settings.gates, ("system", "skill")):
        if (name := getattr(gate, column)) is not None:
            known = sorted({one for own in runs for one in read_census(own.folder, own.manifest)[column]})
            if name not in known:
                raise SettingsError(f"gates: there is no {column} {name!r}. {suggest(name, known)}")
