"""Running tasks on a separate cluster through Ray's Jobs API, which needs only one HTTP port.

`submit` runs beside Spark's driver. The job that it starts runs this module on the cluster's head.
"""

from __future__ import annotations

import pickle
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import ray
from ray import cloudpickle

from kt_core.errors import ColdstartError, SetupError
from kt_core.progress import Progress
from kt_core.settings import Ray
from kt_ray.engine.cluster import unreachable
from kt_ray.engine.runner import Work, run_tasks
from kt_ray.tasks.plan import Task

_ORDERS = "tasks.pickle"
_REFUSED = "coldstart refused: "
_POLL_SECONDS = 0.5


def submit(
    work: Work, tasks: Sequence[Task], settings: Ray, progress: Progress, packages: list[Path], folder: Path
) -> None:
    """`folder` becomes the job's working directory. Nodes keep `packages` and their kernels between jobs."""
    address = str(settings.address)
    # The orders travel with the code, never through the run folder: they may hold credentials.
    (folder / _ORDERS).write_bytes(cloudpickle.dumps((work, tasks, settings)))
    try:
        from ray.job_submission import JobStatus, JobSubmissionClient

        client = JobSubmissionClient(address)
        shipped = {"working_dir": str(folder), "py_modules": list(map(str, packages))}
        job = client.submit_job(entrypoint=f"python -m {__name__}", runtime_env=shipped)
    except (OSError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        if "ray[default]" in str(error):
            raise SetupError("The Jobs API needs an extra: pip install 'kt-coldstart[cluster]'") from None
        raise unreachable(address, error) from None
    try:
        while not (status := client.get_job_status(job)).is_terminal():
            progress(sum(task.receipt.exists() for task in tasks), len(tasks))
            time.sleep(_POLL_SECONDS)
    except BaseException:
        client.stop_job(job)  # A job outlives its submitter.
        raise
    if status != JobStatus.SUCCEEDED:
        log = client.get_job_logs(job)
        if _REFUSED in log:
            raise ColdstartError(log.partition(_REFUSED)[2].splitlines()[0])
        raise RuntimeError(f"Ray job {job} ended as {status}: {client.get_job_info(job).message}\n{log[-4000:]}")
    progress(len(tasks), len(tasks))


def main() -> None:
    work, tasks, settings = pickle.loads(Path(_ORDERS).read_bytes())
    ray.init()
    try:
        run_tasks(work, tasks, settings, lambda done, total: print(f"{done} of {total} tasks done"))
    except ColdstartError as error:
        sys.exit(f"{_REFUSED}{error}")


if __name__ == "__main__":
    main()
