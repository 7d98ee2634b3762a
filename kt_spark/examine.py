"""Reading one log to the end and deciding whether it can be used. Nothing is written here."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import RDD, SparkContext

from kt_core.errors import InputError
from kt_core.hashing import Hashes, hash_text
from kt_spark import copies
from kt_spark.account import AFTER_UNTIL, BAD_ROW, BLANK_ROW, FATAL, INACTIVE, Account, Tally
from kt_spark.arrays import columns_of, mask
from kt_spark.exchange import TO_DRIVER, Exchange, Parcel, destinations_for, join_tables, split_table
from kt_spark.numbering import Block, item_folds, keep_responses, merged_item_folds, student_folds
from kt_spark.reading.lookup import Lookup
from kt_spark.reading.source import Source
from kt_spark.reading.times import DAY_FIRST, MONTH_FIRST, UNDECIDED
from kt_spark.rules import RowRules
from kt_spark.study import Decisions, Study

Made = TypeVar("Made")

ROWS_PER_BLOCK = 1_000_000
_LONG_HISTORY = 2000
_PLACEMENT_SEED = 1 << 33  # No fold has this seed, so a block holds students of every fold.


@dataclass(frozen=True)
class Shuffled:
    """A log's usable rows, each student's in one place."""

    source: Source
    study: Study
    exchange: Exchange
    decisions: Decisions

    def map(self, use: Callable[[int, Block], Made]) -> RDD[Made]:
        reader, study, decisions = self.source.reader, self.study, self.decisions
        return self.exchange.map(
            lambda number, blocks: [use(number, keep_responses(join_tables(blocks), reader, study, decisions))]
        )


@dataclass(frozen=True)
class Examined:
    rows: Shuffled
    accounts: dict[str, Account]
    items: pd.DataFrame
    # Each system's folds, in the order in which they are numbered.
    folds: dict[str, list[str]]
    # Why the log, though readable, cannot be studied as it is.
    objections: list[str]

    @property
    def source(self) -> Source:
        return self.rows.source

    def own_folds(self) -> list[pd.Series]:
        """For a log with a fold column: hashes of each student's fold, by student."""
        if "fold" not in self.source.reader.layout.columns:
            return []
        return self.rows.map(lambda _, block: student_folds(block.responses)).collect()


def examine(context: SparkContext, system: str, source: Source, study: Study) -> Examined:
    """Some rules depend on the whole log. Each is tried on a first guess, and again if that proves wrong."""
    reader, reading = source.reader, source.reader.reading
    has_times = "timestamp" in reader.layout.columns or "answers" in reader.side_tables
    if (study.since, study.until) != (None, None) and not has_times:
        raise InputError(f"--since and --until need times, and {reading.logs[0]} has none. Set columns.timestamp.")
    source = _with_references(context, source)
    exchange, of_rows = _shuffle(context, system, source, study)
    if _day_first(source, of_rows) != reader.decoder.clock.day_first:
        source = replace(source, reader=source.reader.with_day_first(True))
        exchange, of_rows = _shuffle(context, system, source, study)
    if reading.on_bad_rows == "error":
        _check_bad_rows(source, of_rows, counted_all=False)

    rows = Shuffled(source, study, exchange, Decisions(study.retries_dropped or frozenset()))
    tally, copied, items = _look(rows, of_rows)
    if reading.retries == "auto" and study.retries_dropped is None:
        with_retries = frozenset(name for name, account in tally.accounts.items() if account.logs_every_attempt)
        if with_retries:
            rows = replace(rows, decisions=Decisions(with_retries))
            tally, copied, items = _look(rows, of_rows)
    if reading.copied_answers == "drop" and len(copied):
        patterns = frozenset(copied[copies.KEY].itertuples(index=False, name=None))
        rows = replace(rows, decisions=replace(rows.decisions, copies=patterns))
        tally, _, items = _look(rows, of_rows)
    _check_has_responses(source, tally)
    return _conclude(rows, tally, copied, items)


def _with_references(context: SparkContext, source: Source) -> Source:
    reader = source.reader
    if reader.layout.format.references is None:
        return source
    roles, find = reader.layout.format.references
    found = source.narrowed(roles).collect(
        context, lambda batches: (pa.table(find(reader.by_role(batch))).drop_null() for batch in batches)
    )
    if not found:
        return source
    table = pa.concat_tables(found)
    references = Lookup.of("references", columns_of(table.sort_by([(table.column_names[1], "descending")])))
    return replace(source, reader=replace(reader, references=references))


def _active_students(context: SparkContext, source: Source, study: Study) -> Hashes | None:
    """With frozen models, only students with a response in the window need their histories built."""
    if not study.frozen or study.since is None:
        return None
    reader = source.reader
    if reader.layout.format.derive is None:  # Then no other column bears on these two.
        source = source.narrowed(("student", "timestamp"))

    def in_window(batches: Iterator[pa.RecordBatch]) -> Iterator[Hashes]:
        for log in reader.derived(batches):
            outside = mask(pc.less(log["time"], study.since)) | mask(
                pc.greater_equal(log["time"], pa.scalar(study.until, pa.int64()))
            )
            yield np.unique(hash_text(log["student"].filter(~outside)))

    return np.unique(np.concatenate([np.empty(0, np.uint64), *source.collect(context, in_window)]))


def _shuffle(context: SparkContext, system: str, source: Source, study: Study) -> tuple[Exchange, Tally]:
    rules = RowRules(source.reader, system, study, _active_students(context, source, study))
    rows = source.rough_rows if rules.active is None else min(source.rough_rows, _LONG_HISTORY * rules.active.size)
    destinations = destinations_for(context, rows, ROWS_PER_BLOCK)

    def send(batches: Iterator[pa.RecordBatch]) -> Iterator[Parcel]:
        tally = Tally()
        for log in rules.reader.derived(batches):
            rows = rules.apply(log, tally)
            yield from split_table(rows, hash_text(rows["student"], _PLACEMENT_SEED) % np.uint64(destinations))
        yield TO_DRIVER, tally

    exchange = Exchange(source.scan(context, send), destinations)
    return exchange, Tally.of(exchange.reports())


def _look(rows: Shuffled, of_rows: Tally) -> tuple[Tally, pd.DataFrame, pd.DataFrame]:
    """The whole log's tally, the patterns that look like copies, and its items."""
    found: list[Any] = rows.map(lambda _, block: (block.tally, block.patterns, item_folds(block.responses))).collect()
    tally = Tally.of([of_rows, *(part[0] for part in found)])
    if fatal := tally.examples.get(FATAL):
        raise InputError(f"{rows.source.where(fatal.file, fatal.row)}: {fatal.text}")
    _check_bad_rows(rows.source, tally, counted_all=True)
    if not found:
        return tally, pd.DataFrame(columns=copies.KEY), merged_item_folds([])
    copied = copies.suspects(copies.summed(pa.concat_tables(part[1] for part in found)), tally.accounts)
    return tally, copied, merged_item_folds([part[2] for part in found])


def _day_first(source: Source, tally: Tally) -> bool:
    stated = source.reader.reading.day_first
    places = {kind: source.where(example.file, example.row) for kind, example in tally.examples.items()}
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


def _check_bad_rows(source: Source, tally: Tally, counted_all: bool) -> None:
    reading, accounts, first = source.reader.reading, tally.accounts.values(), tally.examples.get(BAD_ROW)
    n_bad, n_read = sum(account.dropped[BAD_ROW] for account in accounts), sum(account.read for account in accounts)
    if first is None or (reading.on_bad_rows == "quarantine" and n_bad <= reading.max_bad_share * n_read):
        return
    remedy = (
        "To set such rows aside, --set on_bad_rows=quarantine."
        if reading.on_bad_rows == "error"
        else f"That is more than max_bad_share ({reading.max_bad_share:g}) allows to be set aside."
    )
    counted = f"Bad rows: {n_bad:,}" + f" of {n_read:,}" * counted_all
    raise InputError(f"{source.where(first.file, first.row)}: {first.text} {counted}. {remedy}")


def _check_has_responses(source: Source, tally: Tally) -> None:
    total, log = Account(), ", ".join(source.reader.reading.logs)
    for account in tally.accounts.values():
        total.add(account)
    if total.read == total.dropped[BLANK_ROW]:
        raise InputError(f"{log} has a header but no rows. Export it again.")
    if not (total.kept or total.dropped[INACTIVE] or total.dropped[AFTER_UNTIL]):
        reasons = ", ".join(f"{n:,} {reason}" for reason, n in (+total.dropped).items())
        raise InputError(f"{log} has no responses: all its rows are dropped ({reasons}). Check the columns used.")


def _conclude(rows: Shuffled, tally: Tally, copied: pd.DataFrame, items: pd.DataFrame) -> Examined:
    reader, study = rows.source.reader, rows.study
    objections, folds, accounts = [], {}, dict(sorted(tally.accounts.items()))
    for system, account in accounts.items():
        if system in rows.decisions.retries_dropped and reader.reading.retries == "auto":
            account.notes.append(
                f"{account.retry_share:.0%} of responses repeat the item before, mostly after a wrong answer, so "
                "only first attempts are kept. To keep them all, --set retries=keep."
            )
        if len(own := copied[copied["system"] == system]):
            commonest = own.iloc[0]
            finding = (
                f"some answers nearly always copy the one before, such as {commonest['pattern']} "
                f"({commonest['alike']:,} times in {commonest['pairs']:,}). One answer seems to be written once per "
                "skill, with no shared order, or time and item, to merge its rows by. A model would predict each "
                "copy from the one before, which inflates AUC."
            )
            if reader.reading.copied_answers == "error":
                remedy = "Use an export with such ids, or set copied_answers to drop or keep."
                objections.append(f"System {system!r}: {finding} {remedy}")
            else:
                account.notes.append(f"With copied_answers: {reader.reading.copied_answers}, as {finding}")
        own_labels = sorted(account.students_by_fold, key=lambda label: (len(label), label))
        labels = own_labels if "fold" in reader.layout.columns else list(map(str, range(study.folds)))
        folds[system] = study.fold_labels.get(system, labels)
        objections += _fold_objections(system, account, folds[system], study)
    return Examined(rows, accounts, items, folds, objections)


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
