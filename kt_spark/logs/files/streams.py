"""The bytes and text of one of a log's files, wherever it lies and however it is packed."""

from __future__ import annotations

import codecs
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import pyarrow as pa
import webencodings

from kt_core.errors import InputError
from kt_spark.logs.files.listing import LogFile

ENCODING_ADVICE = "Set encoding to the one it was saved in, such as --set encoding=cp1252."
MAX_ROW_BYTES = 8 << 20
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
# Python's codecs that take the byte-order mark off, by the names that `webencodings` gives to marked text.
_WITHOUT_MARK = {"utf-8": "utf-8-sig", "utf-16le": "utf-16", "utf-16be": "utf-16"}


@contextmanager
def explained(file: LogFile) -> Iterator[None]:
    """Turn a library's failure to read a file into a message for its owner."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(f"{file} has text that cannot be decoded ({error}). {ENCODING_ADVICE}") from None
    except (OSError, EOFError, pa.ArrowException, zipfile.BadZipFile, lzma.LZMAError, zlib.error) as error:
        if "straddl" in str(error):
            raise InputError(
                f"{file} has a row of over {MAX_ROW_BYTES >> 20} MB, the limit. Look for an unclosed quote."
            ) from None
        raise InputError(
            f"Cannot read {file}: {error}. If it is truncated or damaged, copy or export it again."
        ) from None


def open_seekable(file: LogFile) -> pa.NativeFile:
    """As it is stored. A member of an archive is unpacked into memory."""
    if file.member is not None:
        return pa.BufferReader(open_archive(file.stored_file).read(file.member))
    return file.location.filesystem.open_input_file(file.location.path)


def open_bytes(file: LogFile, span: range | None = None) -> pa.NativeFile:
    """Decompressed, as the ending of its name says."""
    if span is not None:
        return pa.BufferReader(read_span(file, span))
    if file.member is None:
        stream = file.location.filesystem.open_input_stream(file.location.path, compression=None)
    else:
        stream = pa.PythonFile(open_archive(file.stored_file).open(file.member), "r")
    ending = file.name.lower().rpartition(".")[2]
    if ending == "xz":
        return pa.PythonFile(lzma.open(stream), "r")
    return pa.CompressedInputStream(stream, _CODECS[ending]) if ending in _CODECS else stream


def read_span(file: LogFile, span: range) -> bytes:
    with open_seekable(file) as stream:
        return bytes(stream.read_at(len(span), span.start))


@lru_cache(maxsize=1)  # Its directory is read once, not once for each member.
def open_archive(file: LogFile) -> zipfile.ZipFile:
    return zipfile.ZipFile(open_seekable(file))


def decode_start(start: bytes, encoding: str) -> tuple[str, str]:
    """The first bytes of a file as text, and the file's encoding: that of its byte-order mark, or else this one."""
    text, used = webencodings.decode(start, webencodings.Encoding(encoding, codecs.lookup(encoding)))
    return text, _WITHOUT_MARK.get(used.name, used.name)


def open_text(file: LogFile, encoding: str, span: range | None = None) -> io.TextIOWrapper:
    return io.TextIOWrapper(open_bytes(file, span), encoding=encoding, newline="")
