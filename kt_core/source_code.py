"""The source of a module and of all that it imports, for telling whether code has changed."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name


def sources_used_by(module: str, is_wanted: Callable[[str], bool]) -> dict[str, str]:
    """By module name. Imports are followed only into the top-level packages for which `is_wanted` holds."""
    sources: dict[str, str] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if name in sources or (spec := _spec(name)) is None:
            continue
        get_source = getattr(spec.loader, "get_source", None)
        sources[name] = (get_source(spec.name) or "") if get_source else ""
        imported = _imports(sources[name], spec.parent)
        waiting += [other for other in imported if is_wanted(other.partition(".")[0])]
    return sources


def _spec(name: str) -> ModuleSpec | None:
    """None if the name is not a module's. Of the modules on the way, only packages are imported."""
    parent = name.rpartition(".")[0]
    if parent and getattr(_spec(parent), "submodule_search_locations", None) is None:
        return None
    try:
        return find_spec(name)
    except (ImportError, ValueError):
        return None


@cache
def _imports(source: str, package: str | None) -> list[str]:
    """In `from a import b`, b may be a module too."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            names += [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
    return names
