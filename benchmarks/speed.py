"""Us and the peers, one after the other, on the same folds and cores. Prints a Markdown table.

    python -m benchmarks.speed LOG [--folder runs/benchmark]

The peers are installed from PyPI into environments of their own. pyBKT needs a C++ compiler.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import venv
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from threadpoolctl import threadpool_limits

import coldstart
from kt_core.ranges import parse_range
from kt_ray.models import training
from kt_ray.models.dkvmn import DKVMN
from kt_ray.models.fitted import fitting_units
from kt_ray.models.tabular import sorted_histories

HERE = Path(__file__).parent
# Each list is one call of pip, in order.
PEERS = {
    "pybkt": [
        ["numpy<2", "scikit-learn==1.5.*", "pandas<3", "requests", "setuptools<80", "wheel"],
        ["--no-build-isolation", "--no-deps", "--no-binary", "pyBKT", "pyBKT"],
    ],
    "pykt": [["torch==2.13.0", "pandas", "scikit-learn"], ["--no-deps", "pykt-toolkit"]],
}
ONE_CORE = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def peer_python(folder: Path, name: str) -> Path:
    python, done = folder / name / "bin/python", folder / name / "installed"
    if not done.exists():
        venv.create(folder / name, with_pip=True)
        for packages in PEERS[name]:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        done.touch()
    return python


def peer(folder: Path, name: str, work: str) -> dict[str, float]:
    command = [peer_python(folder, name), HERE / "peers.py", work, folder / "responses.csv"]
    done = subprocess.run(
        list(map(str, command)), env=os.environ | ONE_CORE, check=True, stdout=subprocess.PIPE, text=True
    )
    return dict(json.loads(done.stdout.splitlines()[-1]))


def seconds(work: Callable[[], Any], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def command(*arguments: Any) -> float:
    line = [sys.executable, "-m", "coldstart", *map(str, arguments)]
    return seconds(lambda: subprocess.run(line, check=True, stdout=subprocess.DEVNULL))


def per_skill_fits(responses: pd.DataFrame, name: str) -> float:
    model, rng = coldstart.model(name), np.random.default_rng(0)
    histories, rows = sorted_histories(pa.Table.from_pandas(responses), per_skill=True)
    fold = responses["fold"].to_numpy()[rows[histories.offsets[:-1]]]
    units = fitting_units(histories, model)
    sets = [
        histories.select(own[fold[own] != k]) for _, own in units for k in np.unique(fold) if (fold[own] != k).any()
    ]
    return seconds(lambda: [model.fit(train, rng) for train in sets], 3)


def dkvmn_epoch(responses: pd.DataFrame) -> float:
    model, rng = DKVMN(), np.random.default_rng(0)
    chunks = sorted_histories(pa.Table.from_pandas(responses.query("fold != 0")), per_skill=False)[0].chunks(
        model.chunk
    )
    network = model.network(chunks.skills.size, 0)
    optimizer = training.Optimizer(model, network)
    return seconds(lambda: training.run_epoch(model, network, optimizer, chunks, 0, rng), 5)


def pandas_evaluate(run: Path) -> None:
    """Point estimates of AUC, AUC within fold and RMSE, for each model, skill and range, and overall."""
    rows = pd.read_parquet(run / "predictions", columns=["model", "skill", "opportunity", "fold", "correct", "p"])
    ranges = list(map(parse_range, coldstart.load(run).evaluation.ranges()))
    for _, own in chain(rows.groupby("model"), rows.groupby(["model", "skill"])):
        opportunity, fold, correct, p = (own[name].to_numpy() for name in ("opportunity", "fold", "correct", "p"))
        for low, high in ranges:
            inside = np.flatnonzero((low <= opportunity) & (opportunity <= high))
            root_mean_squared_error(correct[inside], p[inside])
            for part in (inside, *(inside[fold[inside] == k] for k in range(fold.max() + 1))):
                roc_auc_score(correct[part], p[part])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log")
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--no-peers", action="store_true", help="Print only our own times.")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    for name in () if arguments.no_peers else PEERS:
        peer_python(folder, name)
    # Twice, since the first run after a change compiles kernels.
    light = min(
        command("run", arguments.log, "--out", folder / "study", "--models", "bkt,pfa", "--overwrite") for _ in range(2)
    )
    whole = command("run", arguments.log, "--out", folder / "study", "--overwrite")
    study = coldstart.load(folder / "study")
    responses = study.responses.sort_values(["student", "position"], ignore_index=True)
    coded = responses.assign(skill=pd.factorize(responses["skill"])[0], student=pd.factorize(responses["student"])[0])
    coded[["student", "skill", "position", "opportunity", "correct", "fold"]].to_csv(
        folder / "responses.csv", index=False
    )
    auc = study.metrics.query("scope == 'overall' and opportunities == 'all' and metric == 'auc'").set_index("model")[
        "value"
    ]

    torch.set_num_threads(1)
    with threadpool_limits(1):
        ours = {
            "bkt": per_skill_fits(responses, "bkt"),
            "pfa": per_skill_fits(responses, "pfa"),
            "dkvmn": dkvmn_epoch(responses),
        }
    print(f"The whole study: {whole:.1f} s. On one core, all fits or one epoch: {ours}.")
    print(f"BKT and PFA alone, whole: {light:.1f} s. Stages of the whole study: {study.manifest['timings']}.")
    print(f"--help: {min(command('--help') for _ in range(3)):.2f} s.")
    if arguments.no_peers:
        return
    theirs = {
        work: peer(folder, "pybkt" if work == "bkt" else "pykt", work) for work in ("bkt", "pfa", "padded", "sorted")
    }
    model = DKVMN()
    epochs = (study.parameters.query("parameter == 'best_epoch'")["value"] + model.patience).sum() * (
        1 - model.validation_share
    )
    cores = os.cpu_count() or 1
    scripted = {
        work: (theirs["bkt"]["seconds"] + theirs["pfa"]["seconds"] + epochs * theirs[work]["seconds"]) / cores
        for work in ("padded", "sorted")
    }

    (folder / "large.parquet").unlink(missing_ok=True)
    command(
        "simulate", "--students", 50_000, "--skills", 100, "--responses", 5_000_000, "--out", folder / "large.parquet"
    )
    command("run", folder / "large.parquet", "--out", folder / "large", "--models", "bkt,pfa", "--overwrite")
    in_pandas = seconds(lambda: pandas_evaluate(folder / "large"))
    rows = [
        (
            "BKT, all skills, five folds",
            "pyBKT",
            ours["bkt"],
            theirs["bkt"]["seconds"],
            f"{auc['bkt']:.3f} / {theirs['bkt']['auc']:.3f}",
        ),
        (
            "PFA, all skills, five folds",
            "scikit-learn",
            ours["pfa"],
            theirs["pfa"]["seconds"],
            f"{auc['pfa']:.3f} / {theirs['pfa']['auc']:.3f}",
        ),
        ("DKVMN epoch", "pyKT as it pads", ours["dkvmn"], theirs["padded"]["seconds"], f"{auc['dkvmn']:.3f} / -"),
        ("DKVMN epoch", "pyKT, sorted by length", ours["dkvmn"], theirs["sorted"]["seconds"], ""),
        ("Whole study", "the three, padded (projected)", whole, scripted["padded"], ""),
        ("Whole study", "the three, sorted (projected)", whole, scripted["sorted"], ""),
        (
            "`evaluate`, 10 million predictions",
            "pandas and scikit-learn",
            command("evaluate", folder / "large"),
            in_pandas,
            "",
        ),
    ]
    print("| Work | Against | Ours, s | Theirs, s | Ratio | AUC, ours / theirs |\n|---|---|--:|--:|--:|---|")
    for work, against, own, other, accuracy in rows:
        print(f"| {work} | {against} | {own:.3g} | {other:.4g} | {other / own:.1f}x | {accuracy} |")


if __name__ == "__main__":
    main()
