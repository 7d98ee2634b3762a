"""Starting Ray on this machine alone, or joining a cluster, and asking what it can give."""

from __future__ import annotations

import os
import secrets
import site
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
_OBJECT_STORE_BYTES = 256 << 20  # Tasks exchange files, not objects.
_token = secrets.token_hex(32)  # One per process: Ray keeps the first that it reads.
_imported_for_loopback = False


def is_given() -> bool:
    """Whether the caller has started Ray. It is then theirs to stop."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def loopback_only(scratch: Path) -> Iterator[dict[str, Any]]:
    """Within this block Ray may be imported and started. Yields the runtime environment for its workers."""
    global _imported_for_loopback
    if "ray" in sys.modules and not _imported_for_loopback:
        raise SetupError(
            "Ray was imported before coldstart could confine it to this machine. "
            "Call ray.init() yourself first, or do not import ray."
        )
    _imported_for_loopback = True
    os.environ.update(_LOOPBACK_ONLY, RAY_AUTH_TOKEN=_token)
    # With this file in HOME, Ray's API server does not ask cloud metadata addresses where it is running.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    workers = {"env_vars": {"HOME": str(Path.home())}}
    with _environment({"PYTHONUSERBASE": site.getuserbase(), "HOME": str(scratch)}):
        yield workers


def start_embedded(settings: Ray, scratch: Path) -> None:
    """Call this on a thread that outlives the work: Ray's processes die with it."""
    # Workers then find whatever the caller can, such as a model in the folder of their script.
    with (
        loopback_only(scratch) as workers,
        _environment({"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}),
    ):
        import ray

        ray.init(
            address="local",
            num_cpus=settings.cpus,
            include_dashboard=False,
            resources={"TPU": 0},  # Or Ray asks a metadata address about TPUs.
            runtime_env=workers,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level="ERROR",
            log_to_driver=False,
            _temp_dir=str(scratch),
        )


def join(address: str, packages: list[Path]) -> None:
    import ray

    try:
        ray.init(address=address, runtime_env={"py_modules": list(map(str, packages))}, logging_level="ERROR")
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
