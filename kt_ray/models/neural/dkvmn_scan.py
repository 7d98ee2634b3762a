"""DKVMN's memory recurrence over ragged sequences, fused into one kernel each way.

A step reads the memory and then writes to it:

    read = sum_i w_i M_i        M_i <- M_i + w_i (a - M_i e)

Columns of the memory never mix, so the kernels take LANES columns through a whole sequence at a time, and
their state stays in the nearest cache. The backward pass recomputes the memory instead of storing it.
"""

from __future__ import annotations

import os
import shutil
import sysconfig
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from kt_core.jit.kernel import inlined, kernel
from kt_core.jit.simd import LANES, load, store, zeros
from kt_ray.models.neural.dkvmn_steps import NONE, Steps, scan_by_loop

Array = NDArray[Any]
_SLOTS_AT_ONCE = 4


def scan(memory: Tensor, w: Tensor, e: Tensor, a: Tensor, steps: Steps) -> Tensor:
    """The reads (rows, width), from the first memory (slots, width), w (keys, slots), and e and a
    (values, width)."""
    width = memory.shape[1]
    spare, spare_slots = -width % LANES, -len(memory) % _SLOTS_AT_ONCE
    # Row 0 of the padded e and a is zero: the write that changes nothing.
    if spare or spare_slots:
        memory, w = pad(memory, (0, spare, 0, spare_slots)), pad(w, (0, spare_slots))
    tables = (memory, w, pad(e, (0, spare, 1, 0)), pad(a, (0, spare, 1, 0)))
    steps = steps._replace(value=steps.value - NONE)
    reads = _FusedScan.apply(*tables, steps) if memory.is_cpu else _scan_on_gpu(*tables, steps)
    return reads[:, :width] if spare else reads


@cache
def can_use_triton() -> bool:
    """PyTorch brings Triton on Linux only, and Triton builds a launcher for each kernel with the node's C compiler."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    has_headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
    return find_spec("triton") is not None and has_headers and any(map(shutil.which, compilers))


def _scan_on_gpu(memory: Tensor, w: Tensor, e: Tensor, a: Tensor, steps: Steps) -> Tensor:
    if not can_use_triton():
        return scan_by_loop(memory, w, e, a, steps)
    from kt_ray.models.neural import dkvmn_triton

    dkvmn_triton.check_once(memory.device, memory.dtype, len(memory))
    return dkvmn_triton.scan(memory, w, e, a, steps)


class _FusedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, memory: Tensor, w: Tensor, e: Tensor, a: Tensor, steps: Steps) -> Tensor:
        ctx.arguments = (*(table.detach().contiguous().numpy() for table in (memory, w, e, a)), *steps[:4])
        reads = memory.new_empty(steps.n_rows, memory.shape[1])
        _forward(reads.numpy(), *ctx.arguments)
        return reads

    @staticmethod
    def backward(ctx: Any, d_reads: Tensor) -> tuple[Tensor | None, ...]:
        d_memory, d_w, d_e, d_a = map(torch.from_numpy, _backward(d_reads.contiguous().numpy(), *ctx.arguments))
        return d_memory, d_w.sum(2), d_e, d_a, None


@inlined
def _read_and_write(state: Array, w: Array, k: Any, slot: int, erase: Any, add: Any) -> Any:
    m, weight = load(state, slot * LANES), w[k, np.uint64(slot)]
    store(state, slot * LANES, m + weight * (add - m * erase))
    return weight * m


@kernel
def _forward(
    reads: Array,
    memory: Array,
    w: Array,
    e: Array,
    a: Array,
    offsets: Array,
    key: Array,
    value: Array,
    row: Array,
) -> None:
    slots, width = memory.shape
    state = np.empty((slots, LANES), memory.dtype)
    for s in range(offsets.size - 1):
        for column in range(0, width, LANES):
            for i in range(slots):
                store(state, i * LANES, load(memory, i * width + column))
            for t in range(offsets[s], offsets[s + 1]):
                k, v = np.uint64(key[t]), value[t] * width + column
                erase, add = load(e, v), load(a, v)
                read = zeros(memory)
                for i in range(0, slots, _SLOTS_AT_ONCE):
                    # Adding slot by slot would make each addition wait for the last.
                    read += (
                        _read_and_write(state, w, k, i, erase, add) + _read_and_write(state, w, k, i + 1, erase, add)
                    ) + (
                        _read_and_write(state, w, k, i + 2, erase, add)
                        + _read_and_write(state, w, k, i + 3, erase, add)
                    )
                if row[t] != NONE:
                    store(reads, row[t] * width + column, read)


@kernel
def _backward(
    d_reads: Array,
    memory: Array,
    w: Array,
    e: Array,
    a: Array,
    offsets: Array,
    key: Array,
    value: Array,
    row: Array,
) -> tuple[Array, Array, Array, Array]:
    """Gradients of memory, w, e and a. That of w has a last axis of LANES that is still to be summed."""
    slots, width = memory.shape
    strip = slots * LANES
    d_memory, d_e, d_a = np.zeros_like(memory), np.zeros_like(e), np.zeros_like(a)
    d_w = np.zeros((w.shape[0], slots, LANES), memory.dtype)
    d_state = np.empty(strip, memory.dtype)
    for s in range(offsets.size - 1):
        first, length = offsets[s], offsets[s + 1] - offsets[s]
        states = np.empty((length, strip), memory.dtype)  # The memory before each step.
        for column in range(0, width, LANES):
            for i in range(slots):
                store(states, i * LANES, load(memory, i * width + column))
                store(d_state, i * LANES, 0)
            for t in range(length - 1):
                k, v = np.uint64(key[first + t]), value[first + t] * width + column
                erase, add = load(e, v), load(a, v)
                for i in range(slots):
                    m = load(states, t * strip + i * LANES)
                    store(states, (t + 1) * strip + i * LANES, m + w[k, i] * (add - m * erase))
            for t in range(length - 1, -1, -1):
                k, v = np.uint64(key[first + t]), value[first + t] * width + column
                erase, add = load(e, v), load(a, v)
                d_read = d_erase = d_add = zeros(memory)
                if row[first + t] != NONE:
                    d_read = load(d_reads, row[first + t] * width + column)
                d_weights = key[first + t] * strip
                for i in range(slots):
                    m, g, weight = load(states, t * strip + i * LANES), load(d_state, i * LANES), w[k, i]
                    through_erase = d_read - g * erase
                    cell = d_weights + i * LANES
                    store(d_w, cell, load(d_w, cell) + g * add + m * through_erase)
                    written = weight * g
                    d_add += written
                    d_erase -= written * m
                    store(d_state, i * LANES, g + weight * through_erase)
                store(d_e, v, load(d_e, v) + d_erase)
                store(d_a, v, load(d_a, v) + d_add)
            for i in range(slots):
                cell = i * width + column
                store(d_memory, cell, load(d_memory, cell) + load(d_state, i * LANES))
    return d_memory, d_w, d_e, d_a
