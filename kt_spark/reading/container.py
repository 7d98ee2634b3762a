"""What every kind of file offers: a header, and its columns in batches."""

from __future__ import annotations

import codecs
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kt_core.storage.location import Location

ENCODING_ADVICE = "Set encoding to the one it was saved in, such as --set encoding=cp1252 or utf-16."


class Batch(NamedTuple):
    rows: NDArray[np.int64]  # As a spreadsheet or editor would number them.
    columns: Sequence[pa.Array]
    problems: pa.Array | None = None  # Why each row could not be split into its columns.


class Share(NamedTuple):
    """The k-th of the n parts of a file that tasks read side by side."""

    k: int = 0
    n: int = 1
    # For text: where the part lies, how many lines come before it, and the whole file's columns.
    span: range | None = None
    lines_before: int = 0
    header: Sequence[str] = ()


# Whether each of some lines is one row. It is given their bytes, and where the line breaks are.
LineTest = Callable[[bytes, NDArray[np.int64]], bool]


class Container(ABC):
    header: list[str]
    # The first row of data, for formats that can only be told apart by their values.
    example: Sequence[str] = ()
    # What a message calls the number in `Batch.rows`.
    row_word = "row"

    @abstractmethod
    def batches(self, columns: list[int], encoding: str) -> Iterator[Batch]:
        """These columns of the header, for every row."""

    def line_test(self) -> LineTest | None:
        """For a kind of file that can be cut between lines."""
        return None


@lru_cache(maxsize=4096)  # A log of many small files repeats its header.
def normalised(column: str) -> str:
    """Headers match whatever their case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_\-\ufeff]+", "", column).casefold()


def open_bytes(location: Location, span: range | None = None) -> pa.NativeFile:
    if span is not None:
        return pa.BufferReader(read_span(location, span))
    return location.filesystem.open_input_stream(location.path, compression="detect")


def read_span(location: Location, span: range) -> bytes:
    with location.filesystem.open_input_file(location.path) as file:
        return bytes(file.read_at(len(span), span.start))


def open_text(location: Location, encoding: str, span: range | None = None) -> io.TextIOWrapper:
    with_mark = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    return io.TextIOWrapper(open_bytes(location, span), encoding=with_mark, newline="")
