"""What a run asks of every system's log: its folds, its window of time, and what saved models bind it to."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import pyarrow as pa

from kt_core.column_names import CLUSTER
from kt_core.settings import Features

CLUSTER_ROLE = "split:0"


@dataclass(frozen=True)
class Study:
    folds: int = 5
    seed: int = 0
    # Microseconds since 1970.
    since: int | None = None
    until: int | None = None
    trains_before: int | None = None
    # The column of the log whose values, such as schools, are each kept in one fold.
    cluster_column: str | None = None
    saved_clusters: pa.Table | None = None  # With frozen models, the folds that those values had.
    # Nothing is fitted, so only students with a response in the window are needed.
    frozen: bool = False
    # With frozen models: the systems whose retries the source run dropped. Otherwise the log decides.
    retries_dropped: frozenset[str] | None = None
    # With frozen models: each system's fold labels in the source run, and the numbers of those that it tested.
    saved_folds: dict[str, tuple[list[str], list[int]]] = field(default_factory=dict)
    # With frozen models, the log is read as theirs was: with an item column of a usual name only if they had items,
    guesses_item: bool = True
    # with the separator of skills that each of the source's logs settled on,
    skill_separators: dict[str, str] = field(default_factory=dict)
    # with their spelling of each skill, under `ids: loose`,
    saved_skills: list[str] = field(default_factory=list)
    # and, for a run of format version 1, with ids spelled as it had them. By role, then by canonical spelling.
    spellings: dict[str, dict[str, str]] = field(default_factory=dict)
    keeps_ids_as_written: bool = False  # Where that run no longer shows how it had them.
    # Name in `responses` -> column of the log.
    groups: dict[str, str] = field(default_factory=dict)
    logged: dict[str, str] = field(default_factory=dict)
    features: dict[str, str] = field(default_factory=dict)
    # Of the features, by their names in `responses`: see the settings of these names.
    categories: frozenset[str] = frozenset()
    trusted: frozenset[str] = frozenset()
    saved_numbers: frozenset[str] | None = None  # With frozen models, those that they had as numbers.

    def with_features(self, features: Features) -> Study:
        categories, trusted = (frozenset(features.columns(among)) for among in (features.categories, features.trusted))
        return replace(self, features=features.columns(), categories=categories, trusted=trusted)

    @property
    def has_window(self) -> bool:
        return self.since is not None or self.until is not None

    @property
    def text_roles(self) -> dict[str, str]:
        """Role -> name in `responses`, for extra columns of text. Roles are numbered: a name may be any text."""
        of_groups = {f"group:{i}": name for i, name in enumerate(self.groups)}
        of_split = {CLUSTER_ROLE: CLUSTER} if self.cluster_column else {}
        return of_groups | of_split | {f"feature:{i}": name for i, name in enumerate(self.features)}

    @property
    def logged_roles(self) -> dict[str, str]:
        return {f"prediction:{i}": name for i, name in enumerate(self.logged)}

    @property
    def optional_roles(self) -> list[str]:
        """Those whose columns may be missing from some of a log's files."""
        return [role for role in self.extra_columns() if role != CLUSTER_ROLE]

    def extra_columns(self) -> dict[str, str]:
        """Role -> column of the log."""
        columns = self.groups | self.features | self.logged | {CLUSTER: self.cluster_column or ""}
        return {role: columns[name] for role, name in (self.text_roles | self.logged_roles).items()}
