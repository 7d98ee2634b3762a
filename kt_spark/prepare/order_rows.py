"""Putting each student's rows into the order of practice.

In: a block of `Rows`, as they arrived. Out: the same rows sorted, and a count of any signs that the order is wrong.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.grouping import Index, Mask, group_ids, run_starts, sorting, sorting_within
from kt_spark.arrays import codes, is_among, mask, ranks, where
from kt_spark.logs.source import Reader
from kt_spark.prepare.decisions import Decisions
from kt_spark.prepare.evidence.tally import Tally, by_system, place_in_log
from kt_spark.prepare.rows import Rows, skills_as_text

NO_TIME = np.iinfo(np.int64).max
_HOUR = 3_600_000_000


@dataclass(frozen=True)
class Ordered:
    rows: Rows
    student: Index
    item: Index  # -1 if none.
    time: Index  # NO_TIME if none.
    # Rows of one student with the same order, or with the same time if there is no order, share a number.
    tie_group: Index
    is_by_order: Mask  # False where the time decides, and the log's `order` does not.


def in_order(rows: Rows, reader: Reader, decisions: Decisions, tally: Tally) -> Ordered:
    """Rows that cannot be placed get a `problem`."""
    has_order = "order" in reader.layout.columns
    student = group_ids(codes(rows.student), codes(rows.system))
    ties = _tie_breakers(rows, reader, decisions)
    if not has_order:
        rows = _with_repeated_hour_told_apart(rows, student, ties[0], decisions)
    time = np.asarray(rows.time.fill_null(NO_TIME))
    numbers = [np.asarray(rows.order), np.asarray(rows.whole_order)] if has_order else []
    time_decides = is_among(rows.system, decisions.sorted_by_time) & has_order
    keys = numbers
    if time_decides.any():
        # An order that restarts says little about rows that tie on time, so the files' own order goes before it.
        is_ignored = time_decides & decisions.file_order.is_sorted
        keys = [np.where(time_decides, time, 0), *(np.where(is_ignored, 0, number) for number in numbers)]
        unplaced = where(time_decides & (time == NO_TIME), _NEEDS_TIME)
        rows = replace(rows, problem=pc.coalesce(rows.problem, unplaced))
    order = sorting_within(student, *keys, time, *ties)
    rows = rows.take(order)
    student, time, time_decides = student[order], time[order], time_decides[order]
    numbers, item = [number[order] for number in numbers], codes(rows.item)
    if time_decides.any():
        tie_group = group_ids(student, np.where(time_decides, time, 0), numbers[0].view(np.int64), numbers[1])
    else:
        tie_group = np.cumsum(run_starts(student, *(numbers or [time])), dtype=np.int64)
    ordered = Ordered(rows, student, item, time, tie_group, has_order & ~time_decides)
    if has_order:
        _count_disorder(ordered, ties[0][order] if reader.has_row_order else None, tally)
    return ordered


_NEEDS_TIME = "this row has no time, and the log's order starts again, so the row cannot be placed. Fill it in."
_AMBIGUOUS_TIME = (
    "this time is ambiguous: the clocks went back, so it came twice, and the rows around it do not show which is "
    "meant. Write the times with their offsets, or name a column that gives the order."
)


def _tie_breakers(rows: Rows, reader: Reader, decisions: Decisions) -> list[Index]:
    """Keys for rows that tie: their places in the files or, for a table with no row order, their contents."""
    if not reader.has_row_order:
        return [ranks(rows.item), ranks(rows.response), ranks(skills_as_text(rows.skills))]
    file = np.asarray(rows.file).astype(np.int64)
    place = place_in_log(file, np.asarray(rows.row))
    if backward := decisions.file_order.newest_first:
        return [np.where(np.isin(file, list(backward)), -place, place)]
    return [place]


def _with_repeated_hour_told_apart(rows: Rows, student: Index, place: Index, decisions: Decisions) -> Rows:
    """Where a student's rows step back within the hour that came twice, its second round has begun."""
    repeated = np.flatnonzero(mask(rows.in_repeated_hour))
    if not repeated.size:
        return rows
    time = np.asarray(rows.time.fill_null(0)).copy()
    # Clocks go back at most once in a month, so the month says which night this is.
    night = time[repeated] // (24 * 30 * _HOUR)
    order = sorting(student[repeated], night, place[repeated])
    repeated, starts = repeated[order], run_starts(student[repeated][order], night[order])
    own_night = np.cumsum(starts) - 1  # One number for each student and night.
    steps_back = ~starts & (np.diff(time[repeated], prepend=0) < 0)
    so_far = np.cumsum(steps_back)
    is_second_round = so_far > so_far[starts][own_night]
    time[repeated[is_second_round]] += _HOUR
    is_ambiguous = np.zeros(time.size, np.bool_)
    if decisions.file_order.is_sorted:
        is_ambiguous[repeated] = np.bincount(own_night, steps_back)[own_night] > 1
    else:
        is_ambiguous[repeated] = np.bincount(own_night, run_starts(time[repeated], own_night))[own_night] > 1
    problem = pc.coalesce(rows.problem, where(is_ambiguous, _AMBIGUOUS_TIME))
    return replace(rows, time=pa.array(time, mask=mask(rows.time.is_null())), problem=problem)


def _count_disorder(ordered: Ordered, place: Index | None, tally: Tally) -> None:
    """For rows sorted by the log's `order`. `place` is where each stood in the files."""
    student, time, item = ordered.student, ordered.time, ordered.item
    follows = ~run_starts(student) & ordered.is_by_order
    is_timed = (time != NO_TIME) & (np.roll(time, 1) != NO_TIME)
    steps_back = follows & is_timed & (time < np.roll(time, 1))
    same_order = follows & ~run_starts(ordered.tie_group)
    other_item, other_time = run_starts(item), run_starts(time)
    reuses_number = same_order & other_time & (other_item | (item < 0))
    # The items of one quiz may share a number, but then they stand together in the file.
    stands_apart = np.zeros_like(follows) if place is None else np.abs(np.diff(place, prepend=0)) > 1
    scattered = same_order & other_item & ~other_time & stands_apart
    if not (steps_back.any() or scattered.any()):
        signs = {"steps": follows}
    else:
        restarts = steps_back & np.isin(student, student[reuses_number])
        signs = {"steps": follows, "steps_back": steps_back, "restarts": restarts, "scattered": scattered}
        tally.remember("steps_back", ordered.rows, steps_back)
        tally.remember("scattered", ordered.rows, scattered)
    for system, own in by_system(ordered.rows.system):
        tally.accounts[system].disorder.update({name: int(found[own].sum()) for name, found in signs.items()})


def times_with_gaps_filled(time: pa.Array, student: Index) -> tuple[pa.Array, Mask]:
    """For responses in order: each blank time becomes that of the student's response before, or else after.

    Also returns where no later response of the student has a time.
    """
    index, is_timed = np.arange(student.size), mask(time.is_valid())
    before = np.maximum.accumulate(np.where(is_timed, index, 0))
    after = np.minimum.accumulate(np.where(is_timed, index, student.size - 1)[::-1])[::-1]
    has_before, has_after = (is_timed[other] & (student[other] == student) for other in (before, after))
    return time.take(pa.array(np.where(has_before, before, after), mask=~(has_before | has_after))), ~has_after
