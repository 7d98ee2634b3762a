import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from selenium import webdriver
from selenium.webdriver.support.ui import WebDriverWait

import coldstart
from coldstart.report.charts import Palette
from tests.conftest import program

AWKWARD = ["<script>window.ran=1</script>", "=1+1", "50%_a&b", "</script><img src=x>"]


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    quiet = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    quiet += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    for flag in quiet + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield driver


def visit(browser, path, width):
    """Opens a page, and checks what every page must do."""
    browser.execute_cdp_cmd(
        "Emulation.setDeviceMetricsOverride", {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    )
    browser.get_log("performance")
    browser.get(Path(path).as_uri())
    WebDriverWait(browser, 60).until(lambda _: browser.find_elements("css selector", "[data-drawn]"))
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requests = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert {url for url in requests if not url.startswith("data:")} == {Path(path).as_uri()}
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    charts = browser.find_elements("css selector", "[data-chart]")
    assert charts and all(chart.find_element("css selector", "svg").size["width"] > 300 for chart in charts)


@pytest.fixture(scope="module")
def awkward(spark, log, tmp_path_factory):
    names = dict(zip(log["skill"].value_counts().index, AWKWARD, strict=False))
    renamed = log.assign(skill=log["skill"].replace(names), student_id="pupil-" + log["student_id"].astype(str))
    renamed["only child"] = renamed["student_id"]
    return coldstart.run(
        {"<b>tutor</b>": renamed},
        tmp_path_factory.mktemp("awkward"),
        models="bkt,pfa,elo",
        groups=["school", "only child"],
    )


@pytest.mark.parametrize("width", [1280, 400])
def test_the_page_works_offline_and_text_stays_text(browser, awkward, width):
    visit(browser, f"{awkward.folder}/report.html", width)
    assert browser.execute_script("return window.ran") is None
    assert browser.find_elements("css selector", "img, b") == []
    text = browser.find_element("tag name", "main").text
    assert text.splitlines()[1].startswith("Choosing the next skill") and all(name in text for name in AWKWARD)
    lines = browser.execute_script(
        "return [...document.querySelectorAll('.mark-line path')]"
        ".map(p => [p.__data__.datum.model, p.getAttribute('stroke')])"
    )
    colours = {tuple(pair) for pair in lines if pair[0]}
    assert len(colours) == len(dict(colours)) == len({colour for _, colour in colours}) == 3


def test_no_file_for_people_holds_a_student_id(awkward):
    root = Path(str(awkward.folder))
    files = [root / "report.html", root / "manifest.json", *root.glob("tables/*"), *root.glob("figures/*.svg")]
    assert not [path.name for path in files if "pupil-" in path.read_text()]
    assert awkward.manifest["stages"]["evaluate"]["groups_withheld"] == {"only child": 300}
    assert set(awkward.table("groups")["column"]) == {"school"}


def test_exports(awkward):
    root = Path(str(awkward.folder))
    assert "'=1+1" in pd.read_csv(root / "tables/table2_auc.csv")["skill"].tolist()
    latex, markdown = ((root / f"tables/table1_students.{kind}").read_text() for kind in ("tex", "md"))
    assert r"50\%\_a\&b" in latex and r"\textless{}script" in latex
    assert r"\<script\>" in markdown
    for kind, start in (("svg", b"<svg"), ("png", b"\x89PNG"), ("pdf", b"%PDF")):
        assert all(
            (root / f"figures/{name}.{kind}").read_bytes().startswith(start)
            for name in ("auc", "rmse", "auc_by_skill", "rmse_by_skill")
        )
    assert "<script" not in (root / "figures/auc_by_skill.svg").read_text()


def test_two_thousand_skills_stay_small_and_can_be_called_up(spark, browser, tmp_path):
    run = coldstart.run(coldstart.simulate(3000, 2000, 200_000), tmp_path, models="pfa,skill-mean,elo")
    assert (tmp_path / "report.html").stat().st_size < 10_000_000
    visit(browser, tmp_path / "report.html", 1280)
    assert (
        browser.execute_script("return document.querySelector('select').length")
        == run.attrition["skill"].nunique()
        > 1990
    )
    browser.find_element("css selector", "input").send_keys("skill 1234")
    WebDriverWait(browser, 30).until(
        lambda _: browser.execute_script(
            "return document.querySelectorAll('.skill-chart')[1].textContent.includes('skill 1234')"
        )
    )
    first = run.attrition.query("skill == 'skill 1234' and opportunity == 1")["students"].item()
    assert f"students {first} " in browser.find_element("css selector", ".skill-facts").text


def test_history_page(cli, browser, copy_of_run):
    cli("history", copy_of_run.parent)
    visit(browser, copy_of_run.parent / "history.html", 400)


def test_findings_say_when_the_data_cannot_tell(spark, tmp_path):
    run = coldstart.run(coldstart.simulate(20, 2, 200), tmp_path, models="bkt,pfa", folds=2)
    assert all("cannot tell" in finding for finding in run.findings["default"])
    assert run.metrics["low"].isna().all()


def test_colours_stay_apart_under_colour_blindness():
    """By the simulation of Viénot, Brettel and Mollon (1999), for protanopia and deuteranopia."""
    models = ["bkt", "pfa", "dkvmn", "boost", "best-lr", "elo", "dkt"]
    colours = Palette(models).encodings(models)[0]["scale"]["range"]
    linear = (np.array([list(bytes.fromhex(colour[1:])) for colour in colours]) / 255) ** 2.2
    for mixing in (
        [[0.112, 0.888, 0], [0.112, 0.888, 0], [0.004, -0.004, 1]],
        [[0.293, 0.707, 0], [0.293, 0.707, 0], [-0.022, 0.022, 1]],
    ):
        seen = np.clip(linear @ np.transpose(mixing), 0, 1) ** (1 / 2.2)
        assert np.linalg.norm(seen[:, None] - seen, axis=2)[np.triu_indices(len(models), 1)].min() > 0.12
