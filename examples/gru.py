"""A model of your own in PyTorch. From this folder: coldstart run LOG --out RUN --models gru:GRU,dkt"""

from dataclasses import dataclass

from torch import Tensor, nn

import coldstart


class Network(nn.Module):
    def __init__(self, n_skills: int, width: int) -> None:
        super().__init__()
        self.answers = nn.Embedding(2 * n_skills, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.readouts = nn.Embedding(n_skills, width + 1)
        nn.init.zeros_(self.readouts.weight)

    def forward(self, batch: coldstart.Batch) -> Tensor:
        after_step, _ = self.gru(self.answers(2 * batch.skill + batch.correct))
        # Shifted by one step, so that no state has seen the answer that it predicts.
        before_step = nn.functional.pad(after_step[:, :-1], (0, 0, 1, 0))
        readouts = self.readouts(batch.skill)
        return (before_step * readouts[..., 1:]).sum(dim=2) + readouts[..., 0]


@dataclass(frozen=True)
class GRU(coldstart.TorchModel):
    width: int = 64

    def module(self, n_skills: int, n_items: int) -> nn.Module:
        return Network(n_skills, self.width)
