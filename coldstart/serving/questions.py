"""Reading one student's history and candidate questions, in a few milliseconds.

The whole prepare stage takes ten times as long. Most histories need none of its rules for rows: they have nothing to
drop, merge or doubt. Those are only sorted here, and any other goes through the stage.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coldstart.frames import as_table
from coldstart.serving.frame_columns import PLAIN_NAMES, SPLIT, FrameColumns, Roles
from coldstart.serving.frame_reader import FrameReader
from kt_core.column_names import AFTER, BEFORE
from kt_core.errors import InputError, NoResponsesError
from kt_core.grouping import Index
from kt_core.settings import Columns
from kt_ray.models.histories import Histories, index_in
from kt_ray.models.next_answers import Question
from kt_spark.arrays import numbers
from kt_spark.logs.decode import Decoder
from kt_spark.logs.formats.declarations import PLAIN
from kt_spark.logs.formats.layout import ColumnSearch
from kt_spark.logs.values.dates import Clock
from kt_spark.logs.values.skills import loose_spellings, named_skills
from kt_spark.logs.values.times import parse_times


class _Rows(NamedTuple):
    """One for each response and skill."""

    response: Index  # From 0.
    skill: list[str]
    item: list[str | None]
    time: NDArray[np.float64]
    correct: NDArray[Any]
    features: dict[str, NDArray[Any]]  # By their names in `responses`.


class Asked(NamedTuple):
    question: Question
    # Each has one value, or is None if it was not given.
    student: pa.Array | None
    split_value: pa.Array | None
    systems: pa.Array | None  # That of each row of the history.


class QuestionReader:
    def __init__(self, reader: FrameReader, split_column: str | None) -> None:
        self._reader, self._reading = reader, reader.reading
        reading = reader.reading
        self._clock = Clock(reading.time_zone, reading.time_unit, bool(reading.day_first), bool(reading.year_first))
        ids = {"loose_ids": reading.ids == "loose", "keeps_ids_as_written": reader.keeps_ids_as_written}
        self._decoder = Decoder(ColumnSearch({}), {}, missing_values=tuple(reading.missing_values), **ids)  # type: ignore[arg-type]
        self._columns = FrameColumns(reader, split_column)
        self._skills_of = lru_cache(100_000)(self._skills_in)

    def read(self, history: pd.DataFrame | pa.Table, candidates: pd.DataFrame) -> Asked:
        features, n_past = self._reader.features, len(history)
        past, following = self._columns.of(history) if n_past else {}, self._columns.of(candidates)
        is_own_export = n_past > 0 and self._columns.is_own_export(history)
        if n_past and not is_own_export:
            self._columns.require(history, "history", ["skill", "correct", *features.columns()])
        self._columns.require(candidates, "candidates", ["skill", *features.columns(features.before)])
        student, value = (self._one_value(role, past, following) for role in ("student", SPLIT))
        try:
            rows = None if is_own_export else self._if_plain(past, n_past)
            rows = rows or self._prepared(as_table(history) if is_own_export else None, past, n_past)
        except NoResponsesError:
            rows = self._rows({}, np.arange(0), np.empty(0), np.empty(0))
        return Asked(_joined(rows, self._candidates(following, len(candidates))), student, value, past.get("system"))

    def _one_value(self, role: str, *frames: Roles) -> pa.Array | None:
        column = next((own[role] for own in frames if role in own), None)
        if column is None:
            return None
        names = self._ids("student" if role == "student" else "group", pc.unique(column))
        if role == "student" and len(set(names)) > 1:
            raise InputError(f"The history has {len(set(names))} students. Give `next` one's, or use `predict`.")
        return None if names[0] is None else pa.array(names[:1])

    def _ids(self, role: str, column: pa.Array) -> list[str | None]:
        names: list[str | None] = self._decoder.text_of(role, role, column).to_pylist()
        spellings = self._reader.spellings.get(role)
        return [name and spellings.get(name, name) for name in names] if spellings else names

    def _skills_in(self, cell: str | None) -> list[str]:
        reading, skills = self._reading, named_skills(cell or "", self._reading)
        skills = [skill for skill in skills if skill not in (reading.placeholder_skills or ())]
        loose = {}
        if reading.ids == "loose":
            loose = loose_spellings([cell or ""], str(reading.skill_separator), self._reader.saved_skills)
        for spellings in (loose, self._reader.spellings.get("skill", {})):
            skills = [spellings.get(skill, skill) for skill in skills]
        if reading.multi_skill == "joint" and skills:
            return ["~~".join(sorted(skills))]
        return sorted(set(skills[:1] if reading.multi_skill == "first" else skills))

    def _rows(self, columns: Roles, order: Index, time: NDArray[np.float64], correct: NDArray[Any]) -> _Rows:
        """Each row of the frame is one response. They are taken in this order."""
        cells = self._ids("cell", columns["skill"]) if order.size else []
        skills = [self._skills_of(cells[row]) for row in order.tolist()]
        response = np.repeat(np.arange(order.size), list(map(len, skills)))
        rows = order[response]
        items = self._ids("item", columns["item"]) if "item" in columns else [None] * order.size
        features = {name: self._feature(name, columns, order.size)[rows] for name in self._reader.features.columns()}
        skill, item = [skill for own in skills for skill in own], [items[row] for row in rows.tolist()]
        return _Rows(response, skill, item, time[rows], correct[rows], features)

    def _feature(self, name: str, columns: Roles, n: int) -> NDArray[Any]:
        text = self._decoder.text_of("feature:", name, columns.get(name, pa.nulls(n, pa.string())))
        return numbers(text) if name in self._reader.saved_numbers else np.array(text.to_pylist(), object)

    def _seconds(self, columns: Roles, n: int) -> NDArray[np.float64]:
        if "timestamp" not in columns:
            return np.full(n, np.nan)
        column = columns["timestamp"]
        if pa.types.is_large_string(column.type) or pa.types.is_null(column.type):
            column = column.cast(pa.string())
        return np.asarray(parse_times(column, self._clock).time.to_numpy(zero_copy_only=False) / 1e6)

    def _if_plain(self, columns: Roles, n: int) -> _Rows | None:
        """None if any rule for rows might apply."""
        reading, outcomes = self._reading, self._reading.outcomes
        numeric = {role: columns[role].to_numpy(zero_copy_only=False) for role in {"correct", "order"} & {*columns}}
        has_own_words = outcomes.right or outcomes.wrong or outcomes.blank
        if has_own_words or any(own.dtype.kind not in "biuf" for own in numeric.values()):
            return None
        correct, time = numeric.get("correct", np.empty(0)), self._seconds(columns, n)
        has_times = "timestamp" in columns
        key = numeric.get("order", time if has_times else np.arange(n))
        order = np.argsort(key, kind="stable")
        clocks = [key, time] if has_times else [key]
        if not (((correct == 0) | (correct == 1)).all() and all(_rises(own[order]) for own in clocks)):
            return None
        rows = self._rows(columns, order, time, correct)
        firsts = np.flatnonzero(np.diff(rows.response, prepend=-1))
        items = [item for row in firsts.tolist() if (item := rows.item[row])]
        drops_retries = self._reader.drops_retries or reading.retries in ("first", "first_ever")
        lacks_a_skill, repeats_an_item = firsts.size < n, len(set(items)) < len(items)
        return None if lacks_a_skill or (drops_retries and repeats_an_item) else rows

    def _prepared(self, export: pa.Table | None, columns: Roles, n: int) -> _Rows:
        """`export` is the history as it was given, if it needs the rules of its own format."""
        # One student's rows are too few to show whether an export copies answers.
        changed: dict[str, Any] = {"copied_answers": "keep"}
        if export is None:
            made_up = {"student": pa.repeat("student", n)}
            if not {"order", "timestamp"} & columns.keys():
                made_up["order"] = pa.array(np.arange(n))
            export = self._columns.as_plain_log(columns | made_up)
            named = Columns(response=PLAIN_NAMES["response"] if "response" in columns else None)
            changed |= {"format": PLAIN.name, "columns": named, "side_tables": {}, "skill_model": None}
        rows = self._reader.prepare(export, reading=self._reading.model_copy(update=changed)).responses
        return _Rows(
            rows["position"].to_numpy() - 1,
            rows["skill"].to_pylist(),
            rows["item"].to_pylist(),
            rows["timestamp"].cast(pa.int64()).to_numpy() / 1e6,
            rows["correct"].to_numpy(),
            {name: rows[name].to_numpy() for name in self._reader.features.columns()},
        )

    def _candidates(self, columns: Roles, n: int) -> _Rows:
        time = self._seconds(columns, n)
        if "timestamp" in columns and np.isnan(time).sum() > columns["timestamp"].null_count:
            raise InputError("A candidate's timestamp cannot be read. Write it like 2024-01-31 14:05, or leave it out.")
        rows = self._rows(columns, np.arange(n), time, np.zeros(n))
        if without := set(range(n)).difference(rows.response.tolist()):
            raise InputError(f"Candidate {min(without) + 1} has no skill. Give each candidate one.")
        return rows


def _rises(values: NDArray[Any]) -> bool:
    """Whether each value is above the one before, and none is NaN."""
    return bool((values[1:] > values[:-1]).all() and not np.isnan(values[-1:].astype(np.float64)).any())


def _joined(past: _Rows, candidates: _Rows) -> Question:
    """A candidate with no time, or an earlier one, is taken to follow the last response at once."""
    n_responses = past.response[-1] + 1 if past.skill else 0
    time = np.fmax(candidates.time, past.time[-1] if past.skill else np.nan)
    skill, item = (np.array(names, object) for names in (past.skill + candidates.skill, past.item + candidates.item))
    skills, items = (np.array(sorted({*names.tolist()} - {None}), object) for names in (skill, item))
    features = {name: np.concatenate([own, candidates.features[name]]) for name, own in past.features.items()}
    before, after = (
        {name.removeprefix(prefix): own for name, own in features.items() if name.startswith(prefix)}
        for prefix in (BEFORE, AFTER)
    )
    rows = Histories(
        offsets=np.array([0, skill.size]),
        position=1 + np.append(past.response, np.full(time.size, n_responses)).astype(np.int32),
        skill=index_in(skill, skills)[:-1],
        item=index_in(item, items)[:-1],
        time=np.append(past.time, time),
        correct=np.append(past.correct, candidates.correct).astype(np.int8),
        skills=skills,
        items=items,
        before=before,
        after=after,
    )
    return Question(rows, candidates.response)
