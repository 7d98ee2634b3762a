"""What a user subclasses to bring a PyTorch module of their own."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from kt_ray.models.neural.base import NeuralModel
from kt_ray.models.neural.recipe import UpdateRule

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class TorchModel(NeuralModel):
    """Write `module`. Padding, seeds, early stopping, saving, the GPU and responses with several skills are seen to.

    The settings are those of the built-in neural models. No sequence is longer than `chunk`.
    """

    pads: ClassVar[bool] = True
    predicts_in_double: ClassVar[bool] = False  # A module may make tensors of its own in single precision.

    # Plain Adam, which published settings of a network usually assume.
    optimizer: UpdateRule = "adam"
    patience: int = 3
    min_gain: float = 0.0
    batch_size: int | None = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chunk < 2:
            raise ValueError("chunk must be at least 2")

    @abstractmethod
    def module(self, n_skills: int, n_items: int) -> nn.Module:
        """A new module whose `forward(batch)` gives a logit for each sequence and step.

        `batch.skill`, `.item`, `.correct` and `.mask` are tensors (sequence, step), padded at the end. The logit at a
        step may use that step's skill and item, and anything from the steps before it.
        """

    def network(self, n_skills: int, n_items: int) -> nn.Module:
        from kt_ray.models.neural.padding import Padded

        return Padded(self.module(n_skills + 1, n_items + 1), n_skills, self.chunk)

    @property
    def predicts_on_gpu(self) -> bool:
        return self.uses_gpu
