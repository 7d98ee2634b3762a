"""One command at a time in a run folder. The lock of a command that died blocks nobody."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from filelock import FileLock, Timeout

from kt_core.errors import RunFolderError
from kt_core.storage.location import Location
from kt_core.storage.paths import LOCK

LEASE_SECONDS = 120.0
_SETTLE_SECONDS = 1.0


def locked(folder: Location) -> AbstractContextManager[None]:
    return _system_lock(folder) if folder.is_local else _lease(folder)


def _in_use(folder: Location, more: str = "") -> RunFolderError:
    return RunFolderError(f"{folder} is in use by another run. Wait for it, or choose another --out.{more}")


@contextmanager
def _system_lock(folder: Location) -> Iterator[None]:
    """The operating system releases this lock when its process ends, however that happens."""
    lock = FileLock((folder / LOCK).path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise _in_use(folder) from None
    except OSError as error:
        raise RunFolderError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _lease(folder: Location) -> Iterator[None]:
    """Object stores have no locks, so the holder keeps rewriting a file, and an old file means nothing."""
    lease, owner = folder / LOCK, uuid.uuid4().hex
    held = lease.info()
    if held.is_file and time.time() - held.mtime.timestamp() < LEASE_SECONDS:
        raise _in_use(folder, f" If that run has died, its lock lapses within {LEASE_SECONDS:.0f} seconds.")
    lease.write_text(owner)
    time.sleep(_SETTLE_SECONDS)  # Of two that started together, the later writer stays.
    if lease.read_bytes().decode() != owner:
        raise _in_use(folder)
    finished = threading.Event()

    def renew() -> None:
        while not finished.wait(LEASE_SECONDS / 6):
            with suppress(OSError):  # There are five more tries before the lease lapses.
                lease.write_text(owner)

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        finished.set()
        renewer.join()
        lease.remove()
