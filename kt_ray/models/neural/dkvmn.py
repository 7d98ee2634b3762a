"""Dynamic Key-Value Memory Networks (Zhang, Shi, King and Yeung, 2017)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from kt_ray.models.base import require_positive
from kt_ray.models.histories import Histories
from kt_ray.models.neural.base import NeuralModel

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class DKVMN(NeuralModel):
    skill_tables: ClassVar[tuple[str, ...]] = ("skill_keys", "answer_values")
    skill_rate_factor: ClassVar[float] = 5

    min_gain: float = 0.002
    slots: int = 20
    key_width: int = 50
    value_width: int = 200
    summary_width: int = 50
    items: bool = False  # Learn one number for each item, which shifts the prediction.
    skills_apart: bool = False  # Give each of a student's skills a memory of its own.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "slots", "key_width", "value_width", "summary_width")

    def network(self, n_skills: int, n_items: int) -> nn.Module:
        from kt_ray.models.neural.dkvmn_network import Network

        return Network(
            n_skills,
            n_items,
            slots=self.slots,
            key_width=self.key_width,
            value_width=self.value_width,
            summary_width=self.summary_width,
            items=self.items,
        )

    def as_seen(self, data: Histories) -> tuple[Histories, NDArray[np.int64]]:
        return data.by_skill() if self.skills_apart else super().as_seen(data)
