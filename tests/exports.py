"""One small clean log, and that log as people export it. Each function writes an export, and returns its path."""

import gzip
import io
import itertools
import json
import lzma
import sqlite3
import unicodedata
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tests.helpers import write

SKILLS = ["Brüche", "équations", "linear graphs", "ratios"]


def clean_log():
    """Twelve students with twelve responses each, in three sittings. No item comes twice for a student."""
    rng = np.random.default_rng(0)
    student, place = (axis.ravel() for axis in np.indices((12, 12)))
    skill = rng.integers(4, size=student.size)
    seconds = 9 * 86_400 * student + 7200 * (place // 4) + 61 * place + 7
    return pd.DataFrame(
        {
            "student_id": student + 1,
            "item_id": 100 * (skill + 1) + place,
            "skill": np.array(SKILLS)[skill],
            "correct": rng.integers(2, size=student.size),
            "timestamp": pd.Timestamp("2024-01-05 09:00") + pd.to_timedelta(seconds, "s"),
            "order": place + 1,
        }
    )


LOG = clean_log()
BY_TIME = LOG.drop(columns="order")
LATE = LOG["order"] > 6
# Every four responses are a quiz, stamped with one time.
QUIZZES = BY_TIME.assign(timestamp=LOG.groupby(["student_id", (LOG["order"] - 1) // 4])["timestamp"].transform("min"))


def csv(frame, name="log.csv", encoding="utf-8", **options):
    return lambda folder: write(folder / name, frame.to_csv(index=False, **options).encode(encoding))


def text(content, name="log.csv"):
    return lambda folder: write(folder / name, content)


def parquet(frame, **options):
    def export(folder):
        pq.write_table(pa.Table.from_pandas(frame), folder / "log.parquet", **options)
        return folder / "log.parquet"

    return export


def several(*exports):
    def export(folder):
        for one in exports:
            one(folder / "logs")
        return folder / "logs"

    return export


def two_weeks(later):
    """`later` holds the second file's spelling of some columns."""
    return several(csv(LOG[~LATE], "week1.csv"), csv(LOG.assign(**later)[LATE], "week2.csv"))


def times(pattern, frame=BY_TIME):
    return csv(frame.assign(timestamp=frame["timestamp"].dt.strftime(pattern)))


def workbook(sheets, **options):
    def export(folder):
        with pd.ExcelWriter(folder / "book.xlsx") as writer:
            for name, frame in sheets.items():
                frame.to_excel(writer, sheet_name=name, index=False, **options)
        return folder / "book.xlsx"

    return export


def archive(members):
    def export(folder):
        with zipfile.ZipFile(folder / "download.zip", "w", zipfile.ZIP_DEFLATED) as packed:
            for name, content in members.items():
                packed.writestr(name, content(folder).read_bytes() if callable(content) else content)
        return folder / "download.zip"

    return export


def saved_by(method, name, **options):
    def export(folder):
        getattr(LOG, method)(folder / name, **options)
        return folder / name

    return export


def sqlite(folder):
    with sqlite3.connect(folder / "log.sqlite") as connection:
        LOG.to_sql("log", connection)
    return folder / "log.sqlite"


def records(frame=LOG):
    return json.loads(frame.to_json(orient="records", date_format="iso"))


def json_file(value, name="log.json"):
    return text(json.dumps(value), name)


def json_lines(values, name="log.jsonl"):
    return text("\n".join(map(json.dumps, values)), name)


def statements(frame=LOG, verb="answered"):
    return [
        {
            "id": f"statement-{row.Index}",
            "actor": {"account": {"homePage": "", "name": str(row.student_id)}},
            "verb": {"id": f"http://adlnet.gov/expapi/verbs/{verb}"},
            "object": {"id": str(row.item_id)},
            "context": {"contextActivities": {"parent": [{"id": row.skill}]}},
            "result": {"success": bool(row.correct)},
            "timestamp": row.timestamp.isoformat(),
        }
        for row in frame.itertuples()
    ]


def linked_statements():
    """Each answer gives the one before as its context."""
    linked = statements()
    for before, statement in itertools.pairwise(linked):
        statement["context"]["statement"] = {"objectType": "StatementRef", "id": before["id"]}
    return linked


def statements_with_a_total():
    parts = statements()
    total = parts[0] | {"id": "total", "object": {"id": parts[0]["context"]["contextActivities"]["parent"][0]["id"]}}
    total["context"] = {"contextActivities": {"parent": [{"id": "ratios"}]}}
    parts[0]["context"]["statement"] = {"objectType": "StatementRef", "id": "total"}
    return [total, *parts]


def open_edx_events():
    for row in LOG.itertuples():
        event = {"username": "u", "time": f"{row.timestamp.isoformat()}+00:00", "event_type": "problem_check"}
        event["context"] = {"user_id": row.student_id, "course_id": row.skill}
        yield event | {"event_source": "browser", "event": "input_1=choice_0"}
        for attempt, correct in ((1, row.correct), (2, 1))[: 2 - row.correct]:
            answer = {"problem_id": row.item_id, "attempts": attempt, "success": ("incorrect", "correct")[correct]}
            time = (row.timestamp + pd.Timedelta(seconds=attempt - 1)).isoformat()
            yield event | {"event_source": "server", "event": answer, "time": time}


def caliper_events():
    for row in LOG.itertuples():
        item = {"id": row.item_id, "type": "AssessmentItem", "learningObjectives": [{"id": row.skill}]}
        attempt = {"type": "Attempt", "assignee": str(row.student_id), "endedAtTime": f"{row.timestamp.isoformat()}Z"}
        event = {"type": "GradeEvent", "actor": {"id": "grader"}, "action": "Graded", "eventTime": "2025-01-01T00:00Z"}
        score = {"type": "Score", "maxScore": 5.0, "scoreGiven": 5.0 * row.correct}
        yield event | {"type": "AssessmentItemEvent", "action": "Completed", "object": item}
        yield event | {"object": attempt | {"assignable": item}, "generated": score}
        yield event | {"object": attempt | {"assignable": {"id": "quiz", "type": "Assessment"}}, "generated": score}


def datashop(right="CORRECT", wrong="INCORRECT", **changes):
    columns = {
        "Anon Student Id": LOG["student_id"],
        "Problem Name": LOG["item_id"],
        "Step Name": "",
        "Attempt At Step": 1,
        "Time": LOG["timestamp"],
        "Outcome": np.where(LOG["correct"], right, wrong),
        "Input": "5",
        "KC (Default)": LOG["skill"],
    }
    return pd.DataFrame(columns | changes)


def r_table(separator):
    """As R's write.table saves it: text in quotes, and row names that the header leaves out."""
    buffer = io.StringIO()
    LOG.astype({"timestamp": str}).set_axis(LOG.index + 1).to_csv(buffer, sep=separator, index_label=False, quoting=2)
    return text(buffer.getvalue(), "log.txt")


def in_new_york(pattern):
    return times(
        pattern, BY_TIME.assign(timestamp=LOG["timestamp"].dt.tz_localize("UTC").dt.tz_convert("America/New_York"))
    )


def serials():
    return ((LOG["timestamp"] - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)).round(8)


def decomposed(name):
    return unicodedata.normalize("NFD", name).replace(" ", "\u00a0")


def gzipped(content):
    return gzip.compress(content.encode())


def xz(frame):
    return text(lzma.compress(frame.to_csv(index=False).encode()), "log.csv.xz")
