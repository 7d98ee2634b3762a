"""The widths of a run's intervals against those of a student bootstrap. Prints a Markdown table.

python -m benchmarks.bootstrap RUN [DRAWS]    for a run with one system and one skill on each response
"""

import sys

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import coldstart
from kt_core.jit.kernel import kernel
from kt_core.ranges import parse_range

METRICS = ["auc", "auc_within_fold", "rmse", "log_loss"]
RANGES = ["1", "3", "8", "1-2", "3+"]


@kernel
def _redrawn(
    weights: NDArray[np.float32], student: NDArray, fold: NDArray, y: NDArray, p: NDArray
) -> NDArray[np.float64]:
    """METRICS (metric, draw) of rows sorted by p, with each student weighted (student, draw)."""
    n_draws, n_folds = weights.shape[1], fold.max() + 1
    seen, pairs, sums = np.zeros((n_folds + 1, 2, n_draws)), np.zeros((2, n_draws)), np.zeros((2, n_draws))
    start = 0
    while start < p.size:
        end = np.searchsorted(p, p[start], "right")
        for sweep in range(3):  # Half the wrong answers before these ties are counted, and half after.
            for t in range(start, end):
                w, own, every = weights[student[t]], seen[fold[t]], seen[n_folds]
                error, loss = (p[t] - y[t]) ** 2, -np.log(max(p[t] if y[t] else 1 - p[t], 2.0**-52))
                if sweep == 1:
                    for d in range(n_draws):
                        own[y[t], d] += w[d]
                        every[y[t], d] += w[d]
                        sums[0, d] += w[d] * error
                        sums[1, d] += w[d] * loss
                elif y[t]:
                    for d in range(n_draws):
                        pairs[0, d] += w[d] * every[0, d] / 2
                        pairs[1, d] += w[d] * own[0, d] / 2
        start = end
    products, n = seen[:, 0] * seen[:, 1], seen[-1].sum(axis=0)
    return np.stack((pairs[0] / products[-1], pairs[1] / products[:-1].sum(axis=0), np.sqrt(sums[0] / n), sums[1] / n))


def main(path: str, draws: str = "2000") -> None:
    run = coldstart.load(path)
    rows = run.predictions.sort_values("p")
    rows["student"], students = pd.factorize(rows["student"])
    counts = np.random.default_rng(0).multinomial(students.size, np.full(students.size, 1 / students.size), int(draws))
    weights = np.ascontiguousarray(counts.T, np.float32)
    top, drawn = run.top_skills(run.systems[0]), {}

    def redrawn(own: pd.DataFrame) -> NDArray[np.float64]:
        return _redrawn(weights, *(own[name].to_numpy() for name in ("student", "fold", "correct", "p")))

    for model, of_model in rows.groupby("model"):
        for label in RANGES:
            own = of_model[of_model["opportunity"].between(*parse_range(label))]
            skills = {skill: redrawn(one) for skill, one in own.groupby("skill")}
            drawn[model, "overall", "", label] = redrawn(own)
            drawn[model, "top_skills", "", label] = np.mean([skills[skill] for skill in top], axis=0)
            drawn[model, "all_skills", "", label] = np.nanmean(list(skills.values()), axis=0)
            drawn |= {(model, "skill", skill, label): skills[skill] for skill in top}
    ratios = []
    for name in ("metrics", "differences"):
        for row in run.table(name).fillna({"skill": ""}).query("metric in @METRICS and high - low > 1e-6").itertuples():
            key = (row.scope, row.skill, row.opportunities)
            if (row.model, *key) in drawn:
                values = drawn[row.model, *key] - (drawn[row.baseline, *key] if name == "differences" else 0)
                low, high = np.quantile(values[METRICS.index(row.metric)], [0.025, 0.975])
                ratios.append((row.scope, row.metric, (row.high - row.low) / (high - low)))
    table = pd.DataFrame(ratios, columns=["scope", "metric", "ratio"]).groupby(["scope", "metric"])["ratio"]
    cells = table.agg(lambda ratio: f"{ratio.min():.2f} to {ratio.max():.2f}").unstack()[METRICS]
    print(f"{len(ratios)} intervals: our width over the bootstrap's\n")
    print(f"| Scope | {' | '.join(METRICS)} |\n|---|{'---|' * len(METRICS)}")
    for scope, own in cells.iterrows():
        print(f"| {scope} | {' | '.join(own)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
