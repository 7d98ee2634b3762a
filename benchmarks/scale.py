"""Seconds and peak memory of a whole run on simulated logs, and how far more cores could speed it up.

    python -m benchmarks.scale 1 10 100 [--models bkt,pfa] [--shape skewed]

Sizes are millions of responses. Memory is the proportional set size of the whole process tree.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq

import coldstart
from benchmarks.chain import Steps
from benchmarks.simulated import SHAPES, write_log
from benchmarks.timing import COLDSTART, print_table
from kt_core.machine import cores

STAGES = ("prepare", "fit", "evaluate", "report")
HEADER = ("Millions", *STAGES, "In all", "GB", "Tasks", "Serial", "Chain", "Longest fit", "Longest predict", "64 cores")


def measured(*arguments: Any) -> tuple[float, float]:
    """The seconds and peak gigabytes of a command."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([*COLDSTART, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while True:
        with suppress(psutil.Error):
            peak = max(peak, sum(one.memory_full_info().pss for one in (process, *process.children(recursive=True))))
        with suppress(psutil.TimeoutExpired):
            if process.wait(1):
                sys.exit(f"{arguments} failed")
            return time.perf_counter() - started, peak / 1e9


def night(log: Path, run: Path) -> str:
    """Scoring every student with frozen models, against scoring the last 1% to have been active."""
    last = pq.read_table(log, columns=["student_id", "timestamp"]).to_pandas().groupby("student_id")["timestamp"].max()
    frozen = ("run", log, "--models-from", run, "--out", run.with_name("night"), "--overwrite")
    everyone, few = measured(*frozen)[0], measured(*frozen, "--since", last.quantile(0.99).isoformat())[0]
    return f"Scoring all students: {everyone:.0f} s. Scoring 1% of them: {few:.0f} s ({few / everyone:.0%})."


def row(millions: float, arguments: argparse.Namespace) -> list[Any]:
    log, run, events, config = (arguments.folder.absolute() / name for name in ("log", "run", "events", "spark.yaml"))
    for folder in (log, run, events):
        shutil.rmtree(folder, ignore_errors=True)
    write_log(log, round(millions * 1_000_000), arguments.shape)
    events.mkdir()
    logging = {"enabled": "true", "dir": events.as_uri(), "compress": "false", "rolling.enabled": "false"}
    config.write_text(json.dumps({"spark": {"config": {f"spark.eventLog.{key}": logging[key] for key in logging}}}))
    settings = [f"--set={one}" for one in (*SHAPES[arguments.shape], *arguments.set)]
    seconds, peak = measured("run", log, "--out", run, "--models", arguments.models, "--config", config, *settings)
    manifest = coldstart.load(run).ledger
    steps = Steps.of(manifest, next(events.glob("local-*")), seconds, cores())
    fits, predicts = steps.tasks["fit"], steps.tasks["predict"]
    longest = [max(fits), f"{max(predicts):.2g} ({max(predicts) / sum(predicts):.1%})"]
    shared = [round(steps.work), steps.serial, steps.seconds_on(math.inf), *longest, steps.seconds_on(64)]
    return [millions, *(manifest.timings[stage] for stage in STAGES), seconds, peak, *shared]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", type=float, nargs="+")
    parser.add_argument("--models", default="bkt,pfa")
    parser.add_argument("--shape", choices=SHAPES, default="plain")
    parser.add_argument("--folder", type=Path, default=Path("runs/scale"))
    parser.add_argument("--night", action="store_true", help="Then time frozen scoring on the last log.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    print_table(HEADER, (row(millions, arguments) for millions in arguments.millions))
    if arguments.night:
        print(night(arguments.folder / "log", arguments.folder / "run"))


if __name__ == "__main__":
    main()
