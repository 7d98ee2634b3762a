"""Drawing each fold's training sample: one set of whole students, which every model is fitted to.

In: blocks of responses, and their census. Out: for any block, the folds whose samples hold each row.

A fold whose training students have more responses than the budget puts those students in a queue, and takes them from
the front until the budget is spent. Each student has a number between 0 and 1, drawn from their id. The queue is:

1. Those with the lowest numbers, up to half the budget: a simple random sample.
2. Those who are needed for every skill to have about STUDENTS_PER_SKILL students, or all that it has.
3. The rest, by their numbers.

Nothing about a fold's own students plays a part in its queue. A sample of a given number of students is instead a
simple random one. Each fold draws its own, so that the folds together average over the luck of the draw.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from kt_core.grouping import Index, group_ids, is_first
from kt_core.hashing import Hashes, combine, hash_text
from kt_core.manifest import SystemFacts
from kt_core.schemas import LAST_FALLBACK_OPPORTUNITY
from kt_core.training_sample import TrainingSample, has_fold, key_of, united
from kt_spark.arrays import index_of
from kt_spark.engine.distributed import Distributed
from kt_spark.prepare.census import is_trainable

STUDENTS_PER_SKILL = 100
_NOT_A_FOLD_SEED, _HOLD_OUT_SEED = 1 << 32, 1 << 35
# A place in the queue is a whole number, so that blocks can add up how many responses stand at each. The
# queue's first two parts take a tier of places each, and the third is spread over the rest on a log scale.
_PLACES_PER_TIER = 512
_PLACES = 8 * _PLACES_PER_TIER


class HoldOut(NamedTuple):
    """Skills or items are dealt into parts by their names. Each fold's sample leaves out the rows of another part."""

    column: str
    n_parts: int

    def folds(self, responses: pa.Table, seed: int, n_folds: int) -> Index:
        """For each row, as bits, the folds that leave it out."""
        part = hash_text(responses[self.column], seed + _HOLD_OUT_SEED) % np.uint64(self.n_parts)
        of_part = [sum(1 << fold for fold in range(k, n_folds, self.n_parts)) for k in range(self.n_parts)]
        return np.asarray(np.array(of_part)[part] * np.asarray(responses[self.column].is_valid()))


@dataclass(frozen=True)
class Sampler:
    systems: list[str]
    seed: int
    # (system, a student's own fold): as bits, the folds that may train on that student.
    may_train: Index
    # (system, fold): the budget over the responses that the fold may train on. From 1 up, all of them are taken.
    budget_share: NDArray[np.float64]
    # (skill, fold): how many of the students that the fold may train on have practised the skill.
    skill_keys: NDArray[np.uint64]
    students_of_skill: Index
    # (system, fold): the last place in the queue that is taken.
    last_place: Index
    hold_out: HoldOut | None = None
    trains_before: int | None = None
    # (system, fold): for a sample of so many students, the highest `size_draws` that is taken.
    last_draw: Hashes | None = None

    @property
    def takes_everyone(self) -> bool:
        return bool((self.budget_share >= 1).all())

    @property
    def n_folds(self) -> int:
        return int(self.may_train.shape[1])

    def trains_folds(self, responses: pa.Table) -> Index:
        """For each row, as bits, the folds whose samples hold it."""
        folds = self._folds_of_students(responses) * is_trainable(responses, self.trains_before)
        if self.last_draw is not None:
            system = self.system_of(responses)
            for fold, draw in enumerate(self.size_draws(responses)):
                folds &= ~((draw > self.last_draw[system, fold]).astype(np.int64) << fold)
        return folds if self.hold_out is None else folds & ~self.hold_out.folds(responses, self.seed, self.n_folds)

    def _folds_of_students(self, responses: pa.Table) -> Index:
        if self.takes_everyone:
            return np.asarray(self.may_train[self.system_of(responses), np.asarray(responses["fold"])])
        students = _Students.of(responses, self)
        folds = np.zeros(students.system.size, np.int64)
        for fold, queued, place in self.queues(students):
            folds[queued] |= (place <= self.last_place[students.system[queued], fold]).astype(np.int64) << fold
        return folds[students.of_row]

    def student_draws(self, responses: pa.Table) -> Hashes:
        """A random number for each row's student, which has nothing to do with their fold."""
        return hash_text(responses["student"], self.seed + _NOT_A_FOLD_SEED)

    def size_draws(self, responses: pa.Table) -> Iterator[Hashes]:
        """For each fold, a random number for each row's student."""
        drawn = self.student_draws(responses)
        return (combine(drawn, np.full(1, fold)) for fold in range(self.n_folds))

    def system_of(self, responses: pa.Table) -> Index:
        return index_of(responses["system"], self.systems)

    def queues(self, students: _Students) -> Iterator[tuple[int, Index, Index]]:
        """For each fold: the fold, the students that it may train on, and their places in its queue."""
        skill = pd.Index(self.skill_keys).get_indexer(students.skill_keys)
        for fold in range(self.n_folds):
            on_rarest_skill = np.full(students.system.size, np.iinfo(np.int64).max)
            np.minimum.at(on_rarest_skill, students.of_skill, self.students_of_skill[skill, fold])
            queued = np.flatnonzero(has_fold(self.may_train[students.system, students.fold], fold))
            draw = students.draw[queued]
            # Each of these is below 1 for the students of that part of the queue.
            in_half_budgets = 2 * draw / self.budget_share[students.system[queued], fold]
            in_quotas = draw * on_rarest_skill[queued] / STUDENTS_PER_SKILL
            tier = np.select(
                [in_half_budgets < 1, in_quotas < 1],
                [in_half_budgets, 1 + in_quotas],
                2 + np.log2(np.maximum(in_half_budgets, 1)),
            )
            yield fold, queued, np.minimum(tier * _PLACES_PER_TIER, _PLACES - 1).astype(np.int64)


@dataclass(frozen=True)
class _Students:
    """The students of one block."""

    system: Index
    fold: Index
    draw: NDArray[np.float64]
    of_row: Index
    # One entry for each student and skill that they have practised.
    of_skill: Index
    skill_keys: NDArray[np.uint64]

    @classmethod
    def of(cls, responses: pa.Table, sampler: Sampler) -> _Students:
        system, drawn = sampler.system_of(responses), sampler.student_draws(responses)
        student = group_ids(system, drawn)
        first = is_first(student)
        starts_skill = (np.asarray(responses["opportunity"]) == 1) & is_trainable(responses, sampler.trains_before)
        skills = responses.select(["system", "skill"]).filter(starts_skill)
        return cls(
            system=system[first],
            fold=np.asarray(responses["fold"])[first],
            draw=drawn[first] / 2.0**64,
            of_row=student,
            of_skill=student[starts_skill],
            skill_keys=key_of(skills["system"], skills["skill"]),
        )


def outline_of(responses: pa.Table, with_times: bool) -> pa.Table:
    """The columns that the samples are drawn from, in the narrowest types that hold them.

    The two passes below spend their time fetching rows, and an outline is a fifth of the size of its block.
    """
    columns = {"scored": responses["scored"], "correct": responses["correct"].cast(pa.int8())}
    columns["opportunity"] = np.minimum(responses["opportunity"], LAST_FALLBACK_OPPORTUNITY).astype(np.int8)
    for name in ("system", "student", "skill", "item", "fold"):
        names = responses[name].combine_chunks()
        index_type = pa.from_numpy_dtype(np.min_scalar_type(-1 - len(names.dictionary)))
        columns[name] = names.cast(pa.dictionary(index_type, names.type.value_type))
    return pa.table(columns | ({"timestamp": responses["timestamp"]} if with_times else {}))


def plan_samples(census: pd.DataFrame, systems: Mapping[str, SystemFacts], budget: int, seed: int) -> Sampler:
    """All that the census alone can say. Unless it `takes_everyone`, the result has yet to go through `cut_queues`."""
    names, n_folds = list(systems), max(len(facts.folds) for facts in systems.values())
    may_train = np.zeros((len(names), n_folds), np.int64)
    for number, facts in enumerate(systems.values()):
        tested = sum(1 << fold for fold in facts.tested_folds)
        is_cross_validation = len(facts.tested_folds) == len(facts.folds)
        for own in range(len(facts.folds)):
            if is_cross_validation or own not in facts.tested_folds:
                may_train[number, own] = tested & ~(1 << own)

    system = pd.Index(names).get_indexer(census["system"])
    # (row of the census, fold): 1 if the fold may train on those responses.
    serves = may_train[system, census["fold"]][:, None] >> np.arange(n_folds) & 1
    responses = census["trainable"].to_numpy(np.int64)[:, None] * serves
    available = np.zeros((len(names), n_folds), np.int64)
    np.add.at(available, system, responses)
    skill, skill_keys = pd.factorize(key_of(pa.array(census["system"]), pa.array(census["skill"])))
    students_of_skill = np.zeros((skill_keys.size, n_folds), np.int64)
    np.add.at(students_of_skill, skill, responses * (census[["opportunity"]].to_numpy() == 1))
    budget_share = budget / np.maximum(available, 1)
    return Sampler(
        names, seed, may_train, budget_share, skill_keys, students_of_skill, np.full_like(available, _PLACES)
    )


def cut_queues(blocks: Distributed[pa.Table], sampler: Sampler, budget: int) -> Sampler:
    """Finds how far down each queue the budget reaches."""
    if sampler.takes_everyone:
        return sampler

    def responses_by_place(responses: pa.Table) -> pd.DataFrame:
        students = _Students.of(responses, sampler)
        lengths = np.bincount(students.of_row, is_trainable(responses, sampler.trains_before))
        queues = (
            pd.DataFrame({"system": students.system[queued], "fold": fold, "place": place, "n": lengths[queued]})
            for fold, queued, place in sampler.queues(students)
        )
        return pd.concat(queues).groupby(["system", "fold", "place"]).sum()

    counts = pd.concat(blocks.map(responses_by_place).collect()).groupby(["system", "fold", "place"])["n"].sum()
    last_place = sampler.last_place.copy()
    for (system, fold), queue in counts.groupby(["system", "fold"]):
        # The first place is taken even if it is over the budget, so that there is someone to learn from.
        n_taken = max(1, int((queue.cumsum() <= budget).sum()))
        last_place[system, fold] = queue.index.get_level_values("place")[n_taken - 1]
    return replace(sampler, last_place=last_place)


def cut_to_size(blocks: Distributed[pa.Table], sampler: Sampler, n_students: int) -> tuple[Sampler, list[str]]:
    """Each fold takes the students with its lowest draws, so a smaller sample lies within a larger.

    Also returns the systems in which every fold has that many.
    """

    def lowest(draws: pd.DataFrame) -> pd.DataFrame:
        return draws.drop_duplicates().sort_values("draw").groupby(["system", "fold"]).head(n_students)

    def lowest_of_block(responses: pa.Table) -> pd.DataFrame:
        system, folds = sampler.system_of(responses), sampler.trains_folds(responses)
        draws = (
            pd.DataFrame({"system": system, "fold": fold, "draw": draw})[has_fold(folds, fold)]
            for fold, draw in enumerate(sampler.size_draws(responses))
        )
        return pd.concat(map(lowest, draws))

    taken = lowest(pd.concat(blocks.map(lowest_of_block).collect())).groupby(["system", "fold"], as_index=False)["draw"]
    highest, counts = taken.max(), taken.size().groupby("system")["size"].min()
    last_draw = np.zeros(sampler.last_place.shape, np.uint64)
    last_draw[highest["system"], highest["fold"]] = highest["draw"]
    return replace(sampler, last_draw=last_draw), [sampler.systems[k] for k in counts.index[counts == n_students]]


def describe_samples(blocks: Distributed[pa.Table], sampler: Sampler) -> TrainingSample:
    def describe(responses: pa.Table) -> TrainingSample:
        folds = sampler.trains_folds(responses)
        return TrainingSample(
            _met(responses, "item", folds), _met(responses, "skill", folds), _answers(responses, folds, sampler)
        )

    parts = blocks.map(describe).collect()
    answers = pd.concat(part.answers for part in parts)
    return TrainingSample(
        united(pd.concat(part.items for part in parts)),
        united(pd.concat(part.skills for part in parts)),
        answers.groupby(["system", "fold", "opportunity"], as_index=False).sum(),
    )


def training_shares(sample: TrainingSample, sampler: Sampler, budget: int) -> dict[str, float]:
    """For each system, the smallest share of a fold's training responses that its sample holds."""
    shares = dict.fromkeys(sampler.systems, 1.0)
    for (system, fold), taken in sample.answers.groupby(["system", "fold"])["responses"].sum().items():
        budget_share = sampler.budget_share[sampler.systems.index(system), fold]
        if budget_share < 1:
            shares[system] = min(shares[system], float(taken * budget_share / budget))
    return shares


def _met(responses: pa.Table, column: str, folds: Index) -> pd.DataFrame:
    """Each item or skill, with the folds whose samples hold a row of it."""
    keys = key_of(responses["system"], responses[column])
    rows = np.flatnonzero(is_first(group_ids(keys, folds)) & np.asarray(responses[column].is_valid()))
    system = responses["system"].take(rows).cast(pa.string()).to_pandas()
    return united(pd.DataFrame({"system": system, "key": keys[rows], "folds": folds[rows]}))


def _answers(responses: pa.Table, folds: Index, sampler: Sampler) -> pd.DataFrame:
    opportunity: Any = np.minimum(responses["opportunity"], LAST_FALLBACK_OPPORTUNITY)
    cell = group_ids(sampler.system_of(responses), opportunity, folds)
    rows = np.flatnonzero(is_first(cell))
    counts = pd.DataFrame(
        {
            "system": responses["system"].take(rows).cast(pa.string()).to_pandas(),
            "opportunity": opportunity[rows],
            "responses": np.bincount(cell),
            "rights": np.bincount(cell, responses["correct"]).astype(np.int64),
        }
    )
    return pd.concat(counts[has_fold(folds[rows], fold)].assign(fold=fold) for fold in range(sampler.n_folds))
