"""The folds of a further repeat. In: a block of stored responses. Out: the same block, in the folds of another seed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from kt_core.column_names import CLUSTER
from kt_core.grouping import Index, group_ids
from kt_core.hashing import combine, hash_text
from kt_core.training_sample import key_of
from kt_spark.arrays import is_among
from kt_spark.prepare.folds import hashed_folds


@dataclass(frozen=True)
class OtherFolds:
    seed: int
    n_folds: int
    clusters: pd.Series | None  # Under a split by a column, the new fold of each `key`.
    # Those whose format has no ids. Students there with equal lists of skills may be one person, so they share a fold.
    anonymous_systems: list[str]

    def __call__(self, responses: pa.Table) -> pa.Table:
        folds = pa.array(self._folds(responses).astype(np.int32))
        return responses.set_column(responses.column_names.index("fold"), "fold", folds)

    def _folds(self, responses: pa.Table) -> Index:
        if self.clusters is not None:
            return np.asarray(self.clusters.loc[key_of(responses["system"], responses[CLUSTER])])
        folds = hashed_folds(responses["student"], self.seed, self.n_folds)
        if self.anonymous_systems:
            student = group_ids(key_of(responses["system"], responses["student"]))
            steps = combine(hash_text(responses["skill"], self.seed), np.asarray(responses["position"]))
            of_student = np.zeros(student.max() + 1, np.uint64)
            np.add.at(of_student, student, steps)
            is_anonymous = is_among(responses["system"], self.anonymous_systems)
            folds = np.where(is_anonymous, of_student[student] % np.uint64(self.n_folds), folds)
        return folds.astype(np.int64)
