"""JSON Lines and JSON documents, xAPI statements among them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.errors import InputError
from kt_core.storage import Location
from kt_spark.reading.container import Batch, Container, normalised, open_text

LIST_SEPARATOR = "~~"
_RECORDS_IN_HEADER = 10_000
_RECORDS_PER_BATCH = 2_000  # Few enough to stay in the processor's cache.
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

    def __init__(self, location: Location, encoding: str) -> None:
        self.location = location
        records = filter(_is_object, islice(self._values(encoding), _RECORDS_IN_HEADER))
        names = dict.fromkeys(chain.from_iterable(map(_names, records)))
        has_statements = "verb.id" in names and any(name.partition(".")[0] == "actor" for name in names)
        self._sources = _OF_STATEMENTS if has_statements else {}
        self.header = list({normalised(name): name for name in (*self._sources, *names)}.values())

    def batches(self, columns: list[int], encoding: str) -> Iterator[Batch]:
        sources = [(self.header[i], *self._sources.get(self.header[i], ())) for i in columns]
        wanted = {normalised(name) for name in chain(*sources, _ACCOUNT if self._sources else ())}
        values, row = self._values(encoding), 1
        while some := list(islice(values, _RECORDS_PER_BATCH)):
            found = dict.fromkeys(wanted, pa.nulls(len(some), pa.string()))
            for name, column in _columns(some, wanted):
                found[name] = pc.coalesce(found[name], pc.if_else(pc.equal(column, ""), None, column))
            if "xapi.account" in wanted:
                home, account = (found[normalised(name)] for name in _ACCOUNT)
                found["xapi.account"] = pc.binary_join_element_wise(home.fill_null(""), account, "#")
            yield Batch(
                row + np.arange(len(some)),
                [pc.coalesce(*(found[normalised(name)] for name in names)) for names in sources],
                pa.array(map(_problem, some), pa.string()),
            )
            row += len(some)

    def _values(self, encoding: str) -> Iterator[Any]:
        with open_text(self.location, encoding) as text:
            first = next((line for line in text if line.strip()), "")
            lines = chain([first], text)
            is_lines = first.lstrip().startswith("{") and first.rstrip().endswith("}")
            for document in map(_parse_line, lines) if is_lines else [self._parse_whole("".join(lines))]:
                statements = document.get("statements") if isinstance(document, dict) else document
                yield from statements if isinstance(statements, list) else [document]

    def _parse_whole(self, text: str) -> Any:
        try:
            return _DECODER.decode(text)
        except json.JSONDecodeError as error:
            raise InputError(f"{self.location} is not valid JSON: {error}. Mend it, or export it again.") from None


def _parse_line(line: str) -> Any:
    try:
        return _DECODER.decode(line) if line.strip() else None
    except json.JSONDecodeError:
        return line.strip()


def _is_object(value: Any) -> bool:
    return type(value) is dict


def _problem(value: Any) -> str | None:
    if value is None or _is_object(value):
        return None
    return f"expected a JSON object, found {str(value)[:80]!r}. Mend it, or remove it."


def _names(record: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, inner in record.items():
        yield from _names(inner, f"{prefix}{key}.") if _is_object(inner) else [prefix + key]


def _columns(values: list[Any], wanted: set[str], prefix: str = "") -> Iterator[tuple[str, pa.Array]]:
    """The wanted columns of these records, by normalised name. Going key by key leaves the rest untouched."""
    records = [value if type(value) is dict else {} for value in values]
    for key in dict.fromkeys(chain.from_iterable(records)):
        name = prefix + normalised(key)
        has_inner = any(one.startswith(f"{name}.") for one in wanted)
        if name in wanted or has_inner:
            inner = [record.get(key) for record in records]
            if has_inner:
                yield from _columns(inner, wanted, f"{name}.")
            if name in wanted:
                yield name, pa.array([one if type(one) is str else _text(one) for one in inner], pa.string())


def _text(value: Any) -> str | None:
    if isinstance(value, list):
        parts = (part.get("id") if _is_object(part) else part for part in value)
        return LIST_SEPARATOR.join(str(part) for part in parts if part is not None)
    return str(value).lower() if isinstance(value, bool) else None
