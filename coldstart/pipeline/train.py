"""The first step of the fit stage: `training/` in, `models/` out."""

from __future__ import annotations

from collections.abc import Mapping

from coldstart import console
from coldstart.pipeline import receipts
from coldstart.pipeline.open_run import OpenRun
from coldstart.pipeline.requests import ModelRequest
from coldstart.pipeline.responses import read_census
from kt_core.manifest import Fit, digest
from kt_core.progress import Progress
from kt_core.storage import paths
from kt_core.training_sample import TrainingSample
from kt_ray.tasks.fit import FitReceipt, FitTask, shards_for
from kt_ray.tasks.plan import plan_all_students, plan_folds, plan_skills
from kt_ray.tasks.training_rows import TrainingRows


def train(run: OpenRun, models: Mapping[str, tuple[Fit, ModelRequest]], again: bool, progress: Progress) -> None:
    """Enters what each model has learned in its `Fit`. With `again`, no earlier work is taken over."""
    if not models:
        return
    tasks, for_each = _tasks(run, models), run.folder.root.for_each
    earlier = for_each(lambda task: None if again else _finished(run, task, models[task.model_name][0].id), tasks)
    waiting = [task for task, receipt in zip(tasks, earlier, strict=True) if receipt is None]
    run.engines.run_tasks(waiting, progress)
    new = for_each(lambda task: receipts.just_written(FitReceipt, task.workspace, task.receipt), waiting)
    run.manifest.task_seconds["fit"] = [round(sum(part.seconds for part in one.parts), 3) for one in new]
    in_turn = iter(new)
    for task, receipt in zip(tasks, earlier, strict=True):
        models[task.model_name][0].parts += (receipt or next(in_turn)).parts
    for name, (made, _) in models.items():
        made.weights = digest([made.settings, [file.checksum for file in made.saved_models()]])
        if idle := sum(part.was_given_gpu and part.device == "cpu" for part in made.parts):
            console.say(
                f"{name}: {idle} fits were given a GPU, but ran on the CPU. Check that Ray's nodes have a CUDA build "
                "of PyTorch and a driver for it, or leave the cards free with --set ray.gpus_per_fit=0."
            )


def _tasks(run: OpenRun, models: Mapping[str, tuple[Fit, ModelRequest]]) -> list[FitTask]:
    manifest, prepared = run.manifest, run.prepared
    run.require_student_rows()
    run.folder.check(prepared.within(paths.TRAINING))
    by_skill = list(plan_skills(read_census(run.folder, manifest), manifest.systems))
    answers = TrainingSample.read(run.folder, manifest).answers
    by_fold, on_all_students = list(plan_folds(answers)), list(plan_all_students(answers))
    tasks = []
    for name, (made, request) in models.items():
        model = request.model
        assert model is not None
        if model.per_skill:
            plan = by_skill
        elif model.by_skill:  # The parameters that it reports come from one more fit, on all students.
            plan = by_fold + on_all_students
        else:
            plan = by_fold
        tasks += [
            FitTask(
                name=f"fit {name}.{parts[0].name}",
                rows=rows,
                uses_gpu=model.uses_gpu,
                own_code=request.code_to_import,
                is_long=not model.per_skill,
                model_name=name,
                model=model,
                training=[TrainingRows.of(run.folder, prepared, part) for part in parts],
                n_shards=shards_for(model, rows),
                seed=run.settings.seed,
                workspace=run.draft.fit_workspace(made.id),
            )
            for parts, rows in plan
        ]
    return tasks


def _finished(run: OpenRun, task: FitTask, fit_id: str) -> FitReceipt | None:
    """From the stored fit, if only its other files are damaged; or from a command that was cut short."""
    stored = run.manifest.fits.get(task.model_name)
    if stored is not None and stored.id == fit_id:
        names = {rows.part.name for rows in task.training}
        receipt = FitReceipt(parts=[part for part in stored.parts if part.name in names])
        if len(receipt.parts) == len(names) and run.folder.is_whole(receipt.files):
            return receipt
    return receipts.left_earlier(FitReceipt, task.workspace, task.receipt)
