"""Between `Histories` and a user's module, which takes padded sequences with one skill at each step.

A response with several skills is a step for each. Only the first of those steps has not seen the answer, so each of
the other rows is predicted at the end of a sequence of its own, straight after the responses before it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kt_core.errors import ColdstartError
from kt_core.grouping import Index, run_starts
from kt_ray.models.histories import Histories

# In each batch of training, this share of the skills pass for new ones, so the module learns what to do with those.
_SHARE_HIDDEN = 0.02
_STEPS_PER_CALL = 8192


class Batch(NamedTuple):
    """Each is (sequence, step)."""

    skill: Tensor  # The last number stands for any skill that training never met.
    item: Tensor  # 0 stands for no item, or one that training never met.
    correct: Tensor  # 0 or 1, as integers.
    mask: Tensor  # False on the padding, where the others are 0.


class _Sequences(NamedTuple):
    """Each is the rows from `start` up to `end`, and then the row `last`. It predicts from `first_wanted` on."""

    start: Index
    end: Index
    last: Index
    first_wanted: Index


class Padded(nn.Module):
    def __init__(self, module: nn.Module, n_skills: int, most_steps: int) -> None:
        super().__init__()
        self.module, self._new_skill, self._most_steps = module, n_skills, most_steps

    def forward(self, data: Histories) -> Tensor:
        starts = data.response_offsets()
        head = np.repeat(starts[:-1], np.diff(starts))  # The first row of each row's response.
        columns = np.stack([np.minimum(data.skill, self._new_skill), data.item + 1, data.correct]).astype(np.int64)
        order = np.arange(data.n_rows)
        if self.training:
            # Only a response's first row is learned from, so its skills take turns to be first.
            order = np.lexsort([torch.rand(data.n_rows).numpy(), head])
            is_hidden = (torch.rand(self._new_skill + 1) < _SHARE_HIDDEN).numpy()[columns[0]]
            columns = np.where(is_hidden, [[self._new_skill], [0], [0]] + columns * [[0], [0], [1]], columns)[:, order]
        sequences = self._sequences(data, head)
        lengths = sequences.end - sequences.start + 1
        by_length = np.argsort(lengths, kind="stable")
        call = np.cumsum(lengths[by_length]) // _STEPS_PER_CALL
        logits = next(self.parameters()).new_zeros(data.n_rows)
        for chosen in np.split(by_length, np.flatnonzero(np.diff(call)) + 1):
            rows, found = self._call(columns, head, _Sequences(*(field[chosen] for field in sequences)))
            logits = logits.index_put((torch.as_tensor(order[rows], device=logits.device),), found)
        return logits

    def _sequences(self, data: Histories, head: Index) -> _Sequences:
        """A long history is read in windows that overlap by half, so every prediction has half a window before it."""
        first_row, half = data.offsets[data.student()], self._most_steps // 2
        start = first_row + np.maximum((head - first_row) // half - 1, 0) * half
        is_head = head == np.arange(data.n_rows)
        heads, others = np.flatnonzero(is_head), np.flatnonzero(~is_head & (not self.training))
        opens = np.flatnonzero(run_starts(start[heads]))
        first, last = heads[opens], heads[np.append(opens[1:], heads.size) - 1]
        of_windows, of_others = (start[first], last, last, first), (start[others], head[others], others, others)
        return _Sequences(*map(np.concatenate, zip(of_windows, of_others, strict=True)))

    def _call(self, columns: NDArray[Any], head: Index, sequences: _Sequences) -> tuple[Index, Tensor]:
        """The rows that these sequences predict, and their logits."""
        start, end, last, first_wanted = (field[:, None] for field in sequences)
        places = start + np.arange(max(2, (end - start).max() + 1))  # Many modules cannot take a lone step.
        rows, mask = np.where(places < end, places, last), places <= end
        device = next(self.parameters()).device
        logits = self.module(Batch(*(torch.as_tensor(own, device=device) for own in (*columns[:, rows] * mask, mask))))
        if logits.shape != mask.shape:
            raise ColdstartError(
                f"{type(self.module).__name__} gave logits of shape {tuple(logits.shape)}. It must give one for each "
                f"sequence and step, here {mask.shape}."
            )
        is_wanted = mask & (rows >= first_wanted) & ((head[rows] == rows) | (places == end))
        return rows[is_wanted], logits[torch.as_tensor(is_wanted, device=device)]
