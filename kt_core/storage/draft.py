"""Changing a run folder so that a failure at any moment leaves either the old run or the new one, whole.

A command works on a draft of the manifest, and writes its files into workspaces. `commit` then writes the manifest,
which is the one step that makes the change. Only after that are the new files moved to their paths, and the old ones
deleted. Readers look for a new file in both places, so it does no harm if that is cut short.
"""

from __future__ import annotations

import uuid

from kt_core.manifest import Manifest, StoredFile
from kt_core.storage import paths
from kt_core.storage.run_folder import MANIFEST, WORK, RunFolder
from kt_core.storage.workspace import Workspace

# Where a file is put that someone has left among the student rows, where pandas would read it as part of the table.
UNLISTED = "unlisted"
_RESUMABLE = "fit-"


class Draft:
    """The caller holds the folder's lock."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.stored = folder.check_usable()
        if self.stored is not None and _has_waiting_files(self.stored):
            self._put_in_place(self.stored)
        self.manifest = self.stored.model_copy(deep=True) if self.stored else Manifest()
        self.workspace = Workspace(folder, uuid.uuid4().hex[:8])

    def fit_workspace(self, fit_id: str) -> Workspace:
        """This one outlives a failed command, so that the next can take over its finished tasks."""
        return Workspace(self.folder, _RESUMABLE + fit_id)

    @property
    def would_replace_work(self) -> bool:
        """Whether a commit now would cost the folder a finished run, or any file."""
        if self.stored is None:
            return False
        kept = {file.path for file in self.manifest.files() if file.waiting_in is None}
        return self.stored.finished or any(file.path not in kept for file in self.stored.files())

    def commit(self) -> None:
        manifest = self.manifest
        earlier = [*self.stored.replaced, *(file.path for file in self.stored.files())] if self.stored else []
        manifest.replaced = sorted(set(earlier) - {file.path for file in manifest.files()})
        self._write(manifest)
        if manifest.replaced or _has_waiting_files(manifest):
            self._put_in_place(manifest)
        self.stored = manifest.model_copy(deep=True)

    def _write(self, manifest: Manifest) -> None:
        (self.folder.root / MANIFEST).write_json(manifest.model_dump(mode="json"))

    def _put_in_place(self, manifest: Manifest) -> None:
        """Safe to repeat, however far an earlier try came."""
        root = self.folder.root

        def move(file: StoredFile) -> None:
            if file.waiting_in is not None and (waiting := root / file.waiting_in / file.path).exists():
                waiting.move_to(root / file.path)

        root.for_each(lambda path: (root / path).remove(), manifest.replaced)
        root.for_each(move, manifest.files())
        for folder in {(root / path).parent.path for path in manifest.replaced} - {root.path}:
            if not root.at(folder).entries():
                root.at(folder).remove()
        emptied = {file.waiting_in for file in manifest.files() if file.waiting_in is not None}
        for file in manifest.files():
            file.waiting_in = None
        manifest.replaced = []
        self._write(manifest)
        for workspace in emptied:
            (root / workspace).remove()

    def set_unlisted_files_aside(self) -> list[str]:
        """Returns their paths. They are not ours, so they are not deleted."""
        root, listed = self.folder.root, {file.path for file in self.manifest.files()}
        present = [
            f"{folder}/{entry.base_name}" for folder in paths.STUDENT_ROWS for entry in (root / folder).entries()
        ]
        unlisted = [path for path in present if path not in listed and "/." not in path]
        for path in unlisted:
            (root / path).move_to(root / UNLISTED / self.workspace.name / path)
        return unlisted

    def discard_unlisted_trials(self) -> None:
        """For after a command has ended well."""
        listed = {(self.folder.root / trial.folder).path for trial in self.manifest.trials}
        for trial in self.folder.trials():
            if trial.root.path not in listed:
                trial.root.remove()

    def discard_work(self, keep_fits: bool = False) -> None:
        """Deletes what has been written and not committed."""
        on_disk = self.folder.check_usable()
        if on_disk is not None and _has_waiting_files(on_disk):
            return  # A commit was cut short, so some of it belongs to the run.
        work = self.folder.root / WORK
        for entry in work.entries():
            if not (keep_fits and entry.base_name.startswith(_RESUMABLE)):
                work.at(entry.path).remove()
        if not work.entries():
            work.remove()


def _has_waiting_files(manifest: Manifest) -> bool:
    return any(file.waiting_in is not None for file in manifest.files())
