"""The formats that are recognised by their columns. A new one is one more entry in FORMATS."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kt_core.settings import Reading
from kt_spark.arrays import Columns
from kt_spark.logs.formats import derive as rules
from kt_spark.logs.formats import events
from kt_spark.logs.values.outcomes import BLANK, RIGHT, WRONG
from kt_spark.logs.values.skills import USUAL_SEPARATOR

Derive = Callable[[Columns, rules.Sides, Reading], Columns]
# Role -> the column that plays it, or the columns to try in turn.
Roles = Mapping[str, str | tuple[str, ...]]
# The side table that any format may be given: each item's skills.
SKILLS_TABLE = "skills"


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

    `derive` may rewrite any role, and may add:

        drop         the reason that a row is not a response
        skill_rank   which of a response's skills is `first`, if not the first listed
        is_scaffold, is_retry
        fold_key     what to hash for the fold, if not the student
    """

    name: str
    # The columns that a log must have to be taken for this format.
    signature: tuple[str, ...]
    columns: Roles
    # Settings that differ from PLAIN_DEFAULTS.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    derive: Derive | None = None
    side_tables: tuple[SideTable, ...] = ()
    # A column, and a pattern that its first value must match.
    looks_like: tuple[str, str] | None = None
    # Skills are in columns named `KC (model)`, of which `skill_model` chooses one.
    has_skill_models: bool = False
    # For rows that refer to others: a first pass over these roles, whose result `derive` gets as `references`.
    references: tuple[tuple[str, ...], Callable[[Columns], Columns]] | None = None
    # Added to the message when no column gives the skill.
    skill_advice: str = ""
    # Added to the message when no row is a response.
    empty_advice: str = "Check the columns used."
    # Values of `correct` that it has besides the usual ones, in lower case, and what each means.
    outcome_words: Mapping[str, str] = field(default_factory=dict)
    # A stream of many kinds of event, of which a file need not hold all.
    is_events: bool = False
    # True if nothing fixes what joins a cell's skills, so that it may be a semicolon, comma or bar.
    may_join_skills_otherwise: bool = False


PLAIN_DEFAULTS: Mapping[str, Any] = {
    "encoding": "utf-8",
    "multi_skill": "each",
    "retries": "auto",
    "partial_credit": "error",
    "skill_separator": USUAL_SEPARATOR,
    "placeholder_skills": ["noskill"],
}


def _sequence_format(name: str, derive: Derive = rules.sequences) -> Format:
    roles = {role: role for role in ("student", "skill", "correct", "order", "item", "twin", "selected")}
    defaults = {"skill_separator": "_", "placeholder_skills": ["-1"]}
    return Format(name, (f"{name} sequence",), {**roles, "timestamp": "time"}, defaults, derive)


_ASSISTMENTS: Roles = {"student": "user_id", "item": "problem_id", "correct": "correct", "original": "original"}
_DATASHOP_OUTCOMES = {"ok": RIGHT, "bug": WRONG, "error": WRONG}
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
    rules.steps,
    has_skill_models=True,
    outcome_words=_DATASHOP_OUTCOMES,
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
    may_join_skills_otherwise=True,
)
# A plain log's role takes one of these names, if the log lacks the role's own and has no other of them.
USUAL_NAMES: Mapping[str, tuple[str, ...]] = {
    "student": ("user_id", "learner_id", "pupil_id", "student", "user", "learner", "pupil", "uid", "username"),
    "item": ("question_id", "problem_id", "exercise_id", "task_id", "item", "question", "problem", "exercise", "qid"),
    "skill": (
        *("kc", "kcs", "kc_id", "kc_name", "knowledge_component", "skills", "skill_id", "skill_ids", "skill_name"),
        *("concept", "concept_id", "concept_name", "topic", "topic_id"),
    ),
    "correct": ("is_correct", "answered_correctly", "was_correct", "correctness", "outcome", "success"),
    "timestamp": (
        "created_at",
        "answered_at",
        "submitted_at",
        "event_time",
        "start_time",
        "datetime",
        "time",
        "date",
        "ts",
    ),
    "order": ("order_id", "position", "sequence_number"),
}

# The first whose signature a header has is taken.
FORMATS = (
    Format(
        "assistments2009",
        ("order_id", "user_id", "skill_name"),
        {**_ASSISTMENTS, "order": "order_id", "skill": "skill_name", "skill_id": "skill_id"},
        {"retries": "keep", "multi_skill": "first"},
        rules.assistments2009,
        outcome_words={"-1": BLANK},  # pyBKT's files have these columns, and mark a missing answer so.
    ),
    Format(
        "assistments2012",
        ("problem_log_id", "user_id", "skill", "start_time"),
        {**_ASSISTMENTS, "skill": "skill", "timestamp": "start_time", "response": "problem_log_id"},
        {"retries": "keep", "partial_credit": "drop"},
        rules.assistments,
    ),
    Format(
        "assistments2015",
        ("user_id", "log_id", "sequence_id"),
        {"student": "user_id", "order": "log_id", "skill": "sequence_id", "correct": "correct"},
        {"retries": "keep", "partial_credit": "drop"},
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
        {"retries": "first"},
        rules.assistments,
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
        rules.transactions,
        has_skill_models=True,
        outcome_words=_DATASHOP_OUTCOMES,
    ),
    Format(
        "ednet_kt1",
        ("solving_id", "question_id", "user_answer"),
        {
            "student": ("user_id", "@file"),
            "item": "question_id",
            "timestamp": "timestamp",
            "answer": "user_answer",
            "correct": "user_answer",
            "response": "solving_id",
        },
        {"skill_separator": ";", "placeholder_skills": ["-1"], "time_unit": "ms", "retries": "keep"},
        rules.ednet,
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
        {
            "student": "UserId",
            "item": "QuestionId",
            "correct": "IsCorrect",
            "response": "AnswerId",
            "timestamp": "DateAnswered",
        },
        {"retries": "keep"},
        rules.eedi,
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
        {
            "student": "user_id",
            "item": "content_id",
            "correct": "answered_correctly",
            "timestamp": "timestamp",
            "kind": "content_type_id",
            "skill": "tags",
        },
        {"skill_separator": " ", "time_unit": "ms", "retries": "keep"},
        rules.riiid,
        (SideTable("questions", "questions*", {"item": "question_id", "skill": "tags"}, "skill"),),
    ),
    Format(
        "xapi",
        ("xapi.actor", "verb.id"),
        {
            "student": "xapi.actor",
            "item": "object.id",
            "correct": "xapi.outcome",
            "timestamp": "xapi.time",
            "verb": "verb.id",
            "statement": "xapi.id",
            "context_statement": "xapi.context_statement",
            "parents": "parent",
            "object_type": "xapi.object_type",
            **{role: f"xapi.{role}" for role in ("raw", "min", "max")},
        },
        {"retries": "first_ever"},
        events.xapi,
        references=(("verb", "correct", "raw", "item", "context_statement", "parents"), events.xapi_references),
        skill_advice="xAPI has no field for the skill: choose parent, grouping, category, object.id or an extension. ",
        empty_advice="If its answers have other verbs, name them, as in --set answer_verbs=passed,failed.",
        is_events=True,
    ),
    Format(
        "openedx",
        ("edx.problem_id", "event_type"),
        {
            "student": "edx.user",
            "item": "edx.problem_id",
            "correct": "edx.success",
            "timestamp": "time",
            "attempt": "edx.attempts",
            "kind": "event_type",
            "source": "event_source",
        },
        {"retries": "first_ever"},
        events.open_edx,
        skill_advice="Open edX does not log skills: choose problem, course or a dotted path. ",
        empty_advice="Answers are the server's problem_check events.",
        is_events=True,
    ),
    Format(
        "caliper",
        ("caliper.item", "action"),
        {
            "student": "caliper.learner",
            "item": "caliper.item",
            "correct": "caliper.score",
            "timestamp": "caliper.time",
            "action": "action",
            "kind": "type",  # An envelope may describe people and things too. With this, those are not blank rows.
            **{role: f"caliper.{role}" for role in ("item_type", "within_attempt", "attempt", "max_score")},
        },
        {"retries": "first_ever"},
        events.caliper,
        skill_advice="For Caliper, choose objectives, assessment, problem, course or a dotted path. ",
        empty_advice="Answers are the GradeEvents of single items.",
        is_events=True,
    ),
    _sequence_format("dkvmn", rules.anonymous_sequences),
    _sequence_format("akt"),
    _sequence_format("pykt"),
    _sequence_format("pykt_lines"),
    PLAIN,
)
ANONYMOUS_FORMATS = [format.name for format in FORMATS if format.derive is rules.anonymous_sequences]
