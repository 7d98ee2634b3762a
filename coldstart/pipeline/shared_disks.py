"""Refusing, before any work, a local path that the other machines of a cluster do not see."""

from __future__ import annotations

from collections.abc import Iterable

from coldstart.pipeline.open_run import OpenRun
from kt_core.storage.sharing import Landmark, first_unseen
from kt_ray.tasks.look import LookTask
from kt_spark.engine.distributed import without_errors
from kt_spark.logs.files.listing import LogFile

# Spark cannot be told to run a task on every host, but this many for each core will nearly always reach them all.
_LOOKS_PER_CORE = 4
_MOST_FOLDERS_CHECKED = 100


def require_spark_sees(run: OpenRun, files: Iterable[LogFile] = ()) -> None:
    """The run folder, and these files: one for each folder that they are in."""
    spark = run.engines.spark()
    if spark.is_local:
        return
    by_folder = {file.location.parent.path: file for file in files if file.location.is_local}
    landmarks = [Landmark(file.location.path, file.size, str(file.location)) for file in by_folder.values()]
    if landmarks := landmarks[:_MOST_FOLDERS_CHECKED] + _of_run_folder(run):
        n_looks = _LOOKS_PER_CORE * spark.cores
        without_errors(
            spark.spread(range(n_looks), n_looks).map(lambda _: first_unseen(landmarks, "Spark's")).collect()
        )


def require_ray_sees(run: OpenRun) -> None:
    """The run folder, and that of any saved models."""
    if run.engines.is_ray_embedded:
        return
    landmarks = _of_run_folder(run)
    if run.source is not None and run.source.folder.root.is_local:
        file = run.source.prepared.files[0]
        landmarks.append(Landmark(run.source.folder.locate(file).path, file.size, str(run.source.folder)))
    if landmarks and landmarks != run.engines.seen_by_ray:
        run.engines.run_tasks([LookTask(landmarks=landmarks)], lambda *_: None)
        run.engines.seen_by_ray = landmarks


def _of_run_folder(run: OpenRun) -> list[Landmark]:
    """Another machine may have an older folder at the same path, but not this command's workspace."""
    if not run.folder.root.is_local:
        return []
    marker = run.draft.workspace.root / "landmark"
    marker.write_bytes(b"")
    return [Landmark(marker.path, 0, str(run.folder))]
