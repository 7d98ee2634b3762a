"""A log that is a table or query of Spark's catalog. In: `table:NAME` or `sql:QUERY`. Out: its rows, in batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import pyarrow as pa
from pyspark import cloudpickle
from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from kt_core.errors import InputError
from kt_spark.engine.distributed import Distributed
from kt_spark.engine.spark import InSpark


@dataclass(frozen=True)
class CatalogTable:
    frame: DataFrame

    @classmethod
    def open(cls, log: str) -> CatalogTable:
        """Spark must be running."""
        kind, _, text = log.partition(":")
        spark = SparkSession.builder.getOrCreate()
        try:
            # As a subquery, the text can only read.
            frame = spark.table(text) if kind == "table" else spark.sql(f"SELECT * FROM (\n{text.rstrip('; ')}\n)")
            _ = frame.columns  # Names may be resolved only now.
        except (AnalysisException, ParseException) as error:
            raise InputError(f"Spark cannot read {log}: {str(error).strip().splitlines()[0]}") from None
        return cls(frame)

    @property
    def header(self) -> list[str]:
        return self.frame.columns

    def by_role(self, places: Mapping[str, int]) -> CatalogTable:
        """Only the columns at these places of the header, each named for its role."""
        numbered = self.frame.toDF(*(f"c{k}" for k in range(len(self.header))))  # A name with a dot would not resolve.
        return CatalogTable(numbered.select([F.col(f"c{place}").alias(role) for role, place in places.items()]))

    def count_and_digest(self) -> tuple[int, str]:
        digest = F.expr("sum(cast(xxhash64(to_json(struct(*))) as decimal(38, 0)))")
        rows, total = self.frame.agg(F.count("*"), digest).collect()[0]
        return rows, str(total)

    def scan[Made](self, use: Callable[[Iterable[pa.RecordBatch]], Iterable[Made]]) -> Distributed[Made]:
        """What `use` makes of each task's batches. Like a file's, they start with file, row and problem."""

        def through_arrow(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for made in use(batches):
                yield pa.record_batch({"made": [cloudpickle.dumps(made)]})

        bookkeeping = ("0 as file", "monotonically_increasing_id() as row", "cast(null as string) as problem")
        pickled = self.frame.selectExpr(*bookkeeping, "*").mapInArrow(through_arrow, "made binary")
        return InSpark(pickled.rdd.map(lambda row: cloudpickle.loads(row.made)))
