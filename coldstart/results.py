"""A run's results, for the report and for notebooks."""

from __future__ import annotations

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from kt_core.errors import RunFolderError, suggest
from kt_core.run_folder import Manifest, RunFolder
from kt_core.settings import Evaluation

if TYPE_CHECKING:
    from coldstart.report.charts import Chart


class Results:
    """The tables of a run folder as pandas frames, read when first asked for."""

    def __init__(self, folder: RunFolder, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self._tables: dict[str, pd.DataFrame] = {}

    @classmethod
    def load(cls, run: str | os.PathLike[str]) -> Results:
        """Reopen a finished run."""
        folder = RunFolder.of(os.fspath(run))
        return cls(folder, folder.read_finished())

    def __repr__(self) -> str:
        return f"Results({str(self.folder)!r}, models={self.models}, systems={self.systems})"

    @property
    def is_empty(self) -> bool:
        """Whether the window held nothing to score."""
        return "evaluate" not in self.manifest["stages"]

    @property
    def id(self) -> str:
        return str(self._evaluated["id"])

    @property
    def _evaluated(self) -> dict[str, Any]:
        if self.is_empty:
            raise RunFolderError(f"{self.folder} has no results: it was not evaluated, or its window was empty.")
        return dict(self.manifest["stages"]["evaluate"])

    @property
    def models(self) -> list[str]:
        return list(self.manifest["fits"])

    @property
    def systems(self) -> list[str]:
        return [] if self.is_empty else list(self._evaluated["top_skills"])

    @property
    def evaluation(self) -> Evaluation:
        """The settings that the tables were made with."""
        return Evaluation(**self._evaluated["settings"])

    def top_skills(self, system: str) -> list[str]:
        return list(self._evaluated["top_skills"][system])

    def has(self, table: str) -> bool:
        return table in self._evaluated["tables"]

    def table(self, name: str) -> pd.DataFrame:
        """Any table of the run folder, by its name without `.parquet`."""
        if name not in self._tables:
            locations = {"responses": self.folder.responses, "predictions": self.folder.predictions}
            if name in locations and self.manifest.get("pruned"):
                raise RunFolderError(f"{self.folder} was pruned to its metrics, so it has no {name}.")
            known = [*self._evaluated["tables"], "parameters", "changes", *locations]
            if name not in known:
                raise RunFolderError(f"{self.folder} has no table {name!r}. {suggest(name, known)}")
            self._tables[name] = self.folder.read_table(locations.get(name, self.folder.table(name))).to_pandas()
        return self._tables[name]

    metrics = property(lambda self: self.table("metrics"))
    differences = property(lambda self: self.table("differences"))
    attrition = property(lambda self: self.table("attrition"))
    parameters = property(lambda self: self.table("parameters"))
    responses = property(lambda self: self.table("responses"))
    predictions = property(lambda self: self.table("predictions"))

    @cached_property
    def gates(self) -> dict[str, Any]:
        """The contents of gates.json."""
        return dict((self.folder.root / "gates.json").read_json())

    @property
    def findings(self) -> dict[str, list[str]]:
        """For each system, the sentences that open the report."""
        from coldstart.report.findings import findings
        from coldstart.report.view import SystemView

        return {system: [" ".join(pair) for pair in findings(SystemView(self, system))] for system in self.systems}

    @property
    def charts(self) -> dict[str, Chart]:
        """The figures, by the names of their files. Each shows itself in a notebook."""
        from coldstart.report.figures import figures
        from coldstart.report.view import SystemView

        return figures([SystemView(self, system) for system in self.systems])
