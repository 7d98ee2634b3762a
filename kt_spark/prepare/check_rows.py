"""The rules that look at one row at a time.

In: a batch of the log, with a column of text for each role. Out: `Rows`, with their values read, and with a `problem`
on any that are bad. A row that is not a response at all, such as one with no skill, is counted and dropped here.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kt_core.grouping import Mask
from kt_core.hashing import Hashes, hash_text
from kt_spark.arrays import Columns, is_one_of, mask, numbers, per_value, where
from kt_spark.logs.files.headers import bare
from kt_spark.logs.source import Reader
from kt_spark.logs.values.dates import Clue
from kt_spark.logs.values.ids import has_lost_digits, loose_dictionary
from kt_spark.logs.values.outcomes import BLANK_WORDS, Scores, scores_of
from kt_spark.logs.values.skills import named_skills
from kt_spark.logs.values.times import is_calendar_time
from kt_spark.prepare.evidence.account import AFTER_UNTIL, BAD_ROW, BLANK_ROW, INACTIVE
from kt_spark.prepare.evidence.tally import Tally, by_system
from kt_spark.prepare.folds import hashed_folds
from kt_spark.prepare.rows import Rows
from kt_spark.study import CLUSTER_ROLE, Study

_BLANK_TIMES = (*BLANK_WORDS, "nat", "0", "0.0", "0000-00-00", "0000-00-00 00:00:00")
_PLACEMENT_SEED = 1 << 33  # No fold has this seed, so a block holds students of every fold.
# Orders that a spreadsheet may have spoiled: 1.234 could be thousands, and 1.2E+11 has lost its digits.
_SPOILED_NUMBER = r"^-?[1-9]\d{0,2}[.,]\d{3}$|\dE\+\d"
# 1973. A clock that starts at zero falls before it: in order, but at the wrong time.
_FIRST_DATE = 10**14


def student_hashes(students: pa.Array) -> Hashes:
    """Equal for ids that differ only in case or leading zeros, so that those meet in one block."""
    return hash_text(loose_dictionary(students), _PLACEMENT_SEED)


class _Places(NamedTuple):
    file: pa.Array
    row: pa.Array


@dataclass(frozen=True)
class RowRules:
    reader: Reader
    system: str
    study: Study
    # If given, the hashes of the only students whose rows are wanted.
    active: Hashes | None = None

    @cached_property
    def _active_index(self) -> pd.Index:
        return pd.Index(self.active)

    def apply(self, log: Columns, tally: Tally) -> Rows:
        """The rows that may be part of a response, and the bad ones. The others are only counted."""
        n = len(log["row"])
        system = log.get("system", pa.nulls(n, pa.string())).fill_null(self.system)
        log = log | {role: _respelled(log[role], self.study.spellings.get(role)) for role in ("student", "item")}
        order, whole_order = _orders(log["order"])
        student, time = student_hashes(log["student"]), np.asarray(log["time"].cast(pa.float64(), safe=False))
        too_late = time >= (np.inf if self.study.until is None else self.study.until)
        self._gather_clues(log, student, order if np.isnan(time).all() else time, too_late, tally)
        is_whole = mask(log["problem"].is_null())  # The row could be split into its columns.
        reasons = {
            BLANK_ROW: mask(log["blank"]),
            "repeated_header": self._is_header(log),
            AFTER_UNTIL: too_late & is_whole,
        }
        if self.active is not None:
            reasons[INACTIVE] = is_whole & (self._active_index.get_indexer(student) < 0)
            is_passed_over = reasons[INACTIVE] & ~too_late
            for name, own in by_system(system):
                tally.accounts[name].saw(log["time"].take(own[is_passed_over[own]]))
        numbers_of_rows = {"student_hash": student, "order_value": order, "whole_order": whole_order}
        log |= {name: pa.array(values) for name, values in numbers_of_rows.items()}
        log |= {"system": system, "given_system": log.get("system", system)}
        keep = _drop_and_count(system, log["time"], reasons, tally)
        if not keep.all():
            log = {role: column.filter(keep) for role, column in log.items()}
        return self._judge(log, tally)

    def _gather_clues(
        self, log: Columns, student: Hashes, moment: NDArray[np.float64], too_late: Mask, tally: Tally
    ) -> None:
        clues, places = tally.clues, _Places(log["file"], log["row"])
        for clue in pc.unique(log["time_clue"]).drop_null().to_pylist():
            tally.remember(clue, places, mask(pc.equal(log["time_clue"], clue)))
        if Clue.CALENDAR_TIME not in tally.examples:
            is_hour = mask(pc.equal(log["time_clue"], int(Clue.DATE_AND_HOUR)))
            tally.remember(Clue.CALENDAR_TIME, places, mask(is_calendar_time(log["time"])) & ~is_hour)
        clues.date_ends.update(pc.unique(log["date_ends"]).drop_null().to_pylist())
        clues.count_steps(np.asarray(log["file"]), student, moment)
        if self.study.until is not None and "order" in self.reader.layout.columns:
            clues.has_blank_times |= log["time"].null_count > 0
            clues.late_students = np.union1d(clues.late_students, student[too_late])

    def _is_header(self, log: Columns) -> Mask:
        """Files that were joined end to end keep their headers."""
        columns = self.reader.layout.columns

        def is_own_name(role: str, rows: pa.Array) -> Mask:
            return mask(per_value(rows, lambda text: bare(text) == bare(columns[role]), pa.bool_()))

        found = is_own_name("correct", log["correct"])
        return is_own_name("student", where(found, log["student"])) if found.any() else found

    def _judge(self, log: Columns, tally: Tally) -> Rows:
        reading, n = self.reader.reading, len(log["row"])
        false = pa.array(np.zeros(n, np.bool_))
        scores = scores_of(log["correct"], reading.outcomes, self.reader.layout.format.outcome_words)
        score, is_hint, no_outcome = scores
        is_partial = (score > 0) & (score < 1)
        cells = log["skill"].dictionary_encode()
        named = [named_skills(cell, reading) for cell in cells.dictionary.to_pylist()]
        has_no_skill = ~mask(pa.array(list(map(bool, named)), pa.bool_()).take(cells.indices))
        skills = self._kept_skills(named).take(cells.indices)
        if self.reader.is_separator_open or reading.ids == "loose":
            tally.clues.skill_cells.update(cells.dictionary.to_pylist())
        threshold = reading.partial_credit if isinstance(reading.partial_credit, float) else 1.0
        rows = Rows(
            system=log["system"],
            student=log["student"],
            student_hash=log["student_hash"],
            fold=self._fold(log),
            file=log["file"],
            row=log["row"],
            problem=pc.coalesce(log["problem"], *self._problems(log, scores)),
            time=log["time"],
            in_repeated_hour=log["in_repeated_hour"],
            order=log["order_value"],
            whole_order=log["whole_order"],
            response=log["response"],
            item=log["item"],
            skills=skills,
            skill_rank=log.get("skill_rank", pa.nulls(n, pa.float64())),
            correct=pa.array((score >= threshold).astype(np.int8)),
            is_hint=pa.array(is_hint),
            is_partial_credit=pa.array(is_partial),
            is_scaffold=log.get("is_scaffold", false),
            is_retry=log.get("is_retry", false),
            extra={role: log[role] for role in self.study.text_roles}
            | {role: pa.array(numbers(log[role])) for role in self.study.logged_roles},
        )
        of_format = log.get("drop", pa.nulls(n, pa.string()))  # The reasons that the format's own rules gave.
        reasons = {name: mask(pc.equal(of_format, name)) for name in pc.unique(of_format).drop_null().to_pylist()} | {
            "no_skill": has_no_skill,
            "placeholder_skill": mask(pc.equal(pc.list_value_length(skills), 0)),
            "blank_outcome": no_outcome & (reading.blank_outcomes == "drop"),
            "partial_credit": is_partial & (reading.partial_credit == "drop"),
            "hint": is_hint & (reading.hints == "drop"),
            "scaffolding": mask(rows.is_scaffold) & (reading.scaffolding == "drop"),
        }
        # A row that could not be split into its columns is bad, whatever seems to be in them.
        is_whole = mask(log["problem"].is_null())
        reasons = {name: found & is_whole for name, found in reasons.items()}
        rows = rows.filter(_drop_and_count(rows.system, rows.time, reasons, tally))
        count_bad(rows, tally)
        return rows

    def _kept_skills(self, named: list[list[str]]) -> pa.Array:
        """Without placeholders, and spelled as the settings or the saved models have them."""
        reading = self.reader.reading
        placeholders = reading.placeholder_skills or ()
        lists = pa.array(
            [[one for one in skills if one not in placeholders] for skills in named], pa.list_(pa.string())
        )
        names = _respelled(lists.values, self.reader.skill_spellings)
        return pa.ListArray.from_arrays(lists.offsets, _respelled(names, self.study.spellings.get("skill")))

    def _fold(self, log: Columns) -> pa.Array:
        """As text, because a log's own labels can be anything."""
        if "fold" in log:
            return log["fold"]
        folds = hashed_folds(log.get("fold_key", log["student"]), self.study.seed, self.study.folds)
        return pa.array(map(str, range(self.study.folds))).take(folds)

    def _problems(self, log: Columns, scores: Scores) -> list[pa.Array]:
        """For each check that some row fails: a column with its message, which is null in the other rows."""
        score, no_outcome, order = scores.value, scores.is_blank, np.asarray(log["order_value"])
        reading, columns, found = self.reader.reading, self.reader.layout.columns, []

        def check(role: str, is_wrong: Mask, expected: str, remedy: str) -> None:
            if is_wrong.any():
                value = per_value(where(is_wrong, log[role]), lambda text: repr(text[:80]), pa.string())
                start = f"column {columns.get(role, role)!r}: expected {expected}, found "
                found.append(
                    where(is_wrong, pc.binary_join_element_wise(start, value.fill_null("nothing"), f". {remedy}", ""))
                )

        check("student", mask(log["student"].is_null()), "the student", "Fill it in; NA and NULL count as missing.")
        for role in ("student", "item"):
            remedy = "It has lost digits, so different ids have become one. Export the column again as text."
            check(role, mask(has_lost_digits(log[role])), f"the whole id of the {role}", remedy)
        log = log | {"system": log["given_system"]}
        for role in {"system", "fold"} & columns.keys():
            check(role, mask(log[role].is_null()), f"the {role}", "Fill it in.")
        if CLUSTER_ROLE in columns:
            check(CLUSTER_ROLE, mask(log[CLUSTER_ROLE].is_null()), "a value to split by", "Fill it in.")
        if reading.blank_outcomes == "error":
            check("correct", no_outcome, "0 or 1", "Fill it in, or set blank_outcomes to drop or wrong.")
        remedy = "Correct it, or say what the log's values mean, as in --set outcomes.right=2 --set outcomes.wrong=1."
        check("correct", ~no_outcome & np.isnan(score), "0 or 1", remedy)
        if reading.partial_credit == "error":
            remedy = "If this is partial credit, set partial_credit to drop, wrong, or the score that counts as right."
            check("correct", (score > 0) & (score < 1), "0 or 1", remedy)
        if "order" in columns:
            remedy = "Write all its digits, with no thousands separator. For dates, use columns.timestamp instead."
            check("order", np.isnan(order), "a number", remedy)
        is_written = mask(log["timestamp"].is_valid()) & ~is_one_of(log["timestamp"], *_BLANK_TIMES)
        remedy = (
            "Write it like 2024-01-31 14:05:00+01:00. If it is a count, set time_unit; "
            "and if it names a zone such as CST or IST, set time_zone."
        )
        needs_time = is_written | ("order" not in columns)
        check("timestamp", mask(log["time"].is_null()) & needs_time, "a date or time", remedy)
        dates = [date for date in (self.study.since, self.study.until) if date is not None]
        if dates and min(dates) > _FIRST_DATE and mask(pc.less(log["time"], _FIRST_DATE)).any():
            remedy = "A number this small is no date to set against --since or --until. Write it like 2024-01-31."
            log = log | {"timestamp": pc.divide(log["time"], 1_000_000).cast(pa.string())}
            check("timestamp", mask(pc.less(log["time"], _FIRST_DATE)), "a date", remedy)
        return found


def _respelled(ids: pa.Array, spellings: dict[str, str] | None) -> pa.Array:
    return per_value(ids, lambda text: spellings.get(text, text), pa.string()) if spellings else ids


def _orders(text: pa.Array) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """The number; and the same as an integer where it is one, since long ids do not fit a double."""
    # An int64 holds any 18 digits, and any 19 that start below 9.
    is_digits = pc.and_(pc.ascii_is_decimal(text), pc.less_equal(pc.binary_length(text), 19))
    is_digits = mask(pc.and_(is_digits, pc.or_(pc.less(pc.binary_length(text), 19), pc.less(text, "9"))))
    whole = np.asarray(where(is_digits, text).cast(pa.int64()).fill_null(0))
    order = np.where(is_digits, whole, np.nan)
    if is_digits.sum() + text.null_count < len(text):
        rest = numbers(where(~is_digits & ~mask(pc.match_substring_regex(text, _SPOILED_NUMBER)), text))
        usable = np.abs(rest) < 2.0**53
        order = np.where(usable, rest, order)
        whole = np.where(usable, np.where(usable, rest, 0).astype(np.int64), whole)
    return order, whole


def _drop_and_count(systems: pa.Array, times: pa.Array, reasons: dict[str, Mask], tally: Tally) -> Mask:
    """The rows that no reason applies to. Each other row is counted under the first that does."""
    keep = np.ones(len(systems), np.bool_)
    for reason, applies in reasons.items():
        tally.drop(systems, times, applies & keep, reason)
        keep &= ~applies
    return keep


def count_bad(rows: Rows, tally: Tally) -> None:
    is_bad = mask(rows.problem.is_valid())
    tally.drop(rows.system, rows.time, is_bad, BAD_ROW)
    tally.remember(BAD_ROW, rows, is_bad, rows.problem)
