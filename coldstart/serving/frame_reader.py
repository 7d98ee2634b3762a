"""Reading a frame as a model's training log was read. It goes through the same prepare stage, in this process."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import Field

from coldstart.frames import as_file
from kt_core.errors import InputError
from kt_core.manifest import Record
from kt_core.settings import DEFAULT_SYSTEM, Features, Reading
from kt_spark.arrays import plain
from kt_spark.engine.in_process import InProcessEngine
from kt_spark.logs.recognise import open_source
from kt_spark.prepare.examine import Examined, examine
from kt_spark.study import Study

# Each row's number is carried through prepare as a logged prediction would be, to find its way back to the frame.
FRAME_ROW = "coldstart frame row"


class Prepared(NamedTuple):
    log: Examined
    responses: pa.Table


class FrameReader(Record):
    """All that training settled. `Study` explains the fields that it shares."""

    reading: Reading
    features: Features
    format: str
    columns: dict[str, str]  # By role, as the training log had them.
    drops_retries: bool
    saved_numbers: list[str]
    saved_skills: list[str]
    spellings: dict[str, dict[str, str]] = Field(default={})
    keeps_ids_as_written: bool = False

    def prepare(self, frame: pa.Table, extra: str | None = None, reading: Reading | None = None) -> Prepared:
        """The column `extra` is carried along as `extra`. `reading` takes the place of the reader's own."""
        reading = reading or self.reading
        study = replace(
            Study(frozen=True).with_features(self.features),
            retries_dropped=frozenset([DEFAULT_SYSTEM] if self.drops_retries and reading.retries != "keep" else []),
            guesses_item="item" in self.columns,
            saved_numbers=frozenset(self.saved_numbers),
            trusted=frozenset(self.features.columns()),  # A frame to predict may well have made-up answers.
            saved_skills=self.saved_skills,
            spellings=self.spellings,
            keeps_ids_as_written=self.keeps_ids_as_written,
            groups={"extra": extra} if extra else {},
        )
        return prepare_frame(frame, reading, study)


def prepare_frame(frame: pa.Table, reading: Reading, study: Study) -> Prepared:
    study = replace(study, logged={FRAME_ROW: FRAME_ROW})
    with as_file(frame.append_column(FRAME_ROW, [np.arange(len(frame))])) as path:
        try:
            of_file = reading.model_copy(update={"logs": [path]})
            source = open_source(of_file, study, run_folder=None, start_spark=lambda: None)
            log = examine(InProcessEngine(), DEFAULT_SYSTEM, source, study)
            if log.objections:
                raise InputError("\n".join(log.objections))
        except InputError as error:
            raise type(error)(str(error).replace(path, "the frame").replace(f", {FRAME_ROW!r}", "")) from None
    return Prepared(log, plain(pa.concat_tables(log.responses().collect())))
