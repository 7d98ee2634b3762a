"""Deep Knowledge Tracing (Piech and others, 2015): an LSTM over a student's skills and answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from kt_ray.models.base import require_positive
from kt_ray.models.neural.base import NeuralModel
from kt_ray.models.neural.recipe import UpdateRule

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class DKT(NeuralModel):
    pads: ClassVar[bool] = True
    skill_tables: ClassVar[tuple[str, ...]] = ("answers", "readouts", "ease")

    # With `adamw` at a higher rate it is little quicker, and less accurate on large logs.
    optimizer: UpdateRule = "adam"
    patience: int = 3
    min_gain: float = 0.0
    batch_size: int | None = 32
    width: int = 64
    dropout: float = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "width")
        if not 0 <= self.dropout < 1:
            raise ValueError("dropout must be at least 0 and below 1")

    def network(self, n_skills: int, n_items: int) -> nn.Module:
        from kt_ray.models.neural.dkt_network import Network

        return Network(n_skills, width=self.width, dropout=self.dropout)
