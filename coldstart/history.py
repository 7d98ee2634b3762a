"""Trends across the runs in a folder, and pruning the old ones."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime

import pandas as pd

from coldstart.results import Results
from coldstart.window import moment
from kt_core.errors import RunFolderError
from kt_core.lock import locked
from kt_core.run_folder import RunFolder
from kt_core.storage import Location

_DEEPEST = 3
COLUMNS = [
    "date",
    "run",
    "status",
    "system",
    "model",
    "opportunities",
    "value",
    "low",
    "high",
    "responses",
    "students",
]


@dataclass(frozen=True)
class History:
    folder: Location
    runs: list[Results]  # By date. Unfinished ones too: they may depend on others.
    problems: list[str]

    @classmethod
    def of(cls, path: str) -> History:
        folder = Location.of(path)
        runs, problems = [], []
        for run in _run_folders(folder, _DEEPEST):
            try:
                runs.append(Results(run, run.read_manifest()))
            except RunFolderError as error:
                problems.append(str(error))
        if not runs:
            raise RunFolderError(
                " ".join([f"{folder} holds no runs. Name the folder that the runs are in.", *problems])
            )
        return cls(folder, sorted(runs, key=date_of), problems)

    def name_of(self, run: Results) -> str:
        return run.folder.root.path[len(self.folder.path) + 1 :] or run.folder.root.name

    def table(self) -> pd.DataFrame:
        """`auc_within_fold` over all responses, early and late. A run with no results has one row."""
        parts = []
        for run in self.runs:
            labels = {"date": date_of(run), "run": self.name_of(run), "status": run.manifest.get("status")}
            if not run.manifest["finished"] or run.is_empty:
                parts.append(pd.DataFrame([labels | {"status": "empty" if run.manifest["finished"] else "unfinished"}]))
                continue
            wanted = [("scope", "=", "overall"), ("metric", "=", "auc_within_fold")]
            wanted_ranges = ("opportunities", "in", [run.evaluation.early, run.evaluation.late])
            rows = run.folder.read_table(run.folder.table("metrics"), filters=[*wanted, wanted_ranges])
            parts.append(rows.to_pandas().assign(**labels))
        return (
            pd.concat(parts, ignore_index=True)
            .reindex(columns=COLUMNS)
            .astype({"responses": "Int64", "students": "Int64"})
        )

    def prune(self, before: str) -> tuple[list[str], list[str]]:
        """Drop the student-level rows of runs dated earlier. Returns the runs pruned, and those spared."""
        if self.problems:
            raise RunFolderError(
                f"Nothing is pruned, since a run that cannot be read may need others. {self.problems[0]}"
            )
        cutoff = moment("--prune-before", before, datetime.now(UTC))
        needed = {run.manifest["settings"][name] for run in self.runs for name in ("models_from", "baseline")}
        needed |= {identity for run in self.runs for identity in run.manifest.get("depends_on", [])}
        pruned, spared = [], []
        for run in self.runs:
            # A run with no window is as old as the day it was made, however old its log.
            date = datetime.fromisoformat(run.manifest["window"]["until"] or run.manifest["created"])
            if cutoff is None or date >= cutoff or not run.manifest["finished"] or run.is_empty:
                continue
            if needed & {str(run.folder), run.manifest["stages"]["prepare"]["id"]}:
                spared.append(self.name_of(run))
            elif _prune(run.folder):
                pruned.append(self.name_of(run))
        return pruned, spared


def date_of(run: Results) -> datetime:
    """The end of its window; with none, its last response; with no times, when it was made."""
    manifest = run.manifest
    latest = max(
        (system["latest"] for system in manifest.get("systems", {}).values() if system["latest"]),
        default=None,
    )
    return datetime.fromisoformat(manifest["window"]["until"] or latest or manifest["created"]).astimezone(UTC)


def _run_folders(folder: Location, depth: int) -> list[RunFolder]:
    if (folder / "manifest.json").exists():
        return [RunFolder(folder)]
    inner = (
        [folder.at(entry.path) for entry in folder.entries() if not entry.is_file]
        if depth and not folder.info().is_file
        else []
    )
    return [run for one in inner for run in _run_folders(one, depth - 1)]


def _prune(run: RunFolder) -> bool:
    with locked(run.root):
        manifest = run.read_finished()
        student_rows = [location for location in (run.responses, run.predictions, run.quarantine) if location.exists()]
        run.write_manifest(manifest | {"pruned": True})
        for location in student_rows:
            location.remove()
    return bool(student_rows)
