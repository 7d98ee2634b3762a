"""Writing a run's files. They go into a folder beside the finished ones, and each write returns its ledger entry."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from kt_core.errors import DamagedFileError, SetupError
from kt_core.manifest import StoredFile
from kt_core.schemas import is_repeating_text
from kt_core.storage.location import Location
from kt_core.storage.run_folder import WORK, RunFolder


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
        return self.write_tables(path, table.schema, [table])

    def write_tables(self, path: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> StoredFile:
        """One table that comes in parts."""
        content, rows = pa.BufferOutputStream(), 0
        with pq.ParquetWriter(content, schema) as writer:
            for table in tables:
                writer.write_table(table)
                rows += len(table)
        return self.write_bytes(path, content.getvalue().to_pybytes(), rows)

    def write_student_rows(self, path: str, table: pa.Table, rows_per_group: int | None = None) -> list[StoredFile]:
        """One large file; or none, if the table has no rows. Readers can skip small groups by system and skill."""
        if not len(table):
            return []
        whole_numbers = [field.name for field in table.schema if pa.types.is_integer(field.type)]
        with (self.root / path).writing() as stream:
            pq.write_table(
                table,
                stream,
                row_group_size=rows_per_group or len(table),
                use_dictionary=[field.name for field in table.schema if is_repeating_text(field)] + whole_numbers,
                write_statistics=["system", "skill", "model"] if rows_per_group else ["system", "model"],
                store_schema=False,  # So text that is held here as a dictionary is read as plain text.
            )
            size = stream.tell()
        return [self._entry(path, size, len(table), None)]

    def _entry(self, path: str, size: int, rows: int | None, checksum: int | None) -> StoredFile:
        return StoredFile(path=path, size=size, rows=rows, checksum=checksum, waiting_in=f"{WORK}/{self.name}")

    def confirm(self, files: Iterable[StoredFile], writers: str) -> None:
        """For the driver: that it can see what other machines say they wrote."""

        def confirm_one(file: StoredFile) -> None:
            try:
                # Not `locate`, which would also accept the file that this one is to replace.
                RunFolder(self.root).locate(file.model_copy(update={"waiting_in": None}))
            except DamagedFileError:
                raise not_shared(self.run, file.path, writers) from None

        self.root.for_each(confirm_one, files)


def not_shared(run: RunFolder, path: str, writers: str) -> SetupError:
    return SetupError(
        f"{writers} wrote {path} in {run}, and the driver cannot see it there: they seem to have disks of their own. "
        "Give --out a folder that every machine shares, such as s3://bucket/run or a network mount."
    )
