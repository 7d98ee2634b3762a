"""Judge knowledge-tracing models by practice opportunity.

>>> results = coldstart.run("log.csv", "runs/mine")   # The whole study.
>>> results.findings
>>> results = coldstart.load("runs/mine")             # Later, in another notebook.

`results.model(name)` gives a model to put to work, which `load_model` reads back once it is saved.
`fit` tries one model on one frame, `simulate` makes a log to practise on, and `compare_runs` sets two runs side by
side. For a model of your own, subclass `Model` or `TorchModel`, and try it with `check_model`.
docs/python.md has the reference.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coldstart.api import check_model, compare_runs, load, model, run, session, simulate
    from coldstart.fit_frame import fit
    from coldstart.results import Results
    from coldstart.serving.fitted_model import load_model
    from kt_core.errors import ColdstartError
    from kt_ray.models.base import Model, Prediction, Weights
    from kt_ray.models.histories import Histories
    from kt_ray.models.neural.padding import Batch
    from kt_ray.models.neural.torch_model import TorchModel

__version__ = "0.2.0"
__all__ = [
    "Batch",
    "ColdstartError",
    "Histories",
    "Model",
    "Prediction",
    "Results",
    "TorchModel",
    "Weights",
    "check_model",
    "compare_runs",
    "fit",
    "load",
    "load_model",
    "model",
    "run",
    "session",
    "simulate",
]

_HOMES = {
    "ColdstartError": "kt_core.errors",
    "Histories": "kt_ray.models.histories",
    "Results": "coldstart.results",
    "Batch": "kt_ray.models.neural.padding",
    "TorchModel": "kt_ray.models.neural.torch_model",
    "load_model": "coldstart.serving.fitted_model",
    "fit": "coldstart.fit_frame",
    **dict.fromkeys(["Model", "Prediction", "Weights"], "kt_ray.models.base"),
}


def __getattr__(name: str) -> Any:
    """Each name is imported when first used, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'coldstart' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "coldstart.api")), name)


def __dir__() -> list[str]:
    """What tab completion and `help` offer."""
    return [*__all__, "__version__"]
