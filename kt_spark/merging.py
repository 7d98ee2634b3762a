"""From rows to responses, for a block of whole students: put them in order, and merge a response's rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kt_spark.account import Tally, by_system
from kt_spark.arrays import (
    Columns,
    Index,
    Mask,
    changes,
    codes,
    group_ids,
    is_first,
    mask,
    ranks,
    sorting,
    sorting_within,
    taken,
    where,
)
from kt_spark.ordering import NO_TIME, in_order
from kt_spark.reading.source import Reader
from kt_spark.rules import count, count_bad
from kt_spark.study import Decisions

MAX_SKILLS_ON_RESPONSE = 100
_QUARTER_HOUR = 900_000_000  # In every zone, midnight is a whole number of these.


@dataclass(frozen=True)
class Responses:
    """Each student's responses together and in order, and their skills."""

    # One row per response: the columns of its first row.
    columns: Columns
    student: Index
    item: Index  # -1 if none.
    is_tie: Mask  # Nothing but its place in the file puts it after the response before.
    has_several_skills: Mask
    # One row per response and skill, in the order of the responses: `skill`, and logged predictions.
    skills: Columns
    owner: Index

    def where(self, keep: Mask) -> Responses:
        if keep.all():
            return self
        entries = keep[self.owner]
        return Responses(
            {name: column.filter(keep) for name, column in self.columns.items()},
            self.student[keep],
            self.item[keep],
            self.is_tie[keep],
            self.has_several_skills[keep],
            {name: column.filter(entries) for name, column in self.skills.items()},
            (np.cumsum(keep) - 1)[self.owner[entries]],
        )

    @property
    def first_skill(self) -> pa.Array:
        return self.skills["skill"].filter(changes(self.owner))


def merge(
    table: pa.Table, reader: Reader, decisions: Decisions, logged: list[str], tally: Tally
) -> tuple[Responses, pa.Table]:
    """The responses, and the rows that turn out to be bad. The outcome is no part of a response's key."""
    reading, has_order = reader.reading, "order" in reader.layout.columns
    ordered = in_order(table, reader, decisions, tally)
    rows, student, time, item, moment = ordered.rows, ordered.student, ordered.time, ordered.item, ordered.moment
    rows |= {"is_by_order": pa.array(ordered.is_by_order)}
    told_apart = codes(rows["response"])
    if has_order and {"timestamp", "item"} <= reader.layout.columns.keys():
        moment = _share_across_skills(moment, student, time, item, rows["skills"])
    # Rows that tie on time alone are different responses.
    has_no_key = (item < 0) & (told_apart < 0) & (not has_order)
    response = group_ids(moment, item, told_apart, np.where(has_no_key, np.arange(item.size), -1))
    is_head = is_first(response)

    entry_row, skill = _listed_skills(rows, response)
    adds_skill = np.bincount(entry_row, minlength=response.size) > 0
    n_skills = np.bincount(response[entry_row])
    n_rows, n_right = np.bincount(response), np.bincount(response, np.asarray(rows["correct"]))
    shared = f"student, {'order' if has_order else 'time'}" + " and item" * ("item" in reader.layout.columns)
    faults = {
        f"this row has the same {shared} as another, so they are one response, but their outcomes differ. If they are "
        "different responses, name a column that tells them apart: --set columns.response=NAME, or "
        "--set columns.order=@row if the rows are in order.": (n_right % n_rows > 0)[response],
        f"a response has over {MAX_SKILLS_ON_RESPONSE} skills, the limit. Check skill_separator.": (
            n_skills > MAX_SKILLS_ON_RESPONSE
        )[response],
        f"another row has the same {shared} and skill. Remove one, or set duplicates to merge.": (
            np.bincount(response, ~adds_skill) * (reading.duplicates == "error") > 0
        )[response],
    }
    if not reader.has_row_order:
        alike = ~changes(moment, codes(_as_text(rows["skills"]))) & has_no_key
        faults["responses tie on time and skill, and a table's rows have no order. Add an order column."] = alike
    problem = pc.coalesce(rows["problem"], *(where(found, text) for text, found in faults.items() if found.any()))
    is_bad = mask(problem.is_valid())
    count_bad(rows, is_bad, problem, tally)
    count(rows, ~adds_skill & ~is_bad, "duplicate", tally)
    # With dates only, these may be real attempts. Whether they are is settled for the whole log.
    repeats = ~adds_skill & ~is_bad & ~ordered.is_by_order & (told_apart < 0)
    tally.remember("repeats", rows, repeats)
    for system, own in by_system(rows["system"]):
        tally.accounts[system].disorder["repeats"] += int((repeats & own).sum())
        tally.accounts[system].has_time_of_day = bool((time[own & (time != NO_TIME)] % _QUARTER_HOUR).any())
    count(rows, adds_skill & ~is_bad & ~_first_of_each(entry_row, response), "merged", tally)

    entries = {"skill": skill} | {role: rows[role].take(entry_row) for role in logged}
    skills, owner = _apply_multi_skill(entries, response[entry_row], str(reading.multi_skill))
    per_response = [
        name for name in rows if name not in ("skills", "skill_rank", "problem", "in_repeated_hour", *logged)
    ]
    responses = Responses(
        {name: rows[name] if is_head.all() else rows[name].filter(is_head) for name in per_response},
        student[is_head],
        item[is_head],
        ~changes(moment[is_head], time[is_head]),
        n_skills > 1,
        skills,
        owner,
    )
    return responses.where(~is_bad[is_head]), pa.table(rows | {"problem": problem}).filter(is_bad)


def _as_text(skills: pa.Array) -> pa.Array:
    return pc.binary_join(skills, "\x1f")


def _share_across_skills(moment: Index, student: Index, time: Index, item: Index, skills: pa.Array) -> Index:
    """Rows with one student, time and item that each name another skill are one response, even if an export
    has numbered them apart. Where a skill comes under two numbers, the order does tell attempts apart."""
    group = group_ids(student, time, item)
    first = is_first(group)
    if first.all():
        return moment
    listed = group_ids(group, codes(_as_text(skills)))
    repeats_skill = np.bincount(group, ~is_first(listed) & is_first(group_ids(listed, moment))) > 0
    return np.where(~repeats_skill[group] & (time != NO_TIME) & (item >= 0), moment[first][group], moment)


def _listed_skills(rows: Columns, response: Index) -> tuple[Index, pa.Array]:
    """Each response's distinct skills, the one that counts as first in front; and the row that lists each."""
    order = sorting_within(response, np.nan_to_num(np.asarray(rows["skill_rank"]), nan=np.inf))
    lists = taken({"skills": rows["skills"]}, order)["skills"]
    skill, row = lists.flatten(), order[np.asarray(pc.list_parent_indices(lists))]
    if is_first(response).all():
        return row, skill
    is_new = is_first(group_ids(response[row], codes(skill)))
    return row[is_new], skill.filter(is_new)


def _first_of_each(entry_row: Index, response: Index) -> Mask:
    """The one row of each response that counts as kept."""
    found = np.zeros(response.size, np.bool_)
    found[entry_row[changes(response[entry_row])]] = True
    return found


def _apply_multi_skill(entries: Columns, owner: Index, rule: str) -> tuple[Columns, Index]:
    starts = changes(owner)
    if rule == "each" or starts.all():
        return entries, owner
    if rule == "first":
        return {name: column.filter(starts) for name, column in entries.items()}, owner[starts]
    names = entries["skill"].take(sorting(owner, ranks(entries["skill"])))
    joint = pc.binary_join(pa.ListArray.from_arrays(np.append(np.flatnonzero(starts), owner.size), names), "~~")
    means = {
        role: pa.array(np.bincount(owner, np.asarray(p)) / np.bincount(owner))
        for role, p in entries.items()
        if role != "skill"
    }
    return {"skill": joint} | means, owner[starts]
