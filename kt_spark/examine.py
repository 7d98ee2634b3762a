"""Reading one log to the end and deciding whether it can be used. Nothing is written to the run folder here."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import RDD, SparkContext, StorageLevel

from kt_core.errors import InputError
from kt_core.hashing import Hashes, hash_text
from kt_spark import copies
from kt_spark.account import AFTER_UNTIL, BAD_ROW, BLANK_ROW, FATAL, INACTIVE, Account, Tally, by_system
from kt_spark.arrays import columns_of, mask
from kt_spark.exchange import TO_DRIVER, Exchange, Parcel, destinations_for, join_tables, split_table
from kt_spark.folds import Folds, fold_note, fold_objections, folds_of
from kt_spark.numbering import Block, census, keep_responses, student_folds, summed_census
from kt_spark.reading.lookup import Lookup
from kt_spark.reading.source import Source
from kt_spark.reading.times import DAY_FIRST, MONTH_FIRST, UNDECIDED
from kt_spark.rules import RowRules
from kt_spark.study import Decisions, Study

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

    def blocks(self) -> RDD[Block]:
        """Spark keeps them on its disks, since the passes that follow all start from them."""
        reader, study, decisions = self.source.reader, self.study, self.decisions
        blocks = self.exchange.map(lambda _, parts: [keep_responses(join_tables(parts), reader, study, decisions)])
        return blocks.persist(StorageLevel.DISK_ONLY)


@dataclass(frozen=True)
class Examined:
    source: Source
    blocks: RDD[Block]
    accounts: dict[str, Account]
    folds: dict[str, Folds]
    retries_dropped: frozenset[str]
    # Of each block, with each fold as its label.
    censuses: list[pd.DataFrame]
    # Why the log, though readable, cannot be studied as it is.
    objections: list[str]

    def responses(self) -> RDD[pa.Table]:
        """A table for each block that has any."""
        folds = self.folds
        with_rows = self.blocks.filter(lambda block: len(block.responses) > 0)
        return with_rows.map(lambda block: _number_folds(block.responses, folds))

    def census(self) -> pd.DataFrame:
        counts = summed_census(self.censuses)
        numbers = {(system, label): k for system, own in self.folds.items() for k, label in enumerate(own.labels)}
        tested = {(system, own.labels[k]) for system, own in self.folds.items() for k in own.tested}
        labels = pd.MultiIndex.from_frame(counts[["system", "fold"]])
        return counts.assign(fold=labels.map(numbers).astype(np.int32), scored=counts["scored"] * labels.isin(tested))

    def own_folds(self) -> list[pd.Series]:
        """For a log with a fold column: hashes of each student's fold, by student."""
        if "fold" not in self.source.reader.layout.columns:
            return []
        return self.blocks.map(lambda block: student_folds(block.responses)).collect()


def _number_folds(responses: pa.Table, folds: dict[str, Folds]) -> pa.Table:
    """With each fold as its number, and with only the folds that are tested marked as scored."""
    fold, is_tested = np.zeros(len(responses), np.int32), np.zeros(len(responses), np.bool_)
    for system, own in by_system(responses["system"].combine_chunks()):
        fold[own] = pc.index_in(responses["fold"].filter(own), pa.array(folds[system].labels))
        is_tested[own] = np.isin(fold[own], folds[system].tested)
    changed = {"fold": fold, "scored": is_tested & np.asarray(responses["scored"])}
    return pa.table({name: changed.get(name, responses[name]) for name in responses.column_names})


class _Pass(NamedTuple):
    """What one pass over the shuffled rows made and found."""

    blocks: RDD[Block]
    tally: Tally
    copied: pd.DataFrame  # The patterns that look like copied answers.
    censuses: list[pd.DataFrame]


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
    found = _look(rows, of_rows)
    if reading.retries == "auto" and study.retries_dropped is None:
        with_retries = frozenset(name for name, account in found.tally.accounts.items() if account.logs_every_attempt)
        if with_retries:
            found.blocks.unpersist()
            rows = replace(rows, decisions=Decisions(with_retries))
            found = _look(rows, of_rows)
    if reading.copied_answers == "drop" and len(found.copied):
        found.blocks.unpersist()
        patterns = frozenset(found.copied[copies.KEY].itertuples(index=False, name=None))
        rows = replace(rows, decisions=replace(rows.decisions, copies=patterns))
        found = _look(rows, of_rows)._replace(copied=found.copied)
    _check_has_responses(source, found.tally)
    return _conclude(rows, found)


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


def _look(rows: Shuffled, of_rows: Tally) -> _Pass:
    blocks = rows.blocks()
    found = blocks.map(lambda block: (block.tally, block.patterns, census(block.responses))).collect()
    tally = Tally.of([of_rows, *(part[0] for part in found)])
    if fatal := tally.examples.get(FATAL):
        raise InputError(f"{rows.source.where(fatal.file, fatal.row)}: {fatal.text}")
    _check_bad_rows(rows.source, tally, counted_all=True)
    if not found:
        return _Pass(blocks, tally, pd.DataFrame(columns=copies.KEY), [])
    copied = copies.suspects(copies.summed(pa.concat_tables(part[1] for part in found)), tally.accounts)
    return _Pass(blocks, tally, copied, [part[2] for part in found])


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


def _conclude(rows: Shuffled, found: _Pass) -> Examined:
    reader, study, copied = rows.source.reader, rows.study, found.copied
    objections, folds, accounts = [], {}, dict(sorted(found.tally.accounts.items()))
    has_fold_column = "fold" in reader.layout.columns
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
        folds[system] = folds_of(system, account, study, has_fold_column)
        objections += fold_objections(system, account, folds[system], study)
        if note := fold_note(folds[system], has_fold_column):
            account.notes.append(note)
    retries_dropped = rows.decisions.retries_dropped
    return Examined(rows.source, found.blocks, accounts, folds, retries_dropped, found.censuses, objections)
