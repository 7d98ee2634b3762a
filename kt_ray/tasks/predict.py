"""A task that predicts: one file of `responses` in, and the matching file of each model's `predictions` out."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kt_core.grouping import Index, is_whole_range, rows_by_number
from kt_core.manifest import Output, PredictionCounts, StoredFile
from kt_core.predictions import prediction_rows
from kt_core.storage import paths
from kt_core.storage.location import Location
from kt_core.storage.run_folder import RunFolder
from kt_core.storage.workspace import Workspace
from kt_ray.models.base import Model
from kt_ray.models.fitted import Fits, NumbersBySkill
from kt_ray.models.tabular import Predicted, predict_responses
from kt_ray.tasks import saving
from kt_ray.tasks.saving import SavedFit
from kt_ray.tasks.task import Task

# What this worker has loaded, by `Predictor.content_id` and system. Its next task most likely needs the same.
_loaded: dict[tuple[str, str], Fits | NumbersBySkill] = {}


class PredictReceipt(Output):
    systems: dict[str, PredictionCounts]


@dataclass(frozen=True)
class Predictor:
    """A fitted model, and where its predictions go."""

    name: str
    model: Model
    saved: SavedFit
    # By system, (fold, opportunity): the training sample's rate of right answers, for skills that it never met.
    fallback: Mapping[str, NDArray[np.float64]]
    workspace: Workspace
    content_id: str  # A digest of all that its files depend on.

    def predict(self, system: str, responses: pa.Table) -> Predicted:
        if (self.content_id, system) not in _loaded:
            _loaded[self.content_id, system] = saving.load(self.saved, self.model, system)
        return predict_responses(self.model, _loaded[self.content_id, system], self.fallback[system], responses)

    def receipt(self, number: int) -> Location:
        return self.workspace.root / f"{number:05}.{self.content_id}.json"


@dataclass(frozen=True, kw_only=True)
class PredictTask(Task):
    prepared: RunFolder  # The run that holds `responses`.
    responses: StoredFile
    number: int  # Of that file among the run's.
    predictors: list[Predictor]

    @property
    def models(self) -> list[Model]:
        return [predictor.model for predictor in self.predictors]

    def run(self, has_gpu: bool) -> None:
        needed = {predictor.content_id for predictor in self.predictors}
        for key in [key for key in _loaded if key[0] not in needed]:
            del _loaded[key]
        started = time.process_time()
        responses = self.prepared.read_block(self.responses)
        systems = list(_by_system(responses))
        for predictor in self.predictors:
            receipt = self.write(predictor, responses, systems)
            # Reading and writing serve all the systems, so the time is shared among them by their rows.
            seconds, started = time.process_time() - started, time.process_time()
            for system, _, own in systems:
                receipt.systems[system].seconds = round(seconds * len(own) / len(responses), 4)
            predictor.receipt(self.number).write_text(receipt.model_dump_json())

    def write(
        self, predictor: Predictor, responses: pa.Table, systems: list[tuple[str, Index, pa.Table]]
    ) -> PredictReceipt:
        scored, receipt = np.asarray(responses["scored"]), PredictReceipt(systems={})
        p, mastered = np.empty((2, len(responses)))
        fallback = np.empty(len(responses), np.bool_)
        for system, rows, own in systems:
            p[rows], mastered[rows], fallback[rows] = made = predictor.predict(system, own)
            counted = {"rows": scored[rows], "fallback": made.fallback, "with_state": ~np.isnan(made.p_mastered)}
            counts: dict[str, Any] = {name: np.count_nonzero(scored[rows] & flags) for name, flags in counted.items()}
            receipt.systems[system] = PredictionCounts(**counts)
        predictions = prediction_rows(responses, predictor.name, p, mastered, fallback)
        path = paths.predictions(predictor.name, self.number, predictor.content_id)
        receipt.files = predictor.workspace.write_student_rows(
            path, predictions if scored.all() else predictions.filter(scored)
        )
        return receipt


def _by_system(responses: pa.Table) -> Iterator[tuple[str, Index, pa.Table]]:
    """Each system, the numbers of its rows, and those rows."""
    encoded = pc.dictionary_encode(responses["system"].combine_chunks())
    for code, rows in rows_by_number(np.asarray(encoded.indices)):
        own = responses if is_whole_range(rows, len(responses)) else responses.take(rows)
        yield encoded.dictionary[code].as_py(), rows, own
