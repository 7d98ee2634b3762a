"""The rules of particular formats. Each takes a batch of the log by role, and returns what it changes."""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.errors import SettingsError
from kt_core.settings import Reading
from kt_spark.arrays import Columns, is_one_of, mask, numbers, per_value, where
from kt_spark.logs.files.container import LIST_SEPARATOR
from kt_spark.logs.formats.lookup import Lookup

Sides = dict[str, Lookup]


def _joined(*parts: pa.Array) -> pa.Array:
    text = pc.binary_join_element_wise(*(part.fill_null("") for part in parts), " / ")
    return pc.replace_substring_regex(text, "^( / )+|( / )+$", "")


def assistments(log: Columns, sides: Sides, reading: Reading) -> Columns:
    return {"is_scaffold": pa.array(is_one_of(log["original"], "0", "0.0"))}


def assistments2009(log: Columns, sides: Sides, reading: Reading) -> Columns:
    """The collapsed form joins ids (1_13) but names only the lowest, so it can give only that skill."""
    named_once = pc.and_(pc.match_substring(log["skill_id"], "_"), pc.not_equal(log["skill"], log["skill_id"]))
    if reading.multi_skill != "first" and mask(named_once).any():
        raise SettingsError(
            f"multi_skill: {reading.multi_skill} needs all of a response's skills, and the collapsed form of "
            "ASSISTments 2009 names only the first. Use the repeated form, or the ids: "
            "--set columns.skill=skill_id --set skill_separator=_"
        )
    lowest_id = per_value(
        log["skill_id"], lambda ids: float(m[0]) if (m := re.match(r"\d+", ids)) else None, pa.float64()
    )
    return assistments(log, sides, reading) | {"skill_rank": lowest_id}


def steps(log: Columns, sides: Sides, reading: Reading) -> Columns:
    """A step is the item. The same step in another unit, or on another view, is another response."""
    return {
        "item": _joined(log["item"], log["step"]),
        "response": _joined(log["response"], log["hierarchy"], log["view"]),
        "correct": where(~is_one_of(log["correct"], ".", "unknown", "study"), log["correct"]),
    }


def transactions(log: Columns, sides: Sides, reading: Reading) -> Columns:
    """Several attempts at a step can fall in one second, so the attempt's number tells them apart."""
    attempt, step = numbers(log["attempt"]), steps(log, sides, reading)
    return step | {
        "response": _joined(step["response"], log["attempt"]),
        "is_retry": pa.array(attempt > 1),
        "drop": where(np.isnan(attempt), "not_an_attempt"),
    }


def ednet(log: Columns, sides: Sides, reading: Reading) -> Columns:
    log = sides["questions"].extend(log)
    return log | {"correct": pc.equal(log["answer"], log["right_answer"]).cast(pa.string())}


def riiid(log: Columns, sides: Sides, reading: Reading) -> Columns:
    is_lecture = is_one_of(log["kind"], "1", "1.0", "true")
    if "questions" in sides:  # A lecture's content_id is from another series.
        log = sides["questions"].extend(log, where(~is_lecture, log["item"]))
    return log | {"drop": where(is_lecture, "lecture")}


def eedi(log: Columns, sides: Sides, reading: Reading) -> Columns:
    """A question lists its subjects and all their ancestors. Its skills are those with no child listed."""
    if "questions" in sides:
        subjects = sides["subjects"].columns
        parent_of = dict(zip(subjects["subject"].to_pylist(), subjects["parent"].to_pylist(), strict=True))

        def leaves(text: str) -> str:
            listed = re.findall(r"\d+", text)
            ancestors = set(map(parent_of.get, listed))
            return LIST_SEPARATOR.join(subject for subject in listed if subject not in ancestors)

        log = sides["questions"].extend(log)
        log["skill"] = per_value(log["skill"], leaves, pa.string())
    return sides["answers"].extend(log) if "answers" in sides else log


def sequences(log: Columns, sides: Sides, reading: Reading) -> Columns:
    return {"drop": where(is_one_of(log["correct"], "-1") | is_one_of(log["selected"], "-1"), "padding")}


def anonymous_sequences(log: Columns, sides: Sides, reading: Reading) -> Columns:
    """These files come as train1, train2, ... with the same students in each and no ids to show it. Equal
    lists of skills go to one fold, so that no student is tested on a model trained on their copy."""
    return sequences(log, sides, reading) | {"fold_key": log["twin"]}
