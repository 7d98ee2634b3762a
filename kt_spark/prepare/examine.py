"""Reading one log to the end. In: a `Source`. Out: its numbered blocks, and its account. Nothing is written.

Some rules depend on the whole log, such as whether it holds every attempt. Each is tried on a first guess, and the
pass is made again if that proves wrong.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kt_core.errors import InputError
from kt_core.hashing import Hashes
from kt_core.schemas import STUDENTS
from kt_core.settings import Reading
from kt_spark.arrays import columns_of, index_of, mask
from kt_spark.engine.distributed import Distributed, Engine
from kt_spark.engine.exchange import TO_DRIVER, Exchange, Parcel, join_tables, split_table
from kt_spark.logs.formats.lookup import Lookup
from kt_spark.logs.source import Source
from kt_spark.logs.values.dates import Clue
from kt_spark.logs.values.skills import loose_spellings, separator_of
from kt_spark.prepare import features, find_copies, objections
from kt_spark.prepare.census import census_of, items_of, students_of, summed_census
from kt_spark.prepare.check_rows import RowRules, student_hashes
from kt_spark.prepare.clusters import Clusters, find_clusters
from kt_spark.prepare.decisions import Decisions, with_restarting_order
from kt_spark.prepare.draw_samples import outline_of
from kt_spark.prepare.evidence.account import AFTER_UNTIL, Account
from kt_spark.prepare.evidence.clues import file_order
from kt_spark.prepare.evidence.settle_times import settled_clock
from kt_spark.prepare.evidence.tally import Tally, by_system
from kt_spark.prepare.folds import Folds, fold_note, fold_objections, folds_of
from kt_spark.prepare.number_opportunities import Block, number_block
from kt_spark.study import Study

ROWS_PER_BLOCK = 1_000_000
_ROWS_PER_PARCEL, _MOST_ROWS_WAITING = 5_000, 2_000_000
_LONG_HISTORY = 2000  # Rows to allow for each student, when only some students are wanted.


@dataclass(frozen=True)
class Examined:
    source: Source
    blocks: Distributed[Block]
    summaries_and_outlines: Distributed[tuple[_Summary, pa.Table]]
    accounts: dict[str, Account]
    folds: dict[str, Folds]
    retries_dropped: frozenset[str]
    # Of each block, with each fold as its label.
    censuses: list[pd.DataFrame]
    students: pa.Table  # As `students_of` gives them.
    items: pa.Table  # The distinct systems and items.
    number_features: frozenset[str]
    clusters: Clusters | None
    # Why the log, though readable, cannot be studied as it is.
    objections: list[str]
    # The settings, with what this log showed about its dates and order filled in: for reading another one like it.
    settled_reading: Reading

    def responses(self) -> Distributed[pa.Table]:
        """A table for each block that has any."""
        of_numbers = self.number_features
        return self._with_numbered_folds(self.blocks.map(lambda block: features.typed(block.responses, of_numbers)))

    def outlines(self) -> Distributed[pa.Table]:
        """The same rows, with only the columns that training samples are drawn from."""
        return self._with_numbered_folds(self.summaries_and_outlines.map(itemgetter(1)))

    def release(self) -> None:
        """Frees Spark's disks of the blocks."""
        self.blocks.release()
        self.summaries_and_outlines.release()

    def _with_numbered_folds(self, tables: Distributed[pa.Table]) -> Distributed[pa.Table]:
        folds = self.folds
        return tables.filter(lambda table: len(table) > 0).map(lambda table: _number_folds(table, folds))

    def census(self) -> pd.DataFrame:
        counts = summed_census(self.censuses)
        numbers = {(system, label): k for system, own in self.folds.items() for k, label in enumerate(own.labels)}
        tested = {(system, own.labels[k]) for system, own in self.folds.items() for k in own.tested}
        labels = pd.MultiIndex.from_frame(counts[["system", "fold"]])
        return counts.assign(fold=labels.map(numbers).astype(np.int32), scored=counts["scored"] * labels.isin(tested))


def _number_folds(responses: pa.Table, folds: dict[str, Folds]) -> pa.Table:
    """With each fold as its number, and with only the folds that are tested marked as scored."""
    fold, is_tested = np.zeros(len(responses), np.int32), np.zeros(len(responses), np.bool_)
    for system, own in by_system(responses["system"].combine_chunks()):
        fold[own] = index_of(responses["fold"].take(own), folds[system].labels)
        is_tested[own] = np.isin(fold[own], folds[system].tested, kind="table")
    changed = {"fold": fold, "scored": is_tested & np.asarray(responses["scored"])}
    return pa.table({name: changed.get(name, responses[name]) for name in responses.column_names})


class _Shuffled(NamedTuple):
    """A log's usable rows, each student's in one place, and the tally of the others."""

    source: Source
    exchange: Exchange
    tally: Tally


class _Summary(NamedTuple):
    """What the driver is told of a block."""

    tally: Tally
    patterns: pa.Table
    census: pd.DataFrame
    students: pa.Table
    items: pa.Table
    features: pd.DataFrame


class _Pass(NamedTuple):
    """What one pass over the shuffled rows made and found."""

    decisions: Decisions
    blocks: Distributed[Block]
    summaries_and_outlines: Distributed[tuple[_Summary, pa.Table]]
    summaries: list[_Summary]
    tally: Tally  # Of the whole log.

    def copied(self) -> pd.DataFrame:
        """The patterns that look like copied answers."""
        if not self.summaries:
            return pd.DataFrame(columns=find_copies.KEY)
        counts = find_copies.summed(pa.concat_tables(summary.patterns for summary in self.summaries))
        return find_copies.suspects(counts, self.tally.accounts)


def examine(engine: Engine, system: str, source: Source, study: Study) -> Examined:
    reading = source.reader.reading
    has_times = "timestamp" in source.reader.layout.columns or "answers" in source.reader.side_tables
    if study.has_window and not has_times:
        needs = "--since and --until need" if study.trains_before is None else "A split by time needs"
        raise InputError(f"{needs} times, and {reading.logs[0]} has none. Set columns.timestamp.")
    if study.cluster_column and "fold" in source.reader.layout.columns:
        raise InputError(f"{reading.logs[0]} gives its own folds, so it cannot be split by a column. Leave one unset.")
    rows = _shuffle(engine, system, _with_references(engine, source), study)
    objections.raise_for_missing_pages(rows.source, rows.tally)
    if (settled := _settled(rows, system, study)) is not None:
        rows = _shuffle(engine, system, settled, study)
    if reading.on_bad_rows == "error":
        objections.raise_for_bad_rows(rows.source, rows.tally, counted_all=False)

    clues = rows.tally.clues
    first_guess = Decisions(
        file_order(clues, len(rows.source.files)),
        sorted_by_time=frozenset(rows.tally.systems if reading.sort_by == "time" else ()),
        late_students=clues.late_students if clues.has_blank_times else None,
        clusters=find_clusters(rows.exchange, study) if study.cluster_column else None,
        retries_dropped=study.retries_dropped or frozenset(),
    )
    found = _make_blocks(rows, study, first_guess)

    def again(**decided: frozenset[str] | frozenset[tuple[str, ...]]) -> _Pass:
        """The pass once more, with these decisions changed."""
        found.blocks.release()
        found.summaries_and_outlines.release()
        return _make_blocks(rows, study, replace(found.decisions, **decided))  # type: ignore[arg-type]

    if reading.sort_by == "auto" and (restarting := with_restarting_order(found.tally)):
        found = again(sorted_by_time=restarting)
    objections.raise_for_fatal_or_bad_rows(rows.source, found.tally)
    if reading.retries == "auto" and study.retries_dropped is None:
        with_retries = frozenset(name for name, account in found.tally.accounts.items() if account.logs_every_attempt)
        if with_retries:
            found = again(retries_dropped=with_retries)
    copied = found.copied()
    if reading.copied_answers == "drop" and len(copied):
        found = again(copies=frozenset(copied[find_copies.KEY].itertuples(index=False, name=None)))
    rows.exchange.release()
    objections.raise_if_no_responses(rows.source, found.tally)
    return _conclude(rows.source, study, found, copied)


def _with_references(engine: Engine, source: Source) -> Source:
    """For a format whose rows refer to others, such as xAPI: a first pass over the log finds what they say."""
    reader = source.reader
    if reader.layout.format.references is None:
        return source
    roles, find = reader.layout.format.references
    found = source.narrowed(roles).collect(
        engine, lambda batches: (pa.table(find(reader.by_role(batch))).drop_null() for batch in batches)
    )
    if not found:
        return source
    table = pa.concat_tables(found)
    references = Lookup.of("references", columns_of(table.sort_by([(table.column_names[1], "descending")])))
    return replace(source, reader=replace(reader, references=references))


def _active_students(engine: Engine, source: Source, study: Study) -> Hashes | None:
    """With frozen models, only students with a response in the window need their histories built."""
    if not study.frozen or study.since is None:
        return None
    reader = source.reader
    if reader.layout.format.derive is None:  # Then no other column bears on these two.
        source = source.narrowed(("student", "timestamp"))
    if source.files_in_window:
        source = replace(source, files=source.files_in_window)

    def in_window(batches: Iterator[pa.RecordBatch]) -> Iterator[Hashes]:
        for log in reader.derived(batches):
            too_early = mask(pc.less(log["time"], study.since))
            too_late = mask(pc.greater_equal(log["time"], pa.scalar(study.until, pa.int64())))
            yield np.unique(student_hashes(log["student"].filter(~(too_early | too_late))))

    return np.unique(np.concatenate([np.empty(0, np.uint64), *source.collect(engine, in_window)]))


def _shuffle(engine: Engine, system: str, source: Source, study: Study) -> _Shuffled:
    rules = RowRules(source.reader, system, study, _active_students(engine, source, study))
    n_rows = source.rough_rows if rules.active is None else min(source.rough_rows, _LONG_HISTORY * rules.active.size)
    destinations = engine.tasks_for(n_rows, ROWS_PER_BLOCK)

    def send(batches: Iterator[pa.RecordBatch]) -> Iterator[Parcel]:
        tally = Tally(since=study.since, page_ends=rules.reader.decoder.page_ends)
        checked = (rules.apply(log, tally).to_table() for log in rules.reader.derived(batches))
        # With many destinations, one batch would be cut into parcels that cost more than their rows.
        for rows in _gathered(checked, _ROWS_PER_PARCEL * destinations):
            tally.systems.update(pc.unique(rows["system"]).to_pylist())
            yield from split_table(rows, np.asarray(rows["student_hash"]) % np.uint64(destinations))
        yield TO_DRIVER, tally

    exchange = Exchange(source.scan(engine, send), destinations)
    tally = Tally.of(exchange.reports())
    if source.rows_after_until and "system" not in source.reader.layout.columns:
        tally.accounts[system].dropped[AFTER_UNTIL] += source.rows_after_until
    return _Shuffled(source, exchange, tally)


def _gathered(tables: Iterator[pa.Table], n_rows: int) -> Iterator[pa.Table]:
    """The tables, joined until each has that many rows, or as many as a task may hold."""
    waiting: list[pa.Table] = []
    for table in tables:
        waiting.append(table)
        if sum(map(len, waiting)) >= min(n_rows, _MOST_ROWS_WAITING):
            yield pa.concat_tables(waiting)
            waiting = []
    if waiting:
        yield pa.concat_tables(waiting)


def _settled(rows: _Shuffled, name: str, study: Study) -> Source | None:
    """The source as it should have been read, or None if it was."""
    source, reader, tally = rows.source, rows.source.reader, rows.tally
    places = {Clue(kind): source.where(*example[:2]) for kind, example in tally.examples.items() if kind in set(Clue)}
    clock = settled_clock(reader.decoder.clock, reader.reading, places, tally.clues.date_ends)
    separator = str(reader.reading.skill_separator)
    if reader.is_separator_open:
        saved = study.skill_separators.get(name)
        separator = saved or separator_of(tally.clues.skill_cells, ", ".join(reader.reading.logs))
    spellings = {}
    if reader.reading.ids == "loose":
        spellings = loose_spellings(tally.clues.skill_cells, separator, study.saved_skills)
    if (clock, separator, spellings) == (reader.decoder.clock, reader.reading.skill_separator, {}):
        return None
    return replace(source, reader=reader.settled(clock, separator, spellings))


def _make_blocks(rows: _Shuffled, study: Study, decisions: Decisions) -> _Pass:
    """Spark keeps the blocks on its disks, since the passes that follow all start from them."""
    reader = rows.source.reader
    blocks = rows.exchange.map(lambda _, parts: [number_block(join_tables(parts), reader, study, decisions)]).kept()

    def describe(block: Block) -> tuple[_Summary, pa.Table]:
        rows = block.responses
        census, outline = census_of(rows, study.trains_before), outline_of(rows, study.trains_before is not None)
        described = (census, students_of(rows), items_of(rows), features.counts_of(rows, study))
        return _Summary(block.tally, block.patterns, *described), outline

    summaries_and_outlines = blocks.map(describe).kept()
    summaries = summaries_and_outlines.map(itemgetter(0)).collect()
    return _Pass(
        decisions, blocks, summaries_and_outlines, summaries, Tally.of([rows.tally, *(one.tally for one in summaries)])
    )


def _conclude(source: Source, study: Study, found: _Pass, copied: pd.DataFrame) -> Examined:
    reader, decisions, accounts = source.reader, found.decisions, dict(sorted(found.tally.accounts.items()))
    censuses = [summary.census for summary in found.summaries]
    nothing = pa.table({"system": pa.array([], pa.string()), "item": pa.array([], pa.string())})
    items = items_of(pa.concat_tables([nothing, *(summary.items for summary in found.summaries)]))
    students = pa.concat_tables([STUDENTS.empty_table(), *(summary.students for summary in found.summaries)])
    raised = objections.about_ids(reader, accounts, censuses, items)
    number_features = study.saved_numbers or frozenset[str]()
    if study.features and found.summaries:
        counts = features.summed([summary.features for summary in found.summaries])
        number_features = features.columns_of_numbers(counts, study)
        raised += features.objections(counts, number_features, study)
    folds, has_fold_column = {}, "fold" in reader.layout.columns
    for system, account in accounts.items():
        if system in decisions.retries_dropped and reader.reading.retries == "auto":
            account.notes.append(
                f"{account.retry_share:.0%} of responses repeat the item before, mostly after a wrong answer, so "
                "only first attempts are kept. To keep them all, --set retries=keep."
            )
        if system in decisions.sorted_by_time and reader.reading.sort_by == "auto":
            account.notes.append("The order column starts again within a student, so responses are ordered by time.")
        raised += objections.about_order(source, system, found.tally, study)
        raised += objections.about_copies(reader.reading, system, account, copied)
        n_clusters = None
        if decisions.clusters is not None and account.kept:
            n_clusters = decisions.clusters.count(system)
            account.notes += decisions.clusters.notes(system, str(study.cluster_column))
            raised += decisions.clusters.objections(system, str(study.cluster_column))
        folds[system] = folds_of(system, account, study, has_fold_column, n_clusters)
        raised += fold_objections(system, account, folds[system], study)
        if note := fold_note(folds[system], has_fold_column):
            account.notes.append(note)
    return Examined(
        source=source,
        blocks=found.blocks,
        summaries_and_outlines=found.summaries_and_outlines,
        accounts=accounts,
        folds=folds,
        retries_dropped=decisions.retries_dropped,
        censuses=censuses,
        students=students,
        items=items,
        number_features=number_features,
        clusters=decisions.clusters,
        objections=raised,
        settled_reading=_settled_reading(source, found),
    )


def _settled_reading(source: Source, found: _Pass) -> Reading:
    clock, shown = source.reader.decoder.clock, dict[str, object]()
    if found.tally.clues.date_ends:
        shown["year_first"] = clock.year_first
    if not clock.year_first and found.tally.examples.keys() & {Clue.DAY_FIRST, Clue.MONTH_FIRST}:
        shown["day_first"] = clock.day_first
    if found.decisions.sorted_by_time:
        shown["sort_by"] = "time"
    return source.reader.reading.model_copy(update=shown)
