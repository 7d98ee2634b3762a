"""The passes over the predictions, in order. In: files of predictions. Out: `Estimates`.

Each block sends its predictions to their buckets, where they are ranked, which gives every value. Their places go back
to the block, which sums each student's influences. Influences add, so that pass also serves any estimate that is a mean
of strata, or a difference of two means.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from kt_core.errors import ColdstartError
from kt_core.manifest import count_rows
from kt_spark.engine.distributed import Engine
from kt_spark.engine.exchange import BYTES_PER_COLLECTION, Exchange, Parcel, join_records, totals
from kt_spark.evaluate import rank
from kt_spark.evaluate.buckets import SAMPLES_PER_BUCKET, Buckets, plan_buckets
from kt_spark.evaluate.estimates import Estimates, conclude, derive
from kt_spark.evaluate.influences import Influences, Wanted
from kt_spark.evaluate.line_up import Blocks, LinedUp, matching_blocks, members_of
from kt_spark.evaluate.spans import Spans
from kt_spark.evaluate.units import GROUP, EvaluationPlan, Predictions, files_of, survey
from kt_spark.evaluate.unmatched import shuffled_blocks

# What it makes of each block is added up with `+`.
Summarise = Callable[[LinedUp, LinedUp], Any]

MIN_GROUP_STUDENTS = 10
# Every block sends a parcel to every destination, so on the largest logs buckets grow, to keep those few.
_FEWEST_BUCKET_ROWS, _MOST_BUCKET_ROWS, _BUCKETS_PER_KIND = 500_000, 4_000_000, 1000
_BYTES_OF_ALL_SUMS = 1 << 30
# What comes back to a block starts with its destination's number. The block's own handle starts with this.
_HANDLE = -1


class Estimator:
    """Made in two steps, since the estimates to derive depend on `units`."""

    def __init__(
        self, engine: Engine, sides: Sequence[Predictions], plan: EvaluationPlan, bucket_rows: int | None = None
    ) -> None:
        n_rows = sum(count_rows(side.files) for side in sides)
        bucket_rows = bucket_rows or int(np.clip(n_rows / _BUCKETS_PER_KIND, _FEWEST_BUCKET_ROWS, _MOST_BUCKET_ROWS))
        files = files_of(engine, sides)
        self.survey = survey(files, plan, SAMPLES_PER_BUCKET / bucket_rows)
        found = self.survey.units
        # A group that is surely too small to be shown is left out now: a column may have one for every student.
        is_shown = ~found["kind"].str.startswith(GROUP) | (found["students"] >= MIN_GROUP_STUDENTS)
        self.units = found[is_shown].reset_index(drop=True)
        self._engine, self._plan = engine, plan
        self._buckets = plan_buckets(self.units, self.survey.sample, len(plan.models), bucket_rows, engine.cores)
        keys = self.units["key"].to_numpy()
        if len(sides) == 1 and sides[0].matching is not None and not plan.is_clustered:
            self._blocks = matching_blocks(engine, sides[0], plan, keys)
        else:
            self._blocks = shuffled_blocks(files, plan, keys, engine.tasks_for(n_rows, 2 * bucket_rows))

    def estimate(
        self, ranges: Sequence[str], members: pd.DataFrame, summarise: Summarise = lambda *_: 0
    ) -> tuple[Estimates, Any]:
        """The estimates, and the sum of what `summarise` made of each block's rows of skills and of responses.

        `members` defines the derived estimates, in the columns derived (its number, from 0), sign, stratum and
        partner. Each is the mean of its strata with sign 1, less the mean of any with sign -1. A mean is over the
        strata where the metric is defined, both in the stratum and in its partner. Most strata are their own partners.
        """
        blocks, buckets, cores, is_clustered = self._blocks, self._buckets, self._engine.cores, self._plan.is_clustered
        spans = Spans.of(ranges, with_stayers=self._plan.stay_until is not None)
        returned, ranking = _ranked(blocks, buckets, spans, self.survey.n_folds, cores)
        members = members.sort_values("stratum", kind="stable")
        derived, weights = derive(ranking.value, members)
        wanted = Wanted.of(ranking, members, weights)
        bytes_of_sums = 8 * (prod(wanted.shape_of_products(buckets.n_models)) + 3 * wanted.slot.size)
        n_slices = 1 + bytes_of_sums // BYTES_PER_COLLECTION
        read = blocks.read

        def add_up_blocks(arrivals: Iterator[tuple[int, list[Any]]]) -> Iterator[Parcel]:
            influences, summary = Influences(buckets, spans, ranking, wanted), None
            for number, parts in arrivals:
                places = dict(parts)
                handle = places.pop(_HANDLE)
                if places:
                    of_skills = read(handle)
                    of_responses = of_skills.one_row_per_response()
                    influences.add(number, members_of(of_skills, of_responses, spans), places)
                    if is_clustered:
                        skills, responses = (replace(rows, cluster=rows.student) for rows in (of_skills, of_responses))
                        influences.count_students(members_of(skills, responses, spans))
                    own = summarise(of_skills, of_responses)
                    summary = own if summary is None else summary + own
            if summary is not None:
                yield from enumerate([summary, influences.sizes, *np.array_split(influences.products, n_slices)])

        # Each task makes a full set of sums, so if those are large there are few tasks.
        n_tasks = max(cores, _BYTES_OF_ALL_SUMS // bytes_of_sums)
        sums = returned.map_tasks(add_up_blocks, n_tasks if n_tasks < blocks.n_blocks else None)
        summary, sizes, *products = totals(sums, 2 + n_slices, bytes_of_sums)
        returned.release()
        value = np.concatenate([ranking.value, derived])
        return conclude(value, np.concatenate(products), wanted.slot, sizes, ranking.answers, members), summary


def _ranked(blocks: Blocks, buckets: Buckets, spans: Spans, n_folds: int, cores: int) -> tuple[Exchange, rank.Ranking]:
    """The places on their way back to the blocks, each with its block's handle; and the values."""
    read, of_totals = blocks.read, rank.totals_type(spans.n_ranges, n_folds)

    def to_buckets(numbered: tuple[int, Any]) -> Iterator[Parcel | ColdstartError]:
        number, handle = numbered
        try:
            of_skills = read(handle)
        except ColdstartError as error:
            yield error
        else:
            yield from buckets.send(members_of(of_skills, of_skills.one_row_per_response(), spans), number)

    def to_blocks(destination: int, parts: list[Any]) -> Iterator[Parcel]:
        return rank.rank(destination, parts, buckets.first_of_destination[destination], spans, of_totals)

    in_buckets = Exchange(blocks.handles.flat_map(to_buckets), buckets.n_destinations)
    in_buckets.reports()
    handles = blocks.handles.map(lambda numbered: (numbered[0], (_HANDLE, numbered[1]))).in_fewer_tasks(cores)
    parcels = in_buckets.map(to_blocks).union(handles)
    returned = Exchange(parcels, blocks.n_blocks, of_totals.itemsize * buckets.highest.size)
    reported = join_records(returned.reports(), of_totals)
    in_buckets.release()
    if not reported.size:
        raise ColdstartError("No response has a prediction from every model, so there is nothing to compare.")
    return returned, rank.add_up(reported, buckets)
