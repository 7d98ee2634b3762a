"""From a block of rows to its part of `responses/`.

In: all the checked rows of some students. They are ordered and merged, and retries and copied answers are dropped.
Out: a `Block`, in which each response has its position in the student's history and its opportunity on each skill.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kt_core.grouping import Mask, group_ids, is_first, is_whole_range, places, run_starts, sorting, sorting_within
from kt_core.hashing import combine, hash_text
from kt_core.schemas import QUARANTINE
from kt_spark.arrays import codes, columns_of, contains, is_among, mask, plain, ranks, where
from kt_spark.logs.source import Reader
from kt_spark.prepare import find_copies
from kt_spark.prepare.decisions import Decisions
from kt_spark.prepare.evidence.account import Sequel
from kt_spark.prepare.evidence.spellings import Spellings
from kt_spark.prepare.evidence.tally import FATAL, Tally, by_system
from kt_spark.prepare.merge_responses import Responses, merge
from kt_spark.prepare.order_rows import in_order, times_with_gaps_filled
from kt_spark.prepare.rows import Rows
from kt_spark.study import Study

MAX_RESPONSES_OF_STUDENT = 1_000_000


@dataclass(frozen=True)
class Block:
    # The rows of `responses/`, as yet with each fold as its label and with nothing about the training samples.
    responses: pa.Table
    bad_rows: pa.Table
    tally: Tally
    patterns: pa.Table  # Counts from `find_copies`.


def number_block(table: pa.Table, reader: Reader, study: Study, decisions: Decisions) -> Block:
    """The tally counts what becomes of the rows that were not bad on arrival."""
    tally, rows = Tally(since=study.since), Rows.from_table(table)
    was_bad = mask(rows.problem.is_valid())
    ordered = in_order(rows.filter(~was_bad), reader, decisions, tally)
    responses, contradicting = merge(ordered, reader, list(study.logged_roles), tally)
    if decisions.clusters is not None:
        responses = replace(responses, rows=decisions.clusters.applied(responses.rows, responses.student))
    responses, scored = _placed_in_window(responses, study, decisions, tally)
    _check_students(responses, tally)

    systems, is_retry = responses.rows.system, _is_retry(responses, reader)
    drops_retries = is_among(systems, decisions.retries_dropped)
    retry = is_retry & (drops_retries | (reader.reading.retries in ("first", "first_ever")))
    patterns = find_copies.patterns(responses)
    copied = find_copies.is_copy(patterns, decisions.copies, len(systems)) & ~retry
    tally.drop(systems, responses.rows.time, retry, "retry")
    tally.drop(systems, responses.rows.time, copied, "copied_answer")

    keep = ~(retry | copied)
    _count_kinds(responses, keep, is_retry, reader, tally)
    kept, scored = responses.where(keep), scored[keep]
    _count_kept(kept, scored, study, tally)
    bad_rows = pa.concat_tables(
        plain(bad.to_table().select(QUARANTINE.names)) for bad in (rows.filter(was_bad), contradicting)
    )
    counted_patterns = find_copies.summed(patterns.filter(~retry[np.asarray(patterns["response"])]))
    return Block(_numbered(kept, scored, study), bad_rows, tally, counted_patterns)


def _repeats_item(responses: Responses) -> Mask:
    """Whether each response is to the item of that student's response before."""
    item = responses.item
    return ~run_starts(responses.student, item) & (item >= 0)


def _is_retry(responses: Responses, reader: Reader) -> Mask:
    log_says_so = mask(responses.rows.is_retry)
    if reader.reading.retries == "first_ever":
        met_before = ~is_first(group_ids(responses.student, responses.item)) & (responses.item >= 0)
        return log_says_so | met_before
    return log_says_so if "attempt" in reader.layout.columns else _repeats_item(responses)


def _count_kinds(responses: Responses, keep: Mask, is_retry: Mask, reader: Reader, tally: Tally) -> None:
    """Fills in each account's `kept_with` and `sequels`."""
    rows = responses.rows
    noted = {
        "hints": mask(rows.is_hint),
        "partial_credit": mask(rows.is_partial_credit),
        "scaffolding": mask(rows.is_scaffold),
        "ties": responses.is_tie,
        "retries": is_retry,
        "several_skills": responses.has_several_skills,
    }
    if "timestamp" in reader.layout.columns:
        noted["blank_time"] = mask(rows.time.is_null())
    correct, has_one_before = np.asarray(rows.correct), ~run_starts(responses.student)
    # The three fields of a `Sequel`, as bits.
    kinds = 4 * np.roll(correct, 1) + 2 * _repeats_item(responses) + ~run_starts(correct)
    for system, own in by_system(rows.system):
        account, kept = tally.accounts[system], own[keep[own]]
        account.kept_with.update({name: int(applies[kept].sum()) for name, applies in noted.items()})
        counts = np.bincount(kinds[own[has_one_before[own]]], minlength=8)
        for kind, n in enumerate(counts):
            account.sequels[Sequel(bool(kind & 4), bool(kind & 2), bool(kind & 1))] += int(n)


def _check_students(responses: Responses, tally: Tally) -> None:
    rows, starts = responses.rows, run_starts(responses.student)
    message = "this student is in two folds, so a model would be tested on a student it has seen. Give each one fold."
    tally.remember(FATAL, rows, run_starts(codes(rows.fold)) & ~starts, message)
    message = (
        f"this student has over {MAX_RESPONSES_OF_STUDENT:,} responses, the limit. "
        "Check columns.student, and remove shared or test accounts."
    )
    tally.remember(FATAL, rows, places(starts) == MAX_RESPONSES_OF_STUDENT, message)


def _placed_in_window(responses: Responses, study: Study, decisions: Decisions, tally: Tally) -> tuple[Responses, Mask]:
    """The responses, and which are scored. One with a blank time is placed by the order, between those with times."""
    time = responses.rows.time
    may_be_late = np.zeros(len(time), np.bool_)
    if time.null_count and study.has_window:
        time, is_last = times_with_gaps_filled(time, responses.student)
        if decisions.late_students is not None:
            is_late_student = np.isin(np.asarray(responses.rows.student_hash), decisions.late_students)
            may_be_late = mask(time.is_null()) | (is_last & is_late_student)
    scored = np.ones(len(time), np.bool_) if study.since is None else mask(pc.greater_equal(time, study.since))
    tally.drop(responses.rows.system, time, may_be_late, "blank_time_near_until")
    return responses.where(~may_be_late), scored[~may_be_late]


def _content_hashes(kept: Responses, study: Study) -> NDArray[np.uint64]:
    """For each response and skill, a hash of all that is stored about it."""
    rows = kept.rows
    texts = [rows.student, rows.item, rows.response, rows.fold, *(rows.extra[role] for role in study.text_roles)]
    values = [np.asarray(column.fill_null(0)) for column in (rows.time, rows.whole_order, rows.correct)]
    of_response = combine(places(run_starts(kept.student)), *map(hash_text, texts), *values)
    logged = [np.nan_to_num(np.asarray(p), nan=-1).view(np.uint64) for p in kept.logged.values()]
    return combine(of_response[kept.owner], hash_text(kept.skill), *logged)


def _count_kept(kept: Responses, scored: Mask, study: Study, tally: Tally) -> None:
    rows, starts, content = kept.rows, run_starts(kept.student), _content_hashes(kept, study)
    of_response = np.bitwise_xor.reduceat(content, np.flatnonzero(run_starts(kept.owner)))
    for system, own in by_system(rows.system):
        account, firsts = tally.accounts[system], own[starts[own]]
        account.kept = own.size
        in_window = pc.value_counts(rows.fold.take(own[scored[own]])).to_pylist()
        account.in_window_by_fold = Counter({fold["values"]: fold["counts"] for fold in in_window})
        account.students_by_fold = Counter(rows.fold.take(firsts).dictionary_decode().to_pylist())
        account.student_ids = Spellings.of(rows.student.take(firsts).dictionary_decode())
        account.saw(rows.time.take(own))
        account.digest = int(np.bitwise_xor.reduce(of_response[own]))


def _numbered(kept: Responses, scored: Mask, study: Study) -> pa.Table:
    """One row for each response and skill: each student's together, in order of position and then of skill."""
    rows = kept.rows
    skills = kept.skill.dictionary_encode()
    skill_rank = ranks(skills)
    order = sorting_within(kept.owner, skill_rank)
    response, skill_rank = kept.owner[order], skill_rank[order]
    position = 1 + places(run_starts(kept.student))
    by_skill, opportunity = sorting_within(skill_rank), np.empty(order.size, np.int32)
    opportunity[by_skill] = 1 + places(run_starts(skill_rank[by_skill], kept.student[response[by_skill]]))
    of_responses = pa.table(
        {
            "system": rows.system,
            "student": rows.student,
            "response_id": _response_ids(kept),
            "position": position.astype(np.int32),
            "timestamp": rows.time.cast(pa.timestamp("us", "UTC")),
            "item": rows.item,
            "correct": rows.correct.cast(pa.int32()),
            "fold": rows.fold,
            "scored": scored,
            **{name: rows.extra[role] for role, name in study.text_roles.items()},
        }
    )
    repeated = of_responses if is_whole_range(response, len(rows)) else of_responses.take(response)
    logged = {name: kept.logged[role].take(order) for role, name in study.logged_roles.items()}
    return pa.table(columns_of(repeated) | {"skill": skills.take(order), "opportunity": opportunity} | logged)


def _response_ids(kept: Responses) -> pa.Array:
    """The parts of the log's own key, joined by bars: student|order|item, or student|time|item."""
    rows, is_by_order = kept.rows, kept.is_by_order

    def escaped(text: pa.Array) -> pa.Array:
        if pa.types.is_dictionary(text.type):
            return escaped(text.dictionary).take(text.indices)
        if not contains(text, "\\|"):
            return text
        return pc.replace_substring(pc.replace_substring(text, "\\", "\\\\"), "|", "\\|")

    def joined(*parts: pa.Array | str) -> pa.Array:
        return pc.binary_join_element_wise(*parts, "|")

    order_or_time = where(is_by_order, rows.whole_order).cast(pa.string())
    if not is_by_order.all():
        time = where(~is_by_order, rows.time).cast(pa.timestamp("us")).cast(pa.string())
        order_or_time = pc.coalesce(order_or_time, pc.replace_substring(time, ".000000", ""))
    if (has_fraction := is_by_order & (np.asarray(rows.order) != np.floor(np.asarray(rows.order)))).any():
        order_or_time = pc.coalesce(where(has_fraction, rows.order).cast(pa.string()), order_or_time)
    student, item = escaped(rows.student), escaped(rows.item)
    ids = pc.binary_join_element_wise(student, order_or_time, item, "|", null_handling="skip")
    if rows.response.null_count < len(ids):
        ids = pc.coalesce(joined(student, order_or_time, item.fill_null(""), escaped(rows.response)), ids)
    if is_by_order.all() or run_starts(kept.student, np.asarray(rows.time.fill_null(0))).all():
        return ids
    # Responses with no key but their time are told apart by their place among the ties.
    group = group_ids(codes(ids), kept.student)
    order = sorting(group)
    place = np.empty_like(order)
    place[order] = places(run_starts(group[order]))
    return where(place == 0, ids, joined(ids, "", "", pa.array(place + 1).cast(pa.string())))
