"""The no-leak suite. Every built-in model passes it, and anyone's can be put through it.

Each check changes something that a prediction must not depend on, and looks for a prediction that moves.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import numpy as safetensors

from kt_core.errors import ColdstartError
from kt_ray.models.base import Model, validation_score
from kt_ray.models.check_logs import STUDENTS, example_log
from kt_ray.models.fitted import Fitted, fit
from kt_ray.models.histories import BREAK_SECONDS, UNKNOWN, Histories
from kt_ray.models.tuned import candidates_of

Rows = NDArray[np.int64]

# For comparing batches of different shapes, which round differently.
_TOLERANCE = 1e-6
# A long history is cut at every response up to the first of these, and after that wherever a window might end.
_EVERY_RESPONSE_UP_TO, _LONG_HISTORY, _LONGEST_WINDOW = 260, 1030, 5000
_USUAL_WINDOWS = (100, 128)


class ModelCheckError(ColdstartError):
    """A model failed one of the checks."""


class _Rule(NamedTuple):
    claim: str
    likely_cause: str


_ANSWERS = _Rule(
    "changing answers from one response on changes no prediction up to and including it",
    "the model learns from a row before it has predicted that row, or the other rows at the same position",
)
_LATER = _Rule(
    "no prediction depends on whether there are later responses",
    "the model uses the length of a history or a total over all of it, or its mask lets it look ahead",
)
_TIME = _Rule(
    "no prediction depends on how long its response took",
    f"the model reads the row's own time, which many logs stamp at the answer; use it only after a break of "
    f"{BREAK_SECONDS // 60} minutes or more, and otherwise use the time of the response before",
)
_AFTER = _Rule(
    "no prediction depends on its own response's `after` columns",
    "the model reads data.after at the row that it is predicting; use only the rows of earlier responses",
)
_SKILLS = _Rule(
    "no prediction depends on the other skills of its response",
    "the model treats rows that share a position as separate responses",
)
_BATCH = _Rule(
    "no prediction depends on the other students in the batch",
    "state is not reset between students, or something is normalised over the batch, or padding is not masked",
)
_SEED = _Rule("the same seed gives the same predictions", "some randomness does not come from `rng`")
_SAVING = _Rule("saved weights predict the same", "`fit` keeps something outside the arrays that it returns")
_COINS = _Rule("on coin flips, AUC is about 0.5", "the answer reaches the prediction by some other way")
_BARE = _Rule("it predicts without items or times", "an item of -1, or a time of NaN, is not handled")
_RULES = (_ANSWERS, _LATER, _TIME, _AFTER, _SKILLS, _BATCH, _SEED, _SAVING, _COINS, _BARE)


def check_model(model: Model, seed: int = 0) -> list[str]:
    """What the model was found to do. Raises ModelCheckError at the first thing that it does not."""
    rng = np.random.default_rng(seed)

    def trained(change: Callable[[Histories], Histories] = lambda log: log, coin_flips: bool = False) -> _Trial:
        train, test = (example_log(np.random.default_rng([seed, k]), model.per_skill, coin_flips) for k in (0, 1))
        return _Trial(fit(model, change(train), np.random.default_rng(seed)), change(test))

    trial = trained()
    fitted, test = trial.fitted, trial.data
    for _ in range(6):
        trial.check_cuts(np.arange(STUDENTS), 1 + rng.integers(test.position[test.offsets[1:] - 1]))

    if model.predicts_new_skills:
        renamed = replace(test, skills=np.array(["new", "newer", *test.skills[2:]], object))
        with_new_skills = _Trial(fitted, renamed)
        with_new_skills.check_cuts(np.arange(STUDENTS), 1 + rng.integers(test.position[test.offsets[1:] - 1]))
        # Alone in a batch, these have the second new skill without the first.
        for student in np.setdiff1d(*(test.student()[test.skill == k] for k in (1, 0)))[:7, None]:
            with_new_skills.require_same(_BATCH, renamed.select(student), test.rows_of(student)[0], _TOLERANCE)

    last_rows = test.offsets[1:] - 1
    is_kept = test.position < test.position[last_rows][test.student()]
    is_kept[last_rows] = True
    trial.require_same(_SKILLS, test.where(is_kept), np.flatnonzero(is_kept), _TOLERANCE)
    for size in (1, 7, STUDENTS):
        students = rng.permutation(STUDENTS)[:size]
        trial.require_same(_BATCH, test.select(students), test.rows_of(students)[0], _TOLERANCE)
    # Copies of one history share a batch here, so this comes after the check on batches.
    cuts = _cuts_of_a_long_history(model)
    long_history = example_log(rng, model.per_skill, lengths=np.array([cuts[-1] + 5]))
    _Trial(fitted, long_history).check_cuts(np.zeros_like(cuts), cuts)

    every_row = np.arange(test.n_rows)
    trial.require_equal(_SEED, trained().p, trial.p, every_row, 0)
    arrays = {name: np.array(value, order="C") for name, value in fitted.weights.items()}
    reloaded = replace(fitted, weights=safetensors.load(safetensors.save(arrays)))
    trial.require_equal(_SAVING, _predictions(reloaded, test), trial.p, every_row, 0)

    coins = trained(coin_flips=True)
    if abs((auc := validation_score(coins.data.correct, coins.p[:, 0])) - 0.5) > 0.04:
        raise trial.failure(_COINS, f"It was {auc:.2f}.")
    bare = trained(_without_items_or_times)
    for p in (bare.p, _predictions(fitted, bare.data)):
        if not np.isfinite(p[:, 0]).all():
            raise trial.failure(_BARE, "Some of its predictions were not numbers.")
    return [rule.claim for rule in _RULES]


def _changed(values: NDArray[Any], where: NDArray[np.bool_]) -> NDArray[Any]:
    """An `after` column of the example log, with another value in these rows."""
    if values.dtype == object:
        other = np.where(values == "hint", "answer", "hint").astype(object)
    else:
        other = np.where(values == 0, 3.0, 0.0)
    return np.where(where, other, values)


def _without_items_or_times(log: Histories) -> Histories:
    return replace(log, item=np.full_like(log.item, UNKNOWN), time=np.full_like(log.time, np.nan))


def _cuts_of_a_long_history(model: Model) -> Rows:
    """Any whole number among the model's settings may be the length of a window or chunk."""
    candidates: tuple[Any, ...] = candidates_of(model)  # They need not be dataclasses.
    settings = [getattr(one, field.name) for one in candidates if is_dataclass(one) for field in fields(one)]
    own = {value for value in settings if type(value) is int and _EVERY_RESPONSE_UP_TO / 2 < value <= _LONGEST_WINDOW}
    ends = [end for window in _USUAL_WINDOWS for end in range(window, _LONG_HISTORY, window)]
    ends += [times * window for window in own for times in (1, 2)]
    return np.union1d(np.arange(1, _EVERY_RESPONSE_UP_TO + 1), np.add.outer(ends, [0, 1]))


class _Trial:
    """A fitted model, some histories, and what it predicts for them."""

    def __init__(self, fitted: Fitted, data: Histories) -> None:
        self.fitted, self.data = fitted, data
        self.p = _predictions(fitted, data)

    def check_cuts(self, students: Rows, cuts: Rows) -> None:
        """Each of these students' histories, ended at the response with that position, and with that one changed."""
        copies = self.data.select(students)
        so_far = copies.position <= cuts[copies.student()]
        rows, ended = self.data.rows_of(students)[0][so_far], copies.where(so_far)
        is_last = ended.position == cuts[ended.student()]
        as_ended = _predictions(self.fitted, ended)
        flipped = replace(ended, correct=ended.correct ^ is_last)
        self.require_equal(_ANSWERS, _predictions(self.fitted, flipped), as_ended, rows, 0)
        self.require_equal(_LATER, as_ended, self.p[rows], rows, _TOLERANCE)

        after = type(ended.after)({name: _changed(values, is_last) for name, values in ended.after.items()})
        self.require_equal(_AFTER, _predictions(self.fitted, replace(ended, after=after)), as_ended, rows, 0)

        starts = ended.response_offsets()
        time_before = np.repeat(np.append(np.nan, ended.time[starts[:-2]]), np.diff(starts))
        took = np.where(is_last & (ended.position > 1), ended.time - time_before, np.inf)
        # A quick response becomes a slow one, and a slow one quick.
        other_time = time_before + np.where(took < 30, 0.9 * BREAK_SECONDS, 1)
        retimed = replace(ended, time=np.where(took < BREAK_SECONDS, other_time, ended.time))
        self.require_equal(_TIME, _predictions(self.fitted, retimed), as_ended, rows, 0)

    def require_same(self, rule: _Rule, changed: Histories, rows: Rows, tolerance: float) -> None:
        """`changed` is made of these rows of the data."""
        self.require_equal(rule, _predictions(self.fitted, changed), self.p[rows], rows, tolerance)

    def require_equal(
        self, rule: _Rule, found: NDArray[np.float64], expected: NDArray[np.float64], rows: Rows, tolerance: float
    ) -> None:
        """Both are predictions for these rows of the data. The failure names the earliest that differs."""
        differs = ~np.isclose(found, expected, rtol=0, atol=tolerance, equal_nan=True)
        moved = np.flatnonzero(differs.any(axis=1))
        if not moved.size:
            return
        place = rows[moved] - self.data.offsets[self.data.student()[rows[moved]]]
        first = moved[place.argmin()]
        column = differs[first].argmax()
        raise self.failure(
            rule,
            f"It first shows at row {place.min() + 1} of a student's history (response "
            f"{self.data.position[rows[first]]}), where {('p', 'p_mastered')[column]} went from "
            f"{expected[first, column]:.7g} to {found[first, column]:.7g}.",
        )

    def failure(self, rule: _Rule, evidence: str) -> ModelCheckError:
        return ModelCheckError(
            f"{self.fitted.model!r} fails this check: {rule.claim}. {evidence} The likely cause is that "
            f"{rule.likely_cause}. See the rules in docs/models.md."
        )


def _predictions(fitted: Fitted, data: Histories) -> NDArray[np.float64]:
    """(row, p or p_mastered)."""
    made = fitted.predict(data)
    return np.stack([made.p, made.p if made.p_mastered is None else made.p_mastered], axis=1)
