"""Fitted models on disk, in formats that run no code when loaded.

A part of a model has its single numbers in PART.parquet, and its arrays and lists of names in PART.safetensors.
"""

from __future__ import annotations

import json
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from kt_core.manifest import Fit, FitPart, StoredFile
from kt_core.schemas import PARAMETERS
from kt_core.settings import MAX_FOLDS
from kt_core.storage import paths, version_1
from kt_core.storage.run_folder import RunFolder
from kt_core.storage.workspace import Workspace
from kt_ray.models.base import Model, Weights, predicts_all_skills_at_once
from kt_ray.models.fitted import Fits, Fitted, NumbersBySkill

# In place of a fold: the fit on all students, which gives the reported parameters and predicts nothing.
ALL_STUDENTS = -1
_INDEX = "index.json"


class SavedFit(NamedTuple):
    """A fitted model, and the run that holds its files."""

    run: RunFolder
    fit: Fit


def save(workspace: Workspace, model_name: str, model: Model, part: FitPart, fits: Fits) -> list[StoredFile]:
    bounds = model.bounds()
    numbers, index = [], []
    arrays: Weights = {}
    for number, ((skill, fold), fitted) in enumerate(fits.items()):
        arrays |= {
            f"{number}/{name}": np.ascontiguousarray(own) for name, own in fitted.weights.items() if np.ndim(own)
        }
        shown_fold = None if fold == ALL_STUDENTS else fold
        for own_skill, item, name, value in fitted.parameters(skill):
            on_bound = any(abs(value - limit) < 1e-9 for limit in bounds.get(name, ()))
            numbers.append((part.system, model_name, own_skill, shown_fold, name, value, on_bound, item))
        index.append({"skill": skill, "fold": fold, "skills": fitted.skills.tolist(), "items": fitted.items.tolist()})
    arrays[_INDEX] = np.frombuffer(json.dumps({"fits": index}).encode(), np.uint8)
    columns = list(zip(*numbers, strict=True)) or [()] * len(PARAMETERS)
    arrays_path, numbers_path = (paths.saved_model(model_name, part.name, kind) for kind in ("safetensors", "parquet"))
    return [
        workspace.write_bytes(arrays_path, safetensors.save(arrays)),
        workspace.write_table(numbers_path, pa.table(columns, schema=PARAMETERS)),
    ]


def predicting_parts(saved: SavedFit, system: str) -> list[FitPart]:
    """The system's parts, without any that holds only the fit on all students."""
    return [part for part in saved.fit.parts if part.system == system and part.folds != (ALL_STUDENTS,)]


def load(saved: SavedFit, model: Model, system: str) -> Fits | NumbersBySkill:
    """All that predicting needs, in its quickest form."""
    parts = predicting_parts(saved, system)
    if predicts_all_skills_at_once(model):
        numbers = pa.concat_tables([PARAMETERS.empty_table(), *(read_parameters(saved, part) for part in parts)])
        if len(numbers):
            return _by_skill(numbers.filter(numbers["fold"].is_valid()))
    return {key: fitted for part in parts for key, fitted in load_part(saved, model, part).items()}


def _by_skill(numbers: pa.Table) -> NumbersBySkill:
    skills, names = (numbers[column].combine_chunks().dictionary_encode() for column in ("skill", "parameter"))
    cell = (np.asarray(skills.indices), np.asarray(numbers["fold"]))
    is_fitted = np.zeros((len(skills.dictionary) + 1, MAX_FOLDS), np.bool_)
    is_fitted[cell] = True
    values = np.full((len(names.dictionary), len(is_fitted), MAX_FOLDS), np.nan)
    values[(np.asarray(names.indices), *cell)] = numbers["value"]
    return NumbersBySkill(
        np.asarray(skills.dictionary), is_fitted, dict(zip(names.dictionary.to_pylist(), values, strict=True))
    )


def read_parameters(saved: SavedFit, part: FitPart) -> pa.Table:
    table = saved.run.read_table(_file(part, "parquet"))
    if saved.fit.format_version == 1:
        return version_1.parameters(table, dict.fromkeys(table["model"][:1].to_pylist(), saved.fit))
    return table


def _file(part: FitPart, ending: str) -> StoredFile:
    return next(file for file in part.within(paths.MODELS) if file.path.endswith(ending))


def load_part(saved: SavedFit, model: Model, part: FitPart) -> Fits:
    file = _file(part, "safetensors")
    try:
        arrays = safetensors.load(saved.run.read_bytes(file))
    except SafetensorError as error:  # A file of version 1 has no checksum.
        raise saved.run.damaged(file, str(error)) from None
    index = json.loads(arrays.pop(_INDEX).tobytes())["fits"]
    weights: dict[tuple[str | None, int], Weights] = {(fit["skill"], fit["fold"]): {} for fit in index}
    in_order = list(weights.values())
    for key, array in arrays.items():
        number, _, name = key.partition("/")
        in_order[int(number)][name] = array
    numbers = read_parameters(saved, part)
    # Parameters by skill or by item only repeat what is among the arrays.
    numbers = numbers.filter(~pc.field("parameter").isin(pa.array([*model.by_skill, *model.by_item], pa.string())))
    columns = (
        numbers["skill"],
        pc.fill_null(numbers["fold"], ALL_STUDENTS),
        numbers["parameter"],
        numbers["value"],
    )
    for skill, fold, name, value in zip(*(column.to_pylist() for column in columns), strict=True):
        weights[skill, fold][name] = np.array(value)
    is_current = saved.fit.format_version > 1
    return {
        key: Fitted(model, weights[key], np.array(fit["skills"], object), np.array(fit["items"], object), is_current)
        for key, fit in zip(weights, index, strict=True)
    }
