"""How each figure differs between two runs. A student who is in both pairs with themself."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd
from pyspark import SparkContext

from kt_core.settings import Evaluation
from kt_core.storage import Location
from kt_spark.evaluation.estimator import BUCKET_ROWS, Estimator
from kt_spark.evaluation.figures import SCOPE, Figures, scopes, tabulate, top_skills
from kt_spark.evaluation.units import Design


def changes(
    context: SparkContext, before: Location, after: Location, models: Sequence[str], settings: Evaluation
) -> pd.DataFrame:
    """`after` less `before`, on the systems and skills that both have. The top skills are those of `before`."""
    estimator = Estimator(context, [before, after], Design(models), BUCKET_ROWS)
    units = estimator.units
    figures = Figures(units, settings.ranges())
    strata = figures.strata
    shared = strata[strata.groupby(["system", "kind", "name"])["side"].transform("nunique") == 2]
    scoped = scopes(shared, top_skills(units[units["side"] == 0], settings.top_skills))
    labels = figures.add(scoped.assign(sign=2 * scoped["side"] - 1), [*SCOPE, "opportunities"])
    estimates, _ = estimator.estimate(settings.ranges(), figures.members())
    return tabulate(estimates, labels, models, is_contrast=True)
