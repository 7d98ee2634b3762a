"""The students whom a run's saved models were trained on, held against a log that those models are to score.

A student's fold comes from their id. One who turns up under another spelling would get another fold, and so a model
that was trained on them.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.errors import InputError, RunFolderError
from kt_core.manifest import Manifest
from kt_core.storage import paths, version_1
from kt_core.storage.run_folder import RunFolder
from kt_spark.logs.values.ids import canonical_ids
from kt_spark.prepare.census import students_of
from kt_spark.prepare.evidence.spellings import Spellings
from kt_spark.prepare.examine import Examined


def has_loose_ids(manifest: Manifest) -> bool:
    """Whether the run read any log with `ids=loose`."""
    return any(log.rules.get("ids") == "loose" for log in manifest.inputs.values())


class KnownStudents:
    def __init__(self, folder: RunFolder, manifest: Manifest) -> None:
        assert manifest.stages.prepare is not None
        self._folder, self._manifest, self._prepared = folder, manifest, manifest.stages.prepare
        self._stored = self._prepared.find(paths.STUDENTS)

    @property
    def are_spellings_lost(self) -> bool:
        """Of a pruned run of format version 1. A new log's ids must then be taken as written, as that run's were."""
        return self._stored is None and self._manifest.pruned

    def check(self, log: Examined) -> None:
        known, now = self.table(), log.students.to_pandas()
        both = now.merge(known, on="key", suffixes=("", "_then"))
        if moved := int((both["fold"] != both["fold_then"]).sum()):
            raise InputError(f"{moved:,} students have another fold than in {self._folder}. Keep each one's fold.")
        new = now[~now["key"].isin(known["key"])]
        respelled = int(new["loose_key"].isin(known["loose_key"]).sum())
        ids = Spellings()
        for account in log.accounts.values():
            ids.add(account.student_ids)
        setting = log.source.reader.reading.ids
        if respelled and (setting != "exact" or has_loose_ids(self._manifest)) and not ids.is_coincidence(respelled):
            raise InputError(
                f"{respelled:,} student ids differ from those in {self._folder} only in case or leading zeros, so they "
                "could meet a model that was trained on them. Write the ids as they were, or fit the models again "
                "with --set ids=loose. If these are other students, --set ids=exact."
            )

    def table(self) -> pd.DataFrame:
        """Columns key, loose_key and fold, as `students_of` gives them."""
        if self._stored is not None:
            return self._folder.read_table(self._stored).to_pandas()
        if not self._manifest.pruned:
            first = self._first_responses.to_pandas()
            labels = [self._manifest.systems[system].folds[fold] for system, fold in first[["system", "fold"]].values]
            return students_of(self._first_responses.drop_columns("fold").append_column("fold", [labels])).to_pandas()
        given = self._prepared.find(version_1.FOLDS)
        folds = self._folder.read_table(given).to_pandas()["fold"] if given else pd.Series([], np.empty(0, "u8"), "u8")
        return pd.DataFrame({"key": folds.index, "loose_key": folds.index, "fold": folds.to_numpy()})

    @cached_property
    def _first_responses(self) -> pa.Table:
        return self._responses(["system", "student", "fold", "position"], filters=[("position", "=", 1)])

    def _responses(self, columns: list[str], **options: object) -> pa.Table:
        files = self._prepared.within(paths.RESPONSES)
        return pa.concat_tables(self._folder.read_table(file, columns=columns, **options) for file in files)

    def spellings(self) -> dict[str, dict[str, str]]:
        """Format version 1 kept ids as they were written, such as 12.0. Its folds and models go by those spellings.

        This gives them by role and canonical spelling, so that a new log can be spelled the same way.
        """
        if self._stored is not None:
            return {}
        written = {"skill": self._folder.read_table(self._prepared.file(paths.CENSUS))["skill"]}
        if not self._manifest.pruned:
            items = self._responses(["item"], read_dictionary=["item"])["item"].chunks
            written["item"] = pa.chunked_array([chunk.dictionary for chunk in items], pa.string())
            written["student"] = self._first_responses["student"]
        return {role: self._by_canonical(role, pc.unique(ids).cast(pa.string())) for role, ids in written.items()}

    def _by_canonical(self, role: str, written: pa.Array) -> dict[str, str]:
        canonical = canonical_ids(written)
        is_changed = pc.not_equal(canonical, written)
        affected = pc.is_in(canonical, canonical.filter(is_changed))
        spellings = defaultdict(list)
        for name, spelling in zip(
            canonical.filter(affected).to_pylist(), written.filter(affected).to_pylist(), strict=True
        ):
            spellings[name].append(spelling)
        if role == "student" and (twice := [own for own in spellings.values() if len(own) > 1]):
            raise RunFolderError(
                f"{self._folder} took {len(twice):,} students for two each, such as {twice[0][0]!r} and "
                f"{twice[0][1]!r}, so its models were trained on students whom they would predict. Fit them again."
            )
        return {name: min(own) for name, own in spellings.items() if name not in own}
