"""Parquet and JSON, whose rows need no splitting."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from kt_core.errors import InputError
from kt_core.storage import Location
from kt_spark.reading.container import Batch, Container, Record, batches_of, normalised, open_text

LIST_SEPARATOR = "~~"
_ROWS_PER_BATCH = 250_000
_RECORDS_IN_HEADER = 10_000


class Parquet(Container):
    def __init__(self, location: Location, share: tuple[int, int] = (0, 1)) -> None:
        """`share` is (k, n): the k-th of n readers, each taking its own row groups."""
        self.file = pq.ParquetFile(location.path, filesystem=location.filesystem)
        self.header = self.file.schema_arrow.names
        self.share = share

    def batches(self, columns: list[int], encoding: str) -> Iterator[Batch]:
        names = [self.header[i] for i in columns]
        metadata = self.file.metadata
        sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        first, last = (len(sizes) * k // self.share[1] for k in (self.share[0], self.share[0] + 1))
        row = 1 + sum(sizes[:first])
        for group in range(first, last):
            for batch in self.file.iter_batches(_ROWS_PER_BATCH, [group], names, use_threads=False):
                yield Batch(row + np.arange(len(batch)), [batch[name] for name in names])
                row += len(batch)


class Json(Container):
    """JSON Lines, or one JSON document. Nested keys become columns such as `result.success`.

    xAPI statements get a few more columns, for the things that the standard lets writers put in several ways.
    """

    row_word = "record"

    def __init__(self, location: Location, encoding: str) -> None:
        self.location = location
        self._keys: dict[str, str] = {}
        for _ in islice(self._records(encoding), _RECORDS_IN_HEADER):
            pass
        self.header = list({key: name for name, key in self._keys.items()}.values())

    def batches(self, columns: list[int], encoding: str) -> Iterator[Batch]:
        return batches_of(self._records(encoding), [normalised(self.header[i]) for i in columns])

    def _records(self, encoding: str) -> Iterator[Record]:
        for number, value in enumerate(self._values(encoding), start=1):
            if not isinstance(value, dict):
                problem = f"expected a JSON object, found {str(value)[:80]!r}. Mend it, or remove it."
                yield Record(number, {}, None if value is None else problem)
                continue
            flat = dict(_flatten(value))
            if "actor" in value and "verb.id" in flat:
                flat = _statement_columns(flat) | flat
            for name in flat.keys() - self._keys.keys():
                self._keys[name] = normalised(name)
            yield Record(number, {self._keys[name]: text for name, text in flat.items()})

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


# Numbers stay as they were written, so that an id of 1.10 or of twenty digits survives.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def _parse_line(line: str) -> Any:
    try:
        return _DECODER.decode(line) if line.strip() else None
    except json.JSONDecodeError:
        return line.strip()


def _flatten(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str | None]]:
    for key, inner in value.items():
        if isinstance(inner, dict):
            yield from _flatten(inner, f"{prefix}{key}.")
        elif isinstance(inner, list):
            parts = (part.get("id") if isinstance(part, dict) else part for part in inner)
            yield prefix + key, LIST_SEPARATOR.join(str(part) for part in parts if part is not None)
        else:
            yield prefix + key, str(inner).lower() if isinstance(inner, bool) else inner


def _statement_columns(flat: dict[str, str | None]) -> dict[str, str | None]:
    def first(*names: str) -> str | None:
        return next((flat[name] for name in names if flat.get(name)), None)

    account = flat.get("actor.account.name")
    columns = {
        "xapi.actor": f"{flat.get('actor.account.homePage')}#{account}"
        if account
        else first("actor.mbox", "actor.mbox_sha1sum", "actor.openid"),
        "xapi.outcome": first("result.success", "result.score.scaled"),
        "xapi.time": first("timestamp", "stored"),
        "xapi.id": first("id"),
        "xapi.part_of": first("context.statement.id"),
        "xapi.object_type": first("object.objectType"),
    }
    for kind in ("parent", "grouping", "category", "other"):
        path = f"context.contextActivities.{kind}"
        columns[kind] = first(path, f"{path}.id")
    return columns
