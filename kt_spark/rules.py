"""The rules that look at one row: its values as numbers, and whether it can be a response."""

from __future__ import annotations

import re

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from kt_spark.reading.source import Source
from kt_spark.study import Study

BAD_ROW = "bad_row"
INACTIVE = "student_not_in_window"
_RIGHT = ("1", "true", "t", "yes", "y", "correct", "right")
_WRONG = ("0", "false", "f", "no", "n", "incorrect", "wrong")
_HINT = ("hint", "initial_hint", "hint_level_change")
_BLANK = ("na", "n/a", "nan", "null", "none", "#n/a", "\\n")
# Orders that a spreadsheet may have spoiled: 1.234 could be thousands, and 1.2E+11 has lost its digits.
_SPOILED_NUMBER = r"^-?[1-9]\d{0,2}[.,]\d{3}$|\dE\+\d"


def judge_rows(log: DataFrame, source: Source, system: str, study: Study) -> DataFrame:
    """One row in, one row out. `fate` says why a row is not a response, and is null if it may be one."""
    reading = source.reading
    defaults = {
        "system": F.lit(system),
        "fold": F.lit(None).cast("string"),
        "fold_key": F.col("student"),
        "drop": F.lit(None).cast("string"),
        "skill_rank": F.lit(0),
        "is_scaffold": F.lit(False),
        "is_retry": F.lit(False),
    }
    log = log.withColumns({name: value for name, value in defaults.items() if name not in log.columns})
    outcome = F.lower("correct")
    whole_order = F.expr("try_cast(order as long)")
    parsed = log.withColumns(
        {
            "skills": _skills(str(reading.skill_separator), reading.placeholder_skills or []),
            "score": F.when(outcome.isin(*_RIGHT), 1.0)
            .when(outcome.isin(*_WRONG, *_HINT), 0.0)
            .otherwise(_number("correct")),
            "is_hint": outcome.isin(*_HINT),
            "no_outcome": outcome.isNull() | outcome.isin(*_BLANK),
            "whole_order": whole_order,
            "order_value": F.coalesce(
                whole_order.cast("double"), F.when(~F.col("order").rlike(_SPOILED_NUMBER), _number("order"))
            ),
        }
    )
    score, order = F.col("score"), F.col("order_value")
    is_partial = (score > 0) & (score < 1)
    no_skill = F.coalesce(F.size("skills"), F.lit(0)) <= 0
    fate = F.coalesce(
        F.when(F.col("problem") == INACTIVE, INACTIVE),
        F.when(F.col("problem").isNotNull() & F.col("drop").isNull(), BAD_ROW),
        F.when(F.col("blank"), "blank_row"),
        F.when(F.col("time") >= F.lit(study.until).cast("long"), "after_until"),
        F.col("drop"),
        F.when(no_skill, F.when(F.col("skill").isNull(), "no_skill").otherwise("placeholder_skill")),
        F.when(F.col("no_outcome") & F.lit(reading.blank_outcomes == "drop"), "blank_outcome"),
        F.when(is_partial & F.lit(reading.partial_credit == "drop"), "partial_credit"),
        F.when(F.col("is_hint") & F.lit(reading.hints == "drop"), "hint"),
        F.when(F.col("is_scaffold") & F.lit(reading.scaffolding == "drop"), "scaffolding"),
    )
    checked = parsed.withColumn("fate", fate).withColumn(
        "problem",
        F.when(F.col("fate").isNull(), _problem(source, study, is_partial)).otherwise(F.col("problem")),
    )
    threshold = reading.partial_credit if isinstance(reading.partial_credit, float) else 1.0
    is_whole = (order == F.floor(order)) & (F.abs(order) < 2.0**53)
    return checked.select(
        F.coalesce("system", F.lit(system)).alias("system"),
        "student",
        "file",
        "row",
        "weight",
        F.coalesce("fate", F.when(F.col("problem").isNotNull(), BAD_ROW)).alias("fate"),
        "problem",
        "fatal",
        order.alias("order"),
        # As text, so that 3 and 3.0 agree and ids too long for a double stay apart.
        F.coalesce(
            F.coalesce("whole_order", F.when(is_whole, order.cast("long"))).cast("string"),
            order.cast("string"),
        ).alias("order_key"),
        "time",
        "date_order",
        "item",
        "response",
        "skills",
        "skill_rank",
        F.when(~F.col("no_outcome") & (score >= threshold), 1).otherwise(0).alias("correct"),
        "is_hint",
        is_partial.alias("is_partial"),
        "is_scaffold",
        "is_retry",
        _fold(study, "fold" in source.layout.columns).alias("fold"),
        *study.group_roles,
        *(_number(role).alias(role) for role in study.logged_roles),
    )


def _number(role: str) -> Column:
    """A finite number, with a point or a comma; otherwise null."""
    value = F.expr(f"try_cast(replace(`{role}`, ',', '.') as double)")
    return F.when(F.abs(value) < 1e18, value)


def _skills(separator: str, placeholders: list[str]) -> Column:
    literal = "".join(f"\\x{{{ord(character):x}}}" for character in separator)
    several = F.split("skill", rf"[\s\u00a0]*{literal}[\s\u00a0]*")
    listed = F.when(F.col("skill").contains(separator), several).otherwise(F.array("skill"))
    not_skills = F.array(F.lit(None).cast("string"), *map(F.lit, ["", *placeholders]))
    return F.array_except(listed, not_skills)


def _fold(study: Study, has_column: bool) -> Column:
    """As text, because a log's own labels can be anything. The system is left out of the hash, so that a
    system has the same folds alone as beside others."""
    if has_column:
        return F.regexp_replace("fold", r"^(\d+)\.0$", "$1")
    return F.pmod(F.xxhash64(F.lit(study.seed).cast("long"), "fold_key"), F.lit(study.folds)).cast("string")


def _problem(source: Source, study: Study, is_partial: Column) -> Column:
    """What is wrong with a row that would otherwise be a response."""
    reading, columns = source.reading, source.layout.columns
    checks: list[Column] = []

    def check(role: str, is_wrong: Column, expected: str, remedy: str) -> None:
        found = F.coalesce(F.concat(F.lit("'"), F.substring(role, 1, 80), F.lit("'")), F.lit("nothing"))
        start = f"column {columns.get(role, re.sub(':.*', '', role))!r}: expected {expected}, found "
        checks.append(F.when(is_wrong, F.concat(F.lit(start), found, F.lit(f". {remedy}"))))

    for role in ("student", "system", "fold"):
        if role in columns:
            check(role, F.col(role).isNull(), f"the {role}", "Fill it in.")
    if reading.blank_outcomes == "error":
        check("correct", F.col("no_outcome"), "0 or 1", "Fill it in, or set blank_outcomes to drop or wrong.")
    is_score = F.coalesce(F.col("score").between(0, 1), F.lit(False))
    check(
        "correct",
        ~F.col("no_outcome") & ~is_score,
        "0 or 1",
        "true/false and correct/incorrect are read too.",
    )
    if reading.partial_credit == "error":
        remedy = "If this is partial credit, set partial_credit to drop, wrong, or the score that counts as right."
        check("correct", is_partial, "0 or 1", remedy)
    if "order" in columns:
        remedy = "Write all its digits, with no thousands separator. For dates, use columns.timestamp instead."
        check("order", F.col("order_value").isNull(), "a number", remedy)
    needs_time = "order" not in columns or study.since is not None or study.until is not None
    unreadable = F.col("time").isNull() & (F.lit(needs_time) | ~F.lower("timestamp").isin(*_BLANK))
    remedy = "Write it like 2024-01-31 14:05:00+01:00, or set time_unit if it is a count of s, ms, us or ns."
    check("timestamp", unreadable, "a date or time", remedy)
    return F.coalesce(*checks)
