"""The sets of responses that get figures: each skill, all responses, each group and each cold start."""

from __future__ import annotations

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from kt_spark.session import named

SKILL, OVERALL, COLD_START, GROUP = "skill", "overall", "cold_start", "group:"
NEW_STUDENT, UNSEEN_ITEM = "new_student", "unseen_item"
# The columns that name a unit. `side` tells two runs apart in a comparison.
UNIT = ("side", "system", "kind", "name")


def scorable(predictions: DataFrame, models: Sequence[str], has_gaps: bool) -> DataFrame:
    """These models' predictions, `model` as an index, without the responses that any of them lacks."""
    index = F.array_position(F.array(*map(F.lit, models)), F.col("model")).cast("int") - 1
    rows = predictions.where(F.col("model").isin(*models)).withColumn("model", index)
    if not has_gaps:
        return rows
    key = ["system", "student", "position"]
    return rows.join(rows.where(F.col("p").isNull()).select(*key), key, how="left_anti")


def by_response(rows: DataFrame, groups: Sequence[str], has_several_skills: bool) -> DataFrame:
    """One row per response and model: the mean of its skills' predictions, at its lowest opportunity."""
    shared = ["system", "student", "position", "model", "fold", "correct", "item_seen", *map(named, groups)]
    if not has_several_skills:
        return rows.select(*shared, "opportunity", "p")
    single = F.col("skills_on_response") == 1
    # Summed in a fixed order, so that equal sets of predictions tie exactly.
    mean = F.expr("aggregate(array_sort(collect_list(p)), 0D, (a, b) -> a + b) / count(*)")
    several = rows.where(~single).groupBy(*shared).agg(F.min("opportunity").alias("opportunity"), mean.alias("p"))
    return rows.where(single).select(*shared, "opportunity", "p").union(several)


def unit_rows(
    rows: DataFrame,
    responses: DataFrame,
    groups: Sequence[str],
    new_student_responses: int | None,
    side: int = 0,
) -> DataFrame:
    """One row per prediction and unit that it belongs to. With no `new_student_responses`, no cold starts."""

    def unit(kind: str, name: Column) -> Column:
        return F.struct(F.lit(kind).alias("kind"), name.alias("name"))

    def select(frame: DataFrame, units: list[Column]) -> DataFrame:
        member = F.explode(F.array(*units)) if len(units) > 1 else units[0]
        return (
            frame.withColumn("unit", member)
            .where(F.col("unit.name").isNotNull())
            .select(
                F.lit(side).alias("side"),
                "system",
                "unit.*",
                "model",
                "student",
                "opportunity",
                "fold",
                "correct",
                "p",
            )
        )

    of_response = [unit(OVERALL, F.lit("")), *(unit(GROUP + group, named(group)) for group in groups)]
    if new_student_responses is not None:
        of_response += [
            unit(COLD_START, F.when(F.col("position") <= new_student_responses, NEW_STUDENT)),
            unit(COLD_START, F.when(~F.col("item_seen"), UNSEEN_ITEM)),
        ]
    return select(rows, [unit(SKILL, F.col("skill"))]).union(select(responses, of_response))
