"""A conclusion says no more than it rests on."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import coldstart
from coldstart.configuration.gathering import settle
from coldstart.monitoring import gates

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spark")]
AUC = "metric == 'auc_within_fold' and opportunities == 'all'"


@pytest.fixture(scope="module")
def shifted(spark, tmp_path_factory, blank_charts_for_module):
    """Two runs in which no skill's predictions differ in quality, but other skills are the most practised."""
    folder, log = tmp_path_factory.mktemp("shifted"), coldstart.simulate(900, 5, 27_000)
    is_good = log["skill"].isin(["skill 1", "skill 2"])
    log["p"] = expit(np.where(is_good, 2 * log["correct"] - 1, 0) + np.random.default_rng(0).normal(size=len(log)))
    logs = {
        "before": log[log["skill"] != "skill 5"],
        "after": log[~is_good | (log["student_id"] % 4 == 0)],
    }
    for name, own in logs.items():
        coldstart.run(own, folder / name, predictions={"live": {}}, evaluation={"top_skills": 2})
    return folder


@pytest.mark.parametrize("is_pruned", [False, True])
def test_compare_takes_the_same_skills_on_both_sides(cli, shifted, tmp_path, is_pruned):
    runs = shutil.copytree(shifted, tmp_path / "runs")
    if is_pruned:
        cli("history", runs, "--prune-before", "2100-01-01")
    comparison = coldstart.compare_runs(runs / "before", runs / "after")
    assert comparison.is_paired != is_pruned
    changes = comparison.changes
    np.testing.assert_allclose(changes["value"], changes["after"] - changes["before"], atol=1e-12)
    means = changes.query(AUC).set_index("scope")
    for name in ("before", "after"):
        own = coldstart.load(runs / name).metrics.query(AUC)
        skills, overall = own.set_index("skill")["value"], own.query("scope == 'overall'").iloc[0]
        assert means.loc["top_skills", name] == pytest.approx(skills[["skill 1", "skill 2"]].mean())
        assert means.loc["all_skills", name] == pytest.approx(skills[[f"skill {k}" for k in (1, 2, 3, 4)]].mean())
        counts = [f"{column}_before" if name == "before" else column for column in ("responses", "students")]
        assert means.loc["overall", counts].tolist() == [overall["responses"], overall["students"]]
    assert means.loc["top_skills", "low"] < 0 < means.loc["top_skills", "high"]


def test_under_since_mastery_counts_only_cases_that_begin_in_the_window(log, tmp_path):
    log = log.assign(p=np.minimum(0.5 + 0.06 * log.groupby(["student_id", "skill"]).cumcount(), 1))
    since = log["timestamp"].median()
    run = coldstart.run(log, tmp_path, predictions={"live": {}}, since=since, evaluation={"mastery_thresholds": [0.7]})
    found = run.table("mastery").set_index("metric")
    assert found.loc["practice_to_mastery", "value"] == 4
    assert found.loc["mastered", "cases"] == (log.groupby(["student_id", "skill"])["timestamp"].min() >= since).sum()


def test_a_model_on_other_folds_does_not_lose_to_itself(tmp_path):
    log = coldstart.simulate(400, 120, 16_000, seed=3)
    elsewhere = coldstart.run(log, tmp_path / "elsewhere", models="bkt", seed=1).predictions
    elsewhere[["response_id", "p"]].to_csv(tmp_path / "p.csv", index=False)
    run = coldstart.run(log, tmp_path / "run", models="bkt", predictions={"same": {"file": str(tmp_path / "p.csv")}})
    leads = run.differences.query("scope != 'skill' and metric == 'auc_within_fold' and se > 0")
    seeming_losses = leads[leads["value"] + 2 * leads["se"] < 0]
    assert len(seeming_losses) and (leads["high"] > 0).all() and leads["note"].str.contains("pooled").all()
    assert "cannot tell bkt from same" in run.findings["default"][0]
    page = " ".join((tmp_path / "run/report.html").read_text().split())
    assert (
        "The predictions of same were made elsewhere" in page and "The models that coldstart fitted never saw" in page
    )


def test_models_that_only_gave_the_fallback_are_not_compared(log, tmp_path):
    coldstart.run(log, tmp_path / "models", models="bkt,pfa")
    run = coldstart.run(log.assign(skill="new " + log["skill"]), tmp_path / "run", models_from=tmp_path / "models")
    assert set(run.table("equivalence")["verdict"]) == {"undecided"}
    (finding,) = run.findings["default"]
    assert finding.startswith("The models cannot be judged. 100% of the rows")


def test_pfas_easiness_is_highest_for_the_easiest_skill(log):
    made_easy = log.assign(correct=log["correct"].mask((log["skill"] == "skill 3") & (log.index % 5 > 0), 1))
    assert coldstart.fit("pfa", made_easy).parameters["easiness"].idxmax() == "skill 3"


def test_history_does_not_say_that_a_run_with_no_gates_passed(cli, copy_of_run):
    cli("history", copy_of_run.parent)
    assert set(pd.read_csv(copy_of_run.parent / "history.csv")["status"]) == {"no gates"}


def test_the_students_that_would_settle_a_gate_are_this_runs():
    def verdict(se_before, se_after, students):
        row = {"system": "s", "model": "m", "scope": "overall", "skill": None, "opportunities": "3+", "value": 0.0}
        row |= {"metric": "auc_within_fold", "se": np.hypot(se_before, se_after), "se_before": se_before}
        changes = pd.DataFrame([row | {"students": students, "degrees_of_freedom": students - 1, "low": 0, "high": 0}])
        settings = settle({"gates": [{"max_drop": 0.02, "opportunities": "3+"}]})
        return gates.judge(settings, changes, changes, [])["gates"][0]

    needed = verdict(0.008, 0.012, 1000)["students_needed"]
    outcomes = [verdict(0.008, 0.012 * (1000 / n) ** 0.5, n)["verdict"] for n in (0.97 * needed, needed)]
    assert outcomes == ["inconclusive", "pass"]
    hopeless = verdict(0.011, 0.012, 1000)
    assert hopeless["students_needed"] is None and "the baseline needs more" in hopeless["reason"]


def test_a_night_is_not_gated_against_a_baseline_of_other_models(cli, log_file, tmp_path):
    fitting = ("run", log_file, "--out", tmp_path / "models", "--models", "pfa", "--overwrite", "--until")
    scoring = ("run", log_file, "--models-from", tmp_path / "models", "--since", "2024-05-01", "--out")
    cli(*fitting, "2024-04-01")
    cli(*scoring, tmp_path / "baseline")
    cli(*fitting, "2024-05-01")
    assert "another fit of pfa" in cli(*scoring, tmp_path / "night", "--baseline", tmp_path / "baseline", status=2)
