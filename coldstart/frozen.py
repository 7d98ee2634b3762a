"""The run whose saved models another run scores with, and what it binds that run to."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pandas as pd

from coldstart.config import settle, without_logs
from kt_core.errors import InputError, RunFolderError, SettingsError, suggest
from kt_core.run_folder import Manifest, RunFolder, damaged
from kt_core.settings import Reading, Settings


@dataclass(frozen=True)
class SourceRun:
    folder: RunFolder
    manifest: Manifest

    @classmethod
    def open(cls, path: str) -> SourceRun:
        folder = RunFolder.of(path)
        source = cls(folder, folder.read_manifest())
        if not source.models:
            own_source = source.manifest["settings"].get("models_from")
            advice = f"Its models are in {own_source}: use that." if own_source else "Run its command to the end."
            raise RunFolderError(f"{folder} has no saved models. {advice}")
        return source

    @property
    def models(self) -> list[str]:
        return [name for name, fit in self.manifest["fits"].items() if fit["finished"] and fit["kind"] == "fitted"]

    @property
    def systems(self) -> dict[str, Any]:
        """Those that had responses to learn from."""
        return {name: facts for name, facts in self.manifest["systems"].items() if facts["rows"]["kept"]}

    def fit(self, model: str) -> dict[str, Any]:
        """The manifest's record of a model, once all its files are known to be there."""
        if model not in self.models:
            raise SettingsError(f"{self.folder} has no saved model {model!r}. {suggest(model, self.models)}")
        record = dict(self.manifest["fits"][model])
        present = {entry.base_name for entry in self.folder.model(model).entries()}
        files = [f"{part}.{ending}" for part in record["parts"] for ending in ("json", "safetensors", "parquet")]
        missing = [self.folder.model(model) / name for name in files if name not in present]
        missing += [location for location in (self.folder.census, self.folder.item_folds) if not location.exists()]
        if missing:
            raise damaged(missing[0], FileNotFoundError("no such file"))
        return record

    def bind(self, settings: Settings) -> Settings:
        """The source's rule for folds, and its way of reading logs wherever the user has not said another."""
        stored = self.manifest["settings"]
        for name in ("folds", "seed"):
            if name in settings.model_fields_set and getattr(settings, name) != stored[name]:
                raise SettingsError(
                    f"{name} is {getattr(settings, name)}, but the models in {self.folder} were fitted with "
                    f"{stored[name]}. Students would meet models trained on them. Leave {name} unset."
                )
        inherited = without_logs({name: stored[name] for name in (*Reading.model_fields, "systems", "folds", "seed")})
        return settle(settings.model_dump(exclude_unset=True), inherited)

    def check_log(self, system: str, has_fold_column: bool) -> None:
        systems = self.systems
        if system not in systems:
            raise SettingsError(
                f"{self.folder} has no models for a system {system!r}. Name the log as NAME=LOG. "
                + suggest(system, systems)
            )
        if has_fold_column != ("fold" in self.manifest["inputs"][systems[system]["input"]]["columns"]):
            raise SettingsError(f"columns.fold must be as it was in {self.folder}, or students change folds.")

    def check_folds(self, parts: list[pd.Series]) -> None:
        """A student whose fold has changed would be predicted by a model that was trained on them."""
        if parts:
            before = self.folder.read_table(self.folder.student_folds).to_pandas()["fold"]
            now, before = pd.concat(parts).align(before, join="inner")
            if moved := (now != before).sum():
                raise InputError(f"{moved:,} students have another fold than in {self.folder}. Keep each one's fold.")

    def check_trained_before(self, until: datetime | None) -> None:
        if until is None:
            return
        for system, facts in self.systems.items():
            if facts["latest"] is None or datetime.fromisoformat(facts["latest"]) >= until:
                trained = f"responses up to {facts['latest']}" if facts["latest"] else "responses with no times"
                raise SettingsError(
                    f"The models of system {system!r} in {self.folder} were trained on {trained}, which may be "
                    f"past until ({until.isoformat()}). Use models from a run with an earlier --until."
                )
