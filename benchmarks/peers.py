"""The peers, each with its best fair settings. Runs in the peers' own environment, and imports nothing of ours.

python benchmarks/peers.py WORK RESPONSES.csv    prints one line of JSON
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Result = dict[str, float]


def _auc(correct: Any, p: Any) -> float:
    from sklearn.metrics import roc_auc_score

    made = np.isfinite(p)
    return float(roc_auc_score(np.asarray(correct)[made], np.asarray(p)[made]))


def bkt(log: Any) -> Result:
    """pyBKT's C++ core, one start, on one core. Only its fitting is timed."""
    from pyBKT.fit import E_step
    from pyBKT.models import Model

    assert E_step.__file__.endswith(".so"), "pyBKT was installed without its C++ core"
    rows = log.assign(user_id=log["student"], skill_name="s" + log["skill"].astype(str) + "e", order_id=log["position"])
    rows = rows[["user_id", "skill_name", "order_id", "correct", "fold"]].assign(row=np.arange(len(log)))
    seconds, p = 0.0, np.full(len(log), np.nan)
    for fold in sorted(rows["fold"].unique()):
        model, train = Model(seed=0, num_fits=1, parallel=False), rows[rows["fold"] != fold].copy()
        started = time.perf_counter()
        model.fit(data=train)
        seconds += time.perf_counter() - started
        made = model.predict(data=rows[(rows["fold"] == fold) & rows["skill_name"].isin(train["skill_name"])].copy())
        p[made["row"]] = made["correct_predictions"]
    return {"seconds": seconds, "auc": _auc(log["correct"], p)}


def pfa(log: Any) -> Result:
    """scikit-learn for each skill and fold, with its fastest solver here. The counts are made beforehand, untimed."""
    from sklearn.linear_model import LogisticRegression

    rights = log.groupby(["student", "skill"])["correct"].cumsum() - log["correct"]
    counts = np.column_stack([rights, log["opportunity"] - 1 - rights]).astype(float)
    correct, folds = log["correct"].to_numpy(), log["fold"].to_numpy()
    results = []
    for solver in ("newton-cholesky", "lbfgs"):
        seconds, p = 0.0, np.full(len(log), np.nan)
        for rows in log.groupby("skill").indices.values():
            for fold in np.unique(folds):
                train, test = rows[folds[rows] != fold], rows[folds[rows] == fold]
                if np.unique(correct[train]).size == 2:
                    started = time.perf_counter()
                    model = LogisticRegression(C=1e6, solver=solver).fit(counts[train], correct[train])
                    seconds += time.perf_counter() - started
                    p[test] = model.predict_proba(counts[test])[:, 1] if test.size else []
        results.append({"seconds": seconds, "auc": _auc(correct, p)})
    return min(results, key=lambda result: result["seconds"])


def pykt_epoch(
    skill: Any, correct: Any, offsets: Any, sort: bool, device: str = "cpu", every: int = 1
) -> tuple[Callable[[], None], float]:
    """One epoch of pyKT's DKVMN, 20 x 200 memory, batches of 32 chunks; and the share of the epoch that it runs.

    Chunks are padded to 200, as pyKT does; or, with `sort`, batched by length and padded to the longest.
    """
    import importlib.util

    import torch

    # The package's own import needs libraries that the model does not.
    package = importlib.util.find_spec("pykt")
    assert package and package.submodule_search_locations
    spec = importlib.util.spec_from_file_location("dkvmn", f"{package.submodule_search_locations[0]}/models/dkvmn.py")
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    model = module.DKVMN(int(skill.max()) + 1, dim_s=200, size_m=20).to(device)
    optimizer, lengths = torch.optim.Adam(model.parameters(), 0.005), np.diff(offsets)
    order = np.argsort(lengths) if sort else np.random.default_rng(0).permutation(lengths.size)
    batches = []
    for chunks in np.split(order, range(32, order.size, 32)):
        steps = np.arange(lengths[chunks].max() if sort else 200)
        real = steps < lengths[chunks, None]
        rows = np.where(real, offsets[chunks, None] + steps, 0)
        batches.append(
            [
                torch.as_tensor(values).to(device)
                for values in (skill[rows].astype(int), correct[rows].astype(int), real)
            ]
        )

    def epoch() -> None:
        for q, r, real in batches[::every]:
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy(model(q, r)[real], r[real].float()).backward()
            optimizer.step()

    return epoch, len(batches[::every]) / len(batches)


def dkvmn(log: Any, sort: bool, every: int) -> Result:
    """The better of two epochs on the training students of fold 0."""
    train = log[log["fold"] != 0]
    offsets = np.append(np.flatnonzero((train["position"].to_numpy() - 1) % 200 == 0), len(train))
    epoch, share = pykt_epoch(train["skill"].to_numpy(), train["correct"].to_numpy(), offsets, sort, every=every)
    times = []
    for _ in range(2):
        started = time.perf_counter()
        epoch()
        times.append(time.perf_counter() - started)
    return {"seconds": min(times) / share}


def main(work: str, path: str) -> None:
    import pandas as pd

    log = pd.read_csv(path)
    works: dict[str, Callable[[], Result]] = {
        "bkt": lambda: bkt(log),
        "pfa": lambda: pfa(log),
        # Padded batches all have one shape and cost, so a quarter of them gives the epoch's time.
        "padded": lambda: dkvmn(log, sort=False, every=4),
        "sorted": lambda: dkvmn(log, sort=True, every=1),
    }
    print(json.dumps(works[work]()))


if __name__ == "__main__":
    main(*sys.argv[1:])
