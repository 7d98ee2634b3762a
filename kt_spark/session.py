"""Starting Spark, or borrowing the caller's, and the small conversions at its edge."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import SparkContext
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from kt_core.errors import SetupError
from kt_core.settings import Spark
from kt_core.shipping import copy_packages
from kt_core.storage import Location

_OLDEST_JAVA = 17
# Below this many rows the JVM's optimising compiler costs more than it saves.
SMALL_ROWS = 1_500_000
_SESSION_SETTINGS = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "spark.sql.execution.arrow.maxRecordsPerBatch": "100000",
}

warnings.filterwarnings("ignore", message=".*pandas.*", module="pyspark")  # We exchange Arrow, not pandas.


def is_given() -> bool:
    """Whether spark-submit or the caller has provided Spark. It is then theirs to configure and stop."""
    return "PYSPARK_GATEWAY_PORT" in os.environ or SparkContext._active_spark_context is not None


def check_java() -> None:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=os.path.join(home, "bin") if home else None)
    advice = f"Install a JDK, version {_OLDEST_JAVA} or 21 (on Debian: apt install default-jdk-headless)."
    if java is None:
        where = f"JAVA_HOME ({home})" if home else "PATH"
        raise SetupError(f"Spark needs Java, and there is none in {where}. {advice}")
    said = subprocess.run([java, "-version"], capture_output=True, text=True, check=False).stderr
    version = re.search(r'version "(?:1\.)?(\d+)', said)
    if version is None or int(version[1]) < _OLDEST_JAVA:
        found = f"is Java {version[1]}" if version else "does not run"
        raise SetupError(f"Spark needs Java {_OLDEST_JAVA} or later, and {java} {found}. {advice}")


def start(settings: Spark, rows: int, scratch: Path) -> SparkSession:
    """The session that was given, or else an embedded one on loopback, tuned for about this many rows."""
    builder = SparkSession.builder
    if is_given():
        return builder.getOrCreate()
    check_java()
    cores = settings.cores or len(_usable_cores())
    small = rows < SMALL_ROWS
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    logging = scratch / "log4j2.properties"
    # Every failure reaches Python as an exception, so Spark's own log would only repeat it.
    logging.write_text("rootLogger.level = off\n")
    java_options = [
        f"-Dlog4j2.configurationFile={logging.as_uri()}",
        f'"-Djava.io.tmpdir={scratch}"',
        "-XX:+UseParallelGC",
        *(["-XX:TieredStopAtLevel=1"] if small else []),
    ]
    config = {
        "spark.driver.extraJavaOptions": " ".join(java_options),
        "spark.driver.memory": settings.memory,
        "spark.driver.maxResultSize": "0",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.python.sql.dataFrameDebugging.enabled": "false",
        "spark.local.dir": str(scratch),
        "spark.sql.warehouse.dir": str(scratch / "warehouse"),
        "spark.sql.shuffle.partitions": str(cores if small else 4 * cores),
        "spark.sql.adaptive.enabled": str(not small),
        **settings.config,
    }
    return builder.master(f"local[{cores},3]").appName("coldstart").config(map=dict(config)).getOrCreate()


def _usable_cores() -> Sequence[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


def stop_embedded() -> None:
    """End the JVM as well as the session: `SparkSession.stop` alone leaves it running."""
    gateway = SparkContext._gateway
    with suppress(Exception):  # Ctrl-C reaches the JVM too, which may be gone already.
        if SparkContext._active_spark_context is not None:
            SparkSession.builder.getOrCreate().stop()
    if gateway is not None:
        gateway.shutdown()
        gateway.proc.stdin.close()
        gateway.proc.wait()
    SparkContext._gateway = SparkContext._jvm = SparkContext._active_spark_context = None


def ship_code(spark: SparkSession) -> None:
    """Executors on other machines need the libraries installed, but not this package."""
    context = spark.sparkContext
    shipped = any(name.startswith("coldstart-code") for name in context._python_includes or [])
    if re.fullmatch(r"local(\[.*\])?", context.master) or shipped:
        return
    # Spark serves the file for as long as it runs, and deletes its own temporary folder when it stops.
    folder = Path(tempfile.mkdtemp(dir=context._temp_dir))
    copy_packages(("kt_core", "kt_spark"), folder / "code")
    context.addPyFile(shutil.make_archive(str(folder / "coldstart-code"), "zip", folder / "code"))


@contextmanager
def configured(spark: SparkSession, settings: Mapping[str, str] = _SESSION_SETTINGS) -> Iterator[SparkSession]:
    """SQL settings for the length of the block: by default, the few that results depend on."""
    before = {key: spark.conf.get(key) for key in settings}
    for key, value in settings.items():
        spark.conf.set(key, value)
    try:
        yield spark
    finally:
        with suppress(Exception):  # Spark may have died, and that error is the one to report.
            for key, old in before.items():
                spark.conf.set(key, str(old))


def partitions_for(spark: SparkSession, rows: int, rows_each: int) -> int:
    """Enough partitions to keep each one small, in whole rounds of the cluster's cores."""
    cores = spark.sparkContext.defaultParallelism
    return cores * max(1, -(-rows // (rows_each * cores)))


def read_parquet(spark: SparkSession, folder: Location) -> DataFrame:
    """Spark would take brackets in the path for a pattern, and spend a job on finding the schema."""
    first = folder.parquet_files()[0]
    schema = from_arrow_schema(pq.read_schema(first.path, filesystem=first.filesystem))
    return spark.read.schema(schema).option("__globPaths__", "false").parquet(folder.for_spark)


def to_table(summary: DataFrame) -> pa.Table:
    """A summary, never responses, as an Arrow table on the driver."""
    return pa.Table.from_batches(summary._collect_as_arrow(), to_arrow_schema(summary.schema))


def named(name: str) -> Column:
    """A column whose name is the user's text, dots and all."""
    return F.col(f"`{name.replace('`', '``')}`")
