"""Erasing students from stored runs. Each file that has their rows is written anew, and the ledger's counts follow."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from coldstart import console
from coldstart.monitoring.history import run_folders
from coldstart.monitoring.known_students import has_loose_ids
from coldstart.monitoring.window import microseconds
from kt_core.errors import RunFolderError
from kt_core.manifest import Fit, Manifest, Output, PrepareStage, StoredFile
from kt_core.storage import paths, version_1
from kt_core.storage.draft import UNLISTED, Draft
from kt_core.storage.location import Location, table_of
from kt_core.storage.lock import locked
from kt_core.storage.run_folder import MANIFEST, RunFolder
from kt_core.training_sample import key_of
from kt_spark.arrays import mask, plain
from kt_spark.logs.values.ids import canonical_ids, loose_form
from kt_spark.prepare.census import CENSUS_CELL, census_of
from kt_spark.prepare.evidence.account import FORGOTTEN

_WHAT_REMAINS = (
    "What remains: fitted weights, metrics, counts and reports, which learned from these rows and name no student. To "
    "remove their influence too, fit again. The log itself, mastery files and saved model files are not touched: erase "
    "the rows in the log, or the next run reads them again."
)


def forget(folder: str, students: Sequence[str], system: str | None) -> None:
    """A run that cannot be changed does not keep the others from being so. It is named in the error at the end."""
    runs = run_folders(Location.of(folder))
    if not runs:
        raise RunFolderError(f"{folder} holds no runs. Name a run, or the folder that the runs are in.")
    problems, n_changed = [], 0
    for run in runs:
        try:
            with locked(run.root):
                removed = sum((_Erasure(one, students, system).run() for one in (*run.trials(), run)), Counter())
        except RunFolderError as error:
            problems.append(str(error))
            continue
        if removed:
            n_changed += 1
            console.show(f"{run}: removed {', '.join(f'{n:,} rows of {table}' for table, n in removed.items())}.")
        if (run.root / UNLISTED).exists():
            problems.append(f"{run.root / UNLISTED} holds files that coldstart did not write. Search them yourself.")
    console.show(
        f"Found in {n_changed} of {len(runs)} runs. {_WHAT_REMAINS if n_changed else 'Check the spelling of the id.'}"
    )
    if problems:
        raise RunFolderError("\n".join(["These may still hold the rows. Mend them, and run this again:", *problems]))


class _Erasure:
    """In one run, whose lock the caller holds."""

    def __init__(self, folder: RunFolder, students: Sequence[str], system: str | None) -> None:
        self._folder, self._system = folder, system
        self._written = pa.array(students, pa.string())
        self._removed = Counter[str]()
        self._ids: dict[str, set[str]] = defaultdict(set)  # As the run spells them, by system.

    def run(self) -> Counter[str]:
        """The rows removed, by table."""
        if not (self._folder.root / MANIFEST).exists() and self._folder.root.parent.name == paths.TRIALS:
            self._folder.root.remove()  # It was cut short before it had written anything whole.
            return self._removed
        self._draft = draft = Draft(self._folder)
        draft.discard_work()  # What a command left when it was cut short may have the rows too.
        manifest, prepared = draft.manifest, draft.manifest.stages.prepare
        self._are_loose = has_loose_ids(manifest)
        layout = prepared and prepared.layout()
        if prepared is not None:
            if responses := self._rewrite(prepared).get(paths.RESPONSES):
                self._uncount_responses(manifest, prepared, pa.concat_tables(responses))
            self._drop_hashes(manifest, prepared)
        for fit in manifest.fits.values():
            for output in (fit, *fit.parts):
                for rows in self._rewrite(output).get(paths.PREDICTIONS, []):
                    _uncount_predictions(fit, rows.to_pandas())
            if prepared is not None and fit.layout == layout:
                fit.layout = prepared.layout()
        if self._removed or manifest.replaced:
            draft.commit()
            draft.discard_work()
        return self._removed

    def _spelled(self, ids: pa.Array) -> pa.Array:
        return loose_form(canonical_ids(ids)) if self._are_loose else canonical_ids(ids)

    def _typed(self) -> set[str]:
        """The ids as they were given, and as a run would spell them."""
        return {*self._written.to_pylist(), *self._spelled(self._written).drop_null().to_pylist()}

    def _is_theirs(self, rows: pa.Table) -> np.ndarray:
        ids = rows["student"].combine_chunks().dictionary_encode()
        found = pc.is_in(self._spelled(ids.dictionary), self._spelled(self._written).drop_null()).take(ids.indices)
        if "problem" in rows.column_names:
            # A row with too many fields is quoted in its problem, and may have its id in any column.
            fields = "|".join(map(re.escape, self._typed()))
            quotes_them = pc.match_substring_regex(rows["problem"], rf"fields where the header.* in .*\b({fields})\b")
            found = pc.or_kleene(found, quotes_them.combine_chunks())
        return mask(
            found if self._system is None else pc.and_(found, pc.equal(rows["system"].combine_chunks(), self._system))
        )

    def _rewrite(self, output: Output) -> dict[str, list[pa.Table]]:
        """Returns the rows taken out of its files, by table."""
        taken, files = defaultdict(list), []
        for file in output.files:
            table = file.path.partition("/")[0]
            if table not in paths.STUDENT_ROWS or not (is_theirs := self._find(file)).any():
                files.append(file)
                continue
            rows = self._folder.read_table(file)
            files += self._draft.workspace.write_student_rows(file.path, rows.filter(~is_theirs))
            taken[table].append(rows.filter(is_theirs))
            self._removed[table] += int(is_theirs.sum())
            if table != paths.QUARANTINE:
                for row in taken[table][-1].group_by(["system", "student"]).aggregate([]).to_pylist():
                    self._ids[row["system"]].add(row["student"])
        output.files = files
        return taken

    def _find(self, file: StoredFile) -> np.ndarray:
        names = ["system", "student"]
        if file.path.startswith(paths.QUARANTINE):
            names.append("problem")
        return self._is_theirs(self._folder.read_table(file, columns=names, read_dictionary=["student"]))

    def _replace(self, prepared: PrepareStage, path: str, table: pa.Table) -> None:
        new = self._draft.workspace.write_table(path, table)
        prepared.files = [new if file.path == path else file for file in prepared.files]

    def _uncount_responses(self, manifest: Manifest, prepared: PrepareStage, rows: pa.Table) -> None:
        stored, split_at = self._folder.read_table(prepared.file(paths.CENSUS)), manifest.window.trains_before
        census = stored.to_pandas().set_index(CENSUS_CELL)
        theirs = census_of(rows, microseconds(pd.Timestamp(split_at) if split_at else None)).set_index(CENSUS_CELL)
        left = census.sub(theirs[census.columns].reindex(census.index, fill_value=0)).query("responses > 0")
        self._replace(prepared, paths.CENSUS, table_of(left.reset_index(), stored.schema))
        for system, own in plain(rows).to_pandas().drop_duplicates(["system", "response_id"]).groupby("system"):
            facts = manifest.systems[system]
            facts.students -= own["student"].nunique()
            facts.scored -= int(own["scored"].sum())
            facts.rows.kept -= len(own)
            manifest.rows.kept -= len(own)
            for account in (facts.rows, manifest.rows):
                account.dropped[FORGOTTEN] = account.dropped.get(FORGOTTEN, 0) + len(own)

    def _drop_hashes(self, manifest: Manifest, prepared: PrepareStage) -> None:
        """A run that was fitted keeps a hash of each student's id, even once it is pruned."""
        systems = [name for name in manifest.systems if self._system in (None, name)]
        pairs = [(system, student) for system in systems for student in self._typed() | self._ids[system]]
        keys = key_of(*(pa.array([pair[k] for pair in pairs], pa.string()) for k in (0, 1)))
        for path in (paths.STUDENTS, version_1.FOLDS):
            if file := prepared.find(path):
                table = self._folder.read_table(file)
                is_theirs = np.isin(table["key"] if path == paths.STUDENTS else table.to_pandas().index, keys)
                if is_theirs.any():
                    self._replace(prepared, path, table.filter(~is_theirs))
                    self._removed["hashed ids"] += int(is_theirs.sum())


def _uncount_predictions(fit: Fit, rows: pd.DataFrame) -> None:
    fit.missing -= int(rows["p"].isna().sum())
    of_systems = [(fit.systems[system], own) for system, own in rows.groupby("system") if system in fit.systems]
    for counts, own in [(fit, rows), *of_systems]:
        counts.rows -= len(own)
        counts.fallback -= int(own["fallback"].sum())
        counts.with_state -= int(own["p_mastered"].notna().sum())
