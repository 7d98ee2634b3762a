"""The report's tables, each built once for the terminal, the page and the exported files."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd

from coldstart.configuration.catalog import EXPLANATION
from coldstart.report.answers import answers
from coldstart.report.cells import Estimate, Share, Table
from coldstart.report.study_findings import ALPHA, by_training_size, judged_gaps
from coldstart.report.view import FINDINGS_METRIC, SystemView
from kt_core.manifest import SystemFacts
from kt_core.metrics import METRICS

MEAN = "Mean of these skills"
_SCOPES = {"overall": "all responses", "top_skills": "top skills"}


def _at(span: str) -> str:
    """A spreadsheet would take a heading of `3-8` for a date."""
    return "all" if span == "all" else f"at {span}"


def _spread(
    rows: Iterable[Any], labels: Callable[[Any], dict[str, Any]], heading: Callable[[Any], str], pattern: str = ".3f"
) -> pd.DataFrame:
    """A line for each set of labels and a column for each heading, in order of appearance."""
    lines: dict[tuple[Any, ...], dict[str, Any]] = {}
    for row in rows:
        own = labels(row)
        lines.setdefault(tuple(own.values()), own)[heading(row)] = Estimate.of(row, pattern)
    return pd.DataFrame(lines.values())


def _columns(*names: str) -> Callable[[Any], dict[str, Any]]:
    return lambda row: {name: getattr(row, name) for name in names}


def _span(row: Any) -> str:
    return _at(row.opportunities)


def students(view: SystemView) -> Table:
    rows = view.table("attrition", skill=view.top_skills).pivot(index="skill", columns="opportunity", values="students")
    reached = rows.reindex(index=sorted(view.top_skills), columns=list(map(int, view.singles))).fillna(0).astype(int)
    reached.columns = list(map(_at, view.singles))
    return Table("table1_students", "Table 1. Students who reach each opportunity", reached.reset_index())


def _by_opportunity(view: SystemView, metric: str) -> pd.DataFrame:
    spans = [label for label in view.settings.opportunities if label not in (view.early, view.late, "all")]
    spans = spans or view.settings.ranges()
    of_skills = view.records("metrics", metric=metric, skill=view.top_skills)
    values = {(row.skill, row.model, row.opportunities): Estimate.of(row) for row in of_skills}
    rows = [[MEAN, model, *(view.estimate(model, s, "top_skills", metric) for s in spans)] for model in view.models]
    rows += [
        [skill, model, *(values.get((skill, model, span), Estimate()) for span in spans)]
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
    rows = [{"model": model} | {_at(span): view.estimate(model, span) for span in spans} for model in view.models]
    return Table("overall", "AUC within fold, all responses", pd.DataFrame(rows))


def every_metric(view: SystemView) -> Table:
    rows = view.records("metrics", scope="overall", model=view.models, opportunities=[view.early, view.late])
    frame = _spread(
        sorted(rows, key=lambda row: row.metric),
        lambda row: {"metric": METRICS[row.metric].title, "model": row.model},
        _span,
    )
    return Table("every_metric", "Every metric, all responses", frame)


def leads(view: SystemView) -> Table:
    verdicts = view.records("equivalence")

    def equivalent_from(model: str, scope: str) -> str:
        rows = (row for row in verdicts if {row.model, row.baseline} == {model, view.reference} and row.scope == scope)
        return next(
            (f"{row.from_opportunity:.0f}" if row.verdict == "equivalent" else row.verdict for row in rows), "-"
        )

    rows = [
        {
            "model": model,
            "scope": label,
            **{f"lead {_at(span)}": view.lead(model, view.reference, span, scope) for span in (view.early, view.late)},
            "difference": view.lead_change(model, view.reference, scope),
            "larger early": view.holds(model, scope),
            "equivalent from": equivalent_from(model, scope),
        }
        for model in view.challengers
        for scope, label in _SCOPES.items()
    ]
    return Table("leads", f"Lead over {view.palette.titles[view.reference]} in AUC within fold", pd.DataFrame(rows))


def stayers(view: SystemView) -> Table:
    wanted = {"metric": FINDINGS_METRIC, "scope": "overall", "opportunities": [*view.singles, view.early, view.late]}
    rows = view.records("stayers", model=view.models, **wanted) if view.results.has("stayers") else []
    return Table("stayers", "AUC within fold among stayers", _spread(rows, _columns("model"), _span))


def training_sizes(view: SystemView) -> Table:
    rows = (row for span in (view.early, view.late) for row in by_training_size(view, span).itertuples())
    frame = _spread(
        rows,
        lambda row: {"opportunities": _span(row), "training students": row.training_students},
        lambda row: row.model,
    )
    return Table("training_sizes", "AUC within fold by the number of training students", frame)


def repeats(view: SystemView) -> Table:
    wanted = {"metric": FINDINGS_METRIC, "scope": "overall", "opportunities": [view.early, view.late, "all"]}
    rows = view.records("repeats", model=view.models, **wanted) if view.results.has("repeats") else []
    frame = _spread(sorted(rows, key=lambda row: view.models.index(row.model)), _columns("model", "repeat"), _span)
    return Table("repeats", "AUC within fold in each repeat", frame)


def gap_shares(view: SystemView) -> Table:
    lines: dict[str, dict[str, Any]] = {}
    for row in view.records("gap_shares", model=view.models, baseline=view.models):
        if view.reference in (row.model, row.baseline):
            start = {"opportunity": row.opportunities, "share of responses": Share(row.share_of_responses)}
            model = row.baseline if row.model == view.reference else row.model
            lines.setdefault(row.opportunities, start)[f"share of gap: {model}"] = Estimate.of(row, ".0%")
    title = f"Where the gap from {view.palette.titles[view.reference]} in Brier score arises"
    return Table("gap_shares", title, pd.DataFrame(lines.values()))


def explanation(view: SystemView) -> Table:
    spans = dict.fromkeys([*view.singles[:3], view.early, view.late])
    gains = EXPLANATION if view.explains else []
    rows = [
        {"gain from": thing, "models": f"{model} less {over}"} | {_at(s): view.lead(model, over, s) for s in spans}
        for model, over, thing in gains
    ]
    return Table("explanation", "What each kind of evidence adds to AUC within fold", pd.DataFrame(rows))


def cold_start_names(view: SystemView) -> dict[str, str]:
    return {
        "new_student": f"a student's first {view.settings.new_student_responses} responses",
        "unseen_item": "items unseen in training",
        "unseen_skill": "skills unseen in training",
    }


def cold_starts(view: SystemView) -> Table:
    rows = view.records("cold_starts", metric=FINDINGS_METRIC, opportunities="all", model=view.models)
    names = cold_start_names(view)
    frame = _spread(
        rows, lambda row: {"stratum": names[row.cold_start], "responses": row.responses}, lambda row: row.model
    )
    return Table("cold_starts", "Other kinds of cold start: AUC within fold", frame)


def _of_mastery(view: SystemView, of_pairs: bool, labels: Callable[[Any], dict[str, Any]]) -> pd.DataFrame:
    wanted = {"model": view.models, "baseline": view.models if of_pairs else [None]}
    rows = sorted(
        (row for row in view.records("mastery", **wanted) if row.metric != "mastered"), key=lambda row: row.threshold
    )
    return _spread(rows, labels, lambda row: row.metric.replace("_", " "), ".2f")


def mastery(view: SystemView) -> Table:
    rules = {"p": "P(correct)", "p_mastered": "P(mastered)"}
    frame = _of_mastery(
        view, False, lambda row: {"threshold": row.threshold, "model": row.model, "rule": rules[row.basis]}
    )
    return Table("mastery", "Mastery decisions", frame)


def agreement(view: SystemView) -> Table:
    frame = _of_mastery(view, True, _columns("threshold", "model", "baseline"))
    return Table("mastery_agreement", "How often two models decide alike", frame)


def _of_groups(view: SystemView, name: str, index: list[str]) -> pd.DataFrame:
    if not view.results.has(name):
        return pd.DataFrame()
    rows = view.table(name, metric=FINDINGS_METRIC, opportunities=[view.early, view.late, "all"], model=view.models)
    return _spread(rows.sort_values(index, kind="stable").itertuples(), _columns(*index, "model"), _span)


def groups(view: SystemView) -> Table:
    return Table("groups", "Groups: AUC within fold", _of_groups(view, "groups", ["column", "group"]))


def group_gaps(view: SystemView) -> Table:
    frame = _of_groups(view, "group_gaps", ["column", "group", "versus"])
    return Table("group_gaps", "Gaps between groups: AUC within fold", frame)


def tested_gaps(view: SystemView) -> Table:
    """Those that the findings judge, the clearest first."""
    gaps = judged_gaps(view).sort_values("p_value").itertuples() if view.results.has("group_gaps") else []
    rows = [
        _columns("column", "group", "versus")(row)
        | {"gap": Estimate.of(row), "adjusted p": row.p_adjusted, "clear": "yes" if row.p_adjusted < ALPHA else "no"}
        for row in gaps
    ]
    title = f"Gaps in the AUC of {view.palette.titles[view.leader or view.reference]}, allowing for how many there are"
    return Table("tested_gaps", title, pd.DataFrame(rows))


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
    return Table("rows", "The account of rows", account_of(view.facts))


def account_of(system: SystemFacts) -> pd.DataFrame:
    rows = system.rows
    lines = [("read", rows.read), *((f"dropped: {reason}", n) for reason, n in rows.dropped.items())]
    lines += [("kept", rows.kept), *((f"kept, with {rule}", n) for rule, n in system.kept_with.items())]
    if system.scored != rows.kept:
        lines.append(("scored", system.scored))
    return pd.DataFrame(lines, columns=["rows", "count"])


def fits(view: SystemView) -> Table:
    share = view.facts.training_share
    trained_on = {
        "fitted": "all training students" if share == 1 else f"a sample of {share:.0%} of the responses",
        "frozen": "saved models",
        "given": "predictions given",
    }
    rows = []
    for model, fit in view.results.ledger.fits.items():
        own = fit.systems.get(view.system)
        rows.append(
            {
                "model": model,
                "trained on": trained_on[fit.kind],
                "fallback rows": own.fallback if own else 0,
                "rows missing": fit.missing,
                "fitted on": ", ".join(sorted({part.device or "unknown" for part in fit.parts})) or "-",
                "CPU seconds": own.seconds if own else math.nan,
            }
        )
    return Table("fits", "Fits", pd.DataFrame(rows))


def across_systems(views: list[SystemView]) -> Table:
    rows = [
        {"system": view.system, "model": model}
        | {_at(span): view.estimate(model, span) for span in (view.early, view.late)}
        | {"lead is larger early": "-" if model == view.reference else view.holds(model)}
        for view in views
        for model in view.models
    ]
    return Table(
        "systems",
        f"Systems side by side: AUC within fold, and the lead over {views[0].palette.titles[views[0].reference]}",
        pd.DataFrame(rows),
    )


def verdicts(views: list[SystemView]) -> Table:
    """One line for each system."""
    model, over = views[0].leader, views[0].reference
    rows = []
    for view in views:
        row: dict[str, Any] = {"system": view.system}
        if model is not None:
            row["the paper's finding holds"] = view.holds(model)
            row |= {f"lead {_at(span)}": view.lead(model, over, span) for span in (view.early, view.late)}
        choices = [answer.choice for answer in answers(view)] or ["Cannot tell"] * 2
        row |= {f"best {_at(span)}": choice for span, choice in zip((view.early, view.late), choices, strict=True)}
        rows.append(row | {"responses": view.facts.scored})
    titles = views[0].palette.titles
    title = f"The lead of {titles[model]} over {titles[over]} in each system" if model else "The systems"
    return Table("verdicts", title, pd.DataFrame(rows))


PAPER: list[Callable[[SystemView], Table]] = [students, auc, rmse]
_OTHERS = [
    auc_within_fold,
    overall,
    every_metric,
    leads,
    stayers,
    training_sizes,
    repeats,
    gap_shares,
    explanation,
    cold_starts,
    mastery,
    agreement,
    groups,
    group_gaps,
    tested_gaps,
    bounds,
    account,
    fits,
]


def tables_of(view: SystemView) -> dict[str, Table]:
    """Those that have anything to show."""
    built = (build(view) for build in (*PAPER, *_OTHERS))
    return {table.name: table for table in built if len(table.frame)}
