"""Us and the peers, one after the other, on the same folds and cores. Prints a Markdown table.

    python -m benchmarks.speed LOG [--folder runs/benchmark]

The peers are installed from PyPI into that folder.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

import coldstart
from benchmarks.peer_environments import peer, pybkt_python, write_responses
from benchmarks.timing import COLDSTART, command_seconds, print_table, seconds
from kt_core.machine import cores
from kt_ray.models.base import split_off_validation
from kt_ray.models.fitted import fit, fitting_units
from kt_ray.models.histories import Histories
from kt_ray.models.neural import training
from kt_ray.models.neural.dkvmn import DKVMN
from kt_ray.models.tabular import sorted_histories

PYKT_RATES = (0.001, 0.003, 0.01, 0.03)


def per_skill_fits(responses: pd.DataFrame, model: coldstart.Model, from_table: bool) -> tuple[float, float]:
    """The seconds for all skills and folds, and the AUC. With `from_table`, making the histories is timed too."""
    table = pa.Table.from_pandas(responses[["student", "position", "skill", "correct"]])
    rng, folds = np.random.default_rng(0), responses["fold"].to_numpy()
    n_folds = folds.max() + 1

    def split() -> tuple[Histories, Any, list[tuple[Histories, Any]]]:
        histories, rows = sorted_histories(table, per_skill=True)
        fold = folds[rows[histories.offsets[:-1]]]
        sides = [
            (own[fold[own] != k], own[fold[own] == k])
            for _, own in fitting_units(histories, model)
            for k in range(n_folds)
        ]
        return histories, rows, [(histories.select(train), test) for train, test in sides if train.size]

    histories, rows, sets = split()
    p = np.full(len(table), np.nan)
    for train, test in sets:
        p[rows[histories.rows_of(test)[0]]] = model.predict(model.fit(train, rng), histories.select(test)).p
    took = seconds(lambda: [model.fit(train, rng) for train, _ in (split()[2] if from_table else sets)], 15)
    return took, roc_auc_score(responses["correct"][np.isfinite(p)], p[np.isfinite(p)])


def dkvmn_epoch(responses: pd.DataFrame) -> float:
    model, rng = DKVMN(), np.random.default_rng(0)
    train = sorted_histories(pa.Table.from_pandas(responses.query("fold != 0")), per_skill=False)[0]
    chunks = split_off_validation(train, model.validation_share, rng)[0].chunks(model.chunk)
    network = model.network(chunks.skills.size, 0)
    optimizer = training.Optimizer(model, network)
    return seconds(lambda: training.run_epoch(model, network, optimizer, chunks, 0, rng), 15)


def dkvmn_until(responses: pd.DataFrame, auc: float) -> tuple[float, float]:
    """The seconds and AUC of the shortest fit that reaches this AUC on fold 0; or of a whole fit, if none does."""
    sides = (responses.query("fold != 0"), responses.query("fold == 0"))
    train, test = (sorted_histories(pa.Table.from_pandas(rows), per_skill=False)[0] for rows in sides)
    for epochs in (1, 2, 3, 4, 6, 8, DKVMN.epochs):
        started = time.perf_counter()
        fitted = fit(DKVMN(epochs=epochs), train, np.random.default_rng(0))
        took, reached = time.perf_counter() - started, roc_auc_score(test.correct, fitted.predict(test).p)
        if reached >= auc:
            break
    return took, reached


def comparisons(log: str, folder: Path) -> Iterator[tuple[str, str, float, float, str]]:
    """The work, the peer, our seconds and theirs, and the accuracy of both."""
    run = (*COLDSTART, "run", log, "--out", folder / "study", "--overwrite")
    command_seconds(*COLDSTART, "warm-up")
    light = command_seconds(*run, "--models", "bkt,pfa", repeats=3)
    only_bkt = command_seconds(*run, "--models", "bkt", repeats=3)
    whole = command_seconds(*run)
    study = coldstart.load(folder / "study")
    print(
        f"The whole study: {whole:.1f} s {study.manifest['timings']}. BKT and PFA alone: {light:.1f} s.",
        file=sys.stderr,
    )
    for line, status in (("--help", 0), ("run log --set fodls=3", 2), ("run log --set bkt.guess=2", 2)):
        print(f"{line}: {command_seconds(*COLDSTART, *line.split(), status=status, repeats=5):.2f} s.", file=sys.stderr)

    responses = study.responses
    write_responses(responses, folder)
    theirs = {work: peer(folder, work) for work in ("bkt", "pfa", "padded", "sorted")}
    other, auc = theirs["bkt"]["seconds"], theirs["bkt"]["auc"]
    # pyBKT's `fit` starts from a table too. It has no limits on guess and slip; by default we keep the paper's.
    for label, limits in (("", {}), (", no limits", dict.fromkeys(["guess", "slip"], (0.01, 0.99)))):
        own, own_auc = per_skill_fits(responses, coldstart.model("bkt", **limits), from_table=True)
        yield f"BKT, all skills and folds{label}", "pyBKT", own, other, f"{own_auc:.4f} / {auc:.4f}"
    other = seconds(lambda: peer(folder, "crossvalidate", on_one_core=False))
    yield "BKT from file to scores, with start-up", "pyBKT's `crossvalidate`", only_bkt, other, "-"
    other, auc = theirs["pfa"]["seconds"], theirs["pfa"]["auc"]
    own, own_auc = per_skill_fits(responses, coldstart.model("pfa"), from_table=False)
    yield "PFA, all skills and folds", "scikit-learn", own, other, f"{own_auc:.4f} / {auc:.4f}"

    with ThreadPoolExecutor(cores()) as threads:
        curves = dict(zip(PYKT_RATES, threads.map(partial(peer, folder, "to its stop"), PYKT_RATES), strict=True))
    print(f"pyKT by learning rate: {curves}", file=sys.stderr)
    curve = max(curves.values(), key=lambda one: max(one["validation"]))
    best = int(np.argmax(curve["validation"]))
    auc, own = curve["auc"][best], dkvmn_epoch(responses)
    yield "DKVMN epoch", "pyKT as it pads", own, min(theirs["padded"]["epoch_seconds"]), "-"
    yield "DKVMN epoch", "pyKT, sorted by length", own, min(theirs["sorted"]["epoch_seconds"]), "-"
    # Those fits ran side by side, which slows each of them, and ours run alone.
    alone = np.array(curve["seconds"]) * min(
        1, min(theirs["sorted"]["epoch_seconds"]) / np.median(curve["epoch_seconds"])
    )
    own, own_auc = dkvmn_until(responses, auc)
    yield "DKVMN, to pyKT's best AUC", "pyKT, sorted", own, alone[best], f"{own_auc:.4f} / {auc:.4f}"
    own, own_auc = dkvmn_until(responses, 1)
    yield "DKVMN, each to its early stop", "pyKT, sorted", own, alone[-1], f"{own_auc:.4f} / {auc:.4f}"

    # pyKT's one fold stands for all five. The peers are granted every core, with no start-up.
    scripted = (theirs["bkt"]["seconds"] + theirs["pfa"]["seconds"] + 5 * alone[-1]) / cores()
    yield "The default study", "the three, sorted", whole, scripted, "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log")
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmark"))
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    pybkt_python(folder)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        rows = (
            (work, against, own, f"{other:.4g}", f"{other / own:.1f}x", accuracy)
            for work, against, own, other, accuracy in comparisons(arguments.log, folder)
        )
        print_table(["Work", "Against", "Ours, s", "Theirs, s", "Ratio", "AUC, ours / theirs"], rows)


if __name__ == "__main__":
    main()
