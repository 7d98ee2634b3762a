"""Spark and Ray for the length of a command: started when first needed, and stopped only if we started them."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

from kt_core.progress import Progress
from kt_core.settings import Settings
from kt_core.shipping import copy_packages
from kt_ray import cluster

if TYPE_CHECKING:
    from pyspark import SparkContext

    from kt_ray.plan import Task

_LONGEST_TEMP_FOLDER = 20  # Ray adds about 85 bytes, and a socket's path is limited to 107.


class Engines:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cleanup = ExitStack()
        self._ray_cleanup = self._cleanup.enter_context(ExitStack())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._cleanup:
            if error is not None and type(error).__module__.startswith(("pyspark.errors", "py4j")):
                # These ask the JVM for their text, so it is taken while there still is one.
                raise RuntimeError(f"Spark failed: {error}").with_traceback(error.__traceback__) from None

    def spark(self, and_ray: bool = False) -> SparkContext:
        """With `and_ray`, embedded Ray starts meanwhile."""
        from kt_spark import session

        if session.is_given():
            return session.borrow()
        session.check_java()
        scratch = _scratch(self._cleanup)
        self._cleanup.callback(session.stop_embedded)
        with ThreadPoolExecutor(1) as beside:
            starting = beside.submit(session.start_embedded, self._settings.spark, scratch)
            if and_ray and self._settings.ray.address is None:
                self.start_ray()
            return starting.result()

    def start_ray(self, packages: Sequence[str] = ("kt_core", "kt_ray")) -> None:
        if cluster.is_given():
            return
        short = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER else "/tmp"
        scratch = _scratch(self._ray_cleanup, short)
        self._ray_cleanup.callback(cluster.stop)
        if self._settings.ray.address is None:
            cluster.start_embedded(self._settings.ray, scratch)
        else:
            cluster.join(self._settings.ray.address, copy_packages(packages, scratch))

    def stop_ray(self) -> None:
        """Gives its memory back before Spark evaluates."""
        self._ray_cleanup.close()

    def run_tasks(self, work: Callable[[Task], None], tasks: Sequence[Task], progress: Progress) -> None:
        settings = self._settings.ray
        packages = _packages_of(tasks)
        if settings.address is not None and settings.address.startswith(("http://", "https://")):
            from kt_ray import job

            folder = _scratch(self._cleanup)
            copy_packages(packages, folder)
            job.submit(work, tasks, settings, progress, folder)
        else:
            self.start_ray(packages)
            from kt_ray import runner

            runner.run_tasks(work, tasks, settings, progress)


def _scratch(cleanup: ExitStack, parent: str | None = None) -> Path:
    folder = tempfile.mkdtemp(prefix="cs", dir=parent)
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _packages_of(tasks: Sequence[Task]) -> list[str]:
    """Ours, and those of the user's own models. A class from a script or notebook travels by value."""
    models = [one for task in tasks for one in getattr(task.model, "candidates", [task.model])]
    theirs = {type(model).__module__.partition(".")[0] for model in models} - {"__main__", "kt_ray"}
    return ["kt_core", "kt_ray", *(["coldstart", *sorted(theirs)] if theirs else [])]
