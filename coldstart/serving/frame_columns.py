"""Which columns of a history, or of a frame of candidates, play which roles."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import pandas as pd
import pyarrow as pa

from coldstart.frames import as_table, column_at, header_of
from coldstart.serving.frame_reader import FrameReader
from kt_core.errors import InputError
from kt_spark.logs.files.headers import places_of
from kt_spark.logs.formats.declarations import FORMATS, PLAIN, USUAL_NAMES

Roles = dict[str, pa.Array]
SPLIT = "split"
PLAIN_NAMES = {role: str(name) for role, name in PLAIN.columns.items()} | {"response": "response_id"}


class FrameColumns:
    """A role's column has the name that it had in the training log, or else a plain log's, or else a usual one."""

    def __init__(self, reader: FrameReader, split_column: str | None) -> None:
        self._reader, trained = reader, reader.columns
        unused = {"item", "timestamp"} - trained.keys()
        self._names = {
            role: [trained.get(role, name), name] for role, name in PLAIN_NAMES.items() if role not in unused
        }
        if "step" in trained:  # The item is then made of two columns.
            self._names["item"] = [PLAIN_NAMES["item"]]
        others = reader.features.columns() | {SPLIT: split_column, "system": trained.get("system")}
        self._names |= {role: [name] for role, name in others.items() if name}
        self._format = next(format for format in FORMATS if format.name == reader.format)
        self._places = lru_cache(100)(self._places_in)

    def _places_in(self, header: tuple[str, ...]) -> dict[str, int]:
        def first(names: Any) -> list[int]:
            return [places[0] for name in names if (places := places_of(name, header))]

        found = {role: places[0] for role, names in self._names.items() if (places := first(names))}
        has_clock = {"order", "timestamp"} & found.keys()
        for role in (self._names.keys() & USUAL_NAMES.keys()) - found.keys():
            usual = {*first(USUAL_NAMES[role])} - {*found.values()}
            if len(usual) == 1 and not (has_clock and role in ("order", "timestamp")):
                found[role] = usual.pop()
        return found

    def of(self, frame: Any) -> Roles:
        frame = frame if isinstance(frame, pd.DataFrame) and frame.columns.is_unique else as_table(frame)
        return {role: column_at(frame, place) for role, place in self._places(header_of(frame)).items()}

    def is_own_export(self, frame: pd.DataFrame | pa.Table) -> bool:
        """Whether the frame is in the training log's format, and that has rules or side tables of its own."""
        if not (self._format.derive or self._reader.reading.side_tables):
            return False
        header = header_of(frame)
        if self._format is PLAIN:
            return "skill" not in self._places(header)
        return all(places_of(name, header) for name in self._format.signature)

    def require(self, frame: pd.DataFrame | pa.Table, what: str, roles: list[str]) -> None:
        header, trained = header_of(frame), self._reader.columns
        for role in roles:
            if role not in self._places(header):
                raise InputError(f"There is no column {self._names[role][0]!r} in the {what}. Add it.")
        if "step" in trained and "item" not in self._places(header) and places_of(trained["step"], header):
            raise InputError(f"In the {what}, give each step as `item_id`, spelled as `item` is in a run's responses.")

    def as_plain_log(self, columns: Roles) -> pa.Table:
        return pa.table({self._names[role][-1]: own for role, own in columns.items() if role not in (SPLIT, "system")})
