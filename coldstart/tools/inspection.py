"""What a run would read, keep and drop. Nothing is written."""

from __future__ import annotations

from typing import Any

import pandas as pd
import pyarrow.compute as pc

from coldstart import console
from coldstart.engines import Engines
from coldstart.monitoring.window import Window
from coldstart.pipeline.prepare import describe_logs, open_sources, study_of
from coldstart.report.tables import account_of
from kt_core.manifest import SystemFacts
from kt_core.schemas import LAST_FALLBACK_OPPORTUNITY
from kt_core.settings import Settings
from kt_spark.evaluate.intervals import MIN_STUDENTS
from kt_spark.prepare.examine import examine

_SKILLS_NAMED = 10


def inspect_logs(settings: Settings) -> dict[str, Any]:
    """The manifest's account of these logs, with each system's attrition and thin skills."""
    study = study_of(settings, Window.resolve(settings), None)
    with Engines(settings) as engines:
        sources = open_sources(settings, study, None, engines.spark)
        logs = {name: examine(engines.spark(), name, source, study) for name, source in sources.items()}
        for log in logs.values():
            log.release()
    facts = describe_logs(logs).model_dump(mode="json", include={"inputs", "systems", "rows"})
    nothing = pd.DataFrame(columns=["system", "skill", "opportunity", "responses"])
    counted = pd.concat([part for log in logs.values() for part in log.censuses] or [nothing])
    for name, system in facts["systems"].items():
        counts = counted[counted["system"] == name]
        reached = counts.pivot_table("responses", "skill", "opportunity", "sum", fill_value=0)
        reached = reached.reindex(columns=range(1, LAST_FALLBACK_OPPORTUNITY + 1), fill_value=0)
        system |= {
            "skills": len(reached),
            "items": pc.sum(pc.equal(logs[system["input"]].items["system"], name), min_count=0).as_py(),
            "attrition": reached.sum().astype(int).tolist(),
            "thin_skills": reached.index[reached[3] < MIN_STUDENTS].tolist(),
        }
    return facts | {"objections": [objection for log in logs.values() for objection in log.objections]}


def show_inspection(facts: dict[str, Any]) -> None:
    for name, system in facts["systems"].items():
        log, rows = facts["inputs"][system["input"]], system["rows"]
        console.show(f"\nSystem {name}: {', '.join(log['logs'])}")
        console.show(f"Format: {log['format']}" + (f", {log['files']:,} file(s)" if log["files"] else ""))
        console.show("Columns: " + ", ".join(f"{role} = {column}" for role, column in log["columns"].items()))
        for table, path in log["side_tables"].items():
            console.show(f"Side table: {table} = {path}")
        if len(log["skill_models"]) > 1:
            console.show(f"Skill models: {', '.join(log['skill_models'])}")
        console.show(
            f"{rows['kept']:,} responses, {system['students']:,} students, {system['items']:,} items, "
            f"{system['skills']:,} skills. Retries: {system['retry_share']:.1%} of responses."
        )
        console.show_table(
            "The account of rows", account_of(SystemFacts(**{key: system[key] for key in SystemFacts.model_fields}))
        )
        attrition = pd.DataFrame([system["attrition"]], columns=range(1, len(system["attrition"]) + 1))
        console.show_table("Responses at each opportunity, all skills", attrition)
        thin = system["thin_skills"]
        line = f"\nSkills with fewer than {MIN_STUDENTS} students at a third opportunity ({len(thin)})"
        if thin:
            line += ": " + "; ".join(thin[:_SKILLS_NAMED])
        if len(thin) > _SKILLS_NAMED:
            line += "; ..."
        console.show(line)
        for note in system["notes"]:
            console.show(f"Note: {note}")
    for objection in facts["objections"]:
        console.show(f"\nA run would stop here. {objection}")
