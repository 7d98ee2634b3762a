"""What this machine offers a run: its cores, and a folder for things that are slow to make and safe to lose."""

import math
import os
from contextlib import suppress
from pathlib import Path

_CONTROL_GROUPS = Path("/sys/fs/cgroup")


def cores(control_groups: Path = _CONTROL_GROUPS) -> int:
    """Those that this process may run on, and no more than a container's CPU quota pays for."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Version 2 of Linux's control groups has the quota and its period in one file, and version 1 in two.
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = " ".join((control_groups / name).read_text() for name in names).split()
            if quota.isdigit():  # With no limit it is "max" or -1.
                return min(allowed, math.ceil(int(quota) / int(period)))
    return allowed


def cache_folder() -> Path | None:
    """None if the user has nowhere to write."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "coldstart")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None
