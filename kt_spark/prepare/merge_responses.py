"""Merging rows into responses. Many logs write one answer as several rows, one for each of its skills.

In: a block of rows, in order. Out: `Responses`, each with its list of skills; and the rows that contradict each other.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.grouping import Index, Mask, group_ids, is_first, is_whole_range, run_starts, sorting, sorting_within
from kt_spark.arrays import Columns, codes, mask, ranks, where
from kt_spark.logs.source import Reader
from kt_spark.prepare.check_rows import count_bad
from kt_spark.prepare.evidence.tally import Tally, by_system
from kt_spark.prepare.order_rows import NO_TIME, Ordered
from kt_spark.prepare.rows import Rows, skills_as_text

MAX_SKILLS_ON_RESPONSE = 100
_QUARTER_HOUR = 900_000_000  # In every zone, midnight is a whole number of these.


@dataclass(frozen=True)
class Responses:
    """Each student's responses together and in order, and their skills."""

    # These have one entry for each response.
    rows: Rows  # Its first row.
    student: Index
    item: Index  # -1 if none.
    is_by_order: Mask  # False where its time placed it, and the log's `order` did not.
    is_tie: Mask  # Nothing but its place in the file puts it after the response before.
    has_several_skills: Mask
    # These have one entry for each response and skill, in the order of the responses.
    owner: Index  # The response.
    skill: pa.Array
    logged: Columns  # Predictions that were logged with the answers, by role.

    def where(self, keep: Mask) -> Responses:
        if keep.all():
            return self
        entries = keep[self.owner]
        return Responses(
            rows=self.rows.filter(keep),
            student=self.student[keep],
            item=self.item[keep],
            is_by_order=self.is_by_order[keep],
            is_tie=self.is_tie[keep],
            has_several_skills=self.has_several_skills[keep],
            owner=(np.cumsum(keep) - 1)[self.owner[entries]],
            skill=self.skill.filter(entries),
            logged={role: column.filter(entries) for role, column in self.logged.items()},
        )

    @property
    def first_skill(self) -> pa.Array:
        return self.skill.filter(run_starts(self.owner))


def merge(ordered: Ordered, reader: Reader, logged_roles: list[str], tally: Tally) -> tuple[Responses, Rows]:
    """The responses, and the rows that turn out to be bad. The outcome is no part of a response's key."""
    rows, time, item, tie_group = ordered.rows, ordered.time, ordered.item, ordered.tie_group
    has_order, logged_id = "order" in reader.layout.columns, codes(rows.response)
    if has_order and {"timestamp", "item"} <= reader.layout.columns.keys():
        tie_group = _share_across_skills(tie_group, ordered.student, time, item, rows.skills)
    # Rows that tie on time alone are different responses.
    has_no_key = (item < 0) & (logged_id < 0) & (not has_order)
    response = group_ids(tie_group, item, logged_id, np.where(has_no_key, np.arange(item.size), -1))
    is_head = is_first(response)

    entry_row, skill = _listed_skills(rows, response)  # An entry is one skill of one response.
    adds_skill = np.bincount(entry_row, minlength=response.size) > 0
    n_skills = np.bincount(response[entry_row])
    faults = _faults(rows, response, n_skills, adds_skill, reader)
    if not reader.has_row_order:
        alike = ~run_starts(tie_group, codes(skills_as_text(rows.skills))) & has_no_key
        faults["responses tie on time and skill, and a table's rows have no order. Add an order column."] = alike
    problems = [where(found, message) for message, found in faults.items() if found.any()]
    rows = replace(rows, problem=pc.coalesce(rows.problem, *problems))
    is_bad = mask(rows.problem.is_valid())

    count_bad(rows, tally)
    is_duplicate = ~adds_skill & ~is_bad
    tally.drop(rows.system, rows.time, is_duplicate, "duplicate")
    tally.drop(rows.system, rows.time, adds_skill & ~is_bad & ~_first_of_each(entry_row, response), "merged")
    _count_repeats(ordered, is_duplicate & ~ordered.is_by_order & (logged_id < 0), tally)

    responses = Responses(
        rows=rows.filter(is_head),
        student=ordered.student[is_head],
        item=item[is_head],
        is_by_order=ordered.is_by_order[is_head],
        is_tie=~run_starts(tie_group[is_head], time[is_head]),
        has_several_skills=n_skills > 1,
        owner=response[entry_row],
        skill=skill,
        logged={role: rows.extra[role].take(entry_row) for role in logged_roles},
    )
    responses = _apply_multi_skill(responses, str(reader.reading.multi_skill))
    return responses.where(~is_bad[is_head]), rows.filter(is_bad)


def _faults(rows: Rows, response: Index, n_skills: Index, adds_skill: Mask, reader: Reader) -> dict[str, Mask]:
    """For each thing that can be wrong with a response: the message, and the rows that it applies to."""
    shared = "student, order" if "order" in reader.layout.columns else "student, time"
    if "item" in reader.layout.columns:
        shared += " and item"
    n_rows, n_right = np.bincount(response), np.bincount(response, np.asarray(rows.correct))
    outcomes_differ = (
        f"this row has the same {shared} as another, so they are one response, but their outcomes differ. If they are "
        "different responses, name a column that tells them apart: --set columns.response=NAME, or "
        "--set columns.order=@row if the rows are in order."
    )
    too_many = f"a response has over {MAX_SKILLS_ON_RESPONSE} skills, the limit. Check skill_separator."
    faults = {outcomes_differ: (n_right > 0) & (n_right < n_rows), too_many: n_skills > MAX_SKILLS_ON_RESPONSE}
    if reader.reading.duplicates == "error":
        repeated = f"another row has the same {shared} and skill. Remove one, or set duplicates to merge."
        faults[repeated] = np.bincount(response, ~adds_skill) > 0
    return {message: of_response[response] for message, of_response in faults.items()}


def _count_repeats(ordered: Ordered, repeats: Mask, tally: Tally) -> None:
    """Duplicates that only a time identifies. With dates only they may be real attempts, which the whole log shows."""
    tally.remember("repeats", ordered.rows, repeats)
    for system, own in by_system(ordered.rows.system):
        account, times = tally.accounts[system], ordered.time[own]
        account.disorder["repeats"] += int(repeats[own].sum())
        account.has_time_of_day = bool((times[times != NO_TIME] % _QUARTER_HOUR).any())


def _share_across_skills(tie_group: Index, student: Index, time: Index, item: Index, skills: pa.Array) -> Index:
    """Rows with one student, time and item that each name another skill are one response, even if an export
    has numbered them apart. Where a skill comes under two numbers, the order does tell attempts apart."""
    if (run_starts(student)[1:] | (time[1:] > time[:-1])).all():
        return tie_group
    group = group_ids(student, time, item)
    first = is_first(group)
    if first.all():
        return tie_group
    listed = group_ids(group, codes(skills_as_text(skills)))
    repeats_skill = np.bincount(group, ~is_first(listed) & is_first(group_ids(listed, tie_group))) > 0
    return np.where(~repeats_skill[group] & (time != NO_TIME) & (item >= 0), tie_group[first][group], tie_group)


def _listed_skills(rows: Rows, response: Index) -> tuple[Index, pa.Array]:
    """Each response's distinct skills, the one that counts as first in front; and the row that lists each."""
    order = sorting_within(response, np.nan_to_num(np.asarray(rows.skill_rank), nan=np.inf))
    lists = rows.skills if is_whole_range(order, len(rows)) else rows.skills.take(order)
    skill, row = lists.flatten(), order[np.asarray(pc.list_parent_indices(lists))]
    if is_first(response).all():
        return row, skill
    is_new = is_first(group_ids(response[row], codes(skill)))
    return row[is_new], skill.filter(is_new)


def _first_of_each(entry_row: Index, response: Index) -> Mask:
    """The one row of each response that counts as kept."""
    found = np.zeros(response.size, np.bool_)
    found[entry_row[run_starts(response[entry_row])]] = True
    return found


def _apply_multi_skill(responses: Responses, rule: str) -> Responses:
    """`each` keeps all of a response's skills, `first` keeps one, and `joint` makes one new skill of them all."""
    owner, logged = responses.owner, responses.logged
    starts = run_starts(owner)
    if rule == "each" or starts.all():
        return responses
    if rule == "first":
        skill, logged = responses.first_skill, {role: p.filter(starts) for role, p in logged.items()}
    else:
        names = responses.skill.take(sorting(owner, ranks(responses.skill)))
        skill = pc.binary_join(pa.ListArray.from_arrays(np.append(np.flatnonzero(starts), owner.size), names), "~~")
        logged = {role: pa.array(np.bincount(owner, np.asarray(p)) / np.bincount(owner)) for role, p in logged.items()}
    return replace(responses, owner=owner[starts], skill=skill, logged=logged)
