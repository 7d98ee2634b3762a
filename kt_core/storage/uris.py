"""What a path or URI names. In: the user's text. Out: a file system of Arrow's, and a path in it."""

from __future__ import annotations

import os
import re
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from kt_core.errors import SettingsError
from kt_core.secrets import redact

# Hadoop writes file:/x and hdfs:/x with one slash. A lone letter before the colon is no scheme.
_URI = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]+):(?://(?P<authority>[^/?]*)|(?=/))(?P<path>.*?)"
    # A question mark starts options only where they follow, as in ?region=eu-west-1. Otherwise it is part of a glob.
    r"(?P<options>\?\w+=[^&]*(?:&.*)?)?",
    re.IGNORECASE | re.DOTALL,
)
_ARROWS_NAME = {"s3a": "s3", "s3n": "s3"}
_STAND_IN = "coldstart-path"


class Resolved(NamedTuple):
    filesystem: fs.FileSystem
    path: str
    prefix: str  # What stands before `path` in a URI, without credentials. Empty for a local file.


def resolve(text: str) -> Resolved:
    uri = _URI.fullmatch(text)
    if uri is None:
        return Resolved(fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(text)), "")
    scheme, authority, path = uri["scheme"].lower(), uri["authority"] or "", unquote(uri["path"])
    if scheme == "file" and authority in ("", "localhost"):
        return Resolved(fs.LocalFileSystem(), os.path.normpath(path), "")
    if scheme == "dbfs":
        raise SettingsError(
            f"Cannot use {text}: only Spark itself opens dbfs: paths. Give the path where it is mounted, such as "
            f"/dbfs{path}, or the URI of its bucket. A log can also be a table, as table:NAME."
        )
    # Arrow's parser refuses spaces and the marks of a glob, so it is shown a plain path in place of the real one.
    plain = f"{_ARROWS_NAME.get(scheme, scheme)}://{authority}/{_STAND_IN}{uri['options'] or ''}"
    try:
        filesystem, parsed = fs.FileSystem.from_uri(plain)
    except (pa.ArrowException, OSError) as error:
        reason = str(error).splitlines()[0].replace(f"/{_STAND_IN}", path)
        raise SettingsError(redact(f"Cannot use {text}: {reason}. Check the URI.")) from None
    # An object store's path starts with its bucket. Any other starts with a slash, and its host is no part of it.
    host = authority.rpartition("@")[2] if parsed.startswith("/") else ""
    whole_path = parsed.removesuffix(_STAND_IN) + path.lstrip("/")
    return Resolved(filesystem, whole_path.rstrip("/"), f"{scheme}://{host}")


def is_uri(text: str) -> bool:
    return _URI.fullmatch(text) is not None
