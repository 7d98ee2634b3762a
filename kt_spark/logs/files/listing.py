"""Which files a LOG names."""

from __future__ import annotations

import glob
import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import compress
from typing import NamedTuple
from urllib.parse import unquote

from pyarrow import fs

from kt_core.errors import InputError
from kt_core.storage import paths
from kt_core.storage.location import Location
from kt_core.storage.run_folder import MANIFEST, is_run

_DATA_FILE = re.compile(
    r"(?i)^[^_][^.]*$|^tracking\.log|\.(csv|tsv|tab|txt|json|jsonl|ndjson|parquet|pq|feather|arrow"
    r"|gz|bz2|xz|zst|xls[xm]?|ods|zip)$"
)
# What Spark, Hadoop, EMR and Excel leave beside the data.
_MARKER = re.compile(r"^_(SUCCESS|metadata|common_metadata|started|committed)|_\$folder\$$|^~\$")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".parquet", ".pq", ".feather", ".xlsx")

Partition = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class LogFile:
    """A file; or one table inside it, if it is an archive or a workbook."""

    location: Location
    size: int
    modified: int  # Any number that changes when the file does.
    # The `name=value` folders above the file, which Spark and Hive use in place of columns.
    partition: Partition = ()
    member: str | None = None  # Its path inside a zip archive.
    unpacked_size: int | None = None  # Of that member.
    sheet: str | None = None

    @classmethod
    def of(cls, root: Location, info: fs.FileInfo) -> LogFile:
        # A program can set a file's time of modification back, but not its time of change.
        modified = os.stat(info.path).st_ctime_ns if root.is_local else info.mtime_ns or 0
        return cls(root.at(info.path), info.size, modified, partition_of(info.path[len(root.path) :]))

    def __str__(self) -> str:
        return self.path if self.sheet is None else f"{self.path}, sheet {self.sheet!r}"

    def __hash__(self) -> int:
        return hash(str(self))

    @property
    def path(self) -> str:
        return str(self.location) if self.member is None else f"{self.location}/{self.member}"

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def stored_file(self) -> LogFile:
        return LogFile(self.location, self.size, self.modified)

    def is_same_as(self, other: LogFile | None) -> bool:
        return other is not None and (other.size, other.modified) == (self.size, self.modified)

    @property
    def can_be_cut(self) -> bool:
        """Whether its bytes on disk are its text, so that tasks can each read a part of them."""
        return self.member is None and self.sheet is None and not self.name.lower().endswith(_COMPRESSED)

    @property
    def rough_rows(self) -> int:
        """Good enough to size partitions."""
        size = self.size if self.unpacked_size is None else self.unpacked_size
        bytes_per_row = 6 if self.name.lower().endswith(_COMPRESSED) else 35
        return 1 + size // bytes_per_row


def partition_of(path: str) -> Partition:
    pairs = (unquote(folder).partition("=") for folder in path.split("/")[:-1] if "=" in folder)
    return tuple((name, value.replace("__HIVE_DEFAULT_PARTITION__", "")) for name, _, value in pairs)


def is_clutter(path: str) -> bool:
    """For a path inside a folder or archive: whether it is hidden, or a program's marker."""
    parts = path.split("/")
    is_hidden = any(part.startswith((".", "_temporary", "__MACOSX")) and part != "." for part in parts)
    return is_hidden or _MARKER.search(parts[-1]) is not None


def is_data(name: str) -> bool:
    return _DATA_FILE.search(name) is not None


class Listing(NamedTuple):
    files: list[LogFile]
    skipped: list[str]  # Files in a folder that are not data, by their names.


def list_files(logs: list[str], run_folder: Location | None = None) -> Listing:
    """The files of these logs, each once, in order of path, with numbers in paths compared as numbers."""
    found: dict[str, LogFile] = {}
    skipped: list[str] = []
    own_output = (f"{run_folder.resolved()}/",) if run_folder else ()
    for log in logs:
        listing = _list_one(log)
        folders = {file.location.parent.path: file.location.parent for file in listing.files}
        own_folders = {path for path, folder in folders.items() if f"{folder.resolved()}/".startswith(own_output)}
        files = [file for file in listing.files if file.location.parent.path not in own_folders]
        if not files:
            others = f", only others such as {listing.skipped[0]}" if listing.skipped else ""
            raise InputError(f"{log} holds no data files{others}. Name a CSV, JSON or Parquet file, or its folder.")
        found |= {str(file.location): file for file in files}
        skipped += [path for path in listing.skipped if not path.startswith(f"{run_folder}/")]
    return Listing(in_natural_order(list(found.values())), skipped)


def in_natural_order(files: list[LogFile]) -> list[LogFile]:
    return sorted(files, key=lambda file: (re.sub(r"\d+", lambda digits: digits[0].zfill(24), file.path), file.path))


def _list_one(log: str) -> Listing:
    location = Location.of(log)
    try:
        matches = [location.info()] if location.exists() else _glob(location)
        if not matches:
            raise InputError(f"No such file or folder: {location}. Check the path, or the pattern.")
        listing = Listing([], [])
        for match in _outside_runs(location, matches):
            if match.type == fs.FileType.NotFound:
                raise _dangling(match.path)
            if not match.is_file:
                _add_folder(location.at(match.path), listing)
            elif match.path == location.path or not _MARKER.search(match.base_name):
                listing.files.append(LogFile.of(location.at(match.path), match))
    except OSError as error:
        raise InputError(f"Cannot list {location}: {error}. Check the path and your access to it.") from None
    return listing


def _before_wildcards(pattern: str) -> str:
    return re.split(r"[*?\[]", pattern)[0]


def _glob(pattern: Location) -> list[fs.FileInfo]:
    if not glob.has_magic(pattern.path):
        return []
    if pattern.is_local:
        return list(pattern.filesystem.get_file_info(glob.glob(pattern.path, recursive=True)))
    root = pattern.at(_before_wildcards(pattern.path).rpartition("/")[0])
    return [
        entry
        for entry in root.entries(recursive=True)
        if fnmatchcase(entry.path, pattern.path)
        and ("**" in pattern.path or entry.path.count("/") == pattern.path.count("/"))
    ]


def _outside_runs(pattern: Location, matches: list[fs.FileInfo]) -> list[fs.FileInfo]:
    """What a pattern matches, but for what lies in any run folder that only its wildcards led into."""
    if not glob.has_magic(pattern.path) or pattern.exists():
        return matches
    fixed = len(_before_wildcards(pattern.path))
    inner = (match.path if match.is_file else f"{match.path}/" for match in matches)
    folders = list({path[:end] for path in inner for end in range(fixed + 1, len(path)) if path[end] == "/"})
    runs = tuple(f"{folder}/" for folder in compress(folders, pattern.for_each(is_run, map(pattern.at, folders))))
    # A pattern that names a run's table, such as runs/*/responses, means it.
    return [match for match in matches if not f"{match.path}/".startswith(runs)] or matches


def _without_results(folder: Location, entries: list[fs.FileInfo]) -> list[fs.FileInfo]:
    """People keep their runs beside their logs. Neither those nor their history are a log."""
    holding = {
        name: [folder.at(one.path).parent for one in entries if one.base_name == name]
        for name in (MANIFEST, paths.HISTORY_PAGE)
    }
    runs = tuple(f"{own.path}/" for own in holding[MANIFEST] if is_run(own))
    tables = {
        (own / name).path for own in holding[paths.HISTORY_PAGE] for name in (paths.HISTORY_PAGE, paths.HISTORY_TABLE)
    }
    return [entry for entry in entries if not entry.path.startswith(runs) and entry.path not in tables]


def _dangling(path: str) -> InputError:
    return InputError(f"{path} is a link that leads nowhere, so part of the log may be missing. Mend it, or remove it.")


def _refuse_dangling_links(folder: Location, entries: list[fs.FileInfo]) -> None:
    """Arrow's listing leaves them out without a word."""
    listed = {entry.path for entry in entries}
    for inner in [folder.path, *(entry.path for entry in entries if not entry.is_file)]:
        for path in {f"{inner}/{name}" for name in os.listdir(inner)} - listed:
            is_wanted = is_data(os.path.basename(path)) and not is_clutter(path[len(folder.path) + 1 :])
            if is_wanted and os.path.islink(path) and not os.path.exists(path):
                raise _dangling(path)


def _add_folder(folder: Location, listing: Listing) -> None:
    entries = _without_results(folder, folder.entries(recursive=True))
    if folder.is_local:
        _refuse_dangling_links(folder, entries)
    for entry in entries:
        path = entry.path[len(folder.path) + 1 :]
        if "_delta_log" in path.split("/")[:-1]:
            raise InputError(
                f"{folder} is a Delta table, whose files include deleted rows. Read it as table:NAME instead."
            )
        if not entry.is_file or is_clutter(path):
            continue
        if is_data(entry.base_name):
            listing.files.append(LogFile.of(folder, entry))
        else:
            listing.skipped.append(str(folder.at(entry.path)))
