"""A log as people really export it gives the responses of the clean log, or stops with its cause."""

import json
import shutil
import string

import numpy as np
import pandas as pd
import pytest

import coldstart
from coldstart import ColdstartError
from kt_spark.logs.files import archives, workbook
from tests import exports as made
from tests.exports import BY_TIME, LATE, LOG, QUIZZES, csv, json_file, json_lines, several, text, times, two_weeks
from tests.helpers import ROOT, in_order, prepare, write

pytestmark = pytest.mark.usefixtures("spark")

XAPI = {"columns": {"skill": "parent"}}
NEW_YORK = {"time_zone": "America/New_York"}
PYBKT = LOG.rename(columns={"student_id": "user_id", "skill": "skill_name", "item_id": "problem_id"})
PYBKT = PYBKT.assign(order_id=PYBKT.index + 1).drop(columns=["order", "timestamp"])
FOR_TIMES = LOG["timestamp"]
SECOND_SKILL = (
    LOG["skill"].map(dict(zip(made.SKILLS, np.roll(made.SKILLS, 1), strict=True))).where(LOG["order"] % 3 == 0)
)
SKILL_LISTS = pd.Series([list(pair.dropna()) for _, pair in pd.concat([LOG["skill"], SECOND_SKILL], axis=1).iterrows()])
STRAY_QUOTE = made.datashop(Input=np.where(LOG.index == 30, '"5', "5")).to_csv(sep="\t", index=False, quoting=3)
R_NAMES = made.datashop().rename(columns=lambda name: name.translate(str.maketrans(" ()", "...")))


def read(export, folder, **settings):
    """The responses, with students as numbers."""
    responses = prepare(export(folder), **settings)[0]
    responses["student"] = responses["student"].str.extract(r"(\d+)")[0].astype(int)
    return responses.sort_values(["student", "position", "skill"], ignore_index=True)


def assert_is_clean_log(responses, expected=LOG):
    columns = {"student": "student_id", "position": "order", "skill": "skill", "correct": "correct"}
    expected = expected.sort_values(["student_id", "order", "skill"])
    assert responses[list(columns)].to_numpy().tolist() == expected[list(columns.values())].to_numpy().tolist()
    assert responses["item"].tolist() == expected["item_id"].astype(str).tolist()
    assert responses.drop_duplicates(["student", "position"])["response_id"].is_unique


# Name -> the export, and the settings that it needs.
READ_RIGHT = {
    "the clean log": (csv(LOG), {}),
    # Order.
    "order restarts by sitting": (csv(LOG.assign(order=(LOG["order"] - 1) % 4 + 1)), {}),
    "order restarts by skill": (csv(LOG.assign(order=LOG.groupby(["student_id", "skill"]).cumcount())), {}),
    "order restarts by file": (two_weeks({"order": LOG["order"] - 6}), {}),
    "order restarts, shuffled": (csv(QUIZZES.assign(order=(LOG["order"] - 1) % 4).sample(frac=1, random_state=0)), {}),
    "order by skill, with ties": (csv(QUIZZES.assign(order=LOG.groupby(["student_id", "skill"]).cumcount())), {}),
    "time chosen over order": (csv(LOG.assign(order=13 - LOG["order"])), {"sort_by": "time"}),
    "order chosen over time": (csv(LOG.assign(timestamp=FOR_TIMES[::-1].to_numpy())), {"sort_by": "order"}),
    "newest first": (csv(QUIZZES[::-1]), {}),
    "one file of two newest first": (several(csv(QUIZZES[:72], "a.csv"), csv(QUIZZES[72:][::-1], "b.csv")), {}),
    # Ids.
    "ids as floats": (two_weeks({"student_id": LOG["student_id"] * 1.0, "item_id": LOG["item_id"] * 1.0}), {}),
    "decomposed accents, other spaces": (two_weeks({"skill": LOG["skill"].map(made.decomposed)}), {}),
    "zeros stripped, loose": (two_weeks({"student_id": LOG["student_id"].map("{:05}".format)}), {"ids": "loose"}),
    # Text.
    "pyBKT's columns in UTF-8": (csv(PYBKT), {}),
    "UTF-16 with its mark": (csv(LOG, "log.txt", "utf-16", sep="\t"), {}),
    "a mark against the setting": (csv(LOG, encoding="utf-8-sig"), {"encoding": "cp1252"}),
    "JSON in UTF-16": (text(json.dumps(made.records()).encode("utf-16"), "log.json"), {}),
    # Outcomes.
    "WAHR and FALSCH": (csv(LOG.assign(correct=np.where(LOG["correct"], "WAHR", "FALSCH")), sep=";"), {}),
    "1 and 2, named": (csv(LOG.assign(correct=LOG["correct"] + 1.0)), {"outcomes": {"right": 2, "wrong": 1}}),
    "0 and 100, named": (csv(LOG.assign(correct=100 * LOG["correct"])), {"outcomes": {"right": "100"}}),
    # Formats.
    "ASSISTments 2012's two ids": (
        csv(
            BY_TIME.set_axis(["user_id", "problem_id", "skill", "correct", "start_time"], axis=1).assign(
                problem_log_id=LOG.index, problemlogid=LOG.index
            )
        ),
        {},
    ),
    "DataShop's OK and BUG": (csv(made.datashop("OK", np.where(LATE, "BUG", "ERROR")), "log.txt", sep="\t"), {}),
    "DataShop's stray quote": (text(STRAY_QUOTE, "log.txt"), {}),
    "DataShop saved with quotes": (csv(made.datashop(), "log.txt", sep="\t", quoting=1), {}),
    "DataShop saved with a cell of several lines": (
        csv(made.datashop(Input=np.where(LOG.index % 50 == 3, 'a\nb\t"c"\nd', "5")), "log.txt", sep="\t"),
        {},
    ),
    "DataShop through R": (csv(R_NAMES), {}),
    "xAPI newest first": (json_file({"statements": made.statements(QUIZZES)[::-1], "more": ""}), XAPI),
    "xAPI raw scores": (
        json_lines(
            one | {"result": {"score": {"min": -2, "raw": 7 * one["result"]["success"] - 2, "max": 5}}}
            for one in made.statements()
        ),
        XAPI,
    ),
    "xAPI wrapped": (json_lines({"statement": one, "client": "x"} for one in made.statements()), XAPI),
    "xAPI linked answers": (json_file(made.linked_statements()), XAPI),
    "xAPI total of its parts": (json_file(made.statements_with_a_total()), XAPI),
    "xAPI other verbs, named": (json_lines(made.statements(verb="passed")), XAPI | {"answer_verbs": "passed,failed"}),
    "xAPI pages": (
        several(
            json_file({"statements": made.statements(), "more": "/page/2"}, "b.json"),
            json_file({"statements": [], "more": ""}, "a.json"),
        ),
        XAPI,
    ),
    "Open edX": (several(json_lines(made.open_edx_events(), "tracking.log")), {"columns": {"skill": "course"}}),
    "Caliper": (
        json_file({"sensor": "s", "data": [{"id": "1", "type": "Person"}, *made.caliper_events()]}),
        {"columns": {"skill": "objectives"}},
    ),
    "EMR's markers": (
        several(
            text("", "day=0_$folder$"),
            text("", "day=0/part-00000.json"),
            text(made.gzipped(""), "day=0/part-00001.json.gz"),
            json_lines(made.records(), "day=0/part-00002.json"),
        ),
        {},
    ),
    # What people have.
    "a workbook": (
        made.workbook({"Notes": pd.DataFrame({"About": ["An export"]}), "Log": BY_TIME}, startrow=2, startcol=1),
        {},
    ),
    "sheets, named": (made.workbook({"One": LOG[~LATE], "Two": LOG[LATE]}), {"sheets": "One,Two"}),
    "a zip": (
        made.archive(
            {
                "a/1.csv": LOG[~LATE].to_csv(),
                "2.xlsx": made.workbook({"S": LOG[LATE]}),
                "__MACOSX/._x": "?",
                "README.md": "?",
            }
        ),
        {},
    ),
    "xz": (made.xz(LOG), {}),
    "Feather": (made.saved_by("to_feather", "log.feather"), {}),
    "records under a key": (
        json_file({"links": [{"rel": "self"}], "result": {"count": 1, "data": made.records()}}),
        {},
    ),
    "a header repeated": (text(LOG[:70].to_csv(index=False) + "\ufeff" + LOG[70:].to_csv(index=False)), {}),
    "R's write.table with tabs": (made.r_table("\t"), {}),
    "R's write.table with spaces": (made.r_table(" "), {}),
    "the usual names": (
        csv(BY_TIME.set_axis(["user_id", "question_id", "kc", "is_correct", "created_at"], axis=1)),
        {},
    ),
}


@pytest.mark.parametrize("case", READ_RIGHT)
def test_an_export_gives_the_responses_of_the_clean_log(case, tmp_path):
    export, settings = READ_RIGHT[case]
    assert_is_clean_log(read(export, tmp_path, **settings))


# Name -> the export, its settings, and how finely it keeps the times.
TIMES = {
    "serials": (csv(BY_TIME.assign(timestamp=made.serials())), {}, "s"),
    "serials and text": (
        csv(BY_TIME.assign(timestamp=made.serials().astype(str).where(LATE, FOR_TIMES.astype(str)))),
        {},
        "s",
    ),
    "20240131": (times("%Y%m%d"), {}, "D"),
    "2024013115": (times("%Y%m%d%H"), {}, "h"),
    "202401311549": (times("%Y%m%d%H%M"), {}, "min"),
    "20240131154914 as a number": (
        made.parquet(BY_TIME.assign(timestamp=FOR_TIMES.dt.strftime("%Y%m%d%H%M%S").astype(int))),
        {},
        "s",
    ),
    "year first": (times("%y-%m-%d %H:%M:%S"), {}, "s"),
    "year last": (times("%d.%m.%y %H:%M:%S"), {}, "s"),
    "INT96": (made.parquet(BY_TIME, use_deprecated_int96_timestamps=True, store_schema=False), NEW_YORK, "s"),
    "EST and EDT": (made.in_new_york("%Y-%m-%d %H:%M:%S %Z"), {}, "s"),
    "Java's dates": (made.in_new_york("%a %b %d %H:%M:%S %Z %Y"), {}, "s"),
    "JavaScript's dates": (made.in_new_york("%a %b %d %Y %H:%M:%S GMT%z (Eastern Time)"), {}, "s"),
    "a zone by its place": (made.in_new_york("%Y-%m-%d %H:%M:%S America/New_York"), {}, "s"),
    "a workbook's dates": (made.workbook({"Log": BY_TIME}), {}, "s"),
}


@pytest.mark.parametrize("case", TIMES)
def test_times_are_read_right(case, tmp_path):
    export, settings, precision = TIMES[case]
    responses = read(export, tmp_path, **settings)
    assert_is_clean_log(responses)
    assert responses["timestamp"].dt.tz_localize(None).tolist() == FOR_TIMES.dt.floor(precision).tolist()


def test_a_clock_that_starts_at_zero_is_seconds_though_some_look_like_dates(tmp_path):
    seconds = (LOG["order"] - 1) * 9000
    responses = read(csv(BY_TIME.assign(timestamp=seconds)), tmp_path)
    assert responses["timestamp"].tolist() == pd.to_datetime(seconds, unit="s", utc=True).tolist()


def test_the_hour_that_comes_twice_is_told_apart_by_the_order_of_the_rows(tmp_path):
    instants = pd.Timestamp("2024-11-03 05:40", tz="UTC") + pd.to_timedelta(4 * LOG["order"], "min")
    wall_clock = BY_TIME.assign(timestamp=instants.dt.tz_convert("America/New_York").dt.tz_localize(None))
    assert read(csv(wall_clock), tmp_path, **NEW_YORK)["timestamp"].tolist() == instants.tolist()
    with pytest.raises(ColdstartError, match="ambiguous: the clocks went back"):
        read(csv(wall_clock.sample(frac=1, random_state=0)), tmp_path, **NEW_YORK)


def test_a_few_blank_times_are_placed_by_the_order_and_never_pass_until(tmp_path):
    is_blank = LOG.index.isin([0, 17, 23, 54, 55, 56, 143])
    since, until = FOR_TIMES[16], FOR_TIMES[57]
    export = csv(LOG.assign(timestamp=FOR_TIMES.mask(is_blank)))
    responses, manifest = prepare(export(tmp_path), since=str(since), until=str(until))
    assert (len(responses), responses["scored"].sum()) == (54, 54 - 16)
    assert manifest["rows"]["dropped"] == {"after_until": 86, "blank_time_near_until": 4}


@pytest.mark.parametrize(
    ("cells", "settings"),
    [
        *((SKILL_LISTS.map(mark.join), {}) for mark in (";", ", ", "|")),
        (SKILL_LISTS.map(repr), {}),
        (SKILL_LISTS.map(json.dumps), {}),
        (SKILL_LISTS.map(lambda skills: str(np.array(skills))), {}),
        (SKILL_LISTS, {"skill_separator": ";"}),
    ],
    ids=["semicolon", "comma", "bar", "Python", "JSON", "NumPy", "a list in JSON Lines"],
)
def test_several_skills_in_a_cell(cells, settings, tmp_path):
    log = LOG.assign(skill=cells)
    responses = read(json_lines(made.records(log)) if settings else csv(log), tmp_path, **settings)
    assert_is_clean_log(responses, LOG.assign(skill=SKILL_LISTS).explode("skill"))


@pytest.mark.parametrize("export", [csv(LOG.drop(columns="skill")), csv(LOG), json_lines(made.statements())])
def test_a_table_of_skills_serves_any_format(export, tmp_path):
    table = (
        LOG[["item_id"]]
        .drop_duplicates()
        .assign(kc=lambda items: [["odd", "all"][i % 2 == 0 :] for i in items["item_id"]])
    )
    table = table.explode("kc")
    table.assign(item_id=table["item_id"] * 1.0).to_csv(tmp_path / "skills.csv", index=False)
    responses = read(export, tmp_path, side_tables={"skills": str(tmp_path / "skills.csv")})
    assert_is_clean_log(responses, LOG.drop(columns="skill").merge(table.rename(columns={"kc": "skill"})))


@pytest.mark.parametrize(
    ("export", "settings", "reason"),
    [
        (csv(LOG.assign(skill=LOG["skill"].mask(LOG["order"] == 12, "NA"))), {}, "no_skill"),
        (csv(made.datashop(**{"KC (Default)": LOG["skill"].mask(LOG["order"] == 12, "NULL")})), {}, "no_skill"),
        (csv(PYBKT.assign(correct=LOG["correct"].mask(LOG["order"] == 12, -1))), {}, "blank_outcome"),
        (
            csv(LOG.assign(correct=LOG["correct"].mask(LOG["order"] == 12, 9))),
            {"outcomes": {"blank": 9}},
            "blank_outcome",
        ),
    ],
)
def test_missing_values_are_dropped_and_counted(export, settings, reason, tmp_path):
    assert_is_clean_log(read(export, tmp_path, **settings), LOG[LOG["order"] < 12])
    assert prepare(export(tmp_path), **settings)[1]["rows"]["dropped"] == {reason: 12}


DATES_ONLY = pd.concat([BY_TIME, BY_TIME[:5]]).assign(timestamp=lambda log: log["timestamp"].dt.date)
LEVELS = LOG.assign(skill=LOG["skill"] + ", level " + (LOG["order"] % 2).astype(str))
# Name -> the export, and what the message must say.
STOPS = {
    "order against time": (csv(LOG.assign(order=13 - LOG["order"])), "disagree on which response came first.*sort_by"),
    "order restarts, with no times": (
        csv(LOG.assign(order=LOG["order"] % 4).drop(columns="timestamp")),
        "start again.*@row",
    ),
    "repeats on one date": (csv(DATES_ONLY), "5 rows repeat.*@row.*duplicates=merge"),
    "zeros stripped": (two_weeks({"student_id": LOG["student_id"].map("{:05}".format)}), "'00001' and '1'.*ids=loose"),
    "case": (
        csv(LOG.assign(student_id=np.where(LATE, "Ann", "ann") + LOG["student_id"].astype(str))),
        "12 student ids",
    ),
    "the case of a skill": (two_weeks({"skill": LOG["skill"].str.upper()}), "4 skill ids differ"),
    "a spreadsheet's 1.23457E+11": (
        csv(LOG.assign(student_id=(LOG["student_id"] * 1.1e11).map("{:.5E}".format))),
        "lost digits",
    ),
    "big doubles": (made.parquet(LOG.assign(student_id=LOG["student_id"] * 2.0**54)), "lost digits"),
    "big doubles as text": (
        csv(LOG.assign(student_id=(LOG["student_id"] * 2.0**54).map("{:.1f}".format))),
        "lost digits",
    ),
    "rounded to 15 digits": (
        csv(LOG.assign(student_id=LOG["student_id"].map("1234567890123{:02}000".format))),
        "digits away",
    ),
    "a student called NA": (
        csv(LOG.assign(student_id=LOG["student_id"].astype(str).mask(LOG.index == 3, "NA"))),
        "row 5.*quarantine",
    ),
    "Latin-1 beside UTF-8": (
        several(csv(PYBKT[:70], "a.csv", "latin-1"), csv(PYBKT[70:], "b.csv")),
        "a.csv.*Set encoding",
    ),
    "a year at either end": (times("%y-%m-%d %H:%M", BY_TIME[:12]), "year_first"),
    "a zone of several meanings": (times("%Y-%m-%d %H:%M IST"), "set time_zone"),
    "a small number among dates": (
        csv(BY_TIME.assign(timestamp=FOR_TIMES.astype(str).mask(LOG.index == 3, "17"))),
        "row 5.*'17'",
    ),
    "commas that may join skills": (csv(LEVELS), "may be several skills joined by ','.*skill_separator"),
    "0 and 100": (csv(LOG.assign(correct=100 * LOG["correct"])), "'100'.*outcomes.right"),
    "1 and 2": (csv(LOG.assign(correct=LOG["correct"] + 1)), "'2'.*outcomes.right"),
    "two usual names": (csv(LOG.rename(columns={"skill": "kc"}).assign(topic="a")), "'kc', 'topic'.*columns.skill=kc"),
    "xAPI's first page only": (json_file({"statements": made.statements(), "more": "/page/2"}), "`more` says"),
    "xAPI's other verbs": (json_lines(made.statements(verb="passed")), "not_an_answer.*answer_verbs=passed"),
    "two sheets": (made.workbook({"One": LOG, "Two": LOG}), "sheets=One,Two"),
    "a cut workbook": (text(b"PK\x03\x04", "book.xlsx"), "truncated or damaged"),
    "a cut zip": (text(b"PK\x03\x04", "log.zip"), "truncated or damaged"),
    "a cut xz": (
        lambda folder: write(folder / "a.xz", made.xz(LOG)(folder).read_bytes()[:-40]),
        "truncated or damaged",
    ),
    "an empty export among others": (several(csv(LOG, "a.csv"), text("", "b.csv")), "b.csv is empty"),
    "broken JSON among good": (
        several(json_file(made.records(), "a.json"), text('{"data": [{"a": 1},]}', "b.json")),
        "b.json is not valid JSON",
    ),
    "Stata": (made.saved_by("to_stata", "log.dta", version=118), "is a Stata data set"),
    "SQLite": (made.sqlite, "is an SQLite database"),
    "a pickle": (made.saved_by("to_pickle", "log.pkl"), "is a Python pickle"),
    "a code fence": (text(f"```json\n{json.dumps(made.records())}\n```", "log.json"), "code fence"),
    "JSON by column": (made.saved_by("to_json", "log.json", date_format="iso"), "orient='records'"),
    "no header": (csv(LOG[["correct", "student_id", "item_id", "skill"]], sep="\t", header=False), "no header"),
    "a wide table": (
        csv(LOG.pivot(index="student_id", columns="item_id", values="correct").add_prefix("q").reset_index()),
        "wide",
    ),
}


@pytest.mark.parametrize("case", STOPS)
def test_what_the_log_cannot_settle_stops_with_its_cause(case, tmp_path):
    export, message = STOPS[case]
    with pytest.raises(ColdstartError, match=message):
        prepare(export(tmp_path), **(XAPI if "xAPI" in case else {}))


@pytest.mark.parametrize(
    ("case", "settings", "counts"),
    [
        ("repeats on one date", {"columns": {"order": "@row"}}, (149, 12, 4)),
        ("repeats on one date", {"duplicates": "merge"}, (144, 12, 4)),
        ("case", {"ids": "exact"}, (144, 24, 4)),
        ("case", {"ids": "loose"}, (144, 12, 4)),
        ("the case of a skill", {"ids": "loose"}, (144, 12, 4)),
        ("a student called NA", {"missing_values": []}, (144, 13, 4)),
        ("a zone of several meanings", {"time_zone": "Asia/Kolkata"}, (144, 12, 4)),
        ("a year at either end", {"year_first": True}, (12, 1, 4)),
        ("commas that may join skills", {"skill_separator": "~~"}, (144, 12, 8)),
    ],
)
def test_the_setting_that_a_message_names_settles_it(case, settings, counts, tmp_path):
    responses = prepare(STOPS[case][0](tmp_path), **settings)[0]
    assert (len(responses), responses["student"].nunique(), responses["skill"].nunique()) == counts


def test_a_coincidence_among_random_ids_is_let_through_and_a_rare_slip_among_names_is_not(tmp_path):
    rng = np.random.default_rng(0)
    random_ids = ["".join(letters) for letters in rng.choice(list(string.ascii_letters + string.digits), (4000, 4))]
    assert len(set(random_ids)) > len({one.lower() for one in random_ids})
    log = pd.DataFrame({"student_id": list(set(random_ids)), "skill": "a", "correct": 1, "order": 1})
    assert len(prepare(csv(log)(tmp_path))[0]) == len(log)
    with pytest.raises(ColdstartError, match="'Ann7@x.org' and 'ann7@x.org'"):
        prepare(csv(log.assign(student_id=[*map("ann{}@x.org".format, log.index[1:]), "Ann7@x.org"]))(tmp_path))


@pytest.mark.parametrize(
    ("module", "limit", "export", "message"),
    [
        (workbook, "MAX_CELLS", made.workbook({"Log": LOG}), "spans over 1 cells"),
        (workbook, "MAX_WORKBOOK_BYTES", made.workbook({"Log": LOG}), "the limit for a workbook"),
        (archives, "MAX_MEMBERS", made.archive({"a.csv": "", "b.csv": ""}), "over 1 files"),
        (archives, "MAX_UNPACKED_BYTES", made.archive({"a.csv": LOG.to_csv()}), "the limit for an archive"),
    ],
)
def test_a_workbook_or_archive_past_its_limit_is_refused_unread(module, limit, export, message, tmp_path, monkeypatch):
    monkeypatch.setattr(module, limit, 1)
    monkeypatch.setattr(workbook, "_open", None)
    with pytest.raises(ColdstartError, match=message):
        prepare(export(tmp_path))


def test_saved_models_never_meet_their_students_under_another_spelling(log, tmp_path):
    source = coldstart.run(log, tmp_path / "source", models="pfa")
    as_floats = csv(log.astype({"student_id": float}))(tmp_path)
    night = coldstart.run(as_floats, tmp_path / "floats", models_from=tmp_path / "source")
    pd.testing.assert_frame_equal(in_order(night.predictions), in_order(source.predictions))
    padded = log.assign(student_id=log["student_id"].map("{:05}".format))
    with pytest.raises(ColdstartError, match="300 student ids differ from those in"):
        coldstart.run(padded, tmp_path / "padded", models_from=tmp_path / "source")


@pytest.mark.parametrize("spelling", ["as it was", "canonical", "pruned"])
def test_a_version_1_run_keeps_the_folds_and_names_that_it_had(cli, tmp_path, spelling):
    """Its ids were written as 12.0, and its skills, in UTF-8, were read as Latin-1."""
    shutil.unpack_archive(ROOT / "tests/fixtures/version-1-spellings.zip", tmp_path)
    stored, log = coldstart.load(tmp_path / "run").predictions, tmp_path / "log.csv"
    if spelling == "canonical":
        write(log, log.read_text().replace(".0,", ","))
    if spelling == "pruned":
        cli("history", tmp_path / "run", "--prune-before", "2100-01-01")
    night = coldstart.run(log, tmp_path / "night", models_from=tmp_path / "run")
    pd.testing.assert_frame_equal(in_order(night.predictions), in_order(stored), atol=1e-9)
