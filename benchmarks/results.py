"""The tables of docs/results.md that a run does not export itself.

python -m benchmarks.results RUN                for a run of conf/systems.yaml with every model
python -m benchmarks.results RUN SKILLS ITEMS   the same, with two more runs, which held out skills and items
"""

import sys

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import coldstart
from coldstart.report.exports import to_markdown
from coldstart.report.view import SystemView, views_of
from kt_core.hashing import hash_text


def finding(view: SystemView, scope: str) -> dict[str, str]:
    leads = {f"lead at {span}": str(view.lead("dkvmn", "bkt", span, scope)) for span in (view.early, view.late)}
    change = str(view.lead_change("dkvmn", "bkt", scope))
    return {"log": view.system, "scope": scope, **leads, "difference": change, "holds": view.holds("dkvmn", scope)}


def every_model(view: SystemView) -> dict[str, str]:
    def cell(model: str) -> str:
        return " / ".join(f"{view.estimate(model, span).value:.3f}"[1:] for span in ("1", view.late, "all"))

    return {model: cell(model) for model in view.models}


def boost(view: SystemView) -> dict[str, str]:
    wanted = [("system", "=", view.system), ("model", "=", "boost")]
    table = view.results.read("predictions", filters=wanted)
    others = table.filter(hash_text(table["student"], 2027) % np.uint64(10) >= 3).to_pandas()
    rows = others.groupby("response_id").agg({"p": "mean", "correct": "first", "opportunity": "min"})
    scores = (roc_auc_score(own["correct"], own["p"]) for own in (rows[rows["opportunity"] == 1], rows))
    return {
        "log": view.system,
        "lead of boost over dkvmn at 1": str(view.lead("boost", "dkvmn", "1")),
        "the other 70%: at 1 / all": " / ".join(f"{score:.3f}" for score in scores),
    }


def against_dkvmn(view: SystemView, model: str) -> dict[str, str]:
    cells = {"model": model}
    for name, span, scope in (("all responses", "all", "overall"), ("four skills at 1", "1", "top_skills")):
        cells |= {
            name: view.estimate(model, span, scope).parts()[0],
            f"{name}, less dkvmn": str(view.lead(model, "dkvmn", span, scope)),
        }
    return cells


def unseen(path: str, kind: str) -> pd.DataFrame:
    wanted = f"cold_start == 'unseen_{kind}' and opportunities == 'all' and metric == 'auc_within_fold'"
    run = coldstart.load(path)
    values = run.table("cold_starts").query(wanted).pivot(index="model", columns="system", values="value")
    return values.loc[run.models].rename_axis(f"new {kind}s").reset_index()


def main(path: str, *held_out: str) -> None:
    run = coldstart.load(path)
    views = {view.system: view for view in views_of(run)}
    tables = [
        pd.DataFrame(finding(view, scope) for scope in ("overall", "top_skills") for view in views.values()),
        pd.DataFrame(against_dkvmn(views["assistments2009"], model) for model in run.models),
        pd.DataFrame({system: every_model(view) for system, view in views.items()}).rename_axis("model").reset_index(),
        pd.DataFrame(map(boost, views.values())),
    ]
    tables += [unseen(other, kind) for other, kind in zip(held_out, ("skill", "item"), strict=False)]
    print(*map(to_markdown, tables), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
