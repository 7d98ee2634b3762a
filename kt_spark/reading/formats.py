"""The formats that are recognised by their columns. A new one is one more entry in FORMATS."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

# Role -> the column that plays it, or the columns to try in turn.
Roles = Mapping[str, str | tuple[str, ...]]


@dataclass(frozen=True)
class SideTable:
    """A table that the log refers to. It is joined on the roles that they share."""

    name: str
    file_pattern: str
    columns: Roles
    # Not needed when the log has this role itself.
    gives: str


@dataclass(frozen=True)
class Format:
    """Roles are those of the `columns` setting, plus any that `derive` wants to see.

    `derive` gets the log with one text column per role (null where the log lacks it), and its side tables.
    It may rewrite any role, and may add:

        drop         the reason that a row is not a response
        skill_rank   which of a response's skills is `first`, if not the first listed
        is_scaffold, is_retry
        fold_key     what to hash for the fold, if not the student
        fatal        a message that stops the run
    """

    name: str
    # The columns that a log must have to be taken for this format.
    signature: tuple[str, ...]
    columns: Roles
    # Settings that differ from PLAIN_DEFAULTS.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    derive: Callable[..., DataFrame] | None = None
    side_tables: tuple[SideTable, ...] = ()
    # A column, and a pattern that its first value must match.
    looks_like: tuple[str, str] | None = None
    # Skills are in columns named `KC (model)`, of which `skill_model` chooses one.
    has_skill_models: bool = False
    # Added to the message when no column gives the skill.
    skill_advice: str = ""


PLAIN_DEFAULTS: Mapping[str, Any] = {
    "encoding": "utf-8",
    "multi_skill": "each",
    "retries": "auto",
    "partial_credit": "error",
    "skill_separator": "~~",
    "placeholder_skills": ["noskill"],
}


def _number(role: str) -> Column:
    return F.expr(f"try_cast({role} as double)")


def _joined(*roles: str) -> Column:
    return F.concat_ws(" / ", *roles)


def _assistments(log: DataFrame) -> DataFrame:
    return log.withColumn("is_scaffold", _number("original") == 0)


def _assistments2009(log: DataFrame) -> DataFrame:
    """The collapsed form joins ids (1_13) but names only the lowest, so it can give only that skill."""
    named_once = F.col("skill_id").contains("_") & (F.col("skill") != F.col("skill_id"))
    advice = (
        "this form of ASSISTments 2009 names only the first of a response's skills. For multi_skill each or "
        "joint, use the repeated form, or the ids: --set columns.skill=skill_id --set skill_separator=_"
    )
    return _assistments(log).withColumns(
        {
            "skill_rank": F.expr("try_cast(substring_index(skill_id, '_', 1) as double)"),
            "fatal": F.when(named_once & (F.col("multi_skill") != "first"), advice),
        }
    )


def _steps(log: DataFrame) -> DataFrame:
    """A step is the item. The same step in another unit, or on another view, is another response."""
    return log.withColumns(
        {
            "item": _joined("item", "step"),
            "response": F.coalesce("response", _joined("hierarchy", "view")),
            "correct": F.when(~F.lower("correct").isin(".", "unknown", "study"), F.col("correct")),
        }
    )


def _transactions(log: DataFrame) -> DataFrame:
    """Several attempts at a step can fall in one second, so the attempt's number tells them apart."""
    attempt = _number("attempt")
    return _steps(log).withColumns(
        {
            "response": _joined("response", "attempt"),
            "is_retry": attempt > 1,
            "drop": F.when(attempt.isNull(), "not_an_attempt"),
        }
    )


def _join_side(log: DataFrame, side: DataFrame, key: str, name: str) -> DataFrame:
    """The log with the side table's columns in place of its own empty ones."""
    given = [column for column in side.columns if column != key]
    joined = log.drop(*given).join(side.withColumn("listed", F.lit(True)), key, how="left")
    missing = F.format_string(f"%s is not in the {name} table. Use the table published with the log.", key)
    problem = F.coalesce("problem", F.when(F.col("listed").isNull() & F.col(key).isNotNull(), missing))
    return joined.withColumn("problem", problem).drop("listed")


def _ednet(log: DataFrame, questions: DataFrame) -> DataFrame:
    log = _join_side(log, F.broadcast(questions), "item", "questions")
    return log.withColumn("correct", (F.col("answer") == F.col("right_answer")).cast("string"))


def _riiid(log: DataFrame, questions: DataFrame | None = None) -> DataFrame:
    is_lecture = F.lower("kind").isin("1", "1.0", "true")
    if questions is not None:
        # A lecture's content_id is from another series, and may equal a question's.
        log = log.withColumn("item", F.when(~is_lecture, F.col("item")))
        log = _join_side(log, F.broadcast(questions), "item", "questions")
    return log.withColumn("drop", F.when(is_lecture, "lecture"))


def _eedi(
    log: DataFrame,
    questions: DataFrame | None = None,
    subjects: DataFrame | None = None,
    answers: DataFrame | None = None,
) -> DataFrame:
    """A question lists its subjects and all their ancestors. Its skills are those with no child listed."""
    if questions is not None and subjects is not None:
        listed = F.regexp_extract_all("skill", F.lit(r"(\d+)"))
        tags = questions.select("item", listed.alias("listed"), F.explode(listed).alias("subject"))
        parents = F.collect_set(F.substring_index("parent", ".", 1)).over(Window.partitionBy("item"))
        leaves = tags.join(subjects.select("subject", "parent"), "subject", how="left").select(
            "item", F.array_join(F.array_except("listed", parents), "~~").alias("skill")
        )
        log = _join_side(log, F.broadcast(leaves.distinct()), "item", "questions")
    if answers is None:
        return log
    # The published ids have been through pandas, and read 12.0.
    return _join_side(log, answers.withColumn("response", F.substring_index("response", ".", 1)), "response", "answers")


def _xapi(log: DataFrame) -> DataFrame:
    """A statement that others are part of repeats their answers as a total; a voided one was withdrawn."""
    is_voiding = F.col("verb").endswith("/voided")
    referred = log.select(
        F.when(is_voiding, F.col("item")).otherwise(F.col("part_of")).alias("statement"),
        F.when(is_voiding, "voided").when(F.col("correct").isNotNull(), "summary_statement").alias("drop"),
    )
    reasons = referred.dropna().groupBy("statement").agg(F.max("drop").alias("drop"))
    is_summary = F.when(F.col("object_type") == "GroupActivity", "summary_statement")
    is_answer = F.col("verb").rlike("/(answered|evaluated|responded)$")
    return log.join(reasons, "statement", how="left").withColumn(
        "drop", F.coalesce("drop", is_summary, F.when(~is_answer, "not_an_answer"))
    )


def _sequences(log: DataFrame) -> DataFrame:
    is_padding = (F.col("correct") == "-1") | (F.col("selected") == "-1")
    return log.withColumn("drop", F.when(is_padding, "padding"))


def _anonymous_sequences(log: DataFrame) -> DataFrame:
    """These files come as train1, train2, ... with the same students in each and no ids to show it. Equal
    lists of skills go to one fold, so that no student is tested on a model trained on their copy."""
    return _sequences(log).withColumn("fold_key", F.col("twin"))


def _sequence_format(name: str, derive: Callable[..., DataFrame] = _sequences) -> Format:
    roles = {role: role for role in ("student", "skill", "correct", "order", "item", "twin", "selected")}
    defaults = {"skill_separator": "_", "placeholder_skills": ["-1"]}
    return Format(name, (f"{name} sequence",), {**roles, "timestamp": "time"}, defaults, derive)


_ASSISTMENTS = {"student": "user_id", "item": "problem_id", "correct": "correct", "original": "original"}
_NO_SKILL = {"placeholder_skills": ["noskill", "NA"], "retries": "keep"}
_STEP = {
    "student": "Anon Student Id",
    "item": "Problem Name",
    "step": "Step Name",
    "view": "Problem View",
    "hierarchy": "Problem Hierarchy",
}
_KDD_CUP = Format(
    "kddcup2010",
    ("Anon Student Id", "Step Name", "Correct First Attempt"),
    {**_STEP, "correct": "Correct First Attempt", "timestamp": "First Transaction Time"},
    {"placeholder_skills": ["."], "retries": "keep"},
    _steps,
    has_skill_models=True,
)

PLAIN = Format(
    "plain",
    (),
    {
        "student": "student_id",
        "skill": "skill",
        "correct": "correct",
        "order": "order",
        "timestamp": "timestamp",
        "item": "item_id",
    },
)

# The first whose signature a header has is taken.
FORMATS = (
    Format(
        "assistments2009",
        ("order_id", "user_id", "skill_name"),
        {**_ASSISTMENTS, "order": "order_id", "skill": "skill_name", "skill_id": "skill_id"},
        {**_NO_SKILL, "encoding": "latin-1", "multi_skill": "first"},
        _assistments2009,
    ),
    Format(
        "assistments2012",
        ("problem_log_id", "user_id", "skill", "start_time"),
        {**_ASSISTMENTS, "skill": "skill", "timestamp": "start_time", "response": "problem_log_id"},
        {**_NO_SKILL, "partial_credit": "drop"},
        _assistments,
    ),
    Format(
        "assistments2015",
        ("user_id", "log_id", "sequence_id"),
        {"student": "user_id", "order": "log_id", "skill": "sequence_id", "correct": "correct"},
        {**_NO_SKILL, "partial_credit": "drop"},
    ),
    Format(
        "assistments2017",
        ("problemId", "startTime", "skill", "attemptCount"),
        {
            **_ASSISTMENTS,
            "student": ("studentId", "ITEST_id"),
            "skill": "skill",
            "timestamp": "startTime",
            "response": ("action_num", "actionId"),
        },
        {**_NO_SKILL, "retries": "first"},
        _assistments,
    ),
    # Spreadsheets have cut these times down to minutes and seconds, so the row number gives the order.
    replace(
        _KDD_CUP,
        name="cognitive_tutor",
        columns={**_STEP, "correct": "Correct First Attempt", "order": "Row"},
        looks_like=("First Transaction Time", r"\d\d:\d\d[.,]\d"),
    ),
    _KDD_CUP,
    replace(
        _KDD_CUP,
        name="datashop_step",
        signature=("Anon Student Id", "Step Name", "First Attempt"),
        columns={**_KDD_CUP.columns, "correct": "First Attempt"},
    ),
    Format(
        "datashop_transaction",
        ("Anon Student Id", "Attempt At Step", "Outcome"),
        {**_STEP, "correct": "Outcome", "timestamp": "Time", "attempt": "Attempt At Step"},
        {"placeholder_skills": ["."], "retries": "first"},
        _transactions,
        has_skill_models=True,
    ),
    Format(
        "ednet_kt1",
        ("solving_id", "question_id", "user_answer"),
        {"student": ("user_id", "@file"), "item": "question_id", "timestamp": "timestamp"}
        | {"answer": "user_answer", "correct": "user_answer", "response": "solving_id"},
        {"skill_separator": ";", "placeholder_skills": ["-1"], "time_unit": "ms", "retries": "keep"},
        _ednet,
        (
            SideTable(
                "questions",
                "questions*",
                {"item": "question_id", "right_answer": "correct_answer", "skill": "tags"},
                gives="skill",
            ),
        ),
    ),
    Format(
        "eedi",
        ("QuestionId", "UserId", "AnswerId", "IsCorrect"),
        {"student": "UserId", "item": "QuestionId", "correct": "IsCorrect"}
        | {"response": "AnswerId", "timestamp": "DateAnswered"},
        {"retries": "keep"},
        _eedi,
        (
            SideTable("questions", "question_metadata*", {"item": "QuestionId", "skill": "SubjectId"}, "skill"),
            SideTable("subjects", "subject_metadata*", {"subject": "SubjectId", "parent": "ParentId"}, "skill"),
            SideTable(
                "answers",
                "answer_metadata*",
                {"response": "AnswerId", "timestamp": "DateAnswered"},
                "timestamp",
            ),
        ),
    ),
    Format(
        "riiid",
        ("content_id", "content_type_id", "task_container_id"),
        {"student": "user_id", "item": "content_id", "correct": "answered_correctly"}
        | {"timestamp": "timestamp", "kind": "content_type_id", "skill": "tags"},
        {"skill_separator": " ", "time_unit": "ms", "retries": "keep"},
        _riiid,
        (SideTable("questions", "questions*", {"item": "question_id", "skill": "tags"}, "skill"),),
    ),
    Format(
        "xapi",
        ("xapi.actor", "verb.id"),
        {"student": "xapi.actor", "item": "object.id", "correct": "xapi.outcome", "timestamp": "xapi.time"}
        | {"verb": "verb.id", "statement": "xapi.id", "part_of": "xapi.part_of"}
        | {"object_type": "xapi.object_type"},
        {"retries": "first_ever"},
        _xapi,
        skill_advice="xAPI has no field for the skill: choose parent, grouping, category, object.id or an extension. ",
    ),
    _sequence_format("dkvmn", _anonymous_sequences),
    _sequence_format("akt"),
    _sequence_format("pykt"),
    _sequence_format("pykt_lines"),
    PLAIN,
)
