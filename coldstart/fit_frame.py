"""One model on one frame, with no Spark or Ray. The frame goes through the same prepare stage as a run's log."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from coldstart.configuration.gathering import settle
from coldstart.configuration.registry import build_model
from coldstart.frames import as_file, as_table
from kt_core.errors import InputError, SettingsError
from kt_core.settings import DEFAULT_SYSTEM, Reading
from kt_core.training_sample import fallback_rates
from kt_ray.models import fitted
from kt_ray.models.base import Model
from kt_ray.models.tabular import predict_responses, sorted_histories
from kt_spark.arrays import plain
from kt_spark.engine.in_process import InProcessEngine
from kt_spark.logs.recognise import open_source
from kt_spark.prepare.examine import Examined, examine
from kt_spark.study import Study

# Each row's number is carried through prepare as a logged prediction would be, to find its way back to the frame.
_FRAME_ROW = "coldstart frame row"
# There are no folds here: every student is in this one.
_FOLD = 0
_MOST_SECONDS = 1e11  # A larger time is a count of milliseconds or less.


@dataclass(frozen=True, repr=False)
class FittedModel:
    """What `coldstart.fit` returns."""

    model: Model
    # The training frame's rows: how many were read and kept, and how many were dropped for each reason.
    rows: dict[str, Any]
    _fits: fitted.Fits
    _fallback: np.ndarray
    # How the training frame was read. Any other is read in the same way.
    _reading: Reading
    _study: Study

    def __repr__(self) -> str:
        return f"FittedModel({self.model!r}, fitted to {self.rows['kept']:,} responses)"

    @property
    def parameters(self) -> pd.DataFrame:
        """The single numbers that the model learned, with a row for each skill, and one for any that all share."""
        numbers: dict[str | None, dict[str, float]] = {}
        for (own_skill, _), one in self._fits.items():
            for skill, item, name, value in one.parameters(own_skill):
                if item is None:
                    numbers.setdefault(skill, {})[name] = value
        return pd.DataFrame(list(numbers.values()), pd.Index(list(numbers), name="skill"))

    def predict(self, frame: Any) -> pd.DataFrame:
        """`p`, `p_mastered` and `fallback` for each row, from that student's earlier rows. A pandas index is kept.

        A row with several skills gets their mean. A row that is no response, such as one with no skill, gets NaN.
        """
        table = as_table(frame)
        prepared = _prepare(table, self._reading, self._study)
        made = self._predict(prepared.responses)
        if prepared.log.accounts[DEFAULT_SYSTEM].dropped["retry"]:
            # A run does not score these, but the caller has asked about every row.
            keeping = self._reading.model_copy(update={"retries": "keep"})
            with_retries = _prepare(table, keeping, replace(self._study, retries_dropped=frozenset()))
            made = made.combine_first(self._predict(with_retries.responses))
        made = made.reindex(range(len(table)))
        if isinstance(frame, pd.DataFrame):
            made.index = frame.index
        return made.assign(fallback=made["fallback"] > 0)

    def _predict(self, responses: pa.Table) -> pd.DataFrame:
        """By the number of the row in the frame."""
        predicted = predict_responses(self.model, self._fits, self._fallback, responses)
        return pd.DataFrame(predicted._asdict()).groupby(responses[_FRAME_ROW].to_numpy().astype(np.int64)).mean()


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
    study = Study(frozen=True, logged={_FRAME_ROW: _FRAME_ROW}).with_features(features)
    log, responses = _prepare(table, reading, study)
    histories, _ = sorted_histories(responses, model.per_skill)
    fits = {
        (skill, _FOLD): fitted.fit(model, histories.select(students), np.random.default_rng(seed))
        for skill, students in fitted.fitting_units(histories, model)
    }
    census, reader = log.census(), log.source.reader
    as_training = replace(
        study,
        retries_dropped=log.retries_dropped,
        guesses_item="item" in reader.layout.columns,
        saved_numbers=log.number_features,
        trusted=frozenset(study.features),  # A frame to predict may well have made-up answers.
        saved_skills=census["skill"].unique().tolist(),
    )
    rows = log.accounts[DEFAULT_SYSTEM].describe()["rows"]
    return FittedModel(
        model, rows, fits, fallback_rates(census.assign(fold=_FOLD), 1), log.settled_reading, as_training
    )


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


class _Prepared(NamedTuple):
    log: Examined
    responses: pa.Table


def _prepare(frame: pa.Table, reading: Reading, study: Study) -> _Prepared:
    with as_file(frame.append_column(_FRAME_ROW, [np.arange(len(frame))])) as path:
        try:
            of_file = reading.model_copy(update={"logs": [path]})
            source = open_source(of_file, study, run_folder=None, start_spark=lambda: None)
            log = examine(InProcessEngine(), DEFAULT_SYSTEM, source, study)
            if log.objections:
                raise InputError("\n".join(log.objections))
        except InputError as error:
            raise InputError(str(error).replace(path, "the frame").replace(f", {_FRAME_ROW!r}", "")) from None
    responses = plain(pa.concat_tables(log.responses().collect()))
    in_one_fold = pa.array(np.full(len(responses), _FOLD))
    return _Prepared(log, responses.drop_columns("fold").append_column("fold", in_one_fold))
