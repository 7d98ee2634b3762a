"""The log's other columns, which the setting `features` gives to the models: their kinds, and whether one is a leak.

In: blocks of responses, with those columns as text. Out: counts of their values, and from the whole log's counts,
which columns are numbers and any objections.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from kt_core.column_names import BEFORE
from kt_spark.arrays import numbers, where
from kt_spark.study import Study

_KEY = ["system", "column", "text", "number"]
_BINS_PER_DOUBLING = 16
# A set of values gives the answer away if it covers 2% of the responses, and has at most 1% of the right (or wrong)
# answers that the log's overall rate would lead one to expect. At least 30 must be expected.
_LEAST_SHARE, _MOST_EXCEPTIONS, _FEWEST_EXPECTED = 0.02, 0.01, 30
# No model reaches an AUC of 0.95, so a column that does is a leak. Only values with 20 responses or more count.
_MOST_AUC, _FEWEST_RESPONSES = 0.95, 20


def counts_of(responses: pa.Table, study: Study) -> pd.DataFrame:
    """Responses and right answers for each `text` that is no number, and for each narrow bin of a `number`."""
    if not study.features:
        return pd.DataFrame(columns=[*_KEY, "responses", "rights"])
    counts = []
    for column in study.features:
        text = responses[column].combine_chunks()
        number = np.full(len(text), np.nan) if column in study.categories else numbers(text)
        with np.errstate(divide="ignore"):
            exponent = np.floor(np.log2(np.abs(number)) * _BINS_PER_DOUBLING) / _BINS_PER_DOUBLING
            binned = np.sign(number) * 2**exponent
        values = {"text": where(np.isnan(number), text), "number": pa.array(binned, from_pandas=True)}
        rows = pa.table({"system": responses["system"].cast(pa.string()), "correct": responses["correct"], **values})
        sums = rows.group_by(["system", *values], use_threads=False).aggregate(
            [("correct", "count"), ("correct", "sum")]
        )
        names = {"correct_count": "responses", "correct_sum": "rights"}
        counts.append(sums.to_pandas().rename(columns=names).assign(column=column))
    return pd.concat(counts)


def summed(counts: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(counts).groupby(_KEY, as_index=False, dropna=False).sum()


def columns_of_numbers(counts: pd.DataFrame, study: Study) -> frozenset[str]:
    """Those in which most values are numbers; or, for saved models, those that they had as numbers."""
    if study.saved_numbers is not None:
        return study.saved_numbers
    # Responses with a number count for the column, and those with other text against it.
    lead = counts["responses"] * (counts["number"].notna().astype(int) - counts["text"].notna())
    return frozenset(name for name, n in lead.groupby(counts["column"]).sum().items() if n > 0)


def objections(counts: pd.DataFrame, of_numbers: frozenset[str], study: Study) -> Iterator[str]:
    for (system, column), own in counts.groupby(["system", "column"]):
        name, words = study.features[column], own.dropna(subset="text")
        if column in of_numbers and len(words):
            yield (
                f"System {system!r}: the column {name!r} holds numbers, but {words['responses'].sum():,} responses "
                f"have text there, such as {words['text'].iloc[0]!r}. If that means no value, add it to "
                "missing_values. If the numbers are only names, add the column to features.categories."
            )
        elif column.startswith(BEFORE) and column not in study.trusted and (evidence := _gives_answer_away(own)):
            yield (
                f"System {system!r}: the column {name!r} gives the answer away, since {evidence}. If it is recorded "
                "with the answer, move it from features.before to features.after. If it really is known beforehand, "
                "add it to features.trusted."
            )


def _gives_answer_away(counts: pd.DataFrame) -> str | None:
    """The evidence, if there is any. A blank counts as a value: a column may be filled in only after a wrong answer."""
    totals = counts[["responses", "rights"]].astype(float)
    n, rate = totals["responses"].sum(), totals["rights"].sum() / totals["responses"].sum()
    by_number = totals[counts["number"].notna()].set_axis(counts["number"].dropna()).sort_index()
    sets = pd.concat(
        [
            totals[counts["number"].isna()].set_axis(counts["text"][counts["number"].isna()].map(_described)),
            by_number.rename("about {:.3g}".format),
            by_number.cumsum().rename("up to about {:.3g}".format),
            by_number[::-1].cumsum().rename("about {:.3g} or more".format),
        ]
    ).sort_values("responses", ascending=False, kind="stable")
    exceptions_to = {"wrong": (sets["rights"], rate), "right": (sets["responses"] - sets["rights"], 1 - rate)}
    for answer, (exceptions, usual_rate) in exceptions_to.items():
        expected = sets["responses"] * usual_rate
        is_large = (sets["responses"] >= _LEAST_SHARE * n) & (expected >= _FEWEST_EXPECTED)
        if (settles := (is_large & (exceptions <= _MOST_EXCEPTIONS * expected)).to_numpy()).any():
            first = settles.argmax()
            size, others = sets["responses"].iloc[first], exceptions.iloc[first]
            return f"where it is {sets.index[first]}, {size - others:,.0f} of {size:,.0f} answers are {answer}"
    if (auc := _auc(totals[totals["responses"] >= _FEWEST_RESPONSES], n)) >= _MOST_AUC:
        return f"by itself it predicts the answer with an AUC of {auc:.3f}"
    return None


def _described(text: str | float | None) -> str:
    return repr(text) if isinstance(text, str) else "blank"


def _auc(common: pd.DataFrame, n_responses: float) -> float:
    """Of predicting each value's own rate of right answers. It is 0.5 unless these values are most of the log."""
    in_order = common.iloc[np.argsort(common["rights"] / common["responses"])]
    rights, wrongs = in_order["rights"], in_order["responses"] - in_order["rights"]
    if common["responses"].sum() < n_responses / 2 or min(rights.sum(), wrongs.sum()) < _FEWEST_EXPECTED:
        return 0.5
    return float((rights * (wrongs.cumsum() - wrongs / 2)).sum() / (rights.sum() * wrongs.sum()))


def typed(responses: pa.Table, of_numbers: frozenset[str]) -> pa.Table:
    for column in of_numbers.intersection(responses.column_names):
        values = pa.array(numbers(responses[column].combine_chunks()), from_pandas=True)
        responses = responses.set_column(responses.column_names.index(column), column, values)
    return responses
