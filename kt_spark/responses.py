"""From rows to responses: merge the rows of one response, put responses in order, number opportunities."""

from __future__ import annotations

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from kt_core.schemas import RESPONSES
from kt_spark.reading.source import Source
from kt_spark.rules import BAD_ROW
from kt_spark.study import Decisions, Study

MAX_SKILLS_ON_RESPONSE = 100
ANY_FOLD = -1
_STUDENT = ("system", "student")


def _with_fate(rows: DataFrame, fate: Column) -> DataFrame:
    return rows.withColumn("fate", F.coalesce("fate", fate))


def _with_problem(rows: DataFrame, is_wrong: Column, message: Column | str) -> DataFrame:
    found = F.col("fate").isNull() & is_wrong
    return rows.withColumns(
        {
            "problem": F.when(found, message).otherwise(F.col("problem")),
            "fate": F.when(found, BAD_ROW).otherwise(F.col("fate")),
        }
    )


def _has_no_key(source: Source) -> Column:
    """Rows that tie on time alone are different responses."""
    return F.lit("order" not in source.layout.columns) & F.col("item").isNull() & F.col("response").isNull()


def merge_rows(rows: DataFrame, source: Source, study: Study) -> DataFrame:
    """One row in, one row out. The first row of each response takes all its skills; the rest get a fate."""
    reading, roles = source.reading, source.layout.columns
    if {"order", "timestamp", "item"} <= roles.keys():
        rows = _share_order_across_skills(rows)
    moment = "order_key" if "order" in roles else "time"
    key: list[Column | str] = [*_STUDENT, "fate", moment, "item", "response"]
    if "order" not in roles:
        key += [F.when(_has_no_key(source), F.col(place)) for place in ("file", "row")]
    in_order = Window.partitionBy(*key).orderBy(F.col("skill_rank").asc_nulls_last(), *_file_order(source))
    whole = in_order.rowsBetween(Window.unboundedPreceding, Window.unboundedFollowing)
    # Rows that already have a fate can share a key by the million, and must not gather each other's skills.
    live = F.col("fate").isNull()
    gathered = rows.withColumns(
        {
            "copy": F.row_number().over(in_order),
            "listed": F.collect_list(F.when(live, F.col("skills"))).over(whole),
            "disagree": F.min("correct").over(whole) != F.max("correct").over(whole),
            **{role: F.min(role).over(whole) for role in (*study.group_roles, *["time"] * ("order" in roles))},
            **{
                role: F.flatten(F.collect_list(F.when(live, F.array_repeat(role, F.size("skills")))).over(whole))
                for role in study.logged_roles
            },
        }
    )
    shared = f"student, {'order' if 'order' in roles else 'time'}" + " and item" * ("item" in roles)
    gathered = _with_problem(
        gathered,
        F.col("disagree"),
        f"this row has the same {shared} as another, so they are one response, but their outcomes differ. "
        "If they are different responses, name a column that tells them apart: --set columns.response=NAME, "
        "or --set columns.order=@row if the rows are in order.",
    )
    is_duplicate = F.array_position("listed", F.col("skills")) < F.col("copy")
    if reading.duplicates == "error":
        message = f"this row repeats the {shared} and skill of another. Remove it, or set duplicates to merge."
        gathered = _with_problem(gathered, is_duplicate, message)
    merged = _with_fate(gathered, F.when(F.col("copy") > 1, F.when(is_duplicate, "duplicate").otherwise("merged")))
    every = F.flatten("listed")
    distinct = F.array_distinct(every)
    if reading.multi_skill != "first":
        message = f"a response has over {MAX_SKILLS_ON_RESPONSE} skills, the limit. Check skill_separator."
        merged = _with_problem(merged, F.size(distinct) > MAX_SKILLS_ON_RESPONSE, message)
    skills = {
        "each": distinct,
        "first": F.slice(every, 1, 1),
        "joint": F.array(F.array_join(F.array_sort(distinct), "~~")),
    }[str(reading.multi_skill)]

    def for_each_skill(role: str) -> Column:
        """A logged prediction is that of the row that listed the skill; a joint skill takes their mean."""
        if reading.multi_skill == "joint":
            return F.array(F.try_divide(F.aggregate(role, F.lit(0.0), lambda a, b: a + b), F.size(role)))
        return F.transform(skills, lambda skill: F.get(role, F.array_position(every, skill).cast("int") - 1))

    logged = {role: for_each_skill(role) for role in study.logged_roles}
    return merged.withColumns({"skills": skills, "has_several_skills": F.size(distinct) > 1, **logged}).drop(
        "copy", "listed", "disagree", "skill_rank"
    )


def _share_order_across_skills(rows: DataFrame) -> DataFrame:
    """Rows with one student, time and item that each name another skill are one response, even if an export
    has numbered them apart. Where a skill comes twice, the order does tell attempts apart."""
    moment = Window.partitionBy(*_STUDENT, "fate", "time", "item")
    has_key = F.col("fate").isNull() & F.col("time").isNotNull() & F.col("item").isNotNull()
    skills = F.collect_set(F.when(has_key, F.col("skills"))).over(moment)
    is_one_response = F.size(skills) == F.count("*").over(moment)
    first = F.min(F.struct("order", "order_key")).over(moment)
    return rows.withColumns(
        {name: F.when(is_one_response, first[name]).otherwise(F.col(name)) for name in ("order", "order_key")}
    )


def _file_order(source: Source) -> list[str]:
    """A table's rows come in an order that depends on the cluster, so its ties go by their values."""
    return ["file", "row"] if source.frame is None else ["item", "response", "skills", "row"]


def order_responses(rows: DataFrame, source: Source, decisions: Decisions) -> DataFrame:
    """One row in, one row out. Responses that are kept get `position` and `response_id`; others a fate."""
    roles, retries = source.layout.columns, source.reading.retries
    moment = ["order", "order_key", "time"] if "order" in roles else ["time"]
    rows = rows.withColumn("is_response", F.col("fate").isNull())
    history = Window.partitionBy(*_STUDENT, "is_response").orderBy(*moment, *_file_order(source))
    so_far = history.rowsBetween(Window.unboundedPreceding, Window.currentRow)
    if retries == "first_ever":
        attempts = Window.partitionBy(*_STUDENT, "is_response", "item").orderBy(*moment, *_file_order(source))
        rows = rows.withColumn("is_retry", F.col("item").isNotNull() & (F.row_number().over(attempts) > 1))
    compared = ["item", "skills", "correct", "fold", *moment[-2:]]
    rows = rows.withColumns(
        {
            "index": F.row_number().over(history),
            **{f"last_{name}": F.lag(name).over(history) for name in compared},
        }
    )
    same_item = F.coalesce(F.col("item") == F.col("last_item"), F.lit(False))
    is_tie = (F.col("index") > 1) & F.col("time").eqNullSafe(F.col("last_time"))
    if "order" in roles:
        is_tie &= F.col("order_key") == F.col("last_order_key")
    knows_retries = retries == "first_ever" or "attempt" in roles
    rows = rows.withColumns(
        {
            "is_tie": is_tie,
            "is_retry": F.col("is_retry") if knows_retries else same_item,
            "pattern": _copy_patterns(same_item),
        }
    )
    if source.frame is not None:
        unordered = F.col("is_tie") & _has_no_key(source) & (F.col("skills") == F.col("last_skills"))
        message = "responses tie on time and skill, and a table's rows have no order. Add an order column."
        rows = _with_problem(rows, unordered, message)
    if "fold" in roles:
        message = "this student is in two folds, so a model would be tested on a student it has seen. Give each one."
        split = F.col("is_response") & (F.col("fold") != F.col("last_fold"))
        rows = rows.withColumn("fatal", F.coalesce("fatal", F.when(split, message)))
    drops_retries = F.lit(retries in ("first", "first_ever")) | F.col("system").isin(*decisions.retries_dropped)
    rows = _with_fate(rows, F.when(drops_retries & F.col("is_retry"), "retry"))
    for system in {system for system, _ in decisions.copies}:
        patterns = F.array(*(F.lit(pattern) for owner, pattern in decisions.copies if owner == system))
        is_copy = (F.col("system") == system) & F.arrays_overlap("pattern", patterns)
        rows = _with_fate(rows, F.when(is_copy, "copied_answer"))
    tie_number = F.col("index") - F.max(F.when(~F.col("is_tie"), F.col("index"))).over(so_far)
    numbered = rows.withColumns(
        {
            "position": F.count(F.when(F.col("fate").isNull(), 1)).over(so_far).cast("int"),
            "response_id": _response_id(source, tie_number),
        }
    )
    spent = [f"last_{name}" for name in compared if name != "correct"]
    return numbered.drop(*spent, "index", "order", "order_key", "response")


def _copy_patterns(same_item: Column) -> Column:
    """The ways in which a response follows the one before that an answer written twice would show."""
    before, now = F.array_join("last_skills", "~~"), F.array_join("skills", "~~")
    new_skill = F.col("skills") != F.col("last_skills")
    by_item = F.when(new_skill, "the same item under another skill").otherwise("the same item and skill")
    by_place = F.when(F.col("index") % 2 == 0, "every second response").otherwise("every third, fifth, ... response")
    by_skills = F.concat(F.lit("skill '"), now, F.lit("' after '"), before, F.lit("'"))
    no_ids = F.col("item").isNull() & F.col("last_item").isNull() & (F.col("index") > 1)
    return (
        F.when(~F.col("is_response"), None)
        .when(same_item, F.array(by_item))
        .when(no_ids & new_skill, F.array(by_place, by_skills))
        .when(no_ids, F.array(by_place))
    )


def _response_id(source: Source, tie_number: Column) -> Column:
    """The parts of the log's own key, joined by bars: student|order|item, or student|time|item."""

    def escaped(role: str) -> Column:
        return F.replace(F.replace(role, F.lit("\\"), F.lit("\\\\")), F.lit("|"), F.lit("\\|"))

    has_order = "order" in source.layout.columns
    moment = F.col("order_key") if has_order else F.timestamp_micros("time").cast("string")
    item = F.when(F.col("response").isNull(), escaped("item")).otherwise(F.coalesce(escaped("item"), F.lit("")))
    parts = [escaped("student"), moment, item, escaped("response")]
    if not has_order:
        parts.append(F.when(_has_no_key(source) & (tie_number > 0), F.concat(F.lit("||"), tie_number + 1)))
    return F.concat_ws("|", *parts)


def item_folds(responses: DataFrame) -> DataFrame:
    """One row per system and item: the fold that has all its responses, or ANY_FOLD."""
    lowest, highest = F.min("fold"), F.max("fold")
    return (
        responses.where(F.col("item").isNotNull())
        .groupBy("system", F.xxhash64("item").alias("item_hash"))
        .agg(F.when(lowest == highest, lowest).otherwise(ANY_FOLD).alias("only_fold"))
    )


def with_opportunity(responses: DataFrame, items: DataFrame, study: Study, partitions: int) -> DataFrame:
    """One row per response in; one per response and skill out, as in the run folder.

    Fitting relies on the layout: each partition holds whole students, sorted by system and skill.
    """
    known = responses.withColumn("item_hash", F.xxhash64("item")).join(
        F.broadcast(items), ["system", "item_hash"], how="left"
    )
    seen = F.coalesce(F.col("only_fold") != F.col("fold"), F.lit(False))
    rows = known.select(
        *(name for name in RESPONSES if name in known.columns),
        F.timestamp_micros("time").alias("timestamp"),
        F.posexplode("skills").alias("listed_at", "skill"),
        F.size("skills").alias("skills_on_response"),
        F.when(F.col("item").isNotNull(), seen).alias("item_seen"),
        (F.lit(True) if study.since is None else F.col("time") >= study.since).alias("scored"),
        *study.group_roles,
        *study.logged_roles,
    ).repartition(partitions, *_STUDENT)
    practice = Window.partitionBy("system", "skill", "student").orderBy("position")
    so_far = practice.rowsBetween(Window.unboundedPreceding, Window.currentRow)
    rights_before = (F.sum("correct").over(so_far) - F.col("correct")).cast("int")
    return rows.withColumns({"opportunity": F.row_number().over(practice), "rights_before": rights_before}).select(
        *RESPONSES,
        *(F.col(role).alias(name) for role, name in study.group_roles.items()),
        *(F.get(role, "listed_at").alias(name) for role, name in study.logged_roles.items()),
    )
