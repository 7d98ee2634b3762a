"""Finding an answer that was written once per skill, in a log that has no ids to merge its rows by.

Such a copy would leak: a model would see the answer just before it predicts it. A pattern is a way for one response to
follow another, such as "the same item under another skill". In: responses. Out: how often each pattern repeats the
answer before, and from the whole log's counts, the patterns that nearly always do.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.grouping import Mask, places, run_starts
from kt_spark.arrays import codes
from kt_spark.prepare.evidence.account import Account
from kt_spark.prepare.merge_responses import Responses

KEY = ["system", "pattern"]
_REPEAT = "the same item and skill"
_COUNTS = ["pairs", "both_right", "both_wrong"]
# A pattern counts as copying if it has at least 12 pairs of right answers and 12 of wrong ones, and if the pairs whose
# answers differ are at most a tenth as many as the rarer of those.
_FEWEST_COPIES, _MOST_EXCEPTIONS = 12, 0.1
# Students do submit an answer twice now and then: up to this share of a log.
_USUAL_SHARE_OF_REPEATS = 0.05
# Where this share of all answers are like the one before, no pattern stands out.
_NEVER_CHANGING = 0.98


def patterns(responses: Responses) -> pa.Table:
    """Each way in which a response follows the one before that a copy would: its KEY, `response` and answers."""
    starts, item, skill = run_starts(responses.student), responses.item, responses.first_skill
    follows_same_item = ~starts & (item == np.roll(item, 1))
    new_skill = run_starts(codes(skill))
    has_id, is_odd = item >= 0, places(starts) % 2 == 1
    fixed_patterns = {
        "the same item under another skill": has_id & new_skill,
        _REPEAT: has_id & ~new_skill,
        # With no items, a log that has every answer twice shows it only by where the responses stand.
        "every second response": ~has_id & is_odd,
        "the third, fifth and later odd responses": ~has_id & ~is_odd,
    }
    found, names = [], []
    for name, applies in fixed_patterns.items():
        found.append(np.flatnonzero(follows_same_item & applies))
        names.append(pa.repeat(name, found[-1].size))
    # With no items, each pair of skills is a pattern too: a question that has both would be written under each.
    second = np.flatnonzero(follows_same_item & ~has_id & new_skill)
    found.append(second)
    names.append(
        pc.binary_join_element_wise("skill '", skill.take(second), "' after '", skill.take(second - 1), "'", "")
    )
    rows, correct = np.concatenate(found), np.asarray(responses.rows.correct).astype(np.int64)
    return pa.table(
        {
            "system": responses.rows.system.take(rows).dictionary_decode(),
            "pattern": pa.concat_arrays(names),
            "response": rows,
            "pairs": np.ones_like(rows),
            "both_right": correct[rows] * correct[rows - 1],
            "both_wrong": (1 - correct[rows]) * (1 - correct[rows - 1]),
        }
    )


def summed(counts: pa.Table) -> pa.Table:
    totals = counts.group_by(KEY, use_threads=False).aggregate([(name, "sum") for name in _COUNTS])
    return totals.select([*KEY, *(f"{name}_sum" for name in _COUNTS)]).rename_columns([*KEY, *_COUNTS])


def suspects(counts: pa.Table, accounts: Mapping[str, Account]) -> pd.DataFrame:
    """The patterns whose answers nearly always copy the one before, the most common first.

    Both right and wrong answers must be copied often, so that an easy skill does not look like a copy.
    """
    table = counts.to_pandas()
    table["alike"] = table["both_right"] + table["both_wrong"]
    rarer = table[["both_right", "both_wrong"]].min(axis=1)
    kept = table["system"].map({name: account.kept for name, account in accounts.items()}).astype(float)
    varied = [name for name, account in accounts.items() if account.share_alike < _NEVER_CHANGING]
    is_usual_repeat = (table["pattern"] == _REPEAT) & (table["pairs"] < _USUAL_SHARE_OF_REPEATS * kept)
    nearly_always_copies = (rarer >= _FEWEST_COPIES) & (table["pairs"] - table["alike"] <= _MOST_EXCEPTIONS * rarer)
    copied = table[nearly_always_copies & ~is_usual_repeat & table["system"].isin(varied)]
    return copied.sort_values(["pairs", "pattern"], ascending=[False, True])


def is_copy(found: pa.Table, copies: frozenset[tuple[str, ...]], n_responses: int) -> Mask:
    dropped = np.zeros(n_responses, np.bool_)
    if copies:
        keys = pd.MultiIndex.from_frame(found.select(KEY).to_pandas())
        dropped[np.asarray(found["response"])[keys.isin(copies)]] = True
    return dropped
