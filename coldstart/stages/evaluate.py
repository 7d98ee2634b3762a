"""`predictions/` to the tables of results."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd
import pyarrow as pa
from pyspark.sql import SparkSession

from coldstart import console
from coldstart.run_state import RunState, digest
from kt_core.errors import InputError
from kt_core.run_folder import Manifest, RunFolder, damaged
from kt_core.storage import Location
from kt_spark.evaluation.evaluate import Predictions
from kt_spark.evaluation.evaluate import evaluate as evaluate_predictions
from kt_spark.session import read_parquet


def predictions_of(spark: SparkSession, folder: RunFolder, manifest: Manifest, models: Sequence[str]) -> Predictions:
    fits = [manifest["fits"][name] for name in models]
    if not folder.predictions.parquet_files():
        raise damaged(folder.predictions, FileNotFoundError("no predictions"))
    each = {name for name, log in manifest["inputs"].items() if log["rules"]["multi_skill"] == "each"}
    return Predictions(
        read_parquet(spark, folder.predictions),
        models,
        groups=manifest["stages"]["prepare"]["settings"]["groups"],
        has_several_skills=any(
            system["input"] in each and system["kept_with"].get("several_skills")
            for system in manifest["systems"].values()
        ),
        has_gaps=any(fit.get("missing") for fit in fits),
        with_state=[name for name, fit in zip(models, fits, strict=True) if fit.get("with_state")],
    )


def n_predictions(manifest: Manifest) -> int:
    return sum(fit["rows"] for fit in manifest["fits"].values())


def write_frame(location: Location, frame: pd.DataFrame) -> None:
    """Text as plain strings and NaN as null, so that every reader sees the same table."""
    table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    is_text = (pa.types.is_dictionary, pa.types.is_large_string, pa.types.is_null)
    fields = [
        field.with_type(pa.string()) if any(test(field.type) for test in is_text) else field for field in table.schema
    ]
    location.write_table(table.cast(pa.schema(fields)))


def evaluate(state: RunState, again: bool = False) -> None:
    folder, settings = state.folder, state.settings.evaluation
    identity = digest([state.require("fit")["id"], settings.model_dump(mode="json")])
    done = state.stage("evaluate")
    if not again and done and done["id"] == identity and all(folder.table(name).exists() for name in done["tables"]):
        console.say("evaluate: reused")
        return
    state.require_student_rows()
    for name, record in state.manifest["fits"].items():
        if record.get("missing") and settings.missing_predictions == "error":
            raise InputError(
                f"{name} lacks {record['missing']:,} predictions. Set evaluation.missing_predictions=shared_rows."
            )
    with console.stage("evaluate", state.manifest["timings"]):
        spark = state.engines.spark(n_predictions(state.manifest))
        predictions = predictions_of(spark, folder, state.manifest, list(state.manifest["fits"]))
        tables, facts = evaluate_predictions(predictions, settings)
        state.discard_results()
        for name, table in tables.items():
            write_frame(folder.table(name), table)
        state.manifest["stages"]["evaluate"] = {
            "id": identity,
            "tables": list(tables),
            "settings": settings.model_dump(mode="json"),
            **facts,
        }
    state.save()
