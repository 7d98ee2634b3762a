"""Settings from a config file, flags and `--set`, in rising order of precedence."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from kt_core.errors import SettingsError, suggest
from kt_core.secrets import HIDDEN, redact
from kt_core.settings import Settings, overlay

Raw = dict[str, Any]


class _TextLoader(yaml.SafeLoader):
    """Every scalar but null stays text, for its setting to read: to YAML, `007` is 7 and `no` is false."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for i, key in enumerate(keys):
            if key in keys[:i]:
                raise yaml.MarkedYAMLError(problem=f"{key} is set twice", problem_mark=node.value[i][0].start_mark)
        return super().construct_mapping(node, deep)


def gather(logs: Iterable[str] = (), config: str | None = None, assignments: Iterable[str] = (), **flags: Any) -> Raw:
    """Everything that the user has said, not yet checked. A flag that is None was not given."""
    raw = _read_config(config) if config else {}
    given: Raw = {}
    for log in logs:
        named = re.fullmatch(r"([^=/\\:*?]+)=(.+)", log, re.DOTALL)
        if named and not os.path.exists(log):
            given.setdefault("systems", {}).setdefault(named[1], {"logs": []})["logs"].append(named[2])
        else:
            given.setdefault("logs", []).append(log)
    if given:  # Logs on the command line take the place of those in the file.
        raw = without_logs(raw)
    raw = overlay(overlay(raw, given), {name: value for name, value in flags.items() if value is not None})
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise SettingsError(f"--set {assignment}: write it as KEY=VALUE, such as --set folds=3.")
        is_structure = text.startswith(("[", "{")) or text == "null"
        raw = overlay(raw, nested(key, _parse(text, f"--set {key}") if is_structure else text))
    return raw


def without_logs(raw: Raw) -> Raw:
    systems = raw.get("systems")
    if isinstance(systems, dict):
        raw = raw | {
            "systems": {name: own | {"logs": []} if isinstance(own, dict) else own for name, own in systems.items()}
        }
    return raw | {"logs": []}


def nested(key: str, value: Any) -> Raw:
    """{"a": {"b": value}} from "a.b". A model named `package.module:Class` keeps its own dots."""
    module, colon, rest = key.strip().rpartition(":")
    first, *others = rest.split(".")
    for part in reversed(others):
        value = {part: value}
    return {module + colon + first: value}


def _parse(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise SettingsError(f"{where}{line} is not valid YAML: {getattr(error, 'problem', error)}.") from None


def _read_config(path: str) -> Raw:
    try:
        raw = _parse(Path(path).read_bytes(), path) or {}
    except OSError as error:
        raise SettingsError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if not isinstance(raw, dict):
        raise SettingsError(f"{path} must hold settings as `name: value` lines.")
    return raw


def settle(raw: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> Settings:
    """Checked settings: `raw` laid over those that a run has `stored`. A model's name is a section of its own."""
    said = {key: value for key, value in raw.items() if key in Settings.model_fields}
    sections = {str(key): value for key, value in raw.items() if key not in Settings.model_fields}
    settings = _validated(overlay(_usable(stored or {}), said))
    if not sections:
        return settings
    from coldstart.configuration.catalog import known_models

    models = {*known_models(), *(settings.models or []), *settings.model_settings}
    for key, value in sections.items():
        if key not in models and not (isinstance(value, dict) and "model" in value):
            raise SettingsError(f"{key} is not a setting. {suggest(key, [*Settings.model_fields, *sorted(models)])}")
    return _validated(overlay(overlay(_usable(stored or {}), said), {"model_settings": sections}))


def _validated(raw: Raw) -> Settings:
    try:
        return Settings.model_validate(raw)
    except ValidationError as error:
        # One value can fail each branch of a union; its first failure is enough.
        problems = {str(detail["input"]) + str(detail["loc"][:1]): detail for detail in reversed(error.errors())}
        raise SettingsError("\n".join(map(_explain, reversed(problems.values())))) from None


def _explain(detail: ErrorDetails) -> str:
    path = [str(part) for part in detail["loc"] if "[" not in str(part)]
    if detail["type"] == "extra_forbidden":
        return f"{'.'.join(path)} is not a setting. {suggest(path[-1], _section(path[:-1]).model_fields)}"
    return f"{'.'.join(path)}: {detail['msg'].removeprefix('Value error, ')} (given: {detail['input']!r})."


def _section(path: list[str]) -> type[BaseModel]:
    section: type[BaseModel] = Settings
    for part in path:
        if part in section.model_fields:
            annotation: Any = section.model_fields[part].annotation
            inner = (kind for kind in (annotation, *get_args(annotation)) if hasattr(kind, "model_fields"))
            section = next(inner, section)
    return section


def for_manifest(settings: Settings) -> Raw:
    """All settings, defaults too; but of a system only its own, so that it goes on inheriting the rest."""
    systems = {name: own.model_dump(mode="json", exclude_unset=True) for name, own in settings.systems.items()}
    return dict(redact(settings.model_dump(mode="json") | {"systems": systems}))


def _usable(stored: Any) -> Any:
    """Stored settings without what was hidden from them. Credentials then come from the environment."""
    if isinstance(stored, Mapping):
        return {key: _usable(value) for key, value in stored.items() if value != HIDDEN}
    return stored.replace(f"{HIDDEN}@", "") if isinstance(stored, str) else stored
