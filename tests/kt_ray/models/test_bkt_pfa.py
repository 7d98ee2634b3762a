import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import basinhopping
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from kt_ray.models.bkt.model import BKT, PARAMETERS
from kt_ray.models.bkt.tree import derivatives, prefix_tree, screen
from kt_ray.models.logistic.pfa import PFA
from tests.helpers import one_skill

RNG = np.random.default_rng


def bkt_predictions(data, *values):
    return BKT().predict(dict(zip(PARAMETERS, map(np.array, values), strict=False)), data)


def simulate_bkt(students, prior, learn, guess, slip, forget=0.0, length=12):
    rng = RNG(0)
    mastered, answers = rng.random(students) < prior, []
    for _ in range(length):
        answers.append(rng.random(students) < np.where(mastered, 1 - slip, guess))
        mastered = rng.random(students) < np.where(mastered, 1 - forget, learn)
    return one_skill(list(np.transpose(answers)))


def loss(model, data, likelihood=False):
    p = model.predict(model.fit(data, RNG(0)), data).p
    return -np.log(np.where(data.correct, p, 1 - p)).sum() if likelihood else ((p - data.correct) ** 2).sum()


@pytest.fixture(scope="module")
def real_skills(data):
    log = pd.read_csv(data / "assistments2009/skill_builder_collapsed.csv", low_memory=False).sort_values("order_id")
    answers = log.groupby([log["skill_name"].str.strip(), "user_id"])["correct"].agg(list)
    return {skill: one_skill(list(own)) for skill, own in answers.groupby(level=0)}


def test_bkt_gives_the_worked_value():
    made = bkt_predictions(one_skill([[1, 0]]), 0.3, 0.2, 0.2, 0.1)
    assert made.p[0] == pytest.approx(0.41)
    assert made.p_mastered[1] == pytest.approx(0.7268, abs=5e-5)


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.tuples(*[st.floats(0.05, 0.45)] * 5))
def test_bkt_likelihood_is_the_sum_over_hidden_paths(answers, values):
    prior, learn, guess, slip, forget = values
    y = np.array(answers, int)
    start, move = np.array([1 - prior, prior]), np.array([[1 - learn, learn], [forget, 1 - forget]])
    emit = np.array([[1 - guess, guess], [slip, 1 - slip]])
    paths = np.array(list(itertools.product((0, 1), repeat=y.size)))
    expected = sum(start[z[0]] * move[z[:-1], z[1:]].prod() * emit[z, y].prod() for z in paths)
    p = bkt_predictions(one_skill([y]), *values).p
    assert np.where(y, p, 1 - p).prod() == pytest.approx(expected, rel=1e-10)


def test_bkt_comes_back_from_a_long_run_of_right_answers():
    assert bkt_predictions(one_skill([[1] * 40 + [0] * 60]), 0.5, 0.3, 0.2, 0.1).p_mastered[-1] < 0.5


@pytest.mark.parametrize("likelihood", [False, True])
def test_tree_kernels_agree_with_the_plain_recurrence(likelihood):
    rng = RNG(1)
    data = one_skill([rng.integers(2, size=n) for n in rng.integers(1, 25, 60)])
    tree, points = prefix_tree(data.correct, data.offsets), rng.uniform(0.05, 0.45, (5, 8))

    def plain(values):
        p = bkt_predictions(data, *values).p
        return -np.log(np.where(data.correct, p, 1 - p)).sum() if likelihood else ((p - data.correct) ** 2).sum()

    losses, gradient, _ = derivatives(tree, points, likelihood, True)
    np.testing.assert_allclose(losses, [plain(point) for point in points.T], rtol=1e-12)
    np.testing.assert_allclose(screen(tree, points.astype(np.float32), likelihood), losses, rtol=1e-5)
    slopes = [(plain(points[:, 3] + step) - plain(points[:, 3] - step)) / 2e-6 for step in 1e-6 * np.eye(5)]
    np.testing.assert_allclose(gradient[:, 3], slopes, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "truth"),
    [
        (BKT(), (0.3, 0.15, 0.2, 0.1)),
        (BKT(objective="likelihood"), (0.6, 0.05, 0.1, 0.2)),
        (BKT(forget=(0, 0.5)), (0.3, 0.2, 0.15, 0.08, 0.06)),
    ],
)
def test_bkt_recovers_simulated_parameters(model, truth):
    np.testing.assert_allclose(list(model.fit(simulate_bkt(20_000, *truth), RNG(0)).values()), truth, atol=0.02)


def test_bkt_with_wide_limits_is_no_worse_than_the_truth():
    """Many students, so the seeds are ranked on a sample of them."""
    for truth in RNG(0).uniform(0.05, 0.95, (20, 4)):
        data = simulate_bkt(2000, *truth)
        at_truth = ((bkt_predictions(data, *truth).p - data.correct) ** 2).sum()
        assert loss(BKT(guess=(0.01, 0.99), slip=(0.01, 0.99)), data) <= at_truth, truth


def test_bkt_keeps_to_fixed_values_and_bounds():
    weights = BKT(guess=0.25, learn=(0.4, 0.6)).fit(simulate_bkt(500, 0.3, 0.1, 0.1, 0.1), RNG(0))
    assert (weights["guess"], weights["learn"]) == (0.25, 0.4)


def test_bkt_is_no_worse_than_the_grid_on_every_real_skill(data, real_skills):
    grid = pd.read_csv(data / "assistments2009/bkt_grid.csv").set_index("skill")
    assert len(grid) == len(real_skills) == 101
    for skill, own in real_skills.items():
        assert loss(BKT(), own) <= grid.loc[skill, "squared_error"] + 1e-6, skill  # The file has six decimals.
        assert all(low <= BKT().fit(own, RNG(0))[name] <= high for name, (low, high) in BKT().bounds().items())


def test_exhaustive_search_finds_the_grids_best(data, real_skills):
    grid = pd.read_csv(data / "assistments2009/bkt_grid.csv").set_index("skill")
    for skill in grid.index[grid["responses"].between(100, 300)][:2]:
        assert loss(BKT(search="grid"), real_skills[skill]) == pytest.approx(grid.loc[skill, "squared_error"], abs=1e-6)


def counts_of(data):
    frame = pd.DataFrame(
        {"student": data.student(), "right": data.correct.astype(int), "wrong": 1 - data.correct.astype(int)}
    )
    return (frame.groupby("student").cumsum() - frame[["right", "wrong"]]).to_numpy()


def test_pfa_recovers_simulated_parameters_and_equals_scikit_learn():
    rng, rights, answers = RNG(0), np.zeros(3000), []
    for step in range(70):  # Longer than the counts that are grouped.
        answers.append(rng.random(3000) < expit(-0.4 + 0.08 * rights - 0.03 * (step - rights)))
        rights += answers[-1]
    data = one_skill(list(np.transpose(answers)))
    found = list(PFA().fit(data, rng).values())
    oracle = LogisticRegression(C=1e9, solver="newton-cholesky", tol=1e-10).fit(counts_of(data), data.correct)
    np.testing.assert_allclose(found, [*oracle.intercept_, *oracle.coef_[0]], atol=1e-6)
    np.testing.assert_allclose(found, [-0.4, 0.08, -0.03], atol=0.02)


def test_pfa_is_no_worse_than_basin_hopping(real_skills):
    for own in list(real_skills.values())[::10]:
        features = np.column_stack([np.ones(own.n_rows), counts_of(own)])

        def log_loss(weights, x=features, y=own.correct):
            return np.logaddexp(0, x @ weights).sum() - y @ (x @ weights), x.T @ (expit(x @ weights) - y)

        hopped = basinhopping(log_loss, np.zeros(3), niter=3, minimizer_kwargs={"jac": True}, seed=0).fun
        assert loss(PFA(), own, likelihood=True) <= hopped + 1e-4  # What the ridge may cost.
        assert loss(PFA(), own, True) == pytest.approx(loss(PFA(solver="basin_hopping"), own, True), abs=1e-4)


@pytest.mark.parametrize("answers", [[[1, 1, 1]] * 5, [[0] * 3000], [[1]], [[0, 1] * 2000]])
def test_degenerate_skills_stay_finite(answers):
    for model in (BKT(), PFA()):
        weights = model.fit(one_skill(answers), RNG(0))
        assert np.isfinite(list(weights.values())).all()
        assert np.isfinite(model.predict(weights, one_skill([[0, 1] * 500])).p).all()
