"""Starting Spark on this machine alone, or borrowing the one that spark-submit or the caller provides."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import pyspark
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkRuntimeError
from pyspark.java_gateway import launch_gateway

from kt_core import machine
from kt_core.errors import SetupError
from kt_core.settings import Spark
from kt_core.shipping import copy_packages
from kt_spark.engine.spark import is_local

_OLDEST_JAVA = 17
_ATTEMPTS_PER_TASK = 3

warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")  # We give it no pandas frames.


def is_given() -> bool:
    """Whether spark-submit or the caller provides Spark. If so, it is theirs to configure and stop."""
    return "PYSPARK_GATEWAY_PORT" in os.environ or SparkContext._active_spark_context is not None


def refuse_spark_connect() -> None:
    """PySpark sets the second of these once a process has made a session through Spark Connect."""
    if "SPARK_REMOTE" in os.environ or "SPARK_CONNECT_MODE_ENABLED" in os.environ:
        raise SetupError(
            "This process uses Spark Connect, which has no SparkContext, and coldstart needs one. Run it with "
            "spark-submit --master (not --remote), or on a cluster with dedicated access. To use embedded Spark, "
            "unset SPARK_REMOTE and start a new Python process."
        )


@contextmanager
def submitted() -> Iterator[None]:
    """For a script that spark-submit runs. YARN fails a driver that has no context after 100 seconds."""
    refuse_spark_connect()
    with SparkContext.getOrCreate() if is_given() else nullcontext():
        yield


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


def class_archive() -> Path | None:
    """Where the JVM's loaded classes are kept, which halves its start. It ignores an archive that is out of date."""
    folder = machine.cache_folder()
    if folder is None:
        return None
    return folder / f"spark-{hashlib.sha256(pyspark.__file__.encode()).hexdigest()[:12]}.jsa"


def start_embedded(settings: Spark, scratch: Path, sockets: Path) -> SparkContext:
    """`sockets` is a folder with a short path."""
    cores = settings.cores or machine.cores()
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    logging = scratch / "log4j2.properties"
    # Every failure reaches Python as an exception, so Spark's own log would only repeat it.
    logging.write_text("appender.none.type = Null\nappender.none.name = none\nrootLogger = off, none\n")
    java_options = [
        f"-Dlog4j2.configurationFile={logging.as_uri()}",
        f'"-Djava.io.tmpdir={scratch}"',
        # The JVM only moves bytes, so its optimising compiler would cost more than it saves.
        "-XX:TieredStopAtLevel=1",
        "-XX:+UseSerialGC",
    ]
    archive = class_archive()
    if archive is not None and archive.exists():
        java_options += [f'"-XX:SharedArchiveFile={archive}"', "-Xlog:cds*=off"]
    config = {
        "spark.master": f"local[{cores},{_ATTEMPTS_PER_TASK}]",
        "spark.app.name": "coldstart",
        "spark.driver.extraJavaOptions": " ".join(java_options),
        "spark.driver.memory": settings.memory,
        "spark.driver.maxResultSize": "0",
        # Over TCP, even an empty task waits 40 ms for an acknowledgement. Spark has had this setting since 4.1.
        "spark.python.unix.domain.socket.enabled": "true",
        "spark.python.unix.domain.socket.dir": str(sockets),
        # A shuffle holds only tickets (see parking.py), so one plain file for each task is quickest.
        "spark.shuffle.sort.bypassMergeThreshold": "0",
        "spark.shuffle.compress": "false",
        "spark.python.daemon.module": "kt_spark.engine.daemon",
        "spark.executorEnv.PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        # Or glibc hands every large array back to the system, and the next one pays for fresh pages.
        "spark.executorEnv.MALLOC_MMAP_THRESHOLD_": str(1 << 30),
        "spark.executorEnv.MALLOC_TRIM_THRESHOLD_": str(1 << 30),
        "spark.executorEnv.ARROW_DEFAULT_MEMORY_POOL": "system",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.local.dir": str(scratch),
        "spark.sql.warehouse.dir": str(scratch / "warehouse"),
        "spark.sql.shuffle.partitions": str(cores),
        **settings.config,
    }
    conf, said = SparkConf(loadDefaults=False).setAll(list(config.items())), scratch / "jvm.log"
    try:
        with said.open("w") as log:
            gateway = launch_gateway(conf, {"stdout": log, "stderr": log})
    except PySparkRuntimeError:
        raise SetupError(
            f"Spark's JVM did not start. Check spark.memory and spark.config. It said:\n{said.read_text()}"
        ) from None
    return SparkContext(conf=conf, gateway=gateway)


def stop_embedded() -> None:
    """End the JVM as well as the context: `SparkContext.stop` alone leaves it running."""
    from pyspark.sql import SparkSession

    gateway = SparkContext._gateway
    running = SparkSession._instantiatedSession or SparkContext._active_spark_context
    with suppress(Exception):  # Ctrl-C reaches the JVM too, which may be gone already.
        if running is not None:
            running.stop()
    if gateway is not None:
        gateway.shutdown()
        gateway.proc.stdin.close()
        gateway.proc.wait()
    SparkContext._gateway = SparkContext._jvm = SparkContext._active_spark_context = None


def borrow() -> SparkContext:
    """Executors on other machines need the libraries installed, but not this package: it is sent to them."""
    context = SparkContext.getOrCreate()
    shipped = any(name.startswith("coldstart-code") for name in context._python_includes or [])
    if not (is_local(context) or shipped):
        # Spark serves the file for as long as it runs, and deletes its own temporary folder when it stops.
        folder = Path(tempfile.mkdtemp(dir=context._temp_dir))
        copy_packages(("kt_core", "kt_spark", "webencodings"), folder / "code")
        context.addPyFile(shutil.make_archive(str(folder / "coldstart-code"), "zip", folder / "code"))
    return context
