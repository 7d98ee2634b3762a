"""Models such as a user might write, good and bad."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coldstart import Model, Prediction


@dataclass(frozen=True)
class Constant(Model):
    value: float = 0.5

    def fit(self, train, rng):
        return {"students": np.array(float(train.n_students)), "rows": np.array(float(train.n_rows))}

    def predict(self, weights, data):
        return Prediction(np.full(data.n_rows, self.value))


class ConstantPerSkill(Constant):
    per_skill = True


class SeesOwnAnswer(Constant):
    def predict(self, weights, data):
        return Prediction(0.5 + 1e-4 * data.correct)


class SeesOtherSkillsRow(Constant):
    """The well-known leak: the row before may be the same response under another skill."""

    def predict(self, weights, data):
        before = np.roll(data.correct, 1).astype(float)
        before[data.offsets[:-1]] = 0.5
        return Prediction(0.25 + before / 2)


class SeesLength(Constant):
    def predict(self, weights, data):
        return Prediction(1 / (1 + np.diff(data.offsets)[data.student()]))


class SeesBatch(Constant):
    def predict(self, weights, data):
        return Prediction(np.full(data.n_rows, 1 / (1 + data.n_students)))


class Unseeded(Constant):
    def fit(self, train, rng):
        return {"p": np.array(np.random.default_rng().random())}

    def predict(self, weights, data):
        return Prediction(np.full(data.n_rows, float(weights["p"])))


class ReportsGpu(Constant):
    uses_gpu = True

    def fit(self, train, rng):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").replace(",", " ").split()
        return {"cards": np.array(float(len(visible))), "process": np.array(float(os.getpid()))}


@dataclass(frozen=True)
class Troubled(Constant):
    """Each fit takes one file from the folder `faults`, if there is any, and does as its name says."""

    faults: str = ""

    def fit(self, train, rng):
        for fault in sorted(Path(self.faults).glob("[!.]*")):
            try:
                fault.rename(fault.with_name(f".{fault.name}"))
            except FileNotFoundError:
                continue
            if "die" in fault.name:
                os.kill(os.getpid(), signal.SIGKILL)
            if "hang" in fault.name:
                time.sleep(120)
            break
        return super().fit(train, rng)


class SeesAnswerLate(Constant):
    """From a student's 60th row on."""

    def predict(self, weights, data):
        place = np.arange(data.n_rows) - data.offsets[data.student()] + 1
        return Prediction(np.where(place >= 60, 0.1 + 0.8 * data.correct, 0.5))


@dataclass(frozen=True)
class SeesAnswerAtEndOfChunk(Constant):
    chunk: int = 200

    def predict(self, weights, data):
        return Prediction(np.where(data.position % self.chunk == 0, 0.1 + 0.8 * data.correct, 0.5))


class SeesAnswerAfter512(Constant):
    def predict(self, weights, data):
        return Prediction(np.where(data.position == 513, 0.1 + 0.8 * data.correct, 0.5))


class SeesTimeSpent(Constant):
    def predict(self, weights, data):
        starts = data.response_offsets()
        took = np.repeat(np.diff(data.time[starts[:-1]], prepend=np.nan), np.diff(starts))
        return Prediction(np.where((data.position > 1) & (took > 60), 0.3, 0.7))


class SeesOwnHints(Constant):
    def predict(self, weights, data):
        return Prediction(np.where(data.after["a column of its own"] > 0, 0.2, 0.7))


class NumbersNewSkills(Constant):
    """A new skill's number depends on which others are in the batch."""

    predicts_new_skills = True

    def predict(self, weights, data):
        return Prediction(1 / (2 + data.skill))
