"""Small steps between Arrow columns and NumPy arrays that the stages share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kt_core.grouping import Index, Mask

# Rows as named columns of equal length.
Columns = dict[str, pa.Array]


def columns_of(table: pa.Table | pa.RecordBatch) -> Columns:
    whole = (column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column for column in table.columns)
    return dict(zip(table.column_names, whole, strict=True))


def mask(condition: pa.Array) -> Mask:
    """Null counts as false."""
    return np.asarray(condition.fill_null(False) if condition.null_count else condition)


def is_one_of(text: pa.Array, *choices: str) -> Mask:
    """Whatever the case."""
    return mask(per_value(text, lambda value: value.casefold() in choices, pa.bool_()))


def where(condition: Mask, value: Any, otherwise: Any = None) -> pa.Array:
    if otherwise is None and isinstance(value, pa.Array) and not condition.any():
        return pa.nulls(condition.size, value.type)
    return pc.if_else(pa.array(condition), value, otherwise)


def per_value(text: pa.Array, function: Callable[[str], Any], kind: pa.DataType) -> pa.Array:
    """A Python function of each value, called once for each distinct one. Null stays null."""
    encoded = text.dictionary_encode()
    return pa.array([function(value) for value in encoded.dictionary.to_pylist()], kind).take(encoded.indices)


def numbers(text: pa.Array) -> NDArray[np.float64]:
    """With a point or a comma. NaN where the text is not a number."""
    is_number = pc.match_substring_regex(text, r"^[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?$")
    return np.asarray(pc.replace_substring(pc.if_else(is_number, text, None), ",", ".").cast(pa.float64()))


def codes(text: pa.Array) -> Index:
    """Equal values get equal numbers from 0, and null gets -1."""
    return np.asarray(text.dictionary_encode().indices.fill_null(-1)).astype(np.int64)


def contains(text: pa.Array, characters: str) -> bool:
    """Whether any value may hold one of these ASCII characters. It is far quicker than a look at each value."""
    content = text.buffers()[2]
    if content is None:
        return False
    as_bytes = content.to_pybytes()
    return any(mark in as_bytes for mark in characters.encode())


def plain(table: pa.Table) -> pa.Table:
    """With each column of dictionary type as the values that it stands for."""
    fields = [field.with_type(getattr(field.type, "value_type", field.type)) for field in table.schema]
    return table.cast(pa.schema(fields))


def index_of(text: pa.Array | pa.ChunkedArray, names: list[str]) -> Index:
    """Each value's place among the names, or -1."""
    encoded = (text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text).dictionary_encode()
    places = pc.index_in(encoded.dictionary, pa.array(names, pa.string())).fill_null(-1)
    return np.asarray(places).astype(np.int64)[np.asarray(encoded.indices)]


def is_among(text: pa.Array, names: Iterable[str]) -> Mask:
    return index_of(text, list(names)) >= 0


def ranks(text: pa.Array) -> Index:
    """Numbers that sort as the text does, with null first."""
    encoded = text.dictionary_encode()
    rank = np.full(len(encoded.dictionary) + 1, -1)
    rank[np.asarray(pc.sort_indices(encoded.dictionary))] = np.arange(rank.size - 1)
    return rank[np.asarray(encoded.indices.fill_null(-1))]
