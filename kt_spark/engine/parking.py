"""Handing data between the tasks of a Spark that runs on one machine, without sending it through the JVM.

A task parks its items in a file, and Spark moves only their tickets. A byte that passes from Python to the JVM and
back is copied about ten times, which would be a third of a large run's time.
"""

from __future__ import annotations

import pickle
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pyspark import cloudpickle


class Ticket(NamedTuple):
    path: str
    offset: int


class Parking:
    """A folder, which is deleted once the driver has let go of this object."""

    def __init__(self, parent: str) -> None:
        self.folder = tempfile.mkdtemp(dir=parent)
        self.clear = weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)


def parked(folder: str, pairs: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Ticket]]:
    """Each pair with a ticket in place of its second part. A task that is tried again gets a file of its own."""
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        for key, item in pairs:
            ticket = Ticket(file.name, file.tell())
            cloudpickle.dump(item, file, protocol=pickle.HIGHEST_PROTOCOL)
            file.flush()
            yield key, ticket


def fetched(pair: tuple[Any, Ticket]) -> tuple[Any, Any]:
    key, (path, offset) = pair
    with open(path, "rb") as file:
        file.seek(offset)
        return key, pickle.load(file)
