"""The Python interface. Each function takes the settings of docs/settings.md as keyword arguments."""

from __future__ import annotations

import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa

from coldstart.configuration.gathering import Raw, gather, nested, settle, without_logs
from coldstart.configuration.registry import build_model
from coldstart.frames import as_file, as_table, is_frame
from coldstart.results import Results
from coldstart.tools import simulation
from kt_core.errors import InputError, SettingsError
from kt_core.settings import DEFAULT_SYSTEM, overlay
from kt_ray.models import checks
from kt_ray.models.base import Model

if TYPE_CHECKING:
    from coldstart.monitoring.compare import Comparison

Path = str | os.PathLike[str]


def run(
    logs: Any = None,
    out: Path | None = None,
    *,
    models: str | Sequence[str] | Mapping[str, str | Model] | None = None,
    config: Path | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Results:
    """Run the whole study. A failed gate raises nothing: see `results.gates["status"]`.

    >>> results = coldstart.run("log.csv", "runs/mine", models=["bkt", "dkvmn"], columns={"student": "user"})

    `logs` is a path, a frame (pandas, polars, Arrow or Spark), a list of paths, or a dict of any of these by system.
    `models` lists names, or maps labels to names or to `Model` objects. With no `out`, a temporary folder is used.
    `config` is a YAML file of settings, and any other keyword is a setting. `overwrite` replaces a run that differs.
    """
    from coldstart.pipeline import commands

    instances = {}
    if isinstance(models, Mapping):
        instances = {label: one for label, one in models.items() if isinstance(one, Model)}
        settings |= {
            label: {"model": one} | settings.get(label, {}) for label, one in models.items() if isinstance(one, str)
        }
    elif models is not None and not all(isinstance(name, str) for name in models):
        raise SettingsError("models: give a Model object a label, as in models={'mine': MyModel(), 'bkt': 'bkt'}.")
    names = models if models is None or isinstance(models, str) else list(models)
    with ExitStack() as cleanup:
        raw = gather(config=os.fspath(config) if config else None, models=names)
        systems = {str(name): {"logs": _as_logs(given, cleanup)} for name, given in _by_system(logs).items()}
        raw = overlay(overlay(without_logs(raw) if systems else raw, _plain(settings)), {"systems": systems})
        raw["out"] = os.fspath(out) if out is not None else raw.get("out") or tempfile.mkdtemp(prefix="coldstart-")
        return commands.run(settle(raw), overwrite, instances)


def _by_system(logs: Any) -> Mapping[Any, Any]:
    if logs is None:
        return {}
    return logs if isinstance(logs, Mapping) else {DEFAULT_SYSTEM: logs}


def _plain(settings: Mapping[str, Any]) -> Raw:
    """Paths and dates as text, and dotted keys as sections."""
    raw: Raw = {}
    for key, value in settings.items():
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        raw = overlay(raw, nested(key, text.isoformat() if hasattr(text, "isoformat") else text))
    return raw


def _as_logs(given: Any, cleanup: ExitStack) -> list[str]:
    if isinstance(given, list | tuple):
        return [log for one in given for log in _as_logs(one, cleanup)]
    if isinstance(given, str | os.PathLike):
        return [os.fspath(given)]
    if hasattr(type(given), "createGlobalTempView"):
        from kt_spark.engine.session import refuse_spark_connect

        refuse_spark_connect()
        view = f"coldstart_{uuid.uuid4().hex}"
        given.createGlobalTempView(view)
        cleanup.callback(given.sparkSession.catalog.dropGlobalTempView, view)
        return [f"table:global_temp.{view}"]
    if is_frame(given):
        return [cleanup.enter_context(as_file(as_table(given)))]
    raise InputError(f"A log is a path, or a frame of pandas, polars, Arrow or Spark, not {type(given).__name__}.")


def load(run: Path) -> Results:
    """Reopen the finished run in this folder. It starts neither Spark nor Ray."""
    return Results.load(run)


def compare_runs(before: Results | Path, after: Results | Path) -> Comparison:
    """What `coldstart compare` shows, as frames."""
    from coldstart.monitoring.compare import compare

    first, second = (one if isinstance(one, Results) else load(one) for one in (before, after))
    return compare(first, second)


@contextmanager
def session(**settings: Any) -> Iterator[None]:
    """Keep one embedded Spark and Ray up for all the runs in this block, which then skip their start-up."""
    from coldstart.engines import Engines

    settled = settle(_plain(settings))
    if settled.ray.uses_jobs_api:
        raise SettingsError("ray.address: a session cannot keep Ray's Jobs API open. Give that address to each run.")
    with Engines(settled) as engines:
        engines.start_ray_meanwhile()
        engines.spark()
        engines.ray()
        yield


def simulate(students: int = 1000, skills: int = 20, responses: int | None = None, seed: int = 0) -> pd.DataFrame:
    """A simulated plain log. `responses` is the total, by default 60 a student."""
    return pa.concat_tables(simulation.simulate(students, skills, responses, seed)).to_pandas()


def model(name: str, **settings: Any) -> Model:
    """A built-in or installed model, or `package.module:Class`, with these settings."""
    return build_model(name, settings)


def check_model(model: Model | str) -> list[str]:
    """Run the no-leak suite. Returns the checks passed, or raises at the first that fails."""
    return checks.check_model(build_model(model, {}) if isinstance(model, str) else model)
