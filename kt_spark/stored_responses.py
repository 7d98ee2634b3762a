"""Reading a run's `responses/` back into Spark, for work that comes after they were prepared."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from kt_core.manifest import StoredFile
from kt_core.storage.run_folder import RunFolder
from kt_spark.arrays import plain
from kt_spark.engine.distributed import Distributed, Engine


class StoredResponses(NamedTuple):
    run: RunFolder
    files: Sequence[StoredFile]

    def numbers(self, engine: Engine) -> Distributed[int]:
        """Of the files, one to a task."""
        return engine.spread(range(len(self.files)), len(self.files))

    def read(self, number: int, columns: Sequence[str] | None = None) -> pa.Table:
        return self.run.read_block(self.files[number], columns)

    def blocks(self, engine: Engine) -> Distributed[pa.Table]:
        return self.numbers(engine).map(self.read)


def by_student(block: pa.Table) -> pa.Table:
    """A block of format version 1, which was sorted by skill, in the order that `responses` has now."""
    return plain(block).sort_by([(name, "ascending") for name in ("system", "student", "position", "skill")])
