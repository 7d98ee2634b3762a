"""The scan of `dkvmn_scan` on a GPU. A program takes one sequence and one strip of the memory's columns
through all its steps, with that strip in registers.

Nothing is added atomically: gradients are written per step and summed afterwards, so a run repeats exactly.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_core.errors import SetupError
from kt_ray.models.neural.dkvmn_steps import NONE, Steps, scan_by_loop

COLUMNS = 32


@triton.jit
def forward_kernel(
    reads: tl.tensor,
    states: tl.tensor,
    memory: tl.tensor,
    w: tl.tensor,
    e: tl.tensor,
    a: tl.tensor,
    offsets: tl.tensor,
    slots: tl.constexpr,
    width: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEEP_STATES: tl.constexpr,
) -> None:
    """w, e, a and reads have one row per step. With KEEP_STATES, `states` gets the memory before each step."""
    slot, column = tl.arange(0, SLOTS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    has_slot, has_column = slot < slots, column < width
    cell, has_cell = slot[:, None] * width + column[None, :], has_slot[:, None] & has_column[None, :]
    m = tl.load(memory + cell, has_cell, 0.0)
    t, end = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    while t < end:
        weight = tl.load(w + t * slots + slot, has_slot, 0.0)[:, None]
        erase = tl.load(e + t * width + column, has_column, 0.0)[None, :]
        add = tl.load(a + t * width + column, has_column, 0.0)[None, :]
        if KEEP_STATES:
            tl.store(states + t * slots * width + cell, m, has_cell)
        tl.store(reads + t * width + column, tl.sum(weight * m, 0), has_column)
        m += weight * (add - m * erase)
        t += 1


@triton.jit
def backward_kernel(
    d_memory: tl.tensor,
    d_w: tl.tensor,
    d_e: tl.tensor,
    d_a: tl.tensor,
    d_reads: tl.tensor,
    states: tl.tensor,
    w: tl.tensor,
    e: tl.tensor,
    a: tl.tensor,
    offsets: tl.tensor,
    slots: tl.constexpr,
    width: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """d_memory is (sequence, slot, column) and d_w is (step, strip, slot): both are still to be summed."""
    slot, column = tl.arange(0, SLOTS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    has_slot, has_column = slot < slots, column < width
    cell, has_cell = slot[:, None] * width + column[None, :], has_slot[:, None] & has_column[None, :]
    g = tl.zeros((SLOTS, COLUMNS), d_reads.dtype.element_ty)
    first, t = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1) - 1
    while t >= first:
        weight = tl.load(w + t * slots + slot, has_slot, 0.0)[:, None]
        erase = tl.load(e + t * width + column, has_column, 0.0)[None, :]
        add = tl.load(a + t * width + column, has_column, 0.0)[None, :]
        m = tl.load(states + t * slots * width + cell, has_cell, 0.0)
        through_erase = tl.load(d_reads + t * width + column, has_column, 0.0)[None, :] - g * erase
        strip = t * tl.num_programs(1) + tl.program_id(1)
        tl.store(d_w + strip * slots + slot, tl.sum(g * add + m * through_erase, 1), has_slot)
        tl.store(d_a + t * width + column, tl.sum(weight * g, 0), has_column)
        tl.store(d_e + t * width + column, -tl.sum(weight * g * m, 0), has_column)
        g += weight * through_erase
        t -= 1
    tl.store(d_memory + tl.program_id(0) * slots * width + cell, g, has_cell)


def _launch(memory: Tensor, offsets: Tensor) -> tuple[tuple[int, int], tuple[int, int, int, int]]:
    slots, width = memory.shape
    return (len(offsets) - 1, triton.cdiv(width, COLUMNS)), (slots, width, triton.next_power_of_2(slots), COLUMNS)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, memory: Tensor, w: Tensor, e: Tensor, a: Tensor, offsets: Tensor, trains: bool) -> Tensor:
        reads, states = torch.empty_like(e), memory.new_empty(len(w) if trains else 1, *memory.shape)
        grid, sizes = _launch(memory, offsets)
        forward_kernel[grid](reads, states, memory, w, e, a, offsets, *sizes, trains, num_warps=1)
        ctx.save_for_backward(memory, states, w, e, a, offsets)
        return reads

    @staticmethod
    def backward(ctx: Any, d_reads: Tensor) -> tuple[Tensor | None, ...]:
        memory, states, w, e, a, offsets = ctx.saved_tensors
        grid, sizes = _launch(memory, offsets)
        d_memory, d_w = memory.new_empty(grid[0], *memory.shape), w.new_empty(len(w), grid[1], len(memory))
        d_e, d_a = torch.empty_like(e), torch.empty_like(a)
        backward_kernel[grid](
            d_memory, d_w, d_e, d_a, d_reads.contiguous(), states, w, e, a, offsets, *sizes, num_warps=1
        )
        return d_memory.sum(0), d_w.sum(1), d_e, d_a, None, None


def scan(memory: Tensor, w: Tensor, e: Tensor, a: Tensor, steps: Steps) -> Tensor:
    """As `scan_by_loop`."""
    reading = np.argsort(steps.row, kind="stable")[steps.row.size - steps.n_rows :]
    sizes = [steps.offsets.size, steps.key.size, steps.value.size, reading.size]
    together = torch.as_tensor(np.concatenate([steps.offsets, steps.key, steps.value, reading]), device=memory.device)
    offsets, key, value, wanted = together.split(sizes)
    trains = torch.is_grad_enabled() and any(table.requires_grad for table in (memory, w, e, a))
    return _Scan.apply(memory.contiguous(), w[key], e[value], a[value], offsets, trains)[wanted]


def largest_difference(device: torch.device, dtype: torch.dtype, slots: int = 20, width: int = 72) -> float:
    """Between this scan and the plain loop, over the reads and all gradients of one small batch."""
    rng = np.random.default_rng(0)
    row = np.array([0, 1, NONE, 3, 2, 4, 5, 6, 7, 8, NONE, 9])
    steps = Steps(np.array([0, 1, 8, 12]), rng.integers(3, size=12), rng.integers(5, size=12), row, 10)
    shapes = ((slots, width), (3, slots), (5, width), (5, width), (steps.n_rows, width))
    with torch.enable_grad():
        *tables, d_reads = (
            torch.tensor(rng.random(shape), dtype=dtype, device=device).requires_grad_() for shape in shapes
        )
        results = []
        for method in (scan, scan_by_loop):
            reads = method(tables[0], tables[1].softmax(1), tables[2], tables[3], steps)
            results.append([reads, *torch.autograd.grad(reads, tables, d_reads)])
    differences = [
        (ours - plain).abs().max() / plain.abs().max().clamp(min=1) for ours, plain in zip(*results, strict=True)
    ]
    return float(torch.stack(differences).detach().max())


@cache
def check_once(device: torch.device, dtype: torch.dtype, slots: int) -> None:
    difference = largest_difference(device, dtype, slots)
    if not difference < 1e-3:
        raise SetupError(
            f"On {device}, the Triton kernel of DKVMN differs from plain PyTorch by {difference:.2g}, so it cannot "
            "be trusted. Fit on CPUs with --set ray.gpus_per_fit=0, and report your card and your Triton version."
        )
