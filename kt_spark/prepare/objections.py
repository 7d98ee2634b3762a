"""What can be wrong with a log as a whole. In: its tally. Out: an error at once, or objections to studying it.

`inspect` shows the objections, and a run stops at them.
"""

from __future__ import annotations

from collections.abc import Mapping

import pandas as pd
import pyarrow as pa

from kt_core.errors import InputError, NoResponsesError
from kt_core.settings import Reading
from kt_spark.logs.files.json_events import LAST_PAGE, MORE_PAGES
from kt_spark.logs.formats.layout import ROW_NUMBER
from kt_spark.logs.source import Reader, Source
from kt_spark.prepare.evidence.account import AFTER_UNTIL, BAD_ROW, BLANK_ROW, INACTIVE, Account
from kt_spark.prepare.evidence.spellings import Spellings
from kt_spark.prepare.evidence.tally import FATAL, Tally
from kt_spark.study import Study

# Clocks drift and events arrive late, so an order may disagree with the times at this share of its steps.
_TOLERATED_DISORDER = 0.05
_MOST_BLANK_TIMES = 0.2


def raise_for_missing_pages(source: Source, tally: Tally) -> None:
    """Pages of xAPI statements may be named in any order, but each folder of them must hold a last one."""
    complete = {source.files[file].folder for file, end in tally.page_ends.items() if end == LAST_PAGE}
    for file, end in sorted(tally.page_ends.items(), reverse=True):
        if end == MORE_PAGES and source.files[file].folder not in complete:
            raise InputError(
                f"{source.files[file]} is a page of statements whose `more` says that others follow, and the last page "
                "is not beside it. Follow `more` until it is empty, and save all the pages in one folder."
            )


def raise_for_fatal_or_bad_rows(source: Source, tally: Tally) -> None:
    if fatal := tally.examples.get(FATAL):
        raise InputError(f"{source.where(fatal.file, fatal.row)}: {fatal.text}")
    raise_for_bad_rows(source, tally, counted_all=True)


def raise_for_bad_rows(source: Source, tally: Tally, counted_all: bool) -> None:
    reading, accounts, first = source.reader.reading, tally.accounts.values(), tally.examples.get(BAD_ROW)
    n_bad, n_read = sum(account.dropped[BAD_ROW] for account in accounts), sum(account.read for account in accounts)
    if first is None or (reading.on_bad_rows == "quarantine" and n_bad <= reading.max_bad_share * n_read):
        return
    remedy = (
        "To set such rows aside, --set on_bad_rows=quarantine."
        if reading.on_bad_rows == "error"
        else f"That is more than max_bad_share ({reading.max_bad_share:g}) allows to be set aside."
    )
    counted = f"{n_bad:,} of {n_read:,}" if counted_all else f"{n_bad:,}"
    raise InputError(f"{source.where(first.file, first.row)}: {first.text} Bad rows: {counted}. {remedy}")


def raise_if_no_responses(source: Source, tally: Tally) -> None:
    total, log = Account(), ", ".join(source.reader.reading.logs)
    for account in tally.accounts.values():
        total.add(account)
    if total.read == total.dropped[BLANK_ROW]:
        raise InputError(f"{log} has a header but no rows. Export it again.")
    if not (total.kept or total.dropped[INACTIVE] or total.dropped[AFTER_UNTIL]):
        reasons = ", ".join(f"{n:,} {reason}" for reason, n in (+total.dropped).items())
        advice = source.reader.layout.format.empty_advice
        raise NoResponsesError(f"{log} has no responses: all its rows are dropped ({reasons}). {advice}")


def about_order(source: Source, system: str, tally: Tally, study: Study) -> list[str]:
    reading, account, found = source.reader.reading, tally.accounts[system], []
    signs, order = account.disorder, source.reader.layout.columns.get("order")

    def place(sign: str) -> str:
        return source.where(*tally.examples[sign][:2])

    # Row numbers are the user's own word that the rows are in order, so they are doubted only if they run backward.
    tolerated = signs["steps"] * (0.5 if order == ROW_NUMBER else _TOLERATED_DISORDER)
    if reading.sort_by == "auto" and signs["steps_back"] > max(2, tolerated):
        found.append(
            f"System {system!r}: column {order!r} and the times disagree on which response came first, "
            f"{signs['steps_back']:,} times in {signs['steps']:,}, as at {place('steps_back')}. "
            "Say which is right, with --set sort_by=time or --set sort_by=order."
        )
    if reading.sort_by == "auto" and signs["scattered"] > max(2, tolerated):
        found.append(
            f"System {system!r}: column {order!r} seems to start again within a student, since {signs['scattered']:,} "
            f"rows have the number of another item that stands elsewhere, as at {place('scattered')}. If the rows are "
            f"in order, --set columns.order={ROW_NUMBER}. If the numbers are right, --set sort_by=order."
        )
    if reading.duplicates == "auto" and signs["repeats"] and not account.has_time_of_day:
        found.append(
            f"System {system!r} has dates with no time of day, and {signs['repeats']:,} rows repeat the student, date, "
            f"item and skill of another, as at {place('repeats')}. If they are further attempts and the rows are in "
            f"order, --set columns.order={ROW_NUMBER}. If they are copies, --set duplicates=merge."
        )
    if study.has_window and account.kept_with["blank_time"] > _MOST_BLANK_TIMES * account.kept:
        found.append(
            f"System {system!r}: {account.kept_with['blank_time']:,} of {account.kept:,} responses have no time, which "
            "is too many to place by their neighbours for --since or --until. Fill the times in."
        )
    return found


def about_ids(
    reader: Reader, accounts: Mapping[str, Account], censuses: list[pd.DataFrame], items: pa.Table
) -> list[str]:
    if reader.reading.ids != "checked" or not censuses:
        return []
    spellings = {(system, "student"): account.student_ids for system, account in accounts.items()}
    names = {"skill": pd.concat(censuses)[["system", "skill"]].drop_duplicates()}
    if "step" not in reader.layout.format.columns:  # The name of a step is a formula, in which x and X differ.
        names["item"] = items.to_pandas()
    for role, table in names.items():
        for system, own in table.groupby("system")[role]:
            spellings[system, role] = Spellings.of(pa.array(own.to_numpy(), pa.string()))
    return [objection for (system, role), one in spellings.items() if (objection := one.objection(role, system))]


def about_copies(reading: Reading, system: str, account: Account, copied: pd.DataFrame) -> list[str]:
    """If the user has said what to do with copies, the account gets a note instead."""
    own = copied[copied["system"] == system]
    if own.empty:
        return []
    commonest = own.iloc[0]
    finding = (
        f"some answers nearly always copy the one before, such as {commonest['pattern']} "
        f"({commonest['alike']:,} times in {commonest['pairs']:,}). One answer seems to be written once per "
        "skill, with no shared order, or time and item, to merge its rows by. A model would predict each "
        "copy from the one before, which inflates AUC."
    )
    if reading.copied_answers == "error":
        return [f"System {system!r}: {finding} Use an export with such ids, or set copied_answers to drop or keep."]
    account.notes.append(f"With copied_answers: {reading.copied_answers}, as {finding}")
    return []
