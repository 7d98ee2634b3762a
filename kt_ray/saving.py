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

from kt_core.run_folder import FORMAT_VERSION, damaged, file_name
from kt_core.storage import Location
from kt_ray.models.base import Weights
from kt_ray.models.fitted import Fitted
from kt_ray.plan import ALL_STUDENTS, Task

# By (skill, fold). The skill is None for a whole-log model.
Fits = dict[tuple[str | None, int], Fitted]

PARAMETERS = pa.schema(
    {
        "system": pa.string(),
        "model": pa.string(),
        "skill": pa.string(),
        "fold": pa.int32(),
        "parameter": pa.string(),
        "value": pa.float64(),
        "on_bound": pa.bool_(),
    }
)
_INDEX = "index.json"


def save(task: Task, fits: Fits) -> None:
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
    description = json.dumps({"format_version": FORMAT_VERSION, "fits": index})
    arrays[_INDEX] = np.frombuffer(description.encode(), np.uint8)
    folder = task.run.model(task.name)
    (folder / f"{task.part}.safetensors").write_bytes(safetensors.save(arrays))
    columns = list(zip(*numbers, strict=True)) or [()] * len(PARAMETERS)
    (folder / f"{task.part}.parquet").write_table(pa.table(columns, schema=PARAMETERS))


def load(task: Task, folder: Location) -> Fits:
    """The saved fits of the task's system, skills and folds."""
    fits: Fits = {}
    prefix = f"{file_name(task.system)}."
    for entry in folder.entries():
        if not (entry.base_name.startswith(prefix) and entry.base_name.endswith(".json")):
            continue
        part = entry.base_name.removesuffix(".json")
        try:
            receipt = (folder / entry.base_name).read_json()
            if task.skills is None:
                is_needed = receipt["folds"] == list(task.folds)
            else:
                is_needed = receipt["skills"][0] <= task.skills[1] and task.skills[0] <= receipt["skills"][1]
            if is_needed:
                fits |= _load_part(task, folder, part)
        except (OSError, ValueError, KeyError, SafetensorError, pa.ArrowException) as error:
            raise damaged(folder / part, error) from None
    return fits


def _load_part(task: Task, folder: Location, part: str) -> Fits:
    arrays = safetensors.load((folder / f"{part}.safetensors").read_bytes())
    description = json.loads(arrays.pop(_INDEX).tobytes())
    if description["format_version"] != FORMAT_VERSION:
        raise ValueError(f"it has format version {description['format_version']}; upgrade kt-coldstart")
    index = description["fits"]
    weights: dict[tuple[str | None, int], Weights] = {(fit["skill"], fit["fold"]): {} for fit in index}
    in_order = list(weights.values())
    for key, array in arrays.items():
        number, _, name = key.partition("/")
        in_order[int(number)][name] = array
    numbers = (folder / f"{part}.parquet").read_table()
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
