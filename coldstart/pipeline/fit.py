"""The fit stage: `responses/` in; `models/`, `predictions/` and `parameters.parquet` out.

It decides which models' stored work still holds, does the rest, and checks that every response was predicted.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from coldstart import console
from coldstart.configuration.catalog import BUILT_IN
from coldstart.configuration.differences import differences
from coldstart.configuration.registry import restore
from coldstart.pipeline import responses
from coldstart.pipeline.open_run import OpenRun
from coldstart.pipeline.release import release_digest
from coldstart.pipeline.requests import ModelRequest
from kt_core.errors import RunFolderError
from kt_core.manifest import Fit, FitPart, PredictionCounts, Stage, count_rows, digest
from kt_core.schemas import PARAMETERS
from kt_core.storage import paths
from kt_core.storage.workspace import not_shared
from kt_core.training_sample import TrainingSample
from kt_ray.tasks import saving
from kt_ray.tasks.fit_and_predict import run_task
from kt_ray.tasks.plan import SavedFit, Task, plan
from kt_spark.external_predictions import ExternalPredictions
from kt_spark.stored_responses import stored_blocks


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
            to_do[name] = request or _earlier_request(run, name)
    if not to_do and manifest.stages.fit is not None and run.folder.is_whole(manifest.stages.fit.files):
        console.say("fit: reused")
        return

    with console.stage("fit", manifest.timings) as progress:
        made = {name: _join_given(run, name, request) for name, request in to_do.items() if request.given}
        tasks = _plan(run, {name: request for name, request in to_do.items() if request.model})
        done = {(task.name, task.part): None if again else _finished_part(run, task) for task in tasks}
        if waiting := [task for task in tasks if done[task.name, task.part] is None]:
            run.engines.run_tasks(run_task, waiting, progress)
        parts = defaultdict(list)
        for task in tasks:
            parts[task.name].append(done[task.name, task.part] or read_receipt(task))
        made |= {name: _fit_of(run, name, to_do[name], own) for name, own in parts.items()}
        for name in to_do:
            _check_all_predicted(run, name, made[name])
            manifest.fits[name] = made[name]
        _conclude(run)
    for name in to_do:
        if n_rows := made[name].fallback:
            console.say(f"{name}: {n_rows:,} rows on skills that training never met got the fallback")


def _refuse_other_settings(run: OpenRun, requests: dict[str, ModelRequest]) -> None:
    for name, request in requests.items():
        if name in run.manifest.fits and (changed := differences(run.manifest.fits[name].settings, request.settings)):
            raise run.refuse_to_replace(f"fits of {name}", changed)


def _fit_id(run: OpenRun, name: str, request: ModelRequest) -> str:
    """A digest of everything that a model's predictions depend on."""
    prepared = run.require(run.manifest.stages.prepare, "prepare")
    return digest([name, request.settings, request.own_code, release_digest(), prepared.id, run.manifest.basis()])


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


def _earlier_request(run: OpenRun, name: str) -> ModelRequest:
    """For a model that an earlier command fitted, and that has to be fitted again to stand beside the others."""
    stored = run.manifest.fits[name]
    if stored.kind == "frozen" and run.source is not None:
        request = ModelRequest.of_saved(run.source, name)
        if request.settings == stored.settings:
            return request
    elif stored.description is not None and stored.description.model in BUILT_IN:
        return ModelRequest.of_model(restore(name, stored))
    raise RunFolderError(
        f"The predictions of {name} in {run.folder} are damaged or out of date, and this command does not name that "
        "model. Name it too, or start afresh with `coldstart run --overwrite`."
    )


def _plan(run: OpenRun, requests: dict[str, ModelRequest]) -> list[Task]:
    if not requests:
        return []
    files, census = responses.whole_files(run), responses.read_census(run.folder, run.manifest)
    tasks = []
    for name, request in requests.items():
        assert request.model is not None
        trained_in = run.source if request.saved and run.source else run
        fit_id = _fit_id(run, name, request)
        tasks += plan(
            request.model,
            census,
            run.manifest.systems,
            TrainingSample.read(trained_in.folder, trained_in.manifest),
            prepared=run.folder,
            responses=files,
            workspace=run.draft.fit_workspace(fit_id),
            name=name,
            fit_id=fit_id,
            seed=run.settings.seed,
            saved=request.saved,
            own_code=request.code_to_import,
        )
    return tasks


def _finished_part(run: OpenRun, task: Task) -> FitPart | None:
    """From the stored fit, if only its other parts are damaged; or from a command that was cut short."""
    stored = run.manifest.fits.get(task.name)
    candidates = (
        [part for part in stored.parts if part.name == task.part] if stored and stored.id == task.fit_id else []
    )
    if task.receipt.exists():
        try:
            candidates.append(FitPart.model_validate_json(task.receipt.read_bytes()))
        except ValueError:
            task.receipt.remove()
    for part in candidates:
        if count_rows(part.within(paths.PREDICTIONS)) == part.rows and run.folder.is_whole(part.files):
            return part
    return None


def read_receipt(task: Task) -> FitPart:
    """Of a task that Ray has reported as done."""
    if not task.receipt.exists():
        raise not_shared(task.workspace.run, task.receipt.name, "Ray's workers")
    part = FitPart.model_validate_json(task.receipt.read_bytes())
    task.workspace.confirm(part.files, "Ray's workers")
    return part


def _fit_of(run: OpenRun, name: str, request: ModelRequest, parts: list[FitPart]) -> Fit:
    by_system = defaultdict(list)
    for part in parts:
        by_system[part.system].append(part)
    made = Fit(
        id=_fit_id(run, name, request),
        basis=run.manifest.basis(),
        kind=request.kind,
        settings=request.settings,
        description=request.description,
        own_code=request.own_code,
        systems={system: _summed(own) for system, own in by_system.items()},
        parts=parts,
        **_summed(parts).model_dump(),
    )
    learned = [request.settings, [file.checksum for file in made.saved_models()]]
    made.weights = request.saved.fit.weights if request.saved else digest(learned)
    return made


def _summed(parts: Sequence[FitPart]) -> PredictionCounts:
    totals = {name: sum(getattr(part, name) for part in parts) for name in PredictionCounts.model_fields}
    return PredictionCounts.model_validate(totals | {"seconds": round(totals["seconds"], 2)})


def _join_given(run: OpenRun, name: str, request: ModelRequest) -> Fit:
    assert request.given is not None
    blocks = stored_blocks(run.engines.spark(), run.folder, responses.whole_files(run))
    n_systems = sum(1 for facts in run.manifest.systems.values() if facts.rows.kept)
    allow_missing = run.settings.evaluation.missing_predictions == "shared_rows"
    given = ExternalPredictions(
        run.engines.spark(), blocks, name, request.given, request.snapshot, n_systems, allow_missing
    )
    fit_id = _fit_id(run, name, request)
    files = given.write(run.draft.workspace, fit_id)
    run.draft.workspace.confirm(files, "Spark's executors")
    if request.snapshot is not None:
        request.snapshot.confirm_unchanged()
    counts: dict[str, Any] = {"rows": count_rows(files), "missing": given.missing}
    return Fit(id=fit_id, basis=run.manifest.basis(), kind="given", settings=request.settings, files=files, **counts)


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
        tables += [saving.read_parameters(saved, part) for part in saved.fit.parts]
    parameters = run.draft.workspace.write_table(paths.table("parameters"), pa.concat_tables(tables))
    stage_id = digest([[own.id, own.weights] for own in manifest.fits.values()])
    if manifest.stages.fit is None or manifest.stages.fit.id != stage_id:
        manifest.forget_results()
    manifest.stages.fit = Stage(id=stage_id, files=[parameters])
