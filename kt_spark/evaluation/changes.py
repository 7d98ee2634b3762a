"""How each figure differs between two runs. A student who is in both pairs with themself."""

from __future__ import annotations

import pandas as pd

from kt_core.settings import Evaluation
from kt_spark.evaluation.buckets import plan_buckets
from kt_spark.evaluation.estimator import BUCKET_ROWS, estimate
from kt_spark.evaluation.evaluate import Predictions
from kt_spark.evaluation.figures import SCOPE, Figures, scopes, tabulate, top_skills
from kt_spark.evaluation.units import unit_rows


def changes(before: Predictions, after: Predictions, settings: Evaluation) -> pd.DataFrame:
    """`after` less `before`, on the systems and skills that both have. They must list the same models.

    The top skills are those of `before`, on both sides.
    """
    members = unit_rows(*before.rows(), (), None, side=0).union(unit_rows(*after.rows(), (), None, side=1))
    units, buckets = plan_buckets(members, len(before.models), BUCKET_ROWS)
    figures = Figures(units, settings.ranges())
    shared = figures.strata.groupby(["system", "kind", "name"])["side"].transform("nunique") == 2
    scoped = scopes(figures.strata[shared], top_skills(units[units["side"] == 0], settings.top_skills))
    labels = figures.add(scoped.assign(sign=2 * scoped["side"] - 1), [*SCOPE, "opportunities"])
    estimates = estimate(members, buckets, settings.ranges(), figures.members())
    return tabulate(estimates, labels, before.models, is_contrast=True)
