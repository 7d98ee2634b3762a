"""What a large log changes: many files, samples that are read in shards, and logs too large to hash."""

import os
import tracemalloc
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import coldstart
from kt_core.errors import InputError
from kt_ray.models.base import Prediction
from kt_ray.models.bkt.model import BKT
from kt_ray.tasks import fit as fit_task
from kt_spark.engine.in_process import InProcessEngine
from kt_spark.evaluate import estimator
from kt_spark.logs import side_tables
from kt_spark.logs.files import snapshot
from kt_spark.logs.files.listing import list_files
from tests.helpers import assert_same_results, in_order, write

pytestmark = pytest.mark.slow

SMALL_NETWORK = {"epochs": 2, "value_width": 16, "key_width": 8, "slots": 4}


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr("kt_spark.prepare.examine.ROWS_PER_BLOCK", 700)
    monkeypatch.setattr("kt_spark.prepare.training_files.ROWS_PER_FILE", 1500)


def test_many_files_give_the_same_results_and_match_row_for_row(finished, log_file, tmp_path, small_files):
    run = coldstart.run(log_file, tmp_path, dkvmn={"epochs": 3}, groups=["school"])
    assert_same_results(run, finished)
    files = sorted(tmp_path.glob("responses/*"))
    assert len(files) > 10 and len(list(tmp_path.glob("training/*"))) > 5
    assert len(run.manifest["task_seconds"]["predict"]) == len(files)
    for model in run.models:
        for responses, predictions in zip(files, sorted(tmp_path.glob(f"predictions/{model}.*")), strict=True):
            expected = pd.read_parquet(responses).drop(columns="trains_folds")
            pd.testing.assert_frame_equal(pd.read_parquet(predictions)[expected.columns], expected)


def test_a_model_that_is_kept_while_the_responses_are_cut_anew_is_still_lined_up(cli, finished, log_file, copy_of_run):
    next(copy_of_run.glob("responses/*")).unlink()
    next(copy_of_run.glob("predictions/pfa.*")).unlink()
    with mock.patch("kt_spark.prepare.examine.ROWS_PER_BLOCK", 2000):
        cli("run", log_file, "--out", copy_of_run, "--models", "pfa", "--set", "groups=school")
    run = coldstart.load(copy_of_run)
    assert run.ledger.fits["pfa"].layout != run.ledger.fits["bkt"].layout
    assert_same_results(run, finished)


@dataclass(frozen=True)
class OneSkillAtATime(BKT):
    """A user's subclass, which expects single numbers."""

    def predict(self, weights, data):
        made = super().predict({name: float(value) for name, value in weights.items()}, data)
        return Prediction(made.p, made.p_mastered)


def test_predicting_all_skills_at_once_equals_one_at_a_time(spark, log, tmp_path):
    log = log.assign(skill=log["skill"].mask(log["student_id"] == 1, "only in one fold"))
    run = coldstart.run(log, tmp_path, models={"bkt": "bkt", "own": OneSkillAtATime()})
    together, apart = (in_order(rows).drop(columns="model") for _, rows in run.predictions.groupby("model"))
    pd.testing.assert_frame_equal(together, apart, check_exact=True)
    assert together["fallback"].equals(together["student"] == "1")


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(fit_task, "MOST_ROWS_HELD", 3000)
    monkeypatch.setattr(fit_task, "ROWS_PER_SHARD", 2000)


def test_a_network_learns_as_well_from_shards_however_the_files_are_cut(spark, log, tmp_path, small_shards, request):
    def dkvmn(name, log=log, budget="all"):
        return coldstart.run(log, tmp_path / name, models="dkvmn", dkvmn=SMALL_NETWORK, max_training_responses=budget)

    def auc(run):
        return run.metrics.query("scope == 'overall' and opportunities == 'all' and metric == 'auc'")["value"].item()

    streamed = dkvmn("streamed")
    with mock.patch.object(fit_task, "MOST_ROWS_HELD", 10**9):
        held = dkvmn("held")
    assert auc(streamed) != auc(held) and auc(streamed) > max(0.6, auc(held) - 0.02)

    # Nothing about a fold's own students reaches its model.
    own = streamed.responses.query("fold == 0")["student"].astype(int).unique()
    other = dkvmn("other", log[~log["student_id"].isin(own[::2])])
    kept = in_order(streamed.predictions[streamed.predictions["student"].astype(int).isin(own[1::2])])
    pd.testing.assert_frame_equal(in_order(other.predictions.query("fold == 0")), kept, check_exact=True)

    request.getfixturevalue("small_files")
    assert_same_results(dkvmn("in small files"), streamed)


def test_a_network_that_learns_from_shards_needs_level_memory(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(fit_task, "MOST_ROWS_HELD", 3000)
    monkeypatch.setattr(fit_task, "ROWS_PER_SHARD", 10_000)
    peaks = []

    def measured(self, tasks, progress):
        tasks[0].run(has_gpu=False)  # So that loading libraries and kernels is not counted.
        tracemalloc.start()
        tasks[0].run(has_gpu=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        raise InterruptedError

    monkeypatch.setattr("coldstart.engines.Engines.run_tasks", measured)
    for students in (1000, 4000):
        with pytest.raises(InterruptedError):
            settings = {"dkvmn": SMALL_NETWORK | {"epochs": 1}, "max_training_responses": "all"}
            coldstart.run(coldstart.simulate(students, 5), tmp_path / str(students), models="dkvmn", **settings)
    assert peaks[1] < 1.3 * peaks[0]


def test_a_fit_that_left_its_gpu_idle_says_so(spark, log, tmp_path, monkeypatch, capsys):
    """The tasks run here as if Ray had given each a card, which this PyTorch does not use."""

    def with_a_card(self, tasks, progress):
        for task in tasks:
            task.run(has_gpu=task.uses_gpu)

    monkeypatch.setattr("coldstart.engines.Engines.run_tasks", with_a_card)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    run = coldstart.run(log, tmp_path, models="pfa,dkvmn", dkvmn=SMALL_NETWORK)
    said = capsys.readouterr().err
    assert "dkvmn: 5 fits were given a GPU, but ran on the CPU" in said and "pfa: " not in said
    assert {part.device for fit in run.ledger.fits.values() for part in fit.parts} == {"cpu"}


def test_a_large_log_is_known_by_its_listing_and_may_still_grow(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "MOST_BYTES_HASHED", 1000)
    content = b"0123456789" * 50_000
    path = write(tmp_path / "log.csv", content)

    def taken():
        return snapshot.Snapshot.of(list_files([str(path)]).files)

    with mock.patch("builtins.open", side_effect=AssertionError("the log was read")):
        fingerprint = snapshot.fingerprint(list_files([str(path)]).files)
    before, times = taken(), path.stat()
    assert before.confirmed_fingerprint() == fingerprint
    write(path, b"x" + content[1:])
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert taken().fingerprint != fingerprint

    before = taken()
    write(path, b"x" + content[1:] + b"more")
    assert before.confirmed_fingerprint() is None
    write(path, b"inserted" + content)
    with pytest.raises(InputError, match="changed while it was being read"):
        before.confirmed_fingerprint()


def test_a_side_table_is_read_once_by_a_worker_and_again_when_it_changes(cli, log, tmp_path, monkeypatch):
    engine = InProcessEngine()
    engine.cores, engine.reporting = 4, mock.MagicMock()
    monkeypatch.setattr("coldstart.engines.Engines.spark", lambda _: engine)
    for number, part in log.drop(columns="skill").groupby(log["student_id"] % 4):
        write(tmp_path / f"log/{number}.csv", part.to_csv(index=False))
    table = log[["item_id", "skill"]].drop_duplicates()
    with mock.patch.object(side_tables, "_read", wraps=side_tables._read) as read:
        for times, skills in enumerate((table, table.assign(skill="new")), 1):
            path = write(tmp_path / "skills.csv", skills.to_csv(index=False))
            run = tmp_path / f"run{times}"
            cli("prepare", tmp_path / "log", "--out", run, "--set", f"side_tables.skills={path}")
            assert read.call_count == times
            assert set(pd.read_parquet(run / "responses")["skill"]) == set(skills["skill"])


def test_groups_too_small_to_show_cost_no_estimates(spark, log, tmp_path):
    log = log.assign(pupil=np.where(log["student_id"] <= 200, log["student_id"].astype(str), "the rest"))
    with mock.patch.object(estimator, "plan_buckets", wraps=estimator.plan_buckets) as planned:
        run = coldstart.run(log, tmp_path, models="pfa", groups=["pupil"])
    assert planned.call_args.args[0].query("kind == 'group:pupil'")["name"].tolist() == ["the rest"]
    assert run.ledger.stages.evaluate.groups_withheld == {"pupil": 200}
    assert set(run.table("groups")["group"]) == {"the rest"}
