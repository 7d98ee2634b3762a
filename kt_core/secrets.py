"""Keeping credentials out of everything that is stored or shown."""

import re
from typing import Any

HIDDEN = "***"
_SECRET_WORD = r"secret|passw|pwd|token|credential|signature|(?:api|access|account|private)[._-]?key"
_USER_INFO = re.compile(r"(?<=://)[^\s/:@]*:[^\s@]*@|(?<=://)[^\s/:@]+@(?![^\s/]*\.core\.windows\.net)")
_ASSIGNMENT = re.compile(rf"(?i)((?:{_SECRET_WORD}|[?&]sig)[\w.-]*=)[^\s&;'\"]+")


def redact(value: Any) -> Any:
    """Text, or settings of any depth, without the credentials in its URIs or under telling names."""
    if isinstance(value, str):
        return _ASSIGNMENT.sub(rf"\1{HIDDEN}", _USER_INFO.sub(f"{HIDDEN}@", value))
    if isinstance(value, dict):
        return {
            key: HIDDEN if isinstance(inner, str) and re.search(_SECRET_WORD, key, re.I) else redact(inner)
            for key, inner in value.items()
        }
    return [redact(inner) for inner in value] if isinstance(value, list) else value
