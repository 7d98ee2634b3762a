import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import coldstart
from coldstart.configuration.catalog import BUILT_IN
from kt_ray.models.base import validation_score
from kt_ray.models.check_logs import example_log
from kt_ray.models.checks import ModelCheckError
from kt_ray.models.fitted import fit
from kt_ray.models.neural.base import NeuralModel
from tests import own_models
from tests.helpers import assert_same_results, in_order


def quick(name):
    model = coldstart.model(name)
    return coldstart.model(name, epochs=3, learning_rate=0.02) if isinstance(model, NeuralModel) else model


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_model_passes_the_suite(name):
    assert len(coldstart.check_model(quick(name))) == 10


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in ("skill-mean", "afm")])
def test_every_model_learns(name):
    model = quick(name)
    train, test = (example_log(np.random.default_rng(seed), model.per_skill) for seed in (0, 1))
    p = fit(model, train, np.random.default_rng(0)).predict(test).p
    assert roc_auc_score(test.correct, p) > 0.57
    assert validation_score(test.correct, p) == pytest.approx(roc_auc_score(test.correct, p))


def test_tuning_passes_the_suite():
    assert coldstart.check_model(coldstart.model("best-lr", ridge=[0.1, 100]))


@pytest.mark.parametrize(
    ("model", "claim"),
    [
        (own_models.SeesOwnAnswer(), "changing answers"),
        (own_models.SeesOtherSkillsRow(), "changing answers"),
        (own_models.SeesAnswerLate(), "changing answers.*at row 6[01] of.*likely cause"),
        (own_models.SeesAnswerAtEndOfChunk(chunk=173), r"changing answers.*\(response 173\)"),
        (own_models.SeesAnswerAtEndOfChunk(chunk=1333), r"changing answers.*\(response 1333\)"),
        (own_models.SeesAnswerAfter512(), r"changing answers.*\(response 513\)"),
        (own_models.SeesTimeSpent(), r"how long its response took.*\(response 2\).*own time"),
        (own_models.SeesOwnHints(), "`after` columns.*data.after"),
        (own_models.NumbersNewSkills(), "later responses|other students"),
        (own_models.SeesLength(), "later responses"),
        (own_models.SeesBatch(), "other students"),
        (own_models.Unseeded(), "same seed"),
    ],
)
def test_the_suite_catches_leaks(model, claim):
    with pytest.raises(ModelCheckError, match=claim):
        coldstart.check_model(model)


def test_check_model_command(cli):
    assert "passed: on coin flips" in cli("check-model", "tests.own_models:Constant", "--set", "value=0.3")
    assert "fails this check" in cli("check-model", "tests.own_models:SeesLength", status=2)


def test_a_folds_answers_never_reach_its_own_models(finished, log, tmp_path):
    """Through the whole pipeline: all of fold 0 answers otherwise from its fifth response on, and meets a new skill."""
    fold = log["student_id"].astype(str).map(finished.responses.groupby("student")["fold"].first())
    later = (fold == 0) & (log["order"] >= 5)
    changed = log.assign(correct=log["correct"].where(~later, 1 - log["correct"]))
    changed.loc[later & (log["order"] > 20), ["skill", "item_id"]] = ["a new skill", 0]
    again = coldstart.run(changed, tmp_path, dkvmn={"epochs": 3})
    before, after = (in_order(run.predictions).query("fold == 0 and position <= 5") for run in (finished, again))
    np.testing.assert_array_equal(before["p"], after["p"])
    assert (
        in_order(finished.predictions).query("fold == 1")["p"].to_numpy()
        != in_order(again.predictions).query("fold == 1")["p"]
    ).any()

    new = again.predictions.query("skill == 'a new skill'")
    assert not (new["item_seen"] | new["skill_seen"]).any() and new["fallback"].equals(new["model"] != "dkvmn")
    assert again.manifest["fits"]["bkt"]["fallback"] == again.predictions["fallback"].sum() / 2 == len(new) / 3
    new = new.query("fallback")
    training = again.responses.query("fold != 0 and opportunity == 1")
    assert new.query("opportunity == 1")["p"].to_numpy() == pytest.approx(training["correct"].mean(), abs=1e-3)


def test_row_order_and_partitioning_change_nothing(finished, log, tmp_path, monkeypatch):
    monkeypatch.setattr("kt_spark.prepare.examine.ROWS_PER_BLOCK", 2000)
    shuffled = log.sample(frac=1, random_state=0)
    again = coldstart.run(shuffled, tmp_path, dkvmn={"epochs": 3}, groups=["school"])
    assert len(again.ledger.stages.prepare.files) > len(finished.ledger.stages.prepare.files)
    assert_same_results(finished, again)


@pytest.mark.parametrize("layout", ["joined", "shared order", "shared time and item", "no ids"])
def test_coin_flips_written_under_two_skills_give_chance(spark, layout, tmp_path):
    rng = np.random.default_rng(0)
    flips = pd.DataFrame(
        {"student_id": np.repeat(range(150), 30), "order": range(4500), "correct": rng.integers(2, size=4500)}
    )
    flips["pair"], flips["item_id"] = rng.integers(3, size=4500), rng.integers(50, size=4500)
    twice = pd.concat([flips.assign(skill=f"{side}" + flips["pair"].astype(str)) for side in "ab"]).sort_values(
        "order", kind="stable"
    )
    log, settings = {
        "joined": (flips.assign(skill="a" + flips["pair"].astype(str) + "~~b"), {}),
        "shared order": (twice, {}),
        "shared time and item": (twice.assign(timestamp=twice["order"] + 10**9, order=range(9000)), {}),
        "no ids": (twice.assign(order=range(9000)).drop(columns="item_id"), {"copied_answers": "drop"}),
    }[layout]
    if settings:
        with pytest.raises(coldstart.ColdstartError, match="nearly always copy the one before"):
            coldstart.run(log, tmp_path)
    run = coldstart.run(log, tmp_path, models=["pfa", "elo", "best-lr"], **settings)
    assert run.manifest["rows"]["kept"] == 4500
    auc = run.metrics.query("scope == 'overall' and opportunities == 'all' and metric == 'auc_within_fold'")
    assert auc["value"].between(0.47, 0.53).all()
