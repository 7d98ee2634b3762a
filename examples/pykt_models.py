"""pyKT's own AKT and SAKT, on coldstart's folds. They need `pip install pykt-toolkit`. From this folder:

    coldstart run LOG --out RUN --models pykt_models:AKT,pykt_models:SAKT,boost

The defaults are narrower than pyKT's, so that a fold takes minutes on a CPU.
"""

from dataclasses import dataclass

import torch
from pykt.models import akt, sakt
from torch import Tensor, nn

import coldstart


class AKTNetwork(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, batch: coldstart.Batch) -> Tensor:
        """pyKT's small penalty on the items' difficulties is left out. Early stopping does its work."""
        p, _ = self.inner(batch.skill, batch.correct, batch.item)
        return torch.logit(p, eps=1e-6)


class SAKTNetwork(nn.Module):
    def __init__(self, inner: nn.Module, n_skills: int) -> None:
        super().__init__()
        self.inner, self.first = inner, nn.Parameter(torch.zeros(n_skills))

    def forward(self, batch: coldstart.Batch) -> Tensor:
        """pyKT never predicts a sequence's first step, so that gets one number for each skill."""
        p = self.inner(batch.skill[:, :-1], batch.correct[:, :-1], batch.skill[:, 1:])
        return torch.cat([self.first[batch.skill[:, :1]], torch.logit(p, eps=1e-6)], dim=1)


@dataclass(frozen=True)
class SAKT(coldstart.TorchModel):
    learning_rate: float = 0.001
    width: int = 64
    blocks: int = 1
    heads: int = 4
    dropout: float = 0.2

    def module(self, n_skills: int, n_items: int) -> nn.Module:
        return SAKTNetwork(sakt.SAKT(n_skills, self.chunk, self.width, self.heads, self.dropout, self.blocks), n_skills)


@dataclass(frozen=True)
class AKT(SAKT):
    def module(self, n_skills: int, n_items: int) -> nn.Module:
        sizes = {"d_ff": 2 * self.width, "final_fc_dim": 2 * self.width, "num_attn_heads": self.heads}
        return AKTNetwork(akt.AKT(n_skills, n_items, self.width, self.blocks, self.dropout, **sizes))
