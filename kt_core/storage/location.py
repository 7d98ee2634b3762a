"""A file or folder, on the local disk or behind a URI."""

from __future__ import annotations

import json
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from kt_core.storage import uris

if TYPE_CHECKING:
    import pandas as pd


# In these an object appears all at once when its upload ends, and some cannot rename one.
_OBJECT_STORES = ("s3", "gcs", "abfs")
_REQUESTS_AT_ONCE = 32
_BYTES_PER_WRITE = 16 << 20


@dataclass(frozen=True)
class Location:
    filesystem: fs.FileSystem
    path: str
    # What stands before `path` in a URI: never credentials, so it is safe to show. Empty for local files.
    prefix: str = ""

    @classmethod
    def of(cls, text: str) -> Location:
        return cls(*uris.resolve(text))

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

    @property
    def _is_object(self) -> bool:
        return self.filesystem.type_name in _OBJECT_STORES

    def for_each[Item, Made](self, use: Callable[[Item], Made], items: Iterable[Item]) -> list[Made]:
        """For many small requests to this storage. Remote ones mostly wait, so they are made side by side."""
        if self.is_local:
            return list(map(use, items))
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            return list(threads.map(use, items))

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
        if self._is_object:
            self.filesystem.copy_file(self.path, target.path)
            self.filesystem.delete_file(self.path)
        else:
            self.filesystem.create_dir(target.parent.path)
            self.filesystem.move(self.path, target.path)

    def remove(self) -> None:
        kind = self.info().type
        if kind == fs.FileType.Directory:
            self.filesystem.delete_dir(self.path)
        elif kind == fs.FileType.File:
            self.filesystem.delete_file(self.path)

    def writing(self) -> AbstractContextManager[pa.NativeFile]:
        """A stream whose bytes appear under this name all at once, and only if the block ends well."""
        return self._uploading() if self._is_object else self._writing_beside()

    @contextmanager
    def _uploading(self) -> Iterator[pa.NativeFile]:
        """Arrow publishes an object even when the code that writes it fails, so it is made on the local disk."""
        with tempfile.NamedTemporaryFile() as whole:
            with pa.OSFile(whole.name, "w") as stream:
                yield stream
            with self.filesystem.open_output_stream(self.path, compression=None) as upload:
                shutil.copyfileobj(whole, upload, _BYTES_PER_WRITE)

    @contextmanager
    def _writing_beside(self) -> Iterator[pa.NativeFile]:
        # Readers of a Parquet folder pass over names that start with a dot.
        partial = self.parent / f".{self.name}.{uuid.uuid4().hex}.partial"
        self.filesystem.create_dir(self.parent.path)
        try:
            with self.filesystem.open_output_stream(partial.path, compression=None) as stream:
                yield stream
            self.filesystem.move(partial.path, self.path)
        except BaseException:
            partial.remove()
            raise

    def read_bytes(self) -> bytes:
        return bytes(self.read_buffer())

    def read_buffer(self) -> pa.Buffer:
        """The content, in memory that Arrow owns. That is the only kind to give to a reader that uses threads.

        A thread that lets go of Python's memory needs Python's lock. If Python is ending by then, the thread never gets
        it, and the process waits for that thread for ever.
        """
        with self.filesystem.open_input_file(self.path) as file:
            return file.read_buffer()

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
