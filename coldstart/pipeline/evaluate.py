"""The evaluate stage: `predictions/` in, the tables of results out."""

from __future__ import annotations

from coldstart import console
from coldstart.pipeline.open_run import OpenRun
from coldstart.pipeline.release import release_digest
from coldstart.pipeline.shared_disks import require_spark_sees
from kt_core.errors import InputError, RunFolderError
from kt_core.manifest import EvaluateStage, digest
from kt_core.schemas import RESULT_TABLES
from kt_core.storage import paths
from kt_core.storage.location import table_of
from kt_spark.evaluate.result_tables import evaluate as evaluate_predictions
from kt_spark.evaluate.units import Predictions


def evaluate(run: OpenRun, again: bool = False) -> None:
    manifest, settings = run.manifest, run.settings.evaluation
    fits, done = manifest.fits, manifest.stages.evaluate
    stage_id = digest([run.require(manifest.stages.fit, "fit").id, settings.model_dump(mode="json"), release_digest()])
    if not again and done is not None and done.id == stage_id and run.folder.is_whole(done.files):
        console.say("evaluate: reused")
        return
    run.require_student_rows()
    for name, fit in fits.items():
        if fit.missing and settings.missing_predictions == "error":
            raise InputError(
                f"{name} lacks {fit.missing:,} predictions. Set evaluation.missing_predictions=shared_rows."
            )
    run.folder.check(manifest.predictions())
    with console.stage("evaluate", manifest.timings) as progress, run.engines.spark().reporting(progress):
        require_spark_sees(run)
        has_own_folds = all("fold" in log.columns for log in manifest.inputs.values())
        tables, facts = evaluate_predictions(
            run.engines.spark(),
            Predictions.of(run.folder, manifest, list(fits)),
            list(fits),
            settings,
            run.settings.groups,
            with_state=[name for name, fit in fits.items() if fit.with_state],
            with_unknown_folds=[name for name, fit in fits.items() if fit.kind == "given" and not has_own_folds],
        )
        if facts["predictions"] != (written := sum(fit.rows for fit in fits.values())):
            raise RunFolderError(
                f"Spark read {facts['predictions']:,} predictions in {run.folder}, where {written:,} were written. "
                "Check that every machine sees the same folder, and repeat the run with --overwrite."
            )
        files = []
        for name, parts in tables.items():
            typed = (table_of(part, RESULT_TABLES[name]) for part in parts)
            files.append(run.draft.workspace.write_tables(paths.table(name), RESULT_TABLES[name], typed))
        if done is None or done.id != stage_id:
            manifest.forget_report()
        manifest.stages.evaluate = EvaluateStage(
            id=stage_id, files=files, tables=list(tables), settings=settings, **facts
        )
