"""A model together with what it learned, and the names of the skills and items it learned them for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kt_core.errors import ColdstartError
from kt_ray.models.base import Model, Prediction, RowPredictor, Weights
from kt_ray.models.histories import UNKNOWN, Histories, codes_of, index_in


@dataclass(frozen=True)
class Fitted:
    model: Model
    weights: Weights
    skills: NDArray[np.object_]
    items: NDArray[np.object_]
    # False for a fit of format version 1, which must go on predicting as it did.
    may_predict_new_skills: bool = True

    def parameters(self, skill: str | None) -> Iterator[tuple[str | None, str | None, str, float]]:
        """The skill, item, name and value of each number to report. `skill` is that of a per-skill fit."""
        for name, value in self.weights.items():
            if not np.ndim(value):
                yield skill, None, name, float(value)
            elif name in self.model.by_skill:
                yield from ((own, None, name, one) for own, one in zip(self.skills, value.tolist(), strict=True))
            elif name in self.model.by_item:
                yield from ((skill, own, name, one) for own, one in zip(self.items, value.tolist(), strict=True))

    @cached_property
    def _codes(self) -> tuple[dict[str, int], dict[str, int]]:
        return codes_of(self.skills), codes_of(self.items)

    @cached_property
    def _predictor(self) -> RowPredictor:
        return predictor_of(self.model, self.weights)

    @property
    def _takes_new_skills(self) -> bool:
        return self.model.predicts_new_skills and self.may_predict_new_skills

    def _recoded(self, data: Histories) -> Histories:
        """With skills and items numbered as in training. New skills come after those, or else are UNKNOWN."""
        data = data.compact()
        skill, item = map(index_in, (data.skills, data.items), self._codes)
        new = np.flatnonzero((skill[:-1] == UNKNOWN) & self._takes_new_skills)
        skill[new] = self.skills.size + np.arange(new.size)
        skills = np.concatenate([self.skills, data.skills[new]])
        return replace(
            data, skill=skill[data.skill], skills=skills, item=item[data.item], items=self.items, n_new_skills=new.size
        )

    def predict_rows(self, data: Histories, rows: NDArray[np.int64]) -> Prediction:
        """The same as `predict(data).at(rows)`, for a fit that is asked many times."""
        if not self._takes_new_skills:
            return self.predict(data).at(rows)
        made = self._predictor(self._recoded(data), rows)
        _check_probabilities(self.model, made.p, rows.size)
        return made

    def predict(self, data: Histories) -> Prediction:
        """A probability for each row; but NaN where training never met the skill, if the model cannot predict those."""
        data = self._recoded(data)
        known = data.skill != UNKNOWN
        if known.all():
            return self._checked(data)
        p, mastered = np.full((2, data.n_rows), np.nan)
        if known.any():
            made = self._checked(data.where(known))
            p[known] = made.p
            mastered[known] = _mastered_or_nan(made)
        return Prediction(p, mastered)

    def predict_into(
        self, p: NDArray[Any], p_mastered: NDArray[Any], data: Histories, students: NDArray[Any], rows: NDArray[Any]
    ) -> None:
        """Predict some students of `data`, whose row t stands at `rows[t]` in the two outputs."""
        made, own = self.predict(data.select(students)), rows[data.rows_of(students)[0]]
        p[own], p_mastered[own] = made.p, _mastered_or_nan(made)

    def _checked(self, data: Histories) -> Prediction:
        made = self.model.predict(self.weights, data)
        _check_probabilities(self.model, made.p, data.n_rows)
        return made


@dataclass(frozen=True)
class NumbersBySkill:
    """All the fits of one system, for a model whose `predict` takes weights by history."""

    skills: NDArray[np.object_]
    # Each is (skill, fold), with a last row for a skill that is UNKNOWN.
    is_fitted: NDArray[np.bool_]
    values: dict[str, NDArray[np.float64]]

    @classmethod
    def of(cls, fits: Fits) -> NumbersBySkill:
        codes = {skill: code for code, skill in enumerate(dict.fromkeys(skill for skill, _ in fits))}
        is_fitted = np.zeros((len(codes) + 1, max(fold for _, fold in fits) + 1), np.bool_)
        values = {name: np.full(is_fitted.shape, np.nan) for name in next(iter(fits.values())).weights}
        for (skill, fold), fitted in fits.items():
            is_fitted[codes[skill], fold] = True
            for name, value in fitted.weights.items():
                values[name][codes[skill], fold] = value
        return cls(np.array(list(codes), object), is_fitted, values)

    @cached_property
    def _codes(self) -> dict[str, int]:
        return codes_of(self.skills)

    def predict(self, model: Model, data: Histories, folds: NDArray[Any]) -> Prediction:
        """`data` has a history for each student and skill, in these folds. Where there is no fit, it gives NaN."""
        cell = (index_in(data.skills, self._codes)[data.skill[data.offsets[:-1]]], folds)
        made = model.predict({name: values[cell] for name, values in self.values.items()}, data)
        known = np.repeat(self.is_fitted[cell], np.diff(data.offsets))
        _check_probabilities(model, made.p[known], int(known.sum()))
        return Prediction(np.where(known, made.p, np.nan), np.where(known, _mastered_or_nan(made), np.nan))


def predictor_of(model: Model, weights: Weights) -> RowPredictor:
    """A subclass that writes its own `predict` must not be served by the `predictor` of its parent."""
    owner = next(kind for kind in type(model).__mro__ if {"predict", "predictor"} & vars(kind).keys())
    return model.predictor(weights) if "predictor" in vars(owner) else Model.predictor(model, weights)


def _mastered_or_nan(made: Prediction) -> NDArray[np.float64] | float:
    return np.nan if made.p_mastered is None else made.p_mastered


def _check_probabilities(model: Model, p: NDArray[np.float64], n_rows: int) -> None:
    if np.shape(p) != (n_rows,) or not (p.min(initial=0) >= 0 and p.max(initial=1) <= 1):
        raise ColdstartError(
            f"{model!r} did not give one probability between 0 and 1 for each of {n_rows} rows. "
            "If its training diverged, lower its learning_rate."
        )


# By (skill, fold). The skill is None for a whole-log model.
Fits = dict[tuple[str | None, int], Fitted]


def fit(model: Model, train: Histories, rng: np.random.Generator) -> Fitted:
    """Even the lists of names come from the training students alone: their length shapes a network."""
    train = train.compact()
    return Fitted(model, model.fit(train, rng), train.skills, train.items)


def fitting_units(histories: Histories, model: Model) -> Iterator[tuple[str | None, NDArray[np.int64]]]:
    """Each skill and its histories, from `sorted_histories`; for a whole-log model, None and all of them."""
    students = np.arange(histories.n_students)
    if not model.per_skill:
        yield None, students
        return
    skill = histories.skill[histories.offsets[:-1]]
    for own in np.split(students, np.flatnonzero(np.diff(skill)) + 1):
        yield histories.skills[skill[own[0]]], own
