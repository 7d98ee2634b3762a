"""Means over repeated cross-validations. In: one table from each repeat. Out: one table of the same form.

Within a repeat, the standard error shows how a figure depends on which students there are. Between repeats, the figure
moves with the folds and the fits. The two variances are added by Rubin's rule, with Satterthwaite's degrees of freedom.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from kt_core.metrics import METRICS
from kt_core.schemas import DEGREES, RESULT_TABLES
from kt_spark.evaluate import intervals
from kt_spark.evaluate.summaries import is_share

_NUMBERS_THAT_ARE_LABELS = ("bin", "threshold", "opportunity")
_OF_ONE_MODEL = ("metrics", "stayers", "cold_starts", "groups")


def mean_over_repeats(name: str, tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """A figure is the mean over the repeats that have it. Counts are means too, rounded."""
    if len(tables) == 1:
        return tables[0]
    fields = [field for field in RESULT_TABLES[name] if field.name in tables[0] and field.name != "note"]
    labels = [field.name for field in fields if field.type == pa.string() or field.name in _NUMBERS_THAT_ARE_LABELS]
    rows = pd.concat(tables, ignore_index=True)
    figure = rows.groupby(labels, dropna=False, observed=True, sort=False).ngroup()
    numbers = [field.name for field in fields if field.name not in labels]
    means = rows[labels].set_axis(figure)[~figure.duplicated().to_numpy()].join(rows[numbers].groupby(figure).mean())
    for field in fields:
        if field.name in numbers and pa.types.is_integer(field.type):
            means[field.name] = means[field.name].round().astype(np.int64)
    return (_with_intervals(name, means, rows, figure) if "se" in rows else means).reset_index(drop=True)


def _with_intervals(name: str, means: pd.DataFrame, rows: pd.DataFrame, figure: pd.Series) -> pd.DataFrame:
    """A figure gets no interval if any repeat that has the figure gives it none."""
    repeats = rows.groupby(figure)
    n = repeats["value"].count()
    within = (rows["se"] ** 2).groupby(figure).mean().where(repeats["se"].count() == n)
    between = (1 + 1 / n) * repeats["value"].var().fillna(0)
    degrees = (within + between) ** 2 / (within**2 / means[DEGREES].clip(lower=1) + between**2 / (n - 1).clip(lower=1))
    means = means.assign(se=np.sqrt(within + between), **{DEGREES: np.fmin(degrees, means[DEGREES])})
    ends = (means["value"], means["se"].where(repeats["low"].count() == n), means[DEGREES])
    value, se, degrees = (own.to_numpy() for own in ends)
    if name in _OF_ONE_MODEL:
        metric = pd.Index(list(METRICS)).get_indexer(means["metric"])
        means["low"], means["high"] = intervals.interval_of_metric(value, se, degrees, metric)
    else:
        means["low"], means["high"] = intervals.interval(value, se, degrees, is_share(means, name))
    if "note" in rows:
        applies = rows["low"].isna() & (rows["value"].notna() | (figure.map(n) == 0))
        means["note"] = rows["note"].astype(object)[applies].groupby(figure).first()
    return means
