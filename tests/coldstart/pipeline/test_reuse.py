"""Work is reused only while everything that it depends on is as it was."""

import importlib
import os
import re
import sys

import pytest

import coldstart
from coldstart import ColdstartError
from coldstart.configuration.own_code import OwnCode
from coldstart.pipeline import prepare, release
from tests.helpers import ROOT, command, write

pytestmark = pytest.mark.usefixtures("spark")

CELL = """
import functools
from dataclasses import dataclass
import numpy as np
import coldstart

TABLE, SHIFT, CHOICES = np.array([0.0]), 0.0, {"a", "b", "c"}

@functools.cache
def nothing():
    return 0.0

def chance(data):
    return 0.25 + SHIFT + TABLE[0] + nothing() + 0 * len(CHOICES) + np.zeros(data.n_rows)

@dataclass(frozen=True)
class Mine(coldstart.Model):
    def fit(self, train, rng):
        return {}

    @property
    def extra(self):
        return 0.00

    def predict(self, weights, data):
        return coldstart.Prediction(chance(data) + self.extra + 0.000)
"""
EDITS = {
    "the class": ("+ 0.000", "+ 0.5"),
    "a property": ("return 0.00\n", "return 0.5\n"),
    "a function that it calls": ("0.25 +", "0.75 +"),
    "a decorated function": ("return 0.0\n", "return 0.5\n"),
    "a constant": ("]), 0.0,", "]), 0.5,"),
    "an array": ("[0.0]", "[0.5]"),
}


def in_notebook(cell):
    names = {"__name__": "__main__"}
    exec(compile(cell, "<cell>", "exec", dont_inherit=True), names)
    return names["Mine"]()


def reused(printed):
    return re.findall(r"(\w+): reused", printed)


@pytest.fixture(scope="module")
def small():
    return coldstart.simulate(60, 2, 900)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_in_a_notebook_is_noticed_and_running_the_cell_again_is_not(edit):
    assert OwnCode(in_notebook(CELL)).digest == OwnCode(in_notebook("\n\n" + CELL)).digest
    assert OwnCode(in_notebook(CELL)).digest != OwnCode(in_notebook(CELL.replace(*EDITS[edit]))).digest


def test_the_digest_of_a_model_is_the_same_in_every_process(tmp_path):
    printing = "from coldstart.configuration.own_code import OwnCode\nprint(OwnCode(Mine()).digest)"
    script = write(tmp_path / "script.py", CELL + printing)
    assert len({command(sys.executable, script, PYTHONHASHSEED=seed).stdout for seed in "12"}) == 1


def test_a_model_edited_in_a_notebook_is_fitted_again(small, tmp_path, capsys):
    cell = CELL.replace("@functools.cache\n", "")

    def p(cell):
        return coldstart.run(small, tmp_path, models={"mine": in_notebook(cell)}, folds=2).predictions["p"].unique()

    assert p(cell) == p(cell) == [0.25] and "fit" in reused(capsys.readouterr().err)
    assert p(cell.replace(*EDITS["a function that it calls"])) == [0.75]


def test_an_edited_module_reaches_the_workers_and_is_refused_for_saved_models(small, tmp_path, monkeypatch):
    """Ray is already running, with workers that have imported the module as it was."""
    folder = ROOT / "build"  # The workers look for modules where the driver did when they started.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    name = f"edited_{os.getpid()}"
    helper = write(folder / f"{name}_helper.py", "def chance():\n    return 0.25\n")
    module = write(
        folder / f"{name}.py", f"from build.{name}_helper import chance as other\n" + CELL.replace("0.25", "other()")
    )
    try:
        models = {"mine": f"build.{name}:Mine"}
        assert coldstart.run(small, tmp_path / "run", models=models, folds=2).predictions["p"].unique() == [0.25]
        write(helper, "def chance():\n    return 0.625\n")
        for edited in (f"build.{name}_helper", f"build.{name}"):
            importlib.reload(sys.modules[edited])
        with pytest.raises(ColdstartError, match="_helper:chance has changed since mine was fitted"):
            coldstart.run(small, tmp_path / "night", models_from=tmp_path / "run")
        assert coldstart.run(small, tmp_path / "run", models=models, folds=2).predictions["p"].unique() == [0.625]
    finally:
        helper.unlink()
        module.unlink()


def test_after_an_upgrade_what_is_asked_for_is_made_again_and_a_baseline_still_serves(
    cli, small, tmp_path, monkeypatch
):
    small.to_csv(tmp_path / "log.csv")
    fitting = ("run", tmp_path / "log.csv", "--out", tmp_path / "models", "--set", "folds=2", "--models")
    cli(*fitting, "pfa,skill-mean")
    scoring = ("run", tmp_path / "log.csv", "--models-from", tmp_path / "models")
    cli(*scoring, "--out", tmp_path / "baseline")
    before = coldstart.load(tmp_path / "models").ledger.fits
    monkeypatch.setattr(release, "_source_digest", lambda: "a later release")
    assert reused(cli(*fitting, "pfa")) == []
    after = coldstart.load(tmp_path / "models").ledger.fits
    assert after["pfa"].id != before["pfa"].id and after["skill-mean"] == before["skill-mean"]
    cli(*scoring, "--out", tmp_path / "night", "--baseline", tmp_path / "baseline")


def test_every_source_file_is_part_of_the_release():
    sources = {text for package in release._PACKAGES for text in release._sources(ROOT / package)}
    files = [path for package in release._PACKAGES for path in (ROOT / package).rglob("*.*")]
    files = [path for path in files if "__pycache__" not in path.parts]
    assert len(files) > 100 and {path.read_text() for path in files} == sources


def test_a_new_as_of_under_a_fixed_until_is_judged_anew(cli, small, tmp_path):
    small.to_csv(tmp_path / "log.csv")
    night = ("run", tmp_path / "log.csv", "--out", tmp_path / "run", "--models", "pfa", "--until", "2024-06-01")
    cli(*night, "--set", "max_age=9d", "--as-of", "2024-06-01")
    printed = cli(*night, "--set", "max_age=9d", "--as-of", "2024-09-01", status=4)
    assert "is stale" in printed and reused(printed) == ["prepare", "fit", "evaluate"]


@pytest.fixture
def changed_before_reading(monkeypatch):
    def arrange(change):
        def examine(*arguments, real=prepare.examine):
            monkeypatch.undo()
            change()
            return real(*arguments)

        monkeypatch.setattr(prepare, "examine", examine)

    return arrange


def test_a_log_replaced_between_fingerprinting_and_reading_is_refused(cli, small, tmp_path, changed_before_reading):
    log = write(tmp_path / "log.csv", small.to_csv())

    def replace_unseen():
        """With one of the same size and time."""
        was = log.stat()
        write(log, small.assign(correct=1 - small["correct"]).to_csv())
        os.utime(log, ns=(was.st_atime_ns, was.st_mtime_ns))

    changed_before_reading(replace_unseen)
    assert "changed while it was being read" in cli("prepare", log, "--out", tmp_path / "run", status=2)


def test_a_log_that_grows_while_it_is_read_is_used_but_not_reused(cli, small, tmp_path, changed_before_reading):
    log = write(tmp_path / "log.csv", small[:800].to_csv())
    changed_before_reading(lambda: write(log, small.to_csv()))
    assert "900 responses" in cli("prepare", log, "--out", tmp_path / "run")
    write(log, small[:800].to_csv())
    assert "the log has changed" in cli("prepare", log, "--out", tmp_path / "run", status=2)
