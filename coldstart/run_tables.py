"""Reading a run's results. In: a run folder. Out: its tables as pandas frames, and its manifest."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from functools import cached_property
from typing import Any, Self

import pandas as pd
import pyarrow as pa

from kt_core.errors import RunFolderError, suggest
from kt_core.manifest import EvaluateStage, Manifest, Stage, StoredFile
from kt_core.schemas import CHANGES, RESULT_TABLES
from kt_core.settings import Evaluation
from kt_core.storage import paths, version_1
from kt_core.storage.run_folder import RunFolder

_SETTING_THAT_MAKES = {
    "training_sizes": "training_students",
    "training_size_differences": "training_students",
    "repeats": "repeats",
    "groups": "groups",
    "group_gaps": "groups",
    "changes": "baseline",
}


class RunTables:
    """The tables of a run folder as pandas frames, each read, and checked, when it is first asked for."""

    def __init__(self, folder: RunFolder, ledger: Manifest) -> None:
        self.folder, self.ledger = folder, ledger
        self._tables: dict[str, pd.DataFrame] = {}

    @classmethod
    def load(cls, run: str | os.PathLike[str]) -> Self:
        """Reopen a finished run."""
        folder = RunFolder.of(os.fspath(run))
        return cls(folder, folder.read_finished())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.folder)!r}, models={self.models}, systems={self.systems})"

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """The contents of manifest.json. `ledger` is the same with named fields."""
        return self.ledger.model_dump(mode="json")

    @property
    def is_empty(self) -> bool:
        """Whether the window held nothing to score."""
        return self.ledger.stages.evaluate is None

    @property
    def id(self) -> str:
        return self._evaluated.id

    @property
    def _evaluated(self) -> EvaluateStage:
        if self.ledger.stages.evaluate is None:
            raise RunFolderError(f"{self.folder} has no results: it was not evaluated, or its window was empty.")
        return self.ledger.stages.evaluate

    @property
    def models(self) -> list[str]:
        """Their names, in the order in which they were fitted."""
        return list(self.ledger.fits)

    @property
    def systems(self) -> list[str]:
        """The names of the tutoring systems that have results. A log given no name is `default`."""
        return [] if self.is_empty else list(self._evaluated.top_skills)

    @property
    def evaluation(self) -> Evaluation:
        """The settings that the tables were made with."""
        return self._evaluated.settings

    def top_skills(self, system: str) -> list[str]:
        """The system's most practised skills, which the scope `top_skills` is a mean over."""
        return list(self._evaluated.top_skills[system])

    @property
    def trials(self) -> dict[str, RunTables]:
        """Each further repeat and training size by its name, such as `repeat-2`, with tables of its own."""
        if self.ledger.pruned:
            return {}
        folders = {trial.name: RunFolder(self.folder.root / trial.folder) for trial in self.ledger.trials}
        return {name: RunTables(folder, folder.read_manifest()) for name, folder in folders.items()}

    @property
    def table_names(self) -> list[str]:
        """What `table` can be asked for."""
        return sorted(self._files_by_table())

    def has(self, table: str) -> bool:
        return table in self._evaluated.tables

    def table(self, name: str) -> pd.DataFrame:
        """Any table of the run folder, by its name without `.parquet`."""
        if name not in self._tables:
            self._tables[name] = self.read(name).to_pandas()
        return self._tables[name]

    def read(self, name: str, **options: Any) -> pa.Table:
        """A table in Arrow's form. `options` are those of `pyarrow.parquet.read_table`, such as `filters`."""
        if name in paths.STUDENT_ROWS and self.ledger.pruned:
            raise RunFolderError(f"{self.folder} was pruned to its metrics, so it has no {name}.")
        files = self._files_by_table()
        if name not in files:
            setting = _SETTING_THAT_MAKES.get(name)
            advice = f"It takes the setting `{setting}`." if setting else suggest(name, files)
            raise RunFolderError(f"{self.folder} has no table {name!r}. {advice}")
        self.folder.check(file for _, file in files[name] if file.checksum is None)
        return pa.concat_tables(self._read_file(name, stage, file, options) for stage, file in files[name])

    def _files_by_table(self) -> dict[str, list[tuple[Stage, StoredFile]]]:
        stages, found = self.ledger.stages, defaultdict(list)
        finished = [stage for stage in (self._evaluated, stages.fit, stages.report, stages.prepare) if stage]
        for stage in finished:
            for file in stage.files:
                name = file.path.partition("/")[0]
                if name in paths.STUDENT_ROWS or name.endswith(".parquet"):
                    found[name.removesuffix(".parquet")].append((stage, file))
        found[paths.PREDICTIONS] = [(fit, file) for fit in self.ledger.fits.values() for file in fit.predictions()]
        return found

    def _read_file(self, name: str, stage: Stage, file: StoredFile, options: dict[str, Any]) -> pa.Table:
        table = self.folder.read_table(file, **options)
        if stage.format_version != 1:
            return table
        if name == "parameters":
            return version_1.parameters(table, self.ledger.fits)
        if name == paths.PREDICTIONS:
            return version_1.predictions(table)
        if name in (*RESULT_TABLES, "changes"):
            return version_1.result_table(table, RESULT_TABLES.get(name, CHANGES))
        return table

    @property
    def metrics(self) -> pd.DataFrame:
        """One row for each system, model, scope, skill, range of opportunities and metric, with its interval."""
        return self.table("metrics")

    @property
    def differences(self) -> pd.DataFrame:
        """Like `metrics`, for each model less each `baseline` model, paired by student."""
        return self.table("differences")

    @property
    def stayers(self) -> pd.DataFrame:
        """Like `metrics`, among the students who reach the last listed opportunity of a skill."""
        return self.table("stayers")

    @property
    def training_sizes(self) -> pd.DataFrame:
        """Like `metrics`, for each number of `training_students`."""
        return self.table("training_sizes")

    @property
    def learning_curves(self) -> pd.DataFrame:
        """The share of right answers at each opportunity of each skill, and each model's mean prediction there."""
        return self.table("learning_curves")

    @property
    def attrition(self) -> pd.DataFrame:
        """How many students reach each opportunity of each skill."""
        return self.table("attrition")

    @property
    def parameters(self) -> pd.DataFrame:
        """What the models learned, by skill and fold. A null fold is the fit on all students."""
        return self.table("parameters")

    @property
    def responses(self) -> pd.DataFrame:
        """One row for each response and skill, with its opportunity and fold."""
        return self.table("responses")

    @property
    def predictions(self) -> pd.DataFrame:
        """The scored rows of `responses`, once for each model, with its P(correct) as `p`."""
        return self.table("predictions")

    @cached_property
    def gates(self) -> dict[str, Any]:
        """The contents of gates.json."""
        assert self.ledger.stages.report is not None
        return dict(json.loads(self.folder.read_bytes(self.ledger.stages.report.file(paths.GATES))))
