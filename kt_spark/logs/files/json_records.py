"""JSON Lines and JSON documents, learning events among them."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice, repeat
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kt_core.errors import InputError
from kt_spark.logs.files.container import LIST_SEPARATOR, Batch, Container, CountKnown, LineTest, Share
from kt_spark.logs.files.headers import normalised
from kt_spark.logs.files.json_events import ACCOUNT, ACCOUNT_KEYS, LAST_PAGE, MORE_PAGES, columns_of_standard
from kt_spark.logs.files.listing import LogFile
from kt_spark.logs.files.streams import open_text

MAX_DOCUMENT_CHARACTERS = 500_000_000  # Parsed, it takes several times as many bytes.
_RECORDS_IN_HEADER = 10_000
_RECORDS_PER_BATCH = 500  # Few enough to stay in the processor's cache.
_DEEPEST_WRAPPER = 3
# Numbers stay as they were written, so that an id of 1.10 or of twenty digits survives.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


class Json(Container):
    """Nested keys become columns such as `result.success`."""

    row_word = "record"

    def __init__(self, file: LogFile, encoding: str, count_known: CountKnown, share: Share) -> None:
        self.file, self.encoding, self.share = file, encoding, share
        self._count_known = count_known
        self._wrapper: tuple[str, ...] | None = None  # The keys that lead from a document to its records.
        self._unread = self._records(_documents(file, encoding, share.span))

    def _records(self, documents: Iterable[Any]) -> Iterator[Any]:
        for document in documents:
            if type(document) is dict and type(document.get("statements")) is list:
                self.page_end = MORE_PAGES if document.get("more") else LAST_PAGE
                document = document["statements"]
            elif type(document) is dict and "sensor" in document:  # A Caliper envelope.
                document = document.get("data")
            if self._wrapper is None and (first := _first_record(document)):
                known, keys = self._wrapper_of(first)
                lists = [key for key, value in first.items() if type(value) is list]
                # With no known name anywhere, a lone list is the best guess, for the message about missing columns.
                self._wrapper = tuple(lists) if not known and first is document and len(lists) == 1 else keys
            records = document if type(document) is list else [document]
            yield from _unwrapped(records, self._wrapper) if self._wrapper else records

    def _wrapper_of(self, record: dict[str, Any], depth: int = _DEEPEST_WRAPPER) -> tuple[int, tuple[str, ...]]:
        """The most known names that any inner record has, and the keys that lead to it, as in {"data": [...]}."""
        best: tuple[int, tuple[str, ...]] = self._count_known([*record, *_names(record)]), ()
        if depth == 0:
            return best
        for key, value in record.items():
            if (inner := _first_record(value)) is not None:
                score, path = self._wrapper_of(inner, depth - 1)
                if score > best[0]:
                    best = score, (key, *path)
        return best

    @cached_property
    def _first_values(self) -> list[Any]:
        return [] if self.share.header else list(islice(self._unread, _RECORDS_IN_HEADER))

    @cached_property
    def _keys(self) -> list[str]:
        return list(dict.fromkeys(chain(self.share.header, *map(_names, filter(_is_object, self._first_values)))))

    @cached_property
    def header(self) -> list[str]:  # type: ignore[override]
        """Empty for a file with no records, such as the last page of a query."""
        if not self._keys and (broken := next(filter(None, self._first_values), None)):
            _parse_whole(self.file, [str(broken)], io.StringIO())  # Says where the JSON goes wrong.
            raise InputError(f"{self.file}: {_problem(broken)}")
        return list({normalised(name): name for name in (*columns_of_standard(self._keys), *self._keys)}.values())

    def line_test(self) -> LineTest | None:
        with open_text(self.file, self.encoding) as text:
            is_lines = _is_in_braces(_opening_lines(text)[-1])
        return _has_a_record_a_line if is_lines and self.header and not self._wrapper else None

    def batches(self, columns: list[int]) -> Iterator[Batch]:
        of_standard = columns_of_standard(self._keys)
        sources = [(self.header[i], *of_standard.get(self.header[i], ())) for i in columns]
        wanted = {normalised(name) for name in chain(*sources)}
        if ACCOUNT in wanted:
            wanted |= set(map(normalised, ACCOUNT_KEYS))
        values, row = chain(self._first_values, self._unread), 1 + self.share.lines_before
        while some := list(islice(values, _RECORDS_PER_BATCH)):
            found = dict.fromkeys(wanted, pa.nulls(len(some), pa.string()))
            for name, column in _columns(some, wanted):
                found[name] = pc.coalesce(found[name], column)
            if ACCOUNT in wanted:
                home, account = (found[normalised(name)] for name in ACCOUNT_KEYS)
                found[ACCOUNT] = pc.binary_join_element_wise(home.fill_null(""), account, "#")
            yield Batch(
                row + np.arange(len(some)),
                [pc.coalesce(*(found[normalised(name)] for name in names)) for names in sources],
                pa.array([None if type(one) is dict else _problem(one) for one in some], pa.string()),
            )
            row += len(some)


def _documents(file: LogFile, encoding: str, span: range | None) -> Iterator[Any]:
    with open_text(file, encoding, span) as text:
        lines = _opening_lines(text)
        if span or _is_in_braces(lines[-1]):
            yield from map(_parse_line, chain(lines, text))
        else:
            yield _parse_whole(file, lines, text)


def _first_record(value: Any) -> dict[str, Any] | None:
    first = value[0] if type(value) is list and value else value
    return first if type(first) is dict else None


def _unwrapped(records: list[Any], keys: tuple[str, ...]) -> Iterator[Any]:
    """A record that lacks the wrapper is taken as it is."""
    for record in records:
        if keys and type(record) is dict and keys[0] in record:
            inner = record[keys[0]]
            yield from _unwrapped(inner if type(inner) is list else [inner], keys[1:])
        else:
            yield record


def _parse_whole(file: LogFile, opening: list[str], rest: TextIO) -> Any:
    text = "".join([*opening, rest.read(MAX_DOCUMENT_CHARACTERS + 1)])
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise InputError(
            f"{file} is one JSON document of over {MAX_DOCUMENT_CHARACTERS:,} characters, the limit. "
            "Save it as JSON Lines, with a record on each line."
        )
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{file} is not valid JSON: {error}. Mend it, or export it again.") from None


def _opening_lines(text: TextIO) -> list[str]:
    """Up to the first that is not blank."""
    lines: list[str] = []
    while not lines or lines[-1].isspace():
        lines.append(text.readline(MAX_DOCUMENT_CHARACTERS + 1))
    return lines


def _is_in_braces(line: str) -> bool:
    return line.lstrip().startswith("{") and line.rstrip().endswith("}")


def _has_a_record_a_line(text: bytes, _: NDArray[np.int64]) -> bool:
    """A line may also be a list of records, a page of statements or an envelope of events."""
    return b'"statements"' not in text and b'"sensor"' not in text and not re.search(rb"\n[ \t]*\[", b"\n" + text)


def _parse_line(line: str) -> Any:
    line = line.strip()
    try:
        value, end = _DECODER.raw_decode(line)
    except json.JSONDecodeError:
        return line or None
    return value if end == len(line) else line


def _is_object(value: Any) -> bool:
    return type(value) is dict


def _problem(value: Any) -> str | None:
    if value is None:
        return None
    return f"expected a JSON object, found {str(value)[:80]!r}. Mend it, or remove it."


def _names(record: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, inner in record.items():
        yield from _names(inner, f"{prefix}{key}.") if _is_object(inner) else [prefix + key]


def _columns(values: list[Any], wanted: set[str], prefix: str = "") -> Iterator[tuple[str, pa.Array]]:
    """The wanted columns of these records, by normalised name. Going key by key leaves the rest untouched."""
    records = [value if type(value) is dict else {} for value in values]
    for key in sorted(set().union(*records)):
        name = prefix + normalised(key)
        has_inner = any(one.startswith(f"{name}.") for one in wanted)
        if name in wanted or has_inner:
            inner = list(map(dict.get, records, repeat(key)))
            if has_inner:
                yield from _columns(inner, wanted, f"{name}.")
            if name in wanted:
                texts = [(one if type(one) is str else _text(one)) or None for one in inner]
                yield name, pa.array(texts, pa.string())


def _text(value: Any) -> str | None:
    if type(value) is list:
        parts = [part.get("id") if type(part) is dict else part for part in value]
        return LIST_SEPARATOR.join([str(part) for part in parts if part is not None])
    if type(value) is bool:
        return "true" if value else "false"
    return None
