"""How two sets of settings differ, in words."""

import json
from typing import Any


def differences(old: Any, new: Any, path: str = "") -> list[str]:
    """One sentence for each value that differs, such as "seed was 0 and is now 1"."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new) == 1:
        return differences(old[0], new[0], path)
    if isinstance(old, dict) and isinstance(new, dict):
        keys = dict.fromkeys([*old, *new])
        return [line for key in keys for line in differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))]
    return [] if old == new else [f"{path} was {_brief(old)} and is now {_brief(new)}"]


def _brief(value: Any) -> str:
    if value is None:
        return "unset"
    return "set" if isinstance(value, dict) else json.dumps(value)
