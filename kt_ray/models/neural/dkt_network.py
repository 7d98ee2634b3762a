"""The DKT network. A response with several skills is one step, whose input is the mean of theirs."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from kt_ray.models.histories import Histories
from kt_ray.models.neural.training import rows_of


class Network(nn.Module):
    def __init__(self, n_skills: int, *, width: int, dropout: float) -> None:
        super().__init__()
        self.answers = nn.Parameter(0.3 * torch.randn(2 * n_skills, width))
        self.lstm = nn.LSTM(width, width)
        self.dropout = nn.Dropout(dropout)
        self.readouts = nn.Parameter(0.05 * torch.randn(n_skills, width))
        self.shared_readout = nn.Parameter(torch.zeros(width))
        self.ease = nn.Parameter(torch.zeros(n_skills))

    def forward(self, batch: Histories) -> Tensor:
        starts, student = batch.response_offsets(), batch.student()
        n_skills = np.diff(starts)
        response = np.repeat(np.arange(n_skills.size), n_skills)
        step = response - response[batch.offsets[:-1]][student]
        # Each answer goes in one step late, so the state at a step has seen only those before it.
        cell, n_students = step * batch.n_students + student, batch.n_students
        inputs = rows_of(self.answers, 2 * batch.skill + batch.correct)
        inputs = inputs / torch.as_tensor(n_skills[response, None]).to(inputs)
        padded = inputs.new_zeros((step.max() + 2) * n_students, inputs.shape[1])
        padded = padded.index_add(0, torch.as_tensor(cell + n_students, device=inputs.device), inputs)
        states = self.lstm(padded[:-n_students].unflatten(0, (-1, n_students)))[0].flatten(0, 1)
        readouts = rows_of(self.readouts, batch.skill) + self.shared_readout
        return (self.dropout(rows_of(states, cell)) * readouts).sum(dim=1) + rows_of(self.ease, batch.skill)
