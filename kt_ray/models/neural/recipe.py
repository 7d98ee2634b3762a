"""How a neural model is to be trained: the settings that they all share, and the network that each supplies."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from kt_ray.models.base import Model, require_positive
from kt_ray.models.histories import Histories

if TYPE_CHECKING:
    from torch import nn

UpdateRule = Literal["adamw", "adam", "sgd"]
# In an epoch. With fewer, the training on a small log would stop while it was still warming up.
_FEWEST_BATCHES = 16


@dataclass(frozen=True)
class Recipe(Model):
    uses_gpu: ClassVar[bool] = True
    # True if the network pads a batch to its longest history. Batches are then made of like lengths.
    pads: ClassVar[bool] = False
    predicts_new_skills: ClassVar[bool] = True
    predicts_rows_apart: ClassVar[bool] = True
    # The network's parameters that have rows for each skill. A new skill gets the mean of the others' rows.
    skill_tables: ClassVar[tuple[str, ...]] = ()
    predicts_in_double: ClassVar[bool] = True
    # A skill's rows get a gradient from few of a batch's responses, so `adamw` gives them this many times the rate.
    skill_rate_factor: ClassVar[float] = 1
    rows_per_batch: ClassVar[int] = 2048

    # `adamw` has weight decay, a warm-up and averaged weights. `sgd` is the recipe of the DKVMN paper: momentum, a
    # clipped gradient and a decaying rate.
    optimizer: UpdateRule = "adamw"
    learning_rate: float = 0.005
    epochs: int = 100
    patience: int = 2  # Training stops after this many epochs in which the validation AUC has not risen by `min_gain`.
    min_gain: float = 0.0005
    batch_size: int | None = None  # In chunks. By default `chunks_per_batch` works it out.
    chunk: int = 200  # Training cuts histories to this length. Prediction uses them whole.
    validation_share: float = 0.1

    def __post_init__(self) -> None:
        require_positive(self, "learning_rate", "epochs", "patience", "chunk")
        if self.batch_size is not None:
            require_positive(self, "batch_size")
        if not 0 <= self.min_gain < 1:
            raise ValueError("min_gain must be at least 0 and below 1")
        if not 0 < self.validation_share < 1:
            raise ValueError("validation_share must lie between 0 and 1")

    def chunks_per_batch(self, chunks: Histories) -> int:
        usual = round(self.rows_per_batch * chunks.n_students / max(chunks.n_rows, 1))
        return self.batch_size or max(1, min(usual, chunks.n_students // _FEWEST_BATCHES))

    def as_seen(self, data: Histories) -> tuple[Histories, NDArray[np.int64]]:
        """The histories as the network is to see them, and where their rows came from."""
        return data, np.arange(data.n_rows)

    @abstractmethod
    def network(self, n_skills: int, n_items: int) -> nn.Module:
        """A new module that maps `Histories` to one logit per row."""
