"""What a run asks of every system's log, and what was decided about one log after a look at it."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Study:
    folds: int = 5
    seed: int = 0
    # Microseconds since 1970.
    since: int | None = None
    until: int | None = None
    # Nothing is fitted, so only students with a response in the window are needed.
    frozen: bool = False
    # With frozen models: the systems whose retries the source run dropped. Otherwise the log decides.
    retries_dropped: frozenset[str] | None = None
    # With frozen models: each system's fold labels in the source run, and the numbers of those that it tested.
    saved_folds: dict[str, tuple[list[str], list[int]]] = field(default_factory=dict)
    # Name in `responses` -> column of the log.
    groups: dict[str, str] = field(default_factory=dict)
    logged: dict[str, str] = field(default_factory=dict)

    @property
    def group_roles(self) -> dict[str, str]:
        """Role -> name in `responses`. Roles are numbered, since a name may be any text."""
        return {f"group:{i}": name for i, name in enumerate(self.groups)}

    @property
    def logged_roles(self) -> dict[str, str]:
        return {f"prediction:{i}": name for i, name in enumerate(self.logged)}

    def extra_columns(self) -> dict[str, str]:
        """Role -> column of the log."""
        return {role: self.groups[name] for role, name in self.group_roles.items()} | {
            role: self.logged[name] for role, name in self.logged_roles.items()
        }


@dataclass(frozen=True)
class Decisions:
    retries_dropped: frozenset[str] = frozenset()
    # The patterns, by `copies.KEY`, whose answers are dropped as copies.
    copies: frozenset[tuple[str, ...]] = frozenset()
