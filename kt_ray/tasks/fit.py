"""A task that fits: it reads its training rows, and writes the models that it has learned."""

from __future__ import annotations

import math
import sys
import time
import zlib
from dataclasses import dataclass

import numpy as np

from kt_core.column_names import TRAINS_FOLDS
from kt_core.manifest import FitPart, Record, StoredFile
from kt_core.storage.location import Location
from kt_core.storage.workspace import Workspace
from kt_ray.models.base import Model
from kt_ray.models.fitted import Fits, Fitted, fit, fitting_units
from kt_ray.models.neural.base import NeuralModel, learns_from_shards
from kt_ray.models.shards import Shards
from kt_ray.models.tabular import sorted_histories
from kt_ray.tasks import saving
from kt_ray.tasks.saving import ALL_STUDENTS
from kt_ray.tasks.task import Task
from kt_ray.tasks.training_rows import TrainingRows

# A neural model with more training rows than the first number holds about the second at a time.
MOST_ROWS_HELD, ROWS_PER_SHARD = 4_000_000, 1_000_000


class FitReceipt(Record):
    parts: list[FitPart]

    @property
    def files(self) -> list[StoredFile]:
        return [file for part in self.parts for file in part.files]


@dataclass(frozen=True, kw_only=True)
class FitTask(Task):
    model_name: str
    model: Model
    training: list[TrainingRows]  # For each of its parts.
    n_shards: int
    seed: int
    workspace: Workspace

    @property
    def models(self) -> list[Model]:
        return [self.model]

    @property
    def receipt(self) -> Location:
        return self.workspace.root / f"{self.training[0].part.name}.json"

    def run(self, has_gpu: bool) -> None:
        parts = []
        for rows in self.training:
            started = time.process_time()
            fits = self._fit_to_shards(rows) if self.n_shards > 1 else self._fit(rows)
            files = saving.save(self.workspace, self.model_name, self.model, rows.part, fits)
            seconds = round(time.process_time() - started, 3)
            done = {"files": files, "seconds": seconds, "was_given_gpu": has_gpu, "device": _device_used(has_gpu)}
            parts.append(rows.part.model_copy(update=done))
        self.receipt.write_text(FitReceipt(parts=parts).model_dump_json())

    def _fit(self, training: TrainingRows) -> Fits:
        table, folds = training.read(), training.part.folds
        if not len(table):
            return {}
        histories, rows = sorted_histories(table, self.model.per_skill)
        trains_folds = table[TRAINS_FOLDS].to_numpy()[rows]  # Bit k is set if fold k's fit trains on the row.
        del table
        if not self.model.per_skill:
            return {(None, folds[0]): fit(self.model, histories, self._random(folds[0], None))}
        fits: Fits = {}
        for skill, students in fitting_units(histories, self.model):
            own = histories.select(students)
            own_folds = trains_folds[histories.offsets[students[0]] : histories.offsets[students[-1] + 1]]
            for fold in (*folds, ALL_STUDENTS):
                train = own if fold == ALL_STUDENTS else own.where((own_folds >> fold) & 1 == 1)
                if train.n_rows:
                    fits[skill, fold] = fit(self.model, train, self._random(fold, skill))
        return fits

    def _fit_to_shards(self, training: TrainingRows) -> Fits:
        assert isinstance(self.model, NeuralModel)
        (fold,) = training.part.folds
        shards = Shards(lambda k: sorted_histories(training.read(k, self.n_shards), False)[0], self.n_shards)
        weights = self.model.fit_to_shards(shards, self._random(fold, None))
        return {(None, fold): Fitted(self.model, weights, shards.skills, shards.items)}

    def _random(self, fold: int, skill: str | None) -> np.random.Generator:
        """The system is no part of the seed, so that it gets the same fits alone as beside others."""
        from_zero = fold - ALL_STUDENTS  # A seed cannot be negative.
        return np.random.default_rng([self.seed, from_zero, zlib.crc32((skill or "").encode())])


def shards_for(model: Model, rows: int) -> int:
    return math.ceil(rows / ROWS_PER_SHARD) if rows > MOST_ROWS_HELD and learns_from_shards(model) else 1


def _device_used(has_gpu: bool) -> str | None:
    """A task that has a GPU has a process of its own, so any use that PyTorch has made of the card was this task's."""
    torch = sys.modules.get("torch")
    if has_gpu and torch is None:
        return None  # The model uses some other library.
    if has_gpu and torch is not None and torch.cuda.is_initialized():
        return str(torch.cuda.get_device_name())
    return "cpu"
