"""Each student's present state on each skill, from a run's saved models."""

from __future__ import annotations

import uuid

import pyarrow.compute as pc
import pyarrow.parquet as pq

from coldstart import console
from coldstart.configuration.gathering import Raw, settle
from coldstart.engines import Engines
from coldstart.monitoring.saved_models import SourceRun
from coldstart.pipeline import receipts
from coldstart.pipeline.open_run import opened
from coldstart.pipeline.prepare import prepare
from coldstart.pipeline.requests import ModelRequest
from coldstart.pipeline.responses import read_census
from kt_core.errors import RunFolderError
from kt_core.manifest import Manifest, StoredFile, count_rows
from kt_core.ranges import parse_range
from kt_core.settings import Settings
from kt_core.storage import paths
from kt_core.storage.location import Location
from kt_core.storage.run_folder import RunFolder, new_file, require_writable
from kt_core.storage.workspace import Workspace
from kt_core.training_sample import TrainingSample
from kt_ray.tasks.predict import Predictor, PredictReceipt
from kt_ray.tasks.states import StatesTask
from kt_spark.prepare.evidence.account import INACTIVE


def write_mastery(run: str, model: str, out: str, raw: Raw, overwrite: bool = False) -> int:
    """With logs in `raw`, for their students; otherwise for the run's own. Returns the number of rows."""
    folder, target = RunFolder.of(run), new_file(out, overwrite)
    manifest = folder.read_manifest()
    source = SourceRun.holding(folder, manifest, model)
    request = ModelRequest.of_saved(source, model)
    settings = settle(raw, {name: manifest.settings[name] for name in ("ray", "spark", "evaluation")})
    # Beside the output, since that is storage which every node of a cluster can reach.
    working = RunFolder(target.parent / f"coldstart-working-{uuid.uuid4().hex[:8]}")
    require_writable(target.parent)
    try:
        if settings.readings():
            with opened(
                settings.model_copy(update={"models_from": str(source.folder), "groups": [], "predictions": {}}),
                folder=working,
            ) as new:
                prepare(new, [request.model] if request.model else [])
                states = _predict(source, model, request, new.folder, new.manifest, working, new.engines)
                return _gather(working, states, target, settings)
        _check_has_everyone(folder, manifest)
        with Engines(settings) as engines:
            states = _predict(source, model, request, folder, manifest, working, engines)
        return _gather(working, states, target, settings)
    finally:
        working.root.remove()


def _check_has_everyone(folder: RunFolder, manifest: Manifest) -> None:
    if manifest.pruned:
        raise RunFolderError(f"{folder} was pruned, so it has no responses. Name the log after it.")
    if left_out := manifest.rows.dropped.get(INACTIVE):
        console.say(f"This run left out {left_out:,} rows of students not in its window. Name the log to get them too.")


def _predict(
    source: SourceRun,
    name: str,
    request: ModelRequest,
    prepared: RunFolder,
    manifest: Manifest,
    working: RunFolder,
    engines: Engines,
) -> list[StoredFile]:
    """The files of states, in `working`, for the responses of the run `prepared`, whose manifest is given."""
    assert request.model is not None and manifest.stages.prepare is not None
    responses, census = manifest.stages.prepare.within(paths.RESPONSES), read_census(prepared, manifest)
    prepared.check(responses)
    fallbacks = TrainingSample.read(source.folder, source.manifest).fallbacks(source.manifest.systems)
    workspace, saved = Workspace(working, "states"), source.saved_fit(name)
    predictor = Predictor(name, request.model, saved, fallbacks, workspace, uuid.uuid4().hex)
    tasks = [
        StatesTask(
            name=f"states {file.path}",
            rows=file.rows or 0,
            uses_gpu=request.model.predicts_on_gpu,
            own_code=request.code_to_import,
            prepared=prepared,
            responses=file,
            number=number,
            predictors=[predictor],
            tested_folds={system: facts.tested_folds for system, facts in manifest.systems.items()},
        )
        for number, file in enumerate(responses)
    ]
    with console.stage("mastery") as progress:
        engines.run_tasks(tasks, progress)
    done = (receipts.just_written(PredictReceipt, workspace, predictor.receipt(task.number)) for task in tasks)
    files = [file for receipt in done for file in receipt.files]

    firsts = census[census["opportunity"] == 1]
    is_tested = [fold in manifest.systems[system].tested_folds for system, fold in firsts[["system", "fold"]].values]
    n_written, n_tested = count_rows(files), firsts["responses"][is_tested].sum()
    if n_written != n_tested:
        raise RunFolderError(f"{n_written:,} states were made of {n_tested:,}. Check that all machines see {prepared}.")
    if not all(is_tested):
        console.say("Students on the training side of the split are left out: the models were trained on them.")
    return files


def _gather(working: RunFolder, files: list[StoredFile], target: Location, settings: Settings) -> int:
    last_cold = parse_range(settings.evaluation.early)[1]
    n_rows, writer = 0, None
    with target.writing() as stream:
        for file in files:
            states = working.read_table(file)
            states = states.append_column("cold_start", pc.less(states["opportunities"], last_cold))
            writer = writer or pq.ParquetWriter(stream, states.schema)
            writer.write_table(states)
            n_rows += len(states)
        if writer is not None:
            writer.close()
    return n_rows
