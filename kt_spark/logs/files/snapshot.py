"""Whether a log's files have changed: since an earlier command, or while they were being read."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from kt_core.errors import InputError
from kt_spark.logs.files.listing import LogFile

# Up to this size and this many files, the driver reads a local log whole, so that a copy of it is known as the same.
MOST_BYTES_HASHED, _MOST_FILES_HASHED = 256 << 20, 1000
_BYTES_PER_READ = 1 << 20
# Of a larger log, only the newest files may grow while they are read. What they had is checked by its last bytes.
_FILES_THAT_MAY_GROW, _BYTES_AT_THE_END = 100, 1 << 16


def fingerprint(files: list[LogFile]) -> str:
    """Of a small local log's content, as far as the listed sizes. Of any other's paths, sizes and times of change."""
    digest, is_small = hashlib.sha256(), _is_small(files)
    for file in files:
        digest.update(repr((file.location.name, file.partition, file.size)).encode())
        if is_small and file.location.is_local:
            _add_content(digest, file, 0)
        else:
            digest.update(repr((str(file.location), file.modified)).encode())
    return digest.hexdigest()


def _is_small(files: list[LogFile]) -> bool:
    return len(files) <= _MOST_FILES_HASHED and sum(file.size for file in files) <= MOST_BYTES_HASHED


def _add_content(digest: hashlib._Hash, file: LogFile, first: int) -> None:
    try:
        with open(file.location.path, "rb") as stream:
            stream.seek(first)
            for start in range(first, file.size, _BYTES_PER_READ):
                digest.update(stream.read(min(_BYTES_PER_READ, file.size - start)))
    except OSError as error:
        raise InputError(f"Cannot read {file.location}: {error.strerror}. Check its permissions.") from None


def _ending(file: LogFile) -> str:
    digest = hashlib.sha256()
    _add_content(digest, file, max(0, file.size - _BYTES_AT_THE_END))
    return digest.hexdigest()


@dataclass(frozen=True)
class Snapshot:
    """Files as they were before they were read."""

    files: list[LogFile]
    fingerprint: str
    endings: dict[str, str]  # For a large log: a digest of the last bytes of each file that may grow, by path.

    @classmethod
    def of(cls, files: list[LogFile]) -> Snapshot:
        local = [] if _is_small(files) else [file for file in files if file.location.is_local]
        newest = sorted(local, key=lambda file: file.modified)[-_FILES_THAT_MAY_GROW:]
        return cls(files, fingerprint(files), {file.location.path: _ending(file) for file in newest})

    def confirmed_fingerprint(self) -> str | None:
        """For after the reading. None if rows were appended meanwhile, since some of those may have been read.

        After any other change, what was read may be a mixture of two versions, so that raises.
        """
        changed, now = self._changed()
        if not changed:
            return self.fingerprint
        have_grown = all(
            file.location.is_local and file.location.path in now and now[file.location.path].size > file.size
            for file in changed
        )
        if have_grown and self._still_hold_what_they_had(changed):
            return None
        raise changed_while_read(changed[0])

    def _still_hold_what_they_had(self, grown: list[LogFile]) -> bool:
        if _is_small(self.files):
            return fingerprint(self.files) == self.fingerprint
        return all(_ending(file) == self.endings.get(file.location.path) for file in grown)

    def confirm_unchanged(self) -> None:
        if changed := self._changed()[0]:
            raise changed_while_read(changed[0])

    def _changed(self) -> tuple[list[LogFile], dict[str, LogFile]]:
        """The files that have changed, and all of them as they are now, by path."""
        folders = {file.location.parent.path: file.location.parent for file in self.files}
        listed = {file.location.path for file in self.files}
        now = {
            entry.path: LogFile.of(folder, entry)
            for folder in folders.values()
            for entry in folder.entries()
            if entry.path in listed
        }
        return [file for file in self.files if not file.is_same_as(now.get(file.location.path))], now


def changed_while_read(file: LogFile) -> InputError:
    return InputError(
        f"{file.location} changed while it was being read, or is not the same on every machine. "
        "Run the command again once it is complete."
    )
