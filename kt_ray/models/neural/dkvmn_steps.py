"""The steps at which DKVMN reads and writes its memory, and the plain loop over them that the fast scans must equal."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kt_core.jit.kernel import kernel
from kt_ray.models.histories import Histories

Array = NDArray[Any]

NONE = -1


class Steps(NamedTuple):
    """Sequence s is steps `offsets[s]:offsets[s + 1]`."""

    offsets: NDArray[np.int64]
    key: NDArray[np.int64]  # The row of w to use.
    value: NDArray[np.int64]  # The row of e and a to write, or NONE.
    row: NDArray[np.int64]  # The output row that takes the read, or NONE.
    n_rows: int


def plan_steps(batch: Histories, key: Array, value: Array) -> Steps:
    """One step per row; but a response with several skills does all its reads before any write."""
    offsets, reads, writes = _order_steps(batch.offsets, batch.response_offsets())
    written = np.where(writes == NONE, NONE, value[writes]).astype(np.int64)
    return Steps(offsets, key[np.maximum(reads, writes)].astype(np.int64), written, reads, batch.n_rows)


@kernel
def _order_steps(offsets: Array, responses: Array) -> tuple[Array, Array, Array]:
    """Step offsets, and the row that each step reads for and writes from."""
    n_steps = 2 * responses[-1] - (responses.size - 1)
    reads, writes = np.full(n_steps, NONE), np.full(n_steps, NONE)
    step_offsets = np.full(offsets.size, n_steps)
    step = sequence = 0
    for r in range(responses.size - 1):
        first, n_skills = responses[r], responses[r + 1] - responses[r]
        if first == offsets[sequence]:
            step_offsets[sequence] = step
            sequence += 1
        for k in range(n_skills):
            reads[step + k] = first + n_skills - 1 - k
            writes[step + n_skills - 1 + k] = first + k
        step += 2 * n_skills - 1
    return step_offsets, reads, writes


def scan_by_loop(memory: Tensor, w: Tensor, e: Tensor, a: Tensor, steps: Steps) -> Tensor:
    """The scan on any device, in plain PyTorch: all sequences advance together, the longest first."""
    lengths = np.diff(steps.offsets)
    starts = steps.offsets[np.argsort(-lengths, kind="stable")]
    by_time = [starts[: np.count_nonzero(lengths > t)] + t for t in range(lengths.max())]
    order, sizes = np.concatenate(by_time), [step.size for step in by_time]
    key, value = (torch.as_tensor(index[order], device=memory.device) for index in (steps.key, steps.value))
    state, reads = memory.expand(starts.size, -1, -1), []
    for w_t, e_t, a_t in zip(w[key].split(sizes), e[value].split(sizes), a[value].split(sizes), strict=True):
        state = state[: len(w_t)]
        reads.append(torch.bmm(w_t[:, None], state).squeeze(1))
        state = state + w_t[:, :, None] * (a_t[:, None] - state * e_t[:, None])
    wanted = np.argsort(steps.row[order], kind="stable")[order.size - steps.n_rows :]
    return torch.cat(reads)[torch.as_tensor(wanted, device=memory.device)]
