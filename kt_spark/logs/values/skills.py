"""Cells that name several skills. In: the text of a cell. Out: its skills."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

import pyarrow as pa

from kt_core.errors import InputError
from kt_core.settings import Reading
from kt_spark.logs.files.container import LIST_SEPARATOR
from kt_spark.logs.values.ids import canonical, loose_form

USUAL_SEPARATOR = "~~"
_OTHER_SEPARATORS = ";|,"
_ELEMENT = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d++)?"""
# As Python, NumPy, JSON, R or PostgreSQL prints a list.
_PRINTED_LIST = re.compile(rf"(?:\[|\{{|c?\()\s*+(?:(?:{_ELEMENT})\s*+,?\s*+)*+[\]}})]")


def skills_in(cell: str, separator: str) -> list[str]:
    """Each once, in the order given."""
    parts = [part for element in _elements(cell) for part in element.split(separator)]
    return [skill for skill in dict.fromkeys(map(canonical, parts)) if skill]


def named_skills(cell: str, reading: Reading) -> list[str]:
    """Without any that are words for a missing value."""
    return [skill for skill in skills_in(cell, str(reading.skill_separator)) if skill not in reading.missing_values]


def _elements(cell: str) -> list[str]:
    is_number_in_brackets = re.fullmatch(r"\(\s*[-\d.]*\s*\)", cell)
    if _PRINTED_LIST.fullmatch(cell) and not is_number_in_brackets:
        with suppress(SyntaxError, ValueError):
            elements = re.findall(_ELEMENT, cell)
            return [ast.literal_eval(element) if element[0] in "'\"" else element for element in elements]
    return cell.split(LIST_SEPARATOR)


def separator_of(cells: Collection[str], log: str) -> str:
    """What joins the skills in these distinct cells, for a log whose user has not said.

    `a;b` is two skills if `a` and `b` also stand alone. `Angles: acute, right` is one, since its parts turn up nowhere
    else. What lies between those two stops the run.
    """
    names = {skill for cell in cells for skill in skills_in(cell, USUAL_SEPARATOR)}
    for mark in _OTHER_SEPARATORS:
        joined = {name: skills_in(name, mark) for name in sorted(names) if mark in name}
        if not joined:
            continue
        alone = names - joined.keys()
        uses = Counter(part for parts in joined.values() for part in parts)
        share_alone = sum(part in alone for part in uses) / max(1, len(uses))
        # Names often hold commas, and seldom the others.
        if len(joined) > 1 and share_alone >= (1 if mark == "," else 0.5):
            return mark
        of_known_parts = [name for name, parts in joined.items() if all(uses[p] > 1 or p in alone for p in parts)]
        are_numbers = all(part.isdecimal() for part in uses)
        if len(of_known_parts) >= 0.5 * len(joined) or are_numbers:
            raise InputError(
                f"In {log}, a skill such as {(of_known_parts or list(joined))[0]!r} may be several skills joined by "
                f"{mark!r}. If so, --set 'skill_separator={mark}'. If it is one name, "
                f"--set 'skill_separator={USUAL_SEPARATOR}'."
            )
    return USUAL_SEPARATOR


def loose_spellings(cells: Collection[str], separator: str, preferred: Sequence[str]) -> dict[str, str]:
    """For `ids: loose`: the spelling to use for each other one. Reports show it, so it is one that the log has."""
    names = [*preferred, *sorted({skill for cell in cells for skill in skills_in(cell, separator)})]
    loose = dict(zip(names, loose_form(pa.array(names, pa.string())).to_pylist(), strict=True))
    first = {loose[name]: name for name in reversed(names)}
    return {name: first[loose[name]] for name in names if first[loose[name]] != name}
