"""The files of DKVMN, AKT and pyKT, which hold each student's whole history as lists."""

from __future__ import annotations

import csv
import re
import zlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kt_core.errors import InputError
from kt_spark.logs.files.container import Batch, Container
from kt_spark.logs.files.headers import normalised
from kt_spark.logs.files.listing import LogFile
from kt_spark.logs.files.streams import open_text

Lists = dict[str, list[str]]


class Stanza(NamedTuple):
    """A layout with several lines per student: a heading, and then one list per line."""

    name: str
    heading: tuple[str, ...]
    lines: tuple[str, ...]


_STANZAS = (
    Stanza("pykt_lines", ("student", "length"), ("item", "skill", "correct", "time", "duration")),
    Stanza("akt", ("index", "student"), ("item", "skill", "correct")),
    Stanza("akt", ("index", "student"), ("skill", "correct")),
    Stanza("dkvmn", ("length",), ("skill", "correct")),
)
_PYKT_COLUMNS = {
    "questions": "item",
    "concepts": "skill",
    "responses": "correct",
    "timestamps": "time",
    "isrepeat": "repeat",
    "selectmasks": "selected",
}
_STANZAS_TO_RECOGNISE = 50
_ROWS_PER_BATCH = 100_000


class _Sequences(Container):
    row_word = "line"

    def __init__(self, file: LogFile, encoding: str, name: str, first: Lists) -> None:
        self.file, self.encoding = file, encoding
        # The first column names the format, and holds nothing.
        self.header = [f"{name} sequence", "student", "order", "twin", "selected", "skill", "correct"]
        self.header += [role for role in ("item", "time") if role in first]

    @abstractmethod
    def _histories(self) -> Iterator[tuple[int, str, Lists]]:
        """Each history's line, student and lists."""

    def batches(self, columns: list[int]) -> Iterator[Batch]:
        lines: list[int] = []
        found: dict[str, list[str | None]] = {self.header[i]: [] for i in columns}

        def batch() -> Batch:
            return Batch(np.array(lines, np.int64), [pa.array(values, pa.string()) for values in found.values()])

        for line, lists in self._completed():
            n = len(lists["correct"])
            lines += [line] * n
            for name, values in found.items():
                values += lists.get(name) or [None] * n
            if len(lines) >= _ROWS_PER_BATCH:
                yield batch()
                lines, found = [], {name: [] for name in found}
        if lines:
            yield batch()

    def _completed(self) -> Iterator[tuple[int, Lists]]:
        """Each history's line, and its lists with student, order and twin.

        `twin` is a checksum of the history's skills, which copies of one student share.
        """
        last_order: Counter[str] = Counter()
        for line, student, lists in self._histories():
            if len(sizes := {len(values) for values in lists.values()}) != 1 or "correct" not in lists:
                raise InputError(
                    f"{self.file}, line {line}: this student's lists have lengths {sorted(sizes)}. "
                    "They must be equal: the file may have been cut short."
                )
            n, twin = len(lists["correct"]), str(zlib.crc32(",".join(lists.get("skill", [])).encode()))
            selected = lists.get("selected", ["1"] * n)
            steps = (starts and mark != "-1" for starts, mark in zip(_starts_response(lists), selected, strict=True))
            order = list(accumulate(steps, initial=last_order[student]))
            last_order[student] = order[-1]
            yield line, lists | {"student": [student] * n, "order": list(map(str, order[1:])), "twin": [twin] * n}


def _starts_response(lists: Lists) -> Iterator[bool]:
    """A response is written once per skill, so the same item with a new skill continues it."""
    if "repeat" in lists or not {"item", "skill"} <= lists.keys():
        yield from (mark != "1" for mark in lists.get("repeat", ["0"] * len(lists["correct"])))
        return
    last_item = None
    skills: set[str] = set()
    for item, skill in zip(lists["item"], lists["skill"], strict=True):
        starts = item != last_item or skill in skills
        if starts:
            skills = set()
        last_item = item
        skills.add(skill)
        yield starts


class Stanzas(_Sequences):
    def __init__(self, file: LogFile, encoding: str, stanza: Stanza, first: Lists) -> None:
        super().__init__(file, encoding, stanza.name, first)
        self.stanza = stanza

    @classmethod
    def recognise(cls, file: LogFile, head: str, encoding: str) -> Stanzas | None:
        if not re.match(r"\s*[\w.-]+(,[\w.-]+)?,*[ \t]*[\r\n]+\s*(\d|NA)", head):
            return None
        lines = list(islice(_lines(file, encoding), 12 * _STANZAS_TO_RECOGNISE))
        for stanza in _STANZAS:
            parsed = [(heading, lists) for _, heading, lists in _parse(iter(lines), stanza)]
            # The last may be cut short, which is reported with its line when the file is read.
            if all(_fits(stanza, *one) for one in parsed[:-1] or parsed):
                return cls(file, encoding, stanza, parsed[0][1])
        return None

    def _histories(self) -> Iterator[tuple[int, str, Lists]]:
        stanzas = _parse(_lines(self.file, self.encoding), self.stanza)
        for number, (line, heading, lists) in enumerate(stanzas, start=1):
            if len(heading) != len(self.stanza.heading):
                raise InputError(
                    f"{self.file}, line {line}: expected a heading of {' and '.join(self.stanza.heading)}. "
                    "A line above it may be missing."
                )
            # DKVMN's heading is a length, which students share, so they are named by their place.
            place = f"{self.file.folder.rpartition('/')[2]}/{self.file.name}#{number}"
            yield line, dict(zip(self.stanza.heading, heading, strict=True)).get("student", place), lists


class PyktTable(_Sequences):
    """pyKT's CSV files: a row per student or per piece of a history, with lists in quoted fields."""

    def __init__(self, file: LogFile, encoding: str) -> None:
        self.file, self.encoding = file, encoding
        first: Lists = next((lists for _, _, lists in self._histories()), {})
        super().__init__(file, encoding, "pykt", first)

    @staticmethod
    def matches(header: list[str]) -> bool:
        return {"uid", "concepts", "responses"} <= set(map(normalised, header))

    def _histories(self) -> Iterator[tuple[int, str, Lists]]:
        with open_text(self.file, self.encoding) as text:
            reader = csv.DictReader(text, restval="")
            reader.fieldnames = [normalised(name) for name in reader.fieldnames or []]
            for row in reader:
                lists = {role: row[name].split(",") for name, role in _PYKT_COLUMNS.items() if name in row}
                yield reader.line_num, row["uid"], lists


def _lines(file: LogFile, encoding: str) -> Iterator[tuple[int, list[str]]]:
    with open_text(file, encoding) as text:
        for number, line in enumerate(text, start=1):
            # A spreadsheet pads every line to the longest with commas.
            if content := line.strip().rstrip(","):
                yield number, [value.strip() for value in content.split(",")]


def _parse(lines: Iterator[tuple[int, list[str]]], stanza: Stanza) -> Iterator[tuple[int, list[str], Lists]]:
    for number, heading in lines:
        lists = {name: next(lines, (0, []))[1] for name in stanza.lines}
        yield number, heading, {name: values for name, values in lists.items() if values != ["NA"]}


def _fits(stanza: Stanza, heading: list[str], lists: Lists) -> bool:
    answers = lists.get("correct", [])
    return (
        len(heading) == len(stanza.heading)
        and bool(answers)
        and set(answers) <= {"0", "1"}
        and all(len(values) == len(answers) for values in lists.values())
    )
