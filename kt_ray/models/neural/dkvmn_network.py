"""The DKVMN network. For skill q and answer y, with key k = A[q] and value v = B[q, y]:

w = softmax(K k)        r = sum_i w_i M_i        (read before the write)
p = sigmoid(linear(tanh(linear([r, tanh(linear(k))]))))
e = sigmoid(linear(v))  a = tanh(linear(v))      M_i <- M_i (1 - w_i e) + w_i a
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from kt_ray.models.histories import Histories, renumber
from kt_ray.models.neural.dkvmn_scan import scan
from kt_ray.models.neural.dkvmn_steps import plan_steps
from kt_ray.models.neural.training import rows_of


class Network(nn.Module):
    def __init__(
        self,
        n_skills: int,
        n_items: int,
        *,
        slots: int,
        key_width: int,
        value_width: int,
        summary_width: int,
        items: bool,
    ) -> None:
        super().__init__()
        self.skill_keys = nn.Parameter(torch.empty(n_skills, key_width))
        self.answer_values = nn.Parameter(torch.empty(2 * n_skills, value_width))
        self.slot_keys = nn.Parameter(torch.empty(slots, key_width))
        self.first_memory = nn.Parameter(torch.empty(slots, value_width))
        self.erase = nn.Linear(value_width, value_width)
        self.add = nn.Linear(value_width, value_width)
        self.query = nn.Linear(key_width, summary_width)
        # linear([r, query]) in two halves, since the second depends on the skill alone.
        self.summary_of_read = nn.Parameter(torch.empty(value_width, summary_width))
        self.summary_of_query = nn.Linear(summary_width, summary_width)
        self.output = nn.Linear(summary_width, 1)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            else:
                nn.init.normal_(parameter, std=0.1)
        # Item 0 is any that training never met.
        self.item_ease = nn.Parameter(torch.zeros(n_items + 1)) if items else None
        self.summary_of_item = nn.Parameter(0.1 * torch.randn(summary_width)) if items else None

    def forward(self, batch: Histories) -> Tensor:
        # All but the memory depends only on (skill, answer), so it is computed once for each in the batch.
        key_of_row, skills = renumber(batch.skill, len(self.skill_keys))
        value_of_row, answers = renumber(2 * batch.skill + batch.correct, len(self.answer_values))
        keys, values = rows_of(self.skill_keys, skills), rows_of(self.answer_values, answers)
        reads = scan(
            self.first_memory,
            torch.softmax(keys @ self.slot_keys.T, dim=1),
            torch.sigmoid(self.erase(values)),
            2 * torch.sigmoid(2 * self.add(values)) - 1,
            plan_steps(batch, key_of_row, value_of_row),
        )
        # tanh(z) = 2 sigmoid(2 z) - 1, and on a CPU the sigmoid is four times as fast. The factors go onto the
        # weights, which are small, so that the rows are passed over as few times as can be.
        queries = rows_of(2 * self.summary_of_query(torch.tanh(self.query(keys))), key_of_row)
        weights = self.output.weight[0]
        bias = self.output.bias - weights.sum()
        if self.item_ease is not None and self.summary_of_item is not None:
            ease = rows_of(self.item_ease, batch.item + 1) * torch.as_tensor(batch.item >= 0).to(reads)
            queries, bias = queries + ease[:, None] * self.summary_of_item, bias + ease
        return torch.addmv(bias, queries.addmm_(reads, 2 * self.summary_of_read).sigmoid_(), 2 * weights)
