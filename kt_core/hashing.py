"""A 64-bit hash of text, for whole columns at once.

Folds are made from it and saved models depend on folds, so its values must never change.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kt_core.jit.kernel import kernel

Hashes = NDArray[np.uint64]


def hash_text(values: pa.Array | pa.ChunkedArray, seed: int = 0) -> Hashes:
    """FNV-1a of each value's UTF-8 bytes, mixed with the seed. Null is hashed as the empty text."""
    if isinstance(values, pa.ChunkedArray):
        return np.concatenate([np.empty(0, np.uint64), *(hash_text(chunk, seed) for chunk in values.chunks)])
    if pa.types.is_dictionary(values.type):
        known = hash_text(pa.concat_arrays([values.dictionary.cast(pa.string()), pa.array([""])]), seed)
        return known[values.indices.fill_null(len(known) - 1).to_numpy()]
    text = values.cast(pa.string()).fill_null("")
    _, offsets, content = text.buffers()
    ends = np.frombuffer(offsets or bytes(4), np.int32)[text.offset : text.offset + len(text) + 1]
    hashes = _fnv(np.frombuffer(memoryview(content or b"").toreadonly(), np.uint8), ends.astype(np.int64))
    return combine(hashes, np.full(1, seed))


def combine(first: NDArray[Any], *others: NDArray[Any]) -> Hashes:
    """One hash from several arrays of integers, in which their order matters."""
    hashes = first.astype(np.uint64)
    for other in others:
        _mix(hashes, np.broadcast_to(other.astype(np.uint64, copy=False), hashes.shape))
    return hashes


@kernel
def _mix(hashes: Hashes, other: Hashes) -> None:
    """SplitMix64, in place."""
    for i in range(hashes.size):
        state = hashes[i] * np.uint64(0x9E3779B97F4A7C15) + other[i]
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        hashes[i] = state ^ (state >> np.uint64(31))


@kernel
def _fnv(content: NDArray[np.uint8], ends: NDArray[np.int64]) -> Hashes:
    hashes = np.empty(max(ends.size - 1, 0), np.uint64)
    for i in range(hashes.size):
        state = np.uint64(0xCBF29CE484222325)
        for k in range(ends[i], ends[i + 1]):
            state = (state ^ np.uint64(content[k])) * np.uint64(0x100000001B3)
        hashes[i] = state
    return hashes
