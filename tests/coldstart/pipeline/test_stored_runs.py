"""What an earlier release stored opens whole in this one."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest

import coldstart
from coldstart import ColdstartError
from tests.helpers import ROOT, contents, in_order, manifest_of


@pytest.fixture
def folder(tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/version-1.zip", tmp_path)
    return tmp_path


def assert_predicts_as_stored(predictions, stored):
    pd.testing.assert_frame_equal(in_order(predictions)[list(stored)], in_order(stored), atol=1e-6)


def test_a_version_1_run_opens_whole_and_is_not_changed_by_it(folder):
    before, stored = contents(folder), coldstart.load(folder / "run")
    assert len(stored.models) == 9 and stored.gates["status"] == "pass" and stored.findings["default"]
    for name in manifest_of(folder / "run")["stages"]["evaluate"]["tables"]:
        as_written = pd.read_parquet(folder / f"run/{name}.parquet")
        pd.testing.assert_frame_equal(stored.table(name)[list(as_written)], as_written)
    pd.testing.assert_frame_equal(stored.responses, pd.read_parquet(folder / "run/responses"))
    assert_predicts_as_stored(stored.predictions, pd.read_parquet(folder / "run/predictions"))
    parameters = pd.read_parquet(folder / "run/parameters.parquet")
    assert stored.parameters["item"].isna().all()
    pd.testing.assert_frame_equal(
        stored.parameters.drop(columns="item"), parameters.replace({"difficulty": "easiness"})
    )
    assert {f"run/{file.path}" for file in stored.ledger.files()} == before.keys() - {"log.csv", "run/manifest.json"}
    assert contents(folder) == before


@pytest.mark.slow
def test_it_serves_as_source_and_baseline_before_and_after_it_is_written_to(cli, folder):
    stored = coldstart.load(folder / "run").predictions
    for name in ("as stored", "reported again"):
        again = coldstart.run(folder / "log.csv", folder / name, models_from=folder / "run", baseline=folder / "run")
        assert_predicts_as_stored(again.predictions, stored)
        np.testing.assert_allclose(again.table("changes").query("metric == 'rmse'")["value"], 0, atol=1e-6)
        assert "easiness" in set(again.parameters["parameter"])
        assert "Table 2" in cli("report", folder / "run")
        assert manifest_of(folder / "run")["format_version"] == 2
    cli("mastery", folder / "run", "--model", "pfa", "--out", folder / "states.parquet")
    assert len(pd.read_parquet(folder / "states.parquet")) == len(stored.groupby(["student", "skill"]))


def test_its_models_can_be_put_to_work_and_its_students_forgotten(cli, folder):
    log, stored = pd.read_csv(folder / "log.csv"), coldstart.load(folder / "run")
    student = log["student_id"].iloc[0]
    own = log[log["student_id"] == student]
    last = stored.predictions.query(f"student == '{student}' and position == {len(own)}").set_index("model")["p"]
    assert {name: stored.model(name).next(own[:-1], own[-1:])["p"].item() for name in stored.models} == pytest.approx(
        last.to_dict(), abs=1e-6
    )
    kept = stored.predictions.query(f"student != '{student}'")
    cli("forget", folder, "--student", student)
    assert_predicts_as_stored(coldstart.load(folder / "run").predictions, kept)
    cli("run", folder / "log.csv", "--models-from", folder / "run", "--baseline", folder / "run", "--out", folder / "b")


def test_its_models_still_give_new_skills_the_fallback(spark, folder):
    log = pd.read_csv(folder / "log.csv")
    renamed = log.assign(skill=log["skill"].mask(log["skill"] == log["skill"][0], "new"))
    found = coldstart.run(renamed, folder / "night", models_from=folder / "run").predictions
    assert found["fallback"].any() and found["fallback"].equals(found["skill"] == "new")


@pytest.mark.parametrize("changed", ["dkvmn.optimizer=sgd", "dkvmn.batch_size=8", "boost.leaves=5"])
def test_its_fits_are_not_replaced_for_other_settings_than_the_new_defaults(cli, folder, changed):
    before = contents(folder)
    assert "--overwrite" in cli("fit", folder / "run", "--set", changed, status=2)
    assert contents(folder) == before


@pytest.mark.slow
def test_its_models_are_repeated_and_refitted_with_the_settings_that_they_had(cli, folder):
    stored = coldstart.load(folder / "run").predictions.query("model == 'dkvmn'")
    again = coldstart.run(folder / "log.csv", folder / "b", models_from=folder / "run", models="dkvmn", refit="dkvmn")
    (settings,) = again.ledger.fits["dkvmn-refit"].description.candidates
    assert (settings["optimizer"], settings["min_gain"], settings["batch_size"]) == ("adam", 0, 32)
    cli("fit", folder / "run", "--models", "bkt", "--set", "repeats=2")
    cli("evaluate", folder / "run")
    cli("report", folder / "run")
    assert_predicts_as_stored(coldstart.load(folder / "run").predictions.query("model == 'dkvmn'"), stored)


def test_it_takes_a_further_model(cli, folder):
    stored = pd.read_parquet(folder / "run/predictions")
    cli("fit", folder / "run", "--models", "bkt-forget")
    cli("evaluate", folder / "run")
    cli("report", folder / "run")
    found = coldstart.load(folder / "run").predictions
    assert found["model"].nunique() == 10
    assert_predicts_as_stored(found[found["model"].isin(stored["model"])], stored)


@pytest.mark.parametrize("how", ["delete", "truncate"])
@pytest.mark.parametrize(
    ("path", "read"),
    [
        ("predictions/elo.default.fold1.parquet", lambda run: run.predictions),
        ("responses/part-000-00001.parquet", lambda run: run.responses),
        ("metrics.parquet", lambda run: run.metrics),
        ("gates.json", lambda run: run.gates),
        ("models/elo/default.fold0.json", None),
        ("models/elo/default.fold0.safetensors", None),
        ("models/items.parquet", None),
    ],
)
def test_damage_to_it_is_found_though_it_listed_no_files(spark, folder, path, read, how):
    file = folder / "run" / path
    file.unlink() if how == "delete" else os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(ColdstartError, match="missing or damaged"):
        if read is None:
            coldstart.run(folder / "log.csv", folder / "night", models_from=folder / "run", models="elo")
        else:
            read(coldstart.load(folder / "run"))


@pytest.mark.slow
def test_its_own_command_makes_it_again_in_version_2(cli, folder):
    stored = coldstart.load(folder / "run")
    settings = {name: stored.manifest["settings"][name] for name in ("folds", "evaluation", "models")}
    expected = stored.predictions.query("model == 'pfa'")
    again = coldstart.run(
        folder / "log.csv", folder / "run", **settings, **stored.manifest["settings"]["model_settings"]
    )
    assert {fit.format_version for fit in again.ledger.fits.values()} == {2}
    assert contents(folder / "run").keys() == {"manifest.json", *(file.path for file in again.ledger.files())}
    assert_predicts_as_stored(again.predictions.query("model == 'pfa'"), expected)
