"""Reading one log to the end and deciding whether it can be used. Nothing is written here."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pyspark.sql import DataFrame, Row, SparkSession
from pyspark.sql import functions as F

from kt_core.errors import InputError
from kt_spark.account import Account, Tally, copied_answers, tally
from kt_spark.active import only_active_students
from kt_spark.reading.source import Source
from kt_spark.reading.times import DAY_FIRST, MONTH_FIRST, UNDECIDED
from kt_spark.responses import merge_rows, order_responses
from kt_spark.rules import BAD_ROW, INACTIVE, judge_rows
from kt_spark.session import partitions_for
from kt_spark.study import Decisions, Study

MAX_RESPONSES_OF_STUDENT = 1_000_000
ROWS_PER_PARTITION = 1_000_000


@dataclass(frozen=True)
class Examined:
    source: Source
    # One row for each row of the log, with its fate. Cached: the caller unpersists it.
    rows: DataFrame
    accounts: dict[str, Account]
    decisions: Decisions
    # Why the log, though readable, cannot be studied as it is.
    objections: list[str]
    # Each system's folds, in the order in which they are numbered.
    fold_labels: dict[str, list[str]]

    def responses(self) -> DataFrame:
        """One row per response, with its fold as a number."""
        kept = self.rows.where(F.col("fate").isNull())
        if "fold" not in self.source.layout.columns:
            return kept.withColumn("fold", F.col("fold").cast("int"))
        numbers = [
            F.when(F.col("system") == system, F.array_position(F.array(*map(F.lit, labels)), F.col("fold")) - 1)
            for system, labels in self.fold_labels.items()
        ]
        return kept.withColumn("fold", F.coalesce(*numbers).cast("int"))


def examine(spark: SparkSession, system: str, source: Source, study: Study) -> Examined:
    """Some rules depend on the whole log. It is read on a first guess, and again if that proves wrong."""
    reading = source.reading
    if (study.since, study.until) != (None, None) and not (
        "timestamp" in source.layout.columns or "answers" in source.side_tables
    ):
        raise InputError(f"--since and --until need times, and {reading.logs[0]} has none. Set columns.timestamp.")
    decisions = Decisions(bool(reading.day_first), study.retries_dropped or frozenset())
    while True:
        narrow = only_active_students(spark, source, study, decisions.day_first)
        rows = judge_rows(source.rows(spark, decisions.day_first, narrow), source, system, study)
        rows = rows.repartition(partitions_for(spark, source.rough_rows, ROWS_PER_PARTITION), "system", "student")
        rows = order_responses(merge_rows(rows, source, study), source, decisions).persist()
        try:
            seen = tally(rows, study)
            better, copies = _decide(source, study, rows, seen, decisions)
            if better == decisions:
                _check(source, study, seen)
                return _conclude(source, study, rows, seen, decisions, copies)
        except BaseException:
            rows.unpersist()
            raise
        rows.unpersist()
        decisions = better


def _decide(
    source: Source, study: Study, rows: DataFrame, seen: Tally, decisions: Decisions
) -> tuple[Decisions, list[Row]]:
    reading = source.reading
    if seen.fatal is not None:
        place = f"{source.where(seen.fatal.file, seen.fatal.row)}: " if seen.fatal.row else ""
        raise InputError(place + seen.fatal.text)
    day_first = _day_first(source, seen)
    if day_first != decisions.day_first:
        return replace(decisions, day_first=day_first), []
    if reading.retries == "auto" and study.retries_dropped is None:
        with_retries = frozenset(name for name, account in seen.accounts.items() if account.logs_every_attempt)
        if with_retries != decisions.retries_dropped:
            return replace(decisions, retries_dropped=with_retries), []
    copies = sorted(copied_answers(rows), key=lambda copy: (-copy.pairs, copy.pattern))
    # Where students never change their answer at all, no pattern stands out as a copy.
    copies = [c for c in copies if seen.accounts[c.system].n_alike < 0.98 * seen.accounts[c.system].follow.total()]
    if reading.copied_answers == "drop" and not decisions.copies:
        decisions = replace(decisions, copies=frozenset((copy.system, copy.pattern) for copy in copies))
    return decisions, copies


def _day_first(source: Source, seen: Tally) -> bool:
    stated = source.reading.day_first
    places = {kind: source.where(example.file, example.row) for kind, example in seen.dates.items()}
    if DAY_FIRST in places and MONTH_FIRST in places:
        raise InputError(
            f"The date at {places[DAY_FIRST]} has its day first, and that at {places[MONTH_FIRST]} its month. "
            "Write all dates one way; 2024-01-31 is safest."
        )
    for kind, shown in ((DAY_FIRST, True), (MONTH_FIRST, False)):
        if kind in places and stated == (not shown):
            first = "day" if shown else "month"
            raise InputError(f"{places[kind]}: this date has its {first} first, against day_first. Unset it.")
        if kind in places:
            return shown
    if UNDECIDED in places and stated is None:
        raise InputError(
            f"{places[UNDECIDED]}: this date could have its day or its month first, and no date in the log "
            "settles it. Say which with --set day_first=true or --set day_first=false."
        )
    return bool(stated)


def _check(source: Source, study: Study, seen: Tally) -> None:
    reading, accounts = source.reading, seen.accounts.values()
    n_read = sum(account.read for account in accounts)
    n_bad = sum(account.dropped[BAD_ROW] for account in accounts)
    if seen.bad is not None and (reading.on_bad_rows == "error" or n_bad > reading.max_bad_share * n_read):
        remedy = (
            "To set such rows aside, --set on_bad_rows=quarantine."
            if reading.on_bad_rows == "error"
            else f"That is more than max_bad_share ({reading.max_bad_share:g}) allows to be set aside."
        )
        raise InputError(
            f"{source.where(seen.bad.file, seen.bad.row)}: {seen.bad.text} Bad rows: {n_bad:,} of {n_read:,}. {remedy}"
        )
    log = ", ".join(reading.logs)
    if n_read == sum(account.dropped["blank_row"] for account in accounts):
        raise InputError(f"{log} has a header but no rows. Export it again.")
    outside_window = any(account.dropped[INACTIVE] or account.dropped["after_until"] for account in accounts)
    if not any(account.kept for account in accounts) and not outside_window:
        reasons = ", ".join(f"{n:,} {fate}" for account in accounts for fate, n in (+account.dropped).items())
        raise InputError(f"{log} has no responses: all its rows are dropped ({reasons}). Check the columns used.")
    longest = max(account.longest_history for account in accounts)
    if longest > MAX_RESPONSES_OF_STUDENT:
        raise InputError(
            f"{log} has a student with {longest:,} responses, and the limit is {MAX_RESPONSES_OF_STUDENT:,}. "
            "Check columns.student, and remove shared or test accounts."
        )


def _conclude(
    source: Source, study: Study, rows: DataFrame, seen: Tally, decisions: Decisions, copies: list[Row]
) -> Examined:
    objections, fold_labels = [], {}
    for system, account in seen.accounts.items():
        if system in decisions.retries_dropped and source.reading.retries == "auto":
            account.notes.append(
                f"{account.retry_share:.0%} of responses repeat the item before, mostly after a wrong answer, so "
                "only first attempts are kept. To keep them all, --set retries=keep."
            )
        if own := [copy for copy in copies if copy.system == system]:
            finding = (
                f"{sum(copy.pairs for copy in own):,} answers nearly always copy the one before, such as "
                f"{own[0].pattern} ({own[0].alike:,} times in {own[0].pairs:,}). One answer seems to be written "
                "once per skill, with no shared order, or time and item, to merge its rows by. Models would "
                "predict each copy from the one before, which inflates AUC."
            )
            if source.reading.copied_answers == "error":
                objections.append(
                    f"System {system!r}: {finding} Use an export with such ids, or set copied_answers to drop or keep."
                )
            else:
                account.notes.append(finding)
        own_folds = "fold" in source.layout.columns
        labels = account.fold_labels if own_folds else [str(fold) for fold in range(study.folds)]
        fold_labels[system] = study.fold_labels.get(system, labels)
        objections += _fold_objections(system, account, fold_labels[system], study)
    return Examined(source, rows, seen.accounts, decisions, objections, fold_labels)


def _fold_objections(system: str, account: Account, labels: list[str], study: Study) -> list[str]:
    if strangers := account.students_by_fold.keys() - set(labels):
        return [f"System {system!r} has a fold {min(strangers)!r} that the saved models lack. Use their folds."]
    if study.frozen or not account.kept:
        return []
    if not 2 <= len(labels) <= 50:
        return [f"System {system!r} has {len(labels)} values in its fold column. It must have 2 to 50."]
    if empty := [label for label in labels if not account.students_by_fold[label]]:
        return [
            f"System {system!r} has too few students ({account.students_by_fold.total()}) for {len(labels)} "
            f"folds: fold {empty[0]} is empty. Add students, or lower folds, as in --set folds=2."
        ]
    return []
