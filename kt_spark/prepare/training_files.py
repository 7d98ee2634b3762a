"""Gathering the rows that some fold trains on into a few files of their own, so that no fit has to read the whole log.

In: blocks of responses. Out: the files of `training/`. Each student has a lot between 0 and 1, drawn from their id.
A file holds the students whose lots lie in one stretch, so a network can learn from a large sample a part at a time.
Its rows are sorted by system and skill, so a task that fits a few skills can skip the rest.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kt_core.column_names import TRAINS_FOLDS, is_feature
from kt_core.grouping import sorting_within
from kt_core.hashing import hash_text
from kt_core.manifest import StoredFile
from kt_core.schemas import TRAINING, with_extra_columns
from kt_core.storage import paths
from kt_core.storage.workspace import Workspace
from kt_core.training_sample import TrainingSample
from kt_spark.arrays import columns_of, index_of, plain, ranks
from kt_spark.engine.exchange import Parcel, join_tables, split_table

ROWS_PER_FILE = 500_000
_ROWS_PER_GROUP = 16_384
_LOT_SEED = 1 << 34  # Neither a fold nor a place in the queue for a sample has this seed.


class TrainingFile(NamedTuple):
    file: StoredFile
    lots: dict[str, tuple[float, float]]  # The lowest and highest of each system that it has.


@dataclass(frozen=True)
class FilePlan:
    """Which file each student goes into.

    The systems lie end to end on a line that is measured in files. One with 2.5 files' worth of rows has a `width` of
    2.5, and its student with the lot 0.4 goes into the file at `start` + 0.4 * 2.5.
    """

    systems: list[str]
    start: NDArray[np.float64]
    width: NDArray[np.float64]

    @classmethod
    def of(cls, sample: TrainingSample) -> FilePlan:
        """The folds' samples overlap so much that the largest stands for them all."""
        rows = sample.answers.groupby(["system", "fold"])["responses"].sum().groupby("system").max()
        width = rows.to_numpy(np.float64) / ROWS_PER_FILE
        return cls(rows.index.tolist(), np.cumsum(width) - width, width)

    @property
    def n_files(self) -> int:
        return int(self.width.sum()) + 1

    def send(self, responses: pa.Table) -> Iterator[Parcel]:
        rows = responses.select([name for name in responses.column_names if name in TRAINING.names or is_feature(name)])
        rows = rows.filter(pc.not_equal(rows[TRAINS_FOLDS], 0))
        if len(rows):
            # The 53 bits of the hash that a double can hold.
            lot = (hash_text(rows["student"], _LOT_SEED) >> np.uint64(11)) / 2.0**53
            system = index_of(rows["system"], self.systems)
            file = np.minimum(self.start[system] + lot * self.width[system], self.n_files - 1)
            yield from split_table(plain(with_extra_columns(TRAINING, columns_of(rows) | {"lot": pa.array(lot)})), file)


def write_training_file(workspace: Workspace, name: str, number: int, parts: list[pa.Buffer]) -> list[TrainingFile]:
    rows = join_tables(parts)
    order = sorting_within(ranks(rows["skill"].combine_chunks()))
    order = order[sorting_within(ranks(rows["system"].combine_chunks())[order])]
    path = f"{paths.TRAINING}/part-{number:05}.{name}.parquet"
    (file,) = workspace.write_student_rows(path, rows.take(order), _ROWS_PER_GROUP)
    ends = rows.group_by("system", use_threads=False).aggregate([("lot", "min"), ("lot", "max")]).to_pylist()
    return [TrainingFile(file, {one["system"]: (one["lot_min"], one["lot_max"]) for one in ends})]
