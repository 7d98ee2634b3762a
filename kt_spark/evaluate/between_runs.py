"""How each estimate differs between two runs. A student who is in both pairs with themself.

In: the predictions of both runs. Out: the table `changes`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kt_core.schemas import ESTIMATE_KEY
from kt_core.settings import Evaluation
from kt_spark.engine.distributed import Engine
from kt_spark.evaluate.estimator import Estimator
from kt_spark.evaluate.reported import SCOPE, Reported, scopes, tabulate, top_skills
from kt_spark.evaluate.units import EvaluationPlan, Predictions


def paired_changes(
    engine: Engine,
    before: Predictions,
    after: Predictions,
    models: Sequence[str],
    settings: Evaluation,
    is_clustered: bool = False,
) -> pd.DataFrame:
    """`after` less `before`, with the two estimates themselves.

    A mean over skills takes the same skills on both sides: those where both have the estimate. The top skills are the
    most practised in `before`, among those that both have.
    """
    estimator = Estimator(engine, [before, after], EvaluationPlan(models, is_clustered=is_clustered))
    units = estimator.units
    reported = Reported(units, settings.ranges())
    strata, unit = reported.strata.drop(columns="partner"), ["system", "kind", "name"]
    partners = strata.assign(side=1 - strata["side"], partner=strata["stratum"])
    shared = strata.merge(partners[["side", *unit, "opportunities", "partner"]])
    in_both = units[units.duplicated(unit, keep=False)]
    scoped = scopes(shared, top_skills(in_both[in_both["side"] == 0], settings.top_skills))
    labels = [*SCOPE, "opportunities"]
    change = reported.add(scoped.assign(sign=np.where(scoped["side"] == 0, -1, 1)), labels)
    sides = [reported.add_scopes(scoped[scoped["side"] == side]) for side in (0, 1)]
    estimates, _ = estimator.estimate(settings.ranges(), reported.members())
    earlier, later = (pd.concat(tabulate(estimates, side, models)) for side in sides)
    changes = pd.concat(tabulate(estimates, change, models, is_contrast=True), ignore_index=True)
    return with_both_ends(changes, earlier, later)


def with_both_ends(changes: pd.DataFrame, before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """Adds each run's own estimate to the changes. `responses` and `students` become those of the later run."""
    as_text = dict.fromkeys(ESTIMATE_KEY, object)
    changes = changes.astype(as_text | {"note": object})
    columns = [*ESTIMATE_KEY, "value", "se", "responses", "students"]
    earlier, later = (
        changes[ESTIMATE_KEY].merge(side.astype(as_text)[columns], how="left") for side in (before, after)
    )
    return changes.assign(
        responses=later["responses"].fillna(0).astype(int),
        students=later["students"].fillna(0).astype(int),
        before=earlier["value"],
        after=later["value"],
        se_before=earlier["se"],
        responses_before=earlier["responses"].fillna(0).astype(int),
        students_before=earlier["students"].fillna(0).astype(int),
    )
