"""One command's hold on a run folder: its lock, its draft of the manifest, and what the command was asked to do."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from coldstart import console
from coldstart.configuration.gathering import for_manifest
from coldstart.engines import Engines
from coldstart.monitoring.saved_models import SourceRun
from coldstart.monitoring.window import Window
from coldstart.pipeline.release import versions
from kt_core.errors import InputError, RunFolderError, SettingsError, SetupError
from kt_core.manifest import Manifest, PrepareStage, Stage
from kt_core.settings import Settings
from kt_core.storage.draft import UNLISTED, Draft
from kt_core.storage.location import Location
from kt_core.storage.lock import locked
from kt_core.storage.run_folder import RunFolder
from kt_core.storage.uris import is_uri


@dataclass(frozen=True)
class OpenRun:
    """Stages change `manifest` as they please. The folder changes only at a commit."""

    draft: Draft
    settings: Settings
    overwrite: bool
    engines: Engines
    window: Window
    source: SourceRun | None
    training_students: int | None = None  # In a trial of a training size.

    @property
    def folder(self) -> RunFolder:
        return self.draft.folder

    @property
    def manifest(self) -> Manifest:
        return self.draft.manifest

    @property
    def prepared(self) -> PrepareStage:
        """The finished prepare stage. It is an error if there is none."""
        return self.require(self.manifest.stages.prepare, "prepare")

    def require[AnyStage: Stage](self, stage: AnyStage | None, name: str) -> AnyStage:
        if stage is None:
            raise RunFolderError(f"{self.folder} has no finished `{name}` stage. Run `coldstart {name}` first.")
        return stage

    def require_student_rows(self) -> None:
        if self.manifest.pruned:
            raise RunFolderError(f"{self.folder} was pruned to its metrics. To rebuild it, run with --overwrite.")

    def refuse_to_replace(self, what: str, reasons: list[str]) -> RunFolderError:
        return RunFolderError(
            f"{self.folder} holds {what} that do not match this command: {'; '.join(reasons[:5])}. "
            "Pass --overwrite to replace them, or choose another --out."
        )

    def record_settings(self) -> None:
        self.manifest.settings = for_manifest(self.settings)
        self.manifest.window = self.window.describe(self.settings)
        self.manifest.versions = versions()

    def commit(self) -> None:
        if self.manifest != self.draft.stored:
            self.record_settings()
            self.draft.commit()

    def commit_if_nothing_is_lost(self) -> None:
        """For between stages, so that a retry starts from here. What replaces earlier work waits for the end."""
        if not self.draft.would_replace_work:
            self.commit()

    @contextmanager
    def inner(self, path: str, settings: Settings, training_students: int | None) -> Iterator[OpenRun]:
        """A run inside this one's folder, under its lock and with its engines. It replaces whatever is out of date."""
        with _drafting(RunFolder(self.folder.root / path), self.overwrite) as draft:
            inner = replace(self, draft=draft, settings=settings, overwrite=True, training_students=training_students)
            yield inner
            inner.commit()


@contextmanager
def opened(
    settings: Settings, overwrite: bool = False, afresh: bool = False, folder: RunFolder | None = None
) -> Iterator[OpenRun]:
    """The run folder of these settings, locked. What the block does is committed if it ends well.

    With `afresh`, the block starts from an empty manifest. `folder` takes the place of `settings.out`.
    """
    if folder is None:
        if settings.out is None:
            raise SettingsError("Say where the results go, with --out FOLDER or `out` in the config file.")
        folder = RunFolder.of(settings.out)
    for name in ("models_from", "baseline"):
        if (other := getattr(settings, name)) and Location.of(other).resolved() == folder.root.resolved():
            raise SettingsError(f"{name} and out are the same folder. Give this run a folder of its own.")
    source = SourceRun.open(settings.models_from) if settings.models_from else None
    settings = _with_absolute_paths(source.bind(settings) if source else settings)
    folder.check_usable()
    existed = folder.root.exists()
    try:
        with locked(folder.root), _drafting(folder, overwrite) as draft, Engines(settings) as engines:
            if afresh:
                draft.manifest = Manifest()
            run = OpenRun(draft, settings, overwrite, engines, Window.resolve(settings, draft.manifest.window), source)
            yield run
            run.commit()
            draft.discard_unlisted_trials()
            for path in draft.set_unlisted_files_aside():
                console.say(f"{path} is no part of this run, so it was moved into {folder.root / UNLISTED}.")
    except SettingsError, InputError, SetupError:
        if not existed and all(entry.base_name.startswith(".") for entry in folder.root.entries()):
            folder.root.remove()  # A mistyped command leaves nothing behind.
        raise


@contextmanager
def _drafting(folder: RunFolder, overwrite: bool) -> Iterator[Draft]:
    """Finished tasks of a fit that was cut short are kept for the next command, unless this one overwrites."""
    draft = Draft(folder)
    draft.discard_work(keep_fits=not overwrite)
    try:
        yield draft
    except BaseException:
        with suppress(OSError):  # The first failure is the one to report.
            draft.discard_work(keep_fits=not overwrite)
        raise
    draft.discard_work(keep_fits=draft.manifest.stages.fit is None)


def _with_absolute_paths(settings: Settings) -> Settings:
    """So that a later stage finds them from any directory."""

    def absolute(path: str | None) -> str | None:
        return path if path is None or is_uri(path) else Location.of(path).path

    given = {name: one.model_copy(update={"file": absolute(one.file)}) for name, one in settings.predictions.items()}
    paths = {name: absolute(getattr(settings, name)) for name in ("out", "models_from", "baseline", "prometheus_file")}
    for name in ("models_from", "baseline"):
        if (path := paths[name]) and os.path.islink(path):  # A link to the latest models will lead elsewhere one day.
            paths[name] = os.path.realpath(path)
    return settings.model_copy(update=paths | {"predictions": given})
