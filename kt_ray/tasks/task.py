"""What the engine needs to know of a task in order to run it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from kt_ray.models.base import Model


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    name: str
    rows: int  # A measure of its cost.
    uses_gpu: bool
    # A digest of the user's code that its worker has to import, if there is any.
    own_code: str | None
    # Whether it fits a model of the whole log. Such tasks are few and long, so they are started first.
    is_long: bool = False
    on_every_node: bool = False

    @property
    @abstractmethod
    def models(self) -> list[Model]:
        """Those whose code it runs."""

    @abstractmethod
    def run(self, has_gpu: bool) -> None:
        """Its results go to storage. It writes a receipt last, so work that has a receipt is finished."""
