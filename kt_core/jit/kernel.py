"""The one way that this project compiles a function with numba."""

import hashlib
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, update_wrapper
from pathlib import Path
from typing import Any, cast

from kt_core.machine import cache_folder
from kt_core.source_code import sources_used_by


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile on first call, and keep the machine code on disk wherever that is possible."""
    return cast(Function, _Deferred(function, is_inlined=False))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper into each kernel that calls it, for inner loops that cannot afford a call."""
    return cast(Function, _Deferred(function, is_inlined=True))


class _Deferred:
    """Stands for the compiled function, so that a process which calls no kernel never imports numba."""

    def __init__(self, function: Any, is_inlined: bool) -> None:
        update_wrapper(self, function)
        self._function, self._is_inlined = function, is_inlined

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled(*arguments)

    def __reduce__(self) -> str:
        """Sent to a worker by name, as any function of a module is."""
        return str(self._function.__qualname__)

    def __getattr__(self, name: str) -> Any:
        """numba asks for these when one kernel calls another."""
        if name not in ("_numba_type_", "targetoptions", "py_func"):
            raise AttributeError(name)
        return getattr(self._compiled, name)

    @cached_property
    def _compiled(self) -> Any:
        import numba

        function = self._function
        if self._is_inlined:
            return numba.njit(function, error_model="numpy", inline="always")
        if copy := _cached_source(function.__module__):
            function.__code__ = function.__code__.replace(co_filename=str(copy))
        return numba.njit(function, error_model="numpy", nogil=True, cache=copy is not None)


@cache
def _cached_source(name: str) -> Path | None:
    """A copy of a module, in a folder named for its content and that of the modules it uses.

    numba keeps machine code beside a function's file, and checks only that file. With the copy as that file, a
    change to a kernel or constant in another module is noticed, and code that Spark ships in a new zip for each
    run is not compiled each time.
    """
    module = sys.modules[name]
    home = Path(inspect.getfile(module)).parent
    root = home / "__pycache__" if home.is_dir() and os.access(home, os.W_OK) else cache_folder()
    if root is None:
        return None
    sources = sources_used_by(name, lambda package: package.startswith("kt_"))
    digest = hashlib.sha256("".join(sorted(sources.values())).encode()).hexdigest()[:16]
    copy = root / "kernels" / digest / f"{name}.py"
    with suppress(OSError):  # It is there already, or else this process compiles for itself.
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("x", encoding="utf-8") as file:
            file.write(inspect.getsource(module))
    return copy if copy.exists() and os.access(copy.parent, os.W_OK) else None
