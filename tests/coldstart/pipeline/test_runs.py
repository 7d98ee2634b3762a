"""The run folder: reuse, refusal, and what bad commands leave behind."""

import json
import os
import sys

import pandas as pd
import pytest

import coldstart
from coldstart.configuration.gathering import gather, settle
from kt_core.secrets import redact
from kt_core.storage.location import Location
from kt_core.storage.lock import locked
from tests.helpers import BIN, HEADER, ROOT, assert_same_results, command, contents, manifest_of, times_written, write

SAME = ("--set", "dkvmn.epochs=3", "--set", "groups=school")
COLUMNS = {
    "responses": "system student response_id position timestamp item skill opportunity correct fold school",
    "predictions": "system student response_id position timestamp item skill opportunity correct fold school "
    "model p p_mastered item_seen fallback",
    "metrics.parquet": "system model scope skill opportunities metric value low high responses students",
    "differences.parquet": "system model baseline scope skill opportunities metric value low high responses students",
    "attrition.parquet": "system skill opportunity students",
    "parameters.parquet": "system model skill fold parameter value",
}


def test_pandas_and_spark_open_every_table(finished):
    from pyspark.sql import SparkSession

    spark = SparkSession.builder.getOrCreate()
    for name, columns in COLUMNS.items():
        frame, in_spark = pd.read_parquet(f"{finished.folder}/{name}"), spark.read.parquet(f"{finished.folder}/{name}")
        assert {*columns.split()} <= {*frame.columns} == {*in_spark.columns}
        assert len(in_spark.limit(2).collect()) == 2
    bkt = finished.parameters.query("model == 'bkt' and skill == 'skill 1'")
    assert (
        bkt.groupby("fold", dropna=False)["parameter"].agg(list).tolist() == [["prior", "learn", "guess", "slip"]] * 6
    )
    assert finished.predictions.dropna(subset="p_mastered")["model"].unique().tolist() == ["bkt"]
    seen = finished.responses.groupby("item")["fold"].transform("nunique") > 1
    assert finished.responses["item_seen"].equals(seen)


def test_the_same_command_reuses_everything_and_a_further_model_only_adds(cli, copy_of_run, log_file):
    before = times_written(copy_of_run, "[!.]*")
    printed = cli("run", log_file, "--out", copy_of_run, *SAME)
    assert printed.count("reused") == 4 and "Table 3" in printed
    assert times_written(copy_of_run, "[!.]*") == before
    kept = times_written(copy_of_run / "predictions") | times_written(copy_of_run / "responses")
    cli("run", log_file, "--out", copy_of_run, *SAME, "--models", "skill-mean")
    assert kept.items() < times_written(copy_of_run).items()
    assert set(coldstart.load(copy_of_run).metrics["model"]) == {"bkt", "pfa", "dkvmn", "skill-mean"}


def test_stages_one_by_one_equal_a_run(cli, finished, log_file, tmp_path):
    run = tmp_path / "a run [1] é"
    cli("prepare", log_file, "--out", run, *SAME)
    assert "Run `coldstart fit` first" in cli("evaluate", run, status=2)
    assert "changes the responses" in cli("fit", run, "--set", "folds=3", status=2)
    for stage in ("fit", "evaluate"):
        cli(stage, run)
        assert not manifest_of(run)["finished"]
    cli("report", run)
    assert_same_results(coldstart.load(run), finished)


def test_changes_never_meet_stale_results(cli, copy_of_run, log, log_file, tmp_path):
    changed = tmp_path / "log.csv"
    log.assign(correct=log["correct"].where(log.index > 0, 1 - log["correct"])).to_csv(changed, index=False)
    before = contents(copy_of_run)
    for arguments, reason in [
        ((changed, *SAME), "the log has changed"),
        ((log_file, *SAME, "--set", "seed=1"), "seed was 0 and is now 1"),
        ((log_file, *SAME, "--set", "bkt.guess=0.2"), "guess was [0.01, 0.3] and is now 0.2"),
    ]:
        printed = cli("run", *arguments, "--out", copy_of_run, status=2)
        assert reason in printed and "--overwrite" in printed
    assert contents(copy_of_run) == before
    cli("run", log_file, "--out", copy_of_run, *SAME, "--set", "evaluation.opportunities=1,4-6")
    assert set(coldstart.load(copy_of_run).metrics["opportunities"]) == {"1", "4-6", "1-2", "3+", "all"}
    cli("run", changed, "--out", copy_of_run, "--models", "pfa", "--overwrite")
    again = coldstart.load(copy_of_run)
    assert set(again.predictions["model"]) == set(again.metrics["model"]) == {"pfa"}
    assert not (copy_of_run / "groups.parquet").exists()


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, (), "No such file"),
        ("student_id,skill,order\n1,a,1\n", (), "no column for correct"),
        (HEADER + "1,i,a,banana,1\n", (), "'banana'"),
        (HEADER + "1,i,a,1,1\n2,i,a,0,1\n", (), "too few students (2) for 5 folds"),
        (HEADER, ("--set", "fodls=3"), "Did you mean 'folds'?"),
        (HEADER, ("--set", "columns.studnet=x"), "Did you mean 'student'?"),
        (HEADER, ("--set", "dkvmn.epoch=3"), "Did you mean 'epochs'?"),
        (HEADER, ("--set", "bkt.slip=2"), "slip must be a probability"),
        (HEADER, ("--set", "folds=1"), "folds: Input should be greater"),
        (HEADER, ("--set", "folds"), "KEY=VALUE"),
        (HEADER, ("--models", "dkvnm"), "Did you mean 'dkvmn'?"),
        (HEADER, ("--config", "missing.yaml"), "Cannot read the config file"),
        (HEADER, ("--since", "last week"), "a span such as 7d"),
        (HEADER, ("--nonsense",), "No such option"),
    ],
)
def test_bad_input_is_status_2_and_leaves_results_whole(cli, copy_of_run, tmp_path, content, arguments, message):
    log = tmp_path / "log.csv" if content is None else write(tmp_path / "log.csv", content)
    before = contents(copy_of_run)
    assert message in cli("run", log, "--out", copy_of_run, "--overwrite", *arguments, status=2)
    assert contents(copy_of_run) == before


def test_a_folder_that_is_not_a_run_is_never_touched(cli, log_file, tmp_path):
    for name in ("notes.txt", "manifest.json"):
        folder = write(tmp_path / name / name, '{"mine": 1}').parent
        cli("run", log_file, "--out", folder, "--overwrite", status=2)
        assert [path.name for path in folder.iterdir()] == [name]


def test_a_folder_in_use_is_refused(cli, copy_of_run, log_file):
    with locked(Location.of(str(copy_of_run))):
        assert "in use by another run" in cli("run", log_file, "--out", copy_of_run, status=2)


def test_a_newer_or_damaged_run_gets_a_clear_message(cli, copy_of_run, finished, log_file, tmp_path):
    write(next(copy_of_run.glob("models/bkt/*.safetensors")), "nonsense")
    assert "missing or damaged" in cli("run", log_file, "--models-from", copy_of_run, "--out", tmp_path / "a", status=2)
    next(copy_of_run.glob("models/pfa/*.parquet")).unlink()
    assert "missing or damaged" in cli("run", log_file, "--models-from", copy_of_run, "--out", tmp_path / "b", status=2)
    write(copy_of_run / "metrics.parquet", "nonsense")
    assert "metrics.parquet is missing or damaged" in cli("compare", copy_of_run, finished.folder, status=2)
    write(copy_of_run / "manifest.json", json.dumps(manifest_of(copy_of_run) | {"format_version": 3}))
    assert "Upgrade kt-coldstart" in cli("report", copy_of_run, status=2)
    write(copy_of_run / "manifest.json", "{")
    assert "is damaged" in cli("report", copy_of_run, status=2)


def test_each_system_gets_the_results_of_its_run_alone(cli, finished, log, log_file, tmp_path):
    """The second has the same ids, other answers, and settings of its own."""
    log.assign(correct=1 - log["correct"]).rename(columns={"student_id": "learner"}).to_parquet(
        tmp_path / "other.parquet"
    )
    logs = (f"one={log_file}", f"Two/2={tmp_path}/other.parquet".replace("/2=", " 2="))
    printed = cli("run", *logs, "--out", tmp_path / "run", *SAME, "--set", "systems.Two 2.columns.student=learner")
    assert "Systems side by side" in printed
    together = coldstart.load(tmp_path / "run").metrics.query("system == 'one'").reset_index(drop=True)
    pd.testing.assert_frame_equal(together.drop(columns="system"), finished.metrics.drop(columns="system"), rtol=1e-10)


def test_a_config_file_says_what_flags_say(tmp_path):
    text = "out: run\nmodels: [bkt]\nbkt: {guess: 0.2}\nsystems:\n  no: {logs: 007, columns: {skill: 1.10}}\n"
    flags = gather(["no=007"], None, ["bkt.guess=0.2", "systems.no.columns.skill=1.10"], out="run", models="bkt")
    assert settle(gather(config=str(write(tmp_path / "conf.yaml", text)))) == settle(flags)
    with pytest.raises(coldstart.ColdstartError, match="line 2.*set twice"):
        gather(config=str(write(tmp_path / "conf.yaml", "folds: 3\nfolds: 4\n")))


@pytest.mark.parametrize("path", sorted((ROOT / "conf").glob("*.yaml")), ids=lambda path: path.name)
def test_example_configs_are_valid(path):
    settings = settle(gather(config=str(path)))
    assert all(coldstart.model(name, **own) for name, own in settings.model_settings.items())
    assert settings.model_fields_set


def test_secrets_are_hidden():
    text = "s3://AKIA:pa/ss+1@bucket/a?secret_key=abc&region=x http://tok@head:8265 abfss://box@acct.dfs.core.windows.net/x"
    assert (
        redact(text)
        == "s3://***@bucket/a?secret_key=***&region=x http://***@head:8265 abfss://box@acct.dfs.core.windows.net/x"
    )
    assert redact({"config": {"spark.hadoop.fs.s3a.secret.key": "abc"}}) == {
        "config": {"spark.hadoop.fs.s3a.secret.key": "***"}
    }


@pytest.mark.parametrize("name", ["log.csv", "log.parquet", "folder"])
def test_simulate_writes_what_was_asked_and_replaces_nothing(cli, tmp_path, name):
    arguments = ("simulate", "--students", 50, "--skills", 4, "--responses", 999, "--seed", 3, "--out", tmp_path / name)
    cli(*arguments)
    log = (pd.read_csv if name.endswith("csv") else pd.read_parquet)(tmp_path / name)
    assert (len(log), log["student_id"].nunique(), log["skill"].nunique()) == (999, 50, 4)
    assert log["correct"].tolist() == coldstart.simulate(50, 4, 999, 3)["correct"].tolist()
    cli(*arguments, status=2)


@pytest.mark.parametrize(
    ("version", "said"), [(None, "there is none"), ("1.8.0_292", "is Java 8"), ("11.0.2", "is Java 11")]
)
def test_missing_or_old_java_gets_one_line(log_file, tmp_path, version, said):
    if version:
        write(tmp_path / "bin/java", f"#!/bin/sh\necho 'openjdk version \"{version}\"' >&2\n").chmod(0o755)
    done = command(BIN / "coldstart", "inspect", log_file, status=2, JAVA_HOME=str(tmp_path))
    assert len(done.stderr.splitlines()) == 1 and said in done.stderr and "Install a JDK" in done.stderr


def test_heavy_libraries_are_imported_only_when_needed():
    script = """if True:
        import sys
        from coldstart.cli import run_command
        assert run_command(["run", "--help"]) == 0 and run_command(["run", "x", "--set", "fodls=3"]) == 2
        assert not {"numpy", "pyspark", "ray"} & set(sys.modules)
        from coldstart.configuration.catalog import BUILT_IN
        assert all(run_command(["run", "x", "--set", f"{name}.nonsense=1"]) == 2 for name in BUILT_IN)
        assert not {"numba", "scipy", "pandas", "pyspark"} & set(sys.modules)
        import coldstart.pipeline.commands
        assert not {"torch", "ray", "lightgbm", "numba"} & set(sys.modules)
        print("light")
    """
    assert "light" in command(sys.executable, "-c", script).stdout


def test_a_later_stage_takes_no_earlier_setting_and_notices_a_lost_file(cli, copy_of_run):
    assert "coldstart evaluate" in cli("report", copy_of_run, "--set", "evaluation.top_skills=1", status=2)
    assert "coldstart fit" in cli("evaluate", copy_of_run, "--set", "pfa.ridge=50", status=2)
    assert "no skill 'skill one'" in cli(
        "report", copy_of_run, "--set", "gates=[{floor: 0.5, scope: skill, skill: skill one}]", status=2
    )
    next(copy_of_run.glob("predictions/dkvmn*")).unlink()
    assert "missing or damaged" in cli("evaluate", copy_of_run, status=2)


def test_examples_are_copied_from_the_install_and_replace_nothing(tmp_path):
    command(BIN / "coldstart", "examples", tmp_path)
    for folder in ("conf", "examples", "jobs"):
        assert contents(tmp_path / folder).keys() == {path.name for path in (ROOT / folder).iterdir() if path.is_file()}
    assert os.access(tmp_path / "examples/nightly.sh", os.X_OK)
    write(tmp_path / "jobs/run.py", "mine")
    assert "is left alone" in command(BIN / "coldstart", "examples", tmp_path, status=2).stderr
    assert (tmp_path / "jobs/run.py").read_text() == "mine"
