"""Telling whether another machine sees the driver's files, or has a disk of its own behind the same paths."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable
from typing import NamedTuple

from kt_core.errors import SetupError


class Landmark(NamedTuple):
    """A local file that the driver sees."""

    path: str
    size: int
    stands_for: str  # The log or folder that the user named.


def first_unseen(landmarks: Iterable[Landmark], whose: str) -> SetupError | None:
    """For the other machine to call. `whose` is Spark's or Ray's. A log may have grown meanwhile."""
    for path, size, stands_for in landmarks:
        if not os.path.isfile(path) or os.path.getsize(path) < size:
            return SetupError(
                f"{stands_for} is on the driver's own disk: {whose} host {socket.gethostname()} does not see it. "
                "Use storage that every machine shares, such as s3://bucket/folder or a network mount."
            )
    return None
