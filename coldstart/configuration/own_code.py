"""What a user's own model consists of, so that a run notices when any of it changes.

In: a model. Out: digests of its class, and of every function, class, module and value of the user's that the class
can reach by name. Files that the model opens for itself cannot be known.
"""

from __future__ import annotations

import dis
import hashlib
import inspect
import io
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec, resolve_name
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from kt_core.manifest import digest
from kt_core.source_code import sources_used_by

_OUR_PACKAGES = ("coldstart", "kt_core", "kt_ray", "kt_spark")
_CONSTANTS = (bool, int, float, str, tuple)


class OwnCode:
    def __init__(self, model: Any) -> None:
        self._package = type(model).__module__.partition(".")[0]
        # By name. These hold in any process and any Python, so saved models can be checked against them.
        self.sources: dict[str, str] = {}
        # The user's modules that a worker has to import. Code from a script or notebook travels with the task.
        self.modules: dict[str, str] = {}
        self._visited: dict[int, Any] = {}
        self._parts: list[str] = []  # Digests. Walking the model adds one for each definition that it meets.
        self._parts.append(self._digest_of(model))

    @property
    def digest(self) -> str:
        """Changes with the compiled code, values and library versions too, so it may change without need."""
        return digest([sorted(self._parts), self.modules])

    def _digest_of(self, value: Any) -> str:
        """Pickling walks any kind of value, and hands the code that it meets to `_stand_in`."""
        content = io.BytesIO()
        pickler = pickle.Pickler(content)
        pickler.persistent_id = self._stand_in  # type: ignore[method-assign]
        with suppress(pickle.PicklingError, TypeError):  # Such as a lock, which holds nothing that bears on a result.
            pickler.dump(value)
        return _short_digest(content.getvalue())

    def _stand_in(self, value: Any) -> Any:
        """What is pickled in a value's place, or None to pickle the value itself."""
        if isinstance(value, ModuleType):
            return self._module(value.__name__)
        if isinstance(value, FunctionType | type):
            return self._definition(value)
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, set | frozenset):  # Their order differs from one process to the next.
            return sorted(map(self._digest_of, value))
        if isinstance(value, MappingProxyType):
            return dict(value)
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, cached_property):
            return [value.func]
        # What staticmethod, functools.cache, numba.njit and the like have wrapped.
        wrapped = getattr(value, "__wrapped__", None) if callable(value) or isinstance(value, classmethod) else None
        return None if wrapped is None else [wrapped]

    def _is_own(self, package: str) -> bool:
        if package in _OUR_PACKAGES or package in sys.stdlib_module_names - {"__main__"}:
            return False
        if package in ("__main__", self._package):
            return True
        try:
            spec = find_spec(package)
        except ImportError, ValueError:
            return False
        places = [spec.origin or "", *(spec.submodule_search_locations or [])] if spec else []
        libraries = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
        return any(place and not place.startswith(libraries) and "-packages/" not in place for place in places)

    def _module(self, name: str) -> str:
        package = name.partition(".")[0]
        if not self._is_own(package):
            return f"{name} {getattr(sys.modules.get(package), '__version__', '')}"
        if package != "__main__" and name not in self.modules:
            sources = sources_used_by(name, self._is_own)
            self.modules |= {module: _short_digest(source.encode()) for module, source in sources.items()}
        return name

    def _definition(self, thing: FunctionType | type) -> Any:
        module = thing.__module__ or "__main__"
        name = f"{module}:{thing.__qualname__}"
        stand_in = f"{self._module(module)}:{thing.__qualname__}"
        if id(thing) in self._visited or not self._is_own(module.partition(".")[0]):
            return stand_in
        self._visited[id(thing)] = thing
        with suppress(OSError, TypeError):  # What was typed into a console has no source.
            if "<lambda>" not in name:
                self.sources[name] = _short_digest(inspect.getsource(thing).encode())
        if isinstance(thing, type):
            # The others are Python's own notes on the class, some of which it adds as the class is used.
            members = {key: value for key, value in vars(thing).items() if _is_written_by_user(key, value)}
            self._parts.append(self._digest_of([name, thing.__bases__, members]))
        else:
            compiled = self._digest_of(thing.__code__)
            if not thing.__name__.startswith(("__", "<")):
                self.sources.setdefault(name, compiled)
            self._parts.append(self._digest_of([name, compiled, *self._used_by(thing)]))
        return stand_in

    def _used_by(self, function: FunctionType) -> Iterator[Any]:
        yield function.__defaults__, function.__kwdefaults__
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It has not been set.
                yield cell.cell_contents
        instructions = [one for code in _with_inner_code(function.__code__) for one in dis.get_instructions(code)]
        names = sorted({one.argval for one in instructions if one.opcode in dis.hasname})
        for name in sorted({one.argval for one in instructions if one.opname == "LOAD_GLOBAL"}):
            value = function.__globals__.get(name)
            yield name, value
            if isinstance(value, _CONSTANTS):
                self.sources[f"{function.__module__}:{name}"] = _short_digest(repr(value).encode())
            if isinstance(value, ModuleType) and self._is_own(value.__name__.partition(".")[0]):
                yield [vars(value).get(attribute) for attribute in names]
        # An import inside the function compiles to: its level of dots, the names that it takes, the import itself.
        for level, taken, one in zip(instructions, instructions[1:], instructions[2:], strict=False):
            if one.opname == "IMPORT_NAME" and isinstance(level.argval, int):
                origin = resolve_name("." * level.argval + one.argval, function.__globals__.get("__package__"))
                yield [self._module(name) for name in (origin, *(f"{origin}.{part}" for part in taken.argval or ()))]


def _is_written_by_user(key: str, value: Any) -> bool:
    return isinstance(value, FunctionType) or not key.startswith(("__", "_abc_"))


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def _short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
