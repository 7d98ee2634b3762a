"""Deep Knowledge Tracing (Piech and others, 2015): an LSTM over a student's skills and answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from kt_ray.models.base import require_positive
from kt_ray.models.histories import Histories
from kt_ray.models.neural.base import NeuralModel

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class DKT(NeuralModel):
    pads: ClassVar[bool] = True
    skill_tables: ClassVar[tuple[str, ...]] = ("answers", "readouts", "ease")
    skill_rate_factor: ClassVar[float] = 3

    learning_rate: float = 0.01
    min_gain: float = 0.001
    width: int = 64
    dropout: float = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "width")
        if not 0 <= self.dropout < 1:
            raise ValueError("dropout must be at least 0 and below 1")

    def usual_batch_size(self, chunks: Histories) -> int:
        """A step of the LSTM costs much the same for few chunks as for many, however long they are."""
        return 32

    def network(self, n_skills: int, n_items: int) -> nn.Module:
        from kt_ray.models.neural.dkt_network import Network

        return Network(n_skills, width=self.width, dropout=self.dropout)
