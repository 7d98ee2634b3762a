"""Milliseconds for one student's next answer: 200 responses in, and 20 candidates out. Prints a Markdown table.

python -m benchmarks.serving LOG [--folder runs/benchmark]
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import coldstart
from benchmarks.peer_environments import peer, write_responses
from benchmarks.timing import print_table, seconds

MODELS, RESPONSES, CANDIDATES = ("bkt", "elo", "boost", "dkvmn"), 200, 20


def rows(log: str, folder: Path) -> Iterator[tuple[Any, ...]]:
    run = coldstart.run(log, folder / "serving", models=MODELS, dkvmn={"epochs": 1})
    responses = run.responses.rename(columns={"student": "student_id", "item": "item_id", "position": "order"})
    student = responses.loc[responses["order"] == RESPONSES, "student_id"].iloc[0]
    history = responses.loc[responses["student_id"] == student, ["student_id", "order", "skill", "item_id", "correct"]]
    history = history[history["order"] <= RESPONSES]
    candidates = responses.drop_duplicates("skill").head(CANDIDATES)[["skill", "item_id"]]
    with_duplicate = pd.concat([history, history.head(1)])
    for name in MODELS:
        model = run.model(name)
        calls = (partial(model.next, own, candidates) for own in (history, with_duplicate))
        yield f"`{name}`", *(1000 * seconds(call, repeats) for call, repeats in zip(calls, (300, 20), strict=True))
    write_responses(run.responses, folder)
    yield "pyBKT's `Roster`", 1000 * peer(folder, "roster")["seconds"], np.nan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log")
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmark"))
    arguments = parser.parse_args()
    print_table(["Model", "A tidy history, ms", "An untidy one, ms"], rows(arguments.log, arguments.folder.absolute()))


if __name__ == "__main__":
    main()
