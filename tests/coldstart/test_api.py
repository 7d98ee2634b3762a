"""The Python interface, and anyone's models, predictions and folds."""

import gc
import pydoc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coldstart
from coldstart import ColdstartError
from kt_core.settings import Ray
from tests import own_models
from tests.helpers import in_order, write

pytestmark = pytest.mark.usefixtures("spark")


def test_frames_give_what_files_give_and_the_callers_engines_stay_up(finished, log, tmp_path):
    import ray
    from pyspark.sql import SparkSession

    log.to_parquet(tmp_path / "log.parquet")
    spark, before = SparkSession.builder.getOrCreate(), log.copy()
    run = coldstart.run(
        {"pandas": log, "spark": spark.read.parquet(str(tmp_path / "log.parquet"))}, tmp_path / "run", models="pfa"
    )
    expected = in_order(finished.predictions.query("model == 'pfa'")).drop(columns=["system", "school"])
    for system in ("pandas", "spark"):
        pd.testing.assert_frame_equal(
            in_order(run.predictions.query("system == @system")).drop(columns="system"), expected
        )
    pd.testing.assert_frame_equal(log, before)
    assert ray.is_initialized() and spark.range(3).count() == 3
    assert coldstart.load(tmp_path / "run").charts["spark-auc"].svg().startswith("<svg")


@pytest.mark.parametrize("name", ["bkt", "best-lr"])
def test_a_single_model_on_plain_data_equals_the_pipeline(log, name, tmp_path):
    piped = coldstart.run(log, tmp_path, models=[name]).predictions.query("fold == 0")
    held_out = log["student_id"].astype(str).isin(piped["student"])
    test = log[held_out].sample(frac=1, random_state=0)
    made = coldstart.fit(name, log[~held_out]).predict(test)
    ids = test["student_id"].astype(str) + "|" + test["order"].astype(str) + "|" + test["item_id"].astype(str)
    np.testing.assert_allclose(made["p"], piped.set_index("response_id")["p"][ids], atol=1e-9)
    assert made.index.equals(test.index)


def test_a_single_model_reads_a_frame_by_the_runs_rules_and_has_its_fallback(log, tmp_path):
    """With retries, a duplicate, rows with two skills or none, and a skill that only one student has practised."""
    log = log.astype({"skill": object}).assign(order=2 * log["order"])
    log.loc[::7, "skill"] = "skill 1~~skill 2"
    log.loc[3::50, "skill"] = None
    log.loc[log["student_id"] == 5, "skill"] = "rare"
    retries = log[log["correct"] == 0].assign(order=lambda rows: rows["order"] + 1, correct=1)
    log = pd.concat([log, retries, log[1:2]], ignore_index=True).drop(columns="timestamp")
    piped = coldstart.run(log, tmp_path, models="pfa").predictions
    piped = piped[piped["fold"] == piped.loc[piped["student"] == "5", "fold"].iloc[0]]
    held_out = log["student_id"].astype(str).isin(piped["student"])

    fitted, test = coldstart.fit("pfa", log[~held_out]), log[held_out]
    made = fitted.predict(test)
    assert fitted.rows["dropped"].keys() >= {"retry", "no_skill"}
    ids = test["student_id"].astype(str) + "|" + test["order"].astype(str) + "|" + test["item_id"].astype(str)
    expected = piped.groupby("response_id")[["p", "fallback"]].mean().reindex(ids).set_axis(test.index)
    scored = expected["p"].notna() & ~ids.duplicated()
    np.testing.assert_allclose(made["p"][scored], expected["p"][scored], atol=1e-9)
    assert made["fallback"][scored].equals(expected["fallback"][scored] > 0)
    assert made["p"][made["fallback"]].nunique() > 1
    assert made["p"].isna().equals(test["skill"].isna() | ids.duplicated())


@pytest.mark.parametrize("pattern", ["%d/%m/%Y %H:%M:%S", "%m/%d/%Y %H:%M:%S"])
def test_a_single_model_reads_later_dates_as_it_read_those_of_training(log, pattern):
    def with_dates(rows):
        return rows.assign(timestamp=rows["timestamp"].dt.strftime(pattern)).drop(columns="order")

    fitted = coldstart.fit(model="pfa", frame=with_dates(log))
    later = log[:2].assign(timestamp=pd.to_datetime(["2025-03-04", "2025-04-03"]))
    np.testing.assert_allclose(fitted.predict(with_dates(later))["p"], coldstart.fit("pfa", log).predict(later)["p"])


def test_a_single_model_names_the_row_and_column_at_fault(log):
    with pytest.raises(ColdstartError, match="the frame, row 4.*column 'correct'"):
        coldstart.fit("pfa", log.assign(correct=log["correct"].mask(log.index == 3, 7)))


def test_a_notebook_is_offered_the_public_names(finished):
    assert {"run", "load", "fit"} <= set(dir(coldstart)) and "TYPE_CHECKING" not in dir(coldstart)
    assert all(getattr(coldstart, name).__doc__ for name in coldstart.__all__)
    assert "run(" in pydoc.render_doc(coldstart, renderer=pydoc.plaintext)
    assert all(len(repr(one)) < 300 for one in (finished, *finished.charts.values()))
    assert all(len(finished.table(name).columns) for name in finished.table_names)


@pytest.mark.slow
def test_own_models_by_path_object_and_entry_point_with_tuning(log, tmp_path, monkeypatch):
    write(tmp_path / "mine-1.dist-info/METADATA", "Name: mine\nVersion: 1\n")
    write(tmp_path / "mine-1.dist-info/entry_points.txt", "[coldstart.models]\ninstalled = tests.own_models:Constant\n")
    monkeypatch.syspath_prepend(tmp_path)
    models = {"path": "tests.own_models:Constant", "object": own_models.Constant(0.2), "installed": "installed"}
    run = coldstart.run(log, tmp_path / "run", models=models, path={"value": [0.05, 0.6, 0.99]})
    assert run.predictions.groupby("model")["p"].agg(set).to_dict() == {
        "path": {0.6},
        "object": {0.2},
        "installed": {0.5},
    }
    students = run.parameters.query("model == 'path' and parameter == 'students'").set_index("fold")["value"]
    assert students.to_dict() == (300 - run.responses.groupby("fold")["student"].nunique()).to_dict()
    with pytest.raises(ColdstartError, match="one probability between 0 and 1"):
        coldstart.run(log, tmp_path / "bad", models={"bad": own_models.Constant(1.5)})


def test_given_predictions_are_scored_like_a_models(finished, log, tmp_path):
    pfa = finished.predictions.query("model == 'pfa'")
    pfa[["response_id", "p"]].to_csv(tmp_path / "mine.csv", index=False)
    logged = log.merge(
        pfa.assign(student_id=pfa["student"].astype(int), order=pfa["position"])[["student_id", "order", "p"]]
    )
    given = {"column": {"column": "p"}, "file": {"file": str(tmp_path / "mine.csv")}}
    run = coldstart.run(logged, tmp_path / "run", predictions=given)
    assert run.models == ["column", "file"] and run.parameters.empty
    for name in given:
        np.testing.assert_allclose(
            run.metrics.query("model == @name")["value"], finished.metrics.query("model == 'pfa'")["value"], atol=1e-9
        )

    logged.loc[:4, "p"] = [np.nan, 1.2, -0.1, np.nan, np.nan]
    with pytest.raises(ColdstartError, match="outside 0 to 1 for 5 of 12,000 rows.*shared_rows"):
        coldstart.run(logged, tmp_path / "gaps", predictions=given)
    shared = coldstart.run(
        logged, tmp_path / "gaps", predictions=given, evaluation={"missing_predictions": "shared_rows"}
    )
    assert set(shared.metrics.query("scope == 'overall' and opportunities == 'all'")["responses"]) == {11_995}


def test_the_users_own_folds_are_honoured(log, tmp_path):
    split = log.assign(split=log["student_id"] % 3 + 1)
    run = coldstart.run(split, tmp_path / "run", models="pfa", columns={"fold": "split"})
    assert (run.predictions["fold"] == run.predictions["student"].astype(int) % 3).all()
    with pytest.raises(ColdstartError, match="200 students have another fold"):
        swapped = split.assign(split=4 - split["split"])
        coldstart.run(swapped, tmp_path / "swapped", models_from=tmp_path / "run")
    with pytest.raises(ColdstartError, match="in two folds"):
        coldstart.run(split.assign(split=split["order"] % 3), tmp_path / "leak", columns={"fold": "split"})


@pytest.mark.slow
def test_explain_finds_what_the_simulation_put_in(log, tmp_path):
    run = coldstart.run(log, tmp_path, models="bkt", explain=True, **{"dkvmn.epochs": 2, "dkvmn-apart.epochs": 2})
    gains = run.differences.query(
        "scope == 'overall' and opportunities == '1' and metric == 'auc_within_fold' and baseline == 'lr-own'"
    )
    assert (gains.set_index("model")["low"][["lr-skills", "best-lr"]] > 0).all()
    assert run.findings["default"][-1].startswith("Where the lead comes from")


def test_gpus_are_asked_for_only_where_there_are_any(log, tmp_path):
    from kt_ray.engine.runner import resources_for

    assert (
        resources_for(True, 5, Ray(), [{"CPU": 8}]) == resources_for(False, 5, Ray(), [{"GPU": 1}]) == {"num_cpus": 1}
    )
    assert [resources_for(True, 5, Ray(), [{"GPU": n}])["num_gpus"] for n in (8, 2, 1)] == [1, 0.33, 0.25]
    with pytest.raises(ColdstartError, match="The most that any node has"):
        coldstart.run(log, tmp_path, ray={"memory_gb_per_fit": 100_000})


def test_fits_share_cores_only_to_avoid_a_mostly_idle_last_turn():
    from kt_ray.engine.runner import extra_at_once

    assert [extra_at_once(5, cores) for cores in (1, 2, 3, 4, 5, 8)] == [0, 1, 0, 1, 0, 0]


def test_a_setting_that_a_run_could_not_record_is_refused(log, tmp_path):
    model = own_models.Constant()
    object.__setattr__(model, "secret", 1)
    with pytest.raises(ColdstartError, match="secret must be a dataclass field"):
        coldstart.run(log, tmp_path, models={"mine": model})


def test_a_session_refuses_the_jobs_api():
    with pytest.raises(ColdstartError, match="to each run"), coldstart.session(ray={"address": "http://127.0.0.1:1"}):
        pass


def test_a_table_that_the_run_lacks_names_its_setting(finished):
    with pytest.raises(coldstart.ColdstartError, match="`training_students`"):
        finished.table("training_sizes")


def test_tables_are_read_from_arrows_own_memory(finished, monkeypatch):
    """Arrow's threads can hold the last reference to what they read. If it is Python's, the process may never end."""
    run, read_table, held = coldstart.load(str(finished.folder)), pq.read_table, []

    def spy(source, **options):
        held.append(pa.total_allocated_bytes() - before >= source.size())
        return read_table(source, **options)

    monkeypatch.setattr(pq, "read_table", spy)
    gc.collect()
    before = pa.total_allocated_bytes()
    run.read("metrics")
    assert held == [True]
