"""The run whose saved models another run scores with, and what it binds that run to."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import pyarrow as pa

from coldstart.configuration.gathering import settle, without_logs
from coldstart.monitoring.known_students import KnownStudents
from kt_core.errors import RunFolderError, SettingsError, suggest
from kt_core.manifest import Manifest, PrepareStage, SystemFacts
from kt_core.settings import Features, Reading, Settings
from kt_core.storage import paths
from kt_core.storage.run_folder import RunFolder
from kt_ray.tasks.saving import SavedFit
from kt_spark.logs.recognise import columns_among

_INHERITED = (*Reading.model_fields, "systems", "folds", "seed", "features")


@dataclass(frozen=True)
class SourceRun:
    folder: RunFolder
    manifest: Manifest

    @classmethod
    def open(cls, path: str) -> SourceRun:
        folder = RunFolder.of(path)
        source = cls(folder, folder.read_manifest())
        if not source.models:
            own_source = source.manifest.settings.get("models_from")
            advice = f"Its models are in {own_source}: use that." if own_source else "Run its command to the end."
            raise RunFolderError(f"{folder} has no saved models. {advice}")
        return source

    @classmethod
    def holding(cls, folder: RunFolder, manifest: Manifest, model: str) -> SourceRun:
        """The run that has the files of this run's model: itself, or the one that it took the model from."""
        own = manifest.fits.get(model)
        if own is None or own.kind != "frozen":
            return cls.open(str(folder))
        source = cls.open(manifest.settings["models_from"])
        if model not in source.models or source.manifest.fits[model].weights != own.weights:
            raise RunFolderError(f"{source.folder} was fitted again after {folder} used it. Name that run instead.")
        return source

    @property
    def prepared(self) -> PrepareStage:
        assert self.manifest.stages.prepare is not None
        return self.manifest.stages.prepare

    @property
    def models(self) -> list[str]:
        return [name for name, fit in self.manifest.fits.items() if fit.kind == "fitted"]

    @property
    def systems(self) -> dict[str, SystemFacts]:
        """Those that had responses to learn from."""
        return {name: facts for name, facts in self.manifest.systems.items() if facts.rows.kept}

    @cached_property
    def students(self) -> KnownStudents:
        return KnownStudents(self.folder, self.manifest)

    def clusters(self) -> pa.Table | None:
        file = self.prepared.find(paths.CLUSTERS)
        return None if file is None else self.folder.read_table(file)

    def saved_fit(self, model: str) -> SavedFit:
        """Once all its files are known to be whole."""
        if model not in self.models:
            raise SettingsError(f"{self.folder} has no saved model {model!r}. {suggest(model, self.models)}")
        fit = self.manifest.fits[model]
        self.folder.check([*fit.saved_models(), *self.prepared.within(paths.MODELS)])
        return SavedFit(self.folder, fit)

    def bind(self, settings: Settings) -> Settings:
        """The source's rule for folds, and its way of reading logs wherever the user has not said another."""
        stored = self.manifest.settings
        for name in ("folds", "seed"):
            if name in settings.model_fields_set and getattr(settings, name) != stored[name]:
                raise SettingsError(
                    f"{name} is {getattr(settings, name)}, but the models in {self.folder} were fitted with "
                    f"{stored[name]}. Students would meet models trained on them. Leave {name} unset."
                )
        for name, is_set in {"hold_out": settings.hold_out, "split: time": settings.split_date}.items():
            if is_set and not settings.refit:
                raise SettingsError(
                    f"{name} changes what models are fitted to, and --models-from fits none. Leave it unset."
                )
        if settings.repeats > 1 or settings.training_students:
            raise SettingsError("repeats and training_students need new fits, so they cannot go with --models-from.")
        by_column = {"split": stored["split"]} if self.prepared.find(paths.CLUSTERS) else {}
        names_split = "split" in settings.model_fields_set
        if names_split and (by_column or settings.split_column) and settings.split != by_column.get("split"):
            raise SettingsError(f"split must be as it was in {self.folder}, or students change folds. Leave it unset.")
        if "features" in settings.model_fields_set and settings.features != Features(**stored.get("features", {})):
            raise SettingsError(f"features must be those that the models in {self.folder} had. Leave them unset.")
        inherited = without_logs({name: stored[name] for name in _INHERITED if name in stored}) | by_column
        for name, log in self.manifest.inputs.items():
            # Version 1 read some formats as Latin-1 unasked, and its models know the names as it read them.
            if log.rules["encoding"] != "utf-8" and "encoding" not in settings.model_fields_set:
                inherited["systems"].setdefault(name, {"logs": []})["encoding"] = log.rules["encoding"]
        return self._with_its_columns(settle(settings.model_dump(exclude_unset=True), inherited), settings)

    def _with_its_columns(self, bound: Settings, said: Settings) -> Settings:
        """Unless the user has said others: the source's groups and logged predictions, as far as the logs have them."""
        stored = settle({}, self.manifest.settings)
        groups = [] if "groups" in said.model_fields_set else stored.groups
        logged = {} if "predictions" in said.model_fields_set else stored.predictions
        logged = {name: given for name, given in logged.items() if given.file is None}
        columns = {name for given in logged.values() for name in (given.column, given.state) if name}
        for reading in (reading for reading in bound.readings().values() if reading.logs):
            groups = [name for name in groups if name in columns_among(reading, [name])]
            # Predictions that are no longer logged would be missing from every row of the window.
            if columns:
                columns = columns_among(reading, columns, in_newest_file=True)
        logged = {name: given for name, given in logged.items() if {given.column, given.state} <= {*columns, None}}
        return bound.model_copy(update={"groups": bound.groups or groups, "predictions": bound.predictions or logged})

    def check_log(self, system: str, has_fold_column: bool) -> None:
        systems = self.systems
        if system not in systems:
            raise SettingsError(
                f"{self.folder} has no models for a system {system!r}. Name the log as NAME=LOG. "
                + suggest(system, systems)
            )
        if has_fold_column != ("fold" in self.manifest.inputs[systems[system].input].columns):
            raise SettingsError(f"columns.fold must be as it was in {self.folder}, or students change folds.")

    def check_trained_before(self, until: datetime | None) -> None:
        split_at = self.manifest.window.trains_before
        if until is None or (split_at is not None and datetime.fromisoformat(split_at) <= until):
            return
        for system, facts in self.systems.items():
            if facts.latest is None or datetime.fromisoformat(facts.latest) >= until:
                trained = f"responses up to {facts.latest}" if facts.latest else "responses with no times"
                raise SettingsError(
                    f"The models of system {system!r} in {self.folder} were trained on {trained}, which may be "
                    f"past {until.isoformat()}. Use models from a run with an earlier --until."
                )
