"""A simulated log with a cold start in it: ability carries across skills, and practice raises each one."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from kt_core.errors import RunFolderError, SettingsError
from kt_core.storage.location import Location
from kt_core.storage.run_folder import new_file

_ROWS_PER_PIECE = 1_000_000
_ITEMS_PER_SKILL = 20
_SCHOOLS = 8
_CHANCE_OF_NEW_SKILL = 0.14
_FIRST_SECOND = 1_704_067_200  # 2024-01-01, UTC.
_DAYS = 180


def simulate(students: int, skills: int, responses: int | None, seed: int = 0) -> Iterator[pa.Table]:
    """Exactly `responses` rows in all, in pieces of whole students, as a plain log with a `school` column.

    logit P(correct) = ability + aptitude for the skill + ease of skill and item + rate * log(opportunity)
    """
    responses = 60 * students if responses is None else responses
    if min(students, skills) < 1 or responses < students or seed < 0:
        raise SettingsError("--responses counts all students together, so it must be at least --students; and "
                            "--students and --skills must be at least 1, and --seed at least 0.")  # fmt: skip
    return _pieces(students, skills, responses, np.random.default_rng(seed))


def _pieces(students: int, skills: int, responses: int, rng: np.random.Generator) -> Iterator[pa.Table]:
    activity = rng.lognormal(0, 0.8, students)
    lengths = 1 + rng.multinomial(responses - students, activity / activity.sum())
    popularity = 1 / np.sqrt(np.arange(1, skills + 1))
    ease = (rng.normal(0, 0.6, (skills, 1)) + rng.normal(0, 0.5, (skills, _ITEMS_PER_SKILL))).ravel()
    rate = rng.uniform(0.2, 0.7, skills)
    skill_names = pa.array([f"skill {k + 1}" for k in range(skills)])
    school_names = pa.array([f"school {k + 1}" for k in range(_SCHOOLS)])
    piece_of = (np.cumsum(lengths) - 1) // _ROWS_PER_PIECE
    for ids in np.split(np.arange(students), np.flatnonzero(np.diff(piece_of)) + 1):
        student = np.repeat(np.arange(ids.size), lengths[ids])
        n = student.size
        order = np.arange(n) - np.searchsorted(student, student)
        switches = (order == 0) | (rng.random(n) < _CHANCE_OF_NEW_SKILL)
        skill = rng.choice(skills, switches.sum(), p=popularity / popularity.sum())[np.cumsum(switches) - 1]
        by_pair = np.argsort(student * skills + skill, kind="stable")
        _, first, pair = np.unique((student * skills + skill)[by_pair], return_index=True, return_inverse=True)
        practice, aptitude = np.empty((2, n))
        practice[by_pair] = np.arange(n) - first[pair]
        aptitude[by_pair] = rng.normal(0, 0.8, first.size)[pair]
        item = skill * _ITEMS_PER_SKILL + rng.integers(_ITEMS_PER_SKILL, size=n)
        logit = rng.normal(0, 0.9, ids.size)[student] + aptitude + ease[item] + rate[skill] * np.log1p(practice)
        waited = np.cumsum(1 + rng.exponential(np.where(switches, 43_200, 45)).astype(np.int64))
        began = _FIRST_SECOND + rng.integers(_DAYS * 86_400, size=ids.size)
        yield pa.table(
            {
                "student_id": ids[student] + 1,
                "item_id": item + 1,
                "skill": skill_names.take(skill),
                "correct": (rng.logistic(size=n) < logit).astype(np.int8),
                "timestamp": pa.array(began[student] + waited - waited[np.arange(n) - order], pa.timestamp("s", "UTC")),
                "order": order + 1,
                "school": school_names.take(ids[student] % _SCHOOLS),
            }
        )


def write_simulated(pieces: Iterator[pa.Table], out: str, overwrite: bool = False) -> None:
    """One file if `out` ends in .csv or .parquet; otherwise, or if it ends in a slash, a folder of Parquet files."""
    target = Location.of(out)
    if not out.endswith((".csv", ".parquet")) or (target.exists() and not target.info().is_file):
        if target.info().is_file or target.entries():
            raise RunFolderError(f"{target} is not an empty folder. Choose another --out.")
        for number, piece in enumerate(pieces):
            (target / f"part-{number:05}.parquet").write_table(piece)
        return
    first = next(pieces)
    writer_type = pyarrow.csv.CSVWriter if out.endswith(".csv") else pq.ParquetWriter
    with new_file(out, overwrite).writing() as stream, writer_type(stream, first.schema) as writer:
        writer.write_table(first)
        for piece in pieces:
            writer.write_table(piece)
