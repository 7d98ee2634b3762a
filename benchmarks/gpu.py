"""Check and time the neural models on a GPU. Needs only torch, Triton and numba; with pyKT installed, times that too.

python -m benchmarks.gpu
"""

import sys
from collections.abc import Callable
from copy import deepcopy
from importlib.util import find_spec
from unittest import mock

import numpy as np
import torch

from benchmarks import timing
from kt_ray.models.histories import Histories
from kt_ray.models.neural import dkvmn_network, dkvmn_scan, dkvmn_triton, training
from kt_ray.models.neural.base import NeuralModel
from kt_ray.models.neural.dkt import DKT
from kt_ray.models.neural.dkvmn import DKVMN
from kt_ray.models.neural.simplekt import SimpleKT

STUDENTS, SKILLS = 3000, 100


def like_assistments(rng: np.random.Generator) -> Histories:
    """About 200,000 responses in histories of very unequal length."""
    offsets = np.append(0, np.cumsum(np.clip(rng.lognormal(3.2, 1.5, STUDENTS), 1, 1000).astype(np.int64)))
    n = offsets[-1]
    skill = np.repeat(rng.integers(SKILLS, size=n // 6 + 1), 6)[:n].astype(np.int32)
    correct, names = rng.integers(2, size=n).astype(np.int8), np.arange(SKILLS).astype(object)
    return Histories(
        offsets, np.arange(n, dtype=np.int32), skill, np.full(n, -1, np.int32), np.zeros(n), correct, names, names[:0]
    )


def on_gpu(epoch: Callable[[], None]) -> float:
    """The median of five, which leaves out the first one's compiling."""

    def to_the_end() -> None:
        epoch()
        torch.cuda.synchronize()

    return timing.seconds(to_the_end, 5)


def our_epoch(chunks: Histories) -> float:
    model, rng = DKVMN(), np.random.default_rng(0)
    with training.repeatable(0):
        trainer = training.Trainer(model, model.network(SKILLS, 0).cuda())
        return on_gpu(lambda: trainer.run_epoch(chunks, 0, rng))


def pykt_epoch(chunks: Histories, sort: bool) -> float:
    from benchmarks.peers import Pykt

    pykt = Pykt(SKILLS, "cuda")
    batches = pykt.batches(chunks.skill, chunks.correct, chunks.offsets, sort)
    return on_gpu(lambda: pykt.train(batches))


def check_gradients(chunks: Histories) -> None:
    """Those of a replayed graph against the CPU's, over batches of several sizes, each of which comes twice."""
    model, largest = DKVMN(), 0.0
    network = model.network(SKILLS, 0)
    on_cpu, on_card = training.Trainer(model, network), training.Trainer(model, deepcopy(network).cuda())
    for first, size in enumerate([32, 5, 32, 1, 5, 1]):
        batch = chunks.select(32 * first + np.arange(size))
        for ours, plain in zip(on_card.gradients(batch), on_cpu.gradients(batch), strict=True):
            largest = max(largest, float((ours.cpu() - plain).norm() / plain.norm().clamp(min=1e-3)))
    print(f"Replayed gradients differ from the CPU's by {largest:.1e}")
    if not largest < 1e-3:
        sys.exit("That is too much.")


def check_repeats(model: NeuralModel, log: Histories) -> None:
    first, second = (model.fit(log, np.random.default_rng(0)) for _ in range(2))
    if not all(np.array_equal(first[name], second[name]) for name in first):
        sys.exit(f"Two fits of {type(model).__name__} with one seed differ.")
    print(f"Two fits of {type(model).__name__} with one seed are the same")


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("No GPU is visible to PyTorch.")
    device, log = training.device(), like_assistments(np.random.default_rng(0))
    chunks = log.chunks(DKVMN.chunk)
    print(torch.cuda.get_device_name())
    for dtype in (torch.float32, torch.float64):
        print(f"{dtype}: differs from the plain loop by {dkvmn_triton.largest_difference(device, dtype, 20, 200):.1e}")
        dkvmn_triton.check_once(device, dtype, DKVMN.slots)
    check_gradients(chunks)
    seconds = {"coldstart": our_epoch(chunks)}
    with (
        mock.patch.object(dkvmn_scan, "can_use_triton", return_value=False),
        mock.patch.object(dkvmn_network, "can_use_triton", return_value=False),
    ):
        seconds["coldstart without Triton"] = our_epoch(chunks)
    if find_spec("pykt"):
        seconds |= {"pyKT as it pads": pykt_epoch(chunks, False), "pyKT, sorted by length": pykt_epoch(chunks, True)}
    for name, own in seconds.items():
        print(f"{name}: {own:.3f} s an epoch of {chunks.n_rows:,} responses ({own / seconds['coldstart']:.1f}x)")
    for model in (DKVMN(epochs=2, items=True), DKT(epochs=2), SimpleKT(epochs=2)):
        check_repeats(model, log)


if __name__ == "__main__":
    main()
