"""Which charts a system gets."""

from __future__ import annotations

from dataclasses import asdict

import pandas as pd

from coldstart.configuration.catalog import EXPLAINING_MODELS
from coldstart.report import charts
from coldstart.report.charts import Chart, Spec, Styles
from coldstart.report.study_findings import by_training_size
from coldstart.report.tables import cold_start_names
from coldstart.report.view import FINDINGS_METRIC, SystemView
from kt_core.metrics import METRICS
from kt_core.storage.paths import file_name

MOST_GROUPS_DRAWN = 24


def curve(
    view: SystemView, metric: str, scope: str, title: str, models: list[str] | None = None, table: str = "metrics"
) -> Spec:
    models = models or view.models
    rows = view.table(table, metric=metric, scope=scope, opportunities=view.singles, model=models)
    rows = rows[rows["skill"].isin(view.top_skills)] if scope == "skill" else rows.drop(columns="skill")
    styles = Styles(view.palette, models)
    return charts.by_opportunity(rows, styles, title, METRICS[metric].title, 0.5 if metric.startswith("auc") else None)


def specs_of(view: SystemView) -> dict[str, Spec]:
    styles = Styles(view.palette, view.models)
    mean = f"mean of the {len(view.top_skills)} most practised skills"
    specs = {
        "auc": curve(view, "auc", "top_skills", f"AUC, {mean}"),
        "rmse": curve(view, "rmse", "top_skills", f"RMSE, {mean}"),
        "auc_within_fold": curve(view, FINDINGS_METRIC, "overall", "AUC within fold, all responses"),
        "auc_within_fold_top_skills": curve(view, FINDINGS_METRIC, "top_skills", f"AUC within fold, {mean}"),
    }
    if view.challengers and view.singles:
        leads = pd.DataFrame(
            {"model": model, "opportunities": span, **asdict(view.lead(model, view.reference, span))}
            for model in view.challengers
            for span in view.singles
        )
        title = f"Lead over {view.palette.titles[view.reference]}, all responses"
        specs["leads"] = charts.by_opportunity(
            leads, Styles(view.palette, view.challengers), title, "Difference in AUC within fold", 0
        )
    if view.explains:
        specs["explanation"] = curve(view, FINDINGS_METRIC, "overall", "Where the lead comes from", EXPLAINING_MODELS)
    for phase, span in (("early", view.early), ("late", view.late)):
        bins = view.table("calibration", opportunities=span, model=view.models).dropna(subset="low")
        specs[f"calibration_{phase}"] = charts.calibration(bins, styles, f"Calibration at {span}")
    reached = view.table("attrition", opportunity=list(map(int, view.singles)))
    specs["attrition"] = charts.attrition(reached.groupby("opportunity", as_index=False)["students"].sum())
    return specs | _of_designs(view, styles)


def _of_designs(view: SystemView, styles: Styles) -> dict[str, Spec]:
    has, specs, y_title = view.results.has, {}, METRICS[FINDINGS_METRIC].title
    wanted = {"metric": FINDINGS_METRIC, "model": view.models}

    def add_dots(name: str, title: str, rows: pd.DataFrame, label: pd.Series) -> None:
        rows = rows.assign(label=label).dropna(subset="value")
        if len(rows):
            specs[name] = charts.dots(rows, styles, title, y_title)

    if has("stayers"):
        specs["stayers"] = curve(view, FINDINGS_METRIC, "overall", "Only the students who stay", table="stayers")
    rows = view.table("cold_starts", opportunities="all", **wanted)
    add_dots("cold_starts", "Other kinds of cold start", rows, rows["cold_start"].map(cold_start_names(view)))
    if has("groups"):
        rows = view.table("groups", opportunities="all", **wanted)
        labels = rows["column"] + ": " + rows["group"]
        largest = rows.groupby(labels)["students"].max().nlargest(MOST_GROUPS_DRAWN).index
        title = "Each group" if labels.nunique() <= MOST_GROUPS_DRAWN else f"The {MOST_GROUPS_DRAWN} largest groups"
        add_dots("groups", title, rows[labels.isin(largest)], labels[labels.isin(largest)])
    for phase, span in (("early", view.early), ("late", view.late)):
        if has("repeats"):
            rows = view.table("repeats", scope="overall", opportunities=span, **wanted)
            add_dots(f"repeats_{phase}", f"Each repeat, at {span}", rows, "repeat " + rows["repeat"].astype(str))
        if len(rows := by_training_size(view, span)):
            x = {"type": "ordinal", "title": "Training students", "axis": {"labelAngle": 0}}
            x["scale"] = {"type": "point", "padding": 0.3, "domain": rows["training_students"].unique().tolist()}
            sizes = rows.assign(x=rows["training_students"]).drop(columns="skill")
            specs[f"training_sizes_{phase}"] = charts.curves(sizes, styles, f"At opportunities {span}", x, y_title)
    return specs


def _panels_of(view: SystemView) -> dict[str, Spec]:
    """A panel for each top skill. The page does without these, since any skill can be called up there."""
    return {
        f"{metric}_by_skill": charts.for_each_skill(
            curve(view, metric, "skill", f"{metric.upper()} on the most practised skills")
        )
        for metric in ("auc", "rmse")
    }


def charts_of(views: list[SystemView]) -> dict[str, Chart]:
    """With several systems, each name starts with its system's."""
    return {
        f"{file_name(view.system)}-{name}" if len(views) > 1 else name: Chart(spec)
        for view in views
        for name, spec in (specs_of(view) | _panels_of(view)).items()
    }
