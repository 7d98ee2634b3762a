"""What `boost` knows before each answer: about the question, from other students; and about this student."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import expit, logit

from kt_core.keys import pair_key
from kt_ray.models import other_columns
from kt_ray.models.base import Weights
from kt_ray.models.boost.history import MAX_RELATED, history_features
from kt_ray.models.histories import UNKNOWN, Histories
from kt_ray.models.logistic.elo import Elo

Array = NDArray[Any]

_ELO = Elo()
_SMOOTHING_ROUNDS = 2
# Training students are dealt into this many parts. Each part's features use only the others' answers.
_PARTS = 8


class _Context:
    """What each row is, by the student's earlier responses and this question alone."""

    def __init__(self, data: Histories) -> None:
        starts = data.response_offsets()
        before = np.repeat(starts[:-1], np.diff(starts)) - 1
        self.has_before = before >= data.offsets[data.student()]
        self.before = np.where(self.has_before, before, 0)
        apart, rows = data.by_skill()
        self.practice = np.empty(data.n_rows, np.int64)
        self.practice[rows] = np.arange(data.n_rows) - apart.offsets[apart.student()]
        self.item = data.item.astype(np.int64) + 1  # 0 is no item, or an unknown one.
        self.last_item = np.where(self.has_before, self.item[self.before], 0)
        # 0: no response before; 1 and 2: a wrong or right one on another skill; 3 and 4: on this skill.
        same_skill = data.skill[self.before] == data.skill
        self.after = self.has_before * (1 + data.correct[self.before].astype(np.int64) + 2 * same_skill)
        last_skill = np.where(self.has_before, data.skill[self.before], -1)
        # The things that a row's ease is averaged over, as keys.
        self.keys = {
            "skill_stage": data.skill * 8 + np.minimum(self.practice, 7),
            "skill_after": data.skill * 5 + self.after,
            "skill_pair": pair_key(last_skill + 1, data.skill),
            "item_after": np.where(self.item > 0, self.item * 5 + self.after, -1),
            "item_first": np.where(self.item > 0, self.item * 2 + (self.practice == 0), -1),
            "item_pair": np.where(self.item > 0, pair_key(self.last_item, self.item), -1),
        }


def learn(train: Histories, rng: np.random.Generator) -> tuple[Weights, Array, Array]:
    """The tables that describe skills and items; and the features and answers of the rows to learn from.

    A training row must not be described by tables that hold its own answer, or the trees learn to read it
    back. So each part of the students gets tables made from the other parts.
    Each part also gives the rows of some skills a second time, as if training had never met those.
    """
    part = rng.permutation(train.n_students) % _PARTS
    hidden_in_part = rng.permutation(max(train.skills.size, _PARTS))[: train.skills.size] % _PARTS
    context = _Context(train)
    rights, rows = (np.bincount(train.skill, weights, train.skills.size) for weights in (train.correct, None))
    skill_ease = logit((rights + 5 * (rights.sum() + 1) / (rows.sum() + 2)) / (rows + 5))
    rating = _ELO.ratings(train, skill_ease[train.skill]).sum(axis=1)
    p = expit(skill_ease[train.skill] + rating)
    skill_rank = np.argsort(np.argsort(-rows, kind="stable"))
    shared = {"skill_ease": skill_ease, "skill_rank": skill_rank, "skill_rows": rows} | other_columns.learn(train)
    index = {}
    for name, key in context.keys.items():
        shared[f"{name}.keys"], index[name] = np.unique(key, return_inverse=True)
    row_part = part[train.student()]

    def tables(keep: Array) -> Weights:
        return shared | _tables(train, context, index, np.flatnonzero(keep), p, rating, skill_rank)

    found, answers = [], []
    for k in np.unique(part):
        of_others, own = tables(row_part != k), train.select(np.flatnonzero(part == k))
        is_hidden = hidden_in_part[own.skill] == k
        found += [features(of_others, own), features(of_others, _as_new(own, is_hidden), is_hidden)]
        answers += [own.correct, own.correct[is_hidden]]
    return tables(np.ones(train.n_rows, np.bool_)), np.concatenate(found), np.concatenate(answers)


def _as_new(data: Histories, is_hidden: Array) -> Histories:
    """With these rows on new skills and items. Each skill has a new one to stand in for it."""
    skill, item = (
        np.where(is_hidden, data.skill + data.skills.size, data.skill),
        np.where(is_hidden, UNKNOWN, data.item),
    )
    return replace(data, skill=skill, item=item, skills=np.tile(data.skills, 2), n_new_skills=data.skills.size)


def _tables(
    train: Histories,
    context: _Context,
    index: dict[str, Array],
    rows: Array,
    p: Array,
    rating: Array,
    skill_rank: Array,
) -> Weights:
    n_items, item = train.items.size + 1, context.item[rows]
    surprise, certainty = train.correct[rows] - p[rows], (p * (1 - p))[rows]

    def by_item(values: Array | None) -> Array:
        sums = np.bincount(item, values, n_items).astype(np.float64)
        sums[0] = 0
        return sums

    # Items that follow each other are often of one problem set or template, so each borrows from its neighbours.
    linked = (item > 0) & (context.last_item[rows] > 0) & (item != context.last_item[rows]) & (context.after[rows] > 2)
    links = sparse.csr_array(
        (np.ones(linked.sum()), (item[linked], context.last_item[rows][linked])), (n_items, n_items)
    )
    links = links + links.T
    count, slope, bend = by_item(None), by_item(surprise), by_item(certainty)
    near_slope, near_bend, nearby = slope, bend, []
    for _ in range(_SMOOTHING_ROUNDS):
        near_slope, near_bend = (links @ sums / (links.sum(axis=1) + 1) for sums in (near_slope, near_bend))
        nearby.append(near_slope / (near_bend + 0.1))
    ease = (slope + 1.5 * nearby[0]) / (bend + 1.5)
    residual = train.correct[rows] - expit(logit(p[rows]) + ease[item])
    traits = (context.after[rows] == 3, context.after[rows] == 4, np.log1p(context.practice[rows]), rating[rows])
    described = [ease, slope / (bend + 0.5), *nearby, count, *(by_item(trait) / (count + 0.5) for trait in traits)]
    described.append(by_item(residual * rating[rows]) / (bend + 5))  # How well the item tells students apart.
    tables = {
        "item": np.stack(described, axis=1),
        "related": _related(train, rows, residual, skill_rank[train.skill[rows]]),
    }
    for name, key in index.items():
        sums = [np.bincount(key[rows], values, key.max() + 1) for values in (residual, certainty)]
        tables[name] = np.stack([sums[0] / (sums[1] + 3), sums[1]], axis=1)
    return tables


def _related(train: Histories, rows: Array, residual: Array, rank: Array) -> Array:
    """For the most practised skills: how far a student's luck on one carries to another."""
    top = rank < MAX_RELATED
    cells, shape = (train.student()[rows][top], rank[top]), (train.n_students, min(MAX_RELATED, train.skills.size))
    sums, counts = (sparse.csr_array((values, cells), shape) for values in (residual[top], np.ones(top.sum())))
    means, met = sums.copy(), counts.copy()
    means.data, met.data = sums.data / (counts.data + 2), np.ones(counts.nnz)
    related = (means.T @ means).toarray() / ((met.T @ met).toarray() + 50)
    np.fill_diagonal(related, 0)
    return related


def features(tables: Weights, data: Histories, rows: Any = slice(None)) -> Array:
    """(row, feature). The first is the Elo logit that the trees correct, and the last are any categories."""
    context = _Context(data)
    skill_ease = data.of_skill(tables["skill_ease"], new=tables["skill_ease"].mean())
    ease = skill_ease + tables["item"][context.item, 0]
    ratings = _ELO.ratings(data, ease)
    elo = ease + ratings.sum(axis=1)
    own_skill = (skill_ease, data.of_skill(tables["skill_rows"], new=0), context.after)
    history = history_features(
        data.offsets,
        data.response_offsets(),
        data.skill,
        context.item,
        data.time,
        data.correct,
        data.correct - expit(elo),
        ease,
        np.append(tables["skill_rank"], np.full(data.n_new_skills, MAX_RELATED)),
        tables["related"],
        data.items.size + 1,
    )
    item, last_item = tables["item"][context.item[rows]], tables["item"][context.last_item[rows]][:, [0, 5]]
    numbers, categories = other_columns.encode(tables, data)
    first = [column[rows] for column in (elo, ease, ratings, *own_skill)]
    last = [history, numbers, *(np.where(number < 0, np.nan, number) for number, _ in categories)]
    columns = [*first, item, last_item, *_looked_up(tables, context, rows), *(column[rows] for column in last)]
    return np.column_stack(columns).astype(np.float32)


def _looked_up(tables: Weights, context: _Context, rows: Any) -> Iterator[Array]:
    for name, keys in context.keys.items():
        key, known = keys[rows], tables[f"{name}.keys"]
        at = np.minimum(np.searchsorted(known, key), known.size - 1)
        found = tables[name][at] * ((known[at] == key) & (key >= 0))[:, None]
        yield found if name.endswith("pair") else found[:, 0]
