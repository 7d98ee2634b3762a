"""Splitting by a column, such as school. Each cluster of students goes into one fold.

A cluster is a value of the column. Values that share a student are joined into one cluster, since neither a school nor
a student may be in two folds. In: the rows, shuffled by student. Out: `Clusters`, which gives any row its fold.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from kt_core.grouping import Index, run_starts
from kt_core.hashing import combine, hash_text
from kt_core.schemas import CLUSTERS
from kt_core.storage.location import table_of
from kt_core.training_sample import key_of
from kt_spark.engine.exchange import Exchange, join_tables
from kt_spark.evaluate.intervals import MIN_CLUSTERS
from kt_spark.prepare.folds import hashed_folds
from kt_spark.prepare.rows import Rows
from kt_spark.study import CLUSTER_ROLE, Study

# To find intervals, one task holds all the predictions for a cluster.
MAX_ROWS_OF_CLUSTER = 5_000_000


@dataclass(frozen=True)
class Clusters:
    # A row for each value of the column, with those of `CLUSTERS`, its `rows`, and the `name` of its cluster.
    values: pd.DataFrame

    def applied(self, rows: Rows, student: Index) -> Rows:
        """For rows in order. All of a student's get the cluster and the fold of their first."""
        starts = run_starts(student)
        first = rows.filter(starts)
        own = self.values.set_index("key").loc[key_of(first.system, first.extra[CLUSTER_ROLE])]
        name, fold = (
            pa.array(column.to_numpy(object), pa.string()).take(np.cumsum(starts) - 1)
            for column in (own["name"], own["fold"].astype(str))
        )
        return replace(rows, fold=fold.dictionary_encode(), extra=rows.extra | {CLUSTER_ROLE: name})

    def table(self) -> pa.Table:
        return table_of(self.values[CLUSTERS.names], CLUSTERS)

    def _of(self, system: str) -> pd.DataFrame:
        return self.values[self.values["system"] == system]

    def count(self, system: str) -> int:
        return int(self._of(system)["cluster"].nunique())

    def notes(self, system: str, column: str) -> list[str]:
        n_values, n_clusters, notes = len(self._of(system)), self.count(system), []
        if n_clusters < n_values:
            notes.append(
                f"Some students have several values of {column!r}. Those values stay together, so the "
                f"{n_values:,} values make {n_clusters:,} clusters."
            )
        if n_clusters < MIN_CLUSTERS:
            notes.append(
                f"Too few clusters for intervals: {column!r} gives {n_clusters}, and they need {MIN_CLUSTERS}."
            )
        return notes

    def objections(self, system: str, column: str) -> list[str]:
        rows = self._of(system).groupby("name")["rows"].sum()
        if rows.max() <= MAX_ROWS_OF_CLUSTER:
            return []
        return [
            f"System {system!r}: {column} {rows.idxmax()!r} has {rows.max():,} rows, and the limit for one cluster is "
            f"{MAX_ROWS_OF_CLUSTER:,}. Split by a finer column, such as the class."
        ]


def find_clusters(rows: Exchange, study: Study) -> Clusters | None:
    """None if there are no rows."""
    found = rows.map(lambda _, parts: [_links(join_tables(parts))]).collect()
    if not sum(map(len, found)):
        return None
    links = pd.concat(found).groupby(["system", "value", "lowest"], as_index=False).sum()
    values = links.groupby(["system", "value"], as_index=False)[["rows", "students"]].sum()
    # With saved models, a value has its fold already, and cannot follow another into a new one.
    values["name"] = _joined(values, links) if study.saved_clusters is None else values["value"]
    values["key"] = key_of(pa.array(values["system"]), pa.array(values["value"]))
    values["cluster"] = hash_text(pa.array(values["name"]))
    values["fold"] = dealt(values, study.folds, study.seed) if study.saved_clusters is None else _saved(values, study)
    return Clusters(values)


def _links(table: pa.Table) -> pd.DataFrame:
    """Each value, with the lowest value of each student who has it. A student is counted under that lowest one."""
    usable = table.filter(table["problem"].is_null()).select(["system", "student", CLUSTER_ROLE])
    pairs = usable.group_by(usable.column_names, use_threads=False).aggregate([([], "count_all")]).to_pandas()
    pairs = pairs.rename(columns={CLUSTER_ROLE: "value", "count_all": "rows"}).sort_values("value")
    pairs["lowest"] = pairs.groupby(["system", "student"])["value"].transform("first")
    pairs["students"] = pairs["value"] == pairs["lowest"]
    return pairs.groupby(["system", "value", "lowest"], as_index=False)[["rows", "students"]].sum()


def _joined(values: pd.DataFrame, links: pd.DataFrame) -> pd.Series:
    """For each value, the first of those that students link it to."""
    from scipy.sparse import coo_array, csgraph  # Slow to import, and few runs need it.

    index = pd.MultiIndex.from_frame(values[["system", "value"]])
    ends = [index.get_indexer(pd.MultiIndex.from_frame(links[["system", end]])) for end in ("value", "lowest")]
    graph = coo_array((np.ones(len(links)), np.array(ends, np.int32)), shape=(len(values), len(values)))
    return values.groupby(csgraph.connected_components(graph, directed=False)[1])["value"].transform("first")


def dealt(values: pd.DataFrame, n_folds: int, seed: int) -> Index:
    """Each value's fold. The clusters come in a random order, and each joins the fold with the fewest students yet."""
    draws = values.assign(draw=combine(values["cluster"].to_numpy(), np.full(1, seed))).groupby(["system", "draw"])
    folds = []
    for _, sizes in draws["students"].sum().groupby("system"):
        totals = [0] * n_folds
        for size in sizes.tolist():
            folds.append(totals.index(min(totals)))
            totals[folds[-1]] += size
    return np.array(folds)[draws.ngroup().to_numpy()]


def _saved(values: pd.DataFrame, study: Study) -> Index:
    """No saved model has met a new value's students, so any fold will do for it."""
    assert study.saved_clusters is not None
    folds = np.zeros(len(values), np.int64)
    for system, rows in values.groupby("system").indices.items():
        n_folds = len(study.saved_folds[system][0]) if system in study.saved_folds else study.folds
        folds[rows] = hashed_folds(pa.array(values["value"].iloc[rows]), study.seed, n_folds)
    place = pd.Index(study.saved_clusters["key"]).get_indexer(values["key"])
    return np.where(place < 0, folds, np.asarray(study.saved_clusters["fold"])[place])
