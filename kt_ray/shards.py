"""A task's own rows of `responses`, read a few files at a time. Each file holds whole students."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from numpy.typing import NDArray

from kt_core.hashing import hash_text
from kt_core.storage import Location

HISTORY_COLUMNS = ("student", "position", "skill", "item", "timestamp", "correct", "fold")
_ROWS_PER_SHARD = 500_000
_NOT_A_FOLD_SEED = 1 << 32


def shards(
    responses: Location,
    system: str,
    skills: tuple[str, str] | None,
    folds: Sequence[int] | None = None,
    columns: Sequence[str] | None = None,
) -> Iterator[pa.Table]:
    wanted = pc.field("system") == system
    if skills is not None:
        wanted &= (pc.field("skill") >= skills[0]) & (pc.field("skill") <= skills[1])
    if folds is not None:
        wanted &= pc.field("fold").isin(list(folds))
    paths = [file.path for file in responses.parquet_files()]
    waiting: list[pa.Table] = []
    for fragment in ds.dataset(paths, filesystem=responses.filesystem).get_fragments():
        waiting.append(fragment.to_table(columns=columns and list(columns), filter=wanted, use_threads=False))
        if sum(map(len, waiting)) >= _ROWS_PER_SHARD:
            yield pa.concat_tables(waiting)
            waiting = []
    if sum(map(len, waiting)):
        yield pa.concat_tables(waiting)


def draws(students: pa.ChunkedArray, seed: int) -> NDArray[np.float64]:
    """A number between 0 and 1 for each row, the same for a student wherever they appear."""
    return np.asarray(hash_text(students, seed + _NOT_A_FOLD_SEED) / 2.0**64)
