"""Trends across the runs in a folder, and pruning the old ones."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime

import pandas as pd

from coldstart.monitoring.verdicts import PASS, health_of
from coldstart.monitoring.window import moment
from coldstart.run_tables import RunTables
from kt_core.errors import RunFolderError
from kt_core.storage import paths
from kt_core.storage.draft import Draft
from kt_core.storage.location import Location
from kt_core.storage.lock import locked
from kt_core.storage.run_folder import MANIFEST, RunFolder

_DEEPEST = 12
# Any of these marks a folder as a run, so that one which has lost its manifest is not passed over.
_SIGNS_OF_A_RUN = (MANIFEST, paths.GATES, paths.CENSUS)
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
    "health",
]


@dataclass(frozen=True)
class History:
    folder: Location
    runs: list[RunTables]  # By date. Unfinished ones too: they may depend on others.
    problems: list[str]

    @classmethod
    def of(cls, path: str) -> History:
        folder = Location.of(path)
        runs, problems = [], []
        for run in run_folders(folder):
            try:
                runs.append(RunTables(run, run.read_manifest()))
            except RunFolderError as error:
                problems.append(str(error))
        if not runs:
            raise RunFolderError(
                " ".join([f"{folder} holds no runs. Name the folder that the runs are in.", *problems])
            )
        return cls(folder, sorted(runs, key=date_of), problems)

    def name_of(self, run: RunTables) -> str:
        return run.folder.root.path[len(self.folder.path) + 1 :] or run.folder.root.name

    def table(self) -> pd.DataFrame:
        """`auc_within_fold` over all responses, early and late. A run with no results has one row."""
        parts = []
        for run in self.runs:
            labels = {"date": date_of(run), "run": self.name_of(run), "status": _status_of(run)}
            labels["health"] = self._health_of(run) or labels["status"]
            if not run.ledger.finished or run.is_empty:
                parts.append(pd.DataFrame([labels]))
                continue
            wanted = [("scope", "=", "overall"), ("metric", "=", "auc_within_fold")]
            wanted_ranges = ("opportunities", "in", [run.evaluation.early, run.evaluation.late])
            try:
                parts.append(run.read("metrics", filters=[*wanted, wanted_ranges]).to_pandas().assign(**labels))
            except RunFolderError as error:
                self.problems.append(str(error))
                parts.append(pd.DataFrame([labels | {"status": "damaged", "health": "damaged"}]))
        return (
            pd.concat(parts, ignore_index=True)
            .reindex(columns=COLUMNS)
            .astype({"responses": "Int64", "students": "Int64"})
        )

    def _health_of(self, run: RunTables) -> str | None:
        try:
            return health_of(run.gates) if run.ledger.finished else None
        except RunFolderError as error:
            self.problems.append(str(error))
            return "damaged"

    def prune(self, before: str) -> tuple[list[str], list[str]]:
        """Drop the student-level rows of runs dated earlier. Returns the runs pruned, and those spared."""
        if self.problems:
            raise RunFolderError(
                f"Nothing is pruned, since a run that cannot be read may need others. {self.problems[0]}"
            )
        cutoff = moment("--prune-before", before, datetime.now(UTC))
        needed = {run.ledger.settings[name] for run in self.runs for name in ("models_from", "baseline")}
        needed |= {identity for run in self.runs for identity in run.ledger.depends_on}
        pruned, spared = [], []
        for run in self.runs:
            # A run with no window is as old as the day it was made, however old its log.
            date = datetime.fromisoformat(run.ledger.window.until or run.ledger.created)
            if cutoff is None or date >= cutoff or not run.ledger.finished or run.ledger.stages.prepare is None:
                continue
            if needed & {str(run.folder), run.ledger.stages.prepare.id}:
                spared.append(self.name_of(run))
            elif _prune(run.folder):
                pruned.append(self.name_of(run))
        return pruned, spared


def _status_of(run: RunTables) -> str | None:
    ledger = run.ledger
    if not ledger.finished:
        return "unfinished"
    if run.is_empty:
        return "empty"
    if ledger.status == PASS and not (ledger.settings["gates"] or ledger.settings["baseline"]):
        return "no gates"
    return ledger.status


def date_of(run: RunTables) -> datetime:
    """The end of its window; with none, its last response; with no times, when it was made."""
    ledger = run.ledger
    latest = max((facts.latest for facts in ledger.systems.values() if facts.latest), default=None)
    return datetime.fromisoformat(ledger.window.until or latest or ledger.created).astimezone(UTC)


def run_folders(folder: Location) -> list[RunFolder]:
    """Each once, under its own name rather than that of a link to it."""
    # Of the names for one folder the last is kept, so links are sorted first.
    found = sorted(_runs_under(folder, _DEEPEST), key=lambda run: run.root.resolved() == str(run))
    return list({run.root.resolved(): run for run in found}.values())


def _runs_under(folder: Location, depth: int) -> list[RunFolder]:
    entries = [] if folder.info().is_file else folder.entries()
    if any((folder / sign).exists() for sign in _SIGNS_OF_A_RUN):
        return [RunFolder(folder)]
    if depth == 0:
        return []
    inner = [folder.at(entry.path) for entry in entries if not entry.is_file]
    return [run for one in inner for run in _runs_under(one, depth - 1)]


def _prune(run: RunFolder) -> bool:
    """Whether there was anything to delete."""
    with locked(run.root):
        for trial in run.trials():
            trial.root.remove()  # The run's own tables hold what came of it.
        draft = Draft(run)
        manifest = draft.manifest
        if manifest.pruned and not manifest.replaced:
            return False
        for output in manifest.outputs():
            output.files = [file for file in output.files if file.path.partition("/")[0] not in paths.STUDENT_ROWS]
        manifest.pruned = True
        draft.commit()
        draft.discard_work()
    return True
