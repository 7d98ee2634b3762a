"""The second step of the fit stage: `models/` and `responses/` in, `predictions/` out, file by file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from coldstart.pipeline import receipts, responses
from coldstart.pipeline.open_run import OpenRun
from coldstart.pipeline.requests import ModelRequest
from kt_core.manifest import Fit, PredictionCounts, digest
from kt_core.progress import Progress
from kt_core.training_sample import TrainingSample
from kt_ray.tasks.predict import Predictor, PredictReceipt, PredictTask
from kt_ray.tasks.saving import SavedFit


def predict(run: OpenRun, models: Mapping[str, tuple[Fit, ModelRequest]], progress: Progress) -> None:
    """Enters each model's files and counts in its `Fit`."""
    if not models:
        return
    files, predictors = responses.whole_files(run), _predictors(run, models)
    wanted = [(name, number) for name in models for number in range(len(files))]

    def left_earlier(key: tuple[str, int]) -> PredictReceipt | None:
        name, number = key
        predictor = predictors[name]
        return receipts.left_earlier(PredictReceipt, predictor.workspace, predictor.receipt(number))

    def just_written(key: tuple[str, int]) -> PredictReceipt:
        name, number = key
        predictor = predictors[name]
        return receipts.just_written(PredictReceipt, predictor.workspace, predictor.receipt(number))

    found = zip(wanted, run.folder.root.for_each(left_earlier, wanted), strict=True)
    done = {key: receipt for key, receipt in found if receipt is not None}
    missing = [key for key in wanted if key not in done]
    # Models that can run in the same kind of worker share a task, which then reads its file only once.
    together = defaultdict(list)
    for name, number in missing:
        predictor = predictors[name]
        together[number, predictor.model.predicts_on_gpu, models[name][1].code_to_import].append(predictor)
    tasks = [
        PredictTask(
            name=f"predict {files[number].path}",
            rows=files[number].rows or 0,
            uses_gpu=uses_gpu,
            own_code=own_code,
            prepared=run.folder,
            responses=files[number],
            number=number,
            predictors=own,
        )
        for (number, uses_gpu, own_code), own in together.items()
    ]
    run.engines.run_tasks(tasks, progress)
    done |= zip(missing, run.folder.root.for_each(just_written, missing), strict=True)

    def seconds_of(task: PredictTask) -> float:
        return sum(counts.seconds for one in task.predictors for counts in done[one.name, task.number].systems.values())

    run.manifest.task_seconds["predict"] = [round(seconds_of(task), 3) for task in tasks]
    for name, (made, _) in models.items():
        _enter(made, [done[name, number] for number in range(len(files))])


def _predictors(run: OpenRun, models: Mapping[str, tuple[Fit, ModelRequest]]) -> dict[str, Predictor]:
    predictors, fallbacks = {}, {}
    for name, (made, request) in models.items():
        assert request.model is not None
        trained_in = run.source if request.saved and run.source else run
        if request.kind not in fallbacks:
            sample = TrainingSample.read(trained_in.folder, trained_in.manifest)
            fallbacks[request.kind] = sample.fallbacks(trained_in.manifest.systems)
        predictors[name] = Predictor(
            name,
            request.model,
            request.saved or SavedFit(run.folder, made),
            fallbacks[request.kind],
            run.draft.fit_workspace(made.id),
            digest([made.id, made.weights, made.layout]),
        )
    return predictors


def _enter(made: Fit, done: list[PredictReceipt]) -> None:
    by_system = defaultdict(list)
    for receipt in done:
        made.files += receipt.files
        for system, counts in receipt.systems.items():
            by_system[system].append(counts)
    for part in made.parts:
        by_system[part.system].append(PredictionCounts(seconds=part.seconds))
    made.systems = {system: PredictionCounts.summed(by_system[system]) for system in sorted(by_system)}
    for name, total in PredictionCounts.summed(made.systems.values()):
        setattr(made, name, total)
