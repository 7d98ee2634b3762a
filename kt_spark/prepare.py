"""The last step of prepare: numbered blocks in, the files of `responses/` and `quarantine/` out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pyspark import RDD, SparkContext

from kt_core.manifest import StoredFile
from kt_core.schemas import TRAINS_FOLDS
from kt_core.storage import paths
from kt_core.storage.run_folder import RunFolder
from kt_core.storage.workspace import Workspace
from kt_core.training_sample import TrainingSample, key_of
from kt_spark.account import BAD_ROW
from kt_spark.arrays import plain
from kt_spark.examine import Examined
from kt_spark.sampling import Sampler

_ABOUT_THE_SAMPLE = ("item_seen", "skill_seen", TRAINS_FOLDS)


def stored_blocks(context: SparkContext, run: RunFolder, files: Sequence[StoredFile]) -> RDD[pa.Table]:
    """A run's responses, a file at a time."""
    return context.parallelize(files, len(files)).map(lambda file: run.read_table(file, use_threads=False))


def write_responses(
    blocks: RDD[pa.Table], sampler: Sampler | None, samples: Sequence[TrainingSample], workspace: Workspace, name: str
) -> list[StoredFile]:
    """`sampler` is None if nothing will be fitted. A skill or item was seen if all of `samples` have met it.

    `name` goes into the name of each file.
    """
    items = [sample.items[["key", "folds"]] for sample in samples]
    skills = [sample.skills[["key", "folds"]] for sample in samples]

    def marked(responses: pa.Table) -> pa.Table:
        responses = responses.select([name for name in responses.column_names if name not in _ABOUT_THE_SAMPLE])
        has_no_item = np.asarray(responses["item"].is_null())
        after_fold = responses.column_names.index("fold") + 1
        trains_folds = sampler.trains_folds(responses) if sampler else np.zeros(len(responses), np.int64)
        return plain(
            responses.add_column(after_fold, "item_seen", pa.array(_seen(responses, "item", items), mask=has_no_item))
            .add_column(after_fold + 1, "skill_seen", pa.array(_seen(responses, "skill", skills)))
            .append_column(TRAINS_FOLDS, pa.array(trains_folds))
        )

    def write(number: int, tables: Iterable[pa.Table]) -> list[StoredFile]:
        return workspace.write_student_rows(f"{paths.RESPONSES}/part-{number:05}.{name}.parquet", map(marked, tables))

    return blocks.mapPartitionsWithIndex(write).collect()


def _seen(responses: pa.Table, column: str, samples: list[pd.DataFrame]) -> NDArray[np.bool_]:
    keys, fold = key_of(responses["system"], responses[column]), np.asarray(responses["fold"])
    is_seen = np.ones(len(responses), np.bool_)
    for met in samples:
        folds = np.append(met["folds"].to_numpy(np.int64), 0)  # The last is for a key that is not listed.
        is_seen &= folds[pd.Index(met["key"]).get_indexer(keys)] >> fold & 1 == 1
    return is_seen


def write_quarantine(log: Examined, workspace: Workspace, name: str) -> list[StoredFile]:
    if not any(account.dropped[BAD_ROW] for account in log.accounts.values()):
        return []
    files = [str(file) for file in log.source.files] or log.source.reader.reading.logs

    def write(number: int, tables: Iterable[pa.Table]) -> Iterator[StoredFile]:
        for rows in filter(len, tables):
            named = rows.set_column(1, "file", pa.array(files).take(rows["file"]))
            yield workspace.write_table(f"{paths.QUARANTINE}/part-{name}-{number:05}.parquet", named)

    return log.blocks.map(lambda block: block.bad_rows).mapPartitionsWithIndex(write).collect()
