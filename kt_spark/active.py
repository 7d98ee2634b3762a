"""With frozen models, only the students who have a response in the window need their histories built."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession

from kt_spark.reading.frames import BatchFilter, unchanged
from kt_spark.reading.source import Source
from kt_spark.rules import INACTIVE
from kt_spark.session import to_table
from kt_spark.study import Study


def only_active_students(spark: SparkSession, source: Source, study: Study, day_first: bool) -> BatchFilter:
    """A filter that runs as the files are decoded, so that other students' rows never reach the JVM."""
    if not study.frozen or study.since is None or "timestamp" not in source.layout.columns:
        return unchanged
    since, until = study.since, study.until

    def one_row_per_active_student(batch: pa.RecordBatch) -> pa.RecordBatch:
        inside = pc.greater_equal(batch["time"], since)
        if until is not None:
            inside = pc.and_(inside, pc.less(batch["time"], until))
        rows = batch.filter(inside.fill_null(True))  # A time that cannot be read must still be reported.
        return rows.take(pc.index_in(pc.unique(rows["student"]), rows["student"]))

    found = source.decoded(spark, day_first, one_row_per_active_student).select("student").distinct()
    active = to_table(found)["student"].combine_chunks()

    def count_the_others(batch: pa.RecordBatch) -> pa.RecordBatch:
        keep = pc.or_(
            pc.is_in(batch["student"], active), pc.or_(batch["problem"].is_valid(), batch["fatal"].is_valid())
        )
        others = pa.table(batch.filter(pc.invert(keep)))
        if until is not None:
            before_until = pc.if_else(pc.less(others["time"], until), others["time"], None)
            others = others.set_column(others.schema.get_field_index("time"), "time", before_until)
        # One row stands for many, and carries what the account needs of them.
        keys = [name for name in ("system", "date_order") if name in others.column_names]
        counts = others.group_by(keys).aggregate([("weight", "sum"), ("time", "max"), ("file", "min"), ("row", "min")])
        stand_ins = [
            {name.rsplit("_", 1)[0] if name not in keys else name: value for name, value in group.items()}
            | {"problem": INACTIVE}
            for group in counts.to_pylist()
        ]
        return pa.concat_batches([batch.filter(keep), pa.RecordBatch.from_pylist(stand_ins, batch.schema)])

    return count_the_others
