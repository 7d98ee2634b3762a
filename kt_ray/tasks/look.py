"""A task that only looks whether its node sees the driver's files."""

from __future__ import annotations

from dataclasses import dataclass

from kt_core.storage.sharing import Landmark, first_unseen
from kt_ray.models.base import Model
from kt_ray.tasks.task import Task


@dataclass(frozen=True, kw_only=True)
class LookTask(Task):
    landmarks: list[Landmark]
    name: str = "look"
    rows: int = 0
    uses_gpu: bool = False
    own_code: str | None = None
    on_every_node: bool = True

    @property
    def models(self) -> list[Model]:
        return []

    def run(self, has_gpu: bool) -> None:
        if error := first_unseen(self.landmarks, "Ray's"):
            raise error
