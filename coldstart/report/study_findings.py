"""The findings on a study's design, its stayers, skills, groups, training sizes and systems. Each may be empty."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from coldstart.monitoring.window import day
from coldstart.report.cells import Estimate
from coldstart.report.view import FINDINGS_METRIC, SystemView
from kt_core.settings import Settings

ALPHA = 0.05
_CLOSE_TO_BEST = 0.01
_MOST_NAMED = 3


def design(view: SystemView) -> str:
    ledger = view.results.ledger
    facts, window = view.facts, ledger.window
    column = Settings.model_construct(split=ledger.settings.get("split", "students")).split_column
    kinds = {fit.kind for fit in ledger.fits.values()}
    if kinds == {"given"}:
        return "The predictions were made elsewhere, so nothing here shows what their models had seen."
    said = ["The models that coldstart fitted never saw the student whom they predict."]
    if facts.clusters:
        intervals = "too few for intervals" if view.has_too_few_clusters else "which the intervals take as their units"
        said = [
            f"Each {column} is predicted by models that were trained on the others. There are "
            f"{facts.clusters:,} such clusters, {intervals}."
        ]
    if window.trains_before:
        said.append(
            f"This is a split by time: training used only what came before {day(window.trains_before)}, and only "
            f"responses from {day(str(window.since))} on are scored."
        )
    elif window.since and "fitted" in kinds:
        said.append(
            f"Only responses from {day(window.since)} on are scored, but this is not a split by time: the fits also "
            "learned from other students' responses in that window. For a forecast, set split to time:DATE."
        )
    if given := [view.name(name) for name, fit in ledger.fits.items() if fit.kind == "given"]:
        said.append(
            f"The predictions of {listed(given)} were made elsewhere, so nothing here shows what they had seen. Unless "
            "the log gives their folds, a difference that involves them is claimed only if it also holds across folds."
        )
    if "frozen" in kinds:
        said.append("The saved models of an earlier run were used as they were.")
    if view.results.has("repeats"):
        n_repeats = view.table("repeats")["repeat"].max()
        said.append(
            f"The figures are means over {n_repeats} cross-validations, and the intervals include the "
            "randomness of refitting."
        )
    return " ".join(said)


def stayers(view: SystemView) -> str:
    if not view.results.has("stayers") or view.settings.last_opportunity == 1:
        return ""
    model, over = view.pair
    everyone = view.lead_change(model, over)
    staying = view.lead_change(model, over, table="stayer_lead_changes")
    who = f"students who reach opportunity {view.settings.last_opportunity} of a skill"
    if not staying.has_interval:
        return f"The data cannot tell: the figures on the {who} have no interval." if everyone.has_interval else ""
    way, size = ("shrinks", staying) if staying.value > 0 else ("grows", staying.negated())
    for_all = everyone.value if staying.value > 0 else -everyone.value
    start = (
        f"Early and late opportunities are reached by different students. Among only the {who}, the lead of "
        f"{view.name(model)} {way} with practice by {size}, against {for_all:z.3f} for everyone."
    )
    if not everyone.excludes_zero:
        if staying.excludes_zero:
            return f"{start} The change shows only among them."
        return f"{start} Neither change can be told from zero."
    if not staying.excludes_zero:
        return f"{start} So the data cannot show that the conclusion survives."
    return f"{start} So the conclusion {'survives' if for_all > 0 else 'does not survive: it is reversed'}."


def skills(view: SystemView) -> str:
    model, over = view.pair
    rows = view.of_pair("differences", model, over, scope="skill", opportunities=view.early).dropna(subset="p_adjusted")
    if len(rows) < 2:
        return ""
    rows = rows.assign(lead=rows["value"].where(rows["model"] == model, -rows["value"]))
    clear = rows[rows["p_adjusted"] < ALPHA].sort_values("lead", key=abs, ascending=False)
    start = f"At opportunities {view.early}, {len(rows):,} skills have enough data to compare. Allowing for that many,"
    if clear.empty:
        return f"{start} {view.name(model)} and {view.name(over)} clearly differ on none."
    leads = [
        f"{view.name(name)} leads on {len(own):,} (most on {listed(own['skill'].head(_MOST_NAMED).tolist())})"
        for name, own in ((model, clear[clear["lead"] > 0]), (over, clear[clear["lead"] < 0]))
        if len(own)
    ]
    return f"{start} {', and '.join(leads)}."


def listed(names: Sequence[str], last: str = "and") -> str:
    """Such as "a, b and c"."""
    return f" {last} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def judged_gaps(view: SystemView) -> pd.DataFrame:
    """Those that the findings judge: the compared model's, over all opportunities."""
    wanted = {"model": view.leader or view.reference, "metric": FINDINGS_METRIC, "opportunities": "all"}
    return view.table("group_gaps", **wanted).dropna(subset="p_adjusted")


def groups(view: SystemView) -> str:
    if not view.results.has("group_gaps") or (gaps := judged_gaps(view)).empty:
        return ""
    model, clear = gaps["model"].iloc[0], gaps[gaps["p_adjusted"] < ALPHA]
    allowing = f"Allowing for the {len(gaps):,} comparisons between groups," if len(gaps) > 1 else "Of the two groups,"
    if clear.empty:
        return f"{allowing} {view.name(model)} does not clearly predict any group better than another."
    row = next(clear.sort_values("value", key=abs, ascending=False).itertuples())
    better, worse, gap = (row.group, row.versus, Estimate.of(row))
    if gap.value < 0:
        better, worse, gap = worse, better, gap.negated()
    return (
        f"{allowing} {view.name(model)} clearly predicts one group better than another in {len(clear):,} of "
        f"{len(gaps):,}. The largest gap is by {row.column}: its AUC for {better} is higher than for {worse} by {gap}."
    )


def by_training_size(view: SystemView, span: str) -> pd.DataFrame:
    """The rows of `training_sizes` for one range; and then the run's own, whose size is `all`."""
    if not view.results.has("training_sizes"):
        return pd.DataFrame(columns=["opportunities", "training_students"])
    wanted = {"scope": "overall", "metric": FINDINGS_METRIC, "opportunities": span}
    sizes = view.table("training_sizes", model=view.models, **wanted).astype({"training_students": str})
    whole = view.table("metrics", model=sizes["model"].unique().tolist(), **wanted).assign(training_students="all")
    return pd.concat([sizes, whole], ignore_index=True).dropna(subset="value")


def training_sizes(view: SystemView) -> str:
    said = []
    for span in dict.fromkeys([view.early, view.late]):
        rows = by_training_size(view, span)
        if rows.empty:
            continue
        best = rows.loc[rows.groupby("training_students", sort=False)["value"].idxmax()]
        sizes_won: dict[str, list[str]] = {}
        for row in best.itertuples():
            doubt = _doubt(view, span, row.model, row.training_students)
            sizes_won.setdefault(view.name(row.model), []).append(f"{row.training_students}{doubt}")
        winners = "; and ".join(f"{name} with {listed(sizes, 'or')}" for name, sizes in sizes_won.items())
        enough = [f"{_enough(own)} for {view.name(model)}" for model, own in rows.groupby("model", sort=False)]
        said.append(
            f"At opportunities {span}, the best model is {winners} training students. To come within "
            f"{_CLOSE_TO_BEST:g} of its own best AUC takes {listed(enough)}."
        )
    return " ".join(said)


def _doubt(view: SystemView, span: str, model: str, size: str) -> str:
    wanted = {"scope": "overall", "metric": FINDINGS_METRIC, "opportunities": span}
    if size == "all":
        rows = view.table("differences", **wanted)
    else:
        rows = view.table("training_size_differences", training_students=int(size), **wanted)
    rows = rows[(rows["model"] == model) | (rows["baseline"] == model)]
    return "" if all(Estimate.of(row).excludes_zero for row in rows.itertuples()) else " (not clearly)"


def _enough(curve: pd.DataFrame) -> str:
    """The smallest size at which the model is close to its best."""
    sizes = curve["training_students"]
    size = sizes[curve["value"] >= curve["value"].max() - _CLOSE_TO_BEST].iloc[0]
    return f"more than {sizes.iloc[-2]}" if size == "all" and len(sizes) > 1 else str(size)


def across_systems(views: Sequence[SystemView]) -> str:
    if len(views) < 2 or views[0].leader is None:
        return ""
    results, model, over = views[0].results, views[0].leader, views[0].reference
    verdicts = [view.holds(model) for view in views]
    said = (
        f"The paper found that a model's lead is largest at first attempts. For {views[0].name(model)} over "
        f"{views[0].name(over)}, that holds on {verdicts.count('yes')} of {len(views)} systems, fails on "
        f"{verdicts.count('no')}, and the data cannot tell on {verdicts.count('cannot tell')}."
    )
    if not results.has("across_systems"):
        return said
    pair, rows = [model, over], results.table("across_systems")
    rows = rows[rows["model"].isin(pair) & rows["baseline"].isin(pair)]
    for row in rows[(rows["scope"] == "overall") & (rows["metric"] == FINDINGS_METRIC)].itertuples():
        mean, further = Estimate.of(row), Estimate(row.value, row.next_low, row.next_high)
        if row.model != model:
            mean, further = mean.negated(), further.negated()
        said += (
            f" Pooled over {row.systems} systems, the early lead less the late one is {mean}, and the systems "
            f"differ from that with a standard deviation of {row.spread:.3f}."
        )
        if further.has_interval:
            said += f" Another system would probably lie between {further.low:z.3f} and {further.high:z.3f}."
    return said
