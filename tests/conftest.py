import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import hypothesis
import pytest

import coldstart
from coldstart.cli import run_command
from kt_spark.engine.spark import SparkEngine

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


def require(found, what):
    """Skips on a laptop, but fails in CI, where a skip would pass unseen."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found


def program(name):
    return require(shutil.which(name), f"the program {name}")


@pytest.fixture(scope="session")
def data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    require(folder.is_dir(), "the real logs in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def spark():
    """One real Spark and one real Ray for the whole suite."""
    from pyspark import SparkContext

    with coldstart.session():
        yield SparkEngine(SparkContext.getOrCreate())


def blank_drawing(specs, formats):
    return nullcontext(lambda: {f"{name}.svg": b"<svg/>" for name in specs})


@pytest.fixture(autouse=True)
def blank_charts(monkeypatch):
    """Drawing takes most of a small run. The runs that fixtures of wider scope make have real charts."""
    monkeypatch.setattr("coldstart.report.publish.drawing", blank_drawing)


@pytest.fixture(scope="module")
def blank_charts_for_module():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("coldstart.report.publish.drawing", blank_drawing)
        yield


@pytest.fixture
def cli(spark, capsys):
    """Runs a command line in this process, checks its status, and returns all that it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        ended = run_command(list(map(str, arguments)))
        printed = "".join(capsys.readouterr())
        assert ended == status, printed
        assert status == 1 or "Traceback" not in printed
        return printed

    return run


@pytest.fixture(scope="session")
def log():
    return coldstart.simulate(students=300, skills=6, responses=12_000, seed=1)


@pytest.fixture(scope="session")
def log_file(log, tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "log.csv"
    log.to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def finished(spark, log_file, tmp_path_factory):
    """A whole run of the default models. Tests that change it take a copy."""
    return coldstart.run(log_file, tmp_path_factory.mktemp("finished") / "run", dkvmn={"epochs": 3}, groups=["school"])


@pytest.fixture
def copy_of_run(finished, tmp_path):
    return Path(shutil.copytree(str(finished.folder), tmp_path / "copy"))
