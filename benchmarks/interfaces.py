"""Seconds for every command, model and format, on a small and a large simulated log. Prints Markdown tables.

python -m benchmarks.interfaces [commands] [studies] [models] [formats] [--sizes 50000 1000000]
"""

import argparse
import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from threadpoolctl import threadpool_limits

import coldstart
from benchmarks.exports import EXPORTS
from benchmarks.timing import COLDSTART, command_seconds, print_table, seconds
from coldstart.configuration.gathering import settle
from coldstart.pipeline.commands import run_prepare

JOBS = Path(__file__).parents[1] / "jobs"
SKILLS, SEED, RESPONSES_EACH = 60, 11, 150
CLASSIC = ("skill-mean", "pfa", "bkt", "bkt-prior", "bkt-items", "afm", "das3h")
MODELS = (*CLASSIC, "elo", "best-lr", "boost", "dkvmn", "dkt", "simplekt")


def simulated(responses: int) -> pd.DataFrame:
    return coldstart.simulate(responses // RESPONSES_EACH, SKILLS, responses, SEED)


def submitted_seconds(job: str, *arguments: Any) -> float:
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    submit = (Path(sysconfig.get_path("scripts"), "spark-submit"), "--conf", "spark.ui.enabled=false")
    return command_seconds(*submit, JOBS / f"{job}.py", *arguments)


def commands(responses: int, folder: Path) -> dict[str, float]:
    log, run, other = folder / "log.parquet", folder / "runs/one", folder / "runs/other"
    sizes = ("--students", responses // RESPONSES_EACH, "--skills", SKILLS, "--responses", responses, "--seed", SEED)
    lines: dict[str, tuple[Any, ...]] = {
        "simulate": (*sizes, "--out", log),
        "inspect": (log,),
        "prepare": (log, "--out", run, "--models", "bkt,pfa", "--overwrite"),
        "fit": (run,),
        "evaluate": (run,),
        "report": (run,),
        "run": (log, "--out", other, "--models", "bkt,pfa", "--overwrite"),
        "compare": (run, other),
        "history": (run.parent,),
        "mastery": (run, "--model", "bkt", "--out", folder / "mastery.parquet"),
        "check-model": ("bkt",),
        "status": (run,),
    }
    found = {f"`coldstart {name}`": command_seconds(*COLDSTART, name, *line) for name, line in lines.items()}
    for name in ("prepare", "fit", "evaluate", "run"):
        found[f"`spark-submit jobs/{name}.py`"] = submitted_seconds(name, *lines[name])
    study = partial(coldstart.run, pd.read_parquet(log), run, models="bkt,pfa", overwrite=True)
    found["`coldstart.run`, on a frame"] = seconds(study)
    with coldstart.session():
        study()
        found["`coldstart.run`, again in a session"] = seconds(study)
        found["`coldstart.compare_runs`, in a session"] = seconds(lambda: coldstart.compare_runs(run, other))
    found["`coldstart forget`"] = command_seconds(*COLDSTART, "forget", other, "--student", 1)
    return found


def studies(responses: int, folder: Path) -> dict[str, float]:
    """A run with each design, through each interface."""
    frame, log = simulated(responses), str(folder / "log.parquet")
    frame.assign(school=frame["student_id"] % 40).to_parquet(log)
    date, first = frame["timestamp"].quantile(0.8).date().isoformat(), str(folder / "first")
    designs: dict[str, dict[str, Any]] = {
        "plain": {},
        "split by school": {"split": "column:school"},
        "split by time": {"split": f"time:{date}"},
        "two repeats and two sizes": {"repeats": 2, "training_students": "10,100"},
        "skills held out": {"hold_out": "skills"},
        "a night, with a baseline": {"models_from": first, "baseline": first, "since": date},
    }
    designs = {name: own | {"models": "bkt,elo", "figure_formats": []} for name, own in designs.items()}
    found, out = {}, folder / "run"
    with coldstart.session():
        coldstart.run(log, first, **designs["plain"])
        for name, own in designs.items():
            found[f"{name}, in a session"] = seconds(partial(coldstart.run, log, out, overwrite=True, **own))
    for name, own in designs.items():
        line = (log, "--out", out, "--overwrite", *(f"--set={key}={value}" for key, value in own.items()))
        found[f"{name}, by the command"] = command_seconds(*COLDSTART, "run", *line)
        found[f"{name}, by spark-submit"] = submitted_seconds("run", *line)
    return dict(sorted(found.items()))


def models(responses: int, _: Path) -> dict[str, float]:
    """One fold on one core: fitting to four fifths of the students, and predicting the rest."""
    import torch

    log = simulated(responses)
    is_test = log["student_id"] % 5 == 0

    def one_fold(name: str) -> None:
        coldstart.fit(name, log[~is_test]).predict(log[is_test])

    torch.set_num_threads(1)
    for name in MODELS:  # Loads its libraries and kernels.
        coldstart.fit(name, log[:300])
    with threadpool_limits(1):
        return {f"`{name}`": seconds(partial(one_fold, name)) for name in MODELS}


def formats(responses: int, folder: Path) -> dict[str, float]:
    """The prepare stage, with Spark already up."""
    log = simulated(responses)
    found: dict[str, float] = {}
    with coldstart.session():
        for name, export in EXPORTS.items():
            (folder / "log").mkdir()
            own = export(log, folder / "log") or {}
            settings = settle({"logs": str(folder / "log"), "out": str(folder / "run"), **own})
            if not found:  # Starts Spark's workers.
                run_prepare(settings)
            found[name] = seconds(partial(run_prepare, settings, overwrite=True))
            shutil.rmtree(folder / "log")
    return found


def main() -> None:
    parts = {part.__name__: part for part in (commands, studies, models, formats)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--sizes", type=int, nargs="+", default=[50_000, 1_000_000])
    arguments = parser.parse_args()

    def columns(part: str) -> Iterator[dict[str, float]]:
        for size in arguments.sizes:
            with tempfile.TemporaryDirectory() as folder:
                yield parts[part](size, Path(folder))

    for part in arguments.parts:
        rows = pd.DataFrame(columns(part)).T.itertuples()
        print_table([part.title(), *(f"{size:,} responses" for size in arguments.sizes)], rows)


if __name__ == "__main__":
    main()
