"""Running tasks on the Ray that this process is connected to."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from math import ceil
from typing import Any

import ray
from ray.autoscaler.sdk import request_resources

from kt_core.errors import ColdstartError, SetupError
from kt_core.progress import Progress
from kt_core.settings import Ray
from kt_ray.plan import Task

Work = Callable[[Task], None]


def run_tasks(work: Work, tasks: Sequence[Task], settings: Ray, progress: Progress) -> None:
    """Whole-log fits go first, being the longest, and the small tasks fill the cores that they leave."""
    gpu_tasks = sum(task.model.uses_gpu for task in tasks)
    nodes = _nodes_once_able(settings, gpu_tasks > 0)
    remote = ray.remote(work)
    pending = []
    try:
        for task in sorted(tasks, key=lambda task: (task.model.per_skill, not task.model.uses_gpu, -task.rows)):
            needs = resources_for(task.model.uses_gpu, gpu_tasks, settings, nodes)
            # Only a task whose worker died is retried: an exception would just happen again.
            pending.append(
                remote.options(max_retries=settings.retries, name=f"{task.name}.{task.part}", **needs).remote(task)
            )
        while pending:
            progress(len(tasks) - len(pending), len(tasks))
            done, pending = ray.wait(pending)
            ray.get(done)
        progress(len(tasks), len(tasks))
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ColdstartError | OSError):
            raise error.cause from None
        raise
    finally:
        for reference in pending:
            ray.cancel(reference, force=True)


def resources_for(uses_gpu: bool, gpu_tasks: int, settings: Ray, nodes: list[dict[str, float]]) -> dict[str, Any]:
    """One core; and for a model that can use one, a GPU of its own or a share, if the cluster has any."""
    needs: dict[str, Any] = {"num_cpus": 1}
    if settings.memory_gb_per_fit:
        needs["memory"] = _bytes(settings)
    gpus = sum(node.get("GPU", 0) for node in nodes)
    if uses_gpu and (gpus or settings.gpus_per_fit is not None):
        # One fold does not fill a card, so up to four share it.
        shared = 1 / min(4, -(-gpu_tasks // max(gpus, 1)))
        needs["num_gpus"] = int(100 * shared) / 100 if settings.gpus_per_fit is None else settings.gpus_per_fit
    return needs


def _nodes_once_able(settings: Ray, uses_gpu: bool) -> list[dict[str, float]]:
    """The live nodes, once one of them could run the most demanding task. Ray itself would wait for ever."""
    asked = {"CPU": 1, "GPU": ceil(settings.gpus_per_fit or 0) * uses_gpu, "memory": _bytes(settings)}
    deadline = time.monotonic() + settings.wait_for_nodes_seconds

    def nodes() -> list[dict[str, float]]:
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def is_able() -> bool:
        return any(all(node.get(name, 0) >= amount for name, amount in asked.items()) for node in nodes())

    if settings.wait_for_nodes_seconds and not is_able():
        request_resources(bundles=[asked])
        try:
            while time.monotonic() < deadline and not is_able():
                time.sleep(1)
        finally:
            request_resources(bundles=[])
    if not is_able():
        most = {name: max(node.get(name, 0) for node in nodes()) for name in asked}
        raise SetupError(
            f"A fit asks for a core, {asked['GPU']} GPUs and {asked['memory'] / 2**30:g} GB on one node. The most "
            f"that any node has is {most['CPU']:g} cores, {most['GPU']:g} GPUs and {most['memory'] / 2**30:.1f} GB. "
            "Lower ray.gpus_per_fit or ray.memory_gb_per_fit; if the cluster can grow, set ray.wait_for_nodes_seconds."
        )
    return nodes()


def _bytes(settings: Ray) -> int:
    return int((settings.memory_gb_per_fit or 0) * 2**30)
