"""The fit stage: `responses/` in; `models/`, `predictions/` and `parameters.parquet` out.

It decides which models' stored work still holds, has `train` and `predict` do the rest, and checks that every response
was predicted.
"""

from __future__ import annotations

from copy import deepcopy
from functools import partial
from typing import Any

import pyarrow as pa

from coldstart import console
from coldstart.configuration.catalog import BUILT_IN
from coldstart.configuration.differences import differences
from coldstart.configuration.registry import restore
from coldstart.pipeline import responses
from coldstart.pipeline.open_run import OpenRun
from coldstart.pipeline.predict import predict
from coldstart.pipeline.prepare import study_of
from coldstart.pipeline.release import release_digest
from coldstart.pipeline.requests import ModelRequest
from coldstart.pipeline.shared_disks import require_ray_sees, require_spark_sees
from coldstart.pipeline.train import train
from kt_core.errors import RunFolderError
from kt_core.manifest import Fit, Stage, count_rows, digest
from kt_core.schemas import PARAMETERS
from kt_core.storage import paths, version_1
from kt_ray.models.tuned import candidates_of
from kt_ray.tasks import saving
from kt_ray.tasks.saving import SavedFit
from kt_spark.external_predictions import ExternalPredictions
from kt_spark.listed_predictions import read_listed
from kt_spark.stored_responses import StoredResponses


def fit(run: OpenRun, requests: dict[str, ModelRequest], again: bool = False) -> None:
    """Models fitted earlier in this folder stay, and are evaluated beside these. `again` refits those requested."""
    manifest = run.manifest
    if not run.overwrite:
        _refuse_other_settings(run, requests)
    responses.redraw_samples_if_changed(run)
    to_do = {}
    for name in {**manifest.fits, **requests}:
        request = requests.get(name)
        if name not in manifest.fits or (again and request):
            to_do[name] = requests[name]
        elif reason := _reason_to_redo(run, name, request):
            console.say(f"{name}: {reason}, so its predictions are made again")
            to_do[name] = request or earlier_request(run, name)
    if not to_do and manifest.stages.fit is not None and run.folder.is_whole(manifest.stages.fit.files):
        console.say("fit: reused")
        return

    with console.stage("fit", manifest.timings) as progress:
        if any(request.model for request in to_do.values()):
            require_ray_sees(run)
        made = {name: _new_fit(run, name, request) for name, request in to_do.items()}
        train(run, {name: (made[name], one) for name, one in to_do.items() if one.kind == "fitted"}, again, progress)
        predict(run, {name: (made[name], one) for name, one in to_do.items() if one.model}, progress)
        for name, request in to_do.items():
            if request.given:
                _join_given(run, name, request, made[name])
        for name in to_do:
            _check_all_predicted(run, name, made[name])
            manifest.fits[name] = made[name]
        _conclude(run)
    for name in to_do:
        if n_rows := made[name].fallback:
            console.say(f"{name}: {n_rows:,} rows on skills that training never met got the fallback")


def _refuse_other_settings(run: OpenRun, requests: dict[str, ModelRequest]) -> None:
    for name, request in requests.items():
        stored = run.manifest.fits.get(name)
        if stored and (changed := differences(stored.settings, _with_defaults_of_its_day(request, stored))):
            raise run.refuse_to_replace(f"fits of {name}", changed)


def _with_defaults_of_its_day(request: ModelRequest, stored: Fit) -> dict[str, Any]:
    """The settings asked for. A default that has changed since the stored fit was made is no change of the user's."""
    settings = deepcopy(request.settings)
    if stored.format_version == 1 and stored.description and request.model:
        defaults = type(candidates_of(request.model)[0])
        for asked, before in zip(settings["candidates"], stored.description.candidates, strict=False):
            for key, old_default in version_1.OLD_DEFAULTS.get(settings["model"], []):
                if before.get(key) == old_default and asked[key] == getattr(defaults, key):
                    asked[key] = old_default
    return settings


def _fit_id(run: OpenRun, name: str, request: ModelRequest) -> str:
    """A digest of everything that a model's predictions depend on."""
    return digest([name, request.settings, request.own_code, release_digest(), run.prepared.id, run.manifest.basis()])


def _reason_to_redo(run: OpenRun, name: str, request: ModelRequest | None) -> str | None:
    """Why a stored fit cannot be used. One that the command does not name stays as its own code made it."""
    manifest, stored = run.manifest, run.manifest.fits[name]
    if stored.basis != manifest.basis():
        return "the training samples have changed"
    if request is not None and stored.id != _fit_id(run, name, request):
        return "the code has changed"
    has_predictions = count_rows(stored.predictions()) == stored.rows
    if not ((has_predictions or manifest.pruned) and run.folder.is_whole(stored.all_files())):
        return "some of its files are missing or damaged"
    return None


def earlier_request(run: OpenRun, name: str) -> ModelRequest:
    """For a model that an earlier command fitted, and that has to be fitted again to stand beside the others."""
    stored = run.manifest.fits[name]
    if stored.kind == "frozen" and run.source is not None:
        request = ModelRequest.of_saved(run.source, name)
        if request.settings == stored.settings:
            return request
    elif stored.description is not None and stored.description.model in BUILT_IN:
        return ModelRequest.of_model(restore(name, stored.description))
    raise RunFolderError(
        f"The predictions of {name} in {run.folder} are damaged or out of date, and this command does not name that "
        "model. Name it too, or start afresh with `coldstart run --overwrite`."
    )


def _new_fit(run: OpenRun, name: str, request: ModelRequest) -> Fit:
    """Its record in the manifest, which the steps then fill in."""
    return Fit(
        id=_fit_id(run, name, request),
        basis=run.manifest.basis(),
        layout=run.prepared.layout(),
        kind=request.kind,
        settings=request.settings,
        description=request.description,
        own_code=request.own_code,
        weights=request.saved.fit.weights if request.saved else None,
    )


def _join_given(run: OpenRun, name: str, request: ModelRequest, made: Fit) -> None:
    assert request.given is not None
    n_systems = sum(1 for facts in run.manifest.systems.values() if facts.rows.kept)
    allow_missing = run.settings.evaluation.missing_predictions == "shared_rows"
    require_spark_sees(run, request.snapshot.files if request.snapshot else ())
    stored = StoredResponses(run.folder, responses.whole_files(run))
    spark, listed = run.engines.spark(), None
    if request.snapshot is not None:
        # With what each log settled, such as its separator of skills, which a part of it may not show.
        logs = {log: facts.reading(run.settings.readings()[log].columns) for log, facts in run.manifest.inputs.items()}
        study = study_of(run.settings, run.window, run.source)
        listed = read_listed(spark, request.given, request.snapshot, n_systems, logs, study)
    given = ExternalPredictions(spark, stored, name, request.given, listed, allow_missing)
    made.files = given.write(run.draft.workspace, digest([made.id, made.layout]))
    run.draft.workspace.confirm(made.files, "Spark's executors")
    if request.snapshot is not None:
        request.snapshot.confirm_unchanged()
    made.rows, made.missing, made.with_state = count_rows(made.files), given.missing, given.with_state


def _check_all_predicted(run: OpenRun, name: str, made: Fit) -> None:
    census = responses.read_census(run.folder, run.manifest)
    written, expected = count_rows(made.predictions()), int(census["scored"].sum())
    if written != expected:
        raise RunFolderError(
            f"{name} has {written:,} predictions, where {run.folder} has {expected:,} rows to score. "
            "Check that every machine sees the same folder, and repeat the run with --overwrite."
        )


def _conclude(run: OpenRun) -> None:
    manifest, tables = run.manifest, [PARAMETERS.empty_table()]
    for name, own in manifest.fits.items():
        saved = run.source.saved_fit(name) if run.source and own.kind == "frozen" else SavedFit(run.folder, own)
        tables += saved.run.root.for_each(partial(saving.read_parameters, saved), saved.fit.parts)
    parameters = run.draft.workspace.write_table(paths.table("parameters"), pa.concat_tables(tables))
    stage_id = digest([[own.id, own.weights] for own in manifest.fits.values()])
    if manifest.stages.fit is None or manifest.stages.fit.id != stage_id:
        manifest.forget_results()
    manifest.stages.fit = Stage(id=stage_id, files=[parameters])
