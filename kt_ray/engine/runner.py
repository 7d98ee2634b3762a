"""Running tasks on the Ray that this process is connected to."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from math import ceil
from typing import Any

import numpy as np
import ray
from ray.autoscaler.sdk import request_resources
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kt_core.errors import ColdstartError, SetupError
from kt_core.progress import Progress
from kt_core.settings import Ray
from kt_ray.models.histories import renumber
from kt_ray.tasks.task import Task

_WORKERS_PRELOADED = 6


def preload(modules: Sequence[str]) -> None:
    """Have idle workers import these meanwhile. They run at a low priority, so they hold nothing up."""
    for _ in range(min(int(ray.cluster_resources()["CPU"]), _WORKERS_PRELOADED)):
        _load.remote(modules)


@ray.remote(num_cpus=1)
def _load(modules: Sequence[str]) -> None:
    gc.disable()  # Nothing that is loaded here is garbage.
    try:
        for name in modules:
            import_module(name)
        renumber(np.zeros(1, np.int32), 1)  # The first kernel of a process takes half a second to load.
    finally:
        gc.freeze()
        gc.enable()


def _do(task: Task) -> None:
    has_gpu = bool(ray.get_gpu_ids())
    if not has_gpu and any(model.uses_gpu for model in task.models):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray shows every card to a task that it gave none.
    task.run(has_gpu)


@cache
def _remote(has_gpu: bool) -> Any:
    """A process keeps its first GPU, and the memory that it took there, so it serves only one task."""
    return ray.remote(max_calls=1 if has_gpu else 0)(_do)  # To Ray, 0 is no limit.


def run_tasks(tasks: Sequence[Task], settings: Ray, progress: Progress, owns_machine: bool = False) -> None:
    """Whole-log fits go first, being the longest, and the small tasks fill the cores that they leave."""
    gpu_tasks = sum(task.uses_gpu for task in tasks)
    nodes = _nodes_once_able(settings, gpu_tasks > 0)
    n_long = sum(task.is_long for task in tasks)
    n_extra = extra_at_once(n_long, int(nodes[0]["CPU"])) if owns_machine else 0
    pending = []
    try:
        in_order = sorted(tasks, key=lambda task: (not task.is_long, not task.uses_gpu, -task.rows))
        for number, task in enumerate(in_order):
            needs = resources_for(task.uses_gpu, gpu_tasks, settings, nodes)
            if number < n_extra:
                needs["num_cpus"] = 0
            # Only a task whose worker died is retried: an exception would just happen again.
            options = {"max_retries": settings.retries, "name": task.name, **needs}
            if task.own_code is not None:
                # A worker keeps the modules that it has imported, and Ray starts new workers for a new environment.
                options["runtime_env"] = {"env_vars": {"COLDSTART_OWN_CODE": task.own_code}}
            remote = _remote(bool(needs.get("num_gpus")))
            pending += [remote.options(**options | place).remote(task) for place in _places_for(task)]
        while pending:
            progress(max(0, len(tasks) - len(pending)), len(tasks))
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


def _places_for(task: Task) -> list[dict[str, Any]]:
    if not task.on_every_node:
        return [{}]
    working = (node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU"))
    # With no core to wait for, it runs at once on a busy node too.
    return [{"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(one, soft=True)} for one in working]


def extra_at_once(n_fits: int, cores: int) -> int:
    """How many fits to start with no core of their own.

    Five fits on four cores take two turns, the second with three cores idle. All at once, they take a turn and a
    quarter. Each needs its memory, so at most 1.5 fits run for each core.
    """
    left_over = n_fits % cores
    return left_over if n_fits > cores and 2 * left_over <= cores else 0


def resources_for(uses_gpu: bool, gpu_tasks: int, settings: Ray, nodes: list[dict[str, float]]) -> dict[str, Any]:
    """One core; and for a model that can use one, a GPU of its own or a share, if the cluster has any."""
    needs: dict[str, Any] = {"num_cpus": 1}
    if settings.memory_gb_per_fit:
        needs["memory"] = _bytes_per_fit(settings)
    gpus = sum(node.get("GPU", 0) for node in nodes)
    if uses_gpu and (gpus or settings.gpus_per_fit is not None):
        # One fold does not fill a card, so up to four share it.
        share = 1 / min(4, ceil(gpu_tasks / max(gpus, 1)))
        needs["num_gpus"] = int(100 * share) / 100 if settings.gpus_per_fit is None else settings.gpus_per_fit
    return needs


def _nodes_once_able(settings: Ray, uses_gpu: bool) -> list[dict[str, float]]:
    """The live nodes, once one of them could run the most demanding task. Ray itself would wait for ever."""
    gpus = ceil(settings.gpus_per_fit or 0) if uses_gpu else 0
    asked = {"CPU": 1, "GPU": gpus, "memory": _bytes_per_fit(settings)}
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


def _bytes_per_fit(settings: Ray) -> int:
    return int((settings.memory_gb_per_fit or 0) * 2**30)
