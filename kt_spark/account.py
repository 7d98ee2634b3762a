"""The account of a log: every row read is kept or has a reason, and what else the rows show."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F

from kt_spark.reading.times import DAY_FIRST, MONTH_FIRST, UNDECIDED
from kt_spark.rules import BAD_ROW
from kt_spark.study import Study

# Rules that applied to responses that were kept: name in the manifest -> column.
_NOTED = {
    "ties": "is_tie",
    "retries": "is_retry",
    "hints": "is_hint",
    "partial_credit": "is_partial",
    "scaffolding": "is_scaffold",
    "several_skills": "has_several_skills",
}


@dataclass
class Account:
    """Of one system."""

    read: int = 0
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    kept_with: Counter[str] = field(default_factory=Counter)
    students_by_fold: Counter[str] = field(default_factory=Counter)
    scored: int = 0
    longest_history: int = 0
    latest: int | None = None
    # Responses by the answer before them and whether they repeat its item.
    follow: Counter[tuple[int, bool]] = field(default_factory=Counter)
    n_alike: int = 0  # Responses with the same answer as the one before.
    digest: int = 0  # Of the responses kept: equal for logs that differ only in what is dropped.
    notes: list[str] = field(default_factory=list)

    @property
    def retry_share(self) -> float:
        return (self.kept_with["retries"] + self.dropped["retry"]) / max(1, self.kept + self.dropped["retry"])

    @property
    def logs_every_attempt(self) -> bool:
        """Such a log is full of repeated items, and they follow wrong answers."""

        def repeat_rate(answer: int) -> float:
            return self.follow[answer, True] / max(1, self.follow[answer, True] + self.follow[answer, False])

        repeats = self.follow[0, True] + self.follow[1, True]
        return repeats >= max(100, 0.1 * self.follow.total()) and repeat_rate(0) > 5 * repeat_rate(1)

    @property
    def fold_labels(self) -> list[str]:
        return sorted(self.students_by_fold, key=lambda label: (len(label), label))

    def describe(self) -> dict[str, Any]:
        latest = None if self.latest is None else datetime.fromtimestamp(0, UTC) + timedelta(microseconds=self.latest)
        return {
            "rows": {"read": self.read, "kept": self.kept, "dropped": dict(sorted((+self.dropped).items()))},
            "kept_with": dict(+self.kept_with),
            "students": self.students_by_fold.total(),
            "scored": self.scored,
            "retry_share": self.retry_share,
            "latest": latest and latest.isoformat(),
            "digest": f"{self.digest % 2**64:016x}",
            "notes": self.notes,
        }


class Tally(NamedTuple):
    accounts: dict[str, Account]
    # The first row of each kind, with its file, row and text.
    fatal: Row | None
    bad: Row | None
    dates: dict[int, Row]


def tally(rows: DataFrame, study: Study) -> Tally:
    def count(condition: Column) -> Column:
        return F.count(F.when(condition, 1))

    def first(condition: Column) -> Column:
        # One number, not a struct, lets Spark keep to its fast aggregation.
        return F.min(F.when(condition, F.shiftleft(F.col("file").cast("long"), 40) + F.col("row")))

    follows = F.col("is_response") & F.col("last_correct").isNotNull()
    content = ["response_id", "position", "time", "skills", "correct", "fold", *study.extra_columns()]
    kinds = {"fatal": F.col("fatal").isNotNull(), "bad": F.col("fate") == BAD_ROW}
    kinds |= {str(kind): F.col("date_order") == kind for kind in (UNDECIDED, DAY_FIRST, MONTH_FIRST)}
    groups = (
        rows.groupBy(
            "system",
            "fate",
            F.when(F.col("fate").isNull(), F.col("fold")).alias("fold"),
            F.when(follows, F.col("last_correct")).alias("before"),
            F.coalesce("is_retry", F.lit(False)).alias("repeats"),
        )
        .agg(
            F.sum("weight").alias("rows"),
            count(F.col("position") == 1).alias("students"),
            count(F.lit(True) if study.since is None else F.col("time") >= study.since).alias("scored"),
            count(follows & (F.col("last_correct") == F.col("correct"))).alias("alike"),
            F.bit_xor(F.xxhash64(*content)).alias("digest"),
            F.max("position").alias("longest"),
            F.max("time").alias("latest"),
            *(count(F.col(column)).alias(name) for name, column in _NOTED.items()),
            *(first(condition).alias(name) for name, condition in kinds.items()),
        )
        .collect()
    )
    accounts: dict[str, Account] = {}
    for group in groups:
        _add(accounts.setdefault(group.system, Account()), group)

    def example(kind: str, text: str) -> Row | None:
        places = [group[kind] for group in groups if group[kind] is not None]
        if not places:
            return None
        file, row = divmod(min(places), 1 << 40)
        if text == "time":
            return Row(file=file, row=row)
        found = rows.where(kinds[kind] & (F.shiftleft(F.col("file").cast("long"), 40) + F.col("row") == min(places)))
        return found.select("file", "row", F.col(text).alias("text")).head()

    dates = {kind: row for kind in (UNDECIDED, DAY_FIRST, MONTH_FIRST) if (row := example(str(kind), "time"))}
    return Tally(dict(sorted(accounts.items())), example("fatal", "fatal"), example("bad", "problem"), dates)


def _add(account: Account, group: Row) -> None:
    account.read += group.rows
    account.n_alike += group.alike
    if group.before is not None:
        account.follow[group.before, group.repeats] += group.rows
    if group.latest is not None and group.fate not in ("after_until", BAD_ROW):
        account.latest = group.latest if account.latest is None else max(account.latest, group.latest)
    if group.fate is not None:
        account.dropped[group.fate] += group.rows
        return
    account.kept += group.rows
    account.digest ^= group.digest
    account.scored += group.scored
    account.students_by_fold[group.fold] += group.students
    account.longest_history = max(account.longest_history, group.longest)
    account.kept_with.update({name: group[name] for name in _NOTED})


def copied_answers(rows: DataFrame) -> list[Row]:
    """The patterns (system, pattern, pairs, alike) whose answers nearly always copy the one before.

    Both right and wrong answers must be copied often, so that an easy skill does not look like a copy.
    """
    both_right = F.sum(F.col("correct") * F.col("last_correct"))
    both_wrong = F.sum((1 - F.col("correct")) * (1 - F.col("last_correct")))
    return (
        rows.where(F.col("fate").isNull())
        .select("system", "correct", "last_correct", F.explode("pattern").alias("pattern"))
        .groupBy("system", "pattern")
        .agg(
            F.count("*").alias("pairs"),
            (both_right + both_wrong).alias("alike"),
            F.least(both_right, both_wrong).alias("rarer"),
        )
        .where("rarer >= 12 and pairs - alike <= 0.1 * rarer")
        .collect()
    )
