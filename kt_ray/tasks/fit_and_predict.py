"""What one Ray task does: read its rows, fit, predict the held-out students, and write it all."""

from __future__ import annotations

import time
import zlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.column_names import TRAINS_FOLDS
from kt_core.manifest import FitPart, StoredFile
from kt_core.predictions import prediction_rows
from kt_core.storage import paths
from kt_ray.models.fitted import Fits, fit, fitting_units
from kt_ray.models.tabular import predict_responses, sorted_histories
from kt_ray.tasks import saving
from kt_ray.tasks.plan import ALL_STUDENTS, Task
from kt_ray.tasks.shards import HISTORY_COLUMNS, shards, tested_rows


def run_task(task: Task) -> None:
    started = time.process_time()
    receipt = FitPart(name=task.part, system=task.system, skills=task.skills, folds=task.folds)
    if task.saved is None:
        fits = _fit(task)
        receipt.files += saving.save(task, fits)
    else:
        fits = saving.load(task, task.saved)
    receipt.files += _write_predictions(task, fits, receipt)
    receipt.seconds = round(time.process_time() - started, 3)
    task.receipt.write_text(receipt.model_dump_json())


def _fit(task: Task) -> Fits:
    own_folds = sum(1 << fold for fold in task.folds)
    in_a_sample = pc.bit_wise_and(pc.field(TRAINS_FOLDS), own_folds) != 0
    tables = list(shards(task, in_a_sample, [*HISTORY_COLUMNS, TRAINS_FOLDS]))
    if not tables:
        return {}
    table = pa.concat_tables(tables)
    histories, rows = sorted_histories(table, task.model.per_skill)
    trains_folds = table[TRAINS_FOLDS].to_numpy()[rows[histories.offsets[:-1]]]
    del table, tables
    fits: Fits = {}
    for skill, students in fitting_units(histories, task.model):
        for fold in task.folds if skill is None else (*task.folds, ALL_STUDENTS):
            training = students if fold == ALL_STUDENTS else students[trains_folds[students] >> fold & 1 == 1]
            if training.size:
                # The system is no part of the seed, so that it gets the same fits alone as beside others.
                rng = np.random.default_rng([task.seed, fold - ALL_STUDENTS, zlib.crc32((skill or "").encode())])
                fits[skill, fold] = fit(task.model, histories.select(training), rng)
    return fits


def _write_predictions(task: Task, fits: Fits, receipt: FitPart) -> list[StoredFile]:
    """Counts them in the receipt, too."""

    def scored() -> Iterator[pa.Table]:
        for shard in shards(task, tested_rows(task)):
            predicted = prediction_rows(shard, task.name, *predict_responses(task.model, fits, task.fallback, shard))
            if not pc.all(predicted["scored"]).as_py():
                predicted = predicted.filter(predicted["scored"])
            receipt.rows += len(predicted)
            receipt.fallback += pc.sum(predicted["fallback"], min_count=0).as_py()
            receipt.with_state += len(predicted) - predicted["p_mastered"].null_count
            yield predicted

    return task.workspace.write_student_rows(paths.predictions(task.name, task.part, task.fit_id), scored())
