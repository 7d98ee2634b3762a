"""The evaluate stage: `predictions/` in, the tables of results out."""

from __future__ import annotations

from collections import defaultdict

import pandas as pd

from coldstart import console
from coldstart.pipeline import trials
from coldstart.pipeline.open_run import OpenRun
from coldstart.pipeline.release import release_digest
from coldstart.pipeline.shared_disks import require_spark_sees
from coldstart.run_tables import RunTables
from kt_core.errors import InputError, RunFolderError
from kt_core.manifest import EvaluateStage, digest
from kt_core.schemas import RESULT_TABLES
from kt_core.storage import paths
from kt_core.storage.location import table_of
from kt_spark.evaluate.repeats import mean_over_repeats
from kt_spark.evaluate.result_tables import Tables
from kt_spark.evaluate.result_tables import evaluate as evaluate_predictions
from kt_spark.evaluate.units import Predictions


def evaluate(run: OpenRun, again: bool = False) -> None:
    manifest, settings = run.manifest, run.settings.evaluation
    fits, done = manifest.fits, manifest.stages.evaluate
    fit_ids = [run.require(manifest.stages.fit, "fit").id, *(trial.fit_id for trial in manifest.trials)]
    stage_id = digest([*fit_ids, settings.model_dump(mode="json"), release_digest()])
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
    by_size = _evaluated_trials(run, again)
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
            is_clustered=run.settings.split_column is not None,
            other_repeats=[repeat.read for repeat in by_size.pop(None, [])],
        )
        if facts["predictions"] != (written := sum(fit.rows for fit in fits.values())):
            raise RunFolderError(
                f"Spark read {facts['predictions']:,} predictions in {run.folder}, where {written:,} were written. "
                "Check that every machine sees the same folder, and repeat the run with --overwrite."
            )
        tables |= _by_training_size(by_size)
        files = []
        for name, parts in tables.items():
            typed = (table_of(part, RESULT_TABLES[name]) for part in parts)
            files.append(run.draft.workspace.write_tables(paths.table(name), RESULT_TABLES[name], typed))
        if done is None or done.id != stage_id:
            manifest.forget_report()
        manifest.stages.evaluate = EvaluateStage(
            id=stage_id, files=files, tables=list(tables), settings=settings, **facts
        )


def _evaluated_trials(run: OpenRun, again: bool) -> dict[int | None, list[RunTables]]:
    """The repeats of each training size."""
    by_size = defaultdict(list)
    for trial, inner in trials.each_fitted(run):
        console.say(f"Trial {trial.name}")
        evaluate(inner, again)
        by_size[trial.training_students].append(RunTables(inner.folder, inner.manifest))
    return by_size


def _by_training_size(by_size: dict[int | None, list[RunTables]]) -> Tables:
    """A system is left out of any size that it has too few students for."""

    def at_size(size: int | None, name: str, scopes: list[str]) -> pd.DataFrame:
        repeats = by_size[size]
        short = {
            system for one in repeats for system, facts in one.ledger.systems.items() if not facts.training_students
        }
        frames = [one.read(name, filters=[("scope", "in", scopes)]).to_pandas() for one in repeats]
        table = mean_over_repeats(name, frames)
        table = table.drop(columns=["p_value", "p_adjusted"], errors="ignore")
        return table[~table["system"].isin(short)].assign(training_students=size)

    if not by_size:
        return {}
    means = ["overall", "top_skills", "all_skills"]
    return {
        "training_sizes": (at_size(size, "metrics", [*means, "skill"]) for size in by_size),
        "training_size_differences": (at_size(size, "differences", means) for size in by_size),
    }
