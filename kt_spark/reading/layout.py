"""Matching a header to a format: which of its columns plays each role."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kt_core.errors import InputError, SettingsError, suggest
from kt_spark.reading.container import ENCODING_ADVICE, normalised
from kt_spark.reading.formats import FORMATS, PLAIN, Format, Roles

# Columns that any file has: its name without the ending, and the number of the row.
FILE_NAME, ROW_NUMBER = "@file", "@row"
_SKILL_MODEL = re.compile(r"(?i)\s*KC\s*\((.*)\)\s*")
_COLUMNS_SHOWN = 40


@dataclass(frozen=True)
class Wanted:
    """What to look for in a header. Plain data, because executors need it."""

    # Role -> the column that the user named for it. These must be there.
    named: Mapping[str, str]
    format: str | None = None
    skill_model: str | None = None

    @cached_property
    def known_names(self) -> frozenset[str]:
        tables = [format.columns for format in FORMATS]
        tables += [table.columns for format in FORMATS for table in format.side_tables]
        names = [name for roles in (self.named, *tables) for choice in roles.values() for name in _each(choice)]
        names += [name for format in FORMATS for name in format.signature]
        return frozenset(map(normalised, [*names, "uid", "concepts", "responses"]))

    def count_known(self, fields: list[str]) -> int:
        return len(self.known_names.intersection(map(normalised, fields)))


@dataclass(frozen=True)
class Layout:
    format: Format
    # Role -> its column as the header spells it.
    columns: dict[str, str]

    def same_as(self, other: Layout) -> bool:
        def meaning(layout: Layout) -> tuple[str, dict[str, str]]:
            return layout.format.name, {role: normalised(name) for role, name in layout.columns.items()}

        return meaning(self) == meaning(other)

    def describe(self) -> dict[str, Any]:
        return {"format": self.format.name, "columns": self.columns}


def _each(choice: str | tuple[str, ...]) -> tuple[str, ...]:
    return (choice,) if isinstance(choice, str) else choice


def match(where: str, header: Sequence[str], example: Sequence[str], wanted: Wanted) -> Layout:
    """The layout of a log with this header, or an error that names what it lacks."""
    spelling = {normalised(name): name.strip() for name in (*header, FILE_NAME, ROW_NUMBER)}
    format = _format(header, example, wanted)
    roles: dict[str, str | tuple[str, ...]] = {**format.columns, **wanted.named}
    if format.has_skill_models and "skill" not in wanted.named:
        roles["skill"] = _skill_column(where, header, wanted.skill_model)
    elif wanted.skill_model is not None:
        raise SettingsError(f"skill_model is for DataShop and KDD Cup logs, and {where} is {format.name}.")
    columns = {
        role: found[0]
        for role, choice in roles.items()
        if (found := [spelling[name] for name in map(normalised, _each(choice)) if name in spelling])
    }
    from_side_tables = {table.gives for table in format.side_tables}
    needed = ["student", "skill", "correct", *wanted.named]
    if not {"order", "timestamp"} & {*columns, *from_side_tables}:
        needed.append("order" if "order" in roles else "timestamp")
    missing = [role for role in needed if role not in columns and role not in from_side_tables - {*wanted.named}]
    if missing:
        raise _lacks(where, header, format, {role: roles.get(role, ()) for role in missing})
    return Layout(format, columns)


def match_side_table(where: str, header: Sequence[str], roles: Roles) -> dict[str, str]:
    present = set(map(normalised, header))
    for name in roles.values():
        if normalised(str(name)) not in present:
            raise InputError(f"{where} has no column {name!r}. Its columns are: {', '.join(header)}.")
    return {role: str(name) for role, name in roles.items()}


def _format(header: Sequence[str], example: Sequence[str], wanted: Wanted) -> Format:
    by_name = {format.name: format for format in FORMATS}
    if wanted.format is not None:
        if wanted.format not in by_name:
            raise SettingsError(f"format: {wanted.format!r} is not known. {suggest(wanted.format, by_name)}")
        return by_name[wanted.format]
    first_values = dict.fromkeys(map(normalised, header), "")
    first_values.update(zip(map(normalised, header), example, strict=False))

    def fits(format: Format) -> bool:
        column, pattern = format.looks_like or ("", "")
        return all(normalised(name) in first_values for name in format.signature) and bool(
            not pattern or re.fullmatch(pattern, first_values.get(normalised(column), "").strip())
        )

    return next(filter(fits, FORMATS))


def skill_models(header: Sequence[str]) -> dict[str, str]:
    """The name of each skill model in a DataShop header, and its column."""
    return {found[1]: name for name in header if (found := _SKILL_MODEL.fullmatch(name))}


def _skill_column(where: str, header: Sequence[str], chosen: str | None) -> str:
    """The model asked for; or the one called Default, or the first that tells skills apart."""
    models = skill_models(header)
    by_key = {normalised(name): column for name, column in models.items()}
    if chosen is not None and normalised(chosen) not in by_key:
        raise SettingsError(f"skill_model: {where} has no model {chosen!r}. {suggest(chosen, models)}")
    # DataShop adds these two to every data set.
    authored = [key for key in by_key if key not in ("singlekc", "uniquestep")] or list(by_key)
    if chosen is None and "default" not in by_key and len(authored) > 1:
        raise InputError(
            f"{where} has {len(models)} skill models and none is called Default. "
            f"Choose one with --set skill_model=NAME: {', '.join(models)}."
        )
    key = normalised(chosen or "default")
    return by_key.get(key) or (by_key[authored[0]] if authored else "KC (Default)")


def _lacks(where: str, header: Sequence[str], format: Format, missing: Roles) -> InputError:
    if any("\0" in name or "\ufffd" in name for name in header):
        return InputError(f"{where} is not UTF-8 text. {ENCODING_ADVICE}")

    def expected(role: str, choice: str | tuple[str, ...]) -> str:
        if format is PLAIN and choice == "order":
            return "the order ('order' or 'timestamp')"
        names = " or ".join(map(repr, _each(choice)))
        return f"{role.partition(':')[0]} ({names})" if names else role

    settable = [role for role in missing if ":" not in role]
    remedy = f"Name the right one, as in --set columns.{settable[0]}=NAME." if settable else "Check the name."
    if "order" in missing:
        remedy += f" If the rows are already in order, --set columns.order={ROW_NUMBER}."
    shown = ", ".join(repr(name.strip()[:80]) for name in header[:_COLUMNS_SHOWN])
    return InputError(
        f"{where} ({format.name} format) has no column for "
        f"{', '.join(expected(*pair) for pair in missing.items())}. "
        f"{format.skill_advice if 'skill' in missing else ''}{remedy} Its columns are: {shown}."
    )
