"""CSV and its relatives."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from kt_core.errors import InputError
from kt_spark.arrays import contains
from kt_spark.logs.files.container import MAX_TITLE_LINES, Batch, Container, CountKnown, LineTest, Share
from kt_spark.logs.files.headers import places_of
from kt_spark.logs.files.listing import LogFile
from kt_spark.logs.files.streams import ENCODING_ADVICE, MAX_ROW_BYTES, open_bytes, open_text

_SEPARATORS = ",\t;|"
_KNOWN_NAMES_OF_A_SURE_HEADER = 4
_QUOTED = '^"(([^"]|"")*)"$'

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))


class Delimited(Container):
    """The header is the line, and the separator the character, that give the most known columns.

    `csv.Sniffer` guesses from counts of characters, which a title or a tab-separated file full of commas
    defeats. The names that we are looking for are better evidence.
    """

    def __init__(self, file: LogFile, head: str, encoding: str, count_known: CountKnown, share: Share) -> None:
        self.file, self.encoding, self.share = file, encoding, share
        lines = re.split(r"\r\n|\r|\n", head, maxsplit=2 * MAX_TITLE_LINES)
        best = (-1, 0)
        for number, line in enumerate(lines[:MAX_TITLE_LINES]):
            # R's write.table puts spaces between quoted names.
            marks = _SEPARATORS + " " if '" "' in line else _SEPARATORS
            for separator in [mark for mark in marks if mark in line] or [","]:
                fields = _split(line, separator)
                if (score := (count_known(fields), len(fields) > 1)) > best:
                    best, self.header, self.separator, self.header_line = score, fields, separator, number + 1
            if best[0] >= _KNOWN_NAMES_OF_A_SURE_HEADER:
                break
        # DataShop quotes nothing, so a quote there is only something that a student typed.
        self.is_unquoted = self.separator == "\t" and bool(places_of("Anon Student Id", self.header))
        below = lines[self.header_line : -1] or lines[self.header_line :]  # The last may have been cut short.
        rows = [self._fields(line) for line in below if line.strip()]
        if _have_row_names(rows, self.header):
            self.header = ["", *self.header]
        self.example = rows[0] if rows else []

    def _fields(self, line: str) -> list[str]:
        if not self.is_unquoted:
            return _split(line, self.separator)
        return list(_unquoted(pa.array(line.split(self.separator))).to_pylist())

    def line_test(self) -> LineTest:
        return _is_long_enough if self.is_unquoted else _has_a_row_a_line

    def batches(self, columns: list[int]) -> Iterator[Batch]:
        names = [str(index) for index in range(len(self.header))]
        misfits: list[pyarrow.csv.InvalidRow] = []  # Rows with too many or too few fields.

        def set_aside(row: pyarrow.csv.InvalidRow) -> str:
            misfits.append(row)
            return "skip"

        lines_before = self.share.lines_before
        title_lines = 0 if lines_before else self.header_line - 1
        # Rows are read as bytes, so that text in a column we do not use can be in any encoding.
        reader = pyarrow.csv.open_csv(
            open_bytes(self.file, self.share.span),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=MAX_ROW_BYTES,
                skip_rows=title_lines,
                column_names=names,
                encoding="utf8" if self.encoding.startswith("utf-8") else self.encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                quote_char=False if self.is_unquoted else '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.binary())),
        )
        n_read, has_line_breaks = 0, False
        for batch in reader:
            has_line_breaks = has_line_breaks or any(contains(column, "\n\r") for column in batch.columns)
            places = 1 + title_lines + n_read + np.arange(len(batch))
            n_read += len(batch)
            # Each row's number also counts the misfits that came before it.
            skipped_at = np.array([row.number for row in misfits], dtype=np.int64) - np.arange(len(misfits))
            rows = lines_before + places + np.searchsorted(skipped_at, places, side="right")
            start = 1 if rows.size and rows[0] == self.header_line else 0  # Leaves out the header.
            yield Batch(rows[start:], [self._text(batch[i][start:], i, rows[start:]) for i in columns])
        if self.is_unquoted:
            misfits = self._rejoined(misfits)
        elif has_line_breaks or any("\n" in row.text for row in misfits):
            self._check_quotes()
        misfits = [row for row in misfits if lines_before + row.number != self.header_line]
        if misfits:
            fields, problems = zip(*(self._misfit(row.text) for row in misfits), strict=True)
            yield Batch(
                lines_before + np.array([row.number for row in misfits], dtype=np.int64),
                [pa.array([own[i] if i < len(own) else "" for own in fields], pa.string()) for i in columns],
                pa.array(problems, pa.string()),
            )

    def _text(self, values: pa.Array, column: int, rows: np.ndarray) -> pa.Array:
        try:
            text = values.cast(pa.string())
        except pa.ArrowInvalid:
            pairs = zip(rows, values.to_pylist(), strict=True)
            row, value = next(pair for pair in pairs if pair[1].decode(errors="ignore").encode() != pair[1])
            raise InputError(
                f"{self.file}, row {row}, column {self.header[column]!r}: {value[:80]!r} is not UTF-8 text. "
                + ENCODING_ADVICE
            ) from None
        return _unquoted(text) if self.is_unquoted else text

    def _rejoined(self, misfits: list[pyarrow.csv.InvalidRow]) -> list[pyarrow.csv.InvalidRow]:
        """A spreadsheet that saves such a file again does quote a cell with a line break, which cuts its row in two."""
        rows: list[pyarrow.csv.InvalidRow] = []
        for row, before in zip(misfits, [None, *misfits], strict=False):
            if before is not None and before.number + 1 == row.number and rows[-1].text.count('"') % 2:
                rows[-1] = rows[-1]._replace(text=f"{rows[-1].text}\n{row.text}")
            else:
                rows.append(row)
        return rows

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

    def _check_quotes(self) -> None:
        """Arrow lets a quote that is never closed swallow the rows after it. Python's reader can refuse."""
        with open_text(self.file, self.encoding) as text:
            text.reconfigure(errors="replace")
            reader = csv.reader(text, delimiter=self.separator, strict=True)
            last_good = 0
            try:
                for _ in reader:
                    last_good = reader.line_num
            except csv.Error as error:
                raise InputError(
                    f"{self.file}, line {last_good + 1}: a quote is not closed where it should be ({error}). "
                    'Close it, and write a quote inside a quoted value as "".'
                ) from None


def _have_row_names(rows: list[list[str]], header: list[str]) -> bool:
    """R's write.table numbers its rows, in a first column that the header leaves out."""
    if not rows or any(len(row) != len(header) + 1 for row in rows) or not any(row[-1].strip() for row in rows):
        return False
    names = [row[0] for row in rows]
    return len(set(names)) == len(names) and all(name.isdecimal() for name in names)


def _unquoted(text: pa.Array) -> pa.Array:
    """A spreadsheet or R may have saved the file again, with quotes around some whole fields."""
    if not contains(text, '"'):
        return text
    inner = pc.replace_substring(pc.replace_substring_regex(text, _QUOTED, r"\1"), '""', '"')
    return pc.if_else(pc.match_substring_regex(text, _QUOTED), inner, text)


def _is_long_enough(_: bytes, breaks: NDArray[np.int64]) -> bool:
    """So that the header is in the first part."""
    return breaks.size > MAX_TITLE_LINES


def _has_a_row_a_line(text: bytes, breaks: NDArray[np.int64]) -> bool:
    quotes = np.flatnonzero(np.frombuffer(text, np.uint8) == ord('"'))
    has_quoted_break = (np.searchsorted(quotes, breaks) % 2).any()
    return _is_long_enough(text, breaks) and not has_quoted_break


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
