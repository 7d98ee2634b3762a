"""A frame as a log. It is written to a temporary Parquet file, so that it is read by the rules for any file."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from kt_core.errors import InputError
from kt_core.storage.location import Location
from kt_spark.logs.files.container import LIST_SEPARATOR


def is_frame(given: Any) -> bool:
    """One that is held in memory, by pandas, polars, Arrow or any library that speaks Arrow's interface."""
    return isinstance(given, pd.DataFrame) or hasattr(given, "__arrow_c_stream__") or _is_lazy(given)


def _is_lazy(given: Any) -> bool:
    return hasattr(given, "collect_schema") and hasattr(given, "collect")


def as_table(frame: Any) -> pa.Table:
    """A pandas frame's index is left out."""
    if not is_frame(frame):
        raise InputError(f"A frame comes from pandas, polars or Arrow, and this is a {type(frame).__name__}.")
    if isinstance(frame, pd.DataFrame):
        return pa.Table.from_arrays([_as_column(column) for _, column in frame.items()], list(map(str, frame.columns)))
    frame = frame.collect() if _is_lazy(frame) else frame
    # Through Arrow's interface, polars gives its text in a form that older versions of Arrow cannot write.
    return pa.table(frame.to_arrow() if hasattr(frame, "to_arrow") else frame)


def header_of(frame: pd.DataFrame | pa.Table) -> tuple[str, ...]:
    return tuple(map(str, frame.columns.tolist() if isinstance(frame, pd.DataFrame) else frame.column_names))


def column_at(frame: pd.DataFrame | pa.Table, place: int) -> pa.Array:
    """For a quick look at a few columns, which spares converting the others."""
    column = _as_column(frame[frame.columns[place]]) if isinstance(frame, pd.DataFrame) else frame.column(place)
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


@contextmanager
def as_file(table: pa.Table) -> Iterator[str]:
    """Gives the file's path."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "frame.parquet")
        Location.of(path).write_table(table)
        yield path


def _as_column(column: pd.Series) -> pa.Array:
    """A column of Python objects may mix numbers with text, and ids are text."""
    if column.dtype == object:
        column = column.map(_as_text, na_action="ignore")
    return pa.array(column, from_pandas=True)


def _as_text(cell: Any) -> str:
    if isinstance(cell, list | tuple | np.ndarray):
        return LIST_SEPARATOR.join(map(str, cell))
    return str(cell)
