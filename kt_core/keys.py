"""One integer that stands for two, so that NumPy can sort or group by both at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def pair_key(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.int64]:
    """Sorts by `first`, then by `second`. Both must lie between 0 and 2**31."""
    return np.asarray(first.astype(np.int64, copy=False) << 32 | second)


def pair_of(key: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The two integers that a `pair_key` stands for."""
    return np.divmod(key, 1 << 32)
