"""The docs' examples and the scheduling examples, run as they are written."""

import os
import re
import shlex
import shutil
from dataclasses import fields

import pandas as pd
import pytest
import yaml

import coldstart
from kt_core.metrics import METRICS
from kt_core.settings import Checks, Columns, Evaluation, Features, Gate, Outcomes, Ray, Settings, Spark
from kt_ray.models.histories import Histories
from kt_spark.logs.formats.declarations import FORMATS
from tests.helpers import ROOT, command, in_order, manifest_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "code", [code for page in PAGES for code in blocks(page, "python")], ids=lambda code: str(len(code))
)
def test_python_examples(spark, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(compile(code, "example", "exec", dont_inherit=True), names)
    assert len(names["results"].metrics if "results" in names else names["fitted"].parameters)


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def table_rows(page):
    """The cells of each row of the page's tables that has something in its last cell."""
    lines = (line.strip("|").split("|") for line in page.read_text().splitlines() if line.startswith("| "))
    return [cells for cells in lines if cells[-1].strip()]


def test_the_settings_page_explains_exactly_the_settings_that_there_are():
    sections = {
        "columns": Columns,
        "outcomes": Outcomes,
        "features": Features,
        "gates": Gate,
        "checks": Checks,
        "evaluation": Evaluation,
        "ray": Ray,
        "spark": Spark,
    }
    nested = {f"{prefix}.{name}" for prefix, section in sections.items() for name in section.model_fields}
    rows = table_rows(ROOT / "docs/settings.md")
    documented = {name for cells in rows for name in re.findall(r"`([\w.]+)`", cells[0])}
    documented |= {
        name for cells in rows for name in re.findall(r"`((?:columns|outcomes|features|gates)\.\w+)`", cells[-1])
    }
    assert documented == nested | (Settings.model_fields.keys() - {"evaluation", "checks", "ray", "spark"})


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("logs", {format.name for format in FORMATS} - {"plain"}),
        ("method", set(METRICS)),
        (
            "python",
            {name for name in coldstart.__all__ if name.islower()} | {field.name for field in fields(Histories)},
        ),
    ],
)
def test_each_format_metric_and_function_has_a_row_on_its_page(page, names):
    rows = [line.split("|")[1] for line in (ROOT / f"docs/{page}.md").read_text().splitlines() if line.startswith("| ")]
    assert not names - {name for cell in rows for name in re.findall(r"`(\w+)", cell)}


def test_the_tutorial_prints_what_it_shows(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/tutorial.md"
    printed = " ".join("".join(cli(*shlex.split(line)[1:]) for line in blocks(page, "sh")).split())
    shown = [" ".join(line.split()) for block in blocks(page, "text") for line in block.splitlines()]
    assert len(shown) > 10 and [line for line in shown if line not in printed] == []


@pytest.mark.slow
def test_the_scheduled_example_and_that_each_window_equals_the_whole_log(cli, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = data / "logs/dbe_kt22.csv.gz"
    for line in blocks(ROOT / "docs/schedule.md", "sh")[0].splitlines():
        cli(*shlex.split(line.replace("$LOG", str(log)))[1:])
    whole = coldstart.run(log, "whole", models_from="runs/models").predictions
    for name in ("baseline", "2021-10", "2021-11"):
        period = coldstart.load(f"runs/{name}")
        since, until = (period.manifest["window"][end] for end in ("since", "until"))
        expected = whole[(whole["timestamp"] >= since) & (whole["timestamp"] < until)]
        pd.testing.assert_frame_equal(in_order(period.predictions), in_order(expected), check_exact=True)


@pytest.fixture(scope="module")
def home(spark, log, tmp_path_factory):
    """The folder that the scheduling examples expect, with a log that ends yesterday."""
    folder = tmp_path_factory.mktemp("home")
    for name in ("conf", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    (folder / "logs").mkdir()
    shift = pd.Timestamp.now("UTC") - log["timestamp"].quantile(0.8)
    log.assign(timestamp=log["timestamp"] + shift).to_parquet(folder / "logs/log.parquet")
    coldstart.run(folder / "logs", folder / "runs/models", models="pfa", until="30d")
    coldstart.run(
        folder / "logs", folder / "runs/baseline", models_from=folder / "runs/models", since="30d", until="7d"
    )
    return folder


@pytest.mark.slow
def test_cron_and_the_cronjob(home):
    line = (ROOT / "examples/crontab").read_text().splitlines()[-1].split(maxsplit=5)[-1]
    assert command("sh", "-c", line.replace("/srv/coldstart", str(home))).stdout == ""
    (night,) = home.glob("runs/2*")
    assert manifest_of(night)["finished"] and (home / "runs/history.html").exists()
    job = yaml.safe_load((ROOT / "examples/cronjob.yaml").read_text())["spec"]["jobTemplate"]["spec"]
    assert "fit: reused" in command(*job["template"]["spec"]["containers"][0]["command"], cwd=home).stderr


@pytest.mark.skipif(not shutil.which("airflow"), reason="Airflow is not installed: it needs an environment of its own")
def test_airflow(home, tmp_path):
    day = str((pd.Timestamp.now("UTC") - pd.Timedelta(days=3)).date())
    settings = {"AIRFLOW_HOME": str(tmp_path), "COLDSTART_HOME": str(home), "AIRFLOW__CORE__LOAD_EXAMPLES": "false"}
    settings["AIRFLOW__CORE__DAGS_FOLDER"] = os.fspath(home / "examples")
    command("airflow", "db", "migrate", **settings)
    command("airflow", "dags", "test", "coldstart_nightly", day, **settings)
    assert manifest_of(home / "runs" / day)["window"]["until"].startswith(day)
