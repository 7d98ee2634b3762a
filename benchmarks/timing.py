"""What the benchmarks share: timing a call or a command, and printing a table."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

COLDSTART = (sys.executable, "-m", "coldstart")


def seconds(work: Callable[[], Any], repeats: int = 1) -> float:
    """The median of the repeats."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def command_seconds(*line: Any, status: int = 0, repeats: int = 1) -> float:
    def run() -> None:
        done = subprocess.run(list(map(str, line)), capture_output=True, text=True, check=False)
        if done.returncode != status:
            sys.exit(f"{line} ended with status {done.returncode}:\n{done.stderr[-4000:]}")

    return seconds(run, repeats)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """In Markdown, each row as soon as it is made."""
    print(f"\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(f'{cell:.3g}' if isinstance(cell, float) else str(cell) for cell in row)} |", flush=True)
