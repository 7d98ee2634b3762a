"""A fitted model as one safetensors file: its arrays, and a description in JSON that is stored as one more array."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from coldstart.configuration.catalog import BUILT_IN
from coldstart.configuration.registry import describe, own_code_of, restore
from coldstart.serving.fold_rule import FoldRule
from coldstart.serving.frame_reader import FrameReader
from kt_core.errors import InputError, SettingsError
from kt_core.manifest import FORMAT_VERSION, ModelDescription, Record
from kt_core.storage.location import Location
from kt_ray.models.base import Model, Weights
from kt_ray.models.fitted import Fits, Fitted

Contents = tuple[Model, dict[str, Any], Fits, NDArray[np.float64], FrameReader, FoldRule]


class _OneFit(Record):
    skill: str | None
    fold: int
    skills: list[str]
    items: list[str]
    may_predict_new_skills: bool


class _Description(Record):
    model: ModelDescription
    rows: dict[str, Any]
    fits: list[_OneFit]
    reader: FrameReader
    fold_rule: FoldRule


def write(
    path: str,
    model: Model,
    rows: dict[str, Any],
    fits: Fits,
    fallback: NDArray[np.float64],
    reader: FrameReader,
    fold_rule: FoldRule,
) -> None:
    arrays, listed = {"fallback": fallback, "format_version": np.array(FORMAT_VERSION)}, []
    for number, ((skill, fold), one) in enumerate(fits.items()):
        arrays |= {f"{number}/{name}": np.array(own, order="C") for name, own in one.weights.items()}
        names = {"skills": one.skills.tolist(), "items": one.items.tolist()}
        listed.append(_OneFit(skill=skill, fold=fold, may_predict_new_skills=one.may_predict_new_skills, **names))
    description = _Description(
        model=describe(model, own_code_of(model)), rows=rows, fits=listed, reader=reader, fold_rule=fold_rule
    )
    arrays["description"] = np.frombuffer(description.model_dump_json().encode(), np.uint8)
    Location.of(path).write_bytes(safetensors.save(arrays | {"checksum": np.array(_checksum(arrays))}))


def _checksum(arrays: Weights) -> int:
    return zlib.crc32(b"".join(name.encode() + arrays[name].tobytes() for name in sorted(arrays)))


def read(path: str, model_class: type[Model] | None) -> Contents:
    try:
        arrays = safetensors.load(Location.of(path).read_bytes())
        if arrays["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} was saved by a later release. Upgrade kt-coldstart.")
        if arrays.pop("checksum") != _checksum(arrays):
            raise ValueError("its content is not what was written")
        description = _Description.model_validate_json(arrays["description"].tobytes())
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"Cannot load {path} ({error}). Name a file that a model's `save` wrote.") from None
    if model_class is None and description.model.model not in BUILT_IN:
        raise SettingsError(
            f"{path} holds a model of the class {description.model.model!r}. Loading runs no code, so import that "
            "class yourself, and pass it: coldstart.load_model(path, TheClass)."
        )
    model = restore(path, description.model, model_class)
    weights: list[Weights] = [{} for _ in description.fits]
    for key, array in arrays.items():
        number, _, name = key.partition("/")
        if name:
            weights[int(number)][name] = array
    fits = {
        (one.skill, one.fold): Fitted(
            model, own, np.array(one.skills, object), np.array(one.items, object), one.may_predict_new_skills
        )
        for one, own in zip(description.fits, weights, strict=True)
    }
    return model, description.rows, fits, arrays["fallback"], description.reader, description.fold_rule
