"""Files that hold several tables. In: a log's files. Out: each member of a zip archive, and each sheet to be read."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from kt_core.errors import InputError
from kt_spark.logs.files.container import CountKnown
from kt_spark.logs.files.listing import Listing, LogFile, in_natural_order, is_clutter, is_data, partition_of
from kt_spark.logs.files.streams import explained, open_archive, open_seekable
from kt_spark.logs.files.workbook import log_sheets

MAX_UNPACKED_BYTES = 4 << 30
MAX_MEMBERS = 100_000
_PACKED = (".zip", ".xlsx", ".xlsm", ".xls", ".ods")
_ZIP_START, _XLS_START = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_IS_ENCRYPTED = 1  # Among the flags of a member.
_UNPACK = "Unpack it, and name the folder."


def unpacked(listing: Listing, count_known: CountKnown, sheets: Sequence[str] = ()) -> Listing:
    tables = Listing([], list(listing.skipped))
    for file in listing.files:
        # Looking inside each of a great many files would be slow, so only a lone one may have any ending.
        with explained(file):
            packing = _packing(file) if len(listing.files) == 1 or file.name.lower().endswith(_PACKED) else None
            members = _members(file, tables.skipped) if packing == "archive" else [file]
        for member in members:
            with explained(member):
                if member.member is not None:
                    packing = _packing(member) if member.name.lower().endswith(_PACKED) else None
                tables.files.extend(log_sheets(member, count_known, sheets) if packing == "workbook" else [member])
    return tables


def _packing(file: LogFile) -> Literal["archive", "workbook"] | None:
    """By content, since some programs give the name of a workbook to plain text."""
    with open_seekable(file) as stream:
        start = stream.read(4)
        if start != _ZIP_START:
            return "workbook" if start == _XLS_START else None
        archive = open_archive(file.stored_file) if file.member is None else zipfile.ZipFile(stream)
    return "workbook" if {"xl/workbook.xml", "content.xml"} & set(archive.namelist()) else "archive"


def _members(file: LogFile, skipped: list[str]) -> list[LogFile]:
    entries = open_archive(file).infolist()
    if len(entries) > MAX_MEMBERS:
        raise InputError(f"{file} holds over {MAX_MEMBERS:,} files, the limit for an archive. {_UNPACK}")
    if sum(entry.file_size for entry in entries) > MAX_UNPACKED_BYTES:
        raise InputError(f"{file} unpacks to over {MAX_UNPACKED_BYTES >> 30} GB, the limit for an archive. {_UNPACK}")
    members = []
    for entry in entries:
        if entry.is_dir() or is_clutter(entry.filename):
            continue
        partition = (*file.partition, *partition_of(entry.filename))
        member = replace(file, member=entry.filename, unpacked_size=entry.file_size, partition=partition)
        if not is_data(member.name):
            skipped.append(str(member))
        elif entry.flag_bits & _IS_ENCRYPTED or entry.compress_type not in _METHODS:
            raise InputError(f"{member} has a password, or is packed by a method that Python lacks. {_UNPACK}")
        else:
            members.append(member)
    if not members:
        raise InputError(f"{file} holds no data files. It should hold a CSV, TSV, JSON or Parquet file, or a workbook.")
    return in_natural_order(members)
