"""`manifest.json` as types. It is a ledger: every file of a run, and what each stage's result depended on.

Readers open the files that are listed here and no others, and refuse one that is not as it was written.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from kt_core.settings import Columns, Evaluation, Reading

PRODUCT = "kt-coldstart"
FORMAT_VERSION = 2


def digest(identity: Any) -> str:
    """A short name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class StoredFile(Record):
    path: str  # From the run folder.
    size: int  # In bytes.
    rows: int | None = None  # For a table.
    # CRC-32, for a file that is read whole. The large ones have the id of their content in their names instead.
    checksum: int | None = None
    # The folder inside the run where the file was written, until it has been moved to its path.
    waiting_in: str | None = None


def count_rows(files: Iterable[StoredFile]) -> int:
    return sum(file.rows or 0 for file in files)


class Output(Record):
    """The files that one piece of work wrote."""

    files: list[StoredFile] = []

    def find(self, path: str) -> StoredFile | None:
        return next((file for file in self.files if file.path == path), None)

    def file(self, path: str) -> StoredFile:
        return {file.path: file for file in self.files}[path]

    def within(self, folder: str) -> list[StoredFile]:
        return [file for file in self.files if file.path.startswith(f"{folder}/")]


class Stage(Output):
    # A digest of everything that the stage's result depends on. Work is reused only under an equal id.
    id: str
    # Of its files, which stay as they are when an older run is opened.
    format_version: int = FORMAT_VERSION


class PrepareStage(Stage):
    settings: dict[str, Any]
    # By log. A log with the same fingerprint is not read again; one with None always is.
    fingerprints: dict[str, str | None]
    release: str | None = None  # A digest of the code that read the logs.
    # The `max_training_responses` that the training samples were cut down to, or None if they hold everyone.
    sampled_to: int | None = None
    # For each file of `training/`: the systems that it has, and the lowest and highest `lot` of each.
    training_lots: dict[str, dict[str, tuple[float, float]]] = {}

    def layout(self) -> str:
        """A digest of how the responses are dealt among files, which depends on the cluster that wrote them."""
        return digest([[file.path, file.rows, file.size] for file in self.within("responses")])


class EvaluateStage(Stage):
    tables: list[str]
    settings: Evaluation
    predictions: int
    top_skills: dict[str, list[str]]
    groups_withheld: dict[str, int]


class Stages(Record):
    """Each is None until it is finished."""

    prepare: PrepareStage | None = None
    fit: Stage | None = None
    evaluate: EvaluateStage | None = None
    report: Stage | None = None


class PredictionCounts(Record):
    rows: int = 0
    fallback: int = 0
    with_state: int = 0  # Rows that have P(mastered).
    seconds: float = 0.0  # Of CPU time, to fit and to predict.

    @classmethod
    def summed(cls, counts: Iterable[PredictionCounts]) -> PredictionCounts:
        listed = list(counts)
        totals = {name: sum(getattr(one, name) for one in listed) for name in PredictionCounts.model_fields}
        return PredictionCounts.model_validate(totals | {"seconds": round(totals["seconds"], 3)})


class FitPart(Output):
    """Fitted models that are saved together: some skills of a per-skill model, or one fold of a whole-log model."""

    name: str
    system: str
    skills: tuple[str, str] | None  # The first and the last.
    folds: tuple[int, ...]
    seconds: float = 0.0  # Of CPU time.
    was_given_gpu: bool = False
    # What it ran on: `cpu`, or a GPU's name. None where that is not known.
    device: str | None = None


class ModelDescription(Record):
    model: str  # The name of a built-in model, or `package.module:Class`.
    candidates: list[dict[str, Any]]  # Its settings; several sets of them, if it chooses among them.
    # For a user's own model, a digest of the source of its class and of each thing that the class uses.
    sources: dict[str, str] = {}


class Fit(Stage, PredictionCounts):
    """One model's predictions: made by fitting it, by a saved fit of another run, or elsewhere."""

    kind: Literal["fitted", "frozen", "given"]
    settings: dict[str, Any]  # What the user chose. It is replaced only under --overwrite.
    basis: str  # `Manifest.basis` when it was made.
    description: ModelDescription | None = None
    own_code: str | None = None  # A digest of all of the user's code and data that the model uses.
    weights: str | None = None  # A digest of what it learned. Equal digests mean the same models.
    # The `PrepareStage.layout` whose files its own match, row for row. None if they match none.
    layout: str | None = None
    missing: int = 0  # Rows for which a given prediction is null.
    systems: dict[str, PredictionCounts] = {}
    parts: list[FitPart] = []

    def all_files(self) -> list[StoredFile]:
        return [*self.files, *(file for part in self.parts for file in part.files)]

    def predictions(self) -> list[StoredFile]:
        return Output(files=self.all_files()).within("predictions")

    def saved_models(self) -> list[StoredFile]:
        return Output(files=self.all_files()).within("models")


class RowAccount(Record):
    """Rows read always equal rows kept plus rows dropped."""

    read: int = 0
    kept: int = 0
    dropped: dict[str, int] = {}  # By reason.


class SystemFacts(Record):
    rows: RowAccount
    kept_with: dict[str, int]  # Responses kept, by the rules that applied to them.
    students: int
    scored: int
    retry_share: float
    latest: str | None  # The time of the last response.
    earliest: str | None = None  # And of the first.
    # The rows from `since` on that were dropped, by reason. None in a run of format version 1.
    dropped_in_window: dict[str, int] | None = None
    digest: str  # Of the responses kept.
    notes: list[str]
    input: str  # The name of its log in `inputs`.
    folds: list[str]  # Their labels, in the order in which they are numbered.
    # The folds whose students are predicted: all of them, unless the log gives a training side and a test side.
    tested_folds: list[int]
    retries_dropped: bool
    # The smallest share of a fold's training responses that its training sample holds.
    training_share: float = 1.0
    training_students: int | None = None  # In a trial of a training size: that size, if every fold has so many.
    clusters: int | None = None  # Under `split: column:NAME`, how many schools or classes it has.


class InputFacts(Record):
    """How one log was read."""

    format: str
    columns: dict[str, str]
    logs: list[str]
    side_tables: dict[str, str]
    fingerprint: str
    rules: dict[str, Any]
    files: int | None = None  # None for a table of Spark's catalog.
    bytes: int | None = None
    skipped_files: list[str] = []
    skill_models: list[str] = []
    number_features: list[str] = []  # By their names in `responses`. The other features are categories.
    # Files that were not read, since their names or statistics show that all their rows come from `until` on.
    files_after_until: int = 0

    def reading(self, named: Columns) -> Reading:
        """For reading another log like it: with what this one settled, such as its separator of skills."""
        return Reading.model_validate(self.rules | {"columns": named})


class WindowDates(Record):
    since: str | None = None
    until: str | None = None
    as_of: str | None = None
    trains_before: str | None = None  # Under `split: time:DATE`.
    asked: dict[str, str | None] = {}  # The settings that these dates were worked out from.


class Trial(Record):
    """The same models on other folds, or with fewer training students. Each is a run of its own, inside this one."""

    repeat: int  # From 0, which has the run's own folds.
    training_students: int | None
    folder: str = ""  # From the run folder.
    fit_id: str | None = None  # That of its fit stage.

    @property
    def name(self) -> str:
        parts = []
        if self.training_students:
            parts.append(f"students-{self.training_students}")
        if self.repeat:
            parts.append(f"repeat-{self.repeat + 1}")
        return "-".join(parts)


class Manifest(Record):
    product: str = PRODUCT
    format_version: int = FORMAT_VERSION
    finished: bool = False
    status: str | None = None  # Of its gates.
    pruned: bool = False
    created: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    settings: dict[str, Any] = {}
    window: WindowDates = Field(default_factory=WindowDates)
    versions: dict[str, str] = {}
    timings: dict[str, float] = {}
    task_seconds: dict[str, list[float]] = {}  # The CPU time of each Ray task, by step: `fit` or `predict`.
    inputs: dict[str, InputFacts] = {}
    systems: dict[str, SystemFacts] = {}
    rows: RowAccount = Field(default_factory=RowAccount)
    depends_on: list[str] = []  # The prepare ids of its source and baseline runs.
    stages: Stages = Field(default_factory=Stages)
    fits: dict[str, Fit] = {}
    trials: list[Trial] = []
    replaced: list[str] = []  # Paths that are no longer part of the run, and may not have been deleted yet.

    def outputs(self) -> Iterator[Output]:
        stages = self.stages
        yield from filter(None, (stages.prepare, stages.fit, stages.evaluate, stages.report))
        for fit in self.fits.values():
            yield fit
            yield from fit.parts

    def files(self) -> list[StoredFile]:
        return [file for output in self.outputs() for file in output.files]

    def predictions(self, models: list[str] | None = None) -> list[StoredFile]:
        return [file for name in models or self.fits for file in self.fits[name].predictions()]

    def basis(self) -> str:
        """A digest of the responses and the training samples. Only fits with one basis can be compared."""
        systems = {
            name: [facts.digest, facts.tested_folds, facts.training_share]
            for name, facts in self.systems.items()
            if facts.rows.kept
        }
        prepared = self.stages.prepare
        settings = prepared.settings if prepared else {}
        held_out = [settings[name] for name in ("hold_out", "trains_before") if name in settings]
        return digest([systems, prepared.sampled_to if prepared else None, *held_out])

    def forget_report(self) -> None:
        self.stages.report, self.finished, self.status = None, False, None

    def forget_results(self) -> None:
        """For when the predictions change: all that was made from them is out of date."""
        self.stages.evaluate = None
        self.forget_report()
