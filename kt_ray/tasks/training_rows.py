"""Reading the rows of `training/` that one fit learns from."""

from __future__ import annotations

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from kt_core.column_names import TRAINS_FOLDS
from kt_core.manifest import FitPart, PrepareStage, StoredFile
from kt_core.schemas import TRAINING
from kt_core.storage.run_folder import RunFolder
from kt_ray.tasks.saving import ALL_STUDENTS


@dataclass(frozen=True)
class TrainingRows:
    """Those of one part of a model: its system, its skills and the samples of its folds."""

    run: RunFolder
    part: FitPart
    # The files that have the system, each with the lowest and highest lot of its students there.
    files: list[tuple[StoredFile, tuple[float, float]]]

    @classmethod
    def of(cls, run: RunFolder, prepared: PrepareStage, part: FitPart) -> TrainingRows:
        lots = {path: own[part.system] for path, own in prepared.training_lots.items() if part.system in own}
        return cls(run, part, [(file, lots[file.path]) for file in prepared.files if file.path in lots])

    def read(self, number: int = 0, n_shards: int = 1) -> pa.Table:
        """One of that many shards of whole students. Which students does not depend on how the files were cut."""
        part, low, high = self.part, number / n_shards, (number + 1) / n_shards
        wanted = (pc.field("system") == part.system) & (pc.field("lot") >= low) & (pc.field("lot") < high)
        if part.folds != (ALL_STUDENTS,):
            wanted &= pc.bit_wise_and(pc.field(TRAINS_FOLDS), sum(1 << fold for fold in part.folds)) != 0
        if part.skills is not None:
            wanted &= (pc.field("skill") >= part.skills[0]) & (pc.field("skill") <= part.skills[1])
        tables = []
        for file, (lowest, highest) in self.files:
            if lowest < high and low <= highest:
                location = self.run.locate(file)
                with self.run.explaining(file):
                    fragment = ds.ParquetFileFormat().make_fragment(location.path, location.filesystem)
                    tables.append(fragment.to_table(filter=wanted, use_threads=False))
        return pa.concat_tables(tables or [TRAINING.empty_table()])
