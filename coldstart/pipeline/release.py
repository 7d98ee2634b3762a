"""Which code is running. No stage reuses what other code made, since any upgrade may have changed a result."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from functools import cache
from importlib.metadata import distributions
from importlib.resources import files
from importlib.resources.abc import Traversable

import coldstart
from kt_core.manifest import digest

_PACKAGES = ("coldstart", "kt_core", "kt_ray", "kt_spark")
_ENGINES = ("pyspark", "ray")
_ARITHMETIC = ("torch", "numba", "numpy", "scipy", "pandas", "pyarrow", "lightgbm")


def versions() -> dict[str, str]:
    return {"coldstart": coldstart.__version__, "python": platform.python_version(), **_installed()}


def release_digest() -> str:
    """Of this project's source, and of the versions of the libraries that do its arithmetic."""
    libraries = [version for name, version in _installed().items() if name in _ARITHMETIC]
    return digest([coldstart.__version__, _source_digest(), libraries])


@cache
def _installed() -> dict[str, str]:
    return {name: found.version for name in (*_ENGINES, *_ARITHMETIC) for found in distributions(name=name)}


@cache
def _source_digest() -> str:
    return digest([list(_sources(files(package))) for package in _PACKAGES])


def _sources(folder: Traversable) -> Iterator[str]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir() and entry.name != "__pycache__":
            yield from _sources(entry)
        elif entry.name.endswith((".py", ".html", ".js", ".css")):
            yield entry.read_text(encoding="utf-8")
