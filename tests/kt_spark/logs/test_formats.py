"""Every real sample against a few independent lines of pandas."""

import ast
import json

import pandas as pd
import pytest

from kt_core.errors import ColdstartError
from tests.helpers import prepare, write

pytestmark = pytest.mark.usefixtures("spark")


@pytest.fixture
def samples(data):
    return data / "formats"


def text(path, **options):
    return pd.read_csv(path, dtype=str, **options)


def check(path, format, student, skills, correct, **settings):
    """The three series are in each student's order of practice."""
    responses, manifest = prepare(path, **settings)
    assert manifest["inputs"]["default"]["format"] == format
    expected = pd.DataFrame({"student": student, "skill": skills, "correct": correct.astype(int)}).dropna()
    expected["position"] = expected.groupby("student").cumcount() + 1
    expected = (
        expected.explode("skill")
        .assign(skill=lambda rows: rows["skill"].str.strip())
        .query("skill != ''")
        .drop_duplicates()
    )
    expected = expected.sort_values(["student", "position", "skill"])
    assert len(expected) and responses[list(expected)].to_numpy().tolist() == expected.to_numpy().tolist()
    return manifest


@pytest.mark.parametrize("name", ["repeated.csv", "collapsed.csv"])
def test_assistments2009(samples, name):
    path = samples / "assistments2009" / name
    log = text(path).dropna(subset="skill_name")
    log = log.assign(order=log["order_id"].astype(int), id=log["skill_id"].str.split("_").str[0].astype(int))
    log = log.sort_values(["order", "id"]).drop_duplicates("order")
    check(path, "assistments2009", log["user_id"], log["skill_name"], log["correct"])
    main = log[log["original"] == "1"]
    check(path, "assistments2009", main["user_id"], main["skill_name"], main["correct"], scaffolding="drop")


def test_assistments2009_in_its_collapsed_form_has_one_skill(tmp_path):
    log = write(
        tmp_path / "log.csv",
        "order_id,user_id,problem_id,correct,skill_id,skill_name\n1,2,3,1,4_5,é\n",
    )
    assert prepare(log)[0]["skill"].tolist() == ["é"]
    with pytest.raises(ColdstartError, match="names only the first"):
        prepare(log, multi_skill="each")
    assert prepare(log, multi_skill="each", columns={"skill": "skill_id"}, skill_separator="_")[0][
        "skill"
    ].tolist() == ["4", "5"]


def test_assistments2015(samples):
    path = samples / "assistments2015/main_problems.csv"
    log = pd.read_csv(path).query("correct in (0, 1)").sort_values("log_id")
    check(path, "assistments2015", log["user_id"].astype(str), log["sequence_id"].astype(str), log["correct"])


def test_assistments_2012_and_2017_from_their_column_lists(tmp_path):
    header = "problem_log_id,skill,problem_id,user_id,start_time,end_time,original,correct,skill_id\n"
    rows = "9,Area,1,7,2012-09-28 15:11:27,,1,1.0,3\n"
    rows += "8,Area,2,7,2012-09-28 15:12:00,,1,0.0,3\n7,Area,3,7,2012-09-28 15:13:00,,1,0.25,3\n"
    check(write(tmp_path / "2012.csv", header + rows), "assistments2012", ["7"] * 2, ["Area"] * 2, pd.Series([1, 0]))
    header = "studentId,action_num,skill,problemId,startTime,correct,original,attemptCount\n"
    rows = "8,1,area,5,1096470301,0,1,1\n8,2,area,5,1096470301,1,1,2\n"
    rows += "8,3,noskill,6,1096470390,1,1,1\n8,4,area,7,1096470400,1,0,1\n"
    check(write(tmp_path / "2017.csv", header + rows), "assistments2017", ["8"] * 2, ["area"] * 2, pd.Series([0, 1]))


@pytest.mark.parametrize("name", ["algebra_train.txt", "algebra_2005_2006_master.txt"])
def test_kdd_cup(samples, name):
    path = samples / "kddcup2010" / name
    log = text(path, sep="\t").sort_values("First Transaction Time", kind="stable")
    check(path, "kddcup2010", log["Anon Student Id"], log["KC(Default)"].str.split("~~"), log["Correct First Attempt"])


def test_cognitive_tutor(samples):
    path = samples / "cognitive_tutor/ct.csv"
    log = pd.read_csv(path).sort_values("Row").drop_duplicates(["Anon Student Id", "Row"])
    check(
        path,
        "cognitive_tutor",
        log["Anon Student Id"],
        log["KC(Default)"].str.split("~~"),
        log["Correct First Attempt"],
    )


@pytest.mark.parametrize(
    ("name", "model", "settings"),
    [("ds96", "Default", {}), ("ds76", "Textbook", {"skill_model": "Textbook", "day_first": False})],
)
def test_datashop(samples, name, model, settings):
    path = samples / f"datashop_step/{name}_student_step.txt"
    log = text(path, sep="\t")
    log = log.loc[pd.to_datetime(log["First Transaction Time"]).sort_values(kind="stable").index]
    check(
        path,
        "datashop_step",
        log["Anon Student Id"],
        log[f"KC ({model})"].str.split("~~"),
        log["First Attempt"] == "correct",
        **settings,
    )
    path = samples / f"datashop_transaction/{name}_tx.txt"
    log = text(path, sep="\t").query("`Attempt At Step` == '1'").sort_values("Time", kind="stable")
    skills = log.filter(regex=rf"^KC \({model}\)").apply(lambda row: list(row.dropna()) or None, axis=1)
    check(path, "datashop_transaction", log["Anon Student Id"], skills, log["Outcome"] == "CORRECT", **settings)


def test_ednet(samples):
    folder = samples / "ednet_kt1"
    log = (
        pd.read_csv(folder / "u1.csv")
        .merge(text(folder / "questions.csv"), how="left")
        .sort_values("timestamp", kind="stable")
    )
    for path in (folder, folder / "u1.csv"):
        check(
            path,
            "ednet_kt1",
            "u1",
            log["tags"].where(log["tags"] != "-1").str.split(";"),
            log["user_answer"] == log["correct_answer"],
        )


def test_eedi(samples, tmp_path):
    folder = samples / "eedi"
    log = text(folder / "test_private_task_4.csv").merge(text(folder / "question_metadata_task_3_4.csv"), how="left")
    parent = pd.read_csv(folder / "subject_metadata.csv").set_index("SubjectId")["ParentId"]
    leaves = log["SubjectId"].map(
        lambda ids: [str(i) for i in ast.literal_eval(ids) if i not in set(parent[ast.literal_eval(ids)])]
    )
    check(folder, "eedi", log["UserId"], leaves, log["IsCorrect"], columns={"order": "@row"})
    times = pd.DataFrame(
        {
            "AnswerId": log["AnswerId"] + ".0",
            "DateAnswered": pd.Timestamp("2020-01-01") - pd.to_timedelta(log.index, "min"),
        }
    )
    times.to_csv(tmp_path / "times.csv", index=False)
    check(
        folder,
        "eedi",
        log["UserId"][::-1],
        leaves[::-1],
        log["IsCorrect"][::-1],
        side_tables={"answers": str(tmp_path / "times.csv")},
    )


def test_riiid(samples, tmp_path):
    path = samples / "riiid/train_one_student_joined.csv"
    whole = pd.read_csv(path)
    log = whole.query("content_type_id == 0").sort_values("timestamp", kind="stable")
    whole.drop(columns="tags").to_csv(tmp_path / "train.csv", index=False)
    log.rename(columns={"content_id": "question_id"})[["question_id", "tags"]].to_csv(
        tmp_path / "questions.csv", index=False
    )
    for source in (path, tmp_path / "train.csv"):
        manifest = check(
            source, "riiid", log["user_id"].astype(str), log["tags"].str.split(), log["answered_correctly"]
        )
        assert manifest["rows"]["dropped"] == {"lecture": len(whole) - len(log)}


def stanzas(path, *names):
    lines = [line.split(",") for line in path.read_text().split()]
    return pd.DataFrame({name: lines[i :: len(names)] for i, name in enumerate(names)})


def test_sequence_files(samples):
    folder = samples / "sequences"
    log = stanzas(folder / "akt_three_line.csv", "head", "skill", "y").explode(["skill", "y"], ignore_index=True)
    check(folder / "akt_three_line.csv", "akt", log["head"].str[1], log["skill"], log["y"])
    log = stanzas(folder / "pykt_six_line.txt", "head", "item", "skill", "y", "_", "__").explode(
        ["skill", "y"], ignore_index=True
    )
    check(folder / "pykt_six_line.txt", "pykt_lines", log["head"].str[0], log["skill"].str.split("_"), log["y"])
    log = (
        text(folder / "pykt_assist2015_test.csv")
        .set_index("uid")
        .map(lambda cell: cell.split(","))
        .explode(["concepts", "responses"])
        .reset_index()
    )
    check(folder / "pykt_assist2015_test.csv", "pykt", log["uid"], log["concepts"], log["responses"])
    log = stanzas(folder / "dkvmn_three_line.csv", "length", "skill", "y").explode(["skill", "y"]).reset_index()
    students = "sequences/dkvmn_three_line.csv#" + (log["index"] + 1).astype(str)
    check(folder / "dkvmn_three_line.csv", "dkvmn", students, log["skill"], log["y"], copied_answers="keep")


def test_akt_merges_a_response_written_once_per_skill(samples):
    path = samples / "sequences/akt_four_line.csv"
    log = stanzas(path, "head", "item", "skill", "y").explode(["item", "skill", "y"], ignore_index=True)
    log["student"] = log["head"].str[1]
    log["run"] = (log[["student", "item"]] != log[["student", "item"]].shift()).any(axis=1).cumsum()
    log["attempt"] = log.groupby(["run", "skill"]).cumcount()
    merged = log.groupby(["run", "attempt"]).agg({"student": "first", "skill": list, "y": "first"})
    check(path, "akt", merged["student"], merged["skill"], merged["y"])


def test_copies_of_a_dkvmn_student_share_a_fold(tmp_path):
    students = [f"2\n{k},{k + 1}\n0,1\n" for k in range(30)]
    write(tmp_path / "train1.csv", "".join(students))
    write(tmp_path / "train2.csv", "".join(students[::-1]))
    firsts = prepare(tmp_path)[0].query("position == 1").groupby("skill")
    assert firsts.size().eq(2).all() and firsts["fold"].nunique().eq(1).all()


def test_xapi_counts_each_answer_once(samples, tmp_path):
    folder = samples / "xapi"
    loaded = [json.loads(path.read_text()) for path in sorted(folder.iterdir())]
    statements = pd.json_normalize([one for some in loaded for one in (some if isinstance(some, list) else [some])])
    answers = statements[statements["result.success"].notna() & (statements["object.objectType"] == "Activity")]
    answers = answers.sort_values("timestamp", kind="stable").drop_duplicates(["actor.account.name", "object.id"])
    students = answers["actor.account.homePage"] + "#" + answers["actor.account.name"]
    check(folder, "xapi", students, answers["object.id"], answers["result.success"], columns={"skill": "object.id"})
    voiding = {
        "actor": {"mbox": "mailto:admin@example.com"},
        "verb": {"id": "http://adlnet.gov/expapi/verbs/voided"},
        "timestamp": "2024-01-01",
    }
    write(
        tmp_path / "void.jsonl",
        json.dumps(voiding | {"object": {"objectType": "StatementRef", "id": loaded[-1]["id"]}}),
    )
    assert prepare(folder, tmp_path, columns={"skill": "parent"})[1]["rows"]["dropped"]["voided"] == 1


def test_open_edx(samples):
    events = pd.json_normalize(list(map(json.loads, (samples / "openedx_tracking/tracking.log").open())))
    answers = events.query("event_type == 'problem_check' and event_source == 'server'").sort_values("time")
    answers = answers.drop_duplicates(["username", "event.problem_id"])
    students, correct = answers["context.user_id"].astype(int).astype(str), answers["event.success"] == "correct"
    check(
        samples / "openedx_tracking",
        "openedx",
        students,
        answers["context.course_id"],
        correct,
        columns={"skill": "course"},
    )


def test_caliper(samples):
    graded = json.loads((samples / "caliper/caliperEventGradeGradedItem.json").read_text())["object"]
    student, skill = [graded["assignee"]["id"]], [graded["assignable"]["isPartOf"]["id"]]
    manifest = check(samples / "caliper", "caliper", student, skill, pd.Series([1]), columns={"skill": "assessment"})
    assert manifest["rows"] == {"read": 10, "kept": 1, "dropped": {"not_an_answer": 7, "summary_statement": 2}}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("kddcup2010/algebra_2005_2006_test.txt", "all its rows are dropped.*blank_outcome"),
        ("datashop_step/ds76_student_step.txt", "48 skill models.*skill_model"),
        ("eedi", "no timestamp without its answers table"),
        ("riiid/test_group.csv", "no column for correct .'answered_correctly'"),
        ("sequences/dkvmn_three_line.csv", "nearly always copy the one before"),
        ("xapi", "no field for the skill"),
    ],
)
def test_a_sample_that_lacks_something_says_what(samples, name, message):
    with pytest.raises(ColdstartError, match=message):
        prepare(samples / name)


def test_a_log_of_every_attempt_is_noticed(data):
    path = data / "logs/assistments2017.csv.gz"
    log = pd.read_csv(path).query("skill != 'noskill'").sort_values(["student_id", "order"])
    manifest = prepare(path)[1]
    assert manifest["rows"]["kept"] == (log["item_id"] != log.groupby("student_id")["item_id"].shift()).sum()
    assert "only first attempts are kept" in manifest["systems"]["default"]["notes"][0]
