"""What one Ray task does: read its rows, fit, predict the held-out students, and write it all."""

from __future__ import annotations

import time
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.run_folder import prediction_rows
from kt_ray import saving
from kt_ray.models.fitted import fit, fitting_units
from kt_ray.models.tabular import sorted_histories
from kt_ray.plan import ALL_STUDENTS, Task
from kt_ray.shards import HISTORY_COLUMNS, draws, shards


def run_task(task: Task) -> None:
    started = time.process_time()
    receipt: dict[str, Any] = {"system": task.system, "skills": task.skills, "folds": task.folds}
    if task.saved is None:
        fits, receipt["smallest_training_share"] = _fit(task)
        saving.save(task, fits)
    else:
        fits = saving.load(task, task.saved)
    receipt |= _write_predictions(task, fits)
    task.receipt.write_json(receipt | {"seconds": time.process_time() - started})


def _fit(task: Task) -> tuple[saving.Fits, float]:
    """The fits, and the smallest share of its training students that any of them had to make do with."""
    shares = {key: min(1.0, task.max_training_responses / max(n, 1)) for key, n in task.training_rows.items()}
    table = pa.concat_tables(_training_sample(task, shares))
    if not len(table):
        return {}, 0.0
    histories, rows = sorted_histories(table, task.model.per_skill)
    first_rows = rows[histories.offsets[:-1]]
    fold_of, draw = table["fold"].to_numpy()[first_rows], draws(table["student"].take(first_rows), task.seed)
    del table
    fits: saving.Fits = {}
    for skill, students in fitting_units(histories, task.model):
        for fold in task.folds if skill is None else (*task.folds, ALL_STUDENTS):
            training = students[(fold_of[students] != fold) & (draw[students] <= shares[skill, fold])]
            if training.size:
                # The system is no part of the seed, so that it gets the same fits alone as beside others.
                rng = np.random.default_rng([task.seed, fold - ALL_STUDENTS, zlib.crc32((skill or "").encode())])
                fits[skill, fold] = fit(task.model, histories.select(training), rng)
    return fits, min(shares.values())


def _training_sample(task: Task, shares: dict[tuple[str | None, int], float]) -> Iterator[pa.Table]:
    """The rows that any of the task's fits will train on."""
    other_folds = None if task.skills else [fold for fold in range(len(task.fallback)) if fold not in task.folds]
    largest: dict[str | None, float] = {}
    for (skill, _), share in shares.items():
        largest[skill] = max(share, largest.get(skill, 0))
    for shard in shards(task.responses, task.system, task.skills, other_folds, HISTORY_COLUMNS):
        if min(largest.values()) < 1:
            limits = np.array(list(largest.values()))
            if task.skills:
                limits = limits[pc.index_in(shard["skill"], pa.array(list(largest))).to_numpy()]
            shard = shard.filter(draws(shard["student"], task.seed) <= limits)
        yield shard


def predict_table(task: Task, fits: saving.Fits, table: pa.Table) -> pa.Table:
    """The table with model, p, p_mastered and fallback. Each student gets the fit of their own fold."""
    histories, rows = sorted_histories(table, task.model.per_skill)
    folds = table["fold"].to_numpy()
    fold_of = folds[rows[histories.offsets[:-1]]]
    p, mastered = np.full((2, len(table)), np.nan)
    for skill, students in fitting_units(histories, task.model):
        for fold in task.folds:
            held_out = students[fold_of[students] == fold]
            if held_out.size and (skill, fold) in fits:
                fits[skill, fold].predict_into(p, mastered, histories, held_out, rows)
    fallback = np.isnan(p)
    opportunity = np.minimum(table["opportunity"].to_numpy()[fallback], task.fallback.shape[1])
    p[fallback] = task.fallback[folds[fallback], opportunity - 1]
    return prediction_rows(table, task.name, p, mastered, fallback)


def _write_predictions(task: Task, fits: saving.Fits) -> dict[str, int]:
    counts = {"rows": 0, "fallback": 0, "with_state": 0}

    def scored() -> Iterator[pa.Table]:
        for shard in shards(task.responses, task.system, task.skills, None if task.skills else task.folds):
            predicted = predict_table(task, fits, shard)
            if not pc.all(predicted["scored"]).as_py():
                predicted = predicted.filter(predicted["scored"])
            counts["rows"] += len(predicted)
            counts["fallback"] += pc.sum(predicted["fallback"], min_count=0).as_py()
            counts["with_state"] += len(predicted) - predicted["p_mastered"].null_count
            if len(predicted):
                yield predicted

    task.run.write_student_rows(task.run.prediction_file(task.name, task.part), scored())
    return counts
