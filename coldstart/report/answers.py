"""The page's first screen: which model to use, how sure that is, and whether it matters, in plain words."""

from __future__ import annotations

from typing import NamedTuple

from coldstart.monitoring.window import day
from coldstart.report.study_findings import listed
from coldstart.report.view import SystemView
from kt_core.ranges import parse_range
from kt_core.settings import DEFAULT_SYSTEM


class Answer(NamedTuple):
    question: str
    choice: str
    how_sure: str
    whether_it_matters: str = ""


def data_name(view: SystemView) -> str:
    """The system's name; or, if the user gave none, its log's."""
    if view.system != DEFAULT_SYSTEM:
        return view.system
    first, *others = view.results.ledger.inputs[view.facts.input].logs
    if first.startswith(("sql:", "table:global_temp.")) or first.endswith("/frame.parquet"):
        return "your data"
    return first.rstrip("/").rpartition("/")[2] + (f" and {len(others):,} more" if others else "")


def data_sentence(view: SystemView) -> str:
    facts, window = view.facts, view.results.ledger.window
    everything = {"model": view.models[0], "metric": "base_rate", "opportunities": "all"}
    (overall,) = view.records("metrics", scope="overall", **everything)
    n_skills = len(view.table("metrics", scope="skill", **everything))
    said = f"{overall.responses:,} answers by {overall.students:,} students on {n_skills:,} skills"
    first, last = window.since or facts.earliest, window.until or facts.latest
    if first and last and first > "1973":  # Earlier times count from some start, and are no dates.
        said += f", from {first[:10]} {f'until {day(last)}' if window.until else f'to {last[:10]}'}"
    return f"{said}. {overall.value:.0%} of them are right."


def attempts(span: str) -> str:
    first, last = parse_range(span)
    if last == float("inf"):
        return f"from attempt {first} on"
    return f"at attempt {first}" if first == last else f"at attempts {first} to {last}"


def answers(view: SystemView) -> list[Answer]:
    if view.has_too_much_fallback:
        return []
    return [
        _answer(view, f"For first attempts ({attempts(view.early)})", view.early),
        _answer(view, f"For deciding mastery ({attempts(view.late)})", view.late),
    ]


def _answer(view: SystemView, question: str, span: str) -> Answer:
    ranking = view.ranking(span)
    if not ranking or not view.estimate(ranking[0], span).has_interval:
        few = "schools or classes" if view.has_too_few_clusters else "students or answers"
        return Answer(question, "Cannot tell", f"There are too few {few} to be sure of anything.")
    best, *others = ranking
    score = view.estimate(best, span)
    if not score.low > 0.5:
        return Answer(question, "Cannot tell", "No model is clearly better than tossing a coin.")
    pairs = f"Given a right and a wrong answer, {view.name(best)} picks the right one {score.value:.1%} of the time"
    if not others:
        return Answer(question, view.name(best), "It is the only model in this run.", f"{pairs}.")
    if level := view.level_with_best(span):
        choice = listed([view.name(name) for name in (best, *level)], "or")
        how_sure = "These are too close to call: which of them comes first could be luck."
    else:
        choice, how_sure = view.name(best), "Its lead over every other model is too large to be luck."
    rival, margin = others[0], view.settings.equivalence_margin
    lead = view.lead(best, rival, span)
    if lead.low >= margin:
        matters = "That is enough to matter."
    elif lead.high < margin:
        matters = "That is too little to matter."
    else:
        matters = "That may or may not be enough to matter."
    against = f"and {view.name(rival)} {view.estimate(rival, span).value:.1%}"
    return Answer(question, choice, how_sure, f"{pairs}, {against}. {matters}")
