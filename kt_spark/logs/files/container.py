"""What every kind of file offers: a header, and its columns in batches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

# What joins the elements of a cell that the file stores as a list.
LIST_SEPARATOR = "\x1f"
# A header is looked for among this many lines, which leaves room for a title.
MAX_TITLE_LINES = 30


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
# How many of these names are those of columns that some format knows.
CountKnown = Callable[[Sequence[str]], int]


class Container(ABC):
    header: list[str]
    # The first row of data, for formats that can only be told apart by their values.
    example: Sequence[str] = ()
    # What a message calls the number in `Batch.rows`.
    row_word = "row"
    encoding = "utf-8"
    # Once a file of xAPI statements has been read: MORE_PAGES or LAST_PAGE, if they came in pages.
    page_end: str | None = None

    @abstractmethod
    def batches(self, columns: list[int]) -> Iterator[Batch]:
        """These columns of the header, for every row."""

    def line_test(self) -> LineTest | None:
        """For a kind of file that can be cut between lines."""
        return None


class EmptyPart(Container):
    """What Spark or Hive writes for a task that had no rows."""

    def __init__(self) -> None:
        self.header = []

    def batches(self, columns: list[int]) -> Iterator[Batch]:
        return iter(())
