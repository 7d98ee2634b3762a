"""Reading a run folder: its manifest, and the files that the manifest lists, each checked as it is opened."""

from __future__ import annotations

import os
import posixpath
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from kt_core.errors import DamagedFileError, RunFolderError
from kt_core.manifest import FORMAT_VERSION, PRODUCT, Manifest, StoredFile
from kt_core.schemas import is_repeating_text
from kt_core.storage import paths, version_1
from kt_core.storage.location import Location

MANIFEST = "manifest.json"
# Where commands write, until what they have written is whole. pandas and Spark pass over a name with a dot.
WORK = ".work"


@dataclass(frozen=True)
class RunFolder:
    root: Location

    @classmethod
    def of(cls, path: str) -> RunFolder:
        return cls(Location.of(path))

    def __str__(self) -> str:
        return str(self.root)

    def check_usable(self) -> Manifest | None:
        """The manifest of the run that is here, or None if nothing is. Anything else is refused."""
        if self.root.info().type == fs.FileType.File:
            raise RunFolderError(f"{self} is a file. Give --out a new or empty folder.")
        if (self.root / MANIFEST).exists():
            return self.read_manifest()
        names = (entry.base_name for entry in self.root.entries())
        if any(name not in (paths.LOCK, WORK, ".DS_Store") and not name.endswith(".partial") for name in names):
            raise RunFolderError(
                f"{self} holds files and is not a run, so it is left alone. Give --out a new or empty folder."
            )
        return None

    def read_manifest(self) -> Manifest:
        """That of an older format is migrated in memory, so reading a run never changes it."""
        location = self.root / MANIFEST
        if not location.exists():
            raise RunFolderError(f"{self} is not a run: it has no {MANIFEST}. Name the folder that was given to --out.")
        try:
            stored = location.read_json()
            if stored["product"] != PRODUCT:
                raise ValueError("another program's manifest")
            if stored["format_version"] > FORMAT_VERSION:
                raise RunFolderError(
                    f"{self} has format version {stored['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade kt-coldstart."
                )
            is_old = stored["format_version"] == 1
            return self._relinked(version_1.migrate(stored, self.root) if is_old else Manifest.model_validate(stored))
        except (ValueError, KeyError, TypeError):
            raise RunFolderError(
                f"{location} is damaged, or was not written by coldstart. Restore it, or use another folder."
            ) from None

    def _relinked(self, manifest: Manifest) -> Manifest:
        """If this run was moved together with its source or baseline, it names them where they are now."""
        settings = manifest.settings
        was_at = settings.get("out") or str(self)
        for name in ("models_from", "baseline"):
            if settings.get(name) and was_at != str(self):
                way = posixpath.relpath(settings[name], was_at)
                moved = self.root.at(posixpath.normpath(posixpath.join(self.root.path, way)))
                with suppress(OSError, ValueError, KeyError, TypeError):
                    if (moved / MANIFEST).read_json()["stages"]["prepare"]["id"] in manifest.depends_on:
                        settings[name], settings["out"] = str(moved), str(self)
        return manifest

    def read_finished(self) -> Manifest:
        manifest = self.read_manifest()
        if not manifest.finished:
            raise RunFolderError(f"{self} is not finished. Run its command again, and it will resume.")
        return manifest

    def trials(self) -> list[RunFolder]:
        """The runs inside this one, whether or not its manifest lists them yet. Each name ends in a digest."""
        entries = (self.root / paths.TRIALS).entries()
        return [RunFolder(self.root.at(one.path)) for one in entries if re.search(r"\.[0-9a-f]{16}$", one.base_name)]

    def locate(self, file: StoredFile) -> Location:
        """Where a listed file is now. Raises if it is not there, or not of its listed size."""
        places = [self.root / file.path]
        if file.waiting_in is not None:
            places.insert(0, self.root / file.waiting_in / file.path)
        for place in places:
            info = place.info()
            if not info.is_file:
                continue
            if info.size != file.size:
                raise self.damaged(file, f"it has {info.size:,} bytes, and is not as it was written")
            return place
        raise self.damaged(file, "no such file")

    def read_bytes(self, file: StoredFile) -> bytes:
        return bytes(self._checked_content(file))

    def _checked_content(self, file: StoredFile) -> pa.Buffer:
        content = self.locate(file).read_buffer()
        if file.checksum not in (None, zlib.crc32(content)):
            raise self.damaged(file, "its content is not what was written")
        return content

    def read_block(self, file: StoredFile, columns: Sequence[str] | None = None) -> pa.Table:
        """A file of student rows, on one core, with the text that repeats as dictionaries."""
        return pa.concat_tables(self.read_groups(file, columns)).combine_chunks()

    def read_groups(self, file: StoredFile, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """The same, a row group at a time."""
        location = self.locate(file)
        with self.explaining(file), location.filesystem.open_input_file(location.path) as stream:
            footer = pq.read_metadata(stream)
            repeating = [field.name for field in footer.schema.to_arrow_schema() if is_repeating_text(field)]
            opened = pq.ParquetFile(
                stream, metadata=footer, read_dictionary=repeating, pre_buffer=not location.is_local
            )
            for group in range(footer.num_row_groups):
                yield opened.read_row_group(group, columns, use_threads=False).combine_chunks()

    def read_table(self, file: StoredFile, **options: Any) -> pa.Table:
        with self.explaining(file):
            if file.checksum is None:
                return self.locate(file).read_table(**options)
            return pq.read_table(pa.BufferReader(self._checked_content(file)), **options)

    def check(self, files: Iterable[StoredFile]) -> None:
        """Raises at the first of these files that is missing or damaged."""

        def check_one(file: StoredFile) -> None:
            if file.checksum is None:
                self.locate(file)
            else:
                self._checked_content(file)

        self.root.for_each(check_one, files)

    def is_whole(self, files: Iterable[StoredFile]) -> bool:
        try:
            self.check(files)
        except DamagedFileError:
            return False
        return True

    @contextmanager
    def explaining(self, file: StoredFile) -> Iterator[None]:
        """Turns a library's failure to parse this file into a message."""
        try:
            yield
        except (OSError, pa.ArrowInvalid) as error:
            raise self.damaged(file, str(error)) from None

    def damaged(self, file: StoredFile, reason: str) -> DamagedFileError:
        return DamagedFileError(
            f"{self.root / file.path} is missing or damaged ({reason}). "
            "Restore it, or repeat the `coldstart run` command that made this run, which rebuilds what is damaged."
        )


def is_run(folder: Location) -> bool:
    try:
        return bool((folder / MANIFEST).read_json()["product"] == PRODUCT)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def require_writable(folder: Location) -> None:
    probe = folder / f".{uuid.uuid4().hex}.partial"
    try:
        probe.write_bytes(b"")
        probe.remove()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise RunFolderError(f"Cannot write to {folder}: {reason}. Name another place with --out.") from None


def new_file(path: str, overwrite: bool) -> Location:
    """Where a command may write its one output file."""
    target = Location.of(path)
    if target.exists() and not (overwrite and target.info().is_file):
        raise RunFolderError(f"{target} exists. Pass --overwrite to replace a file, or choose another --out.")
    return target
