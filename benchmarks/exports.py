"""A simulated log, written as each container and each recognised format would hold it."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd

# Takes the log and an empty folder, writes there, and returns the settings that reading it needs.
Export = Callable[[pd.DataFrame, Path], dict[str, Any] | None]


def _coded(log: pd.DataFrame) -> pd.DataFrame:
    """With the columns that the formats draw on."""
    time = log["timestamp"].dt.tz_localize(None)
    return log.assign(
        row=range(1, len(log) + 1),
        skill_id=pd.factorize(log["skill"])[0] + 1,
        time=time,
        seconds=time.astype("datetime64[s]").astype("int64"),
        ms=time.astype("datetime64[ms]").astype("int64"),
        outcome=log["correct"].map({0: "incorrect", 1: "correct"}),
        zero=0,
        one=1,
    )


def _write(log: pd.DataFrame, path: Path, columns: str) -> None:
    """`columns` lists `name in the file=column of _coded`, by commas."""
    pairs = (pair.strip().split("=") for pair in columns.split(","))
    pd.DataFrame({name: log[ours] for name, ours in pairs}).to_csv(
        path, sep="\t" if path.suffix == ".txt" else ",", index=False
    )


def _table(columns: str, name: str = "log.csv", **side_tables: str) -> Export:
    def export(log: pd.DataFrame, folder: Path) -> None:
        log = _coded(log)
        _write(log, folder / name, columns)
        for table, own in side_tables.items():
            key = own.partition(",")[0].partition("=")[2]
            _write(log.drop_duplicates(key), folder / f"{table}.csv", own)

    return export


def _histories(lines: Callable[[str, dict[str, str], int], Iterable[str]], header: str = "") -> Export:
    def export(log: pd.DataFrame, folder: Path) -> None:
        text = _coded(log)[["item_id", "skill_id", "correct", "ms", "zero"]].astype(str)
        by_student = text.groupby(log["student_id"].astype(str), sort=False)
        joined, sizes = by_student.agg(",".join).to_dict("index"), by_student.size()
        body = (line for student, lists in joined.items() for line in lines(student, lists, sizes[student]))
        (folder / "log.csv").write_text(header + "\n".join(body) + "\n")

    return export


def _xapi(log: pd.DataFrame, folder: Path) -> dict[str, Any]:
    with open(folder / "log.jsonl", "w") as file:
        for row in _coded(log).assign(when=log["timestamp"].astype(str)).itertuples():
            statement = {
                "id": f"statement-{row.row}",
                "actor": {"objectType": "Agent", "mbox": f"mailto:{row.student_id}@example.com"},
                "verb": {"id": "http://adlnet.gov/expapi/verbs/answered", "display": {"en-US": "answered"}},
                "object": {"objectType": "Activity", "id": f"http://example.com/{row.item_id}"},
                "result": {"success": bool(row.correct)},
                "context": {"contextActivities": {"parent": [{"id": row.skill}]}},
                "timestamp": row.when,
            }
            print(json.dumps(statement), file=file)
    return {"columns": {"skill": "parent"}}


_STEP = "Anon Student Id=student_id, Problem Name=item_id, Step Name=one, Problem View=order, KC (Default)=skill"
_ASSISTMENTS = "user_id=student_id, problem_id=item_id, correct=correct"
EXPORTS: dict[str, Export] = {
    "Parquet": lambda log, folder: log.to_parquet(folder / "log.parquet"),
    "CSV": lambda log, folder: log.to_csv(folder / "log.csv", index=False),
    "CSV, gzip": lambda log, folder: log.to_csv(
        folder / "log.csv.gz", index=False, compression={"method": "gzip", "compresslevel": 1}
    ),
    "JSON Lines": lambda log, folder: log.to_json(
        folder / "log.jsonl", orient="records", lines=True, date_format="iso"
    ),
    "JSON": lambda log, folder: log.to_json(folder / "log.json", orient="records", date_format="iso"),
    "assistments2009": _table(f"{_ASSISTMENTS}, order_id=row, skill_id=skill_id, skill_name=skill"),
    "assistments2012": _table(f"{_ASSISTMENTS}, problem_log_id=row, skill=skill, start_time=time"),
    "assistments2015": _table("user_id=student_id, log_id=row, sequence_id=skill_id, correct=correct"),
    "assistments2017": _table(
        "studentId=student_id, problemId=item_id, skill=skill, startTime=seconds, attemptCount=one, correct=correct"
    ),
    "kddcup2010": _table(f"{_STEP}, First Transaction Time=time, Correct First Attempt=correct", "log.txt"),
    "datashop_step": _table(f"{_STEP}, First Transaction Time=time, First Attempt=outcome", "log.txt"),
    "datashop_transaction": _table(f"{_STEP}, Time=time, Attempt At Step=one, Outcome=outcome", "log.txt"),
    "ednet_kt1": _table(
        "user_id=student_id, timestamp=ms, solving_id=order, question_id=item_id, user_answer=correct",
        questions="question_id=item_id, correct_answer=one, tags=skill_id",
    ),
    "eedi": _table(
        "QuestionId=item_id, UserId=student_id, AnswerId=row, IsCorrect=correct",
        question_metadata="QuestionId=item_id, SubjectId=skill_id",
        subject_metadata="SubjectId=skill_id, ParentId=zero",
        answer_metadata="AnswerId=row, DateAnswered=time",
    ),
    "riiid": _table(
        "timestamp=ms, user_id=student_id, content_id=item_id, content_type_id=zero, task_container_id=order, "
        "answered_correctly=correct",
        questions="question_id=item_id, tags=skill_id",
    ),
    "xapi": _xapi,
    "dkvmn": _histories(lambda _, own, n: [str(n), own["skill_id"], own["correct"]]),
    "akt": _histories(lambda student, own, _: [f"0,{student}", own["item_id"], own["skill_id"], own["correct"]]),
    "pykt_lines": _histories(lambda student, own, n: [f"{student},{n}", *own.values()]),
    "pykt": _histories(
        lambda student, own, _: [student + ',"{item_id}","{skill_id}","{correct}","{ms}"'.format(**own)],
        "uid,questions,concepts,responses,timestamps\n",
    ),
}
