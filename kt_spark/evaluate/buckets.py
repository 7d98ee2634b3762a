"""Cutting the predictions into buckets small enough to sort in one task, and sending them there.

A bucket is one model's predictions on one unit or, if those are many, a slice of them between two values of p.
In: the units with a sample of their predictions, and then lined-up rows. Out: parcels of `ROW` records.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kt_spark.engine.distributed import MAX_TASKS
from kt_spark.engine.exchange import Parcel, split_records
from kt_spark.evaluate.line_up import LinedUp
from kt_spark.evaluate.units import NO_UNIT

ROW = np.dtype(
    [("student", "u8"), ("p", "f8"), ("bucket", "i4"), ("opportunity", "u2"), ("fold", "u1"), ("correct", "u1")]
)
SAMPLES_PER_BUCKET = 200


@dataclass(frozen=True)
class Buckets:
    """Buckets are numbered by unit, then model, then rising p. A cell is unit * n_models + model."""

    n_models: int
    first_bucket: NDArray[np.int64]  # (cell + 1,)
    cuts: dict[int, NDArray[np.float64]]  # For each cell that is cut, the values of p between its buckets.
    destination: NDArray[np.int64]  # (bucket,)

    @property
    def cell(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(self.first_bucket.size - 1), np.diff(self.first_bucket))

    @property
    def n_destinations(self) -> int:
        return int(self.destination[-1]) + 1

    def send(self, of_skills: LinedUp, of_responses: LinedUp, last_opportunity: int) -> Iterator[Parcel]:
        """A ROW for each prediction and unit that it is in. Opportunities from `last_opportunity` on are alike."""
        yield from self._send_to_units(of_skills, of_skills.skill, last_opportunity)
        for units in (of_responses.system, *of_responses.other_units.T):
            yield from self._send_to_units(of_responses, units, last_opportunity)

    def _send_to_units(self, rows: LinedUp, units: NDArray[np.int32], last_opportunity: int) -> Iterator[Parcel]:
        inside = np.flatnonzero(units != NO_UNIT)
        unit = units[inside].astype(np.int64)
        records = np.empty((self.n_models, inside.size), ROW)
        records["student"], records["p"] = rows.student[inside], rows.p[inside].T
        records["opportunity"] = np.minimum(rows.opportunity[inside], last_opportunity)
        records["fold"], records["correct"] = rows.fold[inside], rows.correct[inside]
        records["bucket"] = self.first_bucket[unit * self.n_models + np.arange(self.n_models)[:, None]]
        cut_units = {cell // self.n_models for cell in self.cuts}
        for cut_unit in cut_units.intersection(np.flatnonzero(np.bincount(unit)).tolist()):
            own = np.flatnonzero(unit == cut_unit)
            for model, of_model in enumerate(records):
                cuts = self.cuts.get(cut_unit * self.n_models + model, ())
                of_model["bucket"][own] += np.searchsorted(cuts, of_model["p"][own])
        yield from split_records(records.ravel(), self.destination[records["bucket"].ravel()])


def plan_buckets(units: pd.DataFrame, sample: pd.DataFrame, n_models: int, bucket_rows: int, cores: int) -> Buckets:
    """Buckets of about `bucket_rows` or fewer, cut at quantiles of the sample.

    The cuts only balance the work: the metrics are exact wherever they fall.
    """
    sizes = np.repeat(units["predictions"].to_numpy() / n_models, n_models)
    n_buckets = np.ceil(sizes / bucket_rows).astype(np.int64)
    sample = sample.assign(cell=pd.Index(units["key"]).get_indexer(sample["key"]) * n_models + sample["model"])
    cuts = {
        cell: np.unique(np.quantile(p, np.arange(1, n_buckets[cell]) / n_buckets[cell]))
        for cell, p in sample[n_buckets[sample["cell"]] > 1].groupby("cell")["p"]
    }
    n_buckets = np.array([len(cuts.get(cell, ())) + 1 for cell in range(sizes.size)])
    bucket_sizes = np.repeat(sizes / n_buckets, n_buckets)
    n_destinations = min(cores * np.ceil(sizes.sum() / (2 * bucket_rows * cores)), MAX_TASKS)
    middles = (np.cumsum(bucket_sizes) - bucket_sizes / 2) / sizes.sum()
    return Buckets(n_models, np.append(0, np.cumsum(n_buckets)), cuts, (middles * n_destinations).astype(np.int64))
