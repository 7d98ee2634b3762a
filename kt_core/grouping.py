"""Grouping and sorting rows by integer keys, in less time than a general sort takes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kt_core.jit.kernel import kernel

Mask = NDArray[np.bool_]
Index = NDArray[np.int64]


def group_ids(*keys: NDArray[Any]) -> Index:
    """Number the combinations of these integers from 0, in order of first appearance."""
    if (keys[0][1:] > keys[0][:-1]).all():
        return np.arange(keys[0].size)
    return _group_ids(np.stack(keys, dtype=np.uint64, casting="unsafe"))


@kernel
def _group_ids(keys: NDArray[np.uint64]) -> Index:
    """An open-addressing hash table of the row at which each combination first appears. `keys` is (key, row)."""
    n, bits = keys.shape[1], int(np.log2(keys.shape[1] + 1)) + 2
    first_row, ids, n_groups = np.full(1 << bits, -1, np.int32), np.empty(n, np.int64), 0

    def is_same(row: int, other: int) -> bool:
        agree = True
        for k in range(len(keys)):
            agree &= keys[k, row] == keys[k, other]
        return agree

    for row in range(n):
        if row and is_same(row, row - 1):  # Most logs list a student's rows together.
            ids[row] = ids[row - 1]
            continue
        state = np.uint64(0)
        for k in range(len(keys)):
            state = (state ^ (state >> np.uint64(29)) ^ keys[k, row]) * np.uint64(0x9E3779B97F4A7C15)
        slot = np.int64(state >> np.uint64(64 - bits))
        other = first_row[slot]
        while other >= 0 and not is_same(row, other):
            slot = (slot + 1) & (first_row.size - 1)
            other = first_row[slot]
        if other < 0:
            first_row[slot], ids[row] = row, n_groups
            n_groups += 1
        else:
            ids[row] = ids[other]
    return ids


def is_first(ids: Index) -> Mask:
    """Where each of `group_ids`' numbers first appears."""
    return np.asarray(np.diff(np.maximum.accumulate(ids), prepend=-1) > 0)


def run_starts(*keys: NDArray[Any]) -> Mask:
    """Where a run of equal keys starts: [5, 5, 7] gives [True, False, True]."""
    starts = np.zeros(keys[0].size, np.bool_)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def places(starts: Mask) -> Index:
    """Each row's place in its run, from 0: [True, False, True] gives [0, 1, 0]."""
    index = np.arange(starts.size)
    return np.asarray(index - np.maximum.accumulate(np.where(starts, index, 0)))


def sorting(*keys: NDArray[Any]) -> Index:
    """The stable order by these keys, the first most significant."""
    varying = [key for key in keys if key.size and (key != key[0]).any()]
    return np.lexsort(varying[::-1]) if varying else np.arange(keys[0].size)


def sorting_within(group: NDArray[Any], *keys: NDArray[Any]) -> Index:
    """The same as `sorting(group, *keys)`, for groups numbered from 0. Most groups of a log are in order already."""
    order = _by_group(group.astype(np.int64, copy=False))
    if not keys:
        return order
    group = group[order]
    is_undecided, is_wrong = group[1:] == group[:-1], np.zeros(max(order.size - 1, 0), np.bool_)
    for key in keys:
        if not is_undecided.any():
            break
        ordered = key[order]
        is_wrong |= is_undecided & ~(ordered[1:] >= ordered[:-1])
        is_undecided &= ordered[1:] == ordered[:-1]
    if is_wrong.any():
        rows = np.flatnonzero(np.isin(group, group[1:][is_wrong], kind="table"))
        order[rows] = order[rows][sorting(group[rows], *(key[order[rows]] for key in keys))]
    return order


@kernel
def _by_group(group: Index) -> Index:
    """A stable counting sort."""
    starts = np.zeros((group.max() if group.size else 0) + 2, np.int64)
    for number in group:
        starts[number + 1] += 1
    starts, order = np.cumsum(starts), np.empty(group.size, np.int64)
    for row, number in enumerate(group):
        order[starts[number]] = row
        starts[number] += 1
    return order


def rows_by_number(numbers: NDArray[Any]) -> Iterator[tuple[int, Index]]:
    """Each of these small numbers that occurs, and its rows: [1, 0, 1] gives (0, [1]) and (1, [0, 2])."""
    if numbers.size and numbers.min() == numbers.max():
        yield int(numbers[0]), np.arange(numbers.size)
        return
    numbers = numbers.astype(np.int64, copy=False)
    parts = np.split(_by_group(numbers), np.cumsum(np.bincount(numbers))[:-1])
    yield from ((number, rows) for number, rows in enumerate(parts) if rows.size)


def is_whole_range(rows: Index, n: int) -> bool:
    """Whether these are all n rows in order, so that taking them would change nothing."""
    return rows.size == n and bool((rows[1:] > rows[:-1]).all())
