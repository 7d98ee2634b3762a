"""The rules of xAPI, Open edX and Caliper: which events are answers, and what their outcomes are."""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kt_core.settings import Reading
from kt_spark.arrays import Columns, is_one_of, mask, numbers, where
from kt_spark.logs.files.container import LIST_SEPARATOR
from kt_spark.logs.formats.derive import Sides

NOT_AN_ANSWER, SUMMARY = "not_an_answer", "summary_statement"


def _as_text(scores: NDArray[np.float64]) -> pa.Array:
    return pa.array(scores, mask=~np.isfinite(scores)).cast(pa.string())


def _joined(statement: pa.Array, activity: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(statement, activity, " ")


def xapi_references(log: Columns) -> Columns:
    """What other statements say of a statement: that it was withdrawn, or that it sums them up.

    `context.statement` may point to any statement that gives context, such as the answer before. It points to a total
    only if that statement's activity is also the parent of this one's.
    """
    voided = log["item"].filter(mask(pc.ends_with(log["verb"], "/voided")))
    has_outcome = pc.or_(log["correct"].is_valid(), log["raw"].is_valid())
    parents = pc.split_pattern(pc.if_else(has_outcome, log["parents"], None), LIST_SEPARATOR)
    totals = _joined(log["context_statement"].take(pc.list_parent_indices(parents)), parents.flatten())
    reasons = [pa.repeat("voided", len(voided)), pa.repeat(SUMMARY, len(totals))]
    return {"statement": pa.concat_arrays([voided, totals]), "drop": pa.concat_arrays(reasons)}


def xapi(log: Columns, sides: Sides, reading: Reading) -> Columns:
    verbs = "|".join(map(re.escape, reading.answer_verbs))
    is_answer = mask(pc.match_substring_regex(log["verb"], f"(^|/)({verbs})$"))
    reasons = [where(is_one_of(log["object_type"], "groupactivity"), SUMMARY), where(~is_answer, NOT_AN_ANSWER)]
    if references := sides.get("references"):
        keys = (log["statement"], _joined(log["statement"], log["item"]))
        reasons = [*(references.rows_for(key)["drop"] for key in keys), *reasons]
    correct = log["correct"]
    if log["raw"].null_count < len(correct):
        lowest = np.nan_to_num(numbers(log["min"]))
        with np.errstate(divide="ignore", invalid="ignore"):
            correct = pc.coalesce(correct, _as_text((numbers(log["raw"]) - lowest) / (numbers(log["max"]) - lowest)))
    return {"drop": pc.coalesce(*reasons), "correct": correct}


def open_edx(log: Columns, sides: Sides, reading: Reading) -> Columns:
    """The browser logs each check too, with no outcome."""
    is_answer = is_one_of(log["kind"], "problem_check") & is_one_of(log["source"], "server")
    return {"drop": where(~is_answer, NOT_AN_ANSWER), "is_retry": pa.array(numbers(log["attempt"]) > 1)}


def caliper(log: Columns, sides: Sides, reading: Reading) -> Columns:
    """Only a GradeEvent has an outcome. It may be that of one item, or the total of a whole assessment."""
    max_score = numbers(log["max_score"])
    seems_an_item = mask(log["within_attempt"].is_valid()) | (max_score == 1)
    is_item = np.where(mask(log["item_type"].is_valid()), is_one_of(log["item_type"], "assessmentitem"), seems_an_item)
    with np.errstate(divide="ignore", invalid="ignore"):
        share = _as_text(numbers(log["correct"]) / max_score)
    return {
        "drop": pc.coalesce(where(~is_one_of(log["action"], "graded"), NOT_AN_ANSWER), where(~is_item, SUMMARY)),
        "correct": pc.if_else(log["max_score"].is_valid(), share, log["correct"]),
        "is_retry": pa.array(numbers(log["attempt"]) > 1),
    }
