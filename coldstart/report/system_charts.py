"""Which charts a system gets."""

from __future__ import annotations

import pandas as pd

from coldstart.configuration.catalog import EXPLAINING_MODELS
from coldstart.report import charts
from coldstart.report.charts import Chart, Palette, Spec
from coldstart.report.view import FINDINGS_METRIC, SystemView
from kt_core.metrics import METRICS
from kt_core.storage.paths import file_name


def curve(view: SystemView, metric: str, scope: str, title: str, models: list[str] | None = None) -> Spec:
    models = models or view.models
    rows = view.table("metrics", metric=metric, scope=scope, opportunities=view.singles, model=models)
    rows = rows[rows["skill"].isin(view.top_skills)] if scope == "skill" else rows.drop(columns="skill")
    styles = Palette(view.results.models).encodings(models)
    return charts.by_opportunity(rows, styles, title, METRICS[metric].title, 0.5 if metric.startswith("auc") else None)


def specs_of(view: SystemView) -> dict[str, Spec]:
    palette = Palette(view.results.models)
    mean = f"mean of the {len(view.top_skills)} most practised skills"
    specs = {
        "auc": curve(view, "auc", "top_skills", f"AUC, {mean}"),
        "rmse": curve(view, "rmse", "top_skills", f"RMSE, {mean}"),
        "auc_within_fold": curve(view, FINDINGS_METRIC, "overall", "AUC within fold, all responses"),
        "auc_within_fold_top_skills": curve(view, FINDINGS_METRIC, "top_skills", f"AUC within fold, {mean}"),
    }
    if view.challengers and view.singles:
        leads = pd.DataFrame(
            {"model": model, "opportunities": span, **view.lead(model, view.reference, span)._asdict()}
            for model in view.challengers
            for span in view.singles
        )
        title = f"Lead over {view.reference}, all responses"
        specs["leads"] = charts.by_opportunity(
            leads, palette.encodings(view.challengers), title, "Difference in AUC within fold", 0
        )
    if view.explains:
        specs["explanation"] = curve(view, FINDINGS_METRIC, "overall", "Where the lead comes from", EXPLAINING_MODELS)
    for phase, span in (("early", view.early), ("late", view.late)):
        bins = view.table("calibration", opportunities=span, model=view.models).dropna(subset="low")
        specs[f"calibration_{phase}"] = charts.calibration(
            bins, palette.encodings(view.models), f"Calibration at {span}"
        )
    reached = view.table("attrition", opportunity=list(map(int, view.singles)))
    specs["attrition"] = charts.attrition(reached.groupby("opportunity", as_index=False)["students"].sum())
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
