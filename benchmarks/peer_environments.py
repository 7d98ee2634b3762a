"""Installing the peers, and running `peers.py` with them. pyBKT needs a C++ compiler."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import pandas as pd

# pyBKT works only with NumPy 1, which has no build for a newer Python than 3.12.
_PYTHON_OF_PYBKT = os.environ.get("PYBKT_PYTHON", "python3.11")
_PACKAGES_OF_PYBKT = [
    ["numpy<2", "scikit-learn==1.5.*", "pandas<3", "requests", "setuptools<80", "wheel"],
    ["--no-build-isolation", "--no-deps", "--no-binary", "pyBKT", "pyBKT"],
]
_WORK_OF_PYBKT = ("bkt", "crossvalidate", "roster")
_ONE_CORE = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def pybkt_python(folder: Path) -> Path:
    python, done = folder / "pybkt/bin/python", folder / "pybkt/installed"
    if not done.exists():
        if shutil.which(_PYTHON_OF_PYBKT) is None:
            sys.exit("pyBKT needs Python 3.11 or 3.12. Name one in PYBKT_PYTHON.")
        subprocess.run([_PYTHON_OF_PYBKT, "-m", "venv", folder / "pybkt"], check=True)
        for packages in _PACKAGES_OF_PYBKT:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        done.touch()
    return python


def peer(folder: Path, work: str, *arguments: Any, on_one_core: bool = True) -> dict[str, Any]:
    """pyKT runs on our own PyTorch."""
    if not (folder / "pykt").exists():
        install = ["pip", "install", "--quiet", "--no-deps", "--target", str(folder / "pykt"), "pykt-toolkit"]
        subprocess.run([sys.executable, "-m", *install], check=True)
    python = pybkt_python(folder) if work in _WORK_OF_PYBKT else sys.executable
    line = list(map(str, [python, Path(__file__).with_name("peers.py"), work, folder / "responses.csv", *arguments]))
    environment = {"PYTHONPATH": str(folder / "pykt")} | (_ONE_CORE if on_one_core else {})
    done = subprocess.run(line, env=os.environ | environment, check=True, stdout=subprocess.PIPE, text=True)
    return dict(json.loads(done.stdout.splitlines()[-1]))


def write_responses(responses: pd.DataFrame, folder: Path) -> None:
    """For the peers: in order, with students and skills as numbers, and with our folds."""
    in_order = responses.sort_values(["student", "position"])
    coded = in_order.assign(**{name: pd.factorize(in_order[name])[0] for name in ("skill", "student")})
    columns = ["student", "skill", "position", "opportunity", "correct", "fold"]
    coded[columns].to_csv(folder / "responses.csv", index=False)
