"""A column of any type as the text that a CSV file would have held."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.errors import InputError
from kt_spark.logs.files.container import LIST_SEPARATOR


def is_number_or_time(kind: pa.DataType) -> bool:
    tests = (pa.types.is_timestamp, pa.types.is_date, pa.types.is_integer, pa.types.is_floating)
    return any(test(kind) for test in tests)


def as_text(values: pa.Array, column: str, is_id: bool) -> pa.Array:
    """Trimmed, and null where empty. A list's elements are joined by LIST_SEPARATOR."""
    if pa.types.is_integer(values.type):
        return values.cast(pa.string())
    try:
        if pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
            values = pc.binary_join(values.cast(pa.list_(pa.string())), LIST_SEPARATOR)
        elif pa.types.is_floating(values.type):
            values = _floats_as_text(values, is_id)
        text = pc.utf8_trim_whitespace(values.cast(pa.string()))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"Column {column!r} holds {values.type}, not text or numbers ({error}).") from None
    return pc.if_else(pc.not_equal(text, ""), text, None)


def _floats_as_text(values: pa.Array, is_id: bool) -> pa.Array:
    """pandas stores whole numbers as floats once a column has a gap."""
    values = pc.if_else(pc.is_nan(values), None, values)
    is_whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
    as_integer = pc.if_else(is_whole, values, None).cast(pa.int64(), safe=False).cast(pa.string())
    text = pc.coalesce(as_integer, values.cast(pa.string()))
    numbers = np.asarray(values)
    # Past this size a float skips whole numbers. Such an id is written as a rounded number is, and refused as one.
    is_rounded = (np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)) & is_id
    if is_rounded.any():
        return pc.replace_with_mask(text, is_rounded, pa.array([f"{number:.5E}" for number in numbers[is_rounded]]))
    return text
