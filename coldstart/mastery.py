"""Each student's present state on each skill, from a run's saved models."""

from __future__ import annotations

import uuid
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from coldstart import console
from coldstart.config import Raw, settle
from coldstart.engines import Engines
from coldstart.frozen import SourceRun
from coldstart.registry import restore
from coldstart.run_state import opened
from coldstart.stages.fit import read_census
from coldstart.stages.prepare import prepare
from kt_core.errors import RunFolderError
from kt_core.ranges import parse_range
from kt_core.run_folder import Manifest, RunFolder, new_file
from kt_core.settings import Settings
from kt_core.storage import Location
from kt_ray.plan import plan
from kt_ray.states import write_states


def write_mastery(run: str, model: str, out: str, raw: Raw, overwrite: bool = False) -> int:
    """With logs in `raw`, for their students; otherwise for the run's own. Returns the number of rows."""
    folder, target = RunFolder.of(run), new_file(out, overwrite)
    manifest = folder.read_manifest()
    is_frozen = manifest["fits"].get(model, {}).get("kind") == "frozen"
    saved_in = manifest["settings"]["models_from"] if is_frozen else run
    source = SourceRun.open(saved_in)
    saved = source.fit(model)
    if is_frozen and saved["id"] != manifest["fits"][model]["settings"]["source"]:
        raise RunFolderError(f"{source.folder} was fitted again after {folder} used it. Name that run, with the log.")
    machines: dict[str, Any] = {name: manifest["settings"][name] for name in ("ray", "spark", "evaluation")}
    settings = settle(raw, machines)
    # Beside the output, since that is storage which every node of a cluster can reach.
    working = RunFolder(target.parent / f"coldstart-working-{uuid.uuid4().hex[:8]}")
    try:
        if settings.readings():
            with opened(settings.model_copy(update={"models_from": saved_in}), folder=working) as state:
                prepare(state, [restore(model, saved["settings"])])
                _predict(source, model, working, working, state.engines)
        else:
            _check_has_everyone(folder, manifest)
            with Engines(settings) as engines:
                _predict(source, model, folder, working, engines)
        return _gather(working, target, settings)
    finally:
        working.root.remove()


def _check_has_everyone(folder: RunFolder, manifest: Manifest) -> None:
    if manifest.get("pruned"):
        raise RunFolderError(f"{folder} was pruned, so it has no responses. Name the log after it.")
    if left_out := manifest["rows"]["dropped"].get("student_not_in_window"):
        console.say(f"This run left out {left_out:,} rows of students not in its window. Name the log to get them too.")


def _predict(source: SourceRun, name: str, prepared: RunFolder, working: RunFolder, engines: Engines) -> None:
    record = source.fit(name)
    tasks = plan(
        name,
        restore(name, record["settings"]),
        read_census(prepared),
        read_census(source.folder),
        responses=prepared.responses,
        run=working,
        seed=0,
        max_training_responses=0,
        saved=source.folder.model(name),
    )
    with console.stage("mastery") as progress:
        engines.run_tasks(write_states, tasks, progress)


def _gather(working: RunFolder, target: Location, settings: Settings) -> int:
    last_cold = parse_range(settings.evaluation.early)[1]
    n_rows, writer = 0, None
    with target.writing() as stream:
        for part in working.predictions.parquet_files():
            states = part.read_table()
            states = states.append_column("cold_start", pc.less(states["opportunities"], last_cold))
            writer = writer or pq.ParquetWriter(stream, states.schema)
            writer.write_table(states)
            n_rows += len(states)
        if writer is not None:
            writer.close()
    return n_rows
