"""A folder for things that are slow to make and safe to lose."""

import os
from pathlib import Path


def cache_folder() -> Path | None:
    """None if the user has nowhere to write."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "coldstart")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None
