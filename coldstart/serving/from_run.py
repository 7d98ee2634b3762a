"""One system's fits of one model, out of a run folder."""

from __future__ import annotations

import pyarrow as pa

from coldstart.configuration.gathering import settle
from coldstart.configuration.registry import restore
from coldstart.monitoring.saved_models import SourceRun
from coldstart.serving.fitted_model import FittedModel
from coldstart.serving.fold_rule import FoldRule
from coldstart.serving.frame_reader import FrameReader
from kt_core.errors import SettingsError, suggest
from kt_core.hashing import hash_text
from kt_core.manifest import Manifest
from kt_core.settings import Settings
from kt_core.storage.run_folder import RunFolder
from kt_core.training_sample import TrainingSample, key_of
from kt_ray.tasks.saving import ALL_STUDENTS, load_part, predicting_parts
from kt_spark.logs.formats.declarations import ANONYMOUS_FORMATS


def model_of(folder: RunFolder, manifest: Manifest, name: str, system: str | None) -> FittedModel:
    source = SourceRun.holding(folder, manifest, name)
    saved, systems = source.saved_fit(name), source.systems
    if system is None and len(systems) == 1:
        (system,) = systems
    if system is None or system not in systems:
        raise SettingsError(f"Each system has its own {name}: name one, with system=. {suggest(system or '', systems)}")
    model, settings = restore(name, saved.fit.description), settle({}, source.manifest.settings)
    parts = predicting_parts(saved, system)
    fits = {key: one for part in parts for key, one in load_part(saved, model, part).items() if key[1] != ALL_STUDENTS}
    facts, log = systems[system], source.manifest.inputs[systems[system].input]
    named = settings.readings()[facts.input].columns.model_copy(update={"system": None, "fold": None})
    reader = FrameReader(
        reading=log.reading(named).model_copy(update={"side_tables": log.side_tables}),
        features=settings.features,
        format=log.format,
        columns=log.columns,
        drops_retries=facts.retries_dropped,
        saved_numbers=log.number_features,
        saved_skills=sorted({skill for one in fits.values() for skill in one.skills.tolist()}),
        spellings=source.students.spellings(),
        keeps_ids_as_written=source.students.are_spellings_lost,
    )
    fallback = TrainingSample.read(source.folder, source.manifest).fallbacks(source.manifest.systems)[system]
    return FittedModel(model, facts.rows.model_dump(), fits, fallback, reader, _fold_rule(source, system, settings))


def _fold_rule(source: SourceRun, system: str, settings: Settings) -> FoldRule:
    facts = source.systems[system]
    log, clusters = source.manifest.inputs[facts.input], source.clusters()
    rule = FoldRule(system=system, seed=settings.seed, tested=facts.tested_folds)
    labels = pa.array(facts.folds)
    if clusters is not None:
        rule.column = settings.split_column
        rule.of_values = dict(zip(clusters["key"].to_pylist(), clusters["fold"].to_pylist(), strict=True))
    elif "fold" in log.columns:
        keys = key_of(pa.repeat(system, len(labels)), labels).tolist()
        rule.column, rule.of_values = log.columns["fold"], {keys[fold]: fold for fold in facts.tested_folds}
    if rule.column or log.format in ANONYMOUS_FORMATS:
        students, numbers = source.students.table(), {key: k for k, key in enumerate(hash_text(labels).tolist())}
        pairs = zip(students["key"].tolist(), students["fold"].tolist(), strict=True)
        rule.of_students = {key: numbers[label] for key, label in pairs if label in numbers}
    return rule
