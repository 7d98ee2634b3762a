"""Matching a header to a format: which of its columns plays each role."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kt_core.errors import InputError, SettingsError, suggest
from kt_spark.logs.files.headers import bare, places_of, skill_model_of
from kt_spark.logs.files.json_events import STANDARDS
from kt_spark.logs.files.streams import ENCODING_ADVICE
from kt_spark.logs.formats.declarations import FORMATS, PLAIN, USUAL_NAMES, Format, Roles

# Columns that any file has: its name without the ending, and the number of the row.
FILE_NAME, ROW_NUMBER = "@file", "@row"
_COLUMNS_SHOWN = 40


@dataclass(frozen=True)
class ColumnSearch:
    """What to look for in a header. Plain data, because executors need it."""

    # Role -> the column that the user named for it. These must be there.
    named: Mapping[str, str]
    format: str | None = None
    skill_model: str | None = None
    has_skills_table: bool = False  # Then the log needs no skills of its own.
    # False for saved models that were fitted with no items: the log is then read as theirs was.
    guesses_item: bool = True
    # The roles of `named` that a file may lack, as older files lack a column that is new. It is blank there.
    optional: Collection[str] = ()

    @cached_property
    def known_names(self) -> frozenset[str]:
        tables: list[Roles] = [self.named, USUAL_NAMES, *(format.columns for format in FORMATS)]
        tables += [table.columns for format in FORMATS for table in format.side_tables]
        names = [name for roles in tables for choice in roles.values() for name in _each(choice)]
        names += [name for format in FORMATS for name in format.signature]
        names += [name for standard in STANDARDS for name in standard.marks]
        return frozenset(map(bare, [*names, "uid", "concepts", "responses"]))

    def count_known(self, fields: Sequence[str]) -> int:
        return len(self.known_names.intersection(map(bare, fields)))


@dataclass(frozen=True)
class Layout:
    format: Format
    # Role -> its column as the header spells it.
    columns: dict[str, str]

    @property
    def uses_file_name_or_row_number(self) -> bool:
        return any(name in (FILE_NAME, ROW_NUMBER) for name in self.columns.values())

    def same_as(self, other: Layout) -> bool:
        def meaning(layout: Layout) -> tuple[str, dict[str, str]]:
            return layout.format.name, {role: bare(name) for role, name in layout.columns.items()}

        return meaning(self) == meaning(other)

    def describe(self) -> dict[str, Any]:
        return {"format": self.format.name, "columns": self.columns}


def _each(choice: str | tuple[str, ...]) -> tuple[str, ...]:
    return (choice,) if isinstance(choice, str) else choice


def _present(choice: str | tuple[str, ...], header: Sequence[str]) -> list[str]:
    """Those of these names that the header has, as it spells them."""
    return [header[places[0]].strip() for name in _each(choice) if (places := places_of(name, header))]


def match(where: str, header: Sequence[str], example: Sequence[str], search: ColumnSearch) -> Layout:
    """The layout of a log with this header, or an error that names what it lacks."""
    format = _format(header, example, search)
    roles: dict[str, str | tuple[str, ...]] = {**format.columns, **search.named}
    needed = ["student", "item" if search.has_skills_table else "skill", "correct", *search.named]
    if search.has_skills_table:
        roles.pop("skill", None)
    elif format.has_skill_models and "skill" not in search.named:
        roles["skill"] = _skill_column(where, header, search.skill_model)
    elif search.skill_model is not None:
        raise SettingsError(f"skill_model is for DataShop and KDD Cup logs, and {where} is {format.name}.")
    available = [*header, FILE_NAME, ROW_NUMBER]
    columns = {role: found[0] for role, choice in roles.items() if (found := _present(choice, available))}
    columns = {role: search.named[role] for role in search.optional} | columns
    if format is PLAIN:
        columns |= _by_usual_names(where, header, columns, needed, search)

    from_side_tables = {table.gives for table in format.side_tables} - set(search.named)
    if not {"order", "timestamp"} & {*columns, *from_side_tables}:
        needed.append("order" if "order" in roles else "timestamp")
    sought = {*roles, "skill", "item"} - from_side_tables
    if missing := [role for role in needed if role in sought and role not in columns]:
        raise _lacks(where, header, example, format, {role: roles.get(role, ()) for role in missing})
    return Layout(format, columns)


def _by_usual_names(
    where: str, header: Sequence[str], found: Mapping[str, str], needed: Sequence[str], search: ColumnSearch
) -> dict[str, str]:
    """For the roles that are still open. A role takes a column only if no other column fits it."""
    optional = ["item"] if search.guesses_item else []
    if not {"order", "timestamp"} & {*found, *search.named}:
        optional += ["timestamp", "order"]
    unused = [name for name in header if name.strip() not in found.values()]
    fitting = {
        role: _present(USUAL_NAMES[role], unused)
        for role in dict.fromkeys([*needed, *optional])
        if role not in found and role not in search.named
    }
    has_one_clock = any(len(fitting.get(role, [])) == 1 for role in ("order", "timestamp"))
    for role, names in fitting.items():
        is_essential = role in needed or (role != "item" and not has_one_clock)
        if len(names) > 1 and is_essential:
            raise InputError(
                f"{where} has {len(names)} columns that could give the {role}: {', '.join(map(repr, names))}. "
                f"Choose one, as in --set columns.{role}={names[0]}"
            )
    return {role: names[0] for role, names in fitting.items() if len(names) == 1}


def match_side_table(where: str, header: Sequence[str], roles: Roles) -> dict[str, str]:
    columns = {}
    for role, choice in roles.items():
        if not (found := _present(choice, header)):
            raise InputError(f"{where} has no column {_each(choice)[0]!r}. Its columns are: {', '.join(header)}.")
        columns[role] = found[0]
    return columns


def match_skills_table(where: str, header: Sequence[str], of_log: Mapping[str, str]) -> dict[str, str]:
    """Its item and skill columns have the names that the log's have, or ours, or the only usual ones."""
    columns = {}
    for role in ("item", "skill"):
        found = _present((of_log.get(role, str(PLAIN.columns[role])), str(PLAIN.columns[role])), header)[:1]
        found = found or _present(USUAL_NAMES[role], header)
        if len(found) != 1:
            raise InputError(
                f"{where} needs one column called {PLAIN.columns[role]!r}. Its columns are: {', '.join(header)}."
            )
        columns[role] = found[0]
    return columns


def _format(header: Sequence[str], example: Sequence[str], search: ColumnSearch) -> Format:
    by_name = {format.name: format for format in FORMATS}
    if search.format is not None:
        if search.format not in by_name:
            raise SettingsError(f"format: {search.format!r} is not known. {suggest(search.format, by_name)}")
        return by_name[search.format]
    first_values = dict.fromkeys(map(bare, header), "")
    first_values.update(zip(map(bare, header), example, strict=False))

    def fits(format: Format) -> bool:
        if not all(bare(name) in first_values for name in format.signature):
            return False
        if format.looks_like is None:
            return True
        column, pattern = format.looks_like
        return re.fullmatch(pattern, first_values.get(bare(column), "").strip()) is not None

    return next(filter(fits, FORMATS))


def skill_models(header: Sequence[str]) -> dict[str, str]:
    """The name of each skill model in a DataShop header, and its first column."""
    return {model: name for name in reversed(header) if (model := skill_model_of(name))}


def _skill_column(where: str, header: Sequence[str], chosen: str | None) -> str:
    """The model asked for; or the one called Default, or the only one that tells skills apart."""
    models = dict(reversed(skill_models(header).items()))
    by_key = {bare(column): column for column in models.values()}
    key = bare(f"KC ({chosen or 'Default'})")
    if key in by_key:
        return by_key[key]
    if chosen is not None:
        raise SettingsError(f"skill_model: {where} has no model {chosen!r}. {suggest(chosen, models)}")
    # DataShop adds these two to every data set.
    automatic = (bare("KC (Single-KC)"), bare("KC (Unique-step)"))
    authored = [column for key, column in by_key.items() if key not in automatic] or list(by_key.values())
    if len(authored) > 1:
        raise InputError(
            f"{where} has {len(models)} skill models and none is called Default. "
            f"Choose one with --set skill_model=NAME: {', '.join(models)}."
        )
    return authored[0] if authored else "KC (Default)"


def _lacks(where: str, header: Sequence[str], example: Sequence[str], format: Format, missing: Roles) -> InputError:
    if cause := _other_shape(header, example, missing):
        return InputError(f"{where} {cause}")

    def expected(role: str, choice: str | tuple[str, ...]) -> str:
        if format is PLAIN and choice == "order":
            return "the order ('order' or 'timestamp')"
        names = " or ".join(map(repr, _each(choice)))
        return f"{role.partition(':')[0]} ({names})" if names else role

    settable = [role for role in missing if ":" not in role]
    remedy = f"Name the right one, as in --set columns.{settable[0]}=NAME." if settable else "Check the name."
    if "order" in missing:
        remedy += f" If the rows are already in order, --set columns.order={ROW_NUMBER}."
    if "skill" in missing:
        remedy = f"{format.skill_advice}{remedy} Or give a table of item and skill, with --set side_tables.skills=FILE."
    shown = ", ".join(repr(name.strip()[:80]) for name in header[:_COLUMNS_SHOWN])
    return InputError(
        f"{where} ({format.name} format) has no column for "
        f"{', '.join(expected(*pair) for pair in missing.items())}. {remedy} Its columns are: {shown}."
    )


def _other_shape(header: Sequence[str], example: Sequence[str], missing: Roles) -> str | None:
    """What the file is, if it is not a table of responses with other names for its columns."""
    if any("\0" in name or "\ufffd" in name for name in header):
        return f"is not UTF-8 text. {ENCODING_ADVICE}"
    if "correct" not in missing:
        return None
    if sum(bool(re.search(r"\.\d+$", name)) for name in header) > len(header) / 2 or {"columns", "data"} <= {*header}:
        return "is JSON laid out by column, as pandas saves by default. Save it with orient='records'."
    scores = [value for value in example[1:] if re.fullmatch(r"\s*(|NA|[01]([.,]\d+)?)\s*", value)]
    if "skill" in missing and len(scores) >= max(4, 0.8 * (len(header) - 1)):
        return (
            "seems to be a wide table, with a column for each item. Give it one row for each response, with the "
            "student, item, outcome and order: pandas' melt and R's pivot_longer do that."
        )
    if "student" in missing and any(re.fullmatch(r"\s*-?[\d.]+\s*", name) for name in header):
        return (
            f"seems to have no header: its first row is {', '.join(header[:_COLUMNS_SHOWN])}. "
            "Add a line that names the columns, such as student_id, item_id, skill, correct, order."
        )
    return None
