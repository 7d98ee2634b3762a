"""Skills and items that training never met, the log's other columns, and predictions keyed as the log is."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import coldstart
from coldstart import ColdstartError
from tests import own_models
from tests.helpers import assert_same_results, in_order, write

pytestmark = pytest.mark.usefixtures("spark")


@pytest.fixture(scope="module")
def wide_log():
    return coldstart.simulate(300, 25, 15_000, seed=5)


def auc(run, model):
    rows = run.predictions.query("model == @model", local_dict={"model": model})
    return roc_auc_score(rows["correct"], rows["p"])


@pytest.mark.parametrize("held", ["skill", "item"])
def test_each_fold_holds_out_another_fifth_and_every_model_is_fitted_without_it(wide_log, tmp_path, held):
    models = {"whole": own_models.Constant(), "apart": own_models.ConstantPerSkill()}
    run = coldstart.run(wide_log, tmp_path, models=models, hold_out=f"{held}s")
    rows, left_out = run.responses, []
    fitted_rows = run.parameters.query("parameter == 'rows'").groupby(["model", "fold"])["value"].sum()
    for fold in range(5):
        is_trained = rows["trains_folds"].to_numpy() >> fold & 1 == 1
        left_out.append(set(rows.loc[(rows["fold"] != fold) & ~is_trained, held]))
        assert is_trained.tolist() == ((rows["fold"] != fold) & ~rows[held].isin(left_out[-1])).tolist()
        assert fitted_rows["whole", fold] == fitted_rows["apart", fold] == is_trained.sum()
        own = rows[rows["fold"] == fold]
        assert own[f"{held}_seen"].tolist() == own[held].isin(rows.loc[is_trained, held]).tolist()
    assert sum(map(len, left_out)) == len(set.union(*left_out)) > 0.97 * rows[held].nunique()


@pytest.mark.slow
def test_models_that_know_the_student_predict_new_skills(wide_log, tmp_path):
    small = {"epochs": 4, "learning_rate": 0.02}
    models = ["bkt", "elo", "best-lr", "boost", "dkvmn", "dkt", "simplekt"]
    run = coldstart.run(wide_log, tmp_path, models=models, hold_out="skills", dkvmn=small, dkt=small, simplekt=small)
    new = run.predictions.query("~skill_seen")
    assert new.groupby("model")["fallback"].mean().to_dict() == {name: name == "bkt" for name in models}
    found = run.table("cold_starts").query(
        "cold_start == 'unseen_skill' and opportunities == 'all' and metric == 'auc'"
    )
    found = found.set_index("model")["value"]
    assert found.to_dict() == pytest.approx(
        {m: roc_auc_score(own["correct"], own["p"]) for m, own in new.groupby("model")}
    )
    assert (found.drop("bkt") > found["bkt"] + 0.04).all(), found
    assert "stands in for bkt. Of the models that can predict those" in run.findings["default"][-1]


def test_a_hold_out_that_cannot_work_is_refused(log, tmp_path):
    with pytest.raises(ColdstartError, match="has no items"):
        coldstart.run(log.drop(columns="item_id"), tmp_path / "a", models="pfa", hold_out="items")
    with pytest.raises(ColdstartError, match="nothing to learn from"):
        coldstart.run(log.assign(skill="only"), tmp_path / "b", models="pfa", hold_out="skills")


def test_the_findings_say_how_much_of_the_gap_bkt_prior_closes(wide_log, tmp_path):
    run = coldstart.run(wide_log, tmp_path, models="bkt,bkt-prior,elo,afm")
    first = run.metrics.query("scope == 'top_skills' and opportunities == '1' and metric == 'auc_within_fold'")
    gains = first.set_index("model")["value"] - first.query("model == 'bkt'")["value"].item()
    assert f"closes {gains['bkt-prior'] / gains['elo']:.0%} of the gap" in " ".join(run.findings["default"])
    on_everyone = run.parameters.query("fold.isna() and skill.notna()").groupby("model")["parameter"].agg(set)
    assert on_everyone["afm"] == {"easiness", "learning_rate"} and on_everyone["bkt-prior"] > {"start", "guess"}


@pytest.fixture(scope="module")
def with_columns():
    """Answers depend only on the grade, the class, and whether the response before took a hint."""
    rng = np.random.default_rng(0)
    log = coldstart.simulate(600, 3, 9000, seed=6)
    hints = pd.Series(rng.integers(2, size=len(log)))
    log = log.assign(grade=rng.integers(3, 9, len(log)), room=100 + log["student_id"] % 6, hints=hints)
    logit = (
        0.4 * (log["grade"] - 5.5) + 1.2 * (log["room"] % 2) - 1.5 * hints.groupby(log["student_id"]).shift().fillna(0)
    )
    log = log.assign(correct=(rng.logistic(size=len(log)) < logit).astype(int), chance=logit)
    return log.assign(action=np.where(hints, "hint", "answer"), grade=log["grade"].mask(rng.random(len(log)) < 0.02))


FEATURES = {"before": ["grade", "room"], "after": ["hints", "action"], "categories": ["room"]}


def test_boost_and_best_lr_use_the_columns_and_saved_models_keep_them(cli, with_columns, tmp_path):
    log = write(tmp_path / "log.csv", with_columns.to_csv(index=False, na_rep="NA"))
    run = coldstart.run(log, tmp_path / "run", models="boost,best-lr,lr-own", features=FEATURES)
    best = roc_auc_score(with_columns["correct"], with_columns["chance"])
    assert (
        auc(run, "lr-own") < best - 0.15 and best - 0.025 < min(auc(run, "boost"), auc(run, "best-lr")) < best + 0.005
    )
    assert run.responses["before:grade"].dtype == float and set(run.responses["after:action"]) == {"hint", "answer"}
    assert_same_results(coldstart.run(log, tmp_path / "frozen", models_from=tmp_path / "run"), run)
    cli("mastery", tmp_path / "run", "--model", "boost", "--out", tmp_path / "states.parquet")
    with pytest.raises(ColdstartError, match="features must be those"):
        coldstart.run(log, tmp_path / "other", models_from=tmp_path / "run", features={"before": "grade"})

    is_test = with_columns["student_id"] > 400
    p = coldstart.fit("best-lr", with_columns[~is_test], features=FEATURES).predict(with_columns[is_test])["p"]
    assert roc_auc_score(with_columns["correct"][is_test], p) > best - 0.03


def test_an_after_column_that_is_the_answer_gains_nothing(log, tmp_path):
    flips = np.random.default_rng(0).integers(2, size=len(log))
    log = log.assign(correct=flips, score=flips, verdict=np.where(flips, "yes", "no"), skill=log["skill"] + "~~all")
    run = coldstart.run(log, tmp_path, models="boost,best-lr", features={"after": "score,verdict"})
    assert auc(run, "boost") < 0.52 and auc(run, "best-lr") < 0.52


def giveaways(log):
    rng, is_wrong = np.random.default_rng(0), log["correct"] == 0
    sometimes = is_wrong & (rng.random(len(log)) < 0.2)
    return {
        "hints": (
            sometimes * rng.integers(1, 5, len(log)),
            "where it is about 1 or more, (.*) of \\1 answers are wrong",
        ),
        "feedback": (pd.Series("try again", log.index).where(is_wrong), "where it is (blank|'try again')"),
        "seconds": (rng.uniform(0, 10, len(log)) + 9.5 * is_wrong, "where it is (up to )?about"),
        "noisy": (
            log["correct"] ^ (rng.random(len(log)) < 0.03),
            "by itself it predicts the answer with an AUC of 0.9",
        ),
    }


@pytest.mark.parametrize("column", ["hints", "feedback", "seconds", "noisy"])
def test_a_before_column_that_gives_the_answer_away_stops_the_run(log, tmp_path, column):
    values, evidence = giveaways(log)[column]
    log = log.assign(**{column: values})
    with pytest.raises(ColdstartError, match=f"'{column}' gives the answer away, since {evidence}.*features.after"):
        coldstart.run(log, tmp_path, models="pfa", features={"before": column})
    assert coldstart.fit("pfa", log, features={"before": column, "trusted": column})


def test_honest_columns_do_not_stop_it(finished, log):
    """Not a student's own id, nor a good model's prediction."""
    p = in_order(finished.predictions.query("model == 'bkt'"))[["student", "position", "p"]]
    log = log.merge(p.astype({"student": int}), left_on=["student_id", "order"], right_on=["student", "position"])
    log = log.rename(columns={"student": "pupil"}).drop(columns="position")
    assert coldstart.fit("pfa", log, features={"before": "school,pupil,p,order", "categories": "pupil"})


def test_a_word_among_numbers_is_named(log):
    with pytest.raises(ColdstartError, match="'grade' holds numbers, but .* such as 'K'.*features.categories"):
        coldstart.fit("pfa", log.assign(grade=np.where(log["student_id"] < 9, "K", "3")), features={"before": "grade"})


@pytest.mark.parametrize("clock", ["order", "timestamp"])
def test_predictions_join_on_the_logs_own_columns_with_a_state(finished, log, tmp_path, clock):
    """As pyBKT writes them: the log's rows in another order, under its own names, with two more columns."""
    own = finished.predictions.query("model == 'bkt'").astype({"student": int})
    made = log.merge(
        own[["student", "position", "p", "p_mastered"]],
        left_on=["student_id", "order"],
        right_on=["student", "position"],
    )
    made = made[["student_id", "item_id", "skill", "correct", clock, "p", "p_mastered"]].rename(
        columns={"student_id": "who"}
    )
    path = write(tmp_path / "made.csv", made.sample(frac=1, random_state=0).to_csv(index=False))
    settings = {"columns": {"student": "who"}, "models": "bkt"}
    given = {"theirs": {"file": str(path), "state": "p_mastered"}, "logged": {"state": "p_mastered"}}
    run = coldstart.run(made, tmp_path / "run", predictions=given, **settings)
    ours, *others = (in_order(rows)[["p", "p_mastered"]] for _, rows in run.predictions.groupby("model"))
    for other in others:
        np.testing.assert_allclose(other, ours, rtol=1e-12)
    assert set(run.table("mastery").query("basis == 'p_mastered'")["model"]) == {"bkt", "theirs", "logged"}

    write(path, made.assign(correct=made["correct"].mask(made.index == 7, 1 - made["correct"])).to_csv(index=False))
    with pytest.raises(ColdstartError, match="has another answer than the log"):
        coldstart.run(made, tmp_path / "wrong", predictions=given, **settings)
    write(path, made.drop(columns="who").to_csv(index=False))
    with pytest.raises(ColdstartError, match="no response_id, so it needs the log's own columns"):
        coldstart.run(made, tmp_path / "keyless", predictions=given, **settings)
