"""A task that gives each student's present state on each skill, after their latest answer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.column_names import is_feature
from kt_core.grouping import Index
from kt_core.manifest import PredictionCounts
from kt_core.schemas import RESPONSES
from kt_ray.tasks.predict import Predictor, PredictReceipt, PredictTask

_AFTER_EVERYTHING = np.iinfo(np.int32).max
_COLUMNS = ["student", "position", "skill", "item", "timestamp", "correct", "fold", "opportunity"]
_HISTORY = pa.schema([RESPONSES.field(name) for name in _COLUMNS])


@dataclass(frozen=True, kw_only=True)
class StatesTask(PredictTask):
    tested_folds: Mapping[str, list[int]]  # By system. The models were trained on the students of any others.

    def write(
        self, predictor: Predictor, responses: pa.Table, systems: list[tuple[str, Index, pa.Table]]
    ) -> PredictReceipt:
        receipt, states = PredictReceipt(systems={}), []
        for system, _, own in systems:
            tested = own.filter(pc.field("fold").isin(self.tested_folds[system]))
            if len(tested):
                features = [  # A dictionary-encoded column gets the type of its values.
                    field.with_type(getattr(field.type, "value_type", field.type))
                    for field in tested.schema
                    if is_feature(field.name)
                ]
                schema = pa.schema([*_HISTORY, *features])
                states.append(_states(predictor, system, tested.select(schema.names).cast(schema)))
            receipt.systems[system] = PredictionCounts()
        if states:
            receipt.files.append(predictor.workspace.write_table(f"{self.number:05}.parquet", pa.concat_tables(states)))
        return receipt


def _states(predictor: Predictor, system: str, history: pa.Table) -> pa.Table:
    """Ask the saved model about one more response, with every skill that the student has practised.

    A model predicts all of a response's rows before it sees the answer, so the made-up answer plays no part.
    That response has no item, and none of its features.
    """
    practised = history.group_by(["student", "skill", "fold"]).aggregate([("opportunity", "max"), ("timestamp", "max")])
    latest = history.group_by("student").aggregate([("timestamp", "max")])
    next_response = {
        **{name: practised[name] for name in ("student", "skill", "fold")},
        "position": pa.repeat(_AFTER_EVERYTHING, len(practised)),
        "item": pa.nulls(len(practised)),
        "timestamp": latest["timestamp_max"].take(pc.index_in(practised["student"], latest["student"])),
        "correct": pa.repeat(0, len(practised)),
        "opportunity": pc.add(practised["opportunity_max"], 1),
    }
    extended = pa.concat_tables(
        [history, pa.table(next_response).select(_COLUMNS).cast(_HISTORY)], promote_options="default"
    )
    p_next, p_mastered, fallback = (values[len(history) :] for values in predictor.predict(system, extended))
    return pa.table(
        {
            "system": pa.repeat(system, len(practised)),
            "student": practised["student"],
            "skill": practised["skill"],
            "model": pa.repeat(predictor.name, len(practised)),
            "p_mastered": pa.array(p_mastered, from_pandas=True),
            "p_next": p_next,
            "opportunities": practised["opportunity_max"],
            "last_practised": practised["timestamp_max"],
            "fallback": fallback,
        }
    )
