"""JSON Lines and JSON documents, xAPI statements among them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice, repeat
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kt_core.errors import InputError
from kt_core.storage.location import Location
from kt_spark.reading.container import Batch, Container, LineTest, Share, normalised, open_text

LIST_SEPARATOR = "~~"
MAX_DOCUMENT_CHARACTERS = 500_000_000  # Parsed, it takes several times as many bytes.
_RECORDS_IN_HEADER = 10_000
_RECORDS_PER_BATCH = 500  # Few enough to stay in the processor's cache.
_ACCOUNT = ("actor.account.homePage", "actor.account.name")
# The things that xAPI lets writers put in several ways. Each is a column, with the first of these that is there.
_OF_STATEMENTS = {
    "xapi.actor": ("xapi.account", "actor.mbox", "actor.mbox_sha1sum", "actor.openid"),
    "xapi.outcome": ("result.success", "result.score.scaled"),
    "xapi.time": ("timestamp", "stored"),
    "xapi.id": ("id",),
    "xapi.part_of": ("context.statement.id",),
    "xapi.object_type": ("object.objectType",),
    **{
        kind: (f"context.contextActivities.{kind}", f"context.contextActivities.{kind}.id")
        for kind in ("parent", "grouping", "category", "other")
    },
}
# Numbers stay as they were written, so that an id of 1.10 or of twenty digits survives.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


class Json(Container):
    """Nested keys become columns such as `result.success`."""

    row_word = "record"

    def __init__(self, location: Location, encoding: str, share: Share) -> None:
        self.location, self.encoding, self.share = location, encoding, share
        self._unread = _values(location, encoding, share.span)

    @cached_property
    def _first_values(self) -> list[Any]:
        return [] if self.share.header else list(islice(self._unread, _RECORDS_IN_HEADER))

    @cached_property
    def header(self) -> list[str]:  # type: ignore[override]
        names = dict.fromkeys(chain(self.share.header, *map(_names, filter(_is_object, self._first_values))))
        has_statements = "verb.id" in names and any(name.partition(".")[0] == "actor" for name in names)
        return list({normalised(name): name for name in (*(_OF_STATEMENTS if has_statements else ()), *names)}.values())

    def line_test(self) -> LineTest | None:
        with open_text(self.location, self.encoding) as text:
            return _has_a_record_a_line if _is_in_braces(_opening_lines(text)[-1]) else None

    def batches(self, columns: list[int], encoding: str) -> Iterator[Batch]:
        """JSON is Unicode, whatever encoding a format's CSV files have."""
        sources = [(self.header[i], *_OF_STATEMENTS.get(self.header[i], ())) for i in columns]
        wanted = {normalised(name) for name in chain(*sources)}
        wanted |= {normalised(name) for name in _ACCOUNT if "xapi.account" in wanted}
        values, row = chain(self._first_values, self._unread), 1 + self.share.lines_before
        while some := list(islice(values, _RECORDS_PER_BATCH)):
            found = dict.fromkeys(wanted, pa.nulls(len(some), pa.string()))
            for name, column in _columns(some, wanted):
                found[name] = pc.coalesce(found[name], column)
            if "xapi.account" in wanted:
                home, account = (found[normalised(name)] for name in _ACCOUNT)
                found["xapi.account"] = pc.binary_join_element_wise(home.fill_null(""), account, "#")
            yield Batch(
                row + np.arange(len(some)),
                [pc.coalesce(*(found[normalised(name)] for name in names)) for names in sources],
                pa.array([None if type(one) is dict else _problem(one) for one in some], pa.string()),
            )
            row += len(some)


def _values(location: Location, encoding: str, span: range | None) -> Iterator[Any]:
    with open_text(location, encoding, span) as text:
        lines = _opening_lines(text)
        is_lines = span or _is_in_braces(lines[-1])
        for document in map(_parse_line, chain(lines, text)) if is_lines else [_parse_whole(location, lines, text)]:
            statements = document.get("statements") if type(document) is dict else document
            if type(statements) is list:
                yield from statements
            else:
                yield document


def _parse_whole(location: Location, opening: list[str], rest: TextIO) -> Any:
    text = "".join([*opening, rest.read(MAX_DOCUMENT_CHARACTERS + 1)])
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise InputError(
            f"{location} is one JSON document of over {MAX_DOCUMENT_CHARACTERS:,} characters, the limit. "
            "Save it as JSON Lines, with a record on each line."
        )
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{location} is not valid JSON: {error}. Mend it, or export it again.") from None


def _opening_lines(text: TextIO) -> list[str]:
    """Up to the first that is not blank."""
    lines: list[str] = []
    while not lines or lines[-1].isspace():
        lines.append(text.readline(MAX_DOCUMENT_CHARACTERS + 1))
    return lines


def _is_in_braces(line: str) -> bool:
    return line.lstrip().startswith("{") and line.rstrip().endswith("}")


def _has_a_record_a_line(text: bytes, _: NDArray[np.int64]) -> bool:
    """A line may also be a list of records, or a page of statements."""
    return b'"statements"' not in text and not re.search(rb"\n[ \t]*\[", b"\n" + text)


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
    return "true" if value is True else "false" if value is False else None
