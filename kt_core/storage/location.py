"""A file or folder, on the local disk or behind a URI."""

from __future__ import annotations

import json
import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from kt_core.errors import SettingsError
from kt_core.secrets import redact

if TYPE_CHECKING:
    import pandas as pd


def is_uri(text: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", text) is not None


@dataclass(frozen=True)
class Location:
    filesystem: fs.FileSystem
    path: str
    # What stands before `path` in a URI: never credentials, so it is safe to show. Empty for local files.
    prefix: str = ""

    @classmethod
    def of(cls, text: str) -> Location:
        if not is_uri(text):
            return cls(fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(text)))
        try:
            filesystem, path = fs.FileSystem.from_uri(re.sub(r"^s3a:", "s3:", text))
        except (pa.ArrowException, OSError) as error:
            raise SettingsError(redact(f"Cannot use {text}: {error}. Check the URI.")) from None
        if isinstance(filesystem, fs.LocalFileSystem):
            return cls(filesystem, os.path.normpath(path))
        uri = urlsplit(text)
        host = uri.netloc.rpartition("@")[2] if path.startswith("/") else ""
        return cls(filesystem, path.rstrip("/"), f"{uri.scheme}://{host}")

    def __str__(self) -> str:
        return self.prefix + self.path

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __truediv__(self, name: str) -> Location:
        return self.at(posixpath.join(self.path, name))

    def at(self, path: str) -> Location:
        return Location(self.filesystem, path, self.prefix)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return self.at(posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return not self.prefix

    def info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return bool(self.info().type != fs.FileType.NotFound)

    def entries(self, recursive: bool = False) -> list[fs.FileInfo]:
        selector = fs.FileSelector(self.path, recursive=recursive, allow_not_found=True)
        return sorted(self.filesystem.get_file_info(selector), key=lambda entry: entry.path)

    def resolved(self) -> str:
        """The same text for two names of one place, such as a folder and a link to it."""
        return os.path.realpath(self.path) if self.is_local else str(self)

    def move_to(self, target: Location) -> None:
        if self.is_local:
            self.filesystem.create_dir(target.parent.path)
        self.filesystem.move(self.path, target.path)

    def remove(self) -> None:
        kind = self.info().type
        if kind == fs.FileType.Directory:
            self.filesystem.delete_dir(self.path)
        elif kind == fs.FileType.File:
            self.filesystem.delete_file(self.path)

    @contextmanager
    def writing(self) -> Iterator[pa.NativeFile]:
        """A stream whose bytes appear under this name all at once, and only if the block ends well."""
        # Readers of a Parquet folder pass over names that start with a dot.
        partial = self.parent / f".{self.name}.{uuid.uuid4().hex}.partial"
        if self.is_local:
            self.filesystem.create_dir(self.parent.path)
        try:
            with self.filesystem.open_output_stream(partial.path, compression=None) as stream:
                yield stream
            self.filesystem.move(partial.path, self.path)
        except BaseException:
            partial.remove()
            raise

    def read_bytes(self) -> bytes:
        with self.filesystem.open_input_stream(self.path, compression=None) as stream:
            return bytes(stream.read())

    def write_bytes(self, content: bytes) -> None:
        with self.writing() as stream:
            stream.write(content)

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode())

    def read_json(self) -> Any:
        return json.loads(self.read_bytes())

    def write_json(self, value: Any) -> None:
        self.write_text(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")

    def read_table(self, **options: Any) -> pa.Table:
        return pq.read_table(self.path, filesystem=self.filesystem, partitioning=None, **options)

    def write_table(self, table: pa.Table) -> None:
        with self.writing() as stream:
            pq.write_table(table, stream)


def table_of(frame: pd.DataFrame, schema: pa.Schema) -> pa.Table:
    """The frame must have exactly the schema's columns. NaN becomes null."""
    table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    in_order = [*schema.names, *(name for name in table.column_names if name not in schema.names)]
    return table.select(in_order).cast(schema)
