"""All models of a fold learn from one sample of its training students."""

import numpy as np
import pandas as pd
import pytest

import coldstart
from tests import own_models
from tests.helpers import in_order

BUDGET = 4000
MODELS = {"whole": own_models.Constant(), "per-skill": own_models.ConstantPerSkill(), "pfa": "pfa"}


@pytest.fixture(scope="module")
def log():
    """With many rare items, and a skill that only 12 of the 1,500 students practise."""
    log = coldstart.simulate(1500, 4, 24_000, seed=2)
    is_rare = (log["student_id"] <= 12) & (log["order"] <= 3)
    items = np.random.default_rng(0).integers(6000, size=len(log))
    return log.assign(skill=log["skill"].mask(is_rare, "rare"), item_id=items)


@pytest.fixture(scope="module")
def sampled(spark, log, tmp_path_factory):
    return coldstart.run(log, tmp_path_factory.mktemp("sampled"), models=MODELS, max_training_responses=BUDGET)


def sample_of(responses, fold):
    return responses[responses["trains_folds"].to_numpy() >> fold & 1 == 1]


def test_every_model_is_fitted_to_the_same_whole_students_within_the_budget(sampled, log):
    fitted_rows = sampled.parameters.query("parameter == 'rows'").groupby(["model", "fold"])["value"].sum()
    for fold in range(5):
        sample = sample_of(sampled.responses, fold)
        assert fitted_rows["whole", fold] == fitted_rows["per-skill", fold] == len(sample)
        assert 0.97 * BUDGET < len(sample) <= BUDGET and fold not in set(sample["fold"])
        assert sampled.responses["student"].isin(sample["student"]).sum() == len(sample)
    assert sampled.predictions.groupby("model").size().tolist() == [len(log)] * 3
    assert "a sample of 2" in (sampled.folder.root / "report.html").read_bytes().decode()


def test_a_rare_skill_keeps_its_students(sampled):
    rare = sampled.responses.query("skill == 'rare'")
    for fold in range(5):
        assert set(sample_of(rare, fold)["student"]) == set(rare.query("fold != @fold")["student"])


def test_what_was_seen_describes_the_sample(sampled):
    for rows in (sampled.responses, sampled.predictions):
        for fold, tested in rows.groupby("fold"):
            sample = sample_of(sampled.responses, fold)
            assert tested["item_seen"].equals(tested["item"].isin(sample["item"]))
            assert tested["skill_seen"].equals(tested["skill"].isin(sample["skill"]))
    assert 0.3 < sampled.responses["item_seen"].mean() < 0.6


def test_the_fallback_describes_the_sample(sampled, log, tmp_path):
    scored = coldstart.run(log.assign(skill="new"), tmp_path, models_from=sampled.folder.root.path, models="pfa")
    sample = sample_of(sampled.responses, 0)
    first, overall = sample.query("opportunity == 1")["correct"], (sample["correct"].sum() + 1) / (len(sample) + 2)
    found = scored.predictions.query("fold == 0 and opportunity == 1")
    assert found["p"].to_numpy() == pytest.approx((first.sum() + 2 * overall) / (len(first) + 2))
    assert not found["skill_seen"].any()


def test_a_folds_sample_depends_on_neither_its_own_students_nor_the_models_nor_the_blocks(
    sampled, log, tmp_path, monkeypatch
):
    monkeypatch.setattr("kt_spark.prepare.examine.ROWS_PER_BLOCK", 5000)
    in_fold = log["student_id"].astype(str).isin(sampled.responses.query("fold == 0")["student"])
    changed = log.assign(skill=log["skill"].mask(in_fold & (log["order"] > 2), "rare"))[~in_fold | (log["order"] < 9)]
    again = coldstart.run(changed, tmp_path, models="pfa", max_training_responses=BUDGET)
    assert set(sample_of(again.responses, 0)["response_id"]) == set(sample_of(sampled.responses, 0)["response_id"])


def test_fit_can_change_the_budget_but_only_for_all_models(cli, sampled, log, tmp_path):
    coldstart.run(log, tmp_path, models="pfa")
    smaller = ("--set", f"max_training_responses={BUDGET}", "--models", "elo")
    assert "max_training_responses was 2000000 and is now 4000" in cli("fit", tmp_path, *smaller, status=2)
    cli("fit", tmp_path, *smaller, "--overwrite")
    found, expected = pd.read_parquet(tmp_path / "predictions"), sampled.predictions
    pd.testing.assert_frame_equal(*(in_order(rows.query("model == 'pfa'")) for rows in (found, expected)))


@pytest.mark.parametrize("labels", [["train", "train", "test"], ["Train", "valid", "TEST"]])
@pytest.mark.slow
def test_a_train_test_column_trains_on_one_side_and_scores_the_other(cli, spark, log, tmp_path, labels, capsys):
    is_test = log["student_id"] % 3 == 2
    split = log.assign(split=np.array(labels)[log["student_id"] % 3], p=pd.Series(0.6, log.index).where(is_test))
    run = coldstart.run(split, tmp_path / "run", models=MODELS, columns={"fold": "split"}, predictions={"mine": {}})
    assert "is a train/test split" in capsys.readouterr().err
    assert run.predictions.groupby("model").size().tolist() == [is_test.sum()] * 4
    assert set(run.predictions["student"].astype(int) % 3) == {2}
    rows = run.parameters.query("parameter == 'rows'").groupby(["model", "fold"], dropna=False)["value"].sum()
    assert rows.tolist() == [(~is_test).sum()] * 3
    cli("mastery", tmp_path / "run", "--model", "pfa", "--out", tmp_path / "states.parquet")
    assert set(pd.read_parquet(tmp_path / "states.parquet")["student"]) == set(run.predictions["student"])


def test_two_folds_are_announced_and_training_students_alone_are_refused(cli, log, tmp_path):
    log.assign(is_test=log["student_id"] % 2, side=np.where(log["student_id"] % 2, "train", "training")).to_parquet(
        tmp_path / "log.parquet"
    )
    prepare = ("prepare", tmp_path / "log.parquet", "--out", tmp_path / "run", "--overwrite", "--set")
    assert "each is scored by models trained on the other" in cli(*prepare, "columns.fold=is_test")
    assert "only training students" in cli(*prepare, "columns.fold=side", status=2)
