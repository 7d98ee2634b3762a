"""Progress on standard error and results on standard output. Without a terminal, plain lines."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from kt_core.progress import Progress
from kt_core.secrets import redact

if TYPE_CHECKING:
    import pandas as pd

_SECONDS_BETWEEN_LINES = 15
_NEVER_WRAP = 1_000_000


def printable(text: str) -> str:
    """With no credentials, and no control characters from a log that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], redact(text))


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def show(text: str = "") -> None:
    print(printable(text), flush=True)


def show_table(title: str, frame: pd.DataFrame, digits: int = 3) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    def cell(value: Any) -> str:
        if value is None:
            return "-"
        return f"{value:.{digits}f}" if isinstance(value, float) else printable(" ".join(str(value).split()))

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for name, kind in frame.dtypes.items():
        table.add_column(cell(name), justify="right" if kind.kind in "iuf" else "left")
    for row in frame.astype(object).where(frame.notna(), None).to_numpy():
        table.add_row(*map(cell, row))
    show(f"\n{title}")
    # A skill's name is never markup, and a row is never wrapped: the output is often a log that will be searched.
    Console(markup=False, emoji=False, highlight=False, width=_NEVER_WRAP).print(table)


@contextmanager
def stage(name: str, timings: dict[str, float] | None = None) -> Iterator[Progress]:
    """Announce a stage, and add its seconds to `timings`."""
    started = time.perf_counter()
    with _bar(name) if sys.stderr.isatty() else _lines(name) as progress:
        yield progress
    seconds = time.perf_counter() - started
    if timings is not None:
        timings[name] = round(seconds, 2)
    say(f"{name}: done in {seconds:.1f} s")


@contextmanager
def _lines(name: str) -> Iterator[Progress]:
    say(f"{name}: started")
    last_line = time.monotonic()

    def progress(done: int, total: int) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(f"{name}: {done} of {total} tasks")

    yield progress


@contextmanager
def _bar(name: str) -> Iterator[Progress]:
    from rich import progress as bars
    from rich.console import Console

    columns = (bars.TextColumn(name), bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn())
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(name, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
