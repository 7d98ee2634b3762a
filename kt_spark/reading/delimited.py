"""CSV and its relatives."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from kt_core.errors import InputError
from kt_core.storage.location import Location
from kt_spark.reading.container import ENCODING_ADVICE, Batch, Container, LineTest, Share, open_bytes, open_text

MAX_ROW_BYTES = 8 << 20
_SEPARATORS = ",\t;|"
_MAX_TITLE_LINES = 30

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))


class Delimited(Container):
    """The header is the line, and the separator the character, that give the most known columns.

    `csv.Sniffer` guesses from counts of characters, which a title or a tab-separated file full of commas
    defeats. The names that we are looking for are better evidence.
    """

    def __init__(self, location: Location, head: str, known: Callable[[list[str]], int], share: Share) -> None:
        self.location, self.share = location, share
        lines = re.split(r"\r\n|\r|\n", head, maxsplit=_MAX_TITLE_LINES + 1)[: _MAX_TITLE_LINES + 1]
        best = (-1, 0)
        for number, line in enumerate(lines[:_MAX_TITLE_LINES]):
            for separator in [mark for mark in _SEPARATORS if mark in line] or [","]:
                fields = _split(line, separator)
                if (score := (known(fields), len(fields) > 1)) > best:
                    best, self.header, self.separator, self.header_line = score, fields, separator, number + 1
            if best[0] >= 3:
                break
        self.example = _split("".join(lines[self.header_line : self.header_line + 1]), self.separator)

    def line_test(self) -> LineTest:
        return _has_a_row_a_line

    def batches(self, columns: list[int], encoding: str) -> Iterator[Batch]:
        names = [str(index) for index in range(len(self.header))]
        misfits: list[pyarrow.csv.InvalidRow] = []
        lines_before = self.share.lines_before
        title_lines = 0 if lines_before else self.header_line - 1
        # Rows are read as bytes, so that text in a column we do not use can be in any encoding.
        reader = pyarrow.csv.open_csv(
            open_bytes(self.location, self.share.span),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=MAX_ROW_BYTES,
                skip_rows=title_lines,
                column_names=names,
                encoding="utf8" if encoding.startswith("utf-8") else encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=lambda row: misfits.append(row) or "skip",  # type: ignore[func-returns-value]
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.binary())),
        )
        n_read, has_line_breaks = 0, False
        for batch in reader:
            has_line_breaks = has_line_breaks or any(map(_has_line_break, batch.columns))
            places = 1 + title_lines + n_read + np.arange(len(batch))
            n_read += len(batch)
            skipped_at = np.array([row.number for row in misfits], dtype=np.int64) - np.arange(len(misfits))
            rows = lines_before + places + np.searchsorted(skipped_at, places, side="right")
            start = int(rows.size > 0 and rows[0] == self.header_line)
            yield Batch(rows[start:], [self._text(batch[i][start:], i, rows[start:]) for i in columns])
        if has_line_breaks or any("\n" in row.text for row in misfits):
            self._check_quotes(encoding)
        if misfits:
            fields, problems = zip(*(self._misfit(row.text) for row in misfits), strict=True)
            yield Batch(
                lines_before + np.array([row.number for row in misfits], dtype=np.int64),
                [pa.array([own[i] if i < len(own) else "" for own in fields], pa.string()) for i in columns],
                pa.array(problems, pa.string()),
            )

    def _text(self, values: pa.Array, column: int, rows: np.ndarray) -> pa.Array:
        try:
            return values.cast(pa.string())
        except pa.ArrowInvalid:
            pairs = zip(rows, values.to_pylist(), strict=True)
            row, value = next(pair for pair in pairs if pair[1].decode(errors="ignore").encode() != pair[1])
            raise InputError(
                f"{self.location}, row {row}, column {self.header[column]!r}: {value[:80]!r} is not UTF-8 text. "
                + ENCODING_ADVICE
            ) from None

    def _misfit(self, text: str) -> tuple[list[str], str | None]:
        """The fields and problem of a row of the wrong length. One that is blank or has spare separators has none."""
        fields = _split(text, self.separator)
        width = len(self.header)
        named_width = max((i + 1 for i, name in enumerate(self.header) if name.strip()), default=0)
        if not "".join(fields).strip() or (len(fields) >= named_width and not "".join(fields[width:]).strip()):
            return fields, None
        problem = (
            f"{len(fields)} fields where the header has {width}, in {text[:80]!r}. "
            f"Complete the row, or put quotes around values that hold {self.separator!r}."
        )
        return fields, problem

    def _check_quotes(self, encoding: str) -> None:
        """Arrow lets a quote that is never closed swallow the rows after it. Python's reader can refuse."""
        with open_text(self.location, encoding) as text:
            text.reconfigure(errors="replace")
            reader = csv.reader(text, delimiter=self.separator, strict=True)
            last_good = 0
            try:
                for _ in reader:
                    last_good = reader.line_num
            except csv.Error as error:
                raise InputError(
                    f"{self.location}, line {last_good + 1}: a quote is not closed where it should be ({error}). "
                    'Close it, and write a quote inside a quoted value as "".'
                ) from None


def _has_a_row_a_line(text: bytes, breaks: NDArray[np.int64]) -> bool:
    quotes = np.flatnonzero(np.frombuffer(text, np.uint8) == ord('"'))
    has_quoted_break = (np.searchsorted(quotes, breaks) % 2).any()
    return breaks.size > _MAX_TITLE_LINES and not has_quoted_break  # So the header is in the first part.


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _has_line_break(column: pa.Array) -> bool:
    content = column.buffers()[2]
    return content is not None and any(mark in content.to_pybytes() for mark in (b"\n", b"\r"))
