"""Ids that differ only in case or leading zeros: counting them, and telling a habit from a coincidence."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.grouping import group_ids, is_first
from kt_core.hashing import hash_text
from kt_spark.arrays import mask
from kt_spark.logs.values.ids import loose_form

_IDS_TO_JUDGE_BY = 200
_LARGEST_COINCIDENCE = 0.05
_FEWEST_LONG_NUMBERS = 5


@dataclass
class Spellings:
    """Of one kind of id in one system. Those of blocks add up, since a block has all spellings of its students."""

    ids: int = 0
    clashes: int = 0  # Ids whose loose form is that of an earlier one.
    example: tuple[str, ...] = ()
    # Some ids, chosen by their hashes so that the choice does not depend on the blocks.
    sample: list[tuple[int, str]] = field(default_factory=list)
    long_numbers: int = 0  # Those of over 15 digits, which a spreadsheet ends in zeros.
    rounded: int = 0

    @classmethod
    def of(cls, distinct: pa.Array) -> Spellings:
        loose, hashes = group_ids(hash_text(loose_form(distinct))), hash_text(distinct)
        is_clash = ~is_first(loose)
        example: tuple[str, ...] = ()
        if is_clash.any():
            least = pc.index(distinct, pc.min(distinct.filter(np.isin(loose, loose[is_clash])))).as_py()
            example = tuple(sorted(distinct.filter(loose == loose[least]).to_pylist())[:2])
        chosen = np.argsort(hashes)[:_IDS_TO_JUDGE_BY]
        long = distinct.filter(mask(pc.match_substring_regex(distinct, r"^[0-9]{16,}$")))
        rounded = int(mask(pc.match_substring_regex(long, r"^[0-9]{15}0+$")).sum())
        sample = list(zip(hashes[chosen].tolist(), distinct.take(chosen).to_pylist(), strict=True))
        return cls(len(distinct), int(is_clash.sum()), example, sample, len(long), rounded)

    def add(self, other: Spellings) -> None:
        self.ids += other.ids
        self.clashes += other.clashes
        self.long_numbers += other.long_numbers
        self.rounded += other.rounded
        self.example = min(filter(None, (self.example, other.example)), default=())
        self.sample = sorted([*self.sample, *other.sample])[:_IDS_TO_JUDGE_BY]

    def is_coincidence(self, clashes: int) -> bool:
        """Random ids, such as aB3x, mix their cases in many patterns. Names and addresses keep to one or two."""
        patterns = Counter(tuple(map(str.isupper, re.findall("[A-Za-z]", text)[:4])) for _, text in self.sample)
        are_random = max(patterns.values(), default=0) < 0.3 * len(self.sample)
        return are_random and clashes <= max(1, _LARGEST_COINCIDENCE * self.ids)

    def objection(self, role: str, system: str) -> str | None:
        if self.rounded == self.long_numbers >= _FEWEST_LONG_NUMBERS:
            return (
                f"System {system!r}: every {role} id of over 15 digits ends in zeros, so a spreadsheet seems to have "
                "rounded their digits away. Export them again as text, or --set ids=exact if they are whole."
            )
        if self.clashes and not self.is_coincidence(self.clashes):
            return (
                f"System {system!r}: {self.clashes:,} {role} ids differ from another only in case or leading zeros, "
                f"such as {' and '.join(map(repr, self.example))}. If each such pair is one {role}, --set ids=loose. "
                "If it is two, --set ids=exact."
            )
        return None
