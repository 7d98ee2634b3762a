"""Files as Spark frames: dealing them into tasks, and tables that are looked up by a key."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from kt_core.errors import InputError
from kt_spark.reading.container import normalised
from kt_spark.reading.decode import Decoder, Piece, explained, open_container
from kt_spark.reading.files import LogFile, list_files
from kt_spark.reading.layout import Wanted, match_side_table
from kt_spark.reading.times import Clock

Batches = Iterator[pa.RecordBatch]
BatchFilter = Callable[[pa.RecordBatch], pa.RecordBatch]

_PARQUET_BYTES_PER_TASK = 16 << 20


def unchanged(batch: pa.RecordBatch) -> pa.RecordBatch:
    return batch


def decode_files(
    spark: SparkSession, files: list[LogFile], decoder: Decoder, narrow: BatchFilter = unchanged
) -> DataFrame:
    bundles = _bundles(files, spark.sparkContext.defaultParallelism)

    def decode(tasks: Iterable[pa.RecordBatch]) -> Batches:
        pieces = (piece for batch in tasks for task in batch["id"].to_pylist() for piece in bundles[task])
        return map(narrow, decoder.decode(pieces))

    return spark.range(len(bundles), numPartitions=len(bundles)).mapInArrow(decode, from_arrow_schema(decoder.schema))


def _bundles(files: list[LogFile], cores: int) -> list[list[Piece]]:
    """The pieces of the log, dealt into tasks of like size. Only Parquet can be split."""
    pieces = []
    for index, file in enumerate(files):
        n = 1 + file.size // _PARQUET_BYTES_PER_TASK if file.location.path.endswith(".parquet") else 1
        pieces += [(file.size / n + 20_000, Piece(index, file, (k, n))) for k in range(n)]
    n_tasks = min(len(pieces), max(cores, int(sum(cost for cost, _ in pieces) // (4 * _PARQUET_BYTES_PER_TASK))))
    bundles: list[list[Piece]] = [[] for _ in range(n_tasks)]
    loads = [(0.0, task) for task in range(n_tasks)]
    for cost, piece in sorted(pieces, key=lambda pair: -pair[0]):
        load, task = loads[0]
        bundles[task].append(piece)
        heapq.heapreplace(loads, (load + cost, task))
    return bundles


def keyed_table(spark: SparkSession, files: list[LogFile], decoder: Decoder, keys: list[str]) -> DataFrame:
    """One row per key. A key that is listed with two different values is an error."""
    rows = decode_files(spark, files, decoder)
    for broken in rows.where(F.coalesce("fatal", "problem").isNotNull()).head(1):
        raise InputError(broken.fatal or f"{files[broken.file].location}, row {broken.row}: {broken.problem}")
    times = ["time", "date_order"] if "timestamp" in decoder.columns else []
    table = rows.select(*decoder.columns, *times).dropna(subset=keys).distinct()
    for clash in table.groupBy(*keys).count().where("count > 1").head(1):
        key = ", ".join(f"{decoder.columns[name]} {clash[name]!r}" for name in keys)
        raise InputError(f"{files[0].location} has {clash['count']} different rows for {key}. Keep one.")
    return table


def read_keyed_table(spark: SparkSession, path: str, columns: dict[str, str], more_keys: Iterable[str]) -> DataFrame:
    """A table keyed by its first role, and by those of `more_keys` that it has."""
    files = list_files([path]).files
    wanted = Wanted(columns)
    with explained(files[0].location):
        header = open_container(Piece(0, files[0]), wanted, None)[0].header
    present = {name: name for name in more_keys if name in map(normalised, header)}
    roles = match_side_table(str(files[0].location), header, columns | present)
    decoder = Decoder(wanted, roles, None, None, "utf-8", Clock(False, None, "UTC"))
    return keyed_table(spark, files, decoder, [next(iter(columns)), *present])
