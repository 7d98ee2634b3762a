"""The one way that this project compiles a function with numba."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile on first call, and keep the machine code on disk wherever that is possible."""
    compiled = numba.njit(function, error_model="numpy", nogil=True)
    # Under `spark-submit --py-files` the source is inside a zip, where numba's cache fails late.
    if os.path.isfile(function.__code__.co_filename):
        with suppress(RuntimeError):  # No writable folder: each process compiles for itself.
            compiled.enable_caching()
    return cast(Function, compiled)


def inlined(function: Function) -> Function:
    """Compile a helper into each kernel that calls it, for inner loops that cannot afford a call."""
    return cast(Function, numba.njit(function, error_model="numpy", inline="always"))
