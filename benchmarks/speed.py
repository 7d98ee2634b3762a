"""Us and the peers, one after the other, on the same folds and cores. Prints a Markdown table.

    python -m benchmarks.speed LOG [--folder runs/benchmark]

The peers are installed from PyPI into environments of their own. pyBKT needs a C++ compiler.
"""

import argparse
import json
import os
import subprocess
import sys
import venv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

import coldstart
from benchmarks.timing import COLDSTART, command_seconds, print_table, seconds
from kt_core.machine import cores
from kt_ray.models.fitted import fitting_units
from kt_ray.models.histories import Histories
from kt_ray.models.neural import training
from kt_ray.models.neural.dkvmn import DKVMN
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


def peer(folder: Path, work: str, epochs: int) -> dict[str, float]:
    python = peer_python(folder, "pybkt" if work == "bkt" else "pykt")
    line = [python, HERE / "peers.py", work, folder / "responses.csv", epochs]
    done = subprocess.run(
        list(map(str, line)), env=os.environ | ONE_CORE, check=True, stdout=subprocess.PIPE, text=True
    )
    return dict(json.loads(done.stdout.splitlines()[-1]))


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
    chunks = sorted_histories(pa.Table.from_pandas(responses.query("fold != 0")), per_skill=False)[0].chunks(
        model.chunk
    )
    network = model.network(chunks.skills.size, 0)
    trainer = training.Trainer(model, network)
    return seconds(lambda: trainer.run_epoch(chunks, 0, rng), 15)


def comparisons(log: str, folder: Path) -> Iterator[tuple[str, str, float, float, str]]:
    """The work, the peer, our seconds and theirs, and the accuracy of both."""
    run = (*COLDSTART, "run", log, "--out", folder / "study", "--overwrite")
    command_seconds(*COLDSTART, "warm-up")
    light = command_seconds(*run, "--models", "bkt,pfa", repeats=3)
    whole = command_seconds(*run)
    study = coldstart.load(folder / "study")
    print(
        f"The whole study: {whole:.1f} s {study.manifest['timings']}. BKT and PFA alone: {light:.1f} s.",
        file=sys.stderr,
    )
    for line, status in (("--help", 0), ("run log --set fodls=3", 2), ("run log --set bkt.guess=2", 2)):
        print(f"{line}: {command_seconds(*COLDSTART, *line.split(), status=status, repeats=5):.2f} s.", file=sys.stderr)

    responses = study.responses
    in_order = responses.sort_values(["student", "position"])
    coded = in_order.assign(**{name: pd.factorize(in_order[name])[0] for name in ("skill", "student")})
    coded[["student", "skill", "position", "opportunity", "correct", "fold"]].to_csv(
        folder / "responses.csv", index=False
    )
    dkvmn = DKVMN()
    epochs = study.parameters.query("parameter == 'best_epoch'").set_index("fold")["value"] + dkvmn.patience
    theirs = {}

    def against(work: str) -> tuple[float, float]:
        theirs[work] = peer(folder, work, int(epochs[0]))
        return theirs[work]["seconds"], theirs[work]["auc"]

    other, auc = against("bkt")
    # pyBKT's `fit` starts from a table too. It has no limits on guess and slip; by default we keep the paper's.
    for label, limits in (("", {}), (", no limits", dict.fromkeys(["guess", "slip"], (0.01, 0.99)))):
        own, own_auc = per_skill_fits(responses, coldstart.model("bkt", **limits), from_table=True)
        yield f"BKT, all skills and folds{label}", "pyBKT", own, other, f"{own_auc:.4f} / {auc:.4f}"
    other, auc = against("pfa")
    own, own_auc = per_skill_fits(responses, coldstart.model("pfa"), from_table=False)
    yield "PFA, all skills and folds", "scikit-learn", own, other, f"{own_auc:.4f} / {auc:.4f}"

    other, _ = against("padded")
    own = dkvmn_epoch(responses)
    yield "DKVMN epoch", "pyKT as it pads", own, other, "-"
    other, auc = against("sorted")
    first_fold = study.predictions.query("model == 'dkvmn' and fold == 0")
    accuracy = f"{roc_auc_score(first_fold['correct'], first_fold['p']):.4f} / {auc:.4f}"
    yield "DKVMN epoch", "pyKT, sorted by length", own, other, accuracy

    # Running pyKT for all these epochs would take over an hour. The peers are granted every core, with no start-up.
    for work in ("padded", "sorted"):
        training_seconds = epochs.sum() * (1 - dkvmn.validation_share) * theirs[work]["seconds"]
        scripted = (theirs["bkt"]["seconds"] + theirs["pfa"]["seconds"] + training_seconds) / cores()
        yield f"Whole study, {epochs.sum():.0f} epochs", f"the three, {work} (projected)", whole, scripted, "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log")
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmark"))
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    for name in PEERS:
        peer_python(folder, name)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        rows = (
            (work, against, own, f"{other:.4g}", f"{other / own:.1f}x", accuracy)
            for work, against, own, other, accuracy in comparisons(arguments.log, folder)
        )
        print_table(["Work", "Against", "Ours, s", "Theirs, s", "Ratio", "AUC, ours / theirs"], rows)


if __name__ == "__main__":
    main()
