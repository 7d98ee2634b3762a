"""The peers, each with its best fair settings. Runs in the peers' own environment, and imports nothing of ours.

python benchmarks/peers.py WORK RESPONSES.csv EPOCHS    prints one line of JSON
"""

import json
import random
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

Result = dict[str, float]


def _auc(correct: Any, p: Any) -> float:
    from sklearn.metrics import roc_auc_score

    made = np.isfinite(p)
    return float(roc_auc_score(np.asarray(correct)[made], np.asarray(p)[made]))


def _quickest(results: Iterable[Result]) -> Result:
    return min(results, key=lambda result: result["seconds"])


def bkt(log: Any) -> Result:
    """pyBKT's C++ core, one start, on one core. Only `fit` is timed."""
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


def pfa(log: Any, solver: str) -> Result:
    """scikit-learn for each skill and fold. The counts are made beforehand, untimed."""
    from sklearn.linear_model import LogisticRegression

    rights = log.groupby(["student", "skill"])["correct"].cumsum() - log["correct"]
    counts = np.column_stack([rights, log["opportunity"] - 1 - rights]).astype(float)
    correct, folds = log["correct"].to_numpy(), log["fold"].to_numpy()
    seconds, p = 0.0, np.full(len(log), np.nan)
    for rows in log.groupby("skill").indices.values():
        for fold in np.unique(folds):
            train, test = rows[folds[rows] != fold], rows[folds[rows] == fold]
            if np.unique(correct[train]).size == 2:
                started = time.perf_counter()
                model = LogisticRegression(C=1e6, solver=solver).fit(counts[train], correct[train])
                seconds += time.perf_counter() - started
                p[test] = model.predict_proba(counts[test])[:, 1] if test.size else []
    return {"seconds": seconds, "auc": _auc(correct, p)}


class Pykt:
    """pyKT's DKVMN with a 20 x 200 memory, at its own learning rate, on batches of 32 chunks."""

    def __init__(self, n_skills: int, device: str = "cpu") -> None:
        import importlib.util

        import torch

        # The package's own import needs libraries that the model does not.
        package = importlib.util.find_spec("pykt")
        assert package and package.submodule_search_locations
        path = f"{package.submodule_search_locations[0]}/models/dkvmn.py"
        spec = importlib.util.spec_from_file_location("dkvmn", path)
        assert spec and spec.loader
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        torch.manual_seed(0)
        self.device, self.model = device, module.DKVMN(n_skills, dim_s=200, size_m=20).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.001)

    def batches(self, skill: Any, correct: Any, offsets: Any, sort: bool) -> list[Any]:
        """Chunks are padded to 200, as pyKT does; or, with `sort`, batched by length and padded to the longest."""
        import torch

        lengths, batches = np.diff(offsets), []
        order = np.argsort(lengths) if sort else np.random.default_rng(0).permutation(lengths.size)
        for chunks in np.split(order, range(32, order.size, 32)):
            steps = np.arange(lengths[chunks].max() if sort else 200)
            real = steps < lengths[chunks, None]
            rows = np.where(real, offsets[chunks, None] + steps, 0)
            columns = (skill[rows].astype(int), correct[rows].astype(int), real)
            batches.append([torch.as_tensor(values).to(self.device) for values in columns])
        return batches

    def train(self, batches: list[Any]) -> None:
        from torch.nn.functional import binary_cross_entropy

        self.model.train()
        for q, r, real in random.sample(batches, len(batches)):
            self.optimizer.zero_grad()
            binary_cross_entropy(self.model(q, r)[real], r[real].float()).backward()
            self.optimizer.step()

    def auc(self, batches: list[Any]) -> float:
        import torch

        self.model.eval()
        with torch.no_grad():
            made = [(r[real], self.model(q, r)[real]) for q, r, real in batches]
        return _auc(*(torch.cat(column).numpy() for column in zip(*made, strict=True)))


def dkvmn(log: Any, sort: bool, epochs: int) -> Result:
    """The quickest epoch on the training students of fold 0, and the best AUC that any epoch has on that fold."""
    pykt = Pykt(int(log["skill"].max()) + 1)

    def batches(rows: Any, sort: bool) -> list[Any]:
        offsets = np.append(np.flatnonzero((rows["position"].to_numpy() - 1) % 200 == 0), len(rows))
        return pykt.batches(rows["skill"].to_numpy(), rows["correct"].to_numpy(), offsets, sort)

    train, test = batches(log[log["fold"] != 0], sort), batches(log[log["fold"] == 0], sort=True)
    times, aucs = [], []
    for _ in range(epochs):
        started = time.perf_counter()
        pykt.train(train)
        times.append(time.perf_counter() - started)
        aucs.append(pykt.auc(test))
    return {"seconds": min(times), "auc": max(aucs)}


def main(work: str, path: str, epochs: str) -> None:
    import pandas as pd

    random.seed(0)
    log = pd.read_csv(path)
    works: dict[str, Callable[[], Result]] = {
        "bkt": lambda: _quickest(bkt(log) for _ in range(3)),
        "pfa": lambda: _quickest(pfa(log, solver) for solver in ("newton-cholesky", "lbfgs") * 3),
        "padded": lambda: dkvmn(log, sort=False, epochs=2),
        "sorted": lambda: dkvmn(log, sort=True, epochs=int(epochs)),
    }
    print(json.dumps(works[work]()))


if __name__ == "__main__":
    main(*sys.argv[1:])
