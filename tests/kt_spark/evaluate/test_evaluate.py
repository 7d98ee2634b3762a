import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn import metrics as sk

from kt_core.errors import RunFolderError
from kt_core.ranges import parse_range
from kt_core.settings import Evaluation
from kt_spark.evaluate.buckets import locate, plan_buckets
from kt_spark.evaluate.claims import equivalence
from kt_spark.evaluate.line_up import Members
from kt_spark.evaluate.result_tables import evaluate
from tests.helpers import stored_predictions

MODELS = ["coarse", "fine"]
SETTINGS = Evaluation(
    opportunities=["1", "2", "3", "2-3"], top_skills=2, mastery_thresholds=[0.7], new_student_responses=3
)


def evaluated(spark, predictions, folder, models=MODELS, settings=SETTINGS, matching=True, **options):
    stored = stored_predictions(folder, predictions, 3, models if matching else None)
    parts, facts = evaluate(spark, stored, models, settings, **options)
    tables = {name: pd.concat(own, ignore_index=True) for name, own in parts.items()}
    return {
        name: table.astype(dict.fromkeys(table.select_dtypes("category"), "str")) for name, table in tables.items()
    }, facts


@pytest.fixture(scope="module")
def predictions():
    """Ties, several skills on a response, a skill with one kind of answer, and groups of every size."""
    rng = np.random.default_rng(0)
    student = np.repeat(np.arange(150), rng.integers(1, 25, 150))
    chance = expit(rng.normal(0.3, 1, 150)[student] + rng.normal(size=student.size))
    rows = pd.DataFrame(
        {"student": student, "chance": chance, "correct": (rng.random(student.size) < chance).astype(int)}
    )
    rows["position"] = rows.groupby("student").cumcount() + 1
    rows["item_seen"] = rng.random(len(rows)) < 0.8
    rows["skill"] = [
        list(rng.choice(list("abc"), rng.integers(1, 3), replace=False, p=[0.5, 0.3, 0.2])) for _ in student
    ]
    rows = rows.explode("skill", ignore_index=True)
    rows = pd.concat(
        [rows, rows.query("position == 1 and correct == 1").head(9).drop_duplicates("student").assign(skill="easy")]
    )
    rows = rows.assign(
        system="s", fold=rows["student"] % 3, opportunity=rows.groupby(["student", "skill"]).cumcount() + 1
    )
    rows["school"] = np.select([rows["student"] < 5, rows["student"] < 80], ["tiny", "north"], "south")
    rows["student"] = "id" + rows["student"].astype(str)
    coarse = np.round(4 * np.clip(rows["chance"] + rng.normal(0, 0.2, len(rows)), 0, 1)) / 4
    fine = np.clip(rows["chance"] + rng.normal(0, 0.1, len(rows)), 0.01, 0.99)
    both = [
        rows.assign(model="coarse", p=coarse, p_mastered=np.nan),
        rows.assign(model="fine", p=fine, p_mastered=fine**2),
    ]
    return pd.concat(both).sample(frac=1, random_state=0).reset_index(drop=True)


@pytest.fixture(scope="module")
def responses(predictions):
    key = ["model", "student", "position", "fold", "correct", "school", "item_seen"]
    return predictions.groupby(key, as_index=False).agg(p=("p", "mean"), opportunity=("opportunity", "min"))


@pytest.fixture(scope="module")
def tables(spark, predictions, tmp_path_factory):
    """In buckets so small that every large stratum is cut."""
    folder = tmp_path_factory.mktemp("predictions")
    return evaluated(spark, predictions, folder, groups=["school"], with_state=["fine"], bucket_rows=900)[0]


def within(rows, label):
    low, high = parse_range(label)
    return rows[rows["opportunity"].between(low, high)]


def oracle(rows):
    y, p = rows["correct"], rows["p"]
    folds = [
        (sk.roc_auc_score(f["correct"], f["p"]), f["correct"].sum() * (1 - f["correct"]).sum())
        for _, f in rows.groupby("fold")
        if f["correct"].nunique() == 2
    ]
    return {
        "auc": sk.roc_auc_score(y, p) if y.nunique() == 2 else np.nan,
        "auc_within_fold": np.average([f[0] for f in folds], weights=[f[1] for f in folds]) if folds else np.nan,
        "rmse": sk.root_mean_squared_error(y, p),
        "brier": sk.mean_squared_error(y, p),
        "log_loss": sk.log_loss(y, p, labels=[0, 1]),
        "accuracy": sk.accuracy_score(y, p >= 0.5),
        "base_rate": y.mean(),
        "calibration": p.mean() - y.mean(),
    }


def test_every_figure_equals_scikit_learns(tables, predictions, responses):
    expected = {}
    for model, label in itertools.product(MODELS, SETTINGS.ranges()):
        rows = within(predictions[predictions["model"] == model], label)
        by_skill = pd.DataFrame({skill: oracle(own) for skill, own in rows.groupby("skill")})
        columns = {("skill", skill): by_skill[skill] for skill in by_skill} | {
            ("top_skills", ""): by_skill[["a", "b"]].mean(axis=1),
            ("all_skills", ""): by_skill.mean(axis=1),
            ("overall", ""): oracle(within(responses[responses["model"] == model], label)),
        }
        expected |= {
            (model, *scope, label, metric): value
            for scope, values in columns.items()
            for metric, value in values.items()
        }
    found = tables["metrics"].fillna({"skill": ""}).set_index(["model", "scope", "skill", "opportunities", "metric"])
    assert found.index.is_unique and set(found.index) == set(expected)
    np.testing.assert_allclose(found["value"], [expected[key] for key in found.index], rtol=0, atol=1e-9)
    assert found.loc[("fine", "overall", "", "all", "auc"), ["responses", "students"]].tolist() == [
        len(responses) / 2,
        150,
    ]
    gaps = tables["differences"].fillna({"skill": ""})
    keys = list(gaps[["scope", "skill", "opportunities", "metric"]].itertuples(index=False))
    np.testing.assert_allclose(
        gaps["value"], [expected["fine", *key] - expected["coarse", *key] for key in keys], atol=1e-9
    )


@pytest.mark.parametrize(("matching", "bucket_rows"), [(True, None), (False, None), (False, 900), (True, 150)])
def test_the_cuts_of_files_and_buckets_change_nothing(spark, tables, predictions, tmp_path, matching, bucket_rows):
    """With 150 rows to a bucket, each of the coarse model's five values is shared by several."""
    options = {"groups": ["school"], "with_state": ["fine"], "matching": matching, "bucket_rows": bucket_rows}
    other = evaluated(spark, predictions, tmp_path, **options)[0]
    for name, table in tables.items():
        pd.testing.assert_frame_equal(table, other[name], atol=1e-9, rtol=0)


def test_results_that_come_to_the_driver_in_pieces_are_the_same(spark, tables, predictions, tmp_path, monkeypatch):
    for module in ("kt_spark.engine.exchange", "kt_spark.evaluate.estimator"):
        monkeypatch.setattr(f"{module}.BYTES_PER_COLLECTION", 5000)
    monkeypatch.setattr("kt_spark.evaluate.reported._ROWS_PER_PART", 1)
    other = evaluated(spark, predictions, tmp_path, groups=["school"], with_state=["fine"])[0]
    for name, table in tables.items():
        pd.testing.assert_frame_equal(table, other[name], atol=1e-9, rtol=0)


def test_a_constant_model_is_shared_among_buckets():
    units = pd.DataFrame({"key": [7], "rows": [1_000_000]})
    buckets = plan_buckets(units, pd.DataFrame({"key": 7, "model": 0, "p": [0.5] * 2000}), 1, 100_000, 2)
    zeros = np.zeros(1, np.uint8)
    row = Members(np.arange(1), np.arange(1), np.zeros(1, np.int32), zeros, zeros, zeros, np.full((1, 1), 0.5))
    assert len({locate(row, buckets, block).item() for block in range(20)}) == 9


def test_predictions_that_differ_only_in_their_last_bits_are_ranked_exactly(spark, predictions, tmp_path):
    steps = np.random.default_rng(0).integers(0, 40, len(predictions)) + 9 * predictions["correct"]
    close = predictions.assign(p=0.75 + steps * np.spacing(0.75))
    found = evaluated(spark, close, tmp_path)[0]["metrics"]
    found = found.query("model == 'fine' and skill == 'a' and opportunities == 'all' and metric == 'auc'")
    assert found["value"].item() == pytest.approx(oracle(close.query("model == 'fine' and skill == 'a'"))["auc"], 1e-12)


def weighted(rows, weights, metric):
    y, p, w = rows["correct"].to_numpy(), rows["p"].to_numpy(), rows["student"].map(weights).to_numpy()
    if metric == "rmse":
        return np.sqrt(np.average((p - y) ** 2, weights=w))
    fold = rows["fold"].to_numpy() * (metric == "auc_within_fold")
    pairs = np.outer(w * y, w * (1 - y)) * (fold[:, None] == fold)
    return (pairs * (np.sign(p[:, None] - p) + 1) / 2).sum() / pairs.sum()


def numerical_se(figure, students):
    """From each student's influence, measured by nudging their weight."""
    weights = dict.fromkeys(students, 1.0)
    centre = figure(weights)
    influences = np.array([(figure(weights | {student: 1 + 1e-6}) - centre) / 1e-6 for student in students])
    return np.sqrt((influences**2).sum() * len(students) / (len(students) - 1))


@pytest.mark.parametrize("metric", ["auc", "auc_within_fold", "rmse"])
def test_standard_errors_equal_numerical_influences(tables, predictions, responses, metric):
    top = within(predictions.query("skill in ('a', 'b')"), "1")
    strata = dict(list(top.groupby(["model", "skill"])))

    def lead(weights):
        return sum(
            (1 if model == "fine" else -1) * weighted(own, weights, metric) / 2 for (model, _), own in strata.items()
        )

    row = tables["differences"].query("scope == 'top_skills' and opportunities == '1' and metric == @metric")
    assert row["se"].item() == pytest.approx(numerical_se(lead, top["student"].unique()), rel=1e-4)

    second = within(responses.query("model == 'fine' and school != 'tiny'"), "2")
    north, south = second.query("school == 'north'"), second.query("school == 'south'")
    row = tables["group_gaps"].query("model == 'fine' and opportunities == '2' and metric == @metric")
    gap = numerical_se(lambda w: weighted(north, w, metric) - weighted(south, w, metric), second["student"].unique())
    assert row["se"].item() == pytest.approx(gap, rel=1e-4)


def test_lead_change_is_paired_across_ranges(tables, responses):
    parts = {(m, span): within(responses[responses["model"] == m], span) for m in MODELS for span in ("1-2", "3+")}

    def change(w):
        return sum(
            (1 if (m == "fine") == (span == "1-2") else -1) * weighted(own, w, "rmse")
            for (m, span), own in parts.items()
        )

    row = tables["lead_changes"].query("scope == 'overall' and metric == 'rmse'")
    students = responses["student"].unique()
    assert row["value"].item() == pytest.approx(change(dict.fromkeys(students, 1.0)))
    assert row["se"].item() == pytest.approx(numerical_se(change, students), rel=1e-4)


def test_thin_and_undefined_figures_say_why(tables):
    easy = tables["metrics"].query("skill == 'easy' and opportunities == 'all' and model == 'fine'").set_index("metric")
    assert np.isnan(easy.loc["auc", "value"]) and easy.loc["auc", "note"].startswith("undefined")
    assert easy["low"].isna().all() and "fewer than 30 students" in easy.loc["rmse", "note"]


def test_groups_and_cold_starts(tables, responses):
    fine = responses.query("model == 'fine'")
    wanted = "model == 'fine' and opportunities == 'all' and metric == 'auc'"
    groups = tables["groups"].query(wanted).set_index("group")["value"].to_dict()
    assert groups == pytest.approx({name: oracle(fine[fine["school"] == name])["auc"] for name in ("north", "south")})
    assert "tiny" not in {*tables["group_gaps"]["group"], *tables["group_gaps"]["versus"]}
    cold = tables["cold_starts"].query(wanted).set_index("cold_start")["value"].to_dict()
    assert cold == pytest.approx(
        {
            "new_student": oracle(fine.query("position <= 3"))["auc"],
            "unseen_item": oracle(fine.query("~item_seen"))["auc"],
        }
    )


def test_attrition_calibration_and_gap_shares(tables, predictions, responses):
    reached = predictions.query("model == 'fine'").groupby(["skill", "opportunity"]).size()
    assert tables["attrition"].set_index(["skill", "opportunity"])["students"].to_dict() == reached.to_dict()
    late = within(responses.query("model == 'fine'"), "3+")
    bins = late.groupby(np.floor(late["p"] * 10))[["p", "correct"]].mean()
    np.testing.assert_allclose(
        tables["calibration"].query("model == 'fine' and opportunities == '3+'")[["p", "value"]], bins
    )
    gap = (responses["p"] - responses["correct"]) ** 2 * np.where(responses["model"] == "fine", 1, -1)
    step = np.minimum(responses["opportunity"], 4)
    assert tables["gap_shares"]["opportunities"].tolist() == ["1", "2", "3", "4+"]
    np.testing.assert_allclose(tables["gap_shares"]["value"], gap.groupby(step).sum() / gap.sum())
    np.testing.assert_allclose(
        tables["gap_shares"]["share_of_responses"], step.value_counts(normalize=True).sort_index()
    )


def test_mastery_counts_those_who_stop(tables, predictions):
    cases = []
    for (model, student, skill), own in predictions.sort_values("opportunity").groupby(["model", "student", "skill"]):
        for basis in ("p", "p_mastered"):
            practice = next((i for i, p in enumerate(own[basis]) if p >= 0.7), len(own))
            after = own["correct"].iloc[practice:]
            cases.append((model, basis, student, skill, practice, len(after) > 0, after.sum(), len(after)))
    cases = pd.DataFrame(
        cases, columns=["model", "basis", "student", "skill", "practice", "declared", "rights", "after"]
    )
    for basis in ("p", "p_mastered"):
        own = cases.query("model == 'fine' and basis == @basis")
        found = tables["mastery"].query("model == 'fine' and basis == @basis and baseline.isna()").set_index("metric")
        assert found["value"].to_dict() == pytest.approx(
            {
                "mastered": own["declared"].mean(),
                "stopped_before_mastery": 1 - own["declared"].mean(),
                "practice_to_mastery": own.query("declared")["practice"].mean(),
                "practice_of_all": own["practice"].mean(),
                "accuracy_after": own["rights"].sum() / own["after"].sum(),
            }
        )
    se = numerical_se(lambda w: np.average(own["practice"], weights=own["student"].map(w)), own["student"].unique())
    assert found.loc["practice_of_all", "high"] - found.loc["practice_of_all", "value"] == pytest.approx(
        1.976 * se, rel=1e-3
    )
    one, other = (cases.query("model == @model and basis == 'p'").reset_index() for model in MODELS)
    alike = tables["mastery"].dropna(subset="baseline").set_index("metric")["value"]
    either = one["declared"] | other["declared"]
    assert alike["either_declares"] == pytest.approx(either.mean()) and either.mean() < 0.9
    assert alike["same_opportunity_if_declared"] == pytest.approx((one["practice"] == other["practice"])[either].mean())
    assert alike["same_verdict"] == pytest.approx((one["declared"] == other["declared"]).mean())
    assert alike["same_opportunity"] == pytest.approx((one["practice"] == other["practice"]).mean())


@pytest.mark.parametrize(
    ("intervals", "verdict", "start"),
    [
        ([(0.05, 0.1), (-0.01, 0.01), (0.0, 0.015)], "equivalent", 2),
        ([(-0.01, 0.01), (0.05, 0.1), (-0.01, 0.01)], "equivalent", 3),
        ([(-0.1, 0.1)] * 3, "undecided", pd.NA),  # Not significant, and not equivalent either.
        ([(np.nan, np.nan)] * 3, "undecided", pd.NA),
        ([(0.05, 0.1)] * 3, "different", pd.NA),
    ],
)
def test_equivalence(intervals, verdict, start):
    labels = {"system": "s", "model": "b", "baseline": "a", "scope": "overall", "metric": "auc_within_fold"}
    rows = pd.DataFrame(intervals, columns=["low", "high"]).assign(opportunities=["1", "2", "3"], **labels)
    attrition = pd.DataFrame({"system": "s", "skill": "k", "opportunity": [1, 2, 3], "students": 100, "fallback": 0})
    found = equivalence(rows, attrition, pd.DataFrame({"system": ["s"], "name": ["k"]}), 0.02).iloc[0]
    assert (found["verdict"], str(found["from_opportunity"])) == (verdict, str(start))


@pytest.mark.parametrize("matching", [True, False])
def test_a_missing_prediction_is_an_error(spark, predictions, tmp_path, matching):
    with pytest.raises(RunFolderError, match="one prediction for every response"):
        evaluated(spark, predictions[1:], tmp_path, matching=matching)


@pytest.mark.slow
def test_intervals_cover_the_truth_with_strong_student_effects(spark, tmp_path):
    """A thousand studies of 120 students, evaluated as systems of one run. The truth is from one of 100,000."""

    def studies(n_studies, students, seed):
        rng, n = np.random.default_rng(seed), n_studies * students
        student, skill, step = (axis.ravel() for axis in np.indices((n, 2, 4)))
        ability = rng.normal(0, 1.5, n)[student]
        logit = ability + 0.3 * step - 0.5 * skill
        rows = {"system": (student // students).astype(str), "student": student.astype(str), "skill": skill.astype(str)}
        rows |= {"opportunity": step + 1, "position": 4 * skill + step + 1, "fold": student % 5, "item_seen": True}
        rows = pd.DataFrame(
            rows | {"correct": (rng.logistic(size=student.size) < logit).astype(int), "p_mastered": np.nan}
        )
        noise = [rng.normal(0, size, n)[student] + rng.normal(0, 0.3, student.size) for size in (1.5, 0.7)]
        return pd.concat(
            rows.assign(model=m, p=expit(0.6 * (logit + own))) for m, own in zip(MODELS, noise, strict=True)
        )

    settings = Evaluation(opportunities=["1"], mastery_thresholds=[0.8])
    truth = evaluated(spark, studies(1, 100_000, 0), tmp_path / "truth", settings=settings)[0]
    found = evaluated(spark, studies(1000, 120, 1), tmp_path / "studies", settings=settings)[0]
    for name in ("metrics", "differences"):
        key = ["model", "scope", "opportunities", "metric"]
        rows = (
            found[name]
            .query("scope in ('overall', 'top_skills')")
            .merge(truth[name][[*key, "value"]], on=key, suffixes=("", "_true"))
        )
        rows = rows[rows["se"] > 1e-6]  # Two models cannot differ in base rate.
        rows["covered"] = rows["value_true"].between(rows["low"], rows["high"])
        coverage = rows.groupby(["opportunities", "metric"])["covered"].mean()
        assert len(coverage) >= 28 and coverage.between(0.93, 0.97).all(), (
            name,
            coverage[~coverage.between(0.93, 0.97)].to_dict(),
        )


@pytest.mark.parametrize(
    "shares", [[0.9, 0.7, 0.5, 0.3, 0.2, 0.15], [0.9, 0.5, 0.1, 0.03, 0.02, 0.01]], ids=["fair", "tiny"]
)
@pytest.mark.slow
def test_a_mean_over_skills_covers_the_truth_or_has_no_interval(spark, tmp_path, shares):
    """600 studies of 200 students, who each practise skill k with the chance shares[k]."""

    def studies(n_studies, students, chances, seed):
        rng, n = np.random.default_rng(seed), n_studies * students
        student, skill = (np.repeat(axis, 2) for axis in np.nonzero(rng.random((n, 6)) < chances))
        step = np.arange(student.size) % 2
        logit = rng.normal(0, 1.2, n)[student] + 0.3 * step + 0.2 * skill - 0.5
        rows = {"system": (student // students).astype(str), "student": student.astype(str), "skill": skill.astype(str)}
        rows |= {"opportunity": step + 1, "position": 2 * skill + step + 1, "fold": student % 5, "item_seen": True}
        rows |= {"correct": (rng.logistic(size=student.size) < logit).astype(int), "p_mastered": np.nan}
        noise = [rng.normal(0, size, n)[student] + rng.normal(0, 0.3, student.size) for size in (1.5, 0.7)]
        return pd.concat(
            pd.DataFrame(rows).assign(model=m, p=expit(0.6 * (logit + own)))
            for m, own in zip(MODELS, noise, strict=True)
        )

    settings = Evaluation(opportunities=["1"], mastery_thresholds=[0.8])
    truth = evaluated(spark, studies(1, 40_000, 1, 0), tmp_path / "truth", settings=settings)[0]
    found = evaluated(spark, studies(600, 200, shares, 1), tmp_path / "studies", settings=settings)[0]
    for name in ("metrics", "differences"):
        key, wanted = (
            ["model", "opportunities", "metric"],
            "scope == 'all_skills' and metric in ('auc', 'rmse', 'log_loss')",
        )
        rows = (
            found[name].query(wanted).merge(truth[name].query(wanted)[[*key, "value"]], on=key, suffixes=("", "_true"))
        )
        given = rows.dropna(subset="low")
        if min(shares) < 0.1:
            assert len(given) < 0.02 * len(rows) and rows["note"].dropna().str.contains("very few students").all()
        else:
            coverage = given["value_true"].between(given["low"], given["high"]).groupby(given["metric"]).mean()
            assert len(given) > 0.8 * len(rows) and coverage.between(0.925, 0.975).all(), coverage.to_dict()
