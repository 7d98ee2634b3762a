"""What each fold's training sample holds. It is stored with the models, because it says what they have met.

A set of folds is written as the bits of one integer: 0b101 means folds 0 and 2.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from kt_core.hashing import Hashes, combine, hash_text
from kt_core.manifest import Manifest, StoredFile, SystemFacts
from kt_core.schemas import LAST_FALLBACK_OPPORTUNITY, SAMPLE_ANSWERS, SAMPLE_KEYS
from kt_core.storage import paths, version_1
from kt_core.storage.location import table_of
from kt_core.storage.run_folder import RunFolder
from kt_core.storage.workspace import Workspace


def key_of(system: pa.Array | pa.ChunkedArray, name: pa.Array | pa.ChunkedArray) -> Hashes:
    """For a skill, item or student. Equal names in two systems are different things."""
    return combine(hash_text(system), hash_text(name))


def has_fold(folds: NDArray[np.int64], fold: int | NDArray[np.integer]) -> NDArray[np.bool_]:
    """Whether each set of folds holds that fold."""
    return np.asarray(((folds >> fold) & 1) == 1)


@dataclass(frozen=True)
class TrainingSample:
    # Columns system, key and folds: the folds whose samples have met each item, and each skill.
    items: pd.DataFrame
    skills: pd.DataFrame
    # Columns system, fold, opportunity, responses and rights: the answers in each fold's sample.
    answers: pd.DataFrame

    def write(self, workspace: Workspace) -> list[StoredFile]:
        return [
            workspace.write_table(paths.SAMPLE_ITEMS, table_of(self.items, SAMPLE_KEYS)),
            workspace.write_table(paths.SAMPLE_SKILLS, table_of(self.skills, SAMPLE_KEYS)),
            workspace.write_table(paths.SAMPLE_ANSWERS, table_of(self.answers, SAMPLE_ANSWERS)),
        ]

    @classmethod
    def read(cls, run: RunFolder, manifest: Manifest) -> TrainingSample:
        prepared = manifest.stages.prepare
        assert prepared is not None

        def frame(path: str) -> pd.DataFrame:
            return run.read_table(prepared.file(path)).to_pandas()

        if prepared.format_version == 1:
            return _of_version_1(frame(paths.CENSUS), frame(version_1.ITEMS), manifest)
        return cls(frame(paths.SAMPLE_ITEMS), frame(paths.SAMPLE_SKILLS), frame(paths.SAMPLE_ANSWERS))

    def fallbacks(self, systems: Mapping[str, SystemFacts]) -> dict[str, NDArray[np.float64]]:
        """The `fallback_rates` of each system."""
        return {name: fallback_rates(own, len(systems[name].folds)) for name, own in self.answers.groupby("system")}


def fallback_rates(answers: pd.DataFrame, n_folds: int) -> NDArray[np.float64]:
    """(fold, opportunity): the rate of right answers, drawn toward the fold's overall rate where there are few.

    `answers` has the columns fold, opportunity, responses and rights.
    """
    rights, responses = np.zeros((2, n_folds, LAST_FALLBACK_OPPORTUNITY))
    cells = (answers["fold"], np.minimum(answers["opportunity"], LAST_FALLBACK_OPPORTUNITY) - 1)
    np.add.at(rights, cells, answers["rights"])
    np.add.at(responses, cells, answers["responses"])
    overall = (rights.sum(axis=1, keepdims=True) + 1) / (responses.sum(axis=1, keepdims=True) + 2)
    return np.asarray((rights + 2 * overall) / (responses + 2))


def united(met: pd.DataFrame) -> pd.DataFrame:
    """One row for each key of a table of system, key and folds, with all the folds of its rows."""
    met = met.sort_values("key", ignore_index=True)
    first = ~met["key"].duplicated()
    folds = np.bitwise_or.reduceat(met["folds"].to_numpy(np.int64), np.flatnonzero(first))
    return met[first].assign(folds=folds).reset_index(drop=True)


def _of_version_1(census: pd.DataFrame, items: pd.DataFrame, manifest: Manifest) -> TrainingSample:
    """Version 1 described all the students outside a fold."""
    met_items, met_skills, answers = [], [], []
    for system, counts in census.groupby("system"):
        labels = manifest.systems[str(system)].folds
        every_fold = (1 << len(labels)) - 1
        own = items[items["system"] == system]
        only_fold = pd.Index(hash_text(pa.array(labels))).get_indexer(own["only_fold"])
        folds = np.where(only_fold < 0, every_fold, every_fold - (1 << np.maximum(only_fold, 0)))
        met_items.append(pd.DataFrame({"system": system, "key": own["item"], "folds": folds}))
        keys = key_of(pa.array(counts["system"]), pa.array(counts["skill"]))
        folds = every_fold - (1 << counts["fold"].to_numpy(np.int64))
        met_skills.append(pd.DataFrame({"system": system, "key": keys, "folds": folds}))
        for fold in range(len(labels)):
            others = counts[counts["fold"] != fold].groupby("opportunity", as_index=False)[["responses", "rights"]]
            answers.append(others.sum().assign(system=system, fold=fold))
    return TrainingSample(pd.concat(met_items), united(pd.concat(met_skills)), pd.concat(answers))
