"""The commands that work on a run folder, as sequences of stages."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from coldstart.configuration.differences import differences
from coldstart.configuration.gathering import for_manifest
from coldstart.monitoring import gates
from coldstart.monitoring.window import Window
from coldstart.pipeline import evaluate, fit, prepare, report, trials
from coldstart.pipeline.open_run import OpenRun, opened
from coldstart.pipeline.requests import ModelRequest, requested_models
from coldstart.report.prometheus import write_job_file
from coldstart.results import Results
from kt_core.errors import ColdstartError, EmptyWindowError, SettingsError, suggest
from kt_core.settings import Settings
from kt_ray.models.base import Model

_SETTINGS_OF = {
    "fit": (
        "models",
        "model_settings",
        "explain",
        "refit",
        "predictions",
        "max_training_responses",
        "repeats",
        "training_students",
    ),
    "evaluate": ("evaluation",),
}
# These say where things are and what they run on. The prepare stage answers for `systems`.
_NO_PART_OF_RESULTS = ("out", "logs", "systems", "ray", "spark", "prometheus_file")


def run(settings: Settings, overwrite: bool = False, instances: Mapping[str, Model] | None = None) -> Results:
    """`instances` holds the model objects that were given through the Python interface, by name."""
    if settings.prometheus_file is None:
        return _run(settings, overwrite, instances)
    started, window_end = time.time(), None
    try:
        window_end = Window.resolve(settings).until
        results = _run(settings, overwrite, instances)
    except BaseException as error:
        with suppress(OSError):  # The first failure is the one to report.
            status = error.status if isinstance(error, ColdstartError) else 1
            write_job_file(settings.prometheus_file, started, window_end, status)
        raise
    write_job_file(settings.prometheus_file, started, window_end, results)
    return results


def _run(settings: Settings, overwrite: bool, instances: Mapping[str, Model] | None) -> Results:
    with opened(settings, overwrite, afresh=overwrite) as open_run:
        requests = _checked_requests(open_run, instances or {})
        try:
            prepare.prepare(open_run, [request.model for request in requests.values() if request.model])
        except EmptyWindowError as error:
            stored = open_run.draft.stored
            if stored is not None and stored.stages.prepare is not None:  # The results that are here stay.
                raise
            report.report_empty_window(open_run, error)
        else:
            open_run.commit_if_nothing_is_lost()
            _fit(open_run, requests, overwrite)
            open_run.commit_if_nothing_is_lost()
            open_run.engines.stop_ray()
            evaluate.evaluate(open_run)
            open_run.commit_if_nothing_is_lost()
            report.report(open_run)
    return Results(open_run.folder, open_run.manifest)


def run_prepare(settings: Settings, overwrite: bool = False) -> None:
    with opened(settings, overwrite, afresh=overwrite) as open_run:
        _checked_requests(open_run, {})
        prepare.prepare(open_run)
        _pass_settings_on(open_run)


def run_later_stage(stage: str, settings: Settings, overwrite: bool = False) -> Results:
    """`fit`, `evaluate` or `report`. The settings are the run's own, with any changes that the command makes."""
    with opened(settings, overwrite) as open_run:
        prepare.require_prepared(open_run)
        if stage == "fit":
            _fit(open_run, _checked_requests(open_run, {}), overwrite)
            _pass_settings_on(open_run)
        elif stage == "evaluate":
            _refuse_settings_of(open_run, "fit")
            evaluate.evaluate(open_run, again=True)
            _pass_settings_on(open_run)
        else:
            _refuse_settings_of(open_run, "fit", "evaluate")
            _check_gates(open_run, {})
            report.report(open_run, again=True)
    return Results(open_run.folder, open_run.manifest)


def _fit(open_run: OpenRun, requests: dict[str, ModelRequest], again: bool) -> None:
    if trials.were_pruned(open_run):
        fit.fit(open_run, requests, again)
        return
    trials.draw(open_run, requests)
    fit.fit(open_run, requests, again)
    if trials.wanted(open_run):
        open_run.commit_if_nothing_is_lost()
    trials.fit_all(open_run, requests, again)


def _refuse_settings_of(open_run: OpenRun, *earlier_stages: str) -> None:
    stored, now = for_manifest(Settings()) | open_run.manifest.settings, for_manifest(open_run.settings)
    for stage in earlier_stages:
        if changed := [line for name in _SETTINGS_OF[stage] for line in differences(stored[name], now[name], name)]:
            raise SettingsError(f"{'; '.join(changed)}. Give that to `coldstart {stage}`, which it belongs to.")


def _pass_settings_on(open_run: OpenRun) -> None:
    """For a stage run by itself: the next one gets what it was told, and until then the run is not finished."""

    def bearing_on_results(settings: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if name not in _NO_PART_OF_RESULTS}

    manifest = open_run.manifest
    before = bearing_on_results(manifest.settings)
    open_run.record_settings()
    if bearing_on_results(manifest.settings) != before:
        manifest.finished, manifest.status = False, None


def _checked_requests(open_run: OpenRun, instances: Mapping[str, Model]) -> dict[str, ModelRequest]:
    """Whatever is wrong with the models, the baseline or the gates is said before any work starts."""
    requests = requested_models(open_run.settings, open_run.source, instances)
    _check_gates(open_run, requests)
    return requests


def _check_gates(open_run: OpenRun, requests: Mapping[str, ModelRequest]) -> None:
    """`requests` are the models that are yet to join those in the manifest."""
    fits, baseline = open_run.manifest.fits, report.baseline_of(open_run)
    models = list({**fits, **requests})
    for name in open_run.settings.compare:
        if name not in models:
            raise SettingsError(f"compare: this run has no model {name!r}. {suggest(name, models)}")
    gates.check(open_run.settings, models, baseline)
    if baseline is not None:
        frozen = {name: fit.weights for name, fit in fits.items() if fit.kind == "frozen" and name not in requests}
        frozen |= {name: request.saved.fit.weights for name, request in requests.items() if request.saved}
        gates.check_baseline(baseline, frozen)
