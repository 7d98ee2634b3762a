"""Tables that a log refers to. In: a table's file. Out: a `Lookup`, and for the table of skills, the log with them."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from kt_core.errors import InputError
from kt_core.grouping import group_ids, is_first
from kt_core.hashing import combine, hash_text
from kt_spark.arrays import Columns, columns_of, mask, where
from kt_spark.logs.decode import Decoder, Piece
from kt_spark.logs.files.container import LIST_SEPARATOR
from kt_spark.logs.files.listing import LogFile
from kt_spark.logs.formats.declarations import SKILLS_TABLE
from kt_spark.logs.formats.lookup import Lookup
from kt_spark.logs.values.ids import loose_form
from kt_spark.logs.values.times import TIME_COLUMNS

# The tables that this process read last, and what it made of them. A worker's next task is of the same log.
_last_read: tuple[dict[str, tuple[LogFile, Decoder]], dict[str, Lookup]] = ({}, {})


def read_side_tables(tables: dict[str, tuple[LogFile, Decoder]]) -> dict[str, Lookup]:
    """By name. A `LogFile` is equal to another only if the file has not changed between them."""
    global _last_read
    if tables != _last_read[0]:
        _last_read = tables, {name: _read(name, *table) for name, table in tables.items()}
    return _last_read[1]


def _read(name: str, file: LogFile, decoder: Decoder) -> Lookup:
    table = pa.Table.from_batches(decoder.decode([Piece(0, file)]), decoder.schema)
    if broken := table.filter(table["problem"].is_valid()).slice(0, 1).to_pylist():
        raise InputError(f"{file}, row {broken[0]['row']}: {broken[0]['problem']}")
    key, *values = decoder.columns
    table = table.filter(table[key].is_valid())
    if name == SKILLS_TABLE:  # An item with several skills may have a row for each.
        listed = table.group_by(key, use_threads=False).aggregate([("skill", "distinct")])
        table = pa.table({key: listed[key], "skill": pc.binary_join(listed["skill_distinct"], LIST_SEPARATOR)})
    if "timestamp" in values:
        values += TIME_COLUMNS.names
    columns = columns_of(table.select([key, *values]))
    new_content = is_first(group_ids(combine(*map(hash_text, columns.values()))))
    if clashes := columns[key].filter(new_content & ~is_first(group_ids(hash_text(columns[key]))))[:1].to_pylist():
        raise InputError(f"{file} has different rows for {clashes[0]!r}. Keep one.")
    return Lookup.of(name, columns)


def with_skills(log: Columns, skills: Lookup, checks_ids: bool) -> Columns:
    """A row whose item is not in the table is dropped. One whose item is there in another spelling is a bad row."""
    found = skills.rows_for(log["item"])
    is_unlisted = mask(found["item"].is_null()) & mask(log["item"].is_valid())
    drop, problem = where(is_unlisted, "item_not_in_skills_table"), log["problem"]
    if checks_ids and is_unlisted.any():
        is_respelled = is_unlisted & mask(pc.is_in(loose_form(log["item"]), loose_form(skills.columns["item"])))
        advice = " differs from an item of the skills table only in case or leading zeros. Set ids to loose or exact."
        problem = pc.coalesce(
            problem, where(is_respelled, pc.binary_join_element_wise("item ", log["item"], advice, ""))
        )
    return log | {"skill": found["skill"], "drop": pc.coalesce(log.get("drop", drop), drop), "problem": problem}
