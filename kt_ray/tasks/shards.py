"""A task's own rows of `responses`, read a few files at a time. Each file holds whole students."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from kt_ray.tasks.plan import Task

HISTORY_COLUMNS = ("student", "position", "skill", "item", "timestamp", "correct", "fold")
_ROWS_PER_SHARD = 500_000


def shards(task: Task, wanted: pc.Expression, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    """The `wanted` rows of the task's system and skills."""
    wanted &= pc.field("system") == task.system
    if task.skills is not None:
        wanted &= (pc.field("skill") >= task.skills[0]) & (pc.field("skill") <= task.skills[1])
    waiting: list[pa.Table] = []
    for file in task.responses:
        location = task.prepared.locate(file)
        with task.prepared.explaining(file):
            fragment = ds.ParquetFileFormat().make_fragment(location.path, location.filesystem)
            waiting.append(fragment.to_table(columns=columns and list(columns), filter=wanted, use_threads=False))
        if sum(map(len, waiting)) >= _ROWS_PER_SHARD:
            yield pa.concat_tables(waiting)
            waiting = []
    if sum(map(len, waiting)):
        yield pa.concat_tables(waiting)


def tested_rows(task: Task) -> pc.Expression:
    return pc.field("fold").isin(list(task.folds))
