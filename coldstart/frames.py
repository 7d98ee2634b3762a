"""A pandas frame as a log. It is written to a temporary Parquet file, so that it is read by the rules for any file."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from kt_core.storage.location import Location
from kt_spark.logs.files.container import LIST_SEPARATOR


@contextmanager
def as_file(frame: pd.DataFrame) -> Iterator[str]:
    """Gives the file's path. The frame's index is left out."""
    columns = [_as_column(column) for _, column in frame.items()]
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "frame.parquet")
        Location.of(path).write_table(pa.Table.from_arrays(columns, list(map(str, frame.columns))))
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
