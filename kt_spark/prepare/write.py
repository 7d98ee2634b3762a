"""The last step of prepare: numbered blocks in, the files of `responses/`, `training/` and `quarantine/` out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from kt_core.column_names import TRAINS_FOLDS
from kt_core.manifest import StoredFile
from kt_core.schemas import QUARANTINE, RESPONSES, with_extra_columns
from kt_core.storage import paths
from kt_core.storage.workspace import Workspace
from kt_core.training_sample import TrainingSample, has_fold, key_of
from kt_spark.arrays import columns_of
from kt_spark.engine.distributed import Distributed
from kt_spark.engine.exchange import TO_DRIVER, Exchange, Parcel
from kt_spark.prepare.draw_samples import Sampler
from kt_spark.prepare.evidence.account import BAD_ROW
from kt_spark.prepare.examine import Examined
from kt_spark.prepare.training_files import FilePlan, TrainingFile, write_training_file


def write_responses(
    blocks: Distributed[pa.Table],
    sampler: Sampler | None,
    samples: Sequence[TrainingSample],
    workspace: Workspace,
    name: str,
) -> tuple[list[StoredFile], list[TrainingFile]]:
    """`sampler` is None if nothing will be fitted; otherwise its own is the last of `samples`.

    A skill or item was seen if all of `samples` have met it. `name` goes into the name of each file.
    """
    items = [sample.items[["key", "folds"]] for sample in samples]
    skills = [sample.skills[["key", "folds"]] for sample in samples]
    training = FilePlan.of(samples[-1]) if sampler else None

    def marked(responses: pa.Table) -> pa.Table:
        has_no_item = np.asarray(responses["item"].is_null())
        trains_folds = sampler.trains_folds(responses) if sampler else np.zeros(len(responses), np.int64)
        about_the_sample = {
            "item_seen": pa.array(_seen(responses, "item", items), mask=has_no_item),
            "skill_seen": pa.array(_seen(responses, "skill", skills)),
            TRAINS_FOLDS: pa.array(trains_folds),
        }
        return with_extra_columns(RESPONSES, columns_of(responses) | about_the_sample)

    def write(number: int, tables: Iterable[pa.Table]) -> Iterator[Parcel]:
        for responses in map(marked, tables):  # A task has one block at most.
            path = f"{paths.RESPONSES}/part-{number:05}.{name}.parquet"
            yield from ((TO_DRIVER, file) for file in workspace.write_student_rows(path, responses))
            if training is not None:
                yield from training.send(responses)

    exchange = Exchange(blocks.map_tasks(write), training.n_files if training else 0)
    written = sorted(exchange.reports(), key=lambda file: file.path)
    if training is None:
        return written, []
    return written, exchange.map(partial(write_training_file, workspace, name)).collect()


def _seen(responses: pa.Table, column: str, samples: list[pd.DataFrame]) -> NDArray[np.bool_]:
    """Whether each row's item or skill was met by its own fold, in all of these samples."""
    keys, fold = key_of(responses["system"], responses[column]), np.asarray(responses["fold"])
    is_seen = np.ones(len(responses), np.bool_)
    for met in samples:
        folds = np.append(met["folds"].to_numpy(np.int64), 0)  # The last is for a key that is not listed.
        is_seen &= has_fold(folds[pd.Index(met["key"]).get_indexer(keys)], fold)
    return is_seen


def write_quarantine(log: Examined, workspace: Workspace, name: str) -> list[StoredFile]:
    if not any(account.dropped[BAD_ROW] for account in log.accounts.values()):
        return []
    files = [str(file) for file in log.source.files] or log.source.reader.reading.logs

    def write(number: int, tables: Iterable[pa.Table]) -> Iterator[StoredFile]:
        for rows in filter(len, tables):
            named = rows.set_column(1, "file", pa.array(files).take(rows["file"]))
            yield workspace.write_table(f"{paths.QUARANTINE}/part-{name}-{number:05}.parquet", named.cast(QUARANTINE))

    return log.blocks.map(lambda block: block.bad_rows).map_tasks(write).collect()
