"""Each student's present state on each skill, after their latest answer."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.manifest import FitPart
from kt_ray.models.tabular import predict_responses
from kt_ray.tasks import saving
from kt_ray.tasks.plan import Task
from kt_ray.tasks.shards import HISTORY_COLUMNS, shards, tested_rows

_AFTER_EVERYTHING = np.iinfo(np.int32).max


def write_states(task: Task) -> None:
    """Ask the saved model about one more response, with every skill that the student has practised.

    A model predicts all of a response's rows before it sees the answer, so the made-up answer plays no part.
    """
    assert task.saved is not None
    fits = saving.load(task, task.saved)
    columns = [*HISTORY_COLUMNS, "opportunity"]
    receipt = FitPart(name=task.part, system=task.system, skills=task.skills, folds=task.folds)
    for number, shard in enumerate(shards(task, tested_rows(task), columns)):
        practised = shard.group_by(["student", "skill", "fold"]).aggregate(
            [("opportunity", "max"), ("timestamp", "max")]
        )
        latest = shard.group_by("student").aggregate([("timestamp", "max")])
        next_response = {
            **{name: practised[name] for name in ("student", "skill", "fold")},
            "position": pa.repeat(_AFTER_EVERYTHING, len(practised)),
            "item": pa.nulls(len(practised)),
            "timestamp": latest["timestamp_max"].take(pc.index_in(practised["student"], latest["student"])),
            "correct": pa.repeat(0, len(practised)),
            "opportunity": pc.add(practised["opportunity_max"], 1),
        }
        extended = pa.concat_tables(
            [shard, pa.table(next_response).select(shard.column_names).cast(shard.schema)],
        )
        made = predict_responses(task.model, fits, task.fallback, extended)
        p_next, p_mastered, fallback = (values[len(shard) :] for values in made)
        states = {
            "system": pa.repeat(task.system, len(practised)),
            "student": practised["student"],
            "skill": practised["skill"],
            "model": pa.repeat(task.name, len(practised)),
            "p_mastered": pa.array(p_mastered, from_pandas=True),
            "p_next": p_next,
            "opportunities": practised["opportunity_max"],
            "last_practised": practised["timestamp_max"],
            "fallback": fallback,
        }
        receipt.files.append(task.workspace.write_table(f"{task.part}.{number:05}.parquet", pa.table(states)))
        receipt.rows += len(practised)
    task.receipt.write_text(receipt.model_dump_json())
