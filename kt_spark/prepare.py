"""The prepare stage: examined logs into the run folder."""

from __future__ import annotations

from functools import reduce

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from kt_core.run_folder import RunFolder
from kt_core.schemas import LAST_FALLBACK_OPPORTUNITY
from kt_core.storage import Location
from kt_spark.examine import ROWS_PER_PARTITION, Examined
from kt_spark.responses import item_folds, with_opportunity
from kt_spark.rules import BAD_ROW
from kt_spark.session import partitions_for, read_parquet, to_table
from kt_spark.study import Study

# Small row groups let a task that fits a few skills skip the rest of each file.
_ROWS_PER_GROUP = 50_000


def write_responses(
    spark: SparkSession, logs: list[Examined], study: Study, run: RunFolder, trained_on: RunFolder
) -> None:
    """`trained_on` is the run whose training data decides which items were seen: this one, unless frozen."""
    if not study.frozen:
        _write(reduce(DataFrame.union, (item_folds(log.responses()) for log in logs)), run.item_folds)
    items = read_parquet(spark, trained_on.item_folds)
    for log in logs:
        n_responses = sum(account.kept for account in log.accounts.values())
        partitions = partitions_for(spark, n_responses, ROWS_PER_PARTITION)
        _write(with_opportunity(log.responses(), items, study, partitions), run.responses)
        if any(account.dropped[BAD_ROW] for account in log.accounts.values()):
            _write(_bad_rows(spark, log), run.quarantine)
    run.census.write_table(census(read_parquet(spark, run.responses)))


def _write(frame: DataFrame, folder: Location) -> None:
    options = {"maxRecordsPerFile": "0", "parquet.block.row.count.limit": str(_ROWS_PER_GROUP)}
    frame.write.mode("append").options(**options).parquet(folder.for_spark)


def _bad_rows(spark: SparkSession, log: Examined) -> DataFrame:
    names = [str(file.location) for file in log.source.files] or log.source.reading.logs
    files = spark.createDataFrame(list(enumerate(names)), "file int, path string")
    bad = log.rows.where(F.col("fate") == BAD_ROW).join(files, "file", how="left")
    return bad.select("system", F.col("path").alias("file"), "row", "student", "item", "problem")


def census(responses: DataFrame) -> pa.Table:
    """Responses, right answers and scored responses by system, skill, fold and opportunity."""
    opportunity = F.least("opportunity", F.lit(LAST_FALLBACK_OPPORTUNITY + 1)).alias("opportunity")
    counts = responses.groupBy("system", "skill", "fold", opportunity).agg(
        F.count("*").alias("responses"),
        F.sum("correct").alias("rights"),
        F.count(F.when(F.col("scored"), 1)).alias("scored"),
    )
    return to_table(counts).sort_by([(name, "ascending") for name in counts.columns[:4]])


def preview_census(spark: SparkSession, log: Examined, study: Study) -> tuple[pa.Table, dict[str, int]]:
    """The census that `write_responses` would take, and each system's number of items."""
    items = item_folds(log.responses())
    n_items = {row.system: row["count"] for row in items.groupBy("system").count().collect()}
    partitions = partitions_for(spark, log.source.rough_rows, ROWS_PER_PARTITION)
    return census(with_opportunity(log.responses(), items.limit(0), study, partitions)), n_items
