"""simpleKT (Liu and others, 2023): plain attention over earlier answers, with a difficulty for each item."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from kt_ray.models.base import require_positive
from kt_ray.models.neural.base import NeuralModel

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class SimpleKT(NeuralModel):
    skill_tables: ClassVar[tuple[str, ...]] = ("skills", "variations")
    rows_per_batch: ClassVar[int] = 1024

    learning_rate: float = 0.004
    width: int = 48
    heads: int = 4
    window: int = 96  # How many earlier rows each prediction attends to.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "width", "heads", "window")
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")

    def network(self, n_skills: int, n_items: int) -> nn.Module:
        from kt_ray.models.neural.simplekt_network import Network

        return Network(n_skills, n_items, width=self.width, heads=self.heads, window=self.window)
