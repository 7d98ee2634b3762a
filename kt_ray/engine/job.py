"""Running tasks on a separate cluster through Ray's Jobs API, which needs only one HTTP port.

`submit` runs beside Spark's driver. The job that it starts runs this module on the cluster's head.
"""

from __future__ import annotations

import os
import pickle
import re
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partialmethod
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray import cloudpickle

from kt_core.errors import ClusterLostError, ColdstartError, SetupError
from kt_core.progress import Progress
from kt_core.secrets import redact
from kt_core.settings import Ray
from kt_ray.engine.cluster import unreachable
from kt_ray.engine.runner import run_tasks
from kt_ray.tasks.task import Task

_TASKS_FILE = "tasks.pickle"
_REFUSED = "coldstart refused: "
_DONE = re.compile(r"^(\d+) tasks done$", re.MULTILINE)
_POLL_SECONDS = 0.5
_SECONDS_BETWEEN_COUNTS = 5
_SECONDS_TO_ANSWER = 30
# Either would send the job to another cluster than the one that the settings name.
_OVERRIDES = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")


def submit(tasks: Sequence[Task], settings: Ray, progress: Progress, packages: list[Path], folder: Path) -> None:
    """`folder` becomes the job's working directory. Nodes keep `packages` and their kernels between jobs."""
    address, job = str(settings.address), f"coldstart-{uuid.uuid4().hex[:12]}"
    # The tasks and settings travel with the code, never through the run folder: they may hold credentials.
    (folder / _TASKS_FILE).write_bytes(cloudpickle.dumps((tasks, settings)))
    client = None
    try:
        try:
            client = _client(address)
            shipped = {"working_dir": str(folder), "py_modules": list(map(str, packages))}
            client.submit_job(entrypoint=f"python -m {__name__}", runtime_env=shipped, submission_id=job)
        except (OSError, RuntimeError, ray.exceptions.AuthenticationError) as error:
            if "ray[default]" in str(error):
                raise SetupError("The Jobs API needs an extra: pip install 'kt-coldstart[cluster]'") from None
            raise unreachable(address, error) from None
        ended, log = _follow(client, job, settings, lambda done: progress(done, len(tasks)))
    except BaseException:
        if client is not None:
            with suppress(Exception):  # A job outlives its submitter. The first failure is the one to report.
                client.stop_job(job)
        raise
    if ended.status != "SUCCEEDED":
        if _REFUSED in log:
            raise SetupError(log.partition(_REFUSED)[2].splitlines()[0])
        raise RuntimeError(f"Ray job {job} ended as {ended.status}: {ended.message}\n{log[-4000:]}")
    progress(len(tasks), len(tasks))


def _client(address: str) -> Any:
    from ray.job_submission import JobSubmissionClient

    class Impatient(JobSubmissionClient):
        """Ray's own client would wait for ever on a link that has gone silent."""

        _do_request = partialmethod(JobSubmissionClient._do_request, timeout=_SECONDS_TO_ANSWER)

    with mock.patch.dict(os.environ, dict.fromkeys(_OVERRIDES, "")):
        return Impatient(address)


def _follow(client: Any, job: str, settings: Ray, report: Callable[[int], None]) -> tuple[Any, str]:
    """The job's last state and its log. It runs on while the head cannot be reached, so a failed poll is repeated."""
    last_heard = last_count = time.monotonic()
    is_in_contact = True
    while True:
        try:
            state = client.get_job_info(job)
            if state.status.is_terminal():
                return state, "" if state.status == "SUCCEEDED" else client.get_job_logs(job)
            last_heard, is_in_contact = time.monotonic(), True
            if last_heard - last_count >= _SECONDS_BETWEEN_COUNTS:
                last_count = last_heard
                report(max(map(int, _DONE.findall(client.get_job_logs(job))), default=0))
        except (OSError, RuntimeError) as error:
            if time.monotonic() - last_heard > settings.lost_contact_seconds:
                raise ClusterLostError(
                    redact(
                        f"Ray at {settings.address} has not answered for {settings.lost_contact_seconds:g} s ({error})."
                        f" Its job {job} may still be running: stop it there, and run the same command to resume."
                    )
                ) from None
            if is_in_contact:
                print(f"Ray did not answer. Asking again for {settings.lost_contact_seconds:g} s.", file=sys.stderr)
            is_in_contact = False
        time.sleep(_POLL_SECONDS)


def main() -> None:
    tasks, settings = pickle.loads(Path(_TASKS_FILE).read_bytes())
    ray.init()
    try:
        run_tasks(tasks, settings, lambda done, _: print(f"{done} tasks done", flush=True))
    except ColdstartError as error:
        sys.exit(f"{_REFUSED}{error}")


if __name__ == "__main__":
    main()
