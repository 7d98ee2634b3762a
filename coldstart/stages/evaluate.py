"""`predictions/` to the tables of results."""

from __future__ import annotations

from coldstart import console
from coldstart.run_state import RunState, digest
from kt_core.errors import InputError
from kt_core.run_folder import damaged
from kt_spark.evaluation.evaluate import evaluate as evaluate_predictions
from kt_spark.session import reporting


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
    with console.stage("evaluate", state.manifest["timings"]) as progress, reporting(state.engines.spark(), progress):
        fits = state.manifest["fits"]
        with_state = [name for name, fit in fits.items() if fit.get("with_state")]
        tables, facts = evaluate_predictions(
            state.engines.spark(), folder.predictions, list(fits), settings, state.settings.groups, with_state
        )
        if facts["predictions"] != (written := sum(fit["rows"] for fit in fits.values())):
            raise damaged(
                folder.predictions, ValueError(f"{facts['predictions']:,} rows, where {written:,} were written")
            )
        state.discard_results()
        for name, table in tables.items():
            folder.table(name).write_frame(table)
        state.manifest["stages"]["evaluate"] = {
            "id": identity,
            "tables": list(tables),
            "settings": settings.model_dump(mode="json"),
            **facts,
        }
    state.save()
