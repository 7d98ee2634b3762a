"""The prepare stage: examined logs into the run folder."""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa

from kt_core.run_folder import RunFolder
from kt_core.schemas import LAST_FALLBACK_OPPORTUNITY
from kt_spark.examine import Examined
from kt_spark.numbering import Block, merged_item_folds, numbered

_CENSUS = ["system", "skill", "fold", "opportunity"]


def write_responses(logs: list[Examined], run: RunFolder, trained_on: RunFolder) -> None:
    """`trained_on` is the run whose training data decides which items were seen: this one, unless frozen."""
    if trained_on is run:
        run.item_folds.write_table(pa.Table.from_pandas(merged_item_folds([log.items for log in logs])))
        if folds := [part for log in logs for part in log.own_folds()]:
            run.student_folds.write_table(pa.Table.from_pandas(pd.concat(folds).to_frame("fold")))
    items = run.read_table(trained_on.item_folds).to_pandas()
    counts = pd.concat([census(log, items, run, f"{number:03}") for number, log in enumerate(logs)], ignore_index=True)
    run.census.write_table(pa.Table.from_pandas(counts))


def census(log: Examined, items: pd.DataFrame, run: RunFolder | None = None, part: str = "") -> pd.DataFrame:
    """Responses and right answers by system, skill, fold and opportunity. Given a run, writes the rows too."""
    reader, study, folds = log.source.reader, log.rows.study, log.folds
    items = items[items["system"].isin(log.accounts)][["item", "only_fold"]]
    has_bad_rows = any(account.dropped["bad_row"] for account in log.accounts.values())
    files = ([str(file.location) for file in log.source.files] or reader.reading.logs) if has_bad_rows else []

    def write(number: int, block: Block) -> pd.DataFrame:
        rows, name = numbered(block.responses, reader, study, folds, items), f"part-{part}-{number:05}.parquet"
        if run is not None and len(rows):
            run.write_student_rows(run.responses / name, [rows])
        if run is not None and len(bad := block.bad_rows):
            (run.quarantine / name).write_table(bad.set_column(1, "file", pa.array(files).take(bad["file"])))
        capped = np.minimum(rows["opportunity"], LAST_FALLBACK_OPPORTUNITY + 1)
        cells = rows.select([*_CENSUS[:-1], "correct"]).append_column("opportunity", pa.array(capped))
        counts = cells.group_by(_CENSUS, use_threads=False).aggregate([("correct", "count"), ("correct", "sum")])
        return counts.to_pandas().rename(columns={"correct_count": "responses", "correct_sum": "rights"})

    nothing = pd.DataFrame(columns=[*_CENSUS, "responses", "rights"], dtype=np.int64).astype(
        {"system": "str", "skill": "str"}
    )
    parts = log.rows.map(write).collect()
    return pd.concat([nothing, *parts]).groupby(_CENSUS, as_index=False).sum()
