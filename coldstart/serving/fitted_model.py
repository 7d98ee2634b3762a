"""What `coldstart.fit`, `Results.model` and `coldstart.load_model` return."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from coldstart.frames import as_table
from coldstart.serving import model_file
from coldstart.serving.fold_rule import FoldRule
from coldstart.serving.frame_reader import FRAME_ROW, FrameReader
from coldstart.serving.questions import QuestionReader
from kt_core.errors import InputError
from kt_core.grouping import run_starts
from kt_core.settings import DEFAULT_SYSTEM
from kt_ray.models.base import Model, predicts_all_skills_at_once
from kt_ray.models.fitted import Fits, NumbersBySkill
from kt_ray.models.next_answers import predict_next
from kt_ray.models.tabular import predict_responses

# Every candidate may need a copy of the history, so they are taken this many at a time.
_CANDIDATES_AT_ONCE = 200
_WAS_TRAINED_ON = (
    "Students on the training side of a train/test split get no predictions, since every fit was trained on "
    "them. Use a run that cross-validates, or coldstart.fit."
)


@dataclass(frozen=True, repr=False)
class FittedModel:
    model: Model
    # The training log's rows: how many were read and kept, and how many were dropped for each reason.
    rows: dict[str, Any]
    fits: Fits
    fallback: NDArray[np.float64]  # (fold, opportunity)
    reader: FrameReader
    fold_rule: FoldRule

    def __repr__(self) -> str:
        return f"FittedModel({self.model!r}, fitted to {self.rows['kept']:,} responses)"

    @property
    def parameters(self) -> pd.DataFrame:
        """The single numbers that the model learned, with a row for each skill, and one for any that all share.

        A model from a run has a fit for each fold, and these are their means.
        """
        numbers = [
            (skill, name, value)
            for (own_skill, _), one in self.fits.items()
            for skill, item, name, value in one.parameters(own_skill)
            if item is None
        ]
        by_name = pd.DataFrame(numbers, columns=["skill", "name", "value"]).groupby(
            ["skill", "name"], dropna=False, sort=False
        )
        return by_name["value"].mean().unstack(sort=False).rename_axis(columns=None)

    def predict(self, frame: Any) -> pd.DataFrame:
        """`p`, `p_mastered` and `fallback` for each row, from that student's earlier rows. A pandas index is kept.

        A row with several skills gets their mean. A row that is no response, such as one with no skill, gets NaN.
        """
        table = as_table(frame)
        if (named := self.reader.columns.get("system")) in table.column_names:
            self._require_own_system(table[named])
        column = self.fold_rule.column if self.fold_rule.column in table.column_names else None
        prepared = self.reader.prepare(table, column)
        made = self._predict(prepared.responses)
        if prepared.log.accounts[DEFAULT_SYSTEM].dropped["retry"]:
            # A run does not score these, but the caller has asked about every row.
            keeping = self.reader.reading.model_copy(update={"retries": "keep"})
            made = made.combine_first(self._predict(self.reader.prepare(table, column, keeping).responses))
        made = made.reindex(range(len(table)))
        if isinstance(frame, pd.DataFrame):
            made.index = frame.index
        return made.assign(fallback=made["fallback"] > 0)

    def _require_own_system(self, systems: pa.Array) -> None:
        if others := {*systems.cast(pa.string()).unique().to_pylist()} - {self.fold_rule.system}:
            raise InputError(f"This model is for the system {self.fold_rule.system!r}. Leave out {others.pop()!r}.")

    def _predict(self, responses: pa.Table) -> pd.DataFrame:
        """By the number of the row in the frame. A student whom the fits were trained on is left out."""
        students = responses["student"].combine_chunks()
        starts = run_starts(np.asarray(students.dictionary_encode().indices))
        values = responses["extra"].combine_chunks().filter(starts) if "extra" in responses.column_names else None
        folds = self.fold_rule.folds(students.filter(starts), values)[np.cumsum(starts) - 1]
        responses = responses.drop_columns("fold").append_column("fold", [folds])
        responses = responses.filter(np.isin(folds, self.fold_rule.tested))
        if not len(responses):
            raise InputError(_WAS_TRAINED_ON)
        predicted = predict_responses(self.model, self._quickest_fits, self.fallback, responses)
        return pd.DataFrame(predicted._asdict()).groupby(responses[FRAME_ROW].to_numpy().astype(np.int64)).mean()

    def next(self, history: Any, candidates: Any) -> pd.DataFrame:
        """`p`, `p_mastered` and `fallback` for each candidate, if it were this student's next question.

        >>> model.next(log[log["student_id"] == 7], pd.DataFrame({"skill": ["ratios"], "item_id": [17]}))

        `history` has one student's rows of the log, and may be empty. A candidate has a `skill`, and may have an
        `item_id`, a `timestamp` and any `features.before`.
        """
        if not isinstance(candidates, pd.DataFrame):
            candidates = as_table(candidates).to_pandas(types_mapper=pd.ArrowDtype)
        if not len(candidates):
            raise InputError("There are no candidates. Give a frame with a row for each, and a column `skill`.")
        if len(candidates) > _CANDIDATES_AT_ONCE:
            firsts = range(0, len(candidates), _CANDIDATES_AT_ONCE)
            return pd.concat(self.next(history, candidates.iloc[k : k + _CANDIDATES_AT_ONCE]) for k in firsts)
        history = history if isinstance(history, pd.DataFrame) else as_table(history)
        question, student, value, systems = self._questions.read(history, candidates)
        if systems is not None:
            self._require_own_system(systems)
        if student is None and question.n_past and len(self.fallback) > 1:
            raise InputError(
                "The history has no student id, so it might meet a fit that was trained on it. Add the id."
            )
        fold = int(self.fold_rule.folds(pa.array([""]) if student is None else student, value)[0])
        if fold not in self.fold_rule.tested:
            raise InputError(_WAS_TRAINED_ON)
        made = predict_next(self.model, self._quickest_fits, fold, self.fallback, question)
        p, mastered, fallback = (np.bincount(question.candidate, own) / np.bincount(question.candidate) for own in made)
        return pd.DataFrame({"p": p, "p_mastered": mastered, "fallback": fallback > 0}, candidates.index, copy=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, which `coldstart.load_model` reads. It holds numbers and settings, and no code."""
        model_file.write(os.fspath(path), self.model, self.rows, self.fits, self.fallback, self.reader, self.fold_rule)

    @cached_property
    def _questions(self) -> QuestionReader:
        return QuestionReader(self.reader, self.fold_rule.column)

    @cached_property
    def _quickest_fits(self) -> Fits | NumbersBySkill:
        return NumbersBySkill.of(self.fits) if predicts_all_skills_at_once(self.model) else self.fits


def load_model(path: str | os.PathLike[str], model_class: type[Model] | None = None) -> FittedModel:
    """Read what `save` wrote. Loading runs no code, so for a model of your own you must give its class."""
    return FittedModel(*model_file.read(os.fspath(path), model_class))
