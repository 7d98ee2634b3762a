"""report.html: one file, with its scripts and data inside it.

Each system's sections are rendered here. The first system's stand in the page, and the others wait, packed, until they
are chosen. The browser only draws the charts and the table of skills.
"""

from __future__ import annotations

from typing import Any

import pandas as pd
import yaml

from coldstart.monitoring.window import day
from coldstart.report import charts, skills
from coldstart.report.answers import answers, data_name, data_sentence
from coldstart.report.cells import Table
from coldstart.report.findings import findings
from coldstart.report.health import check_table, gate_table, health
from coldstart.report.html import Shown, copies_of, packed, render
from coldstart.report.model_names import Palette, description_of
from coldstart.report.study_findings import across_systems
from coldstart.report.system_charts import curve, specs_of
from coldstart.report.tables import verdicts
from coldstart.report.view import FINDINGS_METRIC, LONGEST_CURVE, SystemView
from coldstart.run_tables import RunTables
from kt_spark.evaluate.intervals import MIN_EACH_ANSWER, MIN_STUDENTS

# The systems share these evenly. The most practised skills come first.
_MOST_SKILLS_LISTED, _MOST_NUMBERS_OF_SKILLS = 40_000, 2_000_000
_LIMITS = {
    "students": MIN_STUDENTS,
    "each_answer": MIN_EACH_ANSWER,
    "few_students": charts.FEW_STUDENTS,
    "mastered": skills.MASTERED,
    "gain": skills.LEAST_GAIN,
    "curve": LONGEST_CURVE,
}


def render_report(
    results: RunTables, views: list[SystemView], tables: list[dict[str, Table]], baseline: RunTables | None
) -> str:
    ledger, titles = results.ledger, Palette(results.models).titles
    views = [view.with_titles() for view in views]
    systems = [_system(view, own, len(views)) for view, own in zip(views, tables, strict=True)]
    first_html = systems[0].pop("html") if systems else ""
    dropped = pd.DataFrame(results.gates["skills_that_dropped"]).rename(columns={"value": "change"})
    of_run = [
        Shown.of(Table("checks", "Checks on the data", check_table(results.gates.get("checks", []))), titles, 2),
        Shown.of(Table("gates", "Gates on the models", gate_table(results.gates["gates"])), titles, 4),
        Shown.of(Table("dropped", "Skills whose AUC within fold clearly fell", dropped), titles, 4),
    ]
    if len(views) > 1:
        of_run.append(Shown.of(verdicts(views), titles, n_labels=1, most=len(views)))
    shown = {table.name: table for table in of_run if table.lines}
    names = [view.system for view in views]
    return render(
        "report.html",
        title=_title(views),
        systems=names,
        first_html=first_html,
        data={"names": names, "systems": list(map(packed, systems)), "copies": copies_of(shown)},
        tables=shown,
        across_systems=across_systems(views),
        health=health(results.gates, len(ledger.systems) > 1, titles),
        window=_period(results),
        baseline=baseline and {"name": baseline.folder.root.name, "window": _period(baseline)},
        is_scheduled=bool(baseline or ledger.settings.get("models_from")),
        settings=yaml.safe_dump(
            ledger.model_dump(mode="json", include={"settings", "window", "versions"}),
            sort_keys=False,
            allow_unicode=True,
        ),
    )


def _title(views: list[SystemView]) -> str:
    if not views:
        return "an empty window"
    return data_name(views[0]) if len(views) == 1 else f"{len(views)} systems"


def _period(run: RunTables) -> str:
    ends = {"from": run.ledger.window.since, "until": run.ledger.window.until}
    return " ".join(f"{word} {day(instant)}" for word, instant in ends.items() if instant) or "the whole log"


def _system(view: SystemView, tables: dict[str, Table], n_systems: int) -> dict[str, Any]:
    titles, ledger, specs = view.palette.titles, view.results.ledger, specs_of(view)
    shown = {name: Shown.of(table, titles) for name, table in tables.items() if name != "skills"}
    listed = Shown.of(tables["skills"], titles, n_labels=1, most=_MOST_SKILLS_LISTED // n_systems)
    names = tables["skills"].frame["skill"].head(len(listed.lines))
    details = skills.skill_details(view, names, _MOST_NUMBERS_OF_SKILLS // n_systems)
    flags = tables["skills"].frame["flags"]
    html = render(
        "system.html",
        name=data_name(view) if n_systems > 1 else None,
        data_sentence=data_sentence(view),
        answers=answers(view),
        findings=findings(view),
        models={titles[model]: description_of(model) for model in view.models},
        notes=view.facts.notes,
        tables=shown,
        charts=specs,
        skills=listed,
        flag_counts={flag: int(flags.str.contains(flag).sum()) for flag in skills.FLAGS},
        n_detailed=len(details),
        withheld=ledger.stages.evaluate.groups_withheld if ledger.stages.evaluate else {},
        has_fallback=bool(view.fallback_shares),
        evaluation=view.settings,
        limits=_LIMITS,
    )
    of_skills = {
        "rows": [[name, *(text for text, _ in line.cells)] for name, line in zip(names, listed.lines, strict=True)],
        "details": details,
        "models": [titles[model] for model in view.models],
        "opportunities": list(map(int, view.singles)),
        "learningChart": charts.learning_curve(charts.Styles(view.palette, view.models)),
        "aucChart": curve(view, FINDINGS_METRIC, "top_skills", "AUC within fold") | {"data": None},
    }
    return {"html": html, "charts": specs, "copies": copies_of(shown | {"skills": listed}), "skills": of_skills}
