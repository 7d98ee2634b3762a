"""Telling what kind of file this is from its first bytes. Out: its container, or a message that names the kind."""

from __future__ import annotations

import re

from kt_core.errors import InputError
from kt_spark.logs.files.columnar import Feather, Parquet
from kt_spark.logs.files.container import Container, CountKnown, EmptyPart, Share
from kt_spark.logs.files.delimited import Delimited
from kt_spark.logs.files.json_records import Json
from kt_spark.logs.files.listing import LogFile
from kt_spark.logs.files.sequences import PyktTable, Stanzas
from kt_spark.logs.files.streams import decode_start, open_bytes
from kt_spark.logs.files.workbook import Sheet

_HEAD_BYTES = 1 << 18
_PART_FILE = re.compile(r"(^|-)part-|^\d{6}_\d+")
_AS_CSV = "Save its table as CSV or Parquet."
_NOT_READ = {
    rb"<stata_dta>|[\x6e-\x73][\x01\x02]\x01\x00": f"a Stata data set. {_AS_CSV}",
    rb"SQLite format 3": f"an SQLite database. {_AS_CSV}",
    rb".{8}DUCK": f"a DuckDB database. {_AS_CSV}",
    rb"\$FL[23]": f"an SPSS data set. {_AS_CSV}",
    rb"\x00{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}": f"a SAS data set. {_AS_CSV}",
    rb"RD[XAB]\d\n|X\n\x00\x00": f"an R data file. {_AS_CSV}",
    rb"\x80[\x02-\x05]": f"a Python pickle, and opening one runs code. {_AS_CSV}",
    rb"\x89HDF": f"an HDF5 file. {_AS_CSV}",
    rb"MATLAB \d": f"a MATLAB file. {_AS_CSV}",
    rb"\x93NUMPY": f"a NumPy array. {_AS_CSV}",
    rb"ORC[\x00-\x20]": "an ORC file. Read it through Spark's catalog, as table:NAME or sql:QUERY.",
    rb"Obj\x01": f"an Avro file. {_AS_CSV}",
    rb"FEA1": "a Feather file of version 1. Save it again with a current library.",
    rb"%PDF": "a PDF document. Export the log itself, as CSV.",
    rb"7z\xbc\xaf|Rar!|.{257}ustar": "a 7z, RAR or tar archive. Unpack it.",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a zip archive or workbook under another ending, or inside an archive. Unpack it.",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": (
        "compressed, and its name does not say so. End the name in .gz, .bz2, .xz or .zst."
    ),
    rb"version https://git-lfs": "a Git LFS pointer, not the log itself. Run `git lfs pull`.",
}
_TEXT_NOT_READ = {
    r"\s*```": "wrapped in a Markdown code fence. Remove its first and last lines, which start with ```.",
    r"(?i)\s*<(!doctype html|html|table)": "a web page, perhaps from a download that failed. Export the log as CSV.",
    r"\s*<\?xml": f"XML. {_AS_CSV}",
    r"\s*(//|/\*)[^\n]*\n\s*[\[{]": "JSON with a comment, which JSON does not allow. Remove the comment.",
}


def open_container(file: LogFile, share: Share, count_known: CountKnown, encoding: str) -> Container:
    """`encoding` is for text that has no byte-order mark."""
    if file.sheet is not None:
        return Sheet(file, count_known)
    with open_bytes(file) as stream:
        start = stream.read(_HEAD_BYTES)
    if start.startswith(b"PAR1"):
        return Parquet(file, share)
    if share.k and share.span is None:
        # It was shared out because its name ends in .parquet. Only Parquet can be cut like that, so one task reads it.
        return EmptyPart()
    if start.startswith(b"ARROW1"):
        return Feather(file)
    head, encoding = decode_start(start, encoding)
    kinds = [kind for pattern, kind in _NOT_READ.items() if re.match(pattern, start, re.DOTALL)]
    kinds += [kind for pattern, kind in _TEXT_NOT_READ.items() if re.match(pattern, head)]
    if kinds:
        raise InputError(f"{file} is {kinds[0]}")
    if not head.strip():
        if _PART_FILE.search(file.name):
            return EmptyPart()
        raise InputError(f"{file} is empty. Export it again, or leave it out.")
    if re.match(r'\s*(\[\s*[{\]]|\{\s*")', head):
        return Json(file, encoding, count_known, share)
    container = Stanzas.recognise(file, head, encoding) or Delimited(file, head, encoding, count_known, share)
    return PyktTable(file, encoding) if PyktTable.matches(container.header) else container
