"""Check and time DKVMN on a GPU. Needs only torch, Triton and numba; with pyKT installed, times that too.

python -m benchmarks.gpu
"""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from unittest import mock

import numpy as np
import torch

from benchmarks import timing
from kt_ray.models.histories import Histories
from kt_ray.models.neural import dkvmn_steps, dkvmn_triton, training
from kt_ray.models.neural.dkvmn import DKVMN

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
    """The median of three, which leaves out the first one's compiling."""

    def to_the_end() -> None:
        epoch()
        torch.cuda.synchronize()

    return timing.seconds(to_the_end, 3)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("No GPU is visible to PyTorch.")
    device, rng, model = training.device(), np.random.default_rng(0), DKVMN()
    print(torch.cuda.get_device_name())
    for dtype in (torch.float32, torch.float64):
        print(f"{dtype}: differs from the plain loop by {dkvmn_triton.largest_difference(device, dtype, 20, 200):.1e}")
        dkvmn_triton.check_once(device, dtype, model.slots)
    chunks = like_assistments(rng).chunks(model.chunk)
    network = model.network(SKILLS, 0).to(device)
    optimizer = training.Optimizer(model, network)

    def epoch() -> None:
        training.run_epoch(model, network, optimizer, chunks, 0, rng)

    seconds = {"Triton": on_gpu(epoch)}
    with mock.patch.object(dkvmn_triton, "scan", dkvmn_steps.scan_by_loop):
        seconds["plain PyTorch loop"] = on_gpu(epoch)
    if find_spec("pykt"):
        from benchmarks.peers import Pykt

        pykt = Pykt(SKILLS, "cuda")
        batches = pykt.batches(chunks.skill, chunks.correct, chunks.offsets, sort=False)
        seconds["pyKT"] = on_gpu(lambda: pykt.train(batches))
    for name, own in seconds.items():
        print(f"{name}: {own:.3f} s an epoch of {chunks.n_rows:,} responses ({own / seconds['Triton']:.1f}x Triton)")


if __name__ == "__main__":
    main()
