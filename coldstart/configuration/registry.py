"""From a model's name and settings to the model."""

from __future__ import annotations

import dataclasses
import os
import pkgutil
import sys
from collections.abc import Mapping
from itertools import product
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from coldstart.configuration.catalog import BUILT_IN, known_models
from coldstart.configuration.own_code import OwnCode
from kt_core.errors import SettingsError, suggest
from kt_core.manifest import ModelDescription
from kt_core.settings import Settings
from kt_ray.models.base import Model
from kt_ray.models.tuned import Tuned, candidates_of

_MAX_CANDIDATES = 64


def build_model(name: str, settings: Mapping[str, Any]) -> Model:
    """`name` is a known name or `package.module:Class`; or any label, if `settings["model"]` is one of those."""
    own = dict(settings)
    kind = own.pop("model", name)
    known = known_models()
    if kind not in known and ":" not in kind:
        raise SettingsError(f"models: {kind!r} is not a model, or a package.module:Class. {suggest(kind, known)}")
    target, preset = known.get(kind, (kind, {}))
    model_class = _import(target)
    choices = {key: _choices(name, model_class, key, value) for key, value in (preset | own).items()}
    combinations = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    if len(combinations) > _MAX_CANDIDATES:
        raise SettingsError(
            f"{name}: {len(combinations)} combinations to choose among; list {_MAX_CANDIDATES} at most."
        )
    return _assemble(name, model_class, combinations)


def named_models(settings: Settings, given: Mapping[str, Model]) -> dict[str, Model]:
    """The models that these settings ask to fit, or have settings for. `given` holds those that are built already."""
    to_fit = (
        [] if settings.models_from else [name for name in settings.models or [] if name not in settings.predictions]
    )
    wanted = {name: settings.model_settings.get(name, {}) for name in (*to_fit, *settings.model_settings)}
    return {name: build_model(name, own) for name, own in wanted.items() if name not in given} | dict(given)


def _catalog_name(model_class: type[Model]) -> str:
    """A run stores this, and not a built-in class's path, so that classes can move."""
    path = f"{model_class.__module__}:{model_class.__qualname__}"
    return next((name for name, (target, _) in BUILT_IN.items() if target == path), path)


def own_code_of(model: Model) -> OwnCode | None:
    """None for a built-in model."""
    first = candidates_of(model)[0]
    return None if _catalog_name(type(first)) in BUILT_IN else OwnCode(first)


def describe(model: Model, own_code: OwnCode | None) -> ModelDescription:
    candidates = candidates_of(model)
    model_class = type(candidates[0])
    if hidden := vars(candidates[0]).keys() - {*_settings_of(model_class)}:
        raise SettingsError(
            f"{model_class.__name__}.{min(hidden)} must be a dataclass field, so that a run records it."
        )
    settings = [{key: getattr(one, key) for key in _settings_of(model_class)} for one in candidates]
    return ModelDescription(
        model=_catalog_name(model_class),
        candidates=TypeAdapter(Any).dump_python(settings, mode="json"),
        sources=own_code.sources if own_code else {},
    )


def restore(name: str, description: ModelDescription | None, model_class: type[Model] | None = None) -> Model:
    """The model that made a fit. A user's own must still have the source that it had then."""
    assert description is not None
    target = BUILT_IN[description.model][0] if description.model in BUILT_IN else description.model
    model_class = model_class or _import(target)
    combinations = [
        {key: _choices(name, model_class, key, value)[0] for key, value in settings.items()}
        for settings in description.candidates
    ]
    model = _assemble(name, model_class, combinations)
    own_code = own_code_of(model)
    for part, source in description.sources.items():
        if own_code is not None and own_code.sources.get(part) != source:
            raise SettingsError(f"The code of {part} has changed since {name} was fitted. Fit it again.")
    return model


def _assemble(name: str, model_class: type[Model], combinations: list[dict[str, Any]]) -> Model:
    try:
        candidates = tuple(model_class(**settings) for settings in combinations)
    except (TypeError, ValueError) as error:
        raise SettingsError(f"{name}: {error}.") from None
    return candidates[0] if len(candidates) == 1 else Tuned(candidates)


def _import(target: str) -> type[Model]:
    if os.getcwd() not in sys.path and not target.startswith("kt_ray."):
        sys.path.append(os.getcwd())  # As `python -m` would, so that a model in a file here is found.
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(
            f"Cannot import the model {target}: {error}. Install it, or add it to PYTHONPATH."
        ) from None
    if not (isinstance(found, type) and issubclass(found, Model)):
        raise SettingsError(f"{target} is not a subclass of coldstart.Model. See docs/models.md.")
    return found


def _settings_of(model_class: type[Model]) -> list[str]:
    return [field.name for field in dataclasses.fields(model_class)] if dataclasses.is_dataclass(model_class) else []


def _choices(name: str, model_class: type[Model], key: str, value: Any) -> list[Any]:
    """The value, as its setting's type. A list that is not itself such a value lists several to choose among."""
    settings = _settings_of(model_class)
    if key not in settings:
        raise SettingsError(f"{name}.{key} is not a setting. {suggest(key, settings) if settings else 'It has none.'}")
    adapter = TypeAdapter(get_type_hints(model_class)[key])
    try:
        try:
            return [adapter.validate_python(value)]
        except ValidationError:
            if not (isinstance(value, list) and value):
                raise
            return [adapter.validate_python(one) for one in value]
    except ValidationError as error:
        raise SettingsError(f"{name}.{key}: {error.errors()[0]['msg']}, not {value!r}.") from None
