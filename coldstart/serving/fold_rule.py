"""Which of a run's fits predicts a student: that of their own fold, which was never trained on them."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic import Field

from kt_core.grouping import Index
from kt_core.manifest import Record
from kt_core.settings import DEFAULT_SYSTEM
from kt_core.training_sample import key_of
from kt_spark.prepare.folds import hashed_folds


class FoldRule(Record):
    """The defaults are those of a model with one fit."""

    system: str = DEFAULT_SYSTEM
    seed: int = 0
    tested: list[int] = Field(default=[0])  # The folds that have a fit.
    # Where folds did not come from students' ids: the fold of each student of the run, by their `key_of`;
    of_students: dict[int, int] = Field(default={})
    # and the column of the log that gave them, with the fold of each of its values.
    column: str | None = None
    of_values: dict[int, int] = Field(default={})

    def folds(self, students: pa.Array, values: pa.Array | None) -> Index:
        """A new student whose value is new, or is not given, may have any fold, and gets one by a hash."""
        folds = np.array(self.tested)[hashed_folds(students if values is None else values, self.seed, len(self.tested))]
        for names, known in zip((values, students), self._known, strict=True):
            if names is not None and len(known):
                place = known.index.get_indexer(key_of(pa.repeat(self.system, len(names)), names))
                folds = np.where(place < 0, folds, known.to_numpy()[place])
        return np.asarray(folds)

    @cached_property
    def _known(self) -> list[pd.Series]:
        tables = (self.of_values, self.of_students)
        return [pd.Series(list(own.values()), np.array(list(own), np.uint64), np.int64) for own in tables]
