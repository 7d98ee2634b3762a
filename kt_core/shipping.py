"""Getting this code to the executors and workers of a cluster."""

import shutil
from collections.abc import Sequence
from importlib.resources import as_file, files
from pathlib import Path


def copy_packages(names: Sequence[str], folder: Path) -> list[Path]:
    """Copy packages' sources into `folder`, from wherever they were imported, a zip included."""
    for name in names:
        with as_file(files(name)) as source:
            shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    return [folder / name for name in names]
