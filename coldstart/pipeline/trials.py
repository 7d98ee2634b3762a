"""Repeats and training sizes. Each is a trial: a run inside the run, which goes through the same stages.

A trial starts from the run's `responses/`, so no log is read again, and it keeps a ledger of its own, so it is reused
and resumed as any run is. Repeat k has the folds, samples and fits of a run whose seed is k higher.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager

import pandas as pd

from coldstart import console
from coldstart.pipeline import fit, responses
from coldstart.pipeline.open_run import OpenRun
from coldstart.pipeline.requests import ModelRequest
from kt_core.errors import RunFolderError, SettingsError
from kt_core.manifest import Manifest, PrepareStage, Trial, digest
from kt_core.storage import paths
from kt_spark.logs.formats.declarations import ANONYMOUS_FORMATS
from kt_spark.prepare.clusters import dealt
from kt_spark.prepare.other_folds import OtherFolds


def wanted(run: OpenRun) -> list[Trial]:
    settings, prepared = run.settings, run.prepared
    sizes = (None, *settings.training_students)
    trials = [Trial(repeat=k, training_students=size) for size in sizes for k in range(settings.repeats)][1:]
    for trial in trials:
        trial.folder = f"{paths.TRIALS}/{trial.name}.{digest([prepared.id, trial.name])}"
    return trials


def were_pruned(run: OpenRun) -> bool:
    """Whether the run has had just these trials, and keeps only what came of them."""
    return run.manifest.pruned and [one.folder for one in run.manifest.trials] == [one.folder for one in wanted(run)]


def _opened(run: OpenRun, trial: Trial) -> AbstractContextManager[OpenRun]:
    changed = {"seed": run.settings.seed + trial.repeat, "repeats": 1, "training_students": []}
    if trial.training_students:
        changed["max_training_responses"] = "all"
    return run.inner(trial.folder, run.settings.model_copy(update=changed), trial.training_students)


def draw(run: OpenRun, requests: dict[str, ModelRequest]) -> None:
    """Each trial's samples. They come before any fit, so that a size which is too large stops the run early."""
    if run.settings.repeats > 1 and any("fold" in log.columns for log in run.manifest.inputs.values()):
        raise SettingsError(
            "repeats draws other folds, and the log gives its own. Leave repeats or columns.fold unset."
        )
    if run.settings.training_students and all(one.kind == "given" for one in (run.manifest.fits | requests).values()):
        raise SettingsError("training_students needs a model that the run fits. Name one with --models.")
    for trial in wanted(run):
        with _opened(run, trial) as inner:
            done = inner.manifest.stages.prepare
            if done is None or not inner.folder.is_whole(done.files):
                with console.stage(f"sample for {trial.name}", inner.manifest.timings):
                    _draw(run, inner, trial)


def _draw(run: OpenRun, inner: OpenRun, trial: Trial) -> None:
    prepared, outer = run.prepared, run.manifest.model_copy(deep=True)
    inner.manifest.inputs, inner.manifest.systems, inner.manifest.rows = outer.inputs, outer.systems, outer.rows
    blocks = responses.stored_blocks(run)
    if trial.repeat:
        blocks = blocks.map(_other_folds(run, prepared, inner.settings.seed))
    stage = PrepareStage(id=digest(trial.folder), settings=prepared.settings, fingerprints={})
    responses.write_again(inner, stage, blocks)
    inner.manifest.stages.prepare = stage


def _other_folds(run: OpenRun, prepared: PrepareStage, seed: int) -> OtherFolds:
    manifest, n_folds, clusters = run.manifest, run.settings.folds, None
    if file := prepared.find(paths.CLUSTERS):
        values = run.folder.read_table(file).to_pandas()
        clusters = pd.Series(dealt(values, n_folds, seed), values["key"])
    formats = {system: manifest.inputs[facts.input].format for system, facts in manifest.systems.items()}
    return OtherFolds(seed, n_folds, clusters, [system for system in formats if formats[system] in ANONYMOUS_FORMATS])


def fit_all(run: OpenRun, requests: dict[str, ModelRequest], again: bool) -> None:
    """After the run's own fits: every trial gets the same models."""
    trials = wanted(run)
    for trial in trials:
        console.say(f"Trial {trial.name}")
        with _opened(run, trial) as inner:
            models = _models_of(trial, run.manifest)
            stored = {name: one for name, one in inner.manifest.fits.items() if name in models}
            kept = [name for name in stored if stored[name].settings == run.manifest.fits[name].settings]
            own = {name: fit.earlier_request(run, name) for name in models if name not in (*requests, *kept)}
            if len(stored) < len(inner.manifest.fits):
                inner.manifest.fits, inner.manifest.stages.fit = stored, None
            fit.fit(inner, own | {name: requests[name] for name in models if name in requests}, again)
            # The order decides which model of a pair is the baseline.
            inner.manifest.fits = {name: inner.manifest.fits[name] for name in models}
            trial.fit_id = inner.require(inner.manifest.stages.fit, "fit").id
    if trials != run.manifest.trials:
        run.manifest.trials = trials
        run.manifest.forget_results()


def _models_of(trial: Trial, manifest: Manifest) -> list[str]:
    """Predictions that were made elsewhere have no training size."""
    return [name for name, one in manifest.fits.items() if one.kind != "given" or trial.training_students is None]


def each_fitted(run: OpenRun) -> Iterator[tuple[Trial, OpenRun]]:
    """Each trial, open, once it is known to have the run's models."""
    fit_ids = {trial.folder: trial.fit_id for trial in run.manifest.trials}
    for trial in wanted(run):
        with _opened(run, trial) as inner:
            done, fits = inner.manifest.stages.fit, inner.manifest.fits
            expected = {name: run.manifest.fits[name].settings for name in _models_of(trial, run.manifest)}
            settings = {name: one.settings for name, one in fits.items()}
            if done is None or done.id != fit_ids.get(trial.folder) or settings != expected:
                raise RunFolderError(
                    f"The trial {trial.name} of {run.folder} is not fitted. Run `coldstart fit` first."
                )
            yield trial, inner
