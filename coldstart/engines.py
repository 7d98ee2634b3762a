"""Spark and Ray for the length of a command: started when first needed, and stopped only if we started them."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

from kt_core.errors import ColdstartError
from kt_core.progress import Progress
from kt_core.settings import Settings
from kt_core.shipping import copy_packages
from kt_core.storage.sharing import Landmark
from kt_ray.engine import cluster
from kt_ray.models.neural.base import NeuralModel
from kt_ray.models.tuned import candidates_of

if TYPE_CHECKING:
    from kt_ray.models.base import Model
    from kt_ray.tasks.task import Task
    from kt_spark.engine.spark import SparkEngine

_LONGEST_TEMP_FOLDER = 20  # Ray adds about 85 bytes, and a socket's path is limited to 107.
# The driver checks each file first. So if a worker finds one damaged, it is most likely looking at another disk.
_DAMAGED_FILE = re.compile(r"DamagedFileError: (.*?\))\.")
_SHARING = "The driver sees it whole. Give the run a folder that every machine shares, such as s3://bucket/run."


class Engines:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cleanup = ExitStack()
        self._ray_cleanup = self._cleanup.enter_context(ExitStack())
        self._embedded_ray: Future[None] | None = None
        # Engines start and stop here, beside other work. Ray's processes die with the thread that started them.
        self._beside = ThreadPoolExecutor(1)
        self._stopping: list[Future[None]] = []
        self.seen_by_ray: list[Landmark] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._beside, self._cleanup:
            for stopping in self._stopping:
                stopping.result()
            if error is not None and type(error).__module__.startswith(("pyspark.errors", "py4j")):
                # These ask the JVM for their text, so it is taken while there still is one.
                if explained := _DAMAGED_FILE.search(str(error)):
                    raise ColdstartError(f"On one of Spark's executors: {explained[1]}. {_SHARING}") from None
                raise RuntimeError(f"Spark failed: {error}").with_traceback(error.__traceback__) from None

    def spark(self) -> SparkEngine:
        from kt_spark.engine import session
        from kt_spark.engine.spark import SparkEngine

        session.refuse_spark_connect()
        if session.is_given():
            return SparkEngine(session.borrow())
        session.check_java()
        scratch, sockets = _scratch(self._cleanup), _scratch_for_sockets(self._cleanup)
        self._cleanup.callback(session.stop_embedded)
        with ThreadPoolExecutor(1) as other:  # On the main thread, PySpark would take over Ctrl-C for good.
            return SparkEngine(other.submit(session.start_embedded, self._settings.spark, scratch, sockets).result())

    @property
    def is_ray_embedded(self) -> bool:
        """Whether it runs on this machine alone, or would."""
        return self._settings.ray.address is None and (cluster.is_embedded() or not cluster.is_given())

    def start_ray_meanwhile(self, models: Sequence[Model] = ()) -> None:
        """If Ray is to be embedded, start it, and have its workers load what these models need."""
        if self._embedded_ray or self._settings.ray.address is not None or cluster.is_given():
            return
        cluster.confine_to_loopback()
        scratch = self._ray_scratch()

        def start() -> None:
            cluster.start_embedded(self._settings.ray, scratch)
            from kt_ray.engine import runner

            if models:
                runner.preload(_modules_needed_by(models))

        self._embedded_ray = self._beside.submit(start)
        self._ray_cleanup.callback(wait, [self._embedded_ray])

    def ray(self, packages: Sequence[str] = ("kt_core", "kt_ray")) -> None:
        """Returns once this process is connected to Ray."""
        self.start_ray_meanwhile()
        if self._embedded_ray:
            self._embedded_ray.result()
        elif not cluster.is_given():
            cluster.join(str(self._settings.ray.address), copy_packages(packages, self._ray_scratch()))

    def _ray_scratch(self) -> Path:
        scratch = _scratch_for_sockets(self._ray_cleanup)
        self._ray_cleanup.callback(cluster.stop)
        return scratch

    def stop_ray(self) -> None:
        """Gives its memory back before Spark evaluates."""
        self._ray_cleanup.close()

    def stop_meanwhile(self) -> None:
        """For when neither engine is needed again."""
        self._stopping.append(self._beside.submit(self._cleanup.pop_all().close))

    def run_tasks(self, tasks: Sequence[Task], progress: Progress) -> None:
        if not tasks:
            return
        settings = self._settings.ray
        packages = _packages_of(tasks)
        if settings.uses_jobs_api:
            from kt_ray.engine import job

            code = copy_packages(packages, _scratch(self._cleanup))
            job.submit(tasks, settings, progress, code, _scratch(self._cleanup))
        else:
            self.ray(packages)
            from kt_ray.engine import runner

            owns_machine = self._embedded_ray is not None and settings.cpus is None
            runner.run_tasks(tasks, settings, progress, owns_machine)


def _scratch(cleanup: ExitStack, parent: str | None = None) -> Path:
    folder = tempfile.mkdtemp(prefix="cs", dir=parent)
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _scratch_for_sockets(cleanup: ExitStack) -> Path:
    return _scratch(cleanup, None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER else "/tmp")


def _modules_needed_by(models: Sequence[Model]) -> list[str]:
    modules = ["kt_ray.tasks.fit", "kt_ray.tasks.predict"]
    if any(isinstance(candidates_of(model)[0], NeuralModel) for model in models):
        modules.append("kt_ray.models.neural.training")
    return modules


def _packages_of(tasks: Sequence[Task]) -> list[str]:
    """Ours, and those of the user's own models. A class from a script or notebook travels by value."""
    models = [one for task in tasks for model in task.models for one in candidates_of(model)]
    theirs = {type(model).__module__.partition(".")[0] for model in models} - {"__main__", "kt_ray"}
    return ["kt_core", "kt_ray", *(["coldstart", *sorted(theirs)] if theirs else [])]
