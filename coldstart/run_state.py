"""One command's hold on a run folder: its settings, its lock, and its manifest as it changes."""

from __future__ import annotations

import hashlib
import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import distributions
from typing import Any

from coldstart import __version__
from coldstart.config import for_manifest
from coldstart.engines import Engines
from coldstart.frozen import SourceRun
from coldstart.window import Window
from kt_core.errors import InputError, RunFolderError, SettingsError
from kt_core.lock import locked
from kt_core.run_folder import Manifest, RunFolder
from kt_core.settings import Settings
from kt_core.storage import Location

_LIBRARIES = ("pyspark", "ray", "torch", "numba", "numpy", "pyarrow", "lightgbm")
# Everything that is made from predictions. It goes whenever they change, so nothing stale is ever seen.
RESULT_TABLES = (
    "metrics",
    "differences",
    "attrition",
    "lead_changes",
    "gap_shares",
    "equivalence",
    "cold_starts",
    "cold_start_differences",
    "calibration",
    "mastery",
    "groups",
    "group_gaps",
    "changes",
)
REPORT_FILES = ("report.html", "tables", "figures", "gates.json", "gates.prom")


def digest(identity: Any) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


def differences(old: Any, new: Any, path: str = "") -> list[str]:
    """Each setting that differs, in words."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new) == 1:
        return differences(old[0], new[0], path)
    if isinstance(old, dict) and isinstance(new, dict):
        keys = dict.fromkeys([*old, *new])
        return [line for key in keys for line in differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))]

    def brief(value: Any) -> str:
        return "set" if isinstance(value, dict) else "unset" if value is None else json.dumps(value)

    return [] if old == new else [f"{path} was {brief(old)} and is now {brief(new)}"]


@dataclass
class RunState:
    folder: RunFolder
    settings: Settings
    overwrite: bool
    engines: Engines
    manifest: Manifest
    window: Window
    source: SourceRun | None
    # Model objects given through the Python API, by name.
    instances: dict[str, Any] = field(default_factory=dict)

    def stage(self, name: str) -> dict[str, Any] | None:
        """The record of a finished stage."""
        record: dict[str, Any] | None = self.manifest["stages"].get(name)
        return record

    def require(self, name: str) -> dict[str, Any]:
        record = self.stage(name)
        if record is None:
            raise RunFolderError(f"{self.folder} has no finished `{name}` stage. Run `coldstart {name}` first.")
        return record

    def require_student_rows(self) -> None:
        if self.manifest.get("pruned"):
            raise RunFolderError(f"{self.folder} was pruned to its metrics. To rebuild it, run with --overwrite.")

    def refuse_to_replace(self, what: str, reasons: list[str]) -> RunFolderError:
        return RunFolderError(
            f"{self.folder} holds {what} that do not match this command: {'; '.join(reasons[:5])}. "
            "Pass --overwrite to replace them, or choose another --out."
        )

    def save(self) -> None:
        names = (found.metadata for name in _LIBRARIES for found in distributions(name=name))
        self.manifest |= {
            "settings": for_manifest(self.settings),
            "window": self.window.describe(self.settings),
            "versions": {"coldstart": __version__, "python": platform.python_version()}
            | {metadata["Name"]: metadata["Version"] for metadata in names},
        }
        self.folder.write_manifest(self.manifest)

    def reopen(self, *stages: str) -> None:
        """Mark the run, and these stages, as unfinished before any of their files is touched."""
        self.manifest |= {"finished": False, "status": None}
        for name in stages:
            self.manifest["stages"].pop(name, None)
        self.save()

    def keep_settings(self) -> None:
        """For a stage run by itself that had nothing to do: the next stage still gets what it was told."""
        if for_manifest(self.settings) != self.manifest["settings"]:
            self.reopen()

    def discard_results(self, *stages: str) -> None:
        self.reopen(*stages, "evaluate", "report")
        for location in (
            *map(self.folder.table, RESULT_TABLES),
            *(self.folder.root / name for name in REPORT_FILES),
        ):
            location.remove()


def _absolute(path: str | None) -> str | None:
    """So that a later stage finds it from any directory."""
    return path if path is None or "://" in path else Location.of(path).path


@contextmanager
def opened(
    settings: Settings, overwrite: bool = False, new_dates: bool = False, folder: RunFolder | None = None
) -> Iterator[RunState]:
    """The run folder of these settings, locked. Nothing in it is changed until a stage has checked its input."""
    if folder is None:
        if settings.out is None:
            raise SettingsError("Say where the results go, with --out FOLDER or `out` in the config file.")
        folder = RunFolder.of(settings.out)
    source = SourceRun.open(settings.models_from) if settings.models_from else None
    if source is not None:
        settings = source.bind(settings)
    for name in ("models_from", "baseline"):
        if (other := getattr(settings, name)) and str(RunFolder.of(other)) == str(folder):
            raise SettingsError(f"{name} and out are the same folder. Give this run a folder of its own.")
    given = {name: one.model_copy(update={"file": _absolute(one.file)}) for name, one in settings.predictions.items()}
    paths = {name: _absolute(getattr(settings, name)) for name in ("out", "models_from", "baseline")}
    settings = settings.model_copy(update=paths | {"predictions": given})
    folder.check_usable()
    existed = folder.root.exists()
    try:
        with locked(folder.root), Engines(settings) as engines:
            fresh: Manifest = {"finished": False, "created": datetime.now(UTC).isoformat(timespec="seconds")}
            manifest = folder.check_usable() or fresh | {"stages": {}, "fits": {}, "timings": {}}
            window = Window.resolve(settings, None if new_dates else manifest.get("window"))
            yield RunState(folder, settings, overwrite, engines, manifest, window, source)
    except (SettingsError, InputError):
        if not existed and all(entry.base_name.startswith(".") for entry in folder.root.entries()):
            folder.root.remove()  # A mistyped command leaves nothing behind.
        raise
