"""Small tables that describe a block of responses, and that add up to describe a whole log.

In: numbered responses. Out: their census (counts by system, skill, fold and opportunity), their students and items.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.grouping import Mask, group_ids, is_first
from kt_core.hashing import hash_text
from kt_core.schemas import LAST_FALLBACK_OPPORTUNITY, STUDENTS
from kt_core.training_sample import key_of
from kt_spark.arrays import mask, plain
from kt_spark.logs.values.ids import loose_form

CENSUS_CELL = ["system", "skill", "fold", "opportunity"]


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


def is_trainable(responses: pa.Table, trains_before: int | None) -> Mask:
    """A response with no time may be from after the date, so it is not trained on."""
    if trains_before is None:
        return np.ones(len(responses), np.bool_)
    return mask(pc.less(responses["timestamp"].cast(pa.int64()), trains_before))


def census_of(responses: pa.Table, trains_before: int | None = None) -> pd.DataFrame:
    """Responses, and those that are right, scored and trainable; by system, skill, fold and opportunity."""
    capped = np.minimum(responses["opportunity"], LAST_FALLBACK_OPPORTUNITY + 1)
    cells = responses.select(["system", "skill", "fold", "correct", "scored"]).append_column("opportunity", [capped])
    cells = cells.append_column("trainable", [is_trainable(responses, trains_before)])
    sums = [("correct", "count"), ("correct", "sum"), ("scored", "sum"), ("trainable", "sum")]
    counts = plain(cells.group_by(CENSUS_CELL, use_threads=False).aggregate(sums)).to_pandas()
    counts.columns = [*CENSUS_CELL, "responses", "rights", "scored", "trainable"]
    return counts.astype({"scored": np.int64, "trainable": np.int64})


def summed_census(parts: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(parts).groupby(CENSUS_CELL, as_index=False).sum()
