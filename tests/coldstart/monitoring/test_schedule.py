"""Windows, frozen models, gates, history and mastery."""

import json
import re
import shutil
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import coldstart
from coldstart.configuration.gathering import settle
from coldstart.monitoring import gates
from kt_core.settings import Evaluation, Gate, Settings
from kt_spark.evaluate.between_runs import paired_changes
from tests.helpers import in_order, manifest_of, stored_predictions, times_written

WINDOW = ("--since", "2024-05-01", "--until", "2024-06-01")


@pytest.fixture(scope="module")
def source(spark, log_file, tmp_path_factory):
    return coldstart.run(
        log_file, tmp_path_factory.mktemp("source"), until="2024-05-01", models=["bkt", "dkvmn"], dkvmn={"epochs": 2}
    )


@pytest.fixture(scope="module")
def whole(source, log_file, tmp_path_factory):
    return coldstart.run(log_file, tmp_path_factory.mktemp("whole"), models_from=str(source.folder))


def test_frozen_models_predict_as_they_did_and_know_what_they_saw(source, whole, log):
    assert source.responses["timestamp"].max() < pd.Timestamp("2024-05-01", tz="UTC")
    assert source.manifest["rows"]["dropped"] == {"after_until": (log["timestamp"] >= "2024-05-01").sum()}
    pd.testing.assert_frame_equal(
        in_order(whole.predictions.query("timestamp < '2024-05-01T00Z'")),
        in_order(source.predictions),
        check_exact=True,
    )
    assert not (whole.folder.root / "models/bkt").exists()


def test_a_window_scores_as_the_whole_log_does(cli, source, whole, log_file, tmp_path):
    cli("run", log_file, "--out", tmp_path, "--models-from", source.folder.root, *WINDOW)
    night = coldstart.load(tmp_path)
    expected = in_order(whole.predictions.query("'2024-05-01T00Z' <= timestamp < '2024-06-01T00Z'"))
    pd.testing.assert_frame_equal(in_order(night.predictions), expected, check_exact=True)
    assert night.predictions.groupby("student")["position"].min().max() > 1
    assert set(night.responses["student"]) == set(expected["student"])
    assert night.manifest["rows"]["read"] == 12_000


def test_new_skills_get_the_fallback_and_a_refit_can_stand_beside(source, log, tmp_path):
    renamed = log.assign(skill=log["skill"].where(log["timestamp"] < "2024-06-01", "new"))
    run = coldstart.run(renamed, tmp_path, models_from=str(source.folder), refit=["bkt"], since="2024-05-01")
    n_new = (renamed["skill"] == "new").sum()
    assert {name: fit["fallback"] for name, fit in run.manifest["fits"].items()} == {
        "bkt": n_new,
        "dkvmn": 0,
        "bkt-refit": 0,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--set", "folds=3"), "Students would meet models trained on them"),
        (("--set", "seed=9"), "Students would meet models trained on them"),
        (("--set", "columns.fold=school"), "columns.fold must be as it was"),
        (("--set", "columns.system=school"), "no models for a system"),
        (("--until", "2024-03-01"), "Use models from a run with an earlier --until"),
        (("--models", "pfa"), "no saved model 'pfa'"),
    ],
)
def test_what_frozen_models_cannot_do_is_refused(cli, source, log_file, tmp_path, arguments, message):
    assert message in cli("run", log_file, "--out", tmp_path, "--models-from", source.folder.root, *arguments, status=2)


def test_a_retry_after_midnight_on_a_grown_log_is_the_same_run(cli, log, tmp_path, monkeypatch):
    def on(day):
        frozen = type(
            "Clock", (datetime,), {"now": classmethod(lambda _, zone: datetime(2024, 5, day, 23, tzinfo=zone))}
        )
        monkeypatch.setattr("coldstart.monitoring.window.datetime", frozen)
        log[log["timestamp"] < f"2024-05-{day + 1}"].to_csv(tmp_path / "log.csv", index=False)
        return cli("run", tmp_path / "log.csv", "--out", tmp_path / "run", "--models", "pfa", "--since", "30d")

    on(20)
    written = times_written(tmp_path / "run/predictions")
    assert "fit: reused" in on(21)
    assert times_written(tmp_path / "run/predictions") == written
    window = manifest_of(tmp_path / "run")["window"]
    assert (window["since"][:10], window["until"][:10]) == ("2024-04-20", "2024-05-20")


def test_an_empty_window_or_stale_log_is_status_4_and_complete(cli, source, log_file, tmp_path):
    frozen = ("run", log_file, "--models-from", source.folder.root, "--as-of", "2030-01-01")
    assert "no responses" in cli(*frozen, "--since", "7d", "--out", tmp_path / "empty", status=4)
    assert "is stale" in cli(*frozen, "--set", "max_age=2d", "--out", tmp_path / "stale", status=4)
    for name in ("empty", "stale"):
        assert manifest_of(tmp_path / name)["finished"] and (tmp_path / name / "report.html").exists()
        assert "coldstart_exit_status 4" in (tmp_path / name / "gates.prom").read_text()
    assert "empty" in cli("history", tmp_path)


@pytest.fixture(scope="module")
def monitored(spark, tmp_path_factory):
    """A production model's logged predictions: as they were, worse at first attempts, and worse on one skill."""
    log, folder, rng = (
        coldstart.simulate(2500, 5, 50_000),
        tmp_path_factory.mktemp("monitored"),
        np.random.default_rng(0),
    )
    good, noise = expit(log["correct"] - 0.5 + rng.normal(size=len(log))), rng.random(len(log))
    spoiled = {
        "before": np.zeros(len(log), bool),
        "first": log.groupby(["student_id", "skill"]).cumcount() == 0,
        "skill": log["skill"] == "skill 5",
    }
    return {
        name: coldstart.run(
            log.assign(p=np.where(rows, noise, good)),
            folder / name,
            predictions={"live": {}},
            baseline=None if name == "before" else folder / "before",
        )
        for name, rows in spoiled.items()
    }


def test_a_worse_model_is_caught_and_named(cli, monitored):
    verdicts = {gate["opportunities"]: gate["verdict"] for gate in monitored["first"].gates["gates"]}
    assert verdicts == {"1-2": "fail", "3+": "pass"}
    assert {drop["skill"] for drop in monitored["skill"].gates["skills_that_dropped"]} == {"skill 5"}
    assert "A gate failed" in cli("report", monitored["first"].folder.root, status=3)
    text = (monitored["first"].folder.root / "gates.prom").read_bytes().decode()
    from prometheus_client.parser import text_string_to_metric_families

    samples = {family.name: family.samples for family in text_string_to_metric_families(text)}
    assert {one.labels["opportunities"]: one.value for one in samples["coldstart_gate_verdict"]} == {"1-2": 2, "3+": 0}
    printed = cli("compare", monitored["before"].folder.root, monitored["skill"].folder.root)
    assert all(part in printed for part in ("paired by student", "skill 5", "cold_start_share", "data.default was"))


def test_comparing_runs_equals_comparing_models_within_one(spark, finished, tmp_path):
    """Both pair the same students, so they must agree, intervals and all."""
    sides = [
        stored_predictions(tmp_path / model, finished.predictions.query(f"model == {model!r}").assign(model="m"))
        for model in ("bkt", "pfa")
    ]
    found = paired_changes(spark, *sides, ["m"], Evaluation())
    key = ["scope", "skill", "opportunities", "metric"]
    both = found.astype(dict.fromkeys(key, "str")).merge(finished.differences.query("model == 'pfa'"), on=key)
    assert len(both) == len(found)
    assert both.dropna(subset="se_x")["scope"].nunique() == 4
    np.testing.assert_allclose(both[["value_x", "se_x"]], both[["value_y", "se_y"]], atol=1e-8)


@pytest.mark.parametrize("max_drop", [0.02, 0.0])
def test_with_no_change_at_most_5_of_100_comparisons_raise_an_alarm(spark, tmp_path, max_drop):
    sides = []
    for side in (0, 1):
        rng = np.random.default_rng(side)
        night, student, step = (axis.ravel() for axis in np.indices((100, 200, 6)))
        ability = rng.normal(0, 1.5, 20_000)[night * 200 + student]
        rows = {
            "system": night.astype(str),
            "student": (student + 1000 * side).astype(str),
            "position": step + 1,
            "opportunity": step + 1,
            "fold": student % 5,
        }
        rows |= {
            "correct": (rng.logistic(size=step.size) < ability).astype(int),
            "p": expit(ability + rng.normal(size=step.size)),
        }
        frame = pd.DataFrame(rows).assign(model="m", skill="a", item_seen=True, p_mastered=np.nan)
        sides.append(stored_predictions(tmp_path / str(side), frame))
    found = paired_changes(spark, *sides, ["m"], Evaluation())
    settings = Settings(gates=[Gate(max_drop=max_drop)])
    statuses = [gates.judge(settings, own, own, [])["status"] for _, own in found.groupby("system")]
    assert len(statuses) == 100 and statuses.count("fail") <= 5


@pytest.mark.parametrize(
    ("gate", "strict", "status"),
    [
        ({"floor": 0.6}, False, "pass"),
        ({"floor": 0.8}, False, "fail"),
        ({"floor": 0.69}, False, "inconclusive"),
        ({"floor": 0.69}, True, "fail"),
        ({"ceiling": 0.6}, False, "fail"),
        ({"floor": 0.6, "system": "other"}, False, "inconclusive"),
    ],
)
def test_verdicts(gate, strict, status):
    figure = {
        "system": "s",
        "model": "m",
        "scope": "overall",
        "skill": None,
        "opportunities": "3+",
        "metric": "auc_within_fold",
    }
    metrics = pd.DataFrame([figure | {"value": 0.7, "se": 0.01, "students": 1000, "degrees_of_freedom": 999}])
    judged = gates.judge(
        settle({"gates": [gate | {"opportunities": "3+"}], "fail_on_inconclusive": strict}), metrics, None, []
    )
    assert judged["status"] == status
    if gate == {"floor": 0.69}:
        assert judged["gates"][0]["students_needed"] == pytest.approx(1000 * 1.96**2, rel=0.01)
    json.dumps(judged, allow_nan=False)


def test_history_orders_by_date_and_prunes_only_what_nothing_needs(cli, source, log_file, tmp_path):
    shutil.copytree(str(source.folder), tmp_path / "source")
    for name, day in (("a", "2024-07-01"), ("b", "2024-06-01")):  # The second is a backfill.
        cli(
            "run",
            log_file,
            "--out",
            tmp_path / name,
            "--models-from",
            tmp_path / "source",
            "--models",
            "bkt",
            "--since",
            "30d",
            "--as-of",
            day,
        )
    printed = cli("history", tmp_path, "--prune-before", "2024-06-15")
    assert re.search(r"Pruned: b\. .*: source", printed)
    assert pd.read_csv(tmp_path / "history.csv")["run"].unique().tolist() == ["source", "b", "a"]
    assert sorted(path.parent.name for path in tmp_path.glob("*/predictions")) == ["a", "source"]
    assert len(coldstart.load(tmp_path / "b").metrics)
    assert "not paired" in cli("compare", tmp_path / "b", tmp_path / "a")


@pytest.mark.parametrize("model", ["bkt", "dkvmn"])
def test_the_present_state_is_what_the_next_response_will_be_given(cli, source, whole, log, log_file, tmp_path, model):
    cli("mastery", source.folder.root, "--model", model, "--out", tmp_path / "now.parquet")
    states = pd.read_parquet(tmp_path / "now.parquet")
    counts = source.responses.groupby(["student", "skill"]).size()
    assert states.set_index(["student", "skill"])["opportunities"].sort_index().tolist() == counts.tolist()
    assert states["cold_start"].equals(states["opportunities"] < 2)
    later = whole.predictions.query("model == @model and timestamp >= '2024-05-01T00Z'")
    both = later.sort_values("position").drop_duplicates("student").merge(states, on=["student", "skill"])
    assert len(both) >= 3
    np.testing.assert_allclose(both[["p", "p_mastered_x"]], both[["p_next", "p_mastered_y"]], atol=1e-7)
    cli("mastery", source.folder.root, log_file, "--model", model, "--out", tmp_path / "later.parquet")
    assert pd.read_parquet(tmp_path / "later.parquet")["opportunities"].sum() == len(log)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["later.parquet", "now.parquet"]


def test_an_outage_that_marks_every_answer_wrong_fails_a_gate(spark, log, tmp_path):
    run = coldstart.run(
        log.assign(correct=0, p=0.8), tmp_path, predictions={"live": {}}, gates=[{"metric": "rmse", "ceiling": 0.55}]
    )
    assert run.gates["status"] == "fail"


def test_mastery_refuses_models_that_were_fitted_again(cli, whole, tmp_path):
    manifest = manifest_of(whole.folder)
    manifest["fits"]["bkt"]["weights"] = "an earlier fit"
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert "fitted again" in cli("mastery", tmp_path, "--model", "bkt", "--out", tmp_path / "states.parquet", status=2)
