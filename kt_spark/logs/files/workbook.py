"""Spreadsheets: which of a workbook's sheets hold the log, and a sheet's cells as text."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from kt_core.errors import InputError, SettingsError, SetupError, suggest
from kt_spark.logs.files.container import MAX_TITLE_LINES, Batch, Container, CountKnown
from kt_spark.logs.files.listing import LogFile
from kt_spark.logs.files.streams import open_seekable

# A sheet is loaded whole, at about 32 bytes for each cell between its first and its last.
MAX_WORKBOOK_BYTES = 500 << 20
MAX_CELLS = 30_000_000
_ROWS_PER_BATCH = 50_000
_DIGITS_KEPT = 1e15  # A spreadsheet rounds a number from here on.
_AS_CSV = "Save the sheet as CSV, which has no limit."


def log_sheets(file: LogFile, count_known: CountKnown, chosen: Sequence[str]) -> list[LogFile]:
    """Those that the user has `chosen`, or else the one whose header has most known names."""
    _check_size(file)
    with _explained(file):
        sheets = _open(file).sheets_metadata
    names = [sheet.name for sheet in sheets]
    if unknown := [name for name in chosen if name not in names]:
        raise SettingsError(f"sheets: {file} has no sheet {unknown[0]!r}. {suggest(unknown[0], names)}")
    shown = [sheet.name for sheet in sheets if str(sheet.visible).endswith(".Visible") and "Work" in str(sheet.typ)]
    candidates = [replace(file, sheet=name) for name in chosen or shown or names]
    if chosen or len(candidates) == 1:
        return candidates
    scores = [count_known(Sheet(sheet, count_known).header) for sheet in candidates]
    best = [sheet for sheet, score in zip(candidates, scores, strict=True) if score == max(scores)]
    if len(best) > 1 and max(scores):
        listed = ",".join(str(sheet.sheet) for sheet in best)
        raise InputError(
            f"{file} has {len(best)} sheets that look like a log. "
            f"To read them all, --set 'sheets={listed}'; or name one."
        )
    return best[:1]


def _check_size(file: LogFile) -> None:
    """From the workbook's own directory and headings, before any cell is parsed."""
    size, cells = file.unpacked_size or file.size, 0
    if size <= MAX_WORKBOOK_BYTES and zipfile.is_zipfile(content := open_seekable(file)):
        archive = zipfile.ZipFile(content)
        size = sum(member.file_size for member in archive.infolist())
        for name in archive.namelist():
            if name.startswith("xl/worksheets/sheet"):
                extent = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', archive.open(name).read(4096))
                if extent:
                    cells = max(cells, _column_number(extent[1]) * int(extent[2]))
    if size > MAX_WORKBOOK_BYTES:
        raise InputError(f"{file} unpacks to over {MAX_WORKBOOK_BYTES >> 20} MB, the limit for a workbook. {_AS_CSV}")
    if cells > MAX_CELLS:
        raise InputError(f"{file} has a sheet that spans over {MAX_CELLS:,} cells, the limit. {_AS_CSV}")


def _column_number(letters: bytes) -> int:
    """A is 1, Z is 26 and AA is 27."""
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number


def _open(file: LogFile) -> Any:
    from python_calamine import CalamineWorkbook

    return CalamineWorkbook.from_filelike(io.BytesIO(open_seekable(file).read()))


@contextmanager
def _explained(file: LogFile) -> Iterator[None]:
    try:
        from python_calamine import CalamineError
    except ImportError:
        raise SetupError(f"To read {file}, every executor needs a library: pip install python-calamine") from None
    try:
        yield
    except CalamineError as error:
        raise InputError(
            f"Cannot read the workbook {file}: {error}. Save it again with no password, or as CSV."
        ) from None


@lru_cache(maxsize=1)  # The driver looks at a sheet several times.
def _load(file: LogFile) -> Any:
    with _explained(file):
        return _open(file).get_sheet_by_name(file.sheet, load_merged_cells=False)


class Sheet(Container):
    def __init__(self, file: LogFile, count_known: CountKnown) -> None:
        self.sheet = _load(file)
        rows = [list(map(_text, row)) for row in islice(self._rows(), MAX_TITLE_LINES + 1)] or [[]]
        scores = [(count_known(row), sum(map(bool, row)) > 1) for row in rows[:MAX_TITLE_LINES]]
        self.header_row = 1 + scores.index(max(scores))
        self.header = rows[self.header_row - 1]
        self.example = rows[self.header_row] if self.header_row < len(rows) else []

    def _rows(self) -> Iterator[list[Any]]:
        return iter(self.sheet.iter_rows()) if self.sheet.end else iter(())

    def batches(self, columns: list[int]) -> Iterator[Batch]:
        rows, first = islice(self._rows(), self.header_row, None), self.header_row + 1
        while some := list(islice(rows, _ROWS_PER_BATCH)):
            texts = [pa.array([_text(row[i]) for row in some], pa.string()) for i in columns]
            yield Batch(first + np.arange(len(some)), texts)
            first += len(some)


def _text(cell: Any) -> str:
    """Dates come out in ISO's order, and whole numbers with no decimal point."""
    if type(cell) is not float:
        return str(cell)
    if abs(cell) >= _DIGITS_KEPT:
        return f"{cell:.5E}"
    return str(int(cell)) if cell.is_integer() else repr(cell)
