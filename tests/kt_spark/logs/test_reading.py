"""Files as people save them, and what each rule does."""

import csv
import gzip
import io
import json
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kt_core.errors import ColdstartError
from kt_core.hashing import hash_text
from kt_spark.engine.distributed import Engine
from kt_spark.logs import pieces
from kt_spark.logs.files import json_records
from kt_spark.logs.values.times import Clock, parse_times
from tests.helpers import HEADER, prepare, write

pytestmark = pytest.mark.usefixtures("spark")

CLEAN = HEADER + 'ann,i1,"a,b",1,10\nann,i2,c,0,9\nbob,i1,"a,b",0,1\nann,i3,"a,b",0,11\n'
IDS = ["007", "7", "NA", "null", "C++", "10^n (a)", "a,b", 'say "hi"', "é", "1.10", "back\\", "a|b", "two\nlines"]


def test_order_is_numeric_and_opportunities_count_per_skill(tmp_path):
    responses, _ = prepare(write(tmp_path / "log.csv", CLEAN))
    assert responses[["response_id", "position", "skill", "opportunity", "correct"]].to_numpy().tolist() == [
        ["ann|9|i2", 1, "c", 1, 0],
        ["ann|10|i1", 2, "a,b", 1, 1],
        ["ann|11|i3", 3, "a,b", 2, 0],
        ["bob|1|i1", 1, "a,b", 1, 0],
    ]


def test_the_hash_behind_folds_is_fnv_then_splitmix():
    """Saved models rely on it, so this must keep passing unchanged."""

    def plain(text, seed):
        state = 0xCBF29CE484222325
        for byte in text.encode():
            state = (state ^ byte) * 0x100000001B3 % 2**64
        state = (state * 0x9E3779B97F4A7C15 + seed) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    for values in (pa.array(IDS), pa.array(["x", *IDS])[1:], pa.array(IDS).dictionary_encode()):
        assert hash_text(values, 7).tolist() == [plain(text, 7) for text in IDS]


def test_a_student_keeps_their_fold_as_the_log_grows(log, finished, tmp_path):
    log[:2000].to_parquet(tmp_path / "part.parquet")
    folds = [
        rows.groupby("student")["fold"].agg(set) for rows in (prepare(tmp_path / "part.parquet")[0], finished.responses)
    ]
    assert folds[0].equals(folds[1][folds[0].index])
    assert folds[1].map(len).eq(1).all() and folds[1].map(min).value_counts().between(40, 80).all()


SAVED = {
    "semicolons.csv": CLEAN.replace('"a,b"', "X").replace(",", ";").replace("X", "a,b"),
    "tabs.txt": CLEAN.replace('"a,b"', "X").replace(",", "\t").replace("X", "a,b"),
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac.csv": CLEAN.replace("\n", "\r"),
    "header.csv": CLEAN.replace(HEADER, " Student ID ,ITEM_ID,Skill,Correct , Order\n"),
    "title.csv": "Export, term 1\n,,,,\n\n" + CLEAN.replace("\nbob", "\n\n,,,,\n  \nbob") + "\n\n",
    "words.csv": CLEAN.replace(",1,10", ",TRUE,10.0").replace(",0,9", ", incorrect ,9").replace(",0,1\n", ",0.0,1\n"),
    "spare separators.csv": HEADER + CLEAN.removeprefix(HEADER).replace("\n", ",\n"),
    "spaces.csv": CLEAN.replace(",", ", ").replace('"a, b"', '"a,b"'),
    "_odd [1] é: 100%.csv.gz": gzip.compress(CLEAN.encode()),
    "unused bytes.csv": CLEAN.replace("\n", ",é\n").encode("latin-1"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_saved_equals_the_clean_one(name, tmp_path):
    pd.testing.assert_frame_equal(
        prepare(write(tmp_path / name, SAVED[name]))[0], prepare(write(tmp_path / "clean.csv", CLEAN))[0]
    )


def as_text(rows, columns, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([columns, *([row[name] for name in columns] for row in rows)])
    return text.getvalue()


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.sampled_from(IDS[:3]), st.sampled_from(IDS), st.sampled_from(IDS), st.integers(0, 1)),
        min_size=1,
        max_size=25,
    ),
    st.randoms(use_true_random=False),
)
def test_splitting_separator_format_and_row_order_never_change_the_responses(drawn, random):
    columns = ["student_id", "item_id", "skill", "correct", "order"]
    rows = [dict(zip(columns, (*row, 3 * i), strict=True)) for i, row in enumerate(drawn)]
    expected = pd.DataFrame(rows).sort_values(["student_id", "order"], ignore_index=True)
    expected["opportunity"] = expected.groupby(["student_id", "skill"]).cumcount() + 1
    random.shuffle(rows)
    with tempfile.TemporaryDirectory() as folder:
        n_files = random.randint(1, min(4, len(rows)))
        for k in range(n_files):
            random.shuffle(columns)
            part, kind = rows[k::n_files], random.choice([",", ";", "\t", "jsonl", "parquet"])
            if kind == "parquet":
                pd.DataFrame(part)[columns].to_parquet(Path(folder, f"{k}.parquet"))
            else:
                write(
                    Path(folder, f"{k}.txt"),
                    "\n".join(map(json.dumps, part)) if kind == "jsonl" else as_text(part, columns, kind),
                )
        responses, _ = prepare(folder, copied_answers="keep", ids="exact", missing_values=[], skill_separator="~~")
    found = responses[["student", "item", "skill", "correct", "opportunity"]].to_numpy().tolist()
    assert found == expected.drop(columns="order").to_numpy().tolist()


@pytest.mark.parametrize(
    "text",
    [
        "2024-03-25 14:05:09",
        "2024-03-25T14:05:09.000Z",
        "2024-03-25T15:05:09+01:00",
        "2024-03-25 09:05:09 -0500",
        "2024/03/25 14:05:09 UTC",
        "3/25/2024 2:05:09 PM",
        "25.03.2024 14:05:09",
        "25-Mar-24 14:05:09",
        "March 25, 2024 at 2:05:09 pm",
        "Mon Mar 25 14:05:09 2024",
        "Mon, 25 Mar 2024 15:05:09 +0100",
        "20240325140509",
        "1711375509",
        "1711375509.0",
        "1711375509000",
        "1711375509000000000",
    ],
)
def test_spellings_of_a_time(text):
    expected = datetime(2024, 3, 25, 14, 5, 9, tzinfo=UTC).timestamp() * 1e6
    for others in ([], ["1 Jan 2020", None, "5"]):
        assert parse_times(pa.array([text, *others]), Clock())[0][0].as_py() == expected


@pytest.mark.parametrize(
    "text", ["18:05.0", "14:05", "March 2024", "soon", "2024-02-30", "2024-03-25 25:00", "50000000000"]
)
def test_what_is_not_a_whole_time_is_not_guessed(text):
    assert parse_times(pa.array([text]), Clock())[0].null_count == 1


def test_a_zone_applies_only_to_times_that_name_none():
    times = parse_times(pa.array(["7/1/2024 8:00", "2024-07-01T12:00Z"]), Clock("America/New_York"))[0]
    assert times[0] == times[1]


def test_day_and_month_are_settled_by_the_data_or_the_user(tmp_path):
    text = "student_id,skill,correct,timestamp\ns,a,1,01/02/2024\ns,a,0,02/01/2024\n"
    with pytest.raises(ColdstartError, match="row 2.*day or its month first.*day_first"):
        prepare(write(tmp_path / "log.csv", text))
    assert prepare(tmp_path / "log.csv", day_first=False)[0]["correct"].tolist() == [1, 0]
    write(tmp_path / "more.csv", "student_id,skill,correct,timestamp\nt,a,1,13/01/2024\n")
    assert prepare(tmp_path)[0]["correct"].tolist() == [0, 1, 1]


def test_dates_only_and_no_items_lose_no_row_and_keep_file_order(tmp_path):
    answers = np.random.default_rng(0).integers(2, size=60).tolist()
    for number in (2, 10):
        rows = "".join(f"s,a,{y},2024-01-05\n" for y in answers[30 * (number == 10) :][:30])
        write(tmp_path / f"day{number}.csv", "student_id,skill,correct,timestamp\n" + rows)
    responses, manifest = prepare(tmp_path)
    assert responses["correct"].tolist() == answers and responses["response_id"].is_unique
    assert manifest["systems"]["default"]["kept_with"]["ties"] == 59


def test_response_ids_hold_when_a_late_event_shifts_positions(tmp_path):
    early, late = (prepare(write(tmp_path / "log.csv", text))[0] for text in (CLEAN, CLEAN + "ann,i9,c,1,2\n"))
    joined = early.merge(late, on="response_id").query("student_x == 'ann'")
    assert len(joined) == 3 and (joined["position_y"] == joined["position_x"] + 1).all()


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("each", [(1, "a", 1), (1, "b", 1), (2, "a", 2), (2, "b", 2)]),
        ("first", [(1, "b", 1), (2, "a", 1)]),
        ("joint", [(1, "a~~b", 1), (2, "a~~b", 2)]),
    ],
)
def test_several_skills_whatever_the_layout(rule, expected, tmp_path):
    log = write(tmp_path / "log.csv", HEADER + "s,i,b ~~ a~~b,1,1\ns,j,a,0,2\ns,j,b,0,2\ns,j,a,0,2\n")
    responses, manifest = prepare(log, multi_skill=rule)
    assert list(responses[["position", "skill", "opportunity"]].itertuples(index=False)) == expected
    assert manifest["rows"]["dropped"] == {"merged": 1, "duplicate": 1}


@pytest.mark.parametrize(
    ("options", "answers", "dropped"),
    [
        ({"partial_credit": "drop"}, [0, 1, 0], {"partial_credit": 1, "blank_outcome": 1}),
        ({"partial_credit": 0.5, "hints": "drop"}, [1, 1, 0], {"hint": 1, "blank_outcome": 1}),
        ({"partial_credit": "wrong", "blank_outcomes": "wrong", "retries": "first"}, [0, 0, 0, 0], {"retry": 1}),
        ({"partial_credit": "wrong", "retries": "first_ever"}, [0, 0], {"retry": 2, "blank_outcome": 1}),
    ],
)
def test_rules(options, answers, dropped, tmp_path):
    rows = "s,i,a,0.5,1\ns,j,a,hint,2\ns,j,a,1,3\ns,k,a,,4\ns,i,a,0,5\ns,l,,1,6\ns,m,noskill,1,7\n"
    responses, manifest = prepare(write(tmp_path / "log.csv", HEADER + rows), **options)
    assert responses["correct"].tolist() == answers
    assert manifest["rows"]["dropped"] == dropped | {"no_skill": 1, "placeholder_skill": 1}


BAD = {
    "an outcome": (CLEAN + "ann,i4,c,maybe,12\n", "log.csv, row 6: column 'correct'.*'maybe'.*quarantine"),
    "partial credit": (CLEAN + "\nann,i4,c,0.5,12\n", "row 7.*'0.5'.*partial_credit"),
    "an order": (CLEAN + "ann,i4,c,1,1.234\n", "row 6: column 'order'.*'1.234'"),
    "no student": (CLEAN + " ,i4,c,1,12\n", "row 6: column 'student_id'"),
    "a short row": (CLEAN.replace("ann,i2,c,0,9", "ann,c,0,9"), "row 3: 4 fields where the header has 5"),
    "a bad value after a blank row": (CLEAN + "  \nann,i4,c,2,12\n", "row 7: column 'correct'"),
    "two outcomes": (CLEAN + "bob,i1,c,1,1\n", "row 4.*outcomes differ.*columns.response"),
    "an open quote": ('student_id,correct,order,skill\ns,1,1,"a\ns,1,2,b\ns,0,3,b\n', "line 2: a quote is not closed"),
    "a column": (CLEAN.replace("student_id", "who"), "no column for student.*columns.student=NAME.*'who'"),
    "a column twice": (CLEAN.replace("item_id", "Skill"), "2 columns called"),
    "bytes": (CLEAN.replace("bob", "bób").encode("latin-1"), "row 4, column 'student_id'.*not UTF-8.*encoding"),
    "utf-16 with no mark": (CLEAN.encode("utf-16-le"), "not UTF-8.*encoding"),
    "empty": ("", "is empty"),
    "header only": (HEADER, "header but no rows"),
    "header with no line end": (HEADER.strip(), "header but no rows"),
    "nothing kept": (HEADER + "s,i,,1,1\n", "all its rows are dropped .1 no_skill"),
    "a long field": (CLEAN + f"ann,{'x' * 40_000},c,1,12\n", "row 6.*over 32,768 bytes"),
    "a long row": (CLEAN + f"ann,{'x' * 20_000_000},c,1,12\n", "over 8 MB"),
    "many skills": (CLEAN + f"ann,i4,{'~~'.join(map(str, range(101)))},1,12\n", "over 100 skills"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_says_what_where_and_what_to_do(case, tmp_path):
    content, message = BAD[case]
    with pytest.raises(ColdstartError, match=message):
        prepare(write(tmp_path / "log.csv", content))


def test_a_truncated_gzip_is_refused_wherever_it_ends(log_file, tmp_path):
    whole = gzip.compress(log_file.read_bytes())
    for size in (20, len(whole) * 9 // 10, len(whole) - 4):
        with pytest.raises(ColdstartError, match="log.csv.gz.*truncated"):
            prepare(write(tmp_path / "log.csv.gz", whole[:size]))


def test_too_long_a_history_is_refused(tmp_path):
    pd.DataFrame({"student_id": "s", "skill": "a", "correct": 1, "order": range(1_000_001)}).to_parquet(
        tmp_path / "log.parquet"
    )
    with pytest.raises(ColdstartError, match="over 1,000,000 responses"):
        prepare(tmp_path / "log.parquet")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_stated_encoding_and_other_column_names(encoding, tmp_path):
    log = write(tmp_path / "log.csv", CLEAN.replace("student_id", "élève").replace("bob", "bób").encode(encoding))
    assert set(prepare(log, encoding=encoding, columns={"student": "élève"})[0]["student"]) == {"ann", "bób"}


def test_quarantine_sets_bad_rows_aside_up_to_a_share(tmp_path):
    log = write(tmp_path / "log.csv", CLEAN + "ann,i4,c,maybe,12\nshort\nbob,i1,c,1,1\n")
    with pytest.raises(ColdstartError, match="4 of 7.*max_bad_share"):
        prepare(log, on_bad_rows="quarantine")
    responses, manifest = prepare(log, out=tmp_path / "run", on_bad_rows="quarantine", max_bad_share=0.6)
    assert len(responses) == 3 and manifest["rows"]["dropped"] == {"bad_row": 4}
    assert sorted(pd.read_parquet(tmp_path / "run/quarantine")["row"]) == [4, 6, 7, 8]


def test_files_of_one_system_must_agree(tmp_path):
    write(tmp_path / "1.csv", "student_id,skill,correct,order\ns,a,1,1\n")
    write(tmp_path / "2.csv", CLEAN)
    with pytest.raises(ColdstartError, match="2.csv reads as.*NAME=LOG"):
        prepare(tmp_path)


def test_systems_from_names_columns_and_folders_agree(tmp_path):
    named = prepare(f"x={write(tmp_path / 'x.csv', CLEAN)}", f"y={tmp_path / 'x.csv'}")[0]
    assert len(named) == 8 and named["opportunity"].max() == 2
    frame = pd.read_csv(tmp_path / "x.csv")
    pd.concat([frame.assign(tutor="x"), frame.assign(tutor="y")]).to_parquet(
        tmp_path / "both", partition_cols=["tutor"]
    )
    pd.testing.assert_frame_equal(prepare(tmp_path / "both", columns={"system": "tutor"})[0], named)
    pd.testing.assert_frame_equal(prepare(f"x={tmp_path}/x*.csv", f"y={(tmp_path / 'x.csv').as_uri()}")[0], named)


def test_a_table_or_query_of_the_catalog(tmp_path):
    from pyspark.sql import SparkSession

    log = write(tmp_path / "log.csv", CLEAN)
    SparkSession.builder.getOrCreate().read.csv(str(log), header=True, inferSchema=True).createOrReplaceTempView(
        "answers"
    )
    pd.testing.assert_frame_equal(prepare("table:answers")[0], prepare(log)[0])
    assert prepare("sql:SELECT * FROM answers WHERE student_id = 'bob'")[0]["student"].tolist() == ["bob"]
    with pytest.raises(ColdstartError, match="Spark cannot read"):
        prepare("sql:DROP VIEW answers")


def test_inspect(cli, tmp_path):
    printed = cli("inspect", write(tmp_path / "log.csv", CLEAN + "bob,i1,c,1,2\nbob,i2,,1,3\n"))
    for expected in (
        "Format: plain",
        "student = student_id",
        "5 responses, 2 students, 3 items, 2 skills",
        "Retries: 20.0%",
        "dropped: no_skill",
        "third opportunity (2)",
        "too few students",
    ):
        assert expected in printed
    assert json.loads(cli("inspect", tmp_path / "log.csv", "--json"))["systems"]["default"]["attrition"][:3] == [
        4,
        1,
        0,
    ]


def test_a_duplicate_row_does_not_split_a_response_whose_rows_are_numbered_apart(tmp_path):
    rows = "s,i,a,1,1,100\ns,i,a,1,1,100\ns,i,b,1,2,100\ns,j,a,0,3,200\ns,j,a,1,4,200\n"
    responses, _ = prepare(write(tmp_path / "log.csv", HEADER.replace("\n", ",timestamp\n") + rows))
    assert responses["position"].tolist() == [1, 1, 2, 3]


@pytest.mark.parametrize(
    ("date", "message"), [("20240501", "no responses"), ("45413", "no responses"), ("900", "no date")]
)
def test_a_small_number_cannot_pass_until(date, message, tmp_path):
    with pytest.raises(ColdstartError, match=message):
        prepare(write(tmp_path / "log.csv", f"student_id,skill,correct,timestamp\ns,a,1,{date}\n"), until="2024-04-01")


def test_a_system_with_nothing_before_until_is_counted(tmp_path):
    header = "student_id,skill,correct,timestamp\n"
    logs = [f"{year}={write(tmp_path / f'{year}.csv', f'{header}s,a,1,{year}-01-01')}" for year in (2020, 2030)]
    assert prepare(*logs, until="2024-04-01")[1]["systems"]["2030"]["rows"]["dropped"] == {"after_until": 1}


def equal_whole_and_in_parts(path, is_cut, options):
    whole, manifest = prepare(path, out=path.parent / "whole", **options)
    spy = mock.patch.object(Engine, "balanced_bundles", autospec=True, side_effect=Engine.balanced_bundles)
    with mock.patch.object(pieces, "BYTES_PER_PIECE", 10_000), spy as bundled:
        cut, own = prepare(path, out=path.parent / "cut", **options)
    assert (len(bundled.call_args.args[1]) > 5) == is_cut
    pd.testing.assert_frame_equal(cut, whole)
    assert own["rows"] == manifest["rows"]
    return own["rows"]


@pytest.mark.parametrize("save", [pd.DataFrame.to_csv, pd.DataFrame.to_feather])
def test_a_large_file_that_is_only_named_parquet_is_read_once(log, tmp_path, save):
    save(log.replace({"skill": {"skill 1": "two\nlines"}}), tmp_path / "log.parquet")
    assert equal_whole_and_in_parts(tmp_path / "log.parquet", True, {})["read"] == len(log)


@pytest.mark.parametrize(
    ("ending", "skill", "encoding", "is_cut"),
    [
        ("\n", "a,b", "utf-8", True),
        ("\r\n", 'é "b"', "utf-8-sig", True),
        ("\n", "two\nlines", "utf-8", False),
        ("\n", "a", "utf-16", False),
        ("\r", "a", "utf-8", False),
    ],
)
def test_a_large_csv_read_in_parts_equals_it_read_whole(log, tmp_path, ending, skill, encoding, is_cut):
    rows = log[:3000].replace({"skill": {"skill 1": skill}}).drop(columns=["timestamp", "order"])
    lines = rows.to_csv(index=False, lineterminator="\0", quoting=csv.QUOTE_NONNUMERIC).split("\0")
    lines[2500:2500] = ["", "1,2", '1,2,"c",maybe,"s"']
    path = write(tmp_path / "log.csv", ending.join(["An export", *lines]).encode(encoding))
    options = {"on_bad_rows": "quarantine", "columns": {"order": "@row"}, "encoding": encoding.removesuffix("-sig")}
    account = equal_whole_and_in_parts(path, is_cut, options)
    assert account == {"read": 3003, "kept": 3000, "dropped": {"bad_row": 2, "blank_row": 1}}
    assert sorted(pd.read_parquet(tmp_path / "cut/quarantine")["row"]) == [2503, 2504]


@pytest.mark.parametrize(
    ("odd_line", "is_cut"),
    [("", True), ('{"statements": [{}, {}]}', False), (" [{}, {}]", False)],
    ids=["blank", "page", "list"],
)
def test_large_json_lines_read_in_parts_equal_them_read_whole(log, tmp_path, odd_line, is_cut):
    rows = log[:3000].replace({"skill": {"skill 1": 'é "b'}}).drop(columns=["timestamp", "order"])
    rows.loc[1000:, "item_id"] = None  # Later parts lack a key.
    lines = [json.dumps(row.dropna().to_dict(), ensure_ascii=False) for _, row in rows.iterrows()]
    lines[2500:2500] = ['{"student_id": 1} and more', "{", odd_line]
    path = write(tmp_path / "log.jsonl", "\r\n".join(["", *lines]).encode("utf-8-sig"))
    options = {"on_bad_rows": "quarantine", "columns": {"order": "@row"}}
    account = equal_whole_and_in_parts(path, is_cut, options)
    assert account["kept"] == 3000
    assert sorted(pd.read_parquet(tmp_path / "cut/quarantine")["row"]) == [2502, 2503]


def test_a_json_document_past_the_limit_is_refused_but_json_lines_are_not(log, tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "MAX_DOCUMENT_CHARACTERS", 5000)
    for name, options in {"flat": {}, "indented": {"indent": 1}, "lines": {"lines": True}}.items():
        log[:200].to_json(tmp_path / name, orient="records", date_format="iso", **options)
    for name in ("flat", "indented"):
        with pytest.raises(ColdstartError, match="over 5,000 characters.*JSON Lines"):
            prepare(tmp_path / name)
    assert len(prepare(tmp_path / "lines")[0]) == 200


def test_json_in_another_encoding_is_explained(tmp_path):
    path = write(tmp_path / "log.jsonl", '{"student_id": 1, "skill": "é", "correct": 1, "order": 1}'.encode("cp1252"))
    with pytest.raises(ColdstartError, match="Set encoding"):
        prepare(path)
    assert prepare(path, encoding="cp1252")[0]["skill"].tolist() == ["é"]
