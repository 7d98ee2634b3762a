"""The paper, on ASSISTments 2009."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score, root_mean_squared_error

import coldstart
from tests.helpers import prepare

pytestmark = pytest.mark.slow

TABLE_1 = {
    "Addition and Subtraction Fractions": [1353, 1066, 978, 920, 836, 756, 692, 625],
    "Addition and Subtraction Integers": [1226, 1021, 790, 693, 640, 579, 510, 460],
    "Conversion of Fraction Decimals Percents": [1225, 1145, 1121, 1034, 982, 928, 852, 781],
    "Equation Solving Two or Fewer Steps": [961, 877, 857, 821, 795, 745, 722, 690],
}
# AUC at 1 and 3-8, RMSE at 1 and 3-8 on the four skills, and AUC over all responses, from an independent trial.
TRIAL = {
    "bkt": (0.481, 0.679, 0.490, 0.443, 0.711),
    "pfa": (0.495, 0.681, 0.492, 0.458, 0.701),
    "dkvmn": (0.669, 0.709, 0.467, 0.435, 0.744),
}


@pytest.fixture(scope="module")
def study(spark, data, tmp_path_factory):
    return coldstart.run(data / "assistments2009/skill_builder_collapsed.csv", tmp_path_factory.mktemp("study"))


def test_exact_counts(study):
    responses = study.responses
    assert [len(responses), *responses[["student", "item", "skill"]].nunique()] == [274_590, 4_151, 16_891, 101]
    assert responses["opportunity"].value_counts()[:8].tolist() == [
        35002,
        27400,
        22932,
        20648,
        18072,
        15477,
        13440,
        11656,
    ]
    saved = pd.read_csv(f"{study.folder}/tables/table1_students.csv").drop(columns="system").set_index("skill")
    assert saved.T.to_dict("list") == TABLE_1


def test_both_forms_and_a_shuffled_copy_give_the_same_responses(study, data, tmp_path):
    folder = data / "assistments2009"
    pd.read_csv(folder / "skill_builder_repeated.csv.gz", dtype=str).sample(frac=1, random_state=0).to_csv(
        tmp_path / "shuffled.csv", index=False
    )
    expected = study.responses.sort_values(["student", "position"], ignore_index=True)
    for path in (folder / "skill_builder_repeated.csv.gz", tmp_path / "shuffled.csv"):
        pd.testing.assert_frame_equal(prepare(path)[0], expected)


@pytest.mark.parametrize("model", TRIAL)
def test_figures_equal_scikit_learns_and_are_near_the_trials(study, model):
    rows = study.predictions.query("model == @model")
    assert len(rows) == rows["response_id"].nunique() == 274_590 and np.isfinite(rows["p"]).all()
    top = rows[rows["skill"].isin(TABLE_1)]
    expected = [
        np.mean([score(own["correct"], own["p"]) for _, own in top[top["opportunity"].between(*span)].groupby("skill")])
        for score in (roc_auc_score, root_mean_squared_error)
        for span in ((1, 1), (3, 8))
    ] + [roc_auc_score(rows["correct"], rows["p"])]
    values = study.metrics.query("model == @model and scope != 'skill'").set_index(
        ["scope", "metric", "opportunities"]
    )["value"]
    found = [values["top_skills", metric, span] for metric in ("auc", "rmse") for span in ("1", "3-8")] + [
        values["overall", "auc", "all"]
    ]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9)
    assert (np.abs(np.subtract(found, TRIAL[model])) <= [0.025, 0.015, 0.005, 0.005, 0.004]).all(), found
    if model != "dkvmn":
        assert values["top_skills", "auc_within_fold", "1"] == 0.5


def test_the_finding_holds(study):
    assert "dkvmn predicts best" in study.findings["default"][0]
    assert "shrinks with practice" in study.findings["default"][2]
