"""Logs to `responses/`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from pyspark import SparkContext

from coldstart import console
from coldstart.frozen import SourceRun
from coldstart.run_state import RunState, differences, digest
from coldstart.window import Window, microseconds
from kt_core.errors import EmptyWindowError, InputError, SettingsError, suggest
from kt_core.schemas import LOGGED
from kt_core.secrets import redact
from kt_core.settings import Settings
from kt_core.storage import Location
from kt_ray.models.base import Model
from kt_spark.examine import Examined, examine
from kt_spark.prepare import write_responses
from kt_spark.reading.recognise import open_source
from kt_spark.reading.source import Source
from kt_spark.session import reporting
from kt_spark.study import Study


def study_of(settings: Settings, window: Window, source: SourceRun | None) -> Study:
    systems = source.systems if source else {}
    return Study(
        folds=settings.folds,
        seed=settings.seed,
        since=microseconds(window.since),
        until=microseconds(window.until),
        frozen=source is not None and not settings.refit,
        retries_dropped=frozenset(name for name, facts in systems.items() if facts["retries_dropped"])
        if source
        else None,
        fold_labels={name: facts["folds"] for name, facts in systems.items()},
        groups={name: name for name in settings.groups},
        logged={LOGGED + name: given.column for name, given in settings.predictions.items() if given.file is None},
    )


def open_sources(
    settings: Settings, study: Study, run_folder: Location | None, spark: Callable[[], SparkContext]
) -> dict[str, Source]:
    readings = settings.readings()
    with_logs = {name: reading for name, reading in readings.items() if reading.logs}
    if not with_logs:
        raise SettingsError("Name a log: as an argument, or under `logs` or `systems` in the config file.")
    for name, own in settings.systems.items():
        if name not in with_logs and "logs" not in own.model_fields_set:
            raise SettingsError(f"systems.{name} has settings but no log. {suggest(name, with_logs)}")
    return {name: open_source(reading, study.extra_columns(), run_folder, spark) for name, reading in with_logs.items()}


def _identity(state: RunState) -> dict[str, Any]:
    """The settings that `responses` depends on."""
    settings, study = state.settings, study_of(state.settings, state.window, state.source)
    readings = {name: reading for name, reading in settings.readings().items() if reading.logs}
    dates = state.window.describe(settings)
    return {
        "systems": {
            name: reading.model_dump(mode="json", exclude={"logs", "side_tables"}) for name, reading in readings.items()
        },
        "folds": study.folds,
        "seed": study.seed,
        "since": dates["since"],
        "until": dates["until"],
        "groups": settings.groups,
        "predictions": study.logged,
        "models_from": state.source and state.source.manifest["stages"]["prepare"]["id"],
        "only_active_students": study.frozen,
    }


def require_prepared(state: RunState) -> None:
    """For a later stage run by itself, whose flags may not change what was prepared."""
    if changed := differences(state.require("prepare")["settings"], _identity(state)):
        raise SettingsError(f"{'; '.join(changed)}. That changes the responses: run `coldstart prepare --overwrite`.")


def prepare(state: RunState, to_fit: Sequence[Model] = ()) -> None:
    """Ray starts meanwhile, if there are models `to_fit` afterwards."""
    study = study_of(state.settings, state.window, state.source)
    sources = open_sources(state.settings, study, state.folder.root, state.engines.spark)
    if state.source is not None:
        state.source.check_trained_before(state.window.until)
    identity = _identity(state)
    fingerprints = {name: source.description["fingerprint"] for name, source in sources.items()}
    done = None if state.overwrite else state.stage("prepare")
    if done is not None:
        if changed := differences(done["settings"], identity):
            raise state.refuse_to_replace("responses", changed)
        if done["fingerprints"] == fingerprints and (state.folder.responses.exists() or state.manifest.get("pruned")):
            console.say("prepare: reused")
            return
    if state.stage("prepare") is None and (study.since, study.until) != (None, None):
        state.reopen()  # Stores the dates, for a retry.

    if to_fit and done is None:
        state.engines.start_ray_meanwhile(to_fit)
    with (
        console.stage("prepare", state.manifest["timings"]) as progress,
        reporting(spark := state.engines.spark(), progress),
    ):
        logs = {}
        for name, source in sources.items():
            logs[name] = examine(spark, name, source, study)
            _check(state, logs[name])
        facts = describe_logs(logs)
        content = {name: system["digest"] for name, system in facts["systems"].items()}
        record = {"id": digest([identity, content]), "settings": identity, "fingerprints": fingerprints}
        if done is not None and done["id"] != record["id"]:
            raise state.refuse_to_replace("responses", ["the log has changed"])
        if not any(system["scored"] for system in facts["systems"].values()):
            if state.stage("prepare") is None:
                state.manifest |= facts
            raise EmptyWindowError(f"The log has no responses {_period(state.window)}. Check the dates and the export.")
        # A log that has only grown past `until`, or been saved anew, gives the responses that are here.
        if done is None or not (state.folder.responses.exists() or state.manifest.get("pruned")):
            _replace(state, list(logs.values()), study)
        state.manifest |= facts
        state.manifest["stages"]["prepare"] = record
    state.save()
    for name, system in facts["systems"].items():
        dropped = ", ".join(f"{n:,} {reason}" for reason, n in system["rows"]["dropped"].items())
        console.say(
            f"{name}: {system['rows']['kept']:,} responses of {system['students']:,} students from "
            f"{system['rows']['read']:,} rows" + (f" (dropped: {dropped})" if dropped else "")
        )
        for note in system["notes"]:
            console.say(f"{name}: {note}")


def _check(state: RunState, log: Examined) -> None:
    for system, account in log.accounts.items():
        if state.source is not None and account.kept:
            state.source.check_log(system, "fold" in log.source.reader.layout.columns)
    if log.objections:
        raise InputError("\n".join(log.objections))
    if state.source is not None:
        state.source.check_folds(log.own_folds())


def _period(window: Window) -> str:
    ends = {"from": window.since, "before": window.until}
    return " and ".join(f"{word} {instant.isoformat()}" for word, instant in ends.items() if instant)


def _replace(state: RunState, logs: list[Examined], study: Study) -> None:
    folder = state.folder
    state.manifest |= {"fits": {}, "pruned": False}
    state.discard_results("prepare", "fit")
    for location in (
        folder.responses,
        folder.quarantine,
        folder.predictions,
        folder.models,
        folder.table("parameters"),
    ):
        location.remove()
    trained_on = state.source.folder if state.source and study.frozen else folder
    write_responses(logs, folder, trained_on)


def describe_logs(logs: dict[str, Examined]) -> dict[str, Any]:
    """The manifest's `inputs`, `systems` and `rows`."""
    systems: dict[str, Any] = {}
    for name, log in logs.items():
        skipped = log.source.description.get("skipped_files")
        for system, account in log.accounts.items():
            if system in systems:
                raise InputError(f"Two logs both hold a system {system!r}. Give them as one log, or rename one.")
            systems[system] = account.describe() | {
                "input": name,
                "folds": log.folds[system],
                "retries_dropped": system in log.rows.decisions.retries_dropped,
            }
            if skipped:
                systems[system]["notes"].append(
                    f"{len(skipped)} files are not read, by their endings, such as {skipped[0]}."
                )
    dropped = sum((Counter(system["rows"]["dropped"]) for system in systems.values()), Counter())
    totals = {name: sum(system["rows"][name] for system in systems.values()) for name in ("read", "kept")}
    inputs = {
        name: log.source.description
        | {"rules": log.source.reader.reading.model_dump(mode="json", exclude={"logs", "columns"})}
        for name, log in logs.items()
    }
    return {"inputs": redact(inputs), "systems": systems, "rows": totals | {"dropped": dict(dropped)}}
