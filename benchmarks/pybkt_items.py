"""Checks `bkt-items` against pyBKT's `multigs`, on a simulated log, and scores the file that pyBKT itself writes.

python -m benchmarks.pybkt_items
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

import coldstart
from benchmarks.peer_environments import pybkt_python
from benchmarks.timing import print_table
from kt_ray.models.bkt.items import BKTItems
from kt_ray.models.tabular import sorted_histories

# Runs in pyBKT's own environment, on the folds of a run.
PEER = """
import pandas as pd
from pyBKT.models import Model
log, made = pd.read_csv("log.csv"), []
for fold in range(5):
    model = Model(seed=0, num_fits=3, parallel=False)
    model.fit(data=log[log["part"] != fold].copy(), multigs="problem_id")
    made.append(model.predict(data=log[log["part"] == fold].copy()))
pd.concat(made).to_csv("predictions.csv")
model.params().to_csv("parameters.csv")
"""


def with_their_parameters(folder: Path) -> tuple[float, float]:
    """Given pyBKT's parameters for the last fold: the largest differences in first predictions, and in all states.

    When pyBKT 1.4 predicts, it updates the state with the first item's guess and slip whatever the item. So the states
    are compared with those given to every item.
    """
    learned = pd.read_csv(folder / "parameters.csv", dtype={"class": str}).set_index(["param", "class"])["value"]
    theirs = pd.read_csv(folder / "predictions.csv").query("part == 4")
    names = {"user_id": "student", "order_id": "position", "skill_name": "skill", "problem_id": "item"}
    table = pa.Table.from_pandas(theirs.rename(columns=names).astype({"item": str}))
    data, rows = sorted_histories(table, per_skill=True)
    weights = {"prior": learned["prior"].item(), "learn": learned["learns"].item(), "guess": 0.5, "slip": 0.5}
    weights |= {"item_guess": learned["guesses"][data.items], "item_slip": learned["slips"][data.items]}
    own = {name: np.array(value) for name, value in weights.items()}
    first_item = data.items.astype(int).argmin()
    alike = own | {name: np.full_like(own[name], own[name][first_item]) for name in BKTItems.by_item}
    p = BKTItems().predict(own, data).p - theirs["correct_predictions"].to_numpy()[rows]
    state = BKTItems().predict(alike, data).p_mastered - theirs["state_predictions"].to_numpy()[rows]
    return float(np.abs(p[data.offsets[:-1]]).max()), float(np.abs(state).max())


def main() -> None:
    python = pybkt_python(Path("runs/benchmark").absolute())
    names = {"student_id": "user_id", "order": "order_id", "skill": "skill_name", "item_id": "problem_id"}
    log = coldstart.simulate(1000, 1, 12_000).rename(columns=names)[[*names.values(), "correct"]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        log.assign(part=log["user_id"] % 5).to_csv(folder / "log.csv", index=False)
        subprocess.run([python, "-c", PEER], cwd=folder, check=True)
        p, state = with_their_parameters(folder)
        print(f"With pyBKT's parameters, first predictions differ by at most {p:.1e}, and states by {state:.1e}.")
        theirs = {"file": f"{folder}/predictions.csv", "column": "correct_predictions", "state": "state_predictions"}
        settings = {"predictions": {"pybkt": theirs}, "columns": {"fold": "part"}, "retries": "keep"}
        run = coldstart.run(folder / "log.csv", folder / "run", models="bkt,bkt-items", **settings)  # type: ignore[arg-type]
        rows = run.metrics.query("scope == 'overall' and opportunities == 'all' and metric in ('auc', 'log_loss')")
        print_table(["Model", "Metric", "Value"], rows[["model", "metric", "value"]].round(4).astype(str).to_numpy())


if __name__ == "__main__":
    main()
