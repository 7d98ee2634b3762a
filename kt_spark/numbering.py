"""For a block of whole students: which responses are kept, and their positions and opportunities."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.hashing import combine, hash_text
from kt_core.schemas import LAST_FALLBACK_OPPORTUNITY
from kt_core.training_sample import key_of
from kt_spark import copies
from kt_spark.account import FATAL, Tally, by_system
from kt_spark.arrays import (
    Mask,
    changes,
    codes,
    contains,
    group_ids,
    is_first,
    mask,
    places,
    plain,
    ranks,
    sorting,
    sorting_within,
    where,
)
from kt_spark.merging import Responses, merge
from kt_spark.ordering import times_with_gaps_filled
from kt_spark.reading.ids import loose_form
from kt_spark.reading.source import Reader
from kt_spark.rules import count
from kt_spark.spellings import Spellings
from kt_spark.study import Decisions, Study

MAX_RESPONSES_OF_STUDENT = 1_000_000
STUDENTS = pa.schema(dict.fromkeys(("key", "loose_key", "fold"), pa.uint64()))
_QUARANTINE = ["system", "file", "row", "student", "item", "problem"]
CENSUS_CELL = ["system", "skill", "fold", "opportunity"]


@dataclass(frozen=True)
class Block:
    # The rows of `responses/`, as yet with each fold as its label and with nothing about the training samples.
    responses: pa.Table
    bad_rows: pa.Table
    tally: Tally
    patterns: pa.Table


def keep_responses(table: pa.Table, reader: Reader, study: Study, decisions: Decisions) -> Block:
    """The tally counts what becomes of the rows that were not bad on arrival."""
    tally, was_bad = Tally(), table["problem"].is_valid()
    good = table.filter(pc.invert(was_bad)) if pc.any(was_bad).as_py() else table
    responses, bad = merge(good, reader, decisions, list(study.logged_roles), tally)
    responses = _placed_in_window(responses, study, decisions, tally)
    columns, item, starts = responses.columns, responses.item, changes(responses.student)
    same_item = ~starts & (item >= 0) & (item == np.roll(item, 1))
    is_retry = mask(columns["is_retry"]) if "attempt" in reader.layout.columns else same_item
    if reader.reading.retries == "first_ever":
        is_retry = mask(columns["is_retry"]) | ~is_first(group_ids(responses.student, item)) & (item >= 0)
    _check_students(responses, starts, tally)

    patterns = copies.patterns(responses)
    drops_retries = mask(pc.is_in(columns["system"], pa.array(decisions.retries_dropped, pa.string())))
    retry = is_retry & (drops_retries | (reader.reading.retries in ("first", "first_ever")))
    copied = copies.is_copy(patterns, decisions.copies, item.size) & ~retry
    count(columns, retry, "retry", tally)
    count(columns, copied, "copied_answer", tally)
    keep, correct = ~(retry | copied), np.asarray(columns["correct"])
    noted = {name: mask(columns[name]) for name in ("hints", "partial_credit", "scaffolding")}
    noted |= {"ties": responses.is_tie, "retries": is_retry, "several_skills": responses.has_several_skills}
    if "timestamp" in reader.layout.columns:
        noted["blank_time"] = mask(columns["time"].is_null())
    kinds = 4 * np.roll(correct, 1) + 2 * same_item + ~changes(correct)
    for system, own in by_system(columns["system"]):
        account = tally.accounts[system]
        account.kept_with.update({name: int((applies & own & keep).sum()) for name, applies in noted.items()})
        counts = np.bincount(kinds[own & ~starts], minlength=8)
        account.follow.update({(kind // 4, bool(kind & 2), bool(kind & 1)): int(n) for kind, n in enumerate(counts)})
    kept = responses.where(keep)
    _count_kept(kept, study, tally)
    bad_rows = pa.concat_tables(rows.select(_QUARANTINE) for rows in (table.filter(was_bad), bad))
    counted_patterns = copies.summed(patterns.filter(~retry[np.asarray(patterns["response"])]))
    return Block(_numbered(kept, study), bad_rows, tally, counted_patterns)


def _check_students(responses: Responses, starts: Mask, tally: Tally) -> None:
    columns = responses.columns
    message = "this student is in two folds, so a model would be tested on a student it has seen. Give each one fold."
    tally.remember(FATAL, columns, changes(codes(columns["fold"])) & ~starts, message)
    message = (
        f"this student has over {MAX_RESPONSES_OF_STUDENT:,} responses, the limit. "
        "Check columns.student, and remove shared or test accounts."
    )
    tally.remember(FATAL, columns, places(starts) == MAX_RESPONSES_OF_STUDENT, message)


def _placed_in_window(responses: Responses, study: Study, decisions: Decisions, tally: Tally) -> Responses:
    """With the column `scored`. A response with a blank time is placed by the order, between those that have one."""
    time = responses.columns["time"]
    may_be_late = np.zeros(len(time), np.bool_)
    if time.null_count and (study.since, study.until) != (None, None):
        time, is_last = times_with_gaps_filled(time, responses.student)
        if decisions.late_students is not None:
            is_late_student = np.isin(np.asarray(responses.columns["student_hash"]), decisions.late_students)
            may_be_late = mask(time.is_null()) | (is_last & is_late_student)
    scored = np.ones(len(time), np.bool_) if study.since is None else mask(pc.greater_equal(time, study.since))
    count(responses.columns, may_be_late, "blank_time_near_until", tally)
    return replace(responses, columns=responses.columns | {"scored": pa.array(scored)}).where(~may_be_late)


def _count_kept(kept: Responses, study: Study, tally: Tally) -> None:
    columns, starts = kept.columns, changes(kept.student)
    texts = (hash_text(columns[name]) for name in ("student", "item", "response", "fold", *study.group_roles))
    values = (np.asarray(columns[name].fill_null(0)) for name in ("time", "whole_order", "correct"))
    logged = (np.nan_to_num(np.asarray(kept.skills[role]), nan=-1).view(np.uint64) for role in study.logged_roles)
    content = combine(combine(places(starts), *texts, *values)[kept.owner], hash_text(kept.skills["skill"]), *logged)
    scored = np.asarray(columns["scored"])
    for system, own in by_system(columns["system"]):
        account = tally.accounts[system]
        account.kept = int(own.sum())
        in_window = pc.value_counts(columns["fold"].filter(own & scored)).to_pylist()
        account.in_window_by_fold = Counter({fold["values"]: fold["counts"] for fold in in_window})
        account.students_by_fold = Counter(columns["fold"].filter(own & starts).to_pylist())
        account.student_ids = Spellings.of(columns["student"].filter(own & starts))
        account.saw(columns["time"].filter(own))
        account.digest = int(np.bitwise_xor.reduce(content[own[kept.owner]]))


def students_of(responses: pa.Table) -> pa.Table:
    """A row of hashes for each student: of their id, of its loose form, and of the label of their fold."""
    first = plain(responses.select(["system", "student", "fold"]).filter(pc.equal(responses["position"], 1)))
    key = key_of(first["system"], first["student"])
    loose_key = key_of(first["system"], loose_form(first["student"].combine_chunks()))
    table = pa.table({"key": key, "loose_key": loose_key, "fold": hash_text(first["fold"])}, STUDENTS)
    return table.filter(is_first(group_ids(key)))


def items_of(responses: pa.Table) -> pa.Table:
    """The distinct systems and items."""
    return plain(responses.group_by(["system", "item"], use_threads=False).aggregate([])).drop_null()


def census(responses: pa.Table) -> pd.DataFrame:
    """Responses, right answers and scored rows, by system, skill, fold and opportunity."""
    capped = np.minimum(responses["opportunity"], LAST_FALLBACK_OPPORTUNITY + 1)
    cells = responses.select(["system", "skill", "fold", "correct", "scored"]).append_column("opportunity", [capped])
    sums = [("correct", "count"), ("correct", "sum"), ("scored", "sum")]
    counts = plain(cells.group_by(CENSUS_CELL, use_threads=False).aggregate(sums)).to_pandas()
    counts = counts.rename(columns={"correct_count": "responses", "correct_sum": "rights", "scored_sum": "scored"})
    return counts.astype({"scored": np.int64})


def summed_census(parts: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(parts).groupby(CENSUS_CELL, as_index=False).sum()


def _numbered(kept: Responses, study: Study) -> pa.Table:
    """Sorted by system and skill, so that a task can skip the skills of others."""
    columns, owner = kept.columns, kept.owner
    # As dictionaries these are small and quick to hash, for the passes that follow.
    names = {name: columns[name].dictionary_encode() for name in ("system", "student", "item", "fold")}
    skill_names = kept.skills["skill"].dictionary_encode()
    system, skill = ranks(names["system"])[owner], ranks(skill_names)
    order = sorting_within(skill)
    order = order[sorting_within(system[order])]
    rows = owner[order]
    opportunity = 1 + places(changes(skill[order], kept.student[rows]))
    return pa.table(
        {
            "system": names["system"].take(rows),
            "student": names["student"].take(rows),
            "response_id": _response_ids(kept).take(rows),
            "position": (1 + places(changes(kept.student)))[rows].astype(np.int32),
            "timestamp": columns["time"].take(rows).cast(pa.timestamp("us", "UTC")),
            "item": names["item"].take(rows),
            "skill": skill_names.take(order),
            "opportunity": opportunity.astype(np.int32),
            "correct": columns["correct"].take(rows).cast(pa.int32()),
            "fold": names["fold"].take(rows),
            "scored": columns["scored"].take(rows),
            **{name: columns[role].take(rows) for role, name in study.group_roles.items()},
            **{name: kept.skills[role].take(order) for role, name in study.logged_roles.items()},
        }
    )


def _response_ids(kept: Responses) -> pa.Array:
    """The parts of the log's own key, joined by bars: student|order|item, or student|time|item."""
    columns = kept.columns

    def escaped(name: str) -> pa.Array:
        if not contains(columns[name], "\\|"):
            return columns[name]
        return pc.replace_substring(pc.replace_substring(columns[name], "\\", "\\\\"), "|", "\\|")

    def joined(*parts: pa.Array | str) -> pa.Array:
        return pc.binary_join_element_wise(*parts, "|")

    is_by_order = np.asarray(columns["is_by_order"])
    has_fraction = is_by_order & (np.asarray(columns["order"]) % 1 != 0)
    time = where(~is_by_order, columns["time"]).cast(pa.timestamp("us")).cast(pa.string())
    moment = pc.coalesce(
        where(has_fraction, columns["order"]).cast(pa.string()),
        where(is_by_order, columns["whole_order"]).cast(pa.string()),
        pc.replace_substring(time, ".000000", ""),
    )
    start, item = joined(escaped("student"), moment), escaped("item")
    ids = pc.binary_join_element_wise(start, item, "|", null_handling="skip")
    if columns["response"].null_count < len(ids):
        ids = pc.coalesce(joined(start, item.fill_null(""), escaped("response")), ids)
    if is_by_order.all() or changes(kept.student, np.asarray(columns["time"].fill_null(0))).all():
        return ids
    # Responses with no key but their time are told apart by their place among the ties.
    group = group_ids(codes(ids), kept.student)
    order = sorting(group)
    place = np.empty_like(order)
    place[order] = places(changes(group[order]))
    return where(place == 0, ids, joined(ids, "", "", pa.array(place + 1).cast(pa.string())))
