"""Starting Ray on this machine alone, or joining a cluster, and asking what it can give."""

from __future__ import annotations

import logging
import os
import secrets
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

from kt_core import machine
from kt_core.errors import SetupError
from kt_core.secrets import redact
from kt_core.settings import Ray

# Ray reads these once, when it is imported. Without the first it opens a socket toward a public address to
# learn its own, and listens on every interface.
_LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_AUTH_MODE": "token",
    "RAY_task_oom_retries": "1",
}
# Some of those are Ray internals, so these are the versions on which they have been traced.
EMBEDDABLE = ("2.58", "2.59", "2.60", "2.61")
_OBJECT_STORE_BYTES = 256 << 20  # Tasks exchange files, not objects.
_token = secrets.token_hex(32)  # One per process: Ray keeps the first that it reads.
_imported_for_loopback = False


def is_given() -> bool:
    """Whether the caller has started Ray. It is then theirs to stop."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def is_embedded() -> bool:
    """Whether Ray, if it runs in this process, was confined to this machine."""
    return _imported_for_loopback


def confine_to_loopback() -> None:
    """Must come before Ray is imported."""
    global _imported_for_loopback
    if (installed := version("ray")).rpartition(".")[0] not in EMBEDDABLE:
        raise SetupError(
            f"Ray {installed} cannot be embedded: the switches that keep it on this machine are known only for "
            f"{', '.join(EMBEDDABLE)}. Run pip install 'ray=={EMBEDDABLE[-1]}.*', or give a cluster as ray.address."
        )
    if "ray" in sys.modules and not _imported_for_loopback:
        raise SetupError(
            "Ray was imported before coldstart could confine it to this machine. "
            "Call ray.init() yourself first, or do not import ray."
        )
    _imported_for_loopback = True
    os.environ.update(_LOOPBACK_ONLY, RAY_AUTH_TOKEN=_token)


def start_embedded(settings: Ray, scratch: Path) -> None:
    """Call this on a thread that outlives the work: Ray's processes die with it."""
    confine_to_loopback()
    import ray
    from ray._private.node import Node

    # The API server asks cloud metadata addresses where it is running, even with the dashboard off. The two
    # monitors only cost start-up time. Ray has no switch for any of them.
    unwanted: dict[str, Any] = dict.fromkeys(
        ("start_api_server", "start_monitor", "start_log_monitor"), lambda *_, **__: None
    )
    # With ray[default] installed, each node's agent would spend a second on loading what only the dashboard uses.
    without_extras = mock.patch("ray._private.utils.get_dashboard_dependency_error", ImportError)
    # Workers then find whatever the caller can, such as a model in the folder of their script.
    own_path = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    try:
        with mock.patch.multiple(Node, **unwanted), without_extras:
            ray.init(
                address="local",
                num_cpus=settings.cpus or machine.cores(),
                include_dashboard=False,
                resources={"TPU": 0},  # Or Ray asks a metadata address about TPUs.
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                log_to_driver=False,
                _temp_dir=str(scratch),
            )
    finally:  # Only this one is put back: other threads are changing the environment too.
        del os.environ["PYTHONPATH"]
        os.environ.update({"PYTHONPATH": own_path} if own_path else {})


def join(address: str, packages: list[Path]) -> None:
    import ray

    try:
        ray.init(address=address, runtime_env={"py_modules": list(map(str, packages))}, logging_level=logging.ERROR)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise unreachable(address, error) from None


def unreachable(address: str, error: Exception) -> SetupError:
    return SetupError(
        redact(
            f"Cannot use the Ray cluster at {address}: {error}\nCheck ray.address, RAY_AUTH_MODE and RAY_AUTH_TOKEN."
        )
    )


def stop() -> None:
    if "ray" in sys.modules:
        sys.modules["ray"].shutdown()
