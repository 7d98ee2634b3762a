"""Training students who are too many to hold at once."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from kt_ray.models.histories import Histories


class Shards:
    """Like a list of `Histories` that all number skills and items alike. Each is read when it is asked for."""

    def __init__(self, read: Callable[[int], Histories], n_shards: int) -> None:
        self._read, self._n_shards = read, n_shards
        skills: set[str] = set()
        items: set[str] = set()
        for shard in map(read, range(n_shards)):
            skills.update(shard.skills)
            items.update(shard.items)
        self.skills, self.items = np.array(sorted(skills), object), np.array(sorted(items), object)

    def __len__(self) -> int:
        return self._n_shards

    def __getitem__(self, number: int) -> Histories:
        return self._read(number).recode(self.skills, self.items)
