"""Writing a run's files. They go into a folder beside the finished ones, and each write returns its ledger entry."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from kt_core.errors import DamagedFileError, SetupError
from kt_core.manifest import StoredFile
from kt_core.storage.location import Location
from kt_core.storage.run_folder import WORK, RunFolder

# Small groups let a task that fits a few skills skip the rest of a file of responses.
_RESPONSES_PER_GROUP = 16_384
_PREDICTIONS_PER_GROUP = 500_000


@dataclass(frozen=True)
class Workspace:
    run: RunFolder
    name: str

    @property
    def root(self) -> Location:
        return self.run.root / WORK / self.name

    def write_bytes(self, path: str, content: bytes, rows: int | None = None) -> StoredFile:
        (self.root / path).write_bytes(content)
        return self._entry(path, len(content), rows, zlib.crc32(content))

    def write_table(self, path: str, table: pa.Table) -> StoredFile:
        content = pa.BufferOutputStream()
        pq.write_table(table, content)
        return self.write_bytes(path, content.getvalue().to_pybytes(), len(table))

    def write_student_rows(self, path: str, tables: Iterable[pa.Table]) -> list[StoredFile]:
        """One large file, a table at a time; or none, if the tables have no rows."""
        rows, writer = 0, None
        with ExitStack() as stack:
            for table in filter(len, tables):
                if writer is None:
                    repeating = [name for name in table.column_names if name not in ("response_id", "timestamp")]
                    options = {"use_dictionary": repeating, "write_statistics": ["system", "skill", "model"]}
                    stream = stack.enter_context((self.root / path).writing())
                    writer = stack.enter_context(pq.ParquetWriter(stream, table.schema, **options))
                group_size = _PREDICTIONS_PER_GROUP if "model" in table.column_names else _RESPONSES_PER_GROUP
                writer.write_table(table, row_group_size=group_size)
                rows += len(table)
        if not rows:
            return []
        return [self._entry(path, (self.root / path).info().size, rows, None)]

    def _entry(self, path: str, size: int, rows: int | None, checksum: int | None) -> StoredFile:
        return StoredFile(path=path, size=size, rows=rows, checksum=checksum, waiting_in=f"{WORK}/{self.name}")

    def confirm(self, files: Iterable[StoredFile], writers: str) -> None:
        """For the driver: that it can see what other machines say they wrote."""
        for file in files:
            try:
                # Not `locate`, which would also accept the file that this one is to replace.
                RunFolder(self.root).locate(file.model_copy(update={"waiting_in": None}))
            except DamagedFileError:
                raise not_shared(self.run, file.path, writers) from None


def not_shared(run: RunFolder, path: str, writers: str) -> SetupError:
    return SetupError(
        f"{writers} wrote {path} in {run}, and the driver cannot see it there: they seem to have disks of their own. "
        "Give --out a folder that every machine shares, such as s3://bucket/run or a network mount."
    )
