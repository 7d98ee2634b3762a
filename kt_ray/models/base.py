"""The interface that every model implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from kt_ray.models.histories import Histories

# Plain arrays, so that any model can be saved in a format that runs no code when loaded.
# Those with no dimensions are reported in `parameters.parquet`.
Weights = dict[str, NDArray[Any]]
_BY_HISTORY = "takes_weights_by_history"


@dataclass(frozen=True)
class Prediction:
    """One value per row, each made before that row's answer is seen."""

    p: NDArray[np.float64]
    p_mastered: NDArray[np.float64] | None = None

    def at(self, rows: Any) -> Prediction:
        return Prediction(self.p[rows], None if self.p_mastered is None else self.p_mastered[rows])


# Predicts the given rows of some histories. The rows are any NumPy index.
RowPredictor = Callable[[Histories, Any], Prediction]


class Model(ABC):
    """A frozen dataclass whose fields are the model's settings. It holds no data and no fitted state."""

    # True: fitted to each skill's rows alone. False: fitted to all of a system's rows.
    per_skill: ClassVar[bool] = False
    # True: asks Ray for a GPU when the cluster has one.
    uses_gpu: ClassVar[bool] = False
    # True: `predict` is also given the skills that training never met. False: those get the fallback.
    predicts_new_skills: ClassVar[bool] = False
    # True: a row's prediction is the same whatever other rows share its response, so many candidates can share one.
    predicts_rows_apart: ClassVar[bool] = False
    # The names of weights that have a value for each skill, or for each item, and are to be reported as parameters.
    by_skill: ClassVar[tuple[str, ...]] = ()
    by_item: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def fit(self, train: Histories, rng: np.random.Generator) -> Weights:
        """Learn from the training students. Any validation students must come from among them."""

    @abstractmethod
    def predict(self, weights: Weights, data: Histories) -> Prediction:
        """Predict each row from that student's earlier responses only.

        `data` numbers skills and items as `train` did. Unless the model `predicts_new_skills`, it holds no skill
        that `train` lacked.
        """

    def predictor(self, weights: Weights) -> RowPredictor:
        """For many small predictions with one fit. A model may do its set-up once, and skip the rows not asked for."""
        return lambda data, rows: self.predict(weights, data).at(rows)

    def bounds(self) -> dict[str, tuple[float, float]]:
        """The limits within which parameters were sought, so that the report can mark those on one."""
        return {}

    @property
    def predicts_on_gpu(self) -> bool:
        """Whether `predict` needs a GPU as `fit` does."""
        return self.uses_gpu


def takes_weights_by_history[Method: Callable[..., Any]](predict: Method) -> Method:
    """Marks the `predict` of a per-skill model that learns only single numbers, and can be given arrays in their place.

    An array has a value for each history, so one call serves every skill and fold. A subclass that writes its own
    `predict` does not inherit the mark.
    """
    setattr(predict, _BY_HISTORY, True)
    return predict


def predicts_all_skills_at_once(model: Model) -> bool:
    return hasattr(model.predict, _BY_HISTORY)


def require_positive(model: Model, *settings: str) -> None:
    for name in settings:
        if not getattr(model, name) > 0:
            raise ValueError(f"{name} must be above 0")


def split_off_validation(train: Histories, share: float, rng: np.random.Generator) -> tuple[Histories, Histories]:
    """Students to learn from, and students to validate on. A lone student has to serve as both."""
    held = validation_students(train, share, rng)
    return without_students(train, held), train.select(held)


def validation_students(train: Histories, share: float, rng: np.random.Generator) -> NDArray[np.int64]:
    n_held = max(1, min(round(share * train.n_students), train.n_students - 1))
    return np.sort(rng.permutation(train.n_students)[:n_held])


def without_students(train: Histories, held: NDArray[np.int64]) -> Histories:
    return train if train.n_students < 2 else train.select(np.delete(np.arange(train.n_students), held))


def validation_score(correct: NDArray[np.int8], p: NDArray[Any]) -> float:
    """AUC; or, where all answers are alike and it is undefined, minus the Brier score."""
    wrong = np.sort(p[correct == 0])
    right = np.sort(p[correct == 1])
    if not (wrong.size and right.size):
        return -float(np.mean((correct - p) ** 2))
    twice_concordant = np.searchsorted(wrong, right, "left") + np.searchsorted(wrong, right, "right")
    return float(twice_concordant.mean() / (2 * wrong.size))


def sigmoid(logit: NDArray[Any]) -> NDArray[np.float64]:
    from scipy.special import expit  # Too slow to import for checking settings.

    return np.asarray(expit(logit))
