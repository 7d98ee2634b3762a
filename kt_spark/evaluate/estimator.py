"""The passes over the predictions, in order. In: files of predictions. Out: `Estimates`.

Predictions are shuffled three times: by student, to line the models up; by bucket, to be ranked, which gives every
value; and by student again, to sum each one's influences. Influences add, so the last pass also serves any estimate
that is a mean of strata, or a difference of two means.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kt_core.errors import ColdstartError
from kt_spark.engine.distributed import Engine
from kt_spark.engine.exchange import TO_DRIVER, Exchange, Parcel, join_records, split_records
from kt_spark.evaluate import rank
from kt_spark.evaluate.buckets import ROW, SAMPLES_PER_BUCKET, plan_buckets
from kt_spark.evaluate.estimates import Estimates, conclude, derive
from kt_spark.evaluate.influences import sum_influences
from kt_spark.evaluate.line_up import LinedUp, by_student, record_type, side_by_side
from kt_spark.evaluate.units import OVERALL, EvaluationPlan, Predictions, row_groups_of, survey

BUCKET_ROWS = 500_000


class _BlockReport(NamedTuple):
    number: int
    n_folds: int
    summary: Any


class Estimator:
    """Made in two steps, since the estimates to derive depend on `units`."""

    def __init__(self, engine: Engine, sides: Sequence[Predictions], plan: EvaluationPlan, bucket_rows: int) -> None:
        self._engine, self._plan, self._bucket_rows = engine, plan, bucket_rows
        self._row_groups = row_groups_of(engine, sides)
        self.units, sample = survey(self._row_groups, plan, SAMPLES_PER_BUCKET / bucket_rows)
        self._buckets = plan_buckets(self.units, sample, len(plan.models), bucket_rows, engine.cores)

    def estimate(
        self, ranges: Sequence[str], members: pd.DataFrame, summarise: Callable[[LinedUp, LinedUp], Any] | None = None
    ) -> tuple[Estimates, list[Any]]:
        """The estimates, and what `summarise` made of each block of students.

        `members` defines the derived estimates, in the columns derived (its number, from 0), sign, stratum and
        partner. Each is the mean of its strata with sign 1, less the mean of any with sign -1. A mean is over the
        strata where the metric is defined, both in the stratum and in its partner. Most strata are their own partners.
        """
        ranges_of = rank.ranges_of_opportunities(ranges)
        in_buckets = self._line_up(len(ranges_of) - 1, summarise)
        reports: list[_BlockReport] = sorted(in_buckets.reports(), key=lambda report: report.number)
        if not reports:
            raise ColdstartError("No response has a prediction from every model, so there is nothing to compare.")

        totals_type = rank.totals_type(len(ranges), max(report.n_folds for report in reports))
        n_destinations = self._buckets.n_destinations

        def to_students(_: int, parts: list[bytes]) -> Iterator[Parcel]:
            ranked, totals = rank.rank(join_records(parts, ROW), ranges_of, totals_type)
            yield TO_DRIVER, totals.tobytes()
            yield from split_records(ranked, ranked["row"]["student"] % np.uint64(n_destinations))

        ranked = Exchange(in_buckets.map(to_students), n_destinations)
        ranking = rank.add_up(join_records(ranked.reports(), totals_type), self._buckets, ranges_of)

        members = members.sort_values("stratum", kind="stable")
        derived, weights = derive(ranking.value, members)
        value = np.concatenate([ranking.value, derived])
        products, students = sum_influences(ranked, ranking, members, weights, len(value), self._engine.cores)
        return conclude(value, products, students, ranking.answers, members), [report.summary for report in reports]

    def _line_up(self, last_opportunity: int, summarise: Callable[[LinedUp, LinedUp], Any] | None) -> Exchange:
        """Shuffles by student, and from there into the buckets."""
        plan, buckets = self._plan, self._buckets
        n_predictions = self.units.loc[self.units["kind"] == OVERALL, "predictions"].sum()
        destinations = self._engine.tasks_for(n_predictions, 2 * self._bucket_rows)
        students = by_student(self._row_groups, plan, self.units["key"].to_numpy(), destinations)

        def to_buckets(number: int, parts: list[bytes]) -> Iterator[Parcel | ColdstartError]:
            try:
                of_skills, of_responses = side_by_side(join_records(parts, record_type(plan)), len(plan.models))
            except ColdstartError as error:
                yield error
                return
            if of_skills.fold.size:
                yield from buckets.send(of_skills, of_responses, last_opportunity)
                summary = summarise(of_skills, of_responses) if summarise else None
                yield TO_DRIVER, _BlockReport(number, int(of_skills.fold.max()) + 1, summary)

        return Exchange(students.map(to_buckets), buckets.n_destinations)
