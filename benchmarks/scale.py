"""Seconds and peak memory of each stage on simulated logs. Prints a Markdown table.

    python -m benchmarks.scale 1 10 100 [--models bkt,pfa] [--shape skewed]

Sizes are millions of responses. Memory is the proportional set size of the whole process tree.
"""

import argparse
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.timing import COLDSTART
from coldstart.tools import simulation

SHAPES = ("plain", "skewed", "files")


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


def write_log(folder: Path, responses: int, shape: str) -> None:
    """`skewed`: one skill has 80% of the rows, 20,000 skills have the rest, and one student has 50,000 responses.
    `files`: 200,000 CSV files."""
    pieces = simulation.simulate(responses // 100, 20_000 if shape == "skewed" else 100, responses)
    if shape == "files":
        whole = pa.concat_tables(pieces)
        folder.mkdir(parents=True)
        for number, batch in enumerate(whole.to_batches(responses // 200_000)):
            pyarrow.csv.write_csv(batch, folder / f"{number}.csv")
        return
    rng = np.random.default_rng(0)

    def skewed(number: int, piece: pa.Table) -> pa.Table:
        frame = piece.to_pandas()
        frame.loc[rng.random(len(frame)) < 0.8, "skill"] = "the big one"
        if number == 0:
            frame.loc[:49_999, ["student_id", "order"]] = np.column_stack([np.zeros(50_000, int), np.arange(50_000)])
        return pa.Table.from_pandas(frame)

    simulation.write_simulated(
        (skewed(*one) for one in enumerate(pieces)) if shape == "skewed" else pieces, str(folder)
    )


def night(log: Path, run: Path) -> str:
    """Scoring every student with frozen models, against scoring the last 1% to have been active."""
    last = pq.read_table(log, columns=["student_id", "timestamp"]).to_pandas().groupby("student_id")["timestamp"].max()
    frozen = ("run", log, "--models-from", run, "--out", run.with_name("night"), "--overwrite")
    everyone, few = measured(*frozen)[0], measured(*frozen, "--since", last.quantile(0.99).isoformat())[0]
    return f"Scoring all students: {everyone:.0f} s. Scoring 1% of them: {few:.0f} s ({few / everyone:.0%})."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", type=int, nargs="+")
    parser.add_argument("--models", default="bkt,pfa")
    parser.add_argument("--shape", choices=SHAPES, default="plain")
    parser.add_argument("--folder", type=Path, default=Path("runs/scale"))
    parser.add_argument("--night", action="store_true", help="Then time frozen scoring on the last log.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    log, run = arguments.folder / "log", arguments.folder / "run"
    print("| Responses | prepare | fit | evaluate | report | In all |\n|--:|--:|--:|--:|--:|--:|")
    for millions in arguments.millions:
        for folder in (log, run):
            shutil.rmtree(folder, ignore_errors=True)
        write_log(log, millions * 1_000_000, arguments.shape)
        stages = [
            measured(
                "prepare", log, "--out", run, "--models", arguments.models, *(f"--set={one}" for one in arguments.set)
            )
        ]
        stages += [measured(stage, run) for stage in ("fit", "evaluate", "report")]
        cells = " | ".join(f"{seconds:.0f} s, {peak:.1f} GB" for seconds, peak in stages)
        print(f"| {millions} million | {cells} | {sum(seconds for seconds, _ in stages):.0f} s |", flush=True)
    if arguments.night:
        print(night(log, run))


if __name__ == "__main__":
    main()
