"""The findings, as plain sentences computed from the results."""

from __future__ import annotations

from typing import NamedTuple

from coldstart.configuration.catalog import EXPLANATION
from coldstart.report import study_findings
from coldstart.report.cells import Estimate
from coldstart.report.view import FINDINGS_METRIC, SystemView
from kt_core.ranges import parse_range

_FALLBACK_TO_MENTION = 0.01  # Of the rows.


class Finding(NamedTuple):
    section: str  # Of the page.
    heading: str
    text: str

    def __str__(self) -> str:
        return f"{self.heading} {self.text}"


def findings(view: SystemView) -> list[Finding]:
    if view.has_too_much_fallback:
        return [
            Finding(
                "answer",
                "The models cannot be judged.",
                f"{_fallback(view)} Check that skills are named as in training.",
            )
        ]
    found = [
        ("attempts", "Choosing the next skill.", _best(view, view.early)),
        ("mastery", "Deciding mastery.", _best(view, view.late) + agreement(view)),
    ]
    if view.leader is not None:
        found.append(
            ("attempts", "The cold start.", " ".join(filter(None, [_lead(view), _share(view), _equivalence(view)])))
        )
        found.append(("stayers", "Is it only attrition?", study_findings.stayers(view)))
        found.append(("skills", "Skill by skill.", study_findings.skills(view)))
    found.append(("groups", "Is it as good for everyone?", study_findings.groups(view)))
    found.append(("sizes", "How many students does it take?", study_findings.training_sizes(view)))
    if {"bkt", "bkt-prior"} <= {*view.models}:
        found.append(("attempts", "Curing BKT's cold start.", _cure(view)))
    found.append(("answer", "How the models were tested.", study_findings.design(view)))
    if view.explains:
        found.append(("attempts", "Where the lead comes from.", _explanation(view)))
    if view.fallback_share >= _FALLBACK_TO_MENTION:
        found.append(("new", "New skills.", f"{_fallback(view)} {_on_new_skills(view)}"))
    return [Finding(section, heading, text) for section, heading, text in found if text]


def _fallback(view: SystemView) -> str:
    return (
        f"{view.fallback_share:.0%} of the rows scored are on skills that training never met. There the fallback, "
        f"which is the usual rate of right answers at that opportunity, stands in for "
        f"{', '.join(map(view.name, view.fallback_shares))}."
    )


def _on_new_skills(view: SystemView) -> str:
    others = [model for model in view.models if model not in view.fallback_shares]
    rows = view.table("cold_starts", cold_start="unseen_skill", metric=FINDINGS_METRIC, opportunities="all")
    rows = rows[rows["model"].isin(others)].dropna(subset="value").sort_values("value", ascending=False)
    if rows.empty:
        return "That makes the models look more alike than they are."
    best = next(rows.itertuples())
    return (
        f"Of the models that can predict those, {view.name(best.model)} has the highest AUC there: {Estimate.of(best)}."
    )


def _cure(view: SystemView) -> str:
    """On the top skills, where a skill's own ease plays no part, as in the paper."""
    span = view.first_span
    gain = view.lead("bkt-prior", "bkt", span, "top_skills")
    start = (
        f"At opportunity {span} of the top skills, starting each skill from the student's answers on the others "
        f"({view.name('bkt-prior')}) changes BKT's AUC by {gain}."
    )
    gaps = {model: view.lead(model, "bkt", span, "top_skills") for model in view.models if model != "bkt-prior"}
    clear = {model: gap for model, gap in gaps.items() if gap.low > 0}
    if not gain.low > 0:
        return f"{start} The data do not show that it helps."
    if not clear:
        return f"{start} No other model in this run clearly leads BKT there."
    rival = max(clear, key=lambda model: clear[model].value)
    share = gain.value / clear[rival].value
    closed = f"{share:.0%}" if share < 1 else "all"
    return f"{start} That closes {closed} of the gap of {clear[rival]} between BKT and {view.name(rival)}."


def _best(view: SystemView, span: str) -> str:
    ranking = view.ranking(span)
    start = f"At opportunities {span},"
    if not ranking:
        return f"{start} the data cannot tell: there are no right and wrong answers to compare."
    best = ranking[0]
    score = f"AUC {view.estimate(best, span)}"
    if not view.estimate(best, span).has_interval:
        few = "clusters" if view.has_too_few_clusters else "students or answers"
        return f"{start} the data cannot tell: there are too few {few} for an interval ({view.name(best)}: {score})."
    if not view.estimate(best, span).low > 0.5:
        return f"{start} the data cannot tell any model from chance ({view.name(best)}: {score})."
    if len(ranking) == 1:
        return f"{start} {view.name(best)} has {score}."
    level = view.level_with_best(span)
    lead = view.lead(best, ranking[1], span)
    if level:
        undecided = f"{start} the data cannot tell {view.name(best)} from {' or '.join(map(view.name, level))}"
        return f"{undecided}: {view.name(best)} has {score}, and its lead over {view.name(ranking[1])} is {lead}."
    return f"{start} {view.name(best)} predicts best, with {score}. It leads {view.name(ranking[1])} by {lead}."


def agreement(view: SystemView) -> str:
    best = view.ranking(view.late)[:2]
    thresholds = view.settings.mastery_thresholds
    threshold = min(thresholds, key=lambda value: abs(value - 0.8))
    if len(best) < 2:
        return ""
    shares = view.of_pair("mastery", *best, threshold=threshold).set_index("metric")["value"].dropna()
    if "either_declares" not in shares:
        return ""
    rule = f"With mastery declared at P(correct) of {threshold:g}"
    if "same_opportunity_if_declared" not in shares:
        return f" {rule}, neither {view.name(best[0])} nor {view.name(best[1])} ever declares it."
    return (
        f" {rule}, {view.name(best[0])} or {view.name(best[1])} declares it in "
        f"{shares['either_declares']:.0%} of cases. In {shares['same_opportunity_if_declared']:.0%} of those, both do "
        "so at the same opportunity."
    )


def _lead(view: SystemView) -> str:
    model, over = view.pair
    early, late = (view.lead(model, over, span) for span in (view.early, view.late))
    change = view.lead_change(model, over)
    leads = (
        f"The lead of {view.name(model)} over {view.name(over)} is {early} at {view.early} and {late} at {view.late}."
    )
    if not change.excludes_zero:
        return f"{leads} The data cannot tell whether it changes with practice."
    size = change if change.value > 0 else change.negated()
    return f"{leads} It {'shrinks' if change.value > 0 else 'grows'} with practice, by {size}."


def _share(view: SystemView) -> str:
    low, high = parse_range(view.early)
    spans = [label for label in view.singles if low <= int(label) <= high]
    rows = view.of_pair("gap_shares", str(view.leader), view.reference, opportunities=spans)
    if len(rows) != high - low + 1 or rows["value"].isna().any():
        return ""
    start = f"Opportunities {view.early} are {rows['share_of_responses'].sum():.0%} of the responses"
    if rows["value"].sum() < 0:
        return f"{start}, and there the gap between the two in Brier score runs the other way."
    return f"{start} and give {rows['value'].sum():.0%} of the gap between the two in Brier score."


def _equivalence(view: SystemView) -> str:
    rows = view.of_pair("equivalence", str(view.leader), view.reference, scope="overall")
    if rows.empty:
        return ""
    row = next(rows.itertuples())
    margin = f"{row.margin:g} AUC"
    if row.verdict == "equivalent":
        return f"They are equivalent, within {margin}, from opportunity {row.from_opportunity:.0f} to {row.through}."
    if row.verdict == "different":
        return f"At opportunity {row.through} they still differ by more than {margin}."
    return f"Up to opportunity {row.through}, the data cannot show them to be equivalent within {margin}."


def _explanation(view: SystemView) -> str:
    span = view.first_span
    skills, item, both, memory = (view.lead(model, over, span) for model, over, _ in EXPLANATION)
    gap = view.lead("lr-skills", "lr-item", span)
    larger = "other skills matter more" if gap.value > 0 else "the item matters more"
    verdict = f"So {larger}." if gap.excludes_zero else "The data cannot tell which matters more."
    return (
        f"At opportunity {span}, a logistic model of the skill's own history gains {skills} AUC from the "
        f"student's answers on other skills, {item} from item difficulty, and {both} from both. "
        f"{verdict} DKVMN loses {memory} when each skill's history is kept apart."
    )
