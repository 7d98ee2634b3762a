"""Splits by a column and by time, repeats and training sizes, through whole runs."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest

import coldstart
from coldstart.pipeline import fit
from kt_core.errors import InputError, SettingsError
from tests.helpers import in_order, times_written

KEY = ["model", "scope", "skill", "opportunities", "metric"]
MODELS = ["skill-mean", "pfa"]
DATE = "2024-04-15"


@pytest.fixture(scope="module")
def classes(log):
    return log.assign(room="room " + np.sqrt(log["student_id"]).astype(int).astype(str))


def trained_on(responses, fold):
    return responses[responses["trains_folds"].to_numpy() >> fold & 1 == 1]


def said(results):
    return " ".join(results.findings["default"])


@pytest.mark.parametrize("n_rooms", [2, 5, 17])
def test_each_class_is_in_one_fold_however_many_there_are(spark, log, tmp_path, n_rooms):
    rows = log.assign(room=log["student_id"] % n_rooms)
    results = coldstart.run(rows, tmp_path, models=MODELS, split="column:room")
    responses = results.responses
    room = responses["student"].astype(int) % n_rooms
    assert (responses.groupby(room)["fold"].nunique() == 1).all() and responses["fold"].nunique() == min(n_rooms, 5)
    for fold in responses["fold"].unique():
        assert set(trained_on(responses, fold).index) == set(responses.index[responses["fold"] != fold])
    assert results.metrics["low"].notna().any() == (n_rooms >= 10) == ("too few" not in said(results))


def test_classes_that_share_a_student_stay_together_and_saved_models_keep_the_folds(spark, classes, tmp_path):
    moved = classes.assign(room=classes["room"].mask((classes["student_id"] == 100) & (classes["order"] > 3), "room 3"))
    source = coldstart.run(moved[moved["student_id"] > 8], tmp_path / "a", models=MODELS, split="column:room")
    assert source.responses.groupby("student")["fold"].first()[["100", "101", "9"]].nunique() == 1
    assert "15 values make 14 clusters" in source.ledger.systems["default"].notes[0]
    later = coldstart.run(moved, tmp_path / "b", models_from=tmp_path / "a", baseline=tmp_path / "a")
    known = later.predictions[later.predictions["student"].astype(int) > 8]
    pd.testing.assert_series_equal(in_order(known)["p"], in_order(source.predictions)["p"])
    with pytest.raises(SettingsError, match="split must be as it was"):
        coldstart.run(moved, tmp_path / "c", models_from=tmp_path / "a", split="students")


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"room": "one"}, {"split": "column:room"}, "cannot be split by 'room'"),
        ({"room": None}, {"split": "column:room"}, "column 'room': expected a value to split by"),
        ({}, {"split": "column:nothing"}, "no column for split"),
        ({}, {"split": "school"}, "write students, column:NAME or time:DATE"),
        ({}, {"split": "time:soon"}, "split: write a date"),
        ({}, {"split": "time:2020-01-01"}, "Choose a later date"),
        ({}, {"split": f"time:{DATE}", "since": "2024-01-01"}, "since comes before the date of the split"),
        ({}, {"training_students": [10, 290]}, "fewer than 290 students"),
        ({}, {"repeats": 2, "columns": {"fold": "school"}}, "the log gives its own"),
        ({}, {"compare": "pfa,dkvmn"}, "compare: this run has no model 'dkvmn'"),
    ],
)
def test_a_design_that_cannot_work_says_why(spark, log, tmp_path, change, settings, message):
    with pytest.raises((InputError, SettingsError), match=message):
        coldstart.run(log.assign(**change), tmp_path, models=MODELS, **settings)


@pytest.mark.parametrize("budget", [2_000_000, 2000])
def test_a_split_by_time_learns_nothing_from_later_answers(spark, log, tmp_path, budget):
    settings = {"models": MODELS, "split": f"time:{DATE}", "max_training_responses": budget}
    results = coldstart.run(log, tmp_path / "a", **settings)
    responses, is_late = results.responses, log["timestamp"] >= DATE
    assert (responses["scored"] == (responses["timestamp"] >= DATE)).all()
    for fold in range(5):
        allowed = responses[(responses["fold"] != fold) & (responses["timestamp"] < DATE)]
        sample = trained_on(responses, fold)
        assert set(sample.index) <= set(allowed.index) and len(sample) > 0.8 * min(budget, len(allowed))
    reached = results.stayers.query("scope == 'skill' and opportunities in ('1', '8')")
    assert (reached.groupby("skill")["students"].nunique() == 1).all()
    flipped = coldstart.run(log.assign(correct=log["correct"] ^ is_late), tmp_path / "b", **settings)
    pd.testing.assert_frame_equal(results.parameters, flipped.parameters)
    assert f"This is a split by time: training used only what came before {DATE}" in said(results)


def test_a_window_alone_is_not_called_a_split_by_time(spark, log, tmp_path):
    assert "this is not a split by time" in said(coldstart.run(log, tmp_path, models=MODELS, since=DATE))


@pytest.mark.parametrize("split", ["students", "column:room"])
@pytest.mark.slow
def test_repeats_are_the_runs_of_successive_seeds(spark, classes, tmp_path, split):
    settings = {"models": MODELS, "split": split, "groups": ["school"]}
    results = coldstart.run(classes, tmp_path / "all", repeats=3, seed=4, **settings)
    alone = [coldstart.run(classes, tmp_path / str(seed), seed=seed, **settings) for seed in (4, 5, 6)]
    pd.testing.assert_frame_equal(in_order(results.trials["repeat-3"].predictions), in_order(alone[2].predictions))
    for name in ("metrics", "differences", "stayers"):
        each = pd.concat(one.table(name) for one in alone).assign(variance=lambda rows: rows["se"] ** 2)
        each = each.groupby(KEY, dropna=False, sort=False)
        found = results.table(name).dropna(subset="low")
        se = np.sqrt(each["variance"].mean() + (1 + 1 / 3) * each["value"].var())
        expected = found[KEY].merge(each["value"].mean().to_frame().assign(se=se).reset_index())
        assert len(found) > 300 and ((found["low"] <= found["value"]) & (found["value"] <= found["high"])).all()
        np.testing.assert_allclose(found[["value", "se"]], expected[["value", "se"]], atol=1e-12)
    means = pd.concat(one.table("mastery") for one in alone).groupby(level=0)["value"].mean()
    np.testing.assert_allclose(results.table("mastery")["value"], means)
    assert set(results.table_names) == {"repeats", *alone[0].table_names} and "means over 3 cross-validations" in said(
        results
    )


def test_students_with_no_ids_keep_their_twins_in_every_repeat(spark, data, tmp_path):
    twice = tmp_path / "twice.csv"
    twice.write_text(2 * (data / "formats/sequences/dkvmn_three_line.csv").read_text())
    responses = (
        coldstart.run(twice, tmp_path / "run", models="pfa", repeats=2, copied_answers="keep")
        .trials["repeat-2"]
        .responses
    )
    students = responses.sort_values("position").groupby("student").agg({"skill": tuple, "fold": "first"})
    assert (students.groupby("skill")["fold"].nunique() == 1).all() and students["fold"].nunique() == 5


def test_training_sizes_are_nested_samples_of_other_students(spark, log, tmp_path):
    small = log[log["student_id"] <= 30]
    results = coldstart.run({"a": log, "b": small}, tmp_path, models=MODELS, training_students=[40, 5])
    for fold in range(5):
        few, more = (
            trained_on(results.trials[f"students-{size}"].responses.query("system == 'a'"), fold) for size in (5, 40)
        )
        assert [few["student"].nunique(), more["student"].nunique()] == [5, 40]
        assert set(few["student"]) < set(more["student"]) and fold not in set(more["fold"])
    sizes = results.training_sizes
    assert sizes.groupby("system")["training_students"].agg(set).to_dict() == {"a": {5, 40}, "b": {5}}
    rows = results.trials["students-5"].predictions.query("system == 'a' and model == 'pfa'")
    wanted = "system == 'a' and model == 'pfa' and scope == 'overall' and opportunities == 'all' and metric == 'brier'"
    brier = sizes.query(wanted).set_index("training_students")["value"]
    assert brier[5] == pytest.approx(((rows["p"] - rows["correct"]) ** 2).mean()) and brier[40] < brier[5]
    assert "the best model is" in " ".join(results.findings["a"]) and "of 2 systems" in results.finding_across_systems


@pytest.mark.slow
def test_trials_resume_are_reused_and_go_when_no_longer_asked_for(spark, cli, log_file, tmp_path, monkeypatch):
    out = tmp_path / "run"
    command = ["run", log_file, "--out", out, "--models", "pfa", "--set", f"split=time:{DATE}", "--set", "repeats=2"]
    real = fit.train

    def killed_in_the_last(run, *others):
        if run.training_students and run.settings.seed:
            raise KeyboardInterrupt
        real(run, *others)

    with monkeypatch.context() as patch:
        patch.setattr(fit, "train", killed_in_the_last)
        cli(*command, "--set", "training_students=20", status=1)
    before = times_written(out, "*.safetensors")
    cli(*command, "--set", "training_students=20")
    cli("fit", out, "--set", "training_students=20,50", "--models", "pfa,skill-mean")
    cli("evaluate", out)
    cli("report", out)
    assert len(before) == 3 and before.items() < times_written(out, "*.safetensors").items()
    results = coldstart.load(out)
    whole = coldstart.run(
        log_file,
        tmp_path / "whole",
        models="pfa,skill-mean",
        split=f"time:{DATE}",
        repeats=2,
        training_students=[20, 50],
    )
    for name in ("training_sizes", "training_size_differences", "differences"):
        pd.testing.assert_frame_equal(results.table(name), whole.table(name))
    assert "belongs to" in cli("evaluate", out, "--set", "repeats=3", status=2)
    cli(*command)
    assert [path.name.partition(".")[0] for path in (out / "trials").iterdir()] == ["repeat-2"]
    assert "training_sizes" not in coldstart.load(out).table_names
    cli("history", out, "--prune-before", "2100-01-01")
    assert not list(out.glob("trials/*")) and coldstart.load(out).trials == {}


@dataclass(frozen=True)
class Coin(coldstart.Model):
    def fit(self, train, rng):
        return {}

    def predict(self, weights, data):
        return coldstart.Prediction(np.full(data.n_rows, 0.5))


@pytest.mark.slow
def test_the_findings_compare_the_users_own_model_unless_told_otherwise(spark, cli, log, tmp_path):
    results = coldstart.run(log, tmp_path, models={"elo": "elo", "pfa": "pfa", "coin": Coin()})
    assert "The lead of pfa over coin" in said(results)
    assert "The lead of elo over coin" in " ".join(cli("report", tmp_path, "--set", "compare=coin,elo").split())


@pytest.mark.parametrize(
    "convert", [polars.from_pandas, lambda frame: polars.from_pandas(frame).lazy(), pa.Table.from_pandas]
)
def test_frames_of_polars_and_arrow(spark, log, tmp_path, convert):
    log = log.rename(columns={"student_id": "who"}).astype({"skill": "category"})
    settings = {"columns": {"student": "who"}}
    expected = coldstart.fit("pfa", log, **settings).predict(log)
    pd.testing.assert_frame_equal(coldstart.fit("pfa", convert(log), **settings).predict(convert(log)), expected)
    results = coldstart.run(convert(log), tmp_path, models="pfa", **settings)
    assert len(results.predictions) == len(log) and results.predictions["correct"].sum() == log["correct"].sum()
