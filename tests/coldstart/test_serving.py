"""A run's model at work: `predict`, `next`, `save` and `load_model` must give what a run gives."""

import sys

import numpy as np
import pandas as pd
import polars
import pytest

import coldstart
from coldstart.serving.questions import QuestionReader
from kt_core.errors import InputError, SettingsError
from tests import own_models
from tests.helpers import command

MODELS = ["bkt", "pfa", "bkt-items", "bkt-prior", "elo", "best-lr", "das3h", "boost", "dkvmn", "dkt", "simplekt"]
FIGURES = ["p", "p_mastered", "fallback"]


@pytest.fixture(scope="module")
def rich(log):
    """With two skills on some responses, and features of both kinds."""
    rng = np.random.default_rng(0)
    skill = log["skill"].mask(rng.random(len(log)) < 0.2, log["skill"] + "~~extra")
    return log.assign(skill=skill, hints=rng.poisson(1.5 - log["correct"]), device=rng.choice(["a", "b"], len(log)))


@pytest.fixture(scope="module")
def run(spark, rich, tmp_path_factory, blank_charts_for_module):
    brief = {name: {"epochs": 1} for name in ("dkvmn", "dkt", "simplekt")}
    features = {"before": ["device"], "after": ["hints"]}
    return coldstart.run(rich, tmp_path_factory.mktemp("run"), models=MODELS, features=features, folds=3, **brief)


def as_the_run_has_them(run, name):
    rows = run.predictions.query("model == @name").astype({"student": int})
    return rows.groupby(["student", "position"])[FIGURES].mean()


@pytest.mark.parametrize("name", MODELS)
def test_each_model_gives_what_its_run_gave_and_so_does_its_file(run, rich, name, tmp_path):
    run.model(name).save(tmp_path / "saved.model")
    model, expected = coldstart.load_model(tmp_path / "saved.model"), as_the_run_has_them(run, name)
    np.testing.assert_allclose(model.predict(rich).astype(float), expected, rtol=1e-6)
    rng = np.random.default_rng(1)
    for student in (3, 4, 5, 10):
        own = rich[rich["student_id"] == student]
        for n_past in (0, len(own) - 1):
            history, real = own.iloc[:n_past], own.iloc[[n_past]].drop(columns=["correct", "hints", "order"])
            others = real.iloc[[0] * 4].assign(skill=["skill 1", "skill 1", "unheard of", "skill 2~~skill 1"])
            candidates = pd.concat([others.assign(item_id=[1, 2, 9999, 21]), real], ignore_index=True)
            made = model.next(history.sample(frac=1, random_state=rng), candidates)
            np.testing.assert_allclose(made.iloc[-1].astype(float), expected.loc[student, n_past + 1], rtol=1e-6)
            if student == 3:
                extended = (pd.concat([history, candidates.iloc[[k]].assign(order=9999, correct=1)]) for k in range(4))
                alone = pd.concat(model.predict(one).iloc[[-1]] for one in extended)
                pd.testing.assert_frame_equal(made.iloc[:-1], alone, rtol=1e-6)


@pytest.mark.parametrize(
    "mess",
    [
        lambda rows: pd.concat([rows, rows.iloc[:3]]),
        lambda rows: rows.assign(correct=rows["correct"].map({0: "incorrect", 1: "correct"})),
        lambda rows: rows.assign(skill=rows["skill"].str.split("~~")).explode("skill"),
        lambda rows: pd.concat([rows, rows.iloc[:1].assign(order=0, skill=None)]),
        lambda rows: rows.assign(item_id=rows["item_id"].astype(float), student_id="3.0"),
        lambda rows: rows.drop(columns="order").assign(timestamp=rows["timestamp"].astype(str)),
        lambda rows: rows.rename(columns={"student_id": "user_id", "item_id": "Problem ID"}),
        polars.from_pandas,
    ],
)
def test_an_untidy_history_is_read_as_a_run_reads_it(run, rich, mess):
    model, own = run.model("boost"), rich[rich["student_id"] == 3]
    candidates = pd.DataFrame({"skill": ["skill 1", "skill 2"], "item_id": [1, 25], "device": "a"}, index=["x", "y"])
    pd.testing.assert_frame_equal(model.next(mess(own), candidates), model.next(own, candidates))


def test_a_history_in_a_tutors_own_format_gets_its_rules(data):
    log = pd.read_csv(data / "formats/assistments2009/repeated.csv", encoding_errors="replace")
    model = coldstart.fit("elo", log, scaffolding="drop")
    own = log[log["user_id"] == log.loc[log["original"] == 0, "user_id"].iloc[0]].dropna(subset="skill_name")
    last = own.query("original == 1").sort_values("order_id").tail(1).assign(order_id=10**9)
    expected = model.predict(pd.concat([own, last])).tail(1)
    pd.testing.assert_frame_equal(model.next(own, last[["skill_name", "problem_id"]]), expected)
    dropped = own.query("original == 0")
    pd.testing.assert_frame_equal(model.next(dropped, last), model.next(own.head(0), last))


def test_a_plain_history_is_spared_the_prepare_stage_and_one_with_retries_is_not(log, monkeypatch):
    model, own = coldstart.fit("elo", log, retries="first"), log[log["student_id"] == 3].drop_duplicates("item_id")
    retried = pd.concat([own, own.iloc[[-1]].assign(order=999, timestamp=pd.Timestamp("2030", tz="UTC"))])
    expected = model.next(retried, own[["skill", "item_id"]])
    monkeypatch.delattr(QuestionReader, "_prepared")
    pd.testing.assert_frame_equal(model.next(own, own[["skill", "item_id"]]), expected)


@pytest.mark.parametrize("settings", [{"split": "column:school"}, {"columns": {"fold": "school"}}])
def test_a_student_keeps_the_fold_that_a_column_gave_them(spark, log, tmp_path, settings):
    run = coldstart.run({"a": log, "b": log.head(3000)}, tmp_path / "run", models="pfa", **settings)
    with pytest.raises(SettingsError, match="name one, with system="):
        run.model("pfa")
    run.model("pfa", system="a").save(tmp_path / "saved")
    model, expected = coldstart.load_model(tmp_path / "saved"), run.predictions.query("system == 'a'")
    expected = expected.astype({"student": int}).sort_values(["student", "position"])["p"]
    np.testing.assert_allclose(model.predict(log.drop(columns="school"))["p"], expected)
    np.testing.assert_allclose(model.predict(log.assign(student_id=log["student_id"] + 1000))["p"], expected)


def test_what_cannot_be_used_is_named(run, rich, log, tmp_path):
    model, candidates = run.model("bkt"), pd.DataFrame({"skill": ["skill 1"], "device": "a"})
    for history, asked, message in [
        (rich, candidates, "300 students"),
        (rich.head(2).drop(columns="correct"), candidates, "no column 'correct' in the history"),
        (rich.head(2).assign(correct=7), candidates, "expected 0 or 1"),
        (rich.head(2), candidates.drop(columns="device"), "no column 'device' in the candidates"),
        (rich.head(2).drop(columns="student_id"), candidates, "no student id"),
        (rich.head(2), candidates.assign(timestamp="soon"), "timestamp cannot be read"),
        (rich.head(2), candidates.assign(skill=None), "Candidate 1 has no skill"),
    ]:
        with pytest.raises(InputError, match=message):
            model.next(history, asked)
    path = tmp_path / "own.model"
    coldstart.fit(own_models.Constant(value=0.3), log).save(path)
    with pytest.raises(SettingsError, match="Loading runs no code"):
        coldstart.load_model(path)
    assert coldstart.load_model(path, own_models.Constant).next(log.head(0), candidates)["p"].tolist() == [0.3]
    path.write_bytes(path.read_bytes().replace(b"0.3", b"0.4"))
    with pytest.raises(InputError, match="not what was written"):
        coldstart.load_model(path, own_models.Constant)


def test_serving_loads_no_engine_and_torch_only_for_a_network(run):
    script = """if True:
        import sys, coldstart, pandas
        rows = pandas.DataFrame({"user": [1], "skill": ["skill 1"], "correct": [1], "device": ["a"], "hints": [0]})
        for name in ("boost", "dkvmn"):
            coldstart.load(sys.argv[1]).model(name).next(rows, rows)
            print(name, *(library for library in ("pyspark", "ray", "torch") if library in sys.modules))
    """
    assert command(sys.executable, "-c", script, run.folder).stdout.splitlines() == ["boost", "dkvmn torch"]
