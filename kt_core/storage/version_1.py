"""Opening a run of format version 1, whose manifest listed no files.

`migrate` makes the ledger from the files that are there, and holds them against the counts that version 1 did keep.
A file that should be there and is not gets an entry too, so that it is refused as any lost file is.
The other functions give the content of a version 1 file as version 2 has it.
"""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kt_core.manifest import (
    EvaluateStage,
    Fit,
    FitPart,
    Manifest,
    ModelDescription,
    PrepareStage,
    Stage,
    StoredFile,
    count_rows,
)
from kt_core.schemas import DEGREES, PREDICTIONS, with_extra_columns
from kt_core.settings import Reading
from kt_core.storage import paths
from kt_core.storage.location import Location

# Each item, and a hash of the one fold that holds all its responses, or 0.
ITEMS = "models/items.parquet"
# Only where the log gave the folds: a hash of each student's fold, indexed by a hash of the student.
FOLDS = "models/folds.parquet"
_NO_SIZE = -1
_PART_KEYS = ("system", "skills", "folds")
_CATALOG_NAMES = {
    "kt_ray.models.bkt:BKT": "bkt",
    "kt_ray.models.pfa:PFA": "pfa",
    "kt_ray.models.dkvmn:DKVMN": "dkvmn",
    "kt_ray.models.skill_mean:SkillMean": "skill-mean",
    "kt_ray.models.elo:Elo": "elo",
    "kt_ray.models.best_lr:BestLR": "best-lr",
    "kt_ray.models.dkt:DKT": "dkt",
    "kt_ray.models.simplekt:SimpleKT": "simplekt",
    "kt_ray.models.boost:Boost": "boost",
}
_NEURAL_MODELS = ("dkvmn", "dkt", "simplekt")
# The defaults that have changed since, as (setting, value).
_NEURAL_DEFAULTS = [("optimizer", "adam"), ("min_gain", 0.0)]
OLD_DEFAULTS: dict[str, list[tuple[str, Any]]] = {
    "dkvmn": [*_NEURAL_DEFAULTS, ("patience", 3), ("batch_size", 32), ("batch_size", 256)],  # 256 for dkvmn-apart.
    "simplekt": [*_NEURAL_DEFAULTS, ("batch_size", 16), ("learning_rate", 0.003)],
    "boost": [("trees", 300), ("learning_rate", 0.08), ("leaves", 40)],
}
_UNCHANGED = ("finished", "status", "pruned", "created", "settings", "window", "versions", "timings", "inputs", "rows")


def migrate(stored: dict[str, Any], root: Location) -> Manifest:
    files = _Files(root)
    systems = {
        name: facts | {"tested_folds": list(range(len(facts["folds"]))), "training_share": _share(stored, name)}
        for name, facts in stored.get("systems", {}).items()
    }
    kept = {name: stored[name] for name in (*_UNCHANGED, "depends_on") if name in stored}
    manifest = Manifest.model_validate(kept | {"systems": systems})
    stages, old = manifest.stages, stored["stages"]
    if "prepare" in old:
        stages.prepare = _prepare(old["prepare"], manifest, files)
    for name, fit in stored["fits"].items():
        if fit["finished"]:
            manifest.fits[name] = _fit(name, fit, manifest, files)
    if "fit" in old:
        stages.fit = Stage(**old["fit"], format_version=1, files=[files.entry(paths.table("parameters"))])
    if "evaluate" in old:
        tables = [files.entry(paths.table(name)) for name in old["evaluate"]["tables"]]
        stages.evaluate = EvaluateStage(**old["evaluate"], format_version=1, files=tables)
    if manifest.finished or "report" in old:
        stages.report = Stage(id=old.get("report", {}).get("id", ""), format_version=1, files=_report(stored, files))
    listed = {file.path for file in manifest.files()}
    unfinished = files.starting_with(f"{paths.RESPONSES}/", f"{paths.PREDICTIONS}/", f"{paths.MODELS}/")
    if not manifest.finished:
        manifest.replaced = [path for path in unfinished if path not in listed]
    return manifest


class _Files:
    """What the folder holds."""

    def __init__(self, root: Location) -> None:
        self.root = root
        entries = (entry for entry in root.entries(recursive=True) if entry.is_file)
        self.sizes = {entry.path[len(root.path) + 1 :]: entry.size for entry in entries}

    def starting_with(self, *starts: str) -> list[str]:
        return [path for path in self.sizes if path.startswith(starts) and "/." not in path]

    def entry(self, path: str) -> StoredFile:
        """One that is lost or cannot be parsed gets a size that no file has."""
        location = self.root / path
        try:
            rows = None
            if path.endswith(".parquet"):
                rows = pq.read_metadata(location.path, filesystem=location.filesystem).num_rows
            elif path.endswith(".json"):
                location.read_json()
            return StoredFile(path=path, size=self.sizes[path], rows=rows)
        except (KeyError, OSError, ValueError):
            return StoredFile(path=path, size=_NO_SIZE)

    def of_table(self, start: str, rows: int | None) -> list[StoredFile]:
        """The files whose paths start so, which must hold this many rows."""
        entries = [self.entry(path) for path in self.starting_with(start) if path.endswith(".parquet")]
        if rows is not None and rows != count_rows(entries):
            entries.append(StoredFile(path=f"{start}*", size=_NO_SIZE))
        return entries


def _share(stored: dict[str, Any], system: str) -> float:
    of_fits = (fit.get("systems", {}).get(system, {}) for fit in stored["fits"].values())
    return min((fit.get("smallest_training_share", 1.0) for fit in of_fits), default=1.0)


def _prepare(old: dict[str, Any], manifest: Manifest, files: _Files) -> PrepareStage:
    census = files.entry(paths.CENSUS)
    own = [census]
    if not old["settings"]["only_active_students"]:
        own.append(files.entry(ITEMS))
        if any("fold" in log.columns for log in manifest.inputs.values()):
            own.append(files.entry(FOLDS))
    if not manifest.pruned:
        rows = None
        if census.rows is not None:
            rows = pc.sum((files.root / paths.CENSUS).read_table()["responses"]).as_py()
        own += files.of_table(f"{paths.RESPONSES}/", rows) + files.of_table(f"{paths.QUARANTINE}/", None)
    readings = {name: Reading(**reading).identity() for name, reading in old["settings"]["systems"].items()}
    settings = old["settings"] | {"systems": readings}
    return PrepareStage(**old | {"settings": settings}, format_version=1, files=own)


def _fit(name: str, old: dict[str, Any], manifest: Manifest, files: _Files) -> Fit:
    counts = ("rows", "fallback", "with_state", "seconds")
    systems = {system: {key: own[key] for key in counts} for system, own in old.get("systems", {}).items()}
    kept = {key: old[key] for key in ("id", "kind", "settings", "missing", *counts) if key in old}
    fit = Fit.model_validate(kept | {"systems": systems, "basis": manifest.basis(), "format_version": 1})
    if not manifest.pruned:
        fit.files = files.of_table(f"{paths.PREDICTIONS}/{paths.file_name(name)}.", fit.rows)
    if fit.kind == "given":
        return fit
    settings = old["settings"]
    model = _CATALOG_NAMES.get(settings["class"], settings["class"])
    added = {"min_gain": 0.0} if model in _NEURAL_MODELS else {}  # Any gain kept training going.
    fit.description = ModelDescription(
        model=model,
        candidates=[one | added for one in settings["candidates"]],
        sources={settings["class"]: settings["code"]} if settings["code"] else {},
    )
    fit.weights = settings.get("source", fit.id)
    fit.settings = {"model": fit.description.model, "candidates": fit.description.candidates}
    if fit.kind == "frozen":
        fit.settings["saved_models"] = fit.weights
    for part in old["parts"]:
        receipt = files.entry(paths.saved_model(name, part, "json"))
        fit.files.append(receipt)
        if fit.kind == "fitted":
            saved = [files.entry(paths.saved_model(name, part, ending)) for ending in ("safetensors", "parquet")]
            if receipt.size == _NO_SIZE:
                fit.files += saved
            else:
                said = (files.root / receipt.path).read_json()
                fit.parts.append(FitPart(name=part, files=saved, **{key: said[key] for key in _PART_KEYS}))
    return fit


def _report(stored: dict[str, Any], files: _Files) -> list[StoredFile]:
    """Version 1 kept no list of the pages and pictures, and nothing reads them, so they are taken as they are."""
    needed = [paths.GATES]
    if stored["settings"]["baseline"] and "report" in stored["stages"]:
        needed.append(paths.table("changes"))
    others = files.starting_with(paths.REPORT, paths.PROMETHEUS, "tables/", "figures/")
    return [files.entry(path) for path in (*needed, *others)]


def parameters(table: pa.Table, fits: dict[str, Fit]) -> pa.Table:
    """PFA's `easiness` was called `difficulty`, and no parameter was an item's."""
    pfa_models = [name for name, fit in fits.items() if fit.description and fit.description.model == "pfa"]
    is_easiness = pc.and_(
        pc.is_in(table["model"], pa.array(pfa_models, pa.string())), pc.equal(table["parameter"], "difficulty")
    )
    renamed = pc.if_else(is_easiness, "easiness", table["parameter"])
    table = table.set_column(table.column_names.index("parameter"), "parameter", renamed)
    return table.append_column("item", pa.nulls(len(table), pa.string()))


def result_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Every interval was clustered by student. The other columns that version 1 lacked are null."""
    columns = {name: table[name] for name in table.column_names}
    if "students" in columns:
        columns[DEGREES] = pc.subtract(columns["students"], 1)
    return pa.table({name: columns.get(name, pa.nulls(len(table))) for name in schema.names}).cast(schema)


def census(table: pa.Table) -> pa.Table:
    """No split kept a response from training."""
    return table.append_column("trainable", table["responses"])


def with_skill_seen(predictions: pa.Table) -> pa.Table:
    """Version 1 had no `skill_seen`. A row got the fallback exactly where that would have been false."""
    if "skill_seen" in predictions.column_names:
        return predictions
    return predictions.append_column("skill_seen", pc.invert(predictions["fallback"]))


def predictions(table: pa.Table) -> pa.Table:
    table = with_skill_seen(table)
    return with_extra_columns(PREDICTIONS, {name: table[name] for name in table.column_names})
