"""The rules that look at one row: its values as numbers, and whether it can be part of a response."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kt_core.hashing import Hashes, hash_text
from kt_spark.account import AFTER_UNTIL, BAD_ROW, BLANK_ROW, INACTIVE, Tally, by_system
from kt_spark.arrays import Columns, Mask, is_one_of, mask, numbers, per_value, where
from kt_spark.reading.source import Reader
from kt_spark.reading.times import DAY_FIRST, MONTH_FIRST, UNDECIDED
from kt_spark.study import Study

_RIGHT = ("true", "t", "yes", "y", "correct", "right")
_WRONG = ("false", "f", "no", "n", "incorrect", "wrong")
_HINT = ("hint", "initial_hint", "hint_level_change")
_BLANK = ("na", "n/a", "nan", "null", "none", "#n/a", "\\n")
# Orders that a spreadsheet may have spoiled: 1.234 could be thousands, and 1.2E+11 has lost its digits.
_SPOILED_NUMBER = r"^-?[1-9]\d{0,2}[.,]\d{3}$|\dE\+\d"
# 1973. Read as seconds, 20240131 and a spreadsheet's 45322 fall before it: in order, but at the wrong time.
_FIRST_DATE = 10**14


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

    def apply(self, log: Columns, tally: Tally) -> pa.Table:
        """The rows that may be part of a response, and the bad ones. The others are only counted."""
        n = len(log["row"])
        system = log.get("system", pa.nulls(n, pa.string())).fill_null(self.system)
        time = np.asarray(log["time"].cast(pa.float64(), safe=False))
        too_late = time >= (np.inf if self.study.until is None else self.study.until)
        for kind in (UNDECIDED, DAY_FIRST, MONTH_FIRST) if log["date_order"].null_count < n else ():
            tally.remember(kind, log, mask(pc.equal(log["date_order"], kind)))
        is_whole = mask(log["problem"].is_null())
        reasons = {BLANK_ROW: mask(log["blank"]), AFTER_UNTIL: too_late & is_whole}
        if self.active is not None:
            reasons[INACTIVE] = is_whole & (self._active_index.get_indexer(hash_text(log["student"])) < 0)
            for name, own in by_system(system):
                tally.accounts[name].saw(log["time"].filter(own & reasons[INACTIVE] & ~too_late))
        log = _drop(log | {"system": system, "given_system": log.get("system", system)}, reasons, tally)
        return self._judge(log, tally)

    def _judge(self, log: Columns, tally: Tally) -> pa.Table:
        reading, n = self.reader.reading, len(log["row"])
        false = pa.array(np.zeros(n, np.bool_))
        score = np.asarray(per_value(log["correct"], _score, pa.float64()))
        no_outcome = mask(log["correct"].is_null()) | is_one_of(log["correct"], *_BLANK)
        is_partial, is_hint = (score > 0) & (score < 1), is_one_of(log["correct"], *_HINT)
        skills = per_value(log["skill"], self._skills, pa.list_(pa.string()))
        order, whole_order = _orders(log["order"])
        threshold = reading.partial_credit if isinstance(reading.partial_credit, float) else 1.0
        rows = {
            **{name: log[name] for name in ("system", "student", "file", "row", "time", "item", "response")},
            "problem": pc.coalesce(log["problem"], *self._problems(log, score, no_outcome, order)),
            "order": pa.array(order),
            "whole_order": pa.array(whole_order),
            "skills": skills,
            "skill_rank": log.get("skill_rank", pa.nulls(n, pa.float64())),
            "correct": pa.array((score >= threshold).astype(np.int8)),
            "fold": self._fold(log),
            "hints": pa.array(is_hint),
            "partial_credit": pa.array(is_partial),
            "scaffolding": log.get("is_scaffold", false),
            "is_retry": log.get("is_retry", false),
            **{role: log[role] for role in self.study.group_roles},
            **{role: pa.array(numbers(log[role])) for role in self.study.logged_roles},
        }
        own = log.get("drop", pa.nulls(n, pa.string()))
        reasons = {name: mask(pc.equal(own, name)) for name in pc.unique(own).drop_null().to_pylist()} | {
            "no_skill": mask(log["skill"].is_null()),
            "placeholder_skill": mask(pc.equal(pc.list_value_length(skills), 0)),
            "blank_outcome": no_outcome & (reading.blank_outcomes == "drop"),
            "partial_credit": is_partial & (reading.partial_credit == "drop"),
            "hint": is_hint & (reading.hints == "drop"),
            "scaffolding": mask(rows["scaffolding"]) & (reading.scaffolding == "drop"),
        }
        # A row that could not be split into its columns is bad, whatever seems to be in them.
        is_whole = mask(log["problem"].is_null())
        rows = _drop(rows, {name: found & is_whole for name, found in reasons.items()}, tally)
        count_bad(rows, mask(rows["problem"].is_valid()), rows["problem"], tally)
        return pa.table(rows)

    def _skills(self, text: str) -> list[str]:
        reading = self.reader.reading
        listed = dict.fromkeys(skill.strip() for skill in text.split(reading.skill_separator))
        return [skill for skill in listed if skill and skill not in (reading.placeholder_skills or ())]

    def _fold(self, log: Columns) -> pa.Array:
        """As text, because a log's own labels can be anything. The system is left out of the hash, so that a
        system has the same folds alone as beside others."""
        if "fold" in log:
            return per_value(log["fold"], lambda label: label.removesuffix(".0"), pa.string())
        folds = hash_text(log.get("fold_key", log["student"]), self.study.seed) % np.uint64(self.study.folds)
        return pa.array(map(str, range(self.study.folds))).take(folds)

    def _problems(
        self, log: Columns, score: NDArray[np.float64], no_outcome: Mask, order: NDArray[np.float64]
    ) -> list[pa.Array]:
        reading, columns, found = self.reader.reading, self.reader.layout.columns, []

        def check(role: str, is_wrong: Mask, expected: str, remedy: str) -> None:
            if is_wrong.any():
                value = per_value(where(is_wrong, log[role]), lambda text: repr(text[:80]), pa.string())
                start = f"column {columns.get(role, role)!r}: expected {expected}, found "
                found.append(
                    where(is_wrong, pc.binary_join_element_wise(start, value.fill_null("nothing"), f". {remedy}", ""))
                )

        check("student", mask(log["student"].is_null()), "the student", "Fill it in.")
        log = log | {"system": log["given_system"]}
        for role in {"system", "fold"} & columns.keys():
            check(role, mask(log[role].is_null()), f"the {role}", "Fill it in.")
        if reading.blank_outcomes == "error":
            check("correct", no_outcome, "0 or 1", "Fill it in, or set blank_outcomes to drop or wrong.")
        remedy = "Correct it; true/false and correct/incorrect are read too."
        check("correct", ~no_outcome & ~((score >= 0) & (score <= 1)), "0 or 1", remedy)
        if reading.partial_credit == "error":
            remedy = "If this is partial credit, set partial_credit to drop, wrong, or the score that counts as right."
            check("correct", (score > 0) & (score < 1), "0 or 1", remedy)
        if "order" in columns:
            remedy = "Write all its digits, with no thousands separator. For dates, use columns.timestamp instead."
            check("order", np.isnan(order), "a number", remedy)
        needs_time = "order" not in columns or (self.study.since, self.study.until) != (None, None)
        is_written = mask(log["timestamp"].is_valid()) & ~is_one_of(log["timestamp"], *_BLANK)
        remedy = "Write it like 2024-01-31 14:05:00+01:00, or set time_unit if it is a count of s, ms, us or ns."
        check("timestamp", mask(log["time"].is_null()) & (is_written | needs_time), "a date or time", remedy)
        dates = [date for date in (self.study.since, self.study.until) if date is not None]
        if dates and min(dates) > _FIRST_DATE and mask(pc.less(log["time"], _FIRST_DATE)).any():
            remedy = "A number this small is no date to set against --since or --until. Write it like 2024-01-31."
            log = log | {"timestamp": pc.divide(log["time"], 1_000_000).cast(pa.string())}
            check("timestamp", mask(pc.less(log["time"], _FIRST_DATE)), "a date", remedy)
        return found


def _score(text: str) -> float | None:
    word = text.casefold()
    if word in (*_RIGHT, *_WRONG, *_HINT):
        return float(word in _RIGHT)
    try:
        return float(word.replace(",", ".").replace("_", "?"))
    except ValueError:
        return None


def _orders(text: pa.Array) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """The number; and the same as an integer where it is one, since long ids do not fit a double."""
    is_digits = pc.and_(pc.ascii_is_decimal(text), pc.less_equal(pc.binary_length(text), 19))
    is_digits = mask(pc.and_(is_digits, pc.or_(pc.less(pc.binary_length(text), 19), pc.less(text, "9"))))
    whole = np.asarray(where(is_digits, text).cast(pa.int64()).fill_null(0))
    order = np.where(is_digits, whole, np.nan)
    if is_digits.sum() + text.null_count < len(text):
        rest = numbers(where(~is_digits & ~mask(pc.match_substring_regex(text, _SPOILED_NUMBER)), text))
        usable = np.abs(rest) < 2.0**53
        order, whole = (
            np.where(usable, rest, order),
            np.where(usable, np.where(usable, rest, 0).astype(np.int64), whole),
        )
    return order, whole


def _drop(rows: Columns, reasons: dict[str, Mask], tally: Tally) -> Columns:
    """The rows that no reason applies to. Each other row is counted under the first that does."""
    keep = np.ones(len(rows["row"]), np.bool_)
    for reason, applies in reasons.items():
        count(rows, applies & keep, reason, tally)
        keep &= ~applies
    return rows if keep.all() else {name: column.filter(keep) for name, column in rows.items()}


def count(rows: Columns, dropped: Mask, reason: str, tally: Tally) -> None:
    if dropped.any():
        for system, n in (pair.values() for pair in pc.value_counts(rows["system"].filter(dropped)).to_pylist()):
            tally.accounts[system].dropped[reason] += n


def count_bad(rows: Columns, bad: Mask, problem: pa.Array | str, tally: Tally) -> None:
    count(rows, bad, BAD_ROW, tally)
    tally.remember(BAD_ROW, rows, bad, problem)
