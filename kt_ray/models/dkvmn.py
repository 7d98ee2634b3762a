"""Dynamic Key-Value Memory Networks (Zhang, Shi, King and Yeung, 2017)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kt_ray.models.base import require_positive
from kt_ray.models.neural import NeuralModel

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class DKVMN(NeuralModel):
    slots: int = 20
    key_width: int = 50
    value_width: int = 200
    summary_width: int = 50

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "slots", "key_width", "value_width", "summary_width")

    def network(self, n_skills: int, n_items: int) -> nn.Module:
        from kt_ray.models.dkvmn_network import Network

        return Network(self, n_skills)
