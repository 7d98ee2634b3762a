"""For a block of whole students: which responses are kept, and their positions and opportunities."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.hashing import combine, hash_text
from kt_core.schemas import LAST_FALLBACK_OPPORTUNITY
from kt_core.training_sample import key_of
from kt_spark import copies
from kt_spark.account import FATAL, Tally, by_system
from kt_spark.arrays import Columns, Mask, changes, codes, group_ids, is_first, mask, places, ranks, sorting, where
from kt_spark.merging import Responses, merge
from kt_spark.reading.source import Reader
from kt_spark.rules import count
from kt_spark.study import Decisions, Study

MAX_RESPONSES_OF_STUDENT = 1_000_000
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
    responses, bad = merge(good, reader, list(study.logged_roles), tally)
    columns, item, starts = responses.columns, responses.item, changes(responses.student)
    same_item = ~starts & (item >= 0) & (item == np.roll(item, 1))
    is_retry = mask(columns["is_retry"]) if "attempt" in reader.layout.columns else same_item
    if reader.reading.retries == "first_ever":
        is_retry = ~is_first(group_ids(responses.student, item)) & (item >= 0)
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
    kinds = 4 * np.roll(correct, 1) + 2 * same_item + ~changes(correct)
    for system, own in by_system(columns["system"]):
        account = tally.accounts[system]
        account.kept_with.update({name: int((applies & own & keep).sum()) for name, applies in noted.items()})
        counts = np.bincount(kinds[own & ~starts], minlength=8)
        account.follow.update({(kind // 4, bool(kind & 2), bool(kind & 1)): int(n) for kind, n in enumerate(counts)})
    kept = responses.where(keep)
    _count_kept(kept, study, tally)
    bad_rows = pa.concat_tables([table.filter(was_bad), bad]).select(
        ["system", "file", "row", "student", "item", "problem"]
    )
    counted_patterns = copies.summed(patterns.filter(~retry[np.asarray(patterns["response"])]))
    return Block(_numbered(kept, reader, study), bad_rows, tally, counted_patterns)


def _check_students(responses: Responses, starts: Mask, tally: Tally) -> None:
    columns = responses.columns
    message = "this student is in two folds, so a model would be tested on a student it has seen. Give each one fold."
    tally.remember(FATAL, columns, changes(codes(columns["fold"])) & ~starts, message)
    message = (
        f"this student has over {MAX_RESPONSES_OF_STUDENT:,} responses, the limit. "
        "Check columns.student, and remove shared or test accounts."
    )
    tally.remember(FATAL, columns, places(starts) == MAX_RESPONSES_OF_STUDENT, message)


def _is_scored(columns: Columns, study: Study) -> Mask:
    if study.since is None:
        return np.ones(len(columns["time"]), np.bool_)
    return mask(pc.greater_equal(columns["time"], study.since))


def _count_kept(kept: Responses, study: Study, tally: Tally) -> None:
    columns, starts = kept.columns, changes(kept.student)
    texts = (hash_text(columns[name]) for name in ("student", "item", "response", "fold", *study.group_roles))
    values = (np.asarray(columns[name].fill_null(0)) for name in ("time", "whole_order", "correct"))
    logged = (np.nan_to_num(np.asarray(kept.skills[role]), nan=-1).view(np.uint64) for role in study.logged_roles)
    content = combine(combine(places(starts), *texts, *values)[kept.owner], hash_text(kept.skills["skill"]), *logged)
    scored = _is_scored(columns, study)
    for system, own in by_system(columns["system"]):
        account = tally.accounts[system]
        account.kept = int(own.sum())
        in_window = pc.value_counts(columns["fold"].filter(own & scored)).to_pylist()
        account.in_window_by_fold = Counter({fold["values"]: fold["counts"] for fold in in_window})
        account.students_by_fold = Counter(columns["fold"].filter(own & starts).to_pylist())
        account.saw(columns["time"].filter(own))
        account.digest = int(np.bitwise_xor.reduce(content[own[kept.owner]]))


def student_folds(responses: pa.Table) -> pd.Series:
    """Hashes: each student's fold, by student."""
    first = responses.select(["system", "student", "fold"]).filter(pc.equal(responses["position"], 1))
    folds = pd.Series(hash_text(first["fold"]), key_of(first["system"], first["student"]))
    return folds[~folds.index.duplicated()]


def census(responses: pa.Table) -> pd.DataFrame:
    """Responses, right answers and scored rows, by system, skill, fold and opportunity."""
    capped = np.minimum(responses["opportunity"], LAST_FALLBACK_OPPORTUNITY + 1)
    cells = responses.select(["system", "skill", "fold", "correct", "scored"]).append_column("opportunity", [capped])
    sums = [("correct", "count"), ("correct", "sum"), ("scored", "sum")]
    counts = cells.group_by(CENSUS_CELL, use_threads=False).aggregate(sums).to_pandas()
    counts = counts.rename(columns={"correct_count": "responses", "correct_sum": "rights", "scored_sum": "scored"})
    return counts.astype({"scored": np.int64})


def summed_census(parts: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(parts).groupby(CENSUS_CELL, as_index=False).sum()


def _numbered(kept: Responses, reader: Reader, study: Study) -> pa.Table:
    """Sorted by system and skill, so that a task can skip the skills of others."""
    columns, owner = kept.columns, kept.owner
    skill = ranks(columns["system"])[owner] << 32 | ranks(kept.skills["skill"])
    order = sorting(np.unique(skill, return_inverse=True)[1].astype(np.min_scalar_type(skill.size)))
    rows = owner[order]
    opportunity = 1 + places(changes(skill[order], kept.student[rows]))
    return pa.table(
        {
            "system": columns["system"].take(rows),
            "student": columns["student"].take(rows),
            "response_id": _response_ids(kept, "order" in reader.layout.columns).take(rows),
            "position": (1 + places(changes(kept.student)))[rows].astype(np.int32),
            "timestamp": columns["time"].take(rows).cast(pa.timestamp("us", "UTC")),
            "item": columns["item"].take(rows),
            "skill": kept.skills["skill"].take(order),
            "opportunity": opportunity.astype(np.int32),
            "correct": columns["correct"].take(rows).cast(pa.int32()),
            "fold": columns["fold"].take(rows),
            "scored": _is_scored(columns, study)[rows],
            **{name: columns[role].take(rows) for role, name in study.group_roles.items()},
            **{name: kept.skills[role].take(order) for role, name in study.logged_roles.items()},
        }
    )


def _response_ids(kept: Responses, has_order: bool) -> pa.Array:
    """The parts of the log's own key, joined by bars: student|order|item, or student|time|item."""
    columns = kept.columns

    def escaped(name: str) -> pa.Array:
        return pc.replace_substring(pc.replace_substring(columns[name], "\\", "\\\\"), "|", "\\|")

    def joined(*parts: pa.Array | str) -> pa.Array:
        return pc.binary_join_element_wise(*parts, "|")

    if has_order:
        is_whole = np.asarray(columns["order"]) % 1 == 0
        moment = pc.coalesce(
            where(~is_whole, columns["order"]).cast(pa.string()), columns["whole_order"].cast(pa.string())
        )
    else:
        moment = pc.replace_substring(columns["time"].cast(pa.timestamp("us")).cast(pa.string()), ".000000", "")
    start, item = joined(escaped("student"), moment), escaped("item")
    ids = pc.coalesce(joined(start, item.fill_null(""), escaped("response")), joined(start, item), start)
    if has_order or not kept.is_tie.any():
        return ids
    # Responses with no key but their time are told apart by their place among the ties.
    group = group_ids(codes(ids), kept.student)
    order = sorting(group)
    place = np.empty_like(order)
    place[order] = places(changes(group[order]))
    return where(place == 0, ids, joined(ids, "", "", pa.array(place + 1).cast(pa.string())))
