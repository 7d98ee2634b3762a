"""Finding a column by its name, however the program that saved the file has spelled it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

# `KC (Default)`, which R writes as `KC..Default.`. R and pandas add a number where the name comes twice.
_SKILL_MODEL = re.compile(r"(?i)\s*KC\s*(?:\((.*)\)|\.\.?(?!Category\.)(.+?)\.)(?:\.+\d+)?\s*")


@lru_cache(maxsize=4096)  # A log of many small files repeats its header.
def normalised(column: str) -> str:
    """Without case, spaces, underscores and hyphens. Dots stay, since they separate the keys of nested JSON."""
    return re.sub(r"[\s_\-\ufeff]+", "", column).casefold()


@lru_cache(maxsize=4096)
def bare(column: str) -> str:
    """Without dots too, which R puts in place of spaces."""
    model = skill_model_of(column)
    if model is not None:
        return "kc:" + re.sub(r"[\W_]", "", model).casefold()
    return normalised(column).replace(".", "")


def skill_model_of(column: str) -> str | None:
    """For a column of DataShop's that gives skills."""
    found = _SKILL_MODEL.fullmatch(column)
    return (found[1] or found[2]) if found else None


def places_of(name: str, header: Sequence[str]) -> list[int]:
    """The columns that have this name. A closer spelling wins, so `problem_log_id` is not also `problemlogid`."""
    if skill_model_of(name) is not None:
        return [i for i, column in enumerate(header) if bare(column) == bare(name)]
    for spelling in (lambda text: text.strip().casefold(), normalised, bare):
        if found := [i for i, column in enumerate(header) if spelling(column) == spelling(name)]:
            return found
    return []
