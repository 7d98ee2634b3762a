"""Getting this code to the executors and workers of a cluster."""

import inspect
import shutil
from collections.abc import Sequence
from importlib import import_module
from importlib.resources import as_file, files
from pathlib import Path


def copy_packages(names: Sequence[str], folder: Path) -> list[Path]:
    """Copy the sources of packages or lone modules into `folder`, from a zip if that is where they are."""
    copies = []
    for name in names:
        module = import_module(name)
        if hasattr(module, "__path__"):
            with as_file(files(name)) as source:
                copies.append(shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("__pycache__")))
        else:
            copies.append(folder / f"{name}.py")
            copies[-1].write_text(inspect.getsource(module), encoding="utf-8")
    return copies
