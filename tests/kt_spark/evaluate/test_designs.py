"""Stayers, clusters, many comparisons, repeats and pooling, against arithmetic in pandas and in simulations."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

from kt_core.column_names import CLUSTER
from kt_core.settings import Evaluation
from kt_spark.evaluate.across_systems import across_systems
from tests.kt_spark.evaluate.test_evaluate import MODELS, SETTINGS, evaluated, oracle, predictions, within  # noqa: F401

ONE_RANGE = Evaluation(opportunities=["1"], mastery_thresholds=[0.8])
RESPONSE = ["model", "student", "position", "fold", "correct"]


@pytest.mark.parametrize("matching", [True, False])
def test_stayers_are_those_who_reach_the_last_listed_opportunity(spark, predictions, tmp_path, matching):  # noqa: F811
    tables, _ = evaluated(spark, predictions, tmp_path, matching=matching, bucket_rows=900)
    rows = predictions.assign(stays=predictions.groupby(["student", "skill"])["opportunity"].transform("max") >= 3)
    responses = rows.groupby(RESPONSE, as_index=False).agg({"p": "mean", "opportunity": "min", "stays": "all"})
    found = tables["stayers"].fillna({"skill": ""}).set_index(["model", "skill", "scope", "opportunities", "metric"])
    found = found.sort_index()
    for label in SETTINGS.ranges():
        for key, own in {("", "overall"): responses, ("b", "skill"): rows[rows["skill"] == "b"]}.items():
            own = within(own[own["stays"] & (own["model"] == "fine")], label)
            figures = found.loc[("fine", *key, label)]
            assert figures["value"].to_dict() == pytest.approx(oracle(own))
            assert set(figures["students"]) == {own["student"].nunique()}
    by_opportunity = tables["stayers"].query("scope == 'skill' and opportunities in ('1', '2', '3')")
    assert (by_opportunity.groupby("skill")["students"].nunique() == 1).all()


def test_clustered_standard_errors(spark, predictions, tmp_path):  # noqa: F811
    number = predictions["student"].str[2:].astype(int)
    rows = predictions.assign(**{CLUSTER: (number % 3 + 3 * np.sqrt(number // 3).astype(int)).astype(str)})
    tables, _ = evaluated(spark, rows, tmp_path, is_clustered=True, groups=["school"], bucket_rows=900)
    own = rows.query("model == 'fine' and skill == 'a'").eval("error = (p - correct) ** 2")
    sums = (own["error"] - own["error"].mean()).groupby(own[CLUSTER]).sum() / len(own)
    effective = len(own) ** 2 / (own[CLUSTER].value_counts() ** 2).sum()
    se = np.sqrt((sums**2).sum() * effective / (effective - 1))
    found = tables["metrics"].query("model == 'fine' and skill == 'a' and opportunities == 'all' and metric == 'brier'")
    expected = [se, own["error"].mean() + stats.t.ppf(0.975, effective - 1) * se, own["student"].nunique()]
    assert found[["se", "high", "students"]].iloc[0].tolist() == pytest.approx(expected)
    by_student, _ = evaluated(spark, predictions, tmp_path / "plain", groups=["school"])
    for name in ("metrics", "stayers", "groups", "mastery", "calibration"):
        pd.testing.assert_frame_equal(*(own[name][["value", "students"]] for own in (tables, by_student)))

    few, _ = evaluated(spark, rows.assign(**{CLUSTER: rows["fold"].astype(str)}), tmp_path / "few", is_clustered=True)
    assert all(few[name]["low"].isna().all() for name in ("metrics", "differences", "mastery", "calibration"))
    assert "fewer than 10 clusters" in few["metrics"].query("scope == 'overall'")["note"].iloc[0]


def studies_of_classes(n_studies, n_classes, seed):
    """Classes of 5 to 35 students. A class has its own ability, and each model has its own bias on it."""
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(n_studies * n_classes), rng.integers(5, 36, n_studies * n_classes))
    student, step = np.divmod(np.arange(2 * group.size), 2)
    own = group[student]
    logit = rng.normal(0, 0.7, own.max() + 1)[own] + rng.normal(0, 1, group.size)[student] + 0.5 * step
    rows = {"system": (own // n_classes).astype(str), "student": student.astype(str), CLUSTER: own.astype(str)}
    rows |= {"skill": "a", "opportunity": step + 1, "position": step + 1, "fold": own % 5, "item_seen": True}
    rows |= {"correct": (rng.logistic(size=own.size) < logit).astype(int), "p_mastered": np.nan}
    noise = [rng.normal(0, size, own.max() + 1)[own] + rng.normal(0, 0.8, own.size) for size in (0.6, 0.3)]
    frames = (
        pd.DataFrame(rows).assign(model=m, p=expit(0.6 * (logit + e))) for m, e in zip(MODELS, noise, strict=True)
    )
    return pd.concat(frames)


@pytest.mark.slow
def test_clustered_intervals_cover_the_truth_with_class_effects(spark, tmp_path):
    def overall(rows, folder, **options):
        tables = evaluated(spark, rows, tmp_path / folder, settings=ONE_RANGE, **options)[0]
        both = pd.concat({name: tables[name] for name in ("metrics", "differences")}, names=["table"])
        wanted = "scope == 'overall' and opportunities in ('1', 'all') and se > 1e-6 and metric != 'brier'"
        return both.reset_index("table").query(wanted)

    key, studies = ["table", "model", "opportunities", "metric"], studies_of_classes(600, 40, 1)
    truth = overall(studies_of_classes(1, 12_000, 0), "truth")[[*key, "value"]].rename(columns={"value": "truth"})
    found = overall(studies, "classes", is_clustered=True).merge(truth)
    coverage = found["truth"].between(found["low"], found["high"]).groupby([found["table"], found["metric"]]).mean()
    # With eight classes to a fold, this one errs on the wide side.
    assert 0.93 <= coverage.pop(("differences", "auc_within_fold")) <= 0.98
    assert len(coverage) == 12 and coverage.between(0.93, 0.97).all(), coverage.to_dict()


@pytest.mark.slow
def test_holm_and_false_findings_where_nothing_differs(spark, tmp_path):
    """500 studies of 120 students on 8 skills. The two models are equally good, and so are the four groups."""
    rng = np.random.default_rng(2)
    student, skill = np.divmod(np.arange(500 * 120 * 8), 8)
    logit = rng.normal(0, 1, student.max() + 1)[student] + rng.normal(0, 0.5, student.size)
    rows = {"system": (student // 120).astype(str), "student": student.astype(str), "skill": skill.astype(str)}
    rows |= {"opportunity": 1, "position": skill + 1, "fold": student % 5, "item_seen": True, "p_mastered": np.nan}
    rows |= {"correct": (rng.logistic(size=student.size) < logit).astype(int), "arm": (student % 4).astype(str)}
    frame = pd.concat(pd.DataFrame(rows).assign(model=m, p=expit(logit + rng.normal(size=logit.size))) for m in MODELS)
    tables, _ = evaluated(spark, frame, tmp_path, settings=ONE_RANGE, groups=["arm"])
    wanted = "metric == 'auc_within_fold' and opportunities == 'all' and model == 'fine'"
    for rows in (tables["differences"].query(f"{wanted} and scope == 'skill'"), tables["group_gaps"].query(wanted)):
        lowest = rows.groupby("system")[["p_value", "p_adjusted"]].min()
        assert (lowest["p_adjusted"] < 0.05).mean() <= 0.05 < 0.1 < (lowest["p_value"] < 0.05).mean()
        np.testing.assert_allclose(
            rows["p_value"], 2 * stats.t.sf(abs(rows["value"] / rows["se"]), rows["students"] - 1)
        )
        assert ((rows["p_value"] < 0.05) == ((rows["low"] > 0) | (rows["high"] < 0))).all()
        family = rows[rows["system"] == lowest["p_value"].idxmin()].sort_values("p_value")
        p = family["p_value"].tolist()
        holm = [min(1, max((len(p) - j) * p[j] for j in range(i + 1))) for i in range(len(p))]
        assert family["p_adjusted"].tolist() == pytest.approx(holm)


def test_the_pooled_estimate_covers_the_mean_of_the_systems():
    rng, n_studies = np.random.default_rng(0), 1000
    se = rng.uniform(0.003, 0.01, (n_studies, 6))
    value = rng.normal(rng.normal(0.02, 0.03, se.shape), se)
    labels = {"model": np.repeat(np.arange(n_studies), 6), "baseline": "b", "scope": "overall", "metric": "auc"}
    pooled = across_systems(pd.DataFrame(labels | {"value": value.ravel(), "se": se.ravel(), "low": 0.0}))
    assert 0.93 < ((pooled["low"] < 0.02) & (pooled["high"] > 0.02)).mean() < 0.97
    assert np.sqrt((pooled["spread"] ** 2).mean()) == pytest.approx(0.03, rel=0.05)
    further = rng.normal(0.02, 0.03, n_studies)
    assert 0.93 < ((pooled["next_low"] < further) & (further < pooled["next_high"])).mean() < 0.98


def test_pooling_claims_no_more_for_predictions_on_unknown_folds_than_the_pooled_auc_does():
    rows = pd.DataFrame({"metric": ["auc_within_fold", "auc"] * 6, "value": [0.012, 0] * 6, "se": 0.004, "low": 0.0})
    rows = rows.assign(model="given", baseline="bkt", scope="overall")
    lows = [across_systems(rows, unknown).set_index("metric")["low"]["auc_within_fold"] for unknown in ([], ["given"])]
    assert lows[0] > 0 > lows[1]


def test_a_gap_between_few_classes_and_many_is_seldom_false(spark, tmp_path):
    rows = studies_of_classes(300, 50, 2).query("opportunity == 1")
    rows["arm"] = np.where(rows[CLUSTER].astype(int) % 50 < 10, "few", "many")
    tables, _ = evaluated(spark, rows, tmp_path, settings=ONE_RANGE, groups=["arm"], is_clustered=True)
    gaps = tables["group_gaps"].query("opportunities == 'all' and metric in ('base_rate', 'rmse', 'auc')")
    assert gaps["degrees_of_freedom"].max() < 9 and 0.02 < (gaps["p_adjusted"] < 0.05).mean() <= 0.055
