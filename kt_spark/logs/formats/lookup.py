"""A table that rows of a log are looked up in."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.grouping import group_ids, is_first
from kt_core.hashing import hash_text
from kt_spark.arrays import Columns, mask, where


@dataclass(frozen=True)
class Lookup:
    """`columns` holds one row for each value of its first column."""

    name: str
    columns: Columns

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(hash_text(next(iter(self.columns.values()))))

    def rows_for(self, keys: pa.Array) -> Columns:
        """Null where a key is not listed."""
        rows = self._index.get_indexer(hash_text(keys))
        found = pa.array(rows, mask=(rows < 0) | mask(keys.is_null()))
        return {name: column.take(found) for name, column in self.columns.items()}

    def extend(self, log: Columns, keys: pa.Array | None = None) -> Columns:
        """The log with this table's columns, and a problem for each row whose key it lacks."""
        key = next(iter(self.columns))
        keys = log[key] if keys is None else keys
        found = self.rows_for(keys)
        advice = f" is not in the {self.name} table. Use the table that was published with the log."
        missing = where(mask(found.pop(key).is_null()), pc.binary_join_element_wise(keys, advice, ""))
        return log | found | {"problem": pc.coalesce(log["problem"], missing)}

    @classmethod
    def of(cls, name: str, columns: Columns) -> Lookup:
        """From the first row of each key."""
        keys = next(iter(columns.values()))
        first = is_first(group_ids(hash_text(keys))) & mask(keys.is_valid())
        return cls(name, {role: column.filter(first) for role, column in columns.items()})
