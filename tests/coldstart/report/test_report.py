"""The report, in a real browser: what each of its readers comes to do."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from selenium.webdriver import Keys
from selenium.webdriver.support.ui import Select

import coldstart
from coldstart.report.model_names import Palette
from kt_core.storage.paths import file_name
from tests.conftest import program
from tests.helpers import command

AWKWARD = ["<script>window.ran=1</script>", "=1+1", "50%_a&b", "</script><img src=x>"]


SYSTEMS = ["<b>tutor</b>", "a&b=#1 'two'"]


@pytest.fixture(scope="module")
def awkward(spark, log, tmp_path_factory):
    """Two systems and every design, with markup in each kind of name."""
    names = dict(zip(log["skill"].value_counts().index, AWKWARD, strict=False))
    renamed = log.assign(skill=log["skill"].replace(names), student_id="pupil-" + log["student_id"].astype(str))
    renamed = renamed.assign(
        **{"only child": renamed["student_id"]}, school=log["school"].replace("school 1", "<i>s ≤ π")
    )
    return coldstart.run(
        dict(zip(SYSTEMS, (renamed, renamed.tail(8000)), strict=True)),
        tmp_path_factory.mktemp("awkward"),
        models={"bkt": "bkt", "pfa": "pfa", "<u>own": "elo"},
        groups=["school", "only child"],
        repeats=2,
        training_students=[20],
        figure_formats="svg,png,pdf",
    )


@pytest.fixture
def report(finished):
    return f"{finished.folder}/report.html"


@pytest.mark.parametrize(("width", "is_dark"), [(1280, False), (390, True)])
def test_every_section_fits_and_text_stays_text(browser, awkward, width, is_dark):
    browser.visit(f"{awkward.folder}/report.html", width, is_dark=is_dark)
    browser.click_link(SYSTEMS[1])
    sections, colours, text = browser.texts("article:not([hidden]) nav a"), set(), ""
    assert {"Groups", "Who stays", "Training size", "Repeats", "New students and skills"} < set(sections)
    for section in sections:
        browser.click_link(section)
        if section == "Skills":
            browser.click_link(AWKWARD[3])
        browser.check(width)
        text += browser.text()
        colours |= set(browser.line_colours())
    assert browser.script("return window.ran") is None and browser.all("img, b, i, u") == []
    assert all(name in text for name in (*AWKWARD, *SYSTEMS[1:], "<i>s", "<u>own"))
    assert len(colours) == len(dict(colours)) == len({colour for _, colour in colours}) == 3
    background = browser.script("return getComputedStyle(document.body).backgroundColor")
    assert (background == "rgb(255, 255, 255)") != is_dark


def test_a_manager_finds_the_answer_on_the_first_screen(browser, finished, report):
    browser.visit(report, 1280)
    overall = finished.metrics.query("scope == 'overall' and metric == 'auc_within_fold' and opportunities == '1-2'")
    best = overall.loc[overall["value"].idxmax()]
    first, mastery = browser.texts(".answer")
    assert (
        browser.texts("h1") == ["Knowledge tracing on log.csv"] and "12,000 answers by 300 students" in browser.text()
    )
    assert f"{best['model'].upper()} picks the right one {best['value']:.1%} of the time" in first
    assert all("luck" in answer and "to matter" in answer for answer in (first, mastery))
    assert all(one.rect["y"] + one.rect["height"] < 800 for one in browser.all(".first > div"))
    assert "0.5 is a coin toss" in browser.text() and "A fold is" in browser.text() and "dkvmn" not in browser.text()


def test_addresses_survive_reload_and_back_and_the_keyboard_reaches_them(browser, awkward):
    browser.visit(f"{awkward.folder}/report.html", 1280)
    assert len(browser.all("[data-name=verdicts] tbody tr")) == 2 and browser.texts("article h2") == SYSTEMS[:1]
    browser.one(".chooser select").send_keys(Keys.DOWN)
    browser.settle()
    browser.press(Keys.TAB * 3, Keys.ENTER)
    browser.click_link(AWKWARD[2])
    browser.driver.refresh()
    browser.settle()
    assert browser.texts("article h2, .skill h4") == [SYSTEMS[1], AWKWARD[2]]
    for heading in ("Skills", "Answer"):
        browser.back()
        assert browser.texts("article h2, [aria-current], .skill h4") == [SYSTEMS[1], heading]
    browser.visit(f"{awkward.folder}/report.html", 1280, "#section=none&history=javascript:alert(1)//history.html")
    assert browser.texts("[aria-current], .back") == ["Answer"]


def test_a_curriculum_designer_finds_the_skills_in_trouble(spark, browser, log, tmp_path):
    rng, attempt = np.random.default_rng(0), log.groupby(["student_id", "skill"]).cumcount()
    chance = log["skill"].map({"skill 1": 0.6, "skill 2": 0.97}) - 0.2 * (log["skill"] == "skill 1") * (attempt > 1)
    rows = log.assign(correct=log["correct"].where(chance.isna(), rng.random(len(log)) < chance).astype(int))
    rows = rows[(rows["skill"] != "skill 6") | (rows["student_id"] < 15)]
    run = coldstart.run(rows, tmp_path, models="bkt,pfa")
    browser.visit(tmp_path / "report.html", 1280, "#section=skills")
    bounded = run.parameters.query("model == 'bkt' and fold.isna() and on_bound")["skill"]
    flagged = {"no learning": {"skill 1"}, "already mastered": {"skill 2"}, "too little data": {"skill 6"}}
    names = "[data-name=skills] tbody th"
    for flag, skills in (flagged | {"BKT on its bounds": set(bounded), "": set(rows["skill"])}).items():
        Select(browser.one(".filters select")).select_by_value(flag)
        assert set(browser.texts(names)) == skills
    browser.all("[data-name=skills] [data-sort]")[2].click()
    early = rows[attempt[rows.index] < 2].groupby("skill")["correct"].mean().sort_values()
    assert browser.texts(names) == early.index.tolist()

    browser.click_link("skill 6")
    curve = run.learning_curves.query("skill == 'skill 6' and model == 'pfa' and opportunity <= 20")
    points = browser.script(
        "return [...document.querySelectorAll('[data-chart=learning_curve] .role-mark.mark-symbol path')]"
        ".map(p => [p.__data__.datum.value, p.getAttribute('fill') == 'white'])"
    )
    assert [value for value, _ in points] == pytest.approx(curve["observed"].tolist(), abs=0.001)
    assert [is_hollow for _, is_hollow in points] == (curve["students"] < 10).tolist()
    browser.one(".filters input").send_keys("nothing like it")
    assert "No skill matches" in browser.text() and "skill 6" not in browser.text()


def test_learning_curves_equal_pandas(finished):
    key = ["model", "skill", "opportunity"]
    expected = finished.predictions.groupby(key).agg(
        observed=("correct", "mean"), predicted=("p", "mean"), students=("p", "size")
    )
    found = finished.learning_curves.set_index(key).sort_index()
    np.testing.assert_allclose(found[list(expected)], expected)
    for row in found.sample(20, random_state=0).itertuples():
        ends = binomtest(round(row.observed * row.students), row.students).proportion_ci(method="wilson")
        assert (row.low, row.high) == pytest.approx(ends, abs=1e-4)


def test_a_scientist_takes_a_table_and_a_chart_away(browser, finished, report, tmp_path):
    browser.visit(report, 1280, "#section=attempts")
    copied = pd.read_csv(io.StringIO(browser.copied("leads", "csv"))).set_index(["model", "scope"])
    wanted = "model == 'pfa' and scope == 'overall' and metric == 'auc_within_fold' and opportunities == '3+'"
    lead = copied.loc[("pfa", "all responses"), ["lead at 3+", "lead at 3+ low", "lead at 3+ high"]]
    assert lead.tolist() == pytest.approx(
        finished.differences.query(wanted)[["value", "low", "high"]].iloc[0].tolist(), abs=1e-7
    )
    assert (copied.select_dtypes("number") < 0).any().any()
    assert browser.saved("leads", "svg", tmp_path).startswith(b"<svg")
    assert browser.saved("leads", "png", tmp_path).startswith(b"\x89PNG")
    browser.click_link("The paper's tables")
    assert " to " in browser.copied("table2_auc", "latex")
    browser.all("[data-name=table2_auc] [data-sort]")[2].click()
    second = [float(text.split()[0]) for text in browser.texts("[data-name=table2_auc] tbody td:nth-child(3)")]
    assert second == sorted(second) and len(second) == 15


def test_every_exported_table_compiles(awkward, tmp_path):
    tables = "\n\n".join(path.read_text() for path in Path(str(awkward.folder)).glob("tables/*.tex"))
    (tmp_path / "all.tex").write_text(f"\\documentclass{{article}}\\begin{{document}}{tables}\\end{{document}}")
    command(program("pdflatex"), "-halt-on-error", "-interaction=batchmode", "all.tex", cwd=tmp_path)
    assert "<script>" in command(program("pdftotext"), "all.pdf", "-", cwd=tmp_path).stdout


def test_printing_leaves_nothing_out(browser, awkward, tmp_path):
    browser.visit(f"{awkward.folder}/report.html", 1280)
    browser.print_to(tmp_path / "all.pdf")
    printed = "".join(command(program("pdftotext"), "-raw", tmp_path / "all.pdf", "-").stdout.split())
    cells = browser.script("return [...document.querySelectorAll('td')].map(cell => cell.textContent)")
    assert len(cells) > 2000 and {cell for cell in cells if "".join(cell.split()) not in printed} == set()
    assert printed.count("Calibrationat1-2") == printed.count("Theaccountofrows") == 2
    assert browser.texts("[aria-current]") == ["Answer"]


def test_an_engineer_goes_from_the_history_to_the_cause(cli, browser, tmp_path):
    log = coldstart.simulate(students=3000, skills=4, responses=90_000)
    noise = np.random.default_rng(0).random(len(log)) < 0.6
    is_broken = (log["skill"] == "skill 2") & (log["timestamp"] >= "2024-06-01")
    log.assign(correct=log["correct"].mask(is_broken, noise.astype(int))).to_parquet(tmp_path / "log.parquet")
    runs, start = tmp_path / "runs", ["run", tmp_path / "log.parquet"]
    cli(*start, "--until", "2024-05-01", "--models", "pfa,elo", "--out", runs / "models")
    start += ["--models-from", runs / "models", "--baseline", runs / "models", "--since", "30d", "--set", "max_age=2d"]
    start += ["--set", "gates=[{max_drop: 0.05, scope: skill, opportunities: [all]}]"]
    for name, date, status in [("may", "06-01", 0), ("<b>june #1", "07-01", 3), ("december", "12-01", 4)]:
        cli(*start, "--as-of", f"2024-{date}", "--out", runs / name, status=status)
    cli("history", runs)
    browser.visit(runs / "history.html", 390)
    assert browser.texts("tbody td:nth-child(3)") == ["stale", "gate failed", "healthy", "no gates"]
    assert {"stale", "gate failed"} <= set(browser.texts("svg text")) and browser.all("b") == []
    colours = set(browser.line_colours())
    browser.click_link("<b>june #1")
    (verdict,) = browser.texts(".verdict")
    assert verdict.startswith("A gate failed") and "against is models" in verdict and "What to do" in verdict
    assert (
        "AUC within fold of Elo on the skill 'skill 2' went from 0.7" in verdict
        and set(browser.line_colours()) == colours
    )
    browser.click_link("See the skill.")
    assert browser.texts(".skill h4") == ["skill 2"]
    browser.click_link("History")
    browser.click_link("december")
    assert "The log has no responses from 2024-11-01" in browser.text()
    browser.click_link("History")
    assert browser.texts("h1") == ["History of runs"]


def test_no_file_for_people_holds_a_student_id(awkward):
    root = Path(str(awkward.folder))
    files = [root / "report.html", root / "manifest.json", *root.glob("tables/*"), *root.glob("figures/*.svg")]
    assert not [path.name for path in files if "pupil-" in path.read_text()]
    assert awkward.manifest["stages"]["evaluate"]["groups_withheld"] == {
        "only child": 300 + awkward.ledger.systems[SYSTEMS[1]].students
    }
    assert set(awkward.table("groups")["column"]) == {"school"}


def test_exports(awkward, finished):
    assert {path.suffix for path in Path(f"{finished.folder}/figures").iterdir()} == {".svg"}
    root = Path(str(awkward.folder))
    assert "'=1+1" in pd.read_csv(root / "tables/table2_auc.csv")["skill"].tolist()
    latex, markdown = ((root / f"tables/table1_students.{kind}").read_text() for kind in ("tex", "md"))
    assert r"50\%\_a\&b" in latex and r"\textless{}script" in latex
    assert r"\<script\>" in markdown
    start_of_name = file_name(SYSTEMS[0])
    for kind, start in (("svg", b"<svg"), ("png", b"\x89PNG"), ("pdf", b"%PDF")):
        assert all(
            (root / f"figures/{start_of_name}-{name}.{kind}").read_bytes().startswith(start)
            for name in ("auc", "rmse", "auc_by_skill", "rmse_by_skill")
        )
    assert "<script" not in (root / f"figures/{start_of_name}-auc_by_skill.svg").read_text()


@pytest.mark.slow
def test_many_skills_stay_small_and_what_is_left_out_is_said(spark, browser, tmp_path, monkeypatch):
    monkeypatch.setattr("coldstart.report.page._MOST_SKILLS_LISTED", 1500)
    monkeypatch.setattr("coldstart.report.page._MOST_NUMBERS_OF_SKILLS", 100_000)
    run = coldstart.run(coldstart.simulate(3000, 2000, 200_000), tmp_path, models="pfa,skill-mean,elo")
    assert (tmp_path / "report.html").stat().st_size < 2_000_000
    browser.visit(tmp_path / "report.html", 1280, "#section=skills")
    n_skills = run.attrition["skill"].nunique()
    assert f"The {n_skills - 1500} least practised" in browser.text() and "Curves are left out" in browser.text()
    browser.one(".filters input").send_keys("SKILL 12")
    browser.click_link("skill 123")
    first = run.attrition.query("skill == 'skill 123' and opportunity == 1")["students"].item()
    assert browser.texts(".skill-facts")[0].startswith(f"{first} students")


def test_findings_say_when_the_data_cannot_tell(spark, tmp_path):
    run = coldstart.run(coldstart.simulate(20, 2, 200), tmp_path, models="bkt,pfa", folds=2)
    assert all("cannot tell" in finding for finding in run.findings["default"][:-1])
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
