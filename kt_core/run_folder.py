"""The run folder: where each thing is kept, and the manifest that says what is finished."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyarrow import fs

from kt_core.errors import RunFolderError
from kt_core.lock import LOCK
from kt_core.schemas import LOGGED
from kt_core.storage import Location

FORMAT_VERSION = 1
PRODUCT = "kt-coldstart"

Manifest = dict[str, Any]


def file_name(name: str) -> str:
    """A name of the user's, made safe as part of a file name, and distinct even where case is ignored."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", name):
        return name
    readable = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-") or "x"
    return f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


@dataclass(frozen=True)
class RunFolder:
    root: Location

    @classmethod
    def of(cls, path: str) -> RunFolder:
        return cls(Location.of(path))

    def __str__(self) -> str:
        return str(self.root)

    @property
    def responses(self) -> Location:
        return self.root / "responses"

    @property
    def quarantine(self) -> Location:
        return self.root / "quarantine"

    @property
    def predictions(self) -> Location:
        return self.root / "predictions"

    @property
    def models(self) -> Location:
        return self.root / "models"

    @property
    def census(self) -> Location:
        """Responses and right answers by system, skill, fold and opportunity: plans fits, gives fallbacks."""
        return self.models / "census.parquet"

    @property
    def item_folds(self) -> Location:
        """Each item, and the one fold that holds all its responses, if there is one."""
        return self.models / "items.parquet"

    @property
    def student_folds(self) -> Location:
        """Only where the log gave the folds: hashes of each student and their fold."""
        return self.models / "folds.parquet"

    def model(self, name: str) -> Location:
        return self.models / file_name(name)

    def prediction_file(self, model: str, part: str) -> Location:
        return self.predictions / f"{file_name(model)}.{part}.parquet"

    def table(self, name: str) -> Location:
        return self.root / f"{name}.parquet"

    def remove_model(self, name: str) -> None:
        self.model(name).remove()
        for entry in self.predictions.entries():
            if entry.base_name.lstrip(".").startswith(f"{file_name(name)}."):
                self.root.at(entry.path).remove()

    @staticmethod
    def read_table(location: Location, **options: Any) -> pa.Table:
        try:
            return location.read_table(**options)
        except (OSError, pa.ArrowException) as error:
            raise damaged(location, error) from None

    @staticmethod
    def write_student_rows(location: Location, tables: Iterable[pa.Table]) -> None:
        """One file of `responses` or `predictions`; none if there are no tables."""
        with ExitStack() as stack:
            writer = None
            for table in tables:
                if writer is None:
                    repeating = [name for name in table.column_names if name not in ("response_id", "timestamp")]
                    options = {"use_dictionary": repeating, "write_statistics": ["system", "skill", "model"]}
                    stream = stack.enter_context(location.writing())
                    writer = stack.enter_context(pq.ParquetWriter(stream, table.schema, **options))
                # Small groups let a task that fits a few skills skip the rest of a file of responses.
                writer.write_table(table, row_group_size=500_000 if "model" in table.column_names else 16_384)

    def check_usable(self) -> Manifest | None:
        """The manifest of the run that is here, or None if nothing is. Anything else is refused."""
        if self.root.info().type == fs.FileType.File:
            raise RunFolderError(f"{self} is a file. Give --out a new or empty folder.")
        if (self.root / "manifest.json").exists():
            return self.read_manifest()
        names = (entry.base_name for entry in self.root.entries())
        if any(name not in (LOCK, ".DS_Store") and not name.endswith(".partial") for name in names):
            raise RunFolderError(
                f"{self} holds files and is not a run, so it is left alone. Give --out a new or empty folder."
            )
        return None

    def read_manifest(self) -> Manifest:
        location = self.root / "manifest.json"
        if not location.exists():
            raise RunFolderError(
                f"{self} is not a run: it has no manifest.json. Name the folder that was given to --out."
            )
        try:
            manifest = location.read_json()
            version = manifest["format_version"] if manifest["product"] == PRODUCT else None
        except (ValueError, KeyError, TypeError):
            version = None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise RunFolderError(
                f"{self} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade kt-coldstart."
            )
        if version != FORMAT_VERSION or not {"settings", "stages", "fits", "timings"} <= manifest.keys():
            raise RunFolderError(
                f"{location} is damaged, or was not written by coldstart. Restore it, or use another folder."
            )
        return dict(manifest)

    def read_finished(self) -> Manifest:
        manifest = self.read_manifest()
        if not manifest.get("finished"):
            raise RunFolderError(f"{self} is not finished. Run its command again, and it will resume.")
        return manifest

    def write_manifest(self, manifest: Manifest) -> None:
        header = {"product": PRODUCT, "format_version": FORMAT_VERSION}
        (self.root / "manifest.json").write_json({**header, **manifest})


def damaged(location: Location, error: Exception) -> RunFolderError:
    return RunFolderError(
        f"{location} is missing or damaged ({error}). Restore it, or repeat the run with --overwrite."
    )


def new_file(path: str, overwrite: bool) -> Location:
    """Where a command may write its one output file."""
    target = Location.of(path)
    if target.exists() and not (overwrite and target.info().is_file):
        raise RunFolderError(f"{target} exists. Pass --overwrite to replace a file, or choose another --out.")
    return target


def prediction_rows(
    responses: pa.Table,
    model: str,
    p: NDArray[np.float64],
    p_mastered: NDArray[np.float64] | None = None,
    fallback: NDArray[np.bool_] | None = None,
) -> pa.Table:
    """Rows of `responses` as rows of `predictions`. NaN becomes null."""
    n = len(responses)
    kept = {name: responses[name] for name in responses.column_names if not name.startswith(LOGGED)}
    predicted = {
        "model": pa.repeat(model, n),
        "p": pa.array(p, from_pandas=True),
        "p_mastered": pa.nulls(n, pa.float64()) if p_mastered is None else pa.array(p_mastered, from_pandas=True),
        "fallback": pa.repeat(False, n) if fallback is None else pa.array(fallback),
    }
    return pa.table(kept | predicted)
