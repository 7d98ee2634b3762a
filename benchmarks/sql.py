"""Our whole run against what an engineer would write in DuckDB or in Spark SQL, on one simulated log.

    python -m benchmarks.sql 10

The size is in millions of responses. The peers number the opportunities, and then get point estimates of AUC and RMSE
from our predictions. They check nothing, fit nothing and give no intervals. DuckDB is installed if it is not there.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import coldstart
from benchmarks.simulated import write_log
from benchmarks.timing import COLDSTART, command_seconds, print_table, seconds
from kt_core.machine import cores
from kt_core.ranges import parse_range
from kt_core.settings import Evaluation

NUMBER = """
SELECT *,
    row_number() OVER (PARTITION BY student_id ORDER BY log.order) AS position,
    row_number() OVER (PARTITION BY student_id, skill ORDER BY log.order) AS opportunity,
    abs(hash(student_id) % 5) AS fold
FROM log
"""
# Equal predictions are counted together before they are ranked, which makes the query several times as quick.
ESTIMATE = """
WITH ranges(opportunities, low, high) AS (VALUES {ranges}),
counted AS (
    SELECT model, skill, least(opportunity, {last}) AS opportunity, p, sum(correct) AS rights, count(*) AS n
    FROM predictions GROUP BY 1, 2, 3, 4
),
tied AS (
    SELECT model, skill, opportunities, p, sum(rights) AS rights, sum(n - rights) AS wrongs
    FROM counted JOIN ranges ON opportunity BETWEEN low AND high
    GROUP BY GROUPING SETS ((model, skill, opportunities, p), (model, opportunities, p))
),
ranked AS (
    SELECT *, sum(wrongs) OVER (PARTITION BY model, skill, opportunities ORDER BY p) - wrongs / 2 AS under FROM tied
)
SELECT model, skill, opportunities,
    sum(rights * under) / nullif(sum(rights) * sum(wrongs), 0) AS auc,
    sqrt(sum(rights * (1 - p) * (1 - p) + wrongs * p * p) / sum(rights + wrongs)) AS rmse
FROM ranked GROUP BY 1, 2, 3
"""


def estimate_query() -> str:
    limits = {label: parse_range(label) for label in Evaluation().ranges()}
    last = 1 + int(max(high for _, high in limits.values() if high < np.inf))
    ranges = ", ".join(f"('{label}', {low}, {int(min(high, last))})" for label, (low, high) in limits.items())
    return ESTIMATE.format(ranges=ranges, last=last)


def duckdb_steps(folder: Path) -> tuple[Callable[[], Any], Callable[[], pd.DataFrame]]:
    if find_spec("duckdb") is None:
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "duckdb"], check=True)
    import duckdb

    database = duckdb.connect(config={"threads": cores()})
    database.read_parquet(str(folder / "log/*.parquet")).create_view("log")
    database.read_parquet(str(folder / "run/predictions/*.parquet")).create_view("predictions")
    return (
        lambda: database.sql(NUMBER).write_parquet(str(folder / "duckdb.parquet")),
        lambda: database.sql(estimate_query()).df(),
    )


def spark_steps(folder: Path) -> tuple[Callable[[], Any], Callable[[], pd.DataFrame]]:
    from pyspark.sql import SparkSession

    options: dict[str, Any] = {"driver.memory": "4g", "sql.shuffle.partitions": 4 * cores(), "ui.enabled": False}
    options |= {"driver.host": "127.0.0.1", "ui.showConsoleProgress": False, "log.level": "ERROR"}
    builder = SparkSession.builder.master(f"local[{cores()}]")
    spark = builder.config(map={f"spark.{name}": value for name, value in options.items()}).getOrCreate()
    spark.read.parquet(str(folder / "log")).createTempView("log")
    spark.read.parquet(str(folder / "run/predictions")).createTempView("predictions")
    return (
        lambda: spark.sql(NUMBER).write.parquet(str(folder / "spark")),
        lambda: pd.DataFrame(row.asDict() for row in spark.sql(estimate_query()).collect()),
    )


def largest_difference(theirs: pd.DataFrame, metrics: pd.DataFrame) -> float:
    key = ["model", "skill", "opportunities", "metric"]
    ours = metrics.query("scope in ('overall', 'skill') and metric in ('auc', 'rmse')").fillna({"skill": ""})
    long = theirs.fillna({"skill": ""}).melt(key[:3], var_name="metric")
    return float((ours.set_index(key)["value"] - long.set_index(key)["value"].astype(float)).abs().max(skipna=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", type=int)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_log(folder / "log", parser.parse_args().millions * 1_000_000)
        whole = command_seconds(*COLDSTART, "run", folder / "log", "--out", folder / "run", "--models", "bkt,pfa")
        run = coldstart.load(folder / "run")
        timings = run.ledger.timings
        rows: list[tuple[Any, ...]] = [("coldstart run", timings["prepare"], timings["evaluate"], whole, 1.0, "")]
        for name, start in (("DuckDB", duckdb_steps), ("Spark SQL", spark_steps)):
            number, estimate = start(folder)
            found: list[pd.DataFrame] = []
            times = seconds(number), seconds(lambda: found.append(estimate()))  # noqa: B023
            rows.append((name, *times, sum(times), whole / sum(times), largest_difference(found[0], run.metrics)))
        print_table(["", "Number, s", "Estimate, s", "In all, s", "Ours over theirs", "Largest difference"], rows)


if __name__ == "__main__":
    main()
