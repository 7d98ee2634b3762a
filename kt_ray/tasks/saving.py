"""Fitted models on disk, in formats that run no code when loaded.

A task writes its single numbers to PART.parquet, and its arrays and lists of names to PART.safetensors.
"""

from __future__ import annotations

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from kt_core.manifest import FitPart, StoredFile
from kt_core.schemas import PARAMETERS
from kt_core.storage import paths, version_1
from kt_ray.models.base import Weights
from kt_ray.models.fitted import Fits, Fitted
from kt_ray.tasks.plan import ALL_STUDENTS, SavedFit, Task

_INDEX = "index.json"


def save(task: Task, fits: Fits) -> list[StoredFile]:
    bounds = task.model.bounds()
    numbers, arrays, index = [], {}, []
    for number, ((skill, fold), fitted) in enumerate(fits.items()):
        for name, value in fitted.weights.items():
            if np.ndim(value):
                arrays[f"{number}/{name}"] = np.ascontiguousarray(value)
            else:
                on_bound = any(abs(value - limit) < 1e-9 for limit in bounds.get(name, ()))
                shown_fold = None if fold == ALL_STUDENTS else fold
                numbers.append((task.system, task.name, skill, shown_fold, name, float(value), on_bound))
        index.append({"skill": skill, "fold": fold, "skills": fitted.skills.tolist(), "items": fitted.items.tolist()})
    arrays[_INDEX] = np.frombuffer(json.dumps({"fits": index}).encode(), np.uint8)
    columns = list(zip(*numbers, strict=True)) or [()] * len(PARAMETERS)
    arrays_path, numbers_path = (paths.saved_model(task.name, task.part, kind) for kind in ("safetensors", "parquet"))
    return [
        task.workspace.write_bytes(arrays_path, safetensors.save(arrays)),
        task.workspace.write_table(numbers_path, pa.table(columns, schema=PARAMETERS)),
    ]


def load(task: Task, saved: SavedFit) -> Fits:
    """The saved fits of the task's system, skills and folds."""
    fits: Fits = {}
    for part in saved.fit.parts:
        if task.skills is None or part.skills is None:
            is_needed = part.folds == task.folds
        else:
            is_needed = part.skills[0] <= task.skills[1] and task.skills[0] <= part.skills[1]
        if is_needed and part.system == task.system:
            fits |= _load_part(task, saved, part)
    return fits


def read_parameters(saved: SavedFit, part: FitPart) -> pa.Table:
    table = saved.run.read_table(_file(part, "parquet"))
    if saved.fit.format_version == 1 and len(table):
        return version_1.parameters(table, {table["model"][0].as_py(): saved.fit})
    return table


def _file(part: FitPart, ending: str) -> StoredFile:
    return next(file for file in part.within(paths.MODELS) if file.path.endswith(ending))


def _load_part(task: Task, saved: SavedFit, part: FitPart) -> Fits:
    file = _file(part, "safetensors")
    try:
        arrays = safetensors.load(saved.run.read_bytes(file))
    except SafetensorError as error:  # A file of version 1 has no checksum.
        raise saved.run.damaged(file, str(error)) from None
    description = json.loads(arrays.pop(_INDEX).tobytes())
    index = description["fits"]
    weights: dict[tuple[str | None, int], Weights] = {(fit["skill"], fit["fold"]): {} for fit in index}
    in_order = list(weights.values())
    for key, array in arrays.items():
        number, _, name = key.partition("/")
        in_order[int(number)][name] = array
    numbers = read_parameters(saved, part)
    columns = (
        numbers["skill"],
        pc.fill_null(numbers["fold"], ALL_STUDENTS),
        numbers["parameter"],
        numbers["value"],
    )
    for skill, fold, name, value in zip(*(column.to_pylist() for column in columns), strict=True):
        weights[skill, fold][name] = np.array(value)
    return {
        key: Fitted(task.model, weights[key], np.array(fit["skills"], object), np.array(fit["items"], object))
        for key, fit in zip(weights, index, strict=True)
    }
