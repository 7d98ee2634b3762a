"""From settings to the models that a run is to have predictions from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from coldstart.configuration.catalog import DEFAULT_MODELS, EXPLAINING_MODELS
from coldstart.configuration.registry import build_model, describe, named_models, own_code_of, restore
from coldstart.monitoring.saved_models import SourceRun
from kt_core.errors import SettingsError
from kt_core.manifest import ModelDescription
from kt_core.settings import GivenPredictions, Settings
from kt_ray.models.base import Model
from kt_ray.tasks.saving import SavedFit
from kt_spark.logs.files.listing import list_files
from kt_spark.logs.files.snapshot import Snapshot

REFIT = "-refit"


@dataclass(frozen=True)
class ModelRequest:
    kind: Literal["fitted", "frozen", "given"]
    settings: dict[str, Any]  # What the user chose. A run is not changed to other settings without --overwrite.
    # For a fitted or frozen model.
    model: Model | None = None
    description: ModelDescription | None = None
    own_code: str | None = None  # A digest of the user's code that the model uses.
    code_to_import: str | None = None  # The same, if a worker has to import any of that code.
    saved: SavedFit | None = None
    # For given predictions, and their file if they have one.
    given: GivenPredictions | None = None
    snapshot: Snapshot | None = None

    @classmethod
    def of_model(cls, model: Model, saved: SavedFit | None = None) -> ModelRequest:
        own_code = own_code_of(model)
        description = describe(model, own_code)
        settings = description.model_dump(exclude={"sources"})
        if saved is not None:
            settings["saved_models"] = saved.fit.weights
        code = own_code.digest if own_code else None
        code_to_import = code if own_code and own_code.modules else None
        return cls("frozen" if saved else "fitted", settings, model, description, code, code_to_import, saved)

    @classmethod
    def of_saved(cls, source: SourceRun, name: str) -> ModelRequest:
        saved = source.saved_fit(name)
        return cls.of_model(restore(name, saved.fit.description), saved)

    @classmethod
    def of_given(cls, given: GivenPredictions) -> ModelRequest:
        snapshot = Snapshot.of(list_files([given.file]).files) if given.file else None
        settings = {"column": given.column, "file": snapshot and snapshot.fingerprint}
        if given.state:
            settings["state"] = given.state
        return cls("given", settings, given=given, snapshot=snapshot)


def requested_models(
    settings: Settings, source: SourceRun | None, instances: Mapping[str, Model]
) -> dict[str, ModelRequest]:
    """Checks every model's name and settings, so it is called before any stage starts."""
    built, requests = named_models(settings, instances), {}
    for name in _names(settings, source):
        if source is None:
            requests[name] = ModelRequest.of_model(built.get(name) or build_model(name, {}))
            continue
        requests[name] = ModelRequest.of_saved(source, name)
        if name in built and name not in settings.refit:
            raise SettingsError(f"{name} comes from {source.folder} as it was fitted. Leave its settings out.")
    for name in settings.refit:
        if source is None:
            raise SettingsError("refit sets new fits beside frozen ones, so it needs --models-from.")
        requests[name + REFIT] = ModelRequest.of_model(
            built.get(name) or restore(name, source.saved_fit(name).fit.description)
        )
    requests |= {name: ModelRequest.of_given(given) for name, given in settings.predictions.items()}
    if not requests:
        raise SettingsError("There is nothing to evaluate. Name a model with --models, or set predictions.")
    return requests


def _names(settings: Settings, source: SourceRun | None) -> list[str]:
    """Of the models to fit, or to take from the source."""
    if settings.models is not None:
        names = settings.models
    elif source is not None:
        names = source.models
    elif settings.predictions:
        names = []
    else:
        names = DEFAULT_MODELS
    if settings.explain:
        names = [*names, *EXPLAINING_MODELS]
    return [name for name in dict.fromkeys(names) if name not in settings.predictions]
