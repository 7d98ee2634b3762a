"""The peers, each with its best fair settings. It may run in another environment, so it imports nothing of ours.

python benchmarks/peers.py WORK RESPONSES.csv [NUMBER]    prints one line of JSON
"""

import json
import random
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

Result = dict[str, Any]


def _auc(correct: Any, p: Any) -> float:
    from sklearn.metrics import roc_auc_score

    made = np.isfinite(p)
    return float(roc_auc_score(np.asarray(correct)[made], np.asarray(p)[made]))


def _quickest(results: Iterable[Result]) -> Result:
    return min(results, key=lambda result: result["seconds"])


def _for_pybkt(log: Any) -> Any:
    rows = log.assign(user_id=log["student"], skill_name="s" + log["skill"].astype(str) + "e", order_id=log["position"])
    return rows[["user_id", "skill_name", "order_id", "correct"]]


def crossvalidate(log: Any) -> Result:
    """pyBKT's own cross-validation, with one start and every core. The caller times the whole process."""
    from pyBKT.models import Model

    rows = _for_pybkt(log)
    rows = rows[rows.groupby("skill_name")["user_id"].transform("nunique") >= 5]  # It fails on a skill with fewer.
    return {"auc": float(Model(seed=0, num_fits=1).crossvalidate(data=rows, folds=5, metric="auc")["auc"].mean())}


def roster(log: Any) -> Result:
    """The same question as our `next`: 200 responses of one student in, and 20 skills' probabilities out."""
    from pyBKT.models import Model, Roster

    rows, model = _for_pybkt(log), Model(seed=0, num_fits=1, parallel=False)
    model.fit(data=rows.copy())
    student = rows.loc[rows["order_id"] == 200, "user_id"].iloc[0]
    history = rows[(rows["user_id"] == student) & (rows["order_id"] <= 200)]
    candidates, times = rows["skill_name"].unique()[:20].tolist(), []
    for _ in range(5):
        started = time.perf_counter()
        states = Roster([student], candidates, model=model)
        for skill, own in history[history["skill_name"].isin(candidates)].groupby("skill_name"):
            states.update_state(skill, student, own["correct"].to_numpy())
        for skill in candidates:
            states.get_correct_prob(skill, student)
        times.append(time.perf_counter() - started)
    return {"seconds": min(times)}


def bkt(log: Any) -> Result:
    """pyBKT's C++ core, one start, on one core. Only `fit` is timed."""
    from pyBKT.fit import E_step
    from pyBKT.models import Model

    assert E_step.__file__.endswith(".so"), "pyBKT was installed without its C++ core"
    rows = _for_pybkt(log).assign(fold=log["fold"], row=np.arange(len(log)))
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
                model = LogisticRegression(alpha=1e-6, solver=solver).fit(counts[train], correct[train])
                seconds += time.perf_counter() - started
                p[test] = model.predict_proba(counts[test])[:, 1] if test.size else []
    return {"seconds": seconds, "auc": _auc(correct, p)}


class Pykt:
    """pyKT's DKVMN with our widths, on batches of 32 chunks."""

    def __init__(self, n_skills: int, device: str = "cpu", learning_rate: float = 0.001) -> None:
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
        # One setting gives all its widths, so the layers that are narrower in ours are taken from a second model.
        model, narrow = (module.DKVMN(n_skills, dim_s=width, size_m=20) for width in (200, 50))
        model.k_emb_layer, model.Mk, model.p_layer = narrow.k_emb_layer, narrow.Mk, narrow.p_layer
        model.f_layer = torch.nn.Linear(200 + 50, 50)
        self.device, self.model = device, model.to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), learning_rate)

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


def dkvmn(log: Any, sort: bool, learning_rate: float, epochs: int) -> Result:
    """Fold 0, with a tenth of its training students to validate on, until three epochs bring no gain.

    For each epoch: the CPU seconds so far, and the AUC on the validation students and on the fold.
    """
    pykt = Pykt(int(log["skill"].max()) + 1, learning_rate=learning_rate)

    def batches(rows: Any, sort: bool) -> list[Any]:
        offsets = np.append(np.flatnonzero((rows["position"].to_numpy() - 1) % 200 == 0), len(rows))
        return pykt.batches(rows["skill"].to_numpy(), rows["correct"].to_numpy(), offsets, sort)

    others = log[log["fold"] != 0]
    is_held = others["student"] % 10 == 0
    train, validation, test = (
        batches(others[~is_held], sort),
        batches(others[is_held], True),
        batches(log[log["fold"] == 0], True),
    )
    found: Result = {"epoch_seconds": [], "seconds": [], "validation": [], "auc": []}
    for epoch in range(epochs):
        started = time.process_time()
        pykt.train(train)
        found["epoch_seconds"].append(time.process_time() - started)
        found["validation"].append(pykt.auc(validation))
        found["seconds"].append(sum(found["seconds"][-1:]) + time.process_time() - started)
        found["auc"].append(pykt.auc(test))
        if epoch - np.argmax(found["validation"]) >= 3:
            break
    return found


def main(work: str, path: str, number: str = "0") -> None:
    import pandas as pd

    random.seed(0)
    log = pd.read_csv(path)
    works: dict[str, Callable[[], Result]] = {
        "bkt": lambda: _quickest(bkt(log) for _ in range(3)),
        "crossvalidate": lambda: crossvalidate(log),
        "roster": lambda: roster(log),
        "pfa": lambda: _quickest(pfa(log, solver) for solver in ("newton-cholesky", "lbfgs") * 3),
        "padded": lambda: dkvmn(log, False, 0.001, 1),
        "sorted": lambda: dkvmn(log, True, 0.001, 2),
        "to its stop": lambda: dkvmn(log, True, float(number), 100),
    }
    print(json.dumps(works[work]()))


if __name__ == "__main__":
    main(*sys.argv[1:])
