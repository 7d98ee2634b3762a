"""The report's tables, each built once for the terminal, the page and the exported files."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from coldstart.configuration.catalog import EXPLANATION
from coldstart.report.study_findings import by_training_size
from coldstart.report.view import FINDINGS_METRIC, Estimate, SystemView
from kt_core.manifest import SystemFacts
from kt_core.metrics import METRICS

MEAN = "Mean of these skills"
_SCOPES = {"overall": "all responses", "top_skills": "top skills"}


class Table(NamedTuple):
    name: str
    title: str
    frame: pd.DataFrame


def _at(span: str) -> str:
    """A spreadsheet would take a heading of `3-8` for a date."""
    return "all" if span == "all" else f"at {span}"


def _spread(rows: pd.DataFrame, index: list[str], columns: str, pattern: str = ".3f") -> pd.DataFrame:
    """Values with their intervals, one column for each value of `columns`, in order of appearance."""
    cells: dict[tuple[object, ...], dict[str, str]] = {}
    for row in rows.itertuples():
        key = tuple(getattr(row, name) for name in index)
        cells.setdefault(key, {})[getattr(row, columns)] = Estimate.of(row).text(pattern)
    return pd.DataFrame([dict(zip(index, key, strict=True)) | found for key, found in cells.items()])


def students(view: SystemView) -> Table:
    rows = view.table("attrition", skill=view.top_skills).pivot(index="skill", columns="opportunity", values="students")
    reached = rows.reindex(index=sorted(view.top_skills), columns=list(map(int, view.singles))).fillna(0).astype(int)
    reached.columns = list(map(_at, view.singles))
    return Table("table1_students", "Table 1. Students who reach each opportunity", reached.reset_index())


def _by_opportunity(view: SystemView, metric: str) -> pd.DataFrame:
    spans = [label for label in view.settings.opportunities if label not in (view.early, view.late, "all")]
    spans = spans or view.settings.ranges()
    of_skills = view.table("metrics", metric=metric, skill=view.top_skills)
    values = of_skills.set_index(["skill", "model", "opportunities"])["value"].to_dict()
    rows = [
        [MEAN, model, *(view.estimate(model, s, "top_skills", metric).value for s in spans)] for model in view.models
    ]
    rows += [
        [skill, model, *(values.get((skill, model, span), math.nan) for span in spans)]
        for skill in sorted(view.top_skills)
        for model in view.models
    ]
    return pd.DataFrame(rows, columns=["skill", "model", *map(_at, spans)])


def auc(view: SystemView) -> Table:
    return Table(
        "table2_auc",
        "Table 2. AUC by opportunity, folds pooled as in the paper",
        _by_opportunity(view, "auc"),
    )


def rmse(view: SystemView) -> Table:
    return Table("table3_rmse", "Table 3. RMSE by opportunity", _by_opportunity(view, "rmse"))


def auc_within_fold(view: SystemView) -> Table:
    return Table("auc_within_fold", "AUC within fold by opportunity", _by_opportunity(view, FINDINGS_METRIC))


def overall(view: SystemView) -> Table:
    spans = dict.fromkeys([*view.singles[:1], view.early, view.late, "all"])
    rows = [
        {"model": model} | {_at(span): view.estimate(model, span).text() for span in spans} for model in view.models
    ]
    return Table("overall", "AUC within fold, all responses", pd.DataFrame(rows))


def every_metric(view: SystemView) -> Table:
    rows = view.table("metrics", scope="overall", model=view.models, opportunities=[view.early, view.late])
    rows = rows.assign(span=rows["opportunities"].map(_at)).sort_values("metric", kind="stable")
    rows["metric"] = rows["metric"].map({name: metric.title for name, metric in METRICS.items()})
    return Table("every_metric", "Every metric, all responses", _spread(rows, ["metric", "model"], "span"))


def leads(view: SystemView) -> Table:
    def equivalent_from(model: str, scope: str) -> str:
        rows = view.of_pair("equivalence", model, view.reference, scope=scope).itertuples()
        return next(
            (f"{row.from_opportunity:.0f}" if row.verdict == "equivalent" else row.verdict for row in rows), "-"
        )

    rows = [
        {
            "model": model,
            "scope": label,
            **{
                f"lead {_at(span)}": view.lead(model, view.reference, span, scope).text()
                for span in (view.early, view.late)
            },
            "difference": view.lead_change(model, view.reference, scope).text(),
            "larger early": view.holds(model, scope),
            "equivalent from": equivalent_from(model, scope),
        }
        for model in view.challengers
        for scope, label in _SCOPES.items()
    ]
    return Table("leads", f"Lead over {view.reference} in AUC within fold", pd.DataFrame(rows))


def stayers(view: SystemView) -> Table:
    title, spans = "Stayers: AUC within fold", [*view.singles, view.early, view.late]
    if not view.results.has("stayers"):
        return Table("stayers", title, pd.DataFrame())
    rows = view.table("stayers", metric=FINDINGS_METRIC, scope="overall", model=view.models, opportunities=spans)
    return Table("stayers", title, _spread(rows.assign(span=rows["opportunities"].map(_at)), ["model"], "span"))


def training_sizes(view: SystemView) -> Table:
    rows = pd.concat(by_training_size(view, span) for span in (view.early, view.late))
    frame = _spread(rows.assign(span=rows["opportunities"].map(_at)), ["span", "training_students"], "model")
    return Table(
        "training_sizes",
        "AUC within fold by the number of training students",
        frame.rename(columns={"span": "opportunities"}),
    )


def gap_shares(view: SystemView) -> Table:
    columns: dict[str, pd.Series] = {}
    for model in view.challengers:
        rows = view.of_pair("gap_shares", model, view.reference).set_index("opportunities")
        columns.setdefault("share of responses", rows["share_of_responses"].map("{:.1%}".format))
        columns[f"share of gap: {model}"] = pd.Series(
            [Estimate.of(row).text(".0%") for row in rows.itertuples()], rows.index
        )
    frame = pd.DataFrame(columns).rename_axis("opportunity").reset_index()
    return Table("gap_shares", f"Where the gap from {view.reference} in Brier score arises", frame)


def explanation(view: SystemView) -> Table:
    spans = dict.fromkeys([*view.singles[:3], view.early, view.late])
    rows = [
        {"gain from": thing, "models": f"{model} less {over}"}
        | {_at(s): view.lead(model, over, s).text() for s in spans}
        for model, over, thing in EXPLANATION * view.explains
    ]
    return Table("explanation", "What each kind of evidence adds to AUC within fold", pd.DataFrame(rows))


def cold_starts(view: SystemView) -> Table:
    rows = view.table("cold_starts", metric=FINDINGS_METRIC, opportunities="all", model=view.models)
    names = {
        "new_student": f"a student's first {view.settings.new_student_responses} responses",
        "unseen_item": "items unseen in training",
        "unseen_skill": "skills unseen in training",
    }
    frame = _spread(rows.assign(stratum=rows["cold_start"].map(names)), ["stratum", "responses"], "model")
    return Table("cold_starts", "Other kinds of cold start: AUC within fold", frame)


def mastery(view: SystemView) -> Table:
    rows = view.table("mastery", model=view.models)
    rows = rows[rows["baseline"].isna()].sort_values("threshold", kind="stable")
    rows = rows.assign(rule=rows["basis"].map({"p": "P(correct)", "p_mastered": "P(mastered)"}))
    rows = rows[rows["metric"] != "mastered"].assign(heading=rows["metric"].str.replace("_", " "))
    return Table("mastery", "Mastery decisions", _spread(rows, ["threshold", "model", "rule"], "heading", ".2f"))


def agreement(view: SystemView) -> Table:
    rows = view.table("mastery", model=view.models, baseline=view.models).sort_values("threshold", kind="stable")
    rows = rows.assign(heading=rows["metric"].str.replace("_", " "))
    frame = _spread(rows, ["threshold", "model", "baseline"], "heading", ".2f")
    return Table("mastery_agreement", "How often two models decide alike", frame)


def _of_groups(view: SystemView, name: str, index: list[str]) -> pd.DataFrame:
    if not view.results.has(name):
        return pd.DataFrame()
    rows = view.table(name, metric=FINDINGS_METRIC, opportunities=[view.early, view.late, "all"], model=view.models)
    rows = rows.sort_values(index, kind="stable").assign(span=rows["opportunities"].map(_at))
    return _spread(rows, [*index, "model"], "span")


def groups(view: SystemView) -> Table:
    return Table("groups", "Groups: AUC within fold", _of_groups(view, "groups", ["column", "group"]))


def group_gaps(view: SystemView) -> Table:
    frame = _of_groups(view, "group_gaps", ["column", "group", "versus"])
    return Table("group_gaps", "Gaps between groups: AUC within fold", frame)


def bounds(view: SystemView) -> Table:
    rows = view.table("parameters", model=view.models)
    rows = rows[rows["skill"].notna() & rows["fold"].isna()].groupby(["model", "parameter"], sort=False)
    frame = rows.agg(skills=("value", "size"), median=("value", "median"), on_a_bound=("on_bound", "sum"))
    return Table(
        "parameters",
        "Fitted parameters across skills",
        frame.rename(columns={"on_a_bound": "on a bound"}).reset_index(),
    )


def account(view: SystemView) -> Table:
    return Table("rows", "The account of rows", account_of(view.results.ledger.systems[view.system]))


def account_of(system: SystemFacts) -> pd.DataFrame:
    rows = system.rows
    lines = [("read", rows.read), *((f"dropped: {reason}", n) for reason, n in rows.dropped.items())]
    lines += [("kept", rows.kept), *((f"kept, with {rule}", n) for rule, n in system.kept_with.items())]
    if system.scored != rows.kept:
        lines.append(("scored", system.scored))
    return pd.DataFrame(lines, columns=["rows", "count"])


def fits(view: SystemView) -> Table:
    ledger = view.results.ledger
    share = ledger.systems[view.system].training_share
    trained_on = {
        "fitted": "all training students" if share == 1 else f"a sample of {share:.0%} of the responses",
        "frozen": "saved models",
        "given": "predictions given",
    }
    rows = []
    for model, fit in ledger.fits.items():
        own = fit.systems.get(view.system)
        rows.append(
            {
                "model": model,
                "trained on": trained_on[fit.kind],
                "fallback rows": own.fallback if own else 0,
                "rows missing": fit.missing,
                "fitted on": ", ".join(sorted({part.device or "unknown" for part in fit.parts})) or "-",
                "CPU seconds": f"{own.seconds:.1f}" if own else "-",
            }
        )
    return Table("fits", "Fits", pd.DataFrame(rows))


def across_systems(views: list[SystemView]) -> Table:
    rows = [
        {"system": view.system, "model": model}
        | {_at(span): view.estimate(model, span).text() for span in (view.early, view.late)}
        | {"lead is larger early": "-" if model == view.reference else view.holds(model)}
        for view in views
        for model in view.models
    ]
    return Table(
        "systems",
        f"Systems side by side: AUC within fold, and the lead over {views[0].reference}",
        pd.DataFrame(rows),
    )


PAPER: list[Callable[[SystemView], Table]] = [students, auc, rmse]
_OTHERS = [auc_within_fold, overall, every_metric, leads, stayers, training_sizes, gap_shares, explanation, cold_starts]
_OTHERS += [mastery, agreement, groups, group_gaps, bounds, account, fits]


def tables_of(view: SystemView) -> dict[str, Table]:
    """Those that have anything to show."""
    built = (build(view) for build in (*PAPER, *_OTHERS))
    return {table.name: table for table in built if len(table.frame)}
