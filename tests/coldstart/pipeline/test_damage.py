"""After a lost file or a failed write, a command gives the undisturbed result or stops with a message."""

import os
import random
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest

import coldstart
from coldstart import ColdstartError
from coldstart.cli import run_command
from kt_core.manifest import Stage
from kt_core.storage.draft import Draft
from kt_core.storage.location import Location
from kt_core.storage.run_folder import RunFolder
from tests.helpers import assert_same_results, contents, in_order, manifest_of, write

SETTINGS = ("--models", "pfa,elo", "--set", "folds=2", "--set", "evaluation.opportunities=1")
# EVERY_FAULT=1 tries every file in both ways, and every write, which takes about ten minutes.
EVERY_FAULT = bool(os.environ.get("EVERY_FAULT"))
KINDS = [
    "manifest.json",
    "responses/*",
    "predictions/*",
    "models/*/*.safetensors",
    "models/*/*.parquet",
    "models/*.parquet",
    "metrics.parquet",
    "[!m]*.parquet",
    "gates.json",
    "tables/*.csv",
]


class Study:
    """A small finished run, and every command that reads it."""

    def __init__(self, folder):
        self.folder, self.log, self.original = folder, folder / "log.parquet", folder / "original"
        coldstart.simulate(120, 3, 2400).to_parquet(self.log)
        assert run_command(["run", str(self.log), "--out", str(self.original), *SETTINGS]) == 0
        self.undisturbed = {name: command(self.fresh_copy()) for name, command in self.commands().items()}

    def fresh_copy(self):
        shutil.rmtree(self.folder / "trial", ignore_errors=True)
        return Path(shutil.copytree(self.original, self.folder / "trial/runs/run"))

    def call(self, *arguments):
        status = run_command(list(map(str, arguments)))
        assert status in (0, 2)
        if status:
            raise ColdstartError

    def commands(self):
        def tables(run):
            loaded = coldstart.load(run)
            names = [*loaded.manifest["stages"]["evaluate"]["tables"], "parameters", "responses"]
            return [*map(loaded.table, names), in_order(loaded.predictions), pd.DataFrame([loaded.gates])]

        def mastery(run):
            self.call("mastery", run, "--model", "elo", "--out", run.parent.parent / "states.parquet")
            return [pd.read_parquet(run.parent.parent / "states.parquet")]

        def compare(run):
            comparison = coldstart.compare_runs(run, self.original)
            return [comparison.changes, comparison.shifts, comparison.drift]

        def night(run):
            out = run.parent.parent / "night"
            results = coldstart.run(self.log, out, models_from=run, baseline=run, evaluation={"opportunities": "1"})
            return [in_order(results.predictions), pd.DataFrame(results.gates["gates"])]

        def history(run):
            self.call("history", run.parent)
            return [pd.read_csv(run.parent / "history.csv")]

        def later_stages(run):
            self.call("evaluate", run)
            self.call("report", run)
            return [coldstart.load(run).metrics]

        def again(run):
            self.call("run", self.log, "--out", run, *SETTINGS)
            assert contents(run).keys() == {"manifest.json", *listed_paths(run)}
            return tables(run)

        return {one.__name__: one for one in (tables, mastery, compare, night, history, later_stages, again)}

    def outcome(self, name, run):
        try:
            frames = self.commands()[name](run)
        except ColdstartError:
            return "refused"
        for found, expected in zip(frames, self.undisturbed[name], strict=True):
            pd.testing.assert_frame_equal(found, expected, rtol=1e-9)
        return "same"


def listed_paths(run):
    return [file.path for file in RunFolder.of(str(run)).read_manifest().files()]


@pytest.fixture(scope="module")
def study(spark, tmp_path_factory, blank_charts_for_module):
    return Study(tmp_path_factory.mktemp("study"))


def damage(path, how):
    if how == "delete":
        path.unlink()
    else:
        os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_deleted_or_truncated_file_never_changes_a_result(study, kind):
    rng, paths = random.Random(kind), sorted(path.relative_to(study.original) for path in study.original.glob(kind))
    faults = [(path, how) for path in paths[: 2 if "tables" in kind else None] for how in ("delete", "truncate")]
    for path, how in faults if EVERY_FAULT else [rng.choice(faults)]:
        run = study.fresh_copy()
        damage(run / path, how)
        names = [name for name in study.undisturbed if EVERY_FAULT or name not in ("night", "compare", "later_stages")]
        names[:0] = [] if EVERY_FAULT else [rng.choice(["night", "compare"])]
        outcomes = {name: study.outcome(name, run) for name in names}
        assert outcomes["again"] == ("refused" if kind == "manifest.json" else "same"), (path, how)


def test_each_reader_of_a_lost_file_refuses(study):
    for kind, readers in {
        "predictions/elo*": ["tables", "compare", "night", "later_stages"],
        "responses/*": ["tables", "mastery"],
        "manifest.json": ["history"],
    }.items():
        run = study.fresh_copy()
        next(run.glob(kind)).unlink()
        assert [study.outcome(name, run) for name in readers] == ["refused"] * len(readers)


def test_a_rerun_rebuilds_only_what_is_damaged(cli, study):
    run = study.fresh_copy()
    damage(run / "metrics.parquet", "truncate")
    printed = cli("run", study.log, "--out", run, *SETTINGS)
    assert re.findall(r"(\w+): reused", printed) == ["prepare", "fit", "report"]


def test_a_file_that_someone_added_is_not_read_and_not_lost(cli, study):
    run = study.fresh_copy()
    shutil.copy(next(run.glob("predictions/*")), run / "predictions/mine.parquet")
    assert study.outcome("tables", run) == "same"
    assert "mine.parquet is no part of this run" in cli("run", study.log, "--out", run, *SETTINGS)
    assert len(pd.read_parquet(run / "predictions")) == 4800 and len(list(run.glob("unlisted/*/*/mine.parquet"))) == 1


class Crash:
    """From the chosen change to a disk on, every change fails. So nothing is cleaned up, as after a kill."""

    def __init__(self, monkeypatch, at=None):
        self.count, self.at = 0, at
        for name in ("writing", "move_to", "remove"):
            monkeypatch.setattr(Location, name, self.guarded(getattr(Location, name)))

    def guarded(self, change):
        def method(location, *arguments):
            self.count += 1
            if self.at is not None and self.count > self.at:
                raise OSError("the disk is gone")
            return change(location, *arguments)

        return method


def test_a_commit_cut_short_at_any_step_leaves_the_old_files_or_the_new(tmp_path):
    def commit(folder, files):
        draft = Draft(folder)
        written = [draft.workspace.write_bytes(path, content) for path, content in files.items()]
        draft.manifest.stages.report = Stage(id="", files=written)
        try:
            draft.commit()
        finally:
            draft.discard_work()

    old, new = {"same": b"old", "a/gone": b"1"}, {"same": b"new", "b/added": b"2"}
    seen = []
    for step in range(13):
        folder = RunFolder.of(str(tmp_path / str(step)))
        commit(folder, old)
        with pytest.MonkeyPatch.context() as patch:
            Crash(patch, step)
            with suppress(OSError):
                commit(folder, new)
        seen.append({file.path: folder.read_bytes(file) for file in folder.read_manifest().files()})
        Draft(folder).discard_work()
        assert contents(folder.root.path).keys() == {"manifest.json", *seen[-1]}
    assert seen == [old] * 3 + [new] * 10


def test_an_overwrite_that_fails_at_any_write_leaves_a_finished_run(study):
    arguments = ["run", str(study.log), *SETTINGS, "--set", "seed=1", "--overwrite", "--out"]
    with pytest.MonkeyPatch.context() as patch:
        counted, replaced = Crash(patch), Path(shutil.copytree(study.original, study.folder / "replaced"))
        assert run_command([*arguments, str(replaced)]) == 0
    runs_by_seed, seeds = {0: study.original, 1: replaced}, []
    rng, steps = random.Random(0), range(counted.count - 1)
    quarters = [steps[len(steps) * k // 4 : len(steps) * (k + 1) // 4] for k in range(4)]
    for step in steps if EVERY_FAULT else [2, *map(rng.choice, quarters)]:
        run = study.fresh_copy()
        with pytest.MonkeyPatch.context() as patch:
            Crash(patch, step)
            assert run_command([*arguments, str(run)]) == 1
        seeds.append(manifest_of(run)["settings"]["seed"])
        assert_same_results(coldstart.load(run), coldstart.load(runs_by_seed[seeds[-1]]))
    assert seeds == sorted(seeds) and set(seeds) == {0, 1}
    assert run_command([*arguments[:-2], "--out", str(run)]) == 0
    assert contents(run).keys() == {"manifest.json", *listed_paths(run)}


@pytest.mark.parametrize("fault", ["a null prediction", "impossible memory", "a link to itself"])
def test_an_overwrite_that_is_refused_late_loses_nothing(cli, study, tmp_path, fault):
    run = study.fresh_copy()
    log = pd.read_parquet(study.log)
    log.assign(p=pd.Series(0.5, log.index).mask(log.index == 7)).to_parquet(tmp_path / "log.parquet")
    (tmp_path / "current").symlink_to(run)
    arguments, message = {
        "a null prediction": (("--set", "predictions.live.column=p"), "missing or outside 0 to 1"),
        "impossible memory": (("--set", "ray.memory_gb_per_fit=100000"), "The most that any node has"),
        "a link to itself": (("--models-from", tmp_path / "current"), "the same folder"),
    }[fault]
    before = contents(run)
    assert message in cli("run", tmp_path / "log.parquet", "--out", run, "--overwrite", *arguments, status=2)
    assert contents(run) == before


@pytest.mark.parametrize("folder", ["responses", "training", "models/*", "predictions"])
def test_files_that_went_to_a_workers_own_disk_stop_the_run(cli, study, tmp_path, monkeypatch, folder):
    """To the driver, such a file is one that a task reported and that is not there."""
    from coldstart import engines
    from coldstart.pipeline import responses

    by_spark = folder in ("responses", "training")
    owner, step = (responses, "write_responses") if by_spark else (engines.Engines, "run_tasks")
    writers = "Spark's executors" if by_spark else "Ray's workers"
    real = getattr(owner, step)

    def with_one_file_elsewhere(*arguments):
        made = real(*arguments)
        for path in list(tmp_path.glob(f".work/*/{folder}/*.parquet"))[:1]:
            path.unlink()
        return made

    monkeypatch.setattr(owner, step, with_one_file_elsewhere)
    printed = cli("run", study.log, "--out", tmp_path, *SETTINGS, status=2)
    assert writers in printed and "disks of their own" in printed


def test_results_that_were_opened_before_an_overwrite_never_mix_with_it(cli, study):
    run = study.fresh_copy()
    opened = coldstart.load(run)
    cli("run", study.log, "--out", run, *SETTINGS, "--set", "seed=1", "--overwrite")
    for table in ("metrics", "predictions", "responses"):
        with pytest.raises(ColdstartError, match="missing or damaged"):
            opened.table(table)


def test_an_unrelated_file_in_a_run_outlives_an_overwrite(cli, study):
    notes = write(study.fresh_copy() / "figures/mine.txt", "mine")
    cli("run", study.log, "--out", notes.parents[1], "--models", "pfa", "--overwrite")
    assert notes.read_text() == "mine" and not (notes.parents[1] / "models/elo").exists()
