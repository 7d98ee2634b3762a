"""A run's `responses/` with its training samples: writing them, and drawing the samples anew for another budget."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import pandas as pd
import pyarrow as pa

from coldstart import console
from coldstart.monitoring.window import microseconds
from coldstart.pipeline.open_run import OpenRun
from kt_core.errors import RunFolderError, SettingsError
from kt_core.manifest import FORMAT_VERSION, Manifest, PrepareStage, StoredFile, count_rows, digest
from kt_core.schemas import CENSUS
from kt_core.storage import paths, version_1
from kt_core.storage.location import table_of
from kt_core.storage.run_folder import RunFolder
from kt_core.training_sample import TrainingSample
from kt_spark.engine.distributed import Distributed
from kt_spark.prepare.census import census_of, summed_census
from kt_spark.prepare.draw_samples import (
    HoldOut,
    Sampler,
    cut_queues,
    cut_to_size,
    describe_samples,
    plan_samples,
    training_shares,
)
from kt_spark.prepare.write import write_responses
from kt_spark.stored_responses import StoredResponses, by_student


def read_census(folder: RunFolder, manifest: Manifest) -> pd.DataFrame:
    assert manifest.stages.prepare is not None
    census = folder.read_table(manifest.stages.prepare.file(paths.CENSUS))
    return (version_1.census(census) if manifest.stages.prepare.format_version == 1 else census).to_pandas()


def whole_files(run: OpenRun) -> list[StoredFile]:
    """Those of `responses/`, once they are known to be as they were written."""
    run.require_student_rows()
    files = run.prepared.within(paths.RESPONSES)
    run.folder.check(files)
    return files


def stored_blocks(run: OpenRun) -> Distributed[pa.Table]:
    blocks = StoredResponses(run.folder, whole_files(run)).blocks(run.engines.spark())
    return blocks.map(by_student) if run.prepared.format_version == 1 else blocks


def write_again(run: OpenRun, stage: PrepareStage, blocks: Distributed[pa.Table]) -> None:
    """As `write`, for responses that were stored."""
    count = partial(census_of, trains_before=microseconds(run.window.trains_before))
    write(run, stage, blocks, blocks, summed_census(blocks.map(count).collect()))


def write(
    run: OpenRun,
    stage: PrepareStage,
    blocks: Distributed[pa.Table],
    outlines: Distributed[pa.Table],
    census: pd.DataFrame,
) -> None:
    """Draws the samples from `outlines`, writes the responses, and enters the files in `stage`."""
    workspace, budget = run.draft.workspace, run.settings.training_budget
    files = [workspace.write_table(paths.CENSUS, table_of(census, CENSUS))]
    samples = [TrainingSample.read(run.source.folder, run.source.manifest)] if run.source else []
    sampler = _sampler(run, census)
    if sampler is not None:
        sampler = cut_queues(outlines, sampler, budget)
        if run.training_students is not None:
            sampler = _of_size(run, outlines, sampler, run.training_students)
        samples.append(describe_samples(outlines, sampler))
        _require_something_to_learn(run, samples[-1])
        files += samples[-1].write(workspace)
        for system, share in training_shares(samples[-1], sampler, budget).items():
            run.manifest.systems[system].training_share = share
    stage.sampled_to = _budget_if_it_binds(run, sampler)
    written, training = write_responses(blocks, sampler, samples, workspace, digest([stage.id, stage.sampled_to]))
    stage.training_lots = {file.path: lots for file, lots in training}
    files += [file for file, _ in training]
    workspace.confirm([*files, *written], "Spark's executors")
    n_written, n_counted = count_rows(written), int(census["responses"].sum())
    if n_written != n_counted:
        raise RunFolderError(
            f"{n_counted:,} responses were counted, and {n_written:,} written: the log changed while it was being "
            "read. Run the command again."
        )
    stage.files += [*files, *written]


def redraw_samples_if_changed(run: OpenRun) -> None:
    """`max_training_responses` is a setting of the fit stage, which may be run when the logs are long gone."""
    stored = run.prepared
    budget = _budget_if_it_binds(run, _sampler(run, read_census(run.folder, run.manifest)))
    if budget == stored.sampled_to and stored.format_version == FORMAT_VERSION:
        return
    refuse_other_budget(run)
    with console.stage("sample", run.manifest.timings):
        of_students = [
            file for path in (paths.STUDENTS, paths.CLUSTERS, version_1.FOLDS) if (file := stored.find(path))
        ]
        unaffected = [*stored.within(paths.QUARANTINE), *of_students]
        stage = stored.model_copy(update={"files": unaffected, "format_version": FORMAT_VERSION})
        write_again(run, stage, stored_blocks(run))
        run.manifest.stages.prepare = stage


def refuse_other_budget(run: OpenRun) -> None:
    """For before the samples are drawn anew. All models share them, so all would be fitted again."""
    before, now = run.manifest.settings.get("max_training_responses"), run.settings.max_training_responses
    if run.manifest.fits and before != now and not run.overwrite:
        raise run.refuse_to_replace("fits", [f"max_training_responses was {before} and is now {now}"])


def _of_size(run: OpenRun, outlines: Distributed[pa.Table], sampler: Sampler, n_students: int) -> Sampler:
    sampler, large_enough = cut_to_size(outlines, sampler, n_students)
    if not large_enough:
        raise SettingsError(
            f"training_students: some fold has fewer than {n_students:,} students to train on. Leave that size out."
        )
    for system, facts in run.manifest.systems.items():
        facts.training_students = n_students if system in large_enough else None
    return sampler


def _require_something_to_learn(run: OpenRun, sample: TrainingSample) -> None:
    has_answers = set(zip(sample.answers["system"], sample.answers["fold"], strict=True))
    for system, facts in run.manifest.systems.items():
        if not facts.rows.kept or all((system, fold) in has_answers for fold in facts.tested_folds):
            continue
        start = f"leaves a fold of system {system!r} nothing to learn from"
        if run.settings.split_date:
            raise SettingsError(
                f"split {start}: too little comes before {run.settings.split_date}. Choose a later date."
            )
        if run.settings.hold_out:
            raise SettingsError(f"hold_out {start}: it has too few {run.settings.hold_out}. Leave hold_out unset.")


def _sampler(run: OpenRun, census: pd.DataFrame) -> Sampler | None:
    """None if nothing is fitted."""
    if run.source is not None and not run.settings.refit:
        return None
    settings = run.settings
    hold_out = HoldOut(settings.hold_out.removesuffix("s"), settings.folds) if settings.hold_out else None
    sampler = plan_samples(census, run.manifest.systems, settings.training_budget, settings.seed)
    return replace(sampler, hold_out=hold_out, trains_before=microseconds(run.window.trains_before))


def _budget_if_it_binds(run: OpenRun, sampler: Sampler | None) -> int | None:
    return None if sampler is None or sampler.takes_everyone else run.settings.training_budget
