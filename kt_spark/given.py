"""Predictions made elsewhere, written into `predictions` so that they are scored like a model's."""

from __future__ import annotations

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from kt_core.errors import InputError
from kt_core.run_folder import RunFolder
from kt_core.schemas import LOGGED
from kt_core.settings import GivenPredictions
from kt_spark.reading.frames import read_keyed_table
from kt_spark.session import named, read_parquet


def check_given(
    spark: SparkSession, run: RunFolder, model: str, given: GivenPredictions, allow_missing: bool
) -> tuple[DataFrame, dict[str, int]]:
    """The rows for `predictions`; their number, and that of those with nothing usable, which get a null `p`."""
    responses = read_parquet(spark, run.responses).where("scored")
    if given.file is None:
        joined = responses.withColumn("given", named(LOGGED + model))
    else:
        joined = _join_file(spark, responses, given)
    usable = F.col("given").between(0, 1)
    rows, missing, example = joined.agg(
        F.count("*"),
        F.count("*") - F.count(F.when(usable, 1)),
        F.min(F.when(~F.coalesce(usable, F.lit(False)), F.struct("response_id", "given"))),
    ).collect()[0]
    if missing and (missing == rows or not allow_missing):
        found = "none" if example.given is None else f"{example.given:g}"
        raise InputError(
            f"Predictions {model!r} (column {given.column!r} of {given.file or 'the log'}) are missing or outside "
            f"0 to 1 for {missing:,} of {rows:,} rows; response {example.response_id!r} has {found}. Complete them, "
            "or compare on the rows that all models have with --set evaluation.missing_predictions=shared_rows."
        )
    predictions = joined.select(
        *(named(name) for name in responses.columns if not name.startswith(LOGGED)),
        F.lit(model).alias("model"),
        F.when(usable, F.col("given")).alias("p"),
        F.lit(None).cast("double").alias("p_mastered"),
        F.lit(False).alias("fallback"),
    )
    return predictions, {"rows": rows, "missing": missing}


def write_given(predictions: DataFrame, run: RunFolder, model: str) -> None:
    staging = run.model(model) / "_staging"
    predictions.write.mode("overwrite").parquet(staging.for_spark)
    run.root.filesystem.create_dir(run.predictions.path)
    for number, part in enumerate(staging.parquet_files()):
        part.filesystem.move(part.path, run.prediction_file(model, f"{number:05}").path)
    staging.remove()


def _join_file(spark: SparkSession, responses: DataFrame, given: GivenPredictions) -> DataFrame:
    """On response_id, and on system and skill too if the file has them."""
    table = read_keyed_table(
        spark, str(given.file), {"response_id": "response_id", "given": given.column}, ("system", "skill")
    )
    keys = [name for name in table.columns if name != "given"]
    if "system" not in keys and responses.select("system").distinct().count() > 1:
        raise InputError(f"{given.file} needs a column `system`, since this run has several.")
    return responses.join(table.withColumn("given", F.expr("try_cast(given as double)")), keys, how="left")
