"""`responses/` to `predictions/`, `models/` and `parameters.parquet`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyarrow as pa

from coldstart import console
from coldstart.catalog import DEFAULT_MODELS, EXPLAINING_MODELS
from coldstart.registry import build_model, describe, named_models, restore
from coldstart.run_state import RunState, differences, digest
from kt_core.errors import SettingsError
from kt_core.run_folder import RunFolder
from kt_core.settings import GivenPredictions
from kt_core.storage import Location
from kt_ray.models.base import Model
from kt_ray.plan import Task, plan
from kt_ray.saving import PARAMETERS
from kt_ray.task import run_task
from kt_spark.given import Given
from kt_spark.reading.files import fingerprint, list_files

REFIT = "-refit"


@dataclass(frozen=True)
class Order:
    """One model that the run is to have predictions from."""

    kind: str  # fitted, frozen or given.
    # What its predictions depend on, besides the responses.
    settings: dict[str, Any]
    model: Model | None = None
    given: GivenPredictions | None = None


def orders(state: RunState) -> dict[str, Order]:
    """Checks every model's name and settings, so it is called before any stage starts."""
    settings, source = state.settings, state.source
    default = source.models if source else [] if settings.predictions else DEFAULT_MODELS
    names = [
        *(default if settings.models is None else settings.models),
        *EXPLAINING_MODELS * settings.explain,
    ]
    built = named_models(settings, state.instances)

    def fitted(model: Model) -> Order:
        return Order("fitted", describe(model) | {"max_training_responses": settings.max_training_responses}, model)

    found = {}
    for name in dict.fromkeys(name for name in names if name not in settings.predictions):
        if source is None:
            found[name] = fitted(built.get(name) or build_model(name, {}))
            continue
        saved = source.fit(name)
        if name in built and name not in settings.refit:
            raise SettingsError(f"{name} comes from {source.folder} as it was fitted. Leave its settings out.")
        found[name] = Order("frozen", saved["settings"] | {"source": saved["id"]}, restore(name, saved["settings"]))
    for name in settings.refit:
        if source is None:
            raise SettingsError("refit sets new fits beside frozen ones, so it needs --models-from.")
        found[name + REFIT] = fitted(built.get(name) or restore(name, source.fit(name)["settings"]))
    for name, given in settings.predictions.items():
        content = given.file and fingerprint(list_files([given.file]).files)
        found[name] = Order("given", {"column": given.column, "file": content}, given=given)
    if not found:
        raise SettingsError("There is nothing to evaluate. Name a model with --models, or set predictions.")
    return found


def fit(state: RunState, wanted: dict[str, Order]) -> None:
    """Models fitted earlier in this folder stay, and are evaluated beside these."""
    folder, records = state.folder, state.manifest["fits"]
    changed = {
        name: differences(records[name]["settings"], wanted[name].settings) for name in wanted if name in records
    }
    for name, reasons in changed.items():
        if reasons and records[name]["finished"] and not state.overwrite:
            raise state.refuse_to_replace(f"fits of {name}", reasons)
    afresh = [name for name in wanted if state.overwrite or changed.get(name, True)]
    if state.manifest.get("pruned") and not afresh:
        return
    state.require_student_rows()
    census = read_census(folder)
    tasks = {name: _tasks(state, name, order, census) for name, order in wanted.items() if order.model}
    to_do = [task for name, own in tasks.items() for task in own if name in afresh or not _is_done(task)]
    to_join = {n: o.given for n, o in wanted.items() if o.given and (n in afresh or not records[n]["finished"])}
    abandoned = [name for name in records if name not in wanted and not records[name]["finished"]]
    if not (to_do or to_join or abandoned) and state.stage("fit"):
        console.say("fit: reused")
        return

    with console.stage("fit", state.manifest["timings"]) as progress:
        allow_missing = state.settings.evaluation.missing_predictions == "shared_rows"
        n_systems = census["system"].nunique()
        joined = {
            name: Given(state.engines.spark(), folder, name, given, n_systems, allow_missing)
            for name, given in to_join.items()
        }
        for name in (*afresh, *abandoned):
            records.pop(name, None)
        state.discard_results("fit")
        for name in (*afresh, *abandoned):
            folder.remove_model(name)
        for name in dict.fromkeys([*(task.name for task in to_do), *to_join]):
            records[name] = {"kind": wanted[name].kind, "settings": wanted[name].settings, "finished": False}
        state.save()
        for name, predictions in joined.items():
            folder.remove_model(name)
            predictions.write()
            records[name] |= predictions.counts
        if to_do:
            state.engines.run_tasks(run_task, to_do, progress)
        for name, order in wanted.items():
            records[name] |= _sum_receipts(tasks[name]) if name in tasks else {}
            records[name] |= {
                "id": digest([state.require("prepare")["id"], order.settings]),
                "finished": True,
            }
        _gather_parameters(state)
        state.manifest["stages"]["fit"] = {"id": digest({name: record["id"] for name, record in records.items()})}
    state.save()
    for name in wanted:
        if records[name].get("fallback"):
            console.say(
                f"{name}: {records[name]['fallback']:,} rows on skills that training never met got the fallback"
            )


def read_census(folder: RunFolder) -> pd.DataFrame:
    return folder.read_table(folder.census).to_pandas()


def _tasks(state: RunState, name: str, order: Order, census: pd.DataFrame) -> list[Task]:
    assert order.model is not None
    source = state.source.folder if state.source and order.kind == "frozen" else None
    return plan(
        name,
        order.model,
        census,
        read_census(source) if source else census,
        responses=state.folder.responses,
        run=state.folder,
        seed=state.settings.seed,
        max_training_responses=state.settings.max_training_responses,
        saved=source and source.model(name),
    )


def _is_done(task: Task) -> bool:
    if not task.receipt.exists():
        return False
    return task.run.prediction_file(task.name, task.part).exists() or not task.receipt.read_json()["rows"]


def _sum_receipts(tasks: list[Task]) -> dict[str, Any]:
    receipts = pd.DataFrame([task.receipt.read_json() for task in tasks])
    counts = ["rows", "fallback", "with_state"]
    by_system = receipts.groupby("system")[[*counts, "seconds"]].sum().round(2)
    if "smallest_training_share" in receipts:
        by_system["smallest_training_share"] = receipts.groupby("system")["smallest_training_share"].min()
    return {name: int(receipts[name].sum()) for name in counts} | {
        "seconds": round(receipts["seconds"].sum(), 2),
        "systems": by_system.to_dict("index"),
        "parts": [task.part for task in tasks],
    }


def _gather_parameters(state: RunState) -> None:
    parts: list[Location] = []
    for name, record in state.manifest["fits"].items():
        owner = state.source.folder if state.source and record["kind"] == "frozen" else state.folder
        parts += owner.model(name).parquet_files()
    tables = [PARAMETERS.empty_table(), *map(state.folder.read_table, parts)]
    state.folder.table("parameters").write_table(pa.concat_tables(tables))
