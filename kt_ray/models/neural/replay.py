"""Gradients on a GPU, by replaying a CUDA graph.

A batch of DKVMN is a hundred small kernels, and Python takes three times as long to launch them as the card takes to
run them. A graph is a recording of those launches. It holds for one size of input, so batches are padded.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kt_ray.models.histories import Histories

Gradients = Callable[..., list[Tensor]]


class Replayable(nn.Module, ABC):
    """A network whose work on the card depends on nothing but some arrays of integers."""

    @abstractmethod
    def can_replay(self) -> bool: ...

    @abstractmethod
    def padded_inputs(self, batch: Histories) -> tuple[Sequence[NDArray[Any]], int]:
        """The arguments of `logits`, and how many logits it then gives. The batch's own come first."""

    @abstractmethod
    def logits(self, *inputs: Any) -> Tensor: ...


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor  # All of them, end to end.
    gradients: list[Tensor]


class Replayer:
    """Stands in for a function of tensors. What it returns is overwritten by the next call."""

    def __init__(self, gradients: Gradients) -> None:
        self._gradients = gradients
        self._recordings: dict[tuple[int, ...], _Recording] = {}
        self._stream, self._memory = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def __call__(self, *arrays: NDArray[Any]) -> list[Tensor]:
        sizes = tuple(array.size for array in arrays)
        together = torch.from_numpy(np.concatenate(arrays, dtype=np.int64))
        if sizes not in self._recordings:
            self._recordings[sizes] = self._record(together.cuda(), sizes)
        recording = self._recordings[sizes]
        recording.inputs.copy_(together.pin_memory(), non_blocking=True)
        recording.graph.replay()
        return recording.gradients

    def _record(self, inputs: Tensor, sizes: tuple[int, ...]) -> _Recording:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            self._gradients(*inputs.split(sizes))  # Kernels are compiled at their first call, which cannot be recorded.
            graph.capture_begin(self._memory)
            gradients = self._gradients(*inputs.split(sizes))
            graph.capture_end()
        torch.cuda.synchronize()
        return _Recording(graph, inputs, gradients)


def padded_size(n: int) -> int:
    """The next power of two."""
    return 1 << (n - 1).bit_length()
