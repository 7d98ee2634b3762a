"""The logistic baselines against scikit-learn, and the kinds of BKT against plain loops."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

import coldstart
from kt_ray.models.bkt.items import _with_hindsight
from kt_ray.models.bkt.trace import trace
from kt_ray.models.logistic.das3h import WINDOWS
from tests.helpers import one_skill


@pytest.fixture(scope="module")
def log():
    log = coldstart.simulate(200, 4, 6000, seed=4)
    own = log.groupby(["student_id", "skill"])
    return log.assign(practice=own.cumcount(), seconds=log["timestamp"].astype("int64"))


@pytest.fixture(scope="module")
def is_test(log):
    return log["student_id"] % 4 == 0


def for_each_skill(log, columns):
    skills = pd.get_dummies(log["skill"], dtype=float).to_numpy()
    return np.hstack([skills * np.asarray(column, float)[:, None] for column in columns])


def scikit_learn(features, log, is_test):
    model = LogisticRegression(C=1, fit_intercept=False, tol=1e-10, max_iter=5000)
    return model.fit(features[~is_test], log["correct"][~is_test])


def test_afm_equals_scikit_learns(log, is_test):
    students = pd.get_dummies(log["student_id"], dtype=float).to_numpy()
    features = np.hstack([for_each_skill(log, [np.ones(len(log)), log["practice"]]), students])
    oracle, fitted = scikit_learn(features, log, is_test), coldstart.fit("afm", log[~is_test])
    np.testing.assert_allclose(
        fitted.predict(log[is_test])["p"], oracle.predict_proba(features[is_test])[:, 1], atol=3e-3
    )
    np.testing.assert_allclose(
        fitted.parameters[["easiness", "learning_rate"]].T.stack(), oracle.coef_[0, :8], atol=0.02
    )


def test_das3h_equals_scikit_learns(log, is_test):
    counts = np.zeros((len(log), len(WINDOWS), 2))
    for _, rows in log.groupby("student_id"):
        before = rows["seconds"].shift()
        now = rows["seconds"].where(rows["seconds"] - before >= 1800, before)
        for index, row in rows.iterrows():
            earlier = rows[(rows["order"] < row["order"]) & (rows["skill"] == row["skill"])]
            ages, rights = now[index] - earlier["seconds"].to_numpy(), earlier["correct"].to_numpy()
            counts[index] = [(rights[ages < window].sum(), (ages < window).sum()) for window in WINDOWS.values()]
    assert (counts[:, 0] < counts[:, 1]).any() and (counts[:, 1] < counts[:, 2]).any()
    of_skills = for_each_skill(log, [np.ones(len(log)), *np.log1p(counts.reshape(len(log), -1)).T])
    features = np.hstack([of_skills, pd.get_dummies(log["item_id"], dtype=float)])
    expected = scikit_learn(features, log, is_test).predict_proba(features[is_test])[:, 1]
    fitted = coldstart.fit("das3h", log[~is_test])
    np.testing.assert_allclose(fitted.predict(log[is_test])["p"], expected, atol=8e-3)
    assert fitted.parameters.shape == (4, 11)


def after_answer(mastered, correct, guess, slip, learn):
    right = mastered * (1 - slip) + (1 - mastered) * guess
    known = mastered * (1 - slip) / right if correct else mastered * slip / (1 - right)
    return known + (1 - known) * learn


def test_bkt_prior_is_the_formula_in_the_docs(log, is_test):
    fitted = coldstart.fit("bkt-prior", log[~is_test])
    of_skill, weight = (
        fitted.parameters.to_dict("index"),
        fitted.parameters[["form_weight", "breadth_weight"]].dropna().iloc[0],
    )
    expected = []
    for _, rows in log[is_test].groupby("student_id"):
        total, count, mastered = 0.0, 0.0, {}
        for row in rows.itertuples():
            own = of_skill[row.skill]
            evidence = [total / (count + fitted.model.pseudo_count), np.log(1 + len(mastered))]
            start = expit(own["start"] + weight @ evidence)
            expected.append(mastered.setdefault(row.skill, start))
            mastered[row.skill] = after_answer(expected[-1], row.correct, own["guess"], own["slip"], own["learn"])
            rate = own["later_rate" if row.practice else "first_rate"]
            total = fitted.model.decay * total + (row.correct - rate) / np.sqrt(row.practice + 1)
            count = fitted.model.decay * count + 1 / np.sqrt(row.practice + 1)
    made = fitted.predict(log[is_test])
    np.testing.assert_allclose(made["p_mastered"], expected, atol=1e-9)
    plain = coldstart.fit("bkt", log[~is_test])
    shared = ["learn", "guess", "slip"]
    np.testing.assert_array_equal(fitted.parameters.loc[plain.parameters.index, shared], plain.parameters[shared])
    first = is_test & (log["practice"] == 0)
    aucs = [roc_auc_score(log["correct"][first], one.predict(log[is_test])["p"][first]) for one in (plain, fitted)]
    assert weight["form_weight"] > 1 and aucs[1] > aucs[0] + 0.02


def test_hindsight_equals_a_sum_over_every_moment_of_learning():
    rng, prior, learn = np.random.default_rng(0), 0.3, 0.2
    data, (guess, slip) = one_skill([rng.integers(2, size=7)]), rng.uniform(0.05, 0.45, (2, 7))
    p, unmastered = trace(data, {"prior": prior, "learn": learn}, guess, slip)
    paths = np.arange(7) < np.arange(8)[:, None]  # Unmastered for the first k answers.
    chances = [prior, *((1 - prior) * (1 - learn) ** (k - 1) * (learn if k < 7 else 1) for k in range(1, 8))]
    right = np.where(paths, guess, 1 - slip)
    joint = chances * np.where(data.correct, right, 1 - right).prod(axis=1)
    assert np.where(data.correct, p, 1 - p).prod() == pytest.approx(joint.sum())
    found = _with_hindsight(data.correct, data.offsets, p, unmastered, guess, learn)
    np.testing.assert_allclose(found, joint @ paths / joint.sum())


def test_bkt_items_recovers_guesses_and_slips_and_shrinks_them(spark, tmp_path):
    rng, guesses, slips = np.random.default_rng(0), [0.1, 0.25, 0.55], [0.3, 0.1, 0.03]
    rows = []
    for student, order in itertools.product(range(3000), range(8)):
        mastered = rng.random() < 0.3 if order == 0 else rows[-1][-1] or rng.random() < 0.2
        item = rng.integers(3)
        rows.append(
            (student, order, item, int(rng.random() < (1 - slips[item] if mastered else guesses[item])), mastered)
        )
    log = pd.DataFrame(rows, columns=["student_id", "order", "item_id", "correct", "mastered"]).assign(skill="s")
    run = coldstart.run(
        log, tmp_path, models="bkt,bkt-items,stiff", stiff={"model": "bkt-items", "shrinkage": 1e9}, retries="keep"
    )
    found = (
        run.parameters.query("fold.isna()")
        .set_index(["model", "parameter"])
        .sort_values("item")
        .sort_index(kind="stable")
    )
    np.testing.assert_allclose(found.loc[("bkt-items", "item_guess"), "value"], guesses, atol=0.04)
    np.testing.assert_allclose(found.loc[("bkt-items", "item_slip"), "value"], slips, atol=0.03)
    np.testing.assert_allclose(
        found.loc[("stiff", "item_slip"), "value"], found.loc[("stiff", "slip"), "value"].item(), atol=1e-4
    )
    losses = {model: log_loss(own["correct"], own["p"]) for model, own in run.predictions.groupby("model")}
    assert losses["bkt-items"] < losses["bkt"] - 0.03


def test_with_ten_students_boost_is_not_behind_elo(log):
    is_training = log["student_id"] <= 10
    boost, elo = (coldstart.fit(name, log[is_training]).predict(log[~is_training])["p"] for name in ("boost", "elo"))
    assert roc_auc_score(log["correct"][~is_training], boost) >= roc_auc_score(log["correct"][~is_training], elo) - 1e-6
