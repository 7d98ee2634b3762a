"""Which files a LOG names, and whether they have changed."""

from __future__ import annotations

import glob
import hashlib
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import unquote

from pyarrow import fs

from kt_core.errors import InputError
from kt_core.storage import Location

_DATA_FILE = re.compile(r"(?i)^[^_][^.]*$|\.(csv|tsv|tab|txt|json|jsonl|ndjson|parquet|pq|gz|bz2|zst|xlsx?|zip)$")
_COMPRESSED = (".gz", ".bz2", ".zst", ".lz4", ".parquet", ".pq")


@dataclass(frozen=True, slots=True)
class LogFile:
    location: Location
    size: int
    modified: int
    # The `name=value` folders above the file, which Spark and Hive use in place of columns.
    partition: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, root: Location, info: fs.FileInfo) -> LogFile:
        folders = info.path[len(root.path) :].split("/")[:-1]
        pairs = (unquote(folder).partition("=") for folder in folders if "=" in folder)
        partition = tuple((name, value.replace("__HIVE_DEFAULT_PARTITION__", "")) for name, _, value in pairs)
        return cls(root.at(info.path), info.size, info.mtime_ns or 0, partition)

    @property
    def is_compressed(self) -> bool:
        return self.location.path.endswith(_COMPRESSED)

    @property
    def rough_rows(self) -> int:
        """Good enough to size partitions."""
        return 1 + self.size // (6 if self.is_compressed else 35)


class Listing(NamedTuple):
    files: list[LogFile]
    skipped: list[str]  # Files in a folder that are not data, by their names.


def list_files(logs: list[str], run_folder: Location | None = None) -> Listing:
    """The files of these logs, each once, in order of path, with numbers in paths compared as numbers."""
    found: dict[str, LogFile] = {}
    skipped: list[str] = []
    own_output = f"{run_folder}/" if run_folder else "\0"
    for log in logs:
        listing = _list_one(log)
        files = [file for file in listing.files if not str(file.location).startswith(own_output)]
        if not files:
            raise InputError(f"{log} holds no data files. Name a CSV, TSV, JSON or Parquet file, or its folder.")
        found |= {str(file.location): file for file in files}
        skipped += [path for path in listing.skipped if not path.startswith(own_output)]
    return Listing([found[path] for path in sorted(found, key=_natural)], skipped)


def _natural(path: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(24), path), path


def _list_one(log: str) -> Listing:
    location = Location.of(log)
    try:
        matches = [location.info()] if location.exists() else _glob(location)
        if not matches:
            raise InputError(f"No such file or folder: {location}. Check the path, or the pattern.")
        listing = Listing([], [])
        for match in matches:
            if match.is_file:
                listing.files.append(LogFile.of(location.at(match.path), match))
            else:
                _add_folder(location.at(match.path), listing)
    except OSError as error:
        raise InputError(f"Cannot list {location}: {error}. Check the path and your access to it.") from None
    return listing


def _glob(pattern: Location) -> list[fs.FileInfo]:
    if not glob.has_magic(pattern.path):
        return []
    if pattern.is_local:
        return list(pattern.filesystem.get_file_info(glob.glob(pattern.path, recursive=True)))
    root = pattern.at(re.split(r"[*?\[]", pattern.path)[0].rpartition("/")[0])
    return [
        entry
        for entry in root.entries(recursive=True)
        if fnmatchcase(entry.path, pattern.path)
        and ("**" in pattern.path or entry.path.count("/") == pattern.path.count("/"))
    ]


def _add_folder(folder: Location, listing: Listing) -> None:
    for entry in folder.entries(recursive=True):
        *parents, name = entry.path[len(folder.path) + 1 :].split("/")
        if "_delta_log" in parents:
            raise InputError(
                f"{folder} is a Delta table, whose files include deleted rows. Read it as table:NAME instead."
            )
        hidden = any(part.startswith((".", "_temporary", "__MACOSX")) for part in (*parents, name))
        if not entry.is_file or hidden or re.match(r"_(SUCCESS|metadata|common_metadata|started|committed)", name):
            continue
        if _DATA_FILE.search(name):
            listing.files.append(LogFile.of(folder, entry))
        else:
            listing.skipped.append(str(folder.at(entry.path)))


def fingerprint(files: list[LogFile]) -> str:
    """Local files by their content, so that a copy is the same log. Objects by size and time of upload."""
    digest = hashlib.sha256()
    for file in files:
        digest.update(repr((file.location.name, file.partition, file.size)).encode())
        if not file.location.is_local:
            digest.update(repr((str(file.location), file.modified)).encode())
            continue
        try:
            with open(file.location.path, "rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        except OSError as error:
            raise InputError(f"Cannot read {file.location}: {error.strerror}. Check its permissions.") from None
    return digest.hexdigest()
