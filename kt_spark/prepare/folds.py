"""A system's folds: which there are, which of them are tested, and what can be wrong with them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kt_core.hashing import Hashes, hash_text
from kt_core.settings import MAX_FOLDS
from kt_spark.prepare.evidence.account import Account
from kt_spark.study import Study

_TRAINING = ("train", "training")
_VALIDATION = ("valid", "validation", "val", "dev")


class Folds(NamedTuple):
    labels: list[str]  # In the order in which they are numbered.
    tested: list[int]


def hashed_folds(names: pa.Array | pa.ChunkedArray, seed: int, n_folds: int) -> Hashes:
    """The system is left out of the hash, so that a system has the same folds alone as beside others."""
    return hash_text(names, seed) % np.uint64(n_folds)


def folds_of(system: str, account: Account, study: Study, has_fold_column: bool, n_clusters: int | None) -> Folds:
    if system in study.saved_folds:
        return Folds(*study.saved_folds[system])
    if not has_fold_column:
        n_folds = min(study.folds, n_clusters or study.folds)
        return Folds([str(fold) for fold in range(n_folds)], list(range(n_folds)))
    labels = sorted(account.students_by_fold, key=lambda label: (len(label), label))
    return Folds(labels, _tested(labels))


def _tested(labels: list[str]) -> list[int]:
    """All of them, unless one is called `train`. Validation students then train too, if others are left to test."""
    words = [label.casefold() for label in labels]
    if not set(words) & set(_TRAINING):
        return list(range(len(labels)))
    others = [fold for fold, word in enumerate(words) if word not in _TRAINING]
    return [fold for fold in others if words[fold] not in _VALIDATION] or others


def fold_note(folds: Folds, has_fold_column: bool) -> str | None:
    """What the user should be told of how their fold column is used."""
    tested = [repr(folds.labels[fold]) for fold in folds.tested]
    training = [repr(label) for fold, label in enumerate(folds.labels) if fold not in folds.tested]
    if training:
        return (
            f"The fold column is a train/test split, so models are trained on the students of {' and '.join(training)}"
            f", and only those of {' and '.join(tested)} are scored."
        )
    if has_fold_column and len(tested) == 2:
        return (
            f"The folds {' and '.join(tested)} are cross-validated: each is scored by models trained on the other. "
            "If the column is a train/test split, write its values as train and test."
        )
    return None


def fold_objections(system: str, account: Account, folds: Folds, study: Study) -> list[str]:
    labels = folds.labels
    if strangers := account.students_by_fold.keys() - set(labels):
        return [f"System {system!r} has a fold {min(strangers)!r} that the saved models lack. Use their folds."]
    if study.frozen or not account.kept:
        return []
    if study.cluster_column and len(labels) < 2:
        return [
            f"System {system!r} cannot be split by {study.cluster_column!r}: the column has one value, or its values "
            "are all linked by students who have several. Choose another column, or give each student one value."
        ]
    if not 2 <= len(labels) <= MAX_FOLDS:
        return [f"System {system!r} has {len(labels)} values in its fold column. It must have 2 to {MAX_FOLDS}."]
    if not folds.tested:
        return [f"System {system!r} has only training students in its fold column. Label some as test."]
    if empty := [label for label in labels if not account.students_by_fold[label]]:
        return [
            f"System {system!r} has too few students ({account.students_by_fold.total()}) for {len(labels)} "
            f"folds: fold {empty[0]} is empty. Add students, or lower folds, as in --set folds=2."
        ]
    return []
