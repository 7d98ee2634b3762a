"""One model on one frame, with no Spark or Ray. The frame goes through the same prepare stage as a run's log."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coldstart.configuration.gathering import settle
from coldstart.configuration.registry import build_model
from coldstart.frames import as_table
from coldstart.serving.fitted_model import FittedModel
from coldstart.serving.fold_rule import FoldRule
from coldstart.serving.frame_reader import FrameReader, prepare_frame
from kt_core.errors import SettingsError
from kt_core.settings import DEFAULT_SYSTEM, Reading
from kt_core.training_sample import fallback_rates
from kt_ray.models import fitted
from kt_ray.models.base import Model
from kt_ray.models.tabular import sorted_histories
from kt_spark.study import Study

# There are no folds here: every student is in this one.
_FOLD = 0
_MOST_SECONDS = 1e11  # A larger time is a count of milliseconds or less.


def fit(model: Model | str, frame: Any, seed: int = 0, **settings: Any) -> FittedModel:
    """Fit a model to every student of a frame. It is you who keeps test students out of it.

    >>> fitted = coldstart.fit("bkt", training_frame, columns={"student": "user"})
    >>> fitted.predict(test_frame)

    The frame is read as `coldstart.run` would read it, and `settings` are `features` and those for reading a log.
    The one exception is that small numbers in a column called `timestamp` are always seconds.
    """
    model = build_model(model, {}) if isinstance(model, str) else model
    features = settle({"features": settings.pop("features", {})}).features
    table = as_table(frame)
    reading = _reading_of(table, settings)
    # As with saved models, there is no cross-validation whose folds would have to be checked.
    log, responses = prepare_frame(table, reading, Study(frozen=True).with_features(features))
    histories, _ = sorted_histories(responses, model.per_skill)
    fits = {
        (skill, _FOLD): fitted.fit(model, histories.select(students), np.random.default_rng(seed))
        for skill, students in fitted.fitting_units(histories, model)
    }
    census, layout = log.census(), log.source.reader.layout
    reader = FrameReader(
        reading=log.settled_reading.model_copy(update={"logs": []}),
        features=features,
        format=layout.format.name,
        columns=layout.columns,
        drops_retries=bool(log.retries_dropped),
        saved_numbers=sorted(log.number_features),
        saved_skills=census["skill"].unique().tolist(),
    )
    rows, fallback = log.accounts[DEFAULT_SYSTEM].describe()["rows"], fallback_rates(census.assign(fold=_FOLD), 1)
    return FittedModel(model, rows, fits, fallback, reader, FoldRule())


def _reading_of(frame: pa.Table, settings: dict[str, Any]) -> Reading:
    if others := settings.keys() - Reading.model_fields.keys():
        raise SettingsError(f"{min(others)} is not a setting for reading a log. A model's go to coldstart.model.")
    reading = settle(settings | {"logs": "frame"}).readings()[DEFAULT_SYSTEM]
    if reading.multi_skill == "joint" or reading.columns.system or reading.columns.fold:
        raise SettingsError("coldstart.fit takes no systems, folds or joint skills. Use coldstart.run for those.")
    if (
        reading.time_unit
        or reading.columns.timestamp not in (None, "timestamp")
        or "timestamp" not in frame.schema.names
    ):
        return reading
    times = frame.column(frame.schema.names.index("timestamp"))
    is_number = pa.types.is_integer(times.type) or pa.types.is_floating(times.type)
    if is_number and pc.less(pc.max(times).cast(pa.float64(), safe=False), _MOST_SECONDS).as_py():
        return reading.model_copy(update={"time_unit": "s"})  # In a frame, a date would be a datetime.
    return reading
