"""report.html: one file, with its scripts and data inside it."""

from __future__ import annotations

from functools import cache
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd
import vl_convert
import yaml
from jinja2 import Environment, FunctionLoader, StrictUndefined

from coldstart.report.exports import cell_text
from coldstart.report.findings import findings
from coldstart.report.system_charts import curve, specs_of
from coldstart.report.tables import Table, across_systems
from coldstart.report.terminal import gate_table
from coldstart.report.view import FINDINGS_METRIC, SystemView
from coldstart.run_tables import RunTables
from kt_core.machine import cache_folder
from kt_core.storage.location import Location
from kt_spark.evaluate.intervals import MIN_EACH_ANSWER, MIN_STUDENTS

# The skills that can be called up share about this many bytes, the most practised first.
_SKILL_BYTES = 6_000_000
_SKILL_METRICS = (FINDINGS_METRIC, "rmse")
_ROWS_SHOWN = 300


def render(template: str, **context: Any) -> str:
    def load(name: str) -> str:
        return (files("coldstart.report") / "templates" / name).read_text(encoding="utf-8")

    environment = Environment(loader=FunctionLoader(load), autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["cell"] = cell_text
    return environment.get_template(template).render(vega=_vega(), rows_shown=_ROWS_SHOWN, **context)


@cache
def _vega() -> str:
    """Bundling Vega takes over two seconds, so the bundle is kept."""
    folder, snippet = cache_folder(), "window.vegaEmbed = vegaEmbed;"
    if folder is None:
        return vl_convert.javascript_bundle(snippet)
    kept = Location.of(str(folder / f"vega-{version('vl-convert-python')}.js"))
    if not kept.exists():
        kept.write_text(vl_convert.javascript_bundle(snippet))
    return kept.read_bytes().decode()


def render_report(results: RunTables, views: list[SystemView], tables: list[dict[str, Table]]) -> str:
    systems, data = [], []
    for view, own in zip(views, tables, strict=True):
        specs = specs_of(view)
        skills, n_skills = _skills(view, _SKILL_BYTES // len(views))
        templates = [curve(view, metric, "top_skills", "") | {"data": None} for metric in _SKILL_METRICS]
        data.append(
            {
                "charts": specs,
                "skills": skills,
                "skillCharts": templates,
                "models": view.models,
                "spans": view.singles,
            }
        )
        systems.append(
            {
                "name": view.system,
                "facts": results.ledger.systems[view.system],
                "findings": findings(view),
                "tables": own,
                "charts": specs,
                "skills_left_out": n_skills - len(skills),
                "margin": view.settings.equivalence_margin,
            }
        )
    ledger = results.ledger
    return render(
        "report.html",
        systems=systems,
        data=data,
        manifest=ledger,
        given=[name for name, fit in ledger.fits.items() if fit.kind == "given"],
        has_own_fits=any(fit.kind != "given" for fit in ledger.fits.values()),
        verdicts=results.gates,
        gates=Table("gates", "Gates", gate_table(results.gates["gates"])),
        dropped=Table(
            "dropped",
            "Skills whose AUC within fold clearly fell",
            pd.DataFrame(results.gates["skills_that_dropped"]),
        ),
        overview=across_systems(views) if len(views) > 1 else None,
        withheld=ledger.stages.evaluate.groups_withheld if ledger.stages.evaluate else {},
        settings=yaml.safe_dump(
            ledger.model_dump(mode="json", include={"settings", "window", "versions"}),
            sort_keys=False,
            allow_unicode=True,
        ),
        min_students=MIN_STUDENTS,
        min_each=MIN_EACH_ANSWER,
    )


def _skills(view: SystemView, budget: int) -> tuple[list[dict[str, Any]], int]:
    """Each skill's curves in thousandths (metric, model, opportunity, value/low/high), students and parameters."""
    attrition = view.table("attrition")
    names = attrition.groupby("skill")["students"].sum().sort_values(ascending=False, kind="stable").index
    parameters = view.table("parameters", model=view.models)
    parameters = parameters[parameters["fold"].isna() & parameters["item"].isna()]
    size = 5 * 3 * len(_SKILL_METRICS) * len(view.models) * len(view.singles) + 50 * (len(parameters) // len(names) + 2)
    shown = names[: np.searchsorted(np.cumsum(size + 2 * names.str.len()), budget) or 1]
    axes = {
        "skill": list(shown),
        "metric": list(_SKILL_METRICS),
        "model": view.models,
        "opportunities": view.singles,
    }
    rows = view.table("metrics", scope="skill", **axes).set_index(list(axes))[["value", "low", "high"]]
    values = rows.reindex(pd.MultiIndex.from_product(list(axes.values()))).to_numpy().reshape(len(shown), -1)
    thousandths = np.where(np.isnan(values), -1, np.rint(1000 * values)).astype(int).tolist()
    reached = attrition[attrition["opportunity"].isin(list(map(int, view.singles)))]
    reached = reached.pivot(index="skill", columns="opportunity", values="students")
    students = (
        reached.reindex(index=shown, columns=list(map(int, view.singles))).fillna(0).astype(int).to_numpy().tolist()
    )
    fitted: dict[str, list[Any]] = {}
    for row in parameters[parameters["skill"].isin(shown)].itertuples():
        fitted.setdefault(row.skill, []).append([row.model, row.parameter, round(row.value, 3), int(row.on_bound)])
    skills = zip(shown, thousandths, students, strict=True)
    return [
        {"name": name, "curves": c, "students": s, "parameters": fitted.get(name, [])} for name, c, s in skills
    ], len(names)
