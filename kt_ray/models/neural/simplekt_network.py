"""The simpleKT network. For skill q, item i and answer y:

    x = C[q] + ease[i] V[q]        z = x + R[y]        h = attention(queries x, keys x, values z)
    p = sigmoid(MLP([h, x]) + ease[i])

A penalty on distance takes the place of absolute positions, so a history of any length can be predicted.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from kt_ray.models.histories import Histories
from kt_ray.models.neural.training import rows_of

_BLOCK = 32
_NO_HISTORY_SCORE = 1.0


class Network(nn.Module):
    def __init__(self, n_skills: int, n_items: int, *, width: int, heads: int, window: int) -> None:
        super().__init__()
        self.heads, self.window = heads, window
        self.skills = nn.Parameter(0.3 * torch.randn(n_skills, width))
        self.variations = nn.Parameter(0.3 * torch.randn(n_skills, width))
        self.answers = nn.Parameter(0.5 * torch.randn(2, width))
        self.item_ease = nn.Parameter(torch.zeros(n_items + 1))  # Item 0 is any that training never met.
        self.key, self.value = nn.Linear(width, width), nn.Linear(width, width)
        self.no_history = nn.Parameter(torch.zeros(width))
        self.output = nn.Sequential(nn.Linear(2 * width, 2 * width), nn.ReLU(), nn.Linear(2 * width, 1))

    def forward(self, batch: Histories) -> Tensor:
        ease = rows_of(self.item_ease, batch.item + 1) * torch.as_tensor(batch.item >= 0).to(self.item_ease)
        x = rows_of(self.skills, batch.skill) + ease[:, None] * rows_of(self.variations, batch.skill)
        values = self.value(torch.relu(x + rows_of(self.answers, batch.correct)))
        return self.output(torch.cat([self._attend(batch, self.key(x), values), x], dim=1)).squeeze(1) + 4 * ease

    def _attend(self, batch: Histories, keys: Tensor, values: Tensor) -> Tensor:
        """All histories end to end, with no padding: each block of rows looks at itself and the window before."""
        n, window = batch.n_rows, self.window
        spare, span = -n % _BLOCK, self.window + _BLOCK

        def by_head(blocks: Tensor) -> Tensor:
            return blocks.unflatten(2, (self.heads, -1)).transpose(1, 2)

        def in_reach(rows: Tensor, first: Tensor) -> Tensor:
            """The first place in each block is taken by something to attend to when there is nothing else."""
            blocks = pad(rows, (0, 0, window, spare)).unfold(0, span, _BLOCK).transpose(1, 2)
            return by_head(torch.cat([first.expand(len(blocks), 1, -1), blocks], dim=1))

        starts = batch.response_offsets()
        response = np.repeat(starts[:-1], np.diff(starts))
        # A row belongs to the block in which its response starts. Spare places in a block repeat some other row.
        first = np.searchsorted(response, np.arange(0, n, _BLOCK))
        block = response // _BLOCK
        place = np.arange(n) - first[block]
        rows = np.minimum(first[:, None] + np.arange(place.max() + 1), n - 1)
        # It may see its student's rows from `lowest` up to, but not including, its own response.
        own = response[rows, None]
        lowest = np.maximum(batch.offsets[batch.student()][rows, None], own - window)
        seen = np.arange(0, n, _BLOCK)[:, None, None] + np.arange(-window, _BLOCK)
        distance = np.where((seen >= lowest) & (seen < own), own - seen, np.inf)
        slopes = torch.logspace(-2.3, -0.4, self.heads).to(keys)[:, None, None]
        bias = pad(-slopes * torch.as_tensor(distance[:, None]).to(keys), (1, 0), value=_NO_HISTORY_SCORE)
        queries = by_head(rows_of(keys, rows.ravel()).unflatten(0, rows.shape))
        reach = in_reach(keys, torch.zeros_like(self.no_history)), in_reach(values, self.no_history)
        attended = scaled_dot_product_attention(queries, *reach, attn_mask=bias).transpose(1, 2)
        return rows_of(attended.flatten(2).flatten(0, 1), block * rows.shape[1] + place)
