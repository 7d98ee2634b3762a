"""The prepare stage: logs in, `responses/` out. It reads a log again only if the log, or the code, has changed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from coldstart import console
from coldstart.configuration.differences import differences
from coldstart.monitoring.saved_models import SourceRun
from coldstart.monitoring.window import Window, day, microseconds
from coldstart.pipeline import responses
from coldstart.pipeline.open_run import OpenRun
from coldstart.pipeline.release import release_digest
from coldstart.pipeline.shared_disks import require_ray_sees, require_spark_sees
from kt_core.column_names import LOGGED, logged_state
from kt_core.errors import ColdstartError, EmptyWindowError, InputError, SettingsError, suggest
from kt_core.manifest import InputFacts, Manifest, PrepareStage, RowAccount, SystemFacts, digest
from kt_core.secrets import redact
from kt_core.settings import Settings
from kt_core.storage import paths
from kt_core.storage.location import Location
from kt_ray.models.base import Model
from kt_spark.engine.distributed import Engine
from kt_spark.logs.recognise import open_source
from kt_spark.logs.source import Source
from kt_spark.prepare.evidence.account import AFTER_UNTIL
from kt_spark.prepare.examine import Examined, examine
from kt_spark.prepare.write import write_quarantine
from kt_spark.study import Study


def study_of(settings: Settings, window: Window, source: SourceRun | None) -> Study:
    systems = source.systems if source else {}
    logs = source.manifest.inputs if source else {}
    retries_dropped = frozenset(name for name, facts in systems.items() if facts.retries_dropped)
    return Study(
        folds=settings.folds,
        seed=settings.seed,
        since=microseconds(window.since),
        until=microseconds(window.until),
        trains_before=microseconds(window.trains_before),
        cluster_column=settings.split_column,
        saved_clusters=source.clusters() if source else None,
        frozen=source is not None and not settings.refit,
        retries_dropped=retries_dropped if source else None,
        saved_folds={name: (facts.folds, facts.tested_folds) for name, facts in systems.items()},
        guesses_item=source is None or any("item" in log.columns for log in logs.values()),
        skill_separators={name: log.rules["skill_separator"] for name, log in logs.items()},
        keeps_ids_as_written=source is not None and source.students.are_spellings_lost,
        groups={name: name for name in settings.groups},
        logged=_logged_columns(settings),
        saved_numbers=frozenset(name for log in logs.values() for name in log.number_features) if source else None,
    ).with_features(settings.features)


def _logged_columns(settings: Settings) -> dict[str, str]:
    in_log = {name: given for name, given in settings.predictions.items() if given.file is None}
    states = {logged_state(name): given.state for name, given in in_log.items() if given.state}
    return {LOGGED + name: given.column for name, given in in_log.items()} | states


def open_sources(
    settings: Settings, study: Study, run_folder: Location | None, spark: Callable[[], Engine]
) -> dict[str, Source]:
    readings = settings.readings()
    with_logs = {name: reading for name, reading in readings.items() if reading.logs}
    if not with_logs:
        raise SettingsError("Name a log: as an argument, or under `logs` or `systems` in the config file.")
    for name, own in settings.systems.items():
        if name not in with_logs and "logs" not in own.model_fields_set:
            raise SettingsError(f"systems.{name} has settings but no log. {suggest(name, with_logs)}")
    return {name: open_source(reading, study, run_folder, spark) for name, reading in with_logs.items()}


def _identity(run: OpenRun) -> dict[str, Any]:
    """The settings that `responses` depends on."""
    settings, study = run.settings, study_of(run.settings, run.window, run.source)
    readings = {name: reading for name, reading in settings.readings().items() if reading.logs}
    dates = run.window.describe(settings)
    return {
        "systems": {name: reading.identity() for name, reading in readings.items()},
        "folds": study.folds,
        "seed": study.seed,
        "since": dates.since,
        "until": dates.until,
        "groups": settings.groups,
        "predictions": study.logged,
        "models_from": run.source and run.source.prepared.id,
        "only_active_students": study.frozen,
        # These are left out when they are not set, as they are in a run of format version 1.
        **settings.model_dump(include={"hold_out", "features", "split"}, exclude_defaults=True),
        **dates.model_dump(include={"trains_before"}, exclude_none=True),
    }


def require_prepared(run: OpenRun) -> None:
    """For a later stage run by itself, whose flags may not change what was prepared."""
    if changed := differences(run.prepared.settings, _identity(run)):
        raise SettingsError(f"{'; '.join(changed)}. That changes the responses: run `coldstart prepare --overwrite`.")


def prepare(run: OpenRun, to_fit: Sequence[Model] = ()) -> None:
    """Ray starts meanwhile, if there are models `to_fit` afterwards."""
    study = study_of(run.settings, run.window, run.source)
    sources = open_sources(run.settings, study, run.folder.root, run.engines.spark)
    if run.source is not None:
        run.source.check_trained_before(run.window.trains_before or run.window.until)
    done = run.manifest.stages.prepare
    if done is not None and (changed := differences(done.settings, _identity(run))):
        raise run.refuse_to_replace("responses", changed)
    is_sound = done is not None and done.release == release_digest() and run.folder.is_whole(done.files)
    if done is not None and is_sound and _is_unchanged(done, sources):
        console.say("prepare: reused")
        return
    if done is None and (study.since, study.until) != (None, None):
        run.commit_if_nothing_is_lost()  # Stores the dates, for a retry.
    if done is None and to_fit:
        run.engines.start_ray_meanwhile(to_fit)

    if run.source is not None:
        skills = responses.read_census(run.source.folder, run.source.manifest)["skill"].unique().tolist()
        study = replace(study, saved_skills=skills, spellings=run.source.students.spellings())

    with console.stage("prepare", run.manifest.timings) as progress, ExitStack() as cleanup:
        require_spark_sees(run, (file for one in sources.values() if one.snapshot for file in one.snapshot.files))
        if to_fit:
            require_ray_sees(run)
        spark, logs = run.engines.spark(), {}
        cleanup.enter_context(spark.reporting(progress))
        for name, source in sources.items():
            logs[name] = examine(spark, name, source, study)
            cleanup.push(_releasing(logs[name]))
            _check(run, logs[name])
        _require_like_features(logs)
        _enter_facts(run, describe_logs(logs))
        # A log that has only grown past `until`, or been saved anew, gives the responses that are here.
        kept = run.manifest.stages.prepare
        stage = kept if kept is not None and is_sound else _write(run, logs, study)
        stage.fingerprints = {name: _confirmed_fingerprint(source) for name, source in sources.items()}
        run.manifest.stages.prepare = stage
    for name, facts in run.manifest.systems.items():
        _announce(name, facts)


def _is_unchanged(done: PrepareStage, sources: dict[str, Source]) -> bool:
    return all(
        one.snapshot and one.snapshot.fingerprint == done.fingerprints.get(name) for name, one in sources.items()
    )


def _confirmed_fingerprint(source: Source) -> str | None:
    return None if source.snapshot is None else source.snapshot.confirmed_fingerprint()


def _releasing(log: Examined) -> Callable[..., None]:
    """Spark may outlive this run, and would keep the blocks on its disks."""

    def release(error_type: type[BaseException] | None, *_: Any) -> None:
        if error_type is None or issubclass(error_type, ColdstartError):  # Otherwise Spark may be gone.
            log.release()

    return release


def _check(run: OpenRun, log: Examined) -> None:
    for system, account in log.accounts.items():
        if run.source is not None and account.kept:
            run.source.check_log(system, "fold" in log.source.reader.layout.columns)
    if run.settings.hold_out == "items" and not len(log.items):
        raise SettingsError(f"hold_out: {log.source.reader.reading.logs[0]} has no items. Set columns.item.")
    if log.objections:
        raise InputError("\n".join(log.objections))
    if run.source is not None:
        run.source.students.check(log)


def _require_like_features(logs: dict[str, Examined]) -> None:
    """The logs share one table of responses, in which a column has one type."""
    kinds = [log.number_features for log in logs.values() if log.censuses]
    if kinds and (mixed := frozenset.union(*kinds) - frozenset.intersection(*kinds)):
        raise InputError(
            f"The feature {min(mixed).partition(':')[2]!r} holds numbers in only some of the logs. Add it to "
            "features.categories, or give each log a run of its own."
        )


def _content(manifest: Manifest) -> dict[str, Any]:
    """Equal for logs that give the same responses."""
    return {name: facts.digest for name, facts in manifest.systems.items() if facts.rows.kept}


def _enter_facts(run: OpenRun, found: Manifest) -> None:
    """Puts what was found of the logs into the run's manifest, unless it rules the run out."""
    manifest = run.manifest
    if manifest.stages.prepare is not None and _has_late_events(run, found):
        console.say("Late events have changed the window, so it is scored again.")
        manifest.stages.prepare, manifest.fits = None, {}
    if manifest.stages.prepare is not None:
        if _content(found) != _content(manifest):
            raise run.refuse_to_replace("responses", ["the log has changed, or is read differently by this release"])
        for name in _content(found):
            found.systems[name].training_share = manifest.systems[name].training_share
    manifest.inputs, manifest.systems, manifest.rows = found.inputs, found.systems, found.rows
    if not any(facts.scored for facts in found.systems.values()):
        lost = sum((Counter(facts.dropped_in_window) for facts in found.systems.values()), Counter())
        reasons = ", ".join(f"{n:,} {reason}" for reason, n in lost.most_common())
        cause = f"All its rows there are dropped ({reasons})." if lost else "Check the dates and the export."
        raise EmptyWindowError(f"The log has no responses {_period(run.window)}. {cause}")


def _has_late_events(run: OpenRun, found: Manifest) -> bool:
    """Whether the same logs have gained rows in a window that was only scored. Nothing is lost by scoring it again."""
    manifest = run.manifest
    fits_models = any(fit.kind == "fitted" for fit in manifest.fits.values())
    if run.window.until is None or fits_models or not (run.source or manifest.fits):
        return False
    same_logs = [log.logs for log in found.inputs.values()] == [log.logs for log in manifest.inputs.values()]

    def rows_before_until(of: Manifest) -> int:
        return of.rows.read - of.rows.dropped.get(AFTER_UNTIL, 0)

    def covers(now: SystemFacts, before: SystemFacts) -> bool:
        starts_later = now.earliest and before.earliest and now.earliest > before.earliest
        return now.scored >= before.scored and not starts_later

    has_lost_nothing = all(
        name in found.systems and covers(found.systems[name], facts) for name, facts in manifest.systems.items()
    )
    has_grown = rows_before_until(found) > rows_before_until(manifest)
    return same_logs and has_grown and has_lost_nothing and _content(found) != _content(manifest)


def _period(window: Window) -> str:
    ends = {"from": window.since, "before": window.until}
    return " and ".join(f"{word} {day(instant.isoformat())}" for word, instant in ends.items() if instant)


def _write(run: OpenRun, logs: dict[str, Examined], study: Study) -> PrepareStage:
    manifest, workspace, identity = run.manifest, run.draft.workspace, _identity(run)
    earlier = manifest.stages.prepare
    responses.refuse_other_budget(run)
    run.commit_if_nothing_is_lost()  # From here on the folder is known as a run, though an unfinished one.
    stage_id = digest([identity, _content(manifest), release_digest()])
    stage = PrepareStage(id=stage_id, settings=identity, fingerprints={}, release=release_digest())
    for number, log in enumerate(logs.values()):
        stage.files += write_quarantine(log, workspace, f"{number:03}")
    workspace.confirm(stage.files, "Spark's executors")
    if not study.frozen:
        students = pa.concat_tables(log.students for log in logs.values()).sort_by("key")
        stage.files.append(workspace.write_table(paths.STUDENTS, students))
        if clusters := [log.clusters.table() for log in logs.values() if log.clusters]:
            stage.files.append(workspace.write_table(paths.CLUSTERS, pa.concat_tables(clusters)))
    with_rows = [log for log in logs.values() if log.censuses]
    blocks, outlines = with_rows[0].responses(), with_rows[0].outlines()
    for log in with_rows[1:]:
        blocks, outlines = blocks.union(log.responses()), outlines.union(log.outlines())
    responses.write(run, stage, blocks, outlines, pd.concat([log.census() for log in with_rows], ignore_index=True))
    if earlier is None or (earlier.id, earlier.sampled_to) != (stage.id, stage.sampled_to) or manifest.pruned:
        # The records of the fits stay, so that the fit stage knows which models the run had.
        manifest.pruned, manifest.stages.fit = False, None
        manifest.forget_results()
    return stage


def _announce(name: str, facts: SystemFacts) -> None:
    account = f"{name}: {facts.rows.kept:,} responses of {facts.students:,} students from {facts.rows.read:,} rows"
    dropped = ", ".join(f"{n:,} {reason}" for reason, n in facts.rows.dropped.items())
    console.say(f"{account} (dropped: {dropped})" if dropped else account)
    for note in facts.notes:
        console.say(f"{name}: {note}")


def describe_logs(logs: dict[str, Examined]) -> Manifest:
    """A manifest with only `inputs`, `systems` and `rows`."""
    found = Manifest()
    for name, log in logs.items():
        rules = log.source.reader.reading.model_dump(mode="json", exclude={"logs", "columns"})
        found.inputs[name] = InputFacts(**redact(log.source.description | {"rules": rules}))
        found.inputs[name].number_features = sorted(log.number_features)
        for system, account in log.accounts.items():
            if system in found.systems:
                raise InputError(f"Two logs both hold a system {system!r}. Give them as one log, or rename one.")
            labels, tested = log.folds[system]
            found.systems[system] = facts = SystemFacts(
                **account.describe(),
                scored=sum(account.in_window_by_fold[labels[fold]] for fold in tested),
                input=name,
                folds=labels,
                tested_folds=tested,
                retries_dropped=system in log.retries_dropped,
                clusters=log.clusters.count(system) if log.clusters else None,
            )
            if skipped := found.inputs[name].skipped_files:
                facts.notes.append(f"{len(skipped)} files are not read, by their endings, such as {skipped[0]}.")
    accounts = [facts.rows for facts in found.systems.values()]
    found.rows = RowAccount(
        read=sum(rows.read for rows in accounts),
        kept=sum(rows.kept for rows in accounts),
        dropped=sum((Counter(rows.dropped) for rows in accounts), Counter()),
    )
    return found
