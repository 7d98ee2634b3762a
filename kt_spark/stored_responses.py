"""Reading a run's `responses/` back into Spark, for work that comes after they were prepared."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa

from kt_core.manifest import StoredFile
from kt_core.storage.run_folder import RunFolder
from kt_spark.engine.distributed import Distributed, Engine


def stored_blocks(engine: Engine, run: RunFolder, files: Sequence[StoredFile]) -> Distributed[pa.Table]:
    """A run's responses, a file at a time."""
    return engine.spread(files, len(files)).map(lambda file: run.read_table(file, use_threads=False))
