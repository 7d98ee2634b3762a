"""The command line. Each command imports what it needs, so that --help and a mistake answer at once."""

from __future__ import annotations

import errno
import gc
import json
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from coldstart import __version__, console
from kt_core.errors import ColdstartError

if TYPE_CHECKING:
    from coldstart.results import Results

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Imports make many, and none of them is garbage.

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Logs = Annotated[
    list[str] | None,
    Argument(
        metavar="[LOG]...",
        help="A file, folder, glob, URI, table:NAME or sql:QUERY. NAME=LOG names its system.",
    ),
]
Run = Annotated[str, Argument(metavar="RUN", help="A run folder.")]
Out = Annotated[str | None, Option(metavar="RUN", help="The run folder to write.")]
Config = Annotated[str | None, Option(metavar="FILE", help="A YAML file of settings.")]
Models = Annotated[str | None, Option(metavar="NAMES", help="Models, by commas. Default: bkt,pfa,dkvmn.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting. May be repeated.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is there.")]
Since = Annotated[
    str | None, Option(metavar="DATE", help="Score responses from this date, or span (7d) before --as-of.")
]
Until = Annotated[str | None, Option(metavar="DATE", help="Use nothing from this date on.")]
AsOf = Annotated[str | None, Option(metavar="DATE", help="What spans count back from. Default: the start of today.")]
ModelsFrom = Annotated[str | None, Option(metavar="RUN", help="Score with this run's saved models, and fit nothing.")]
Baseline = Annotated[str | None, Option(metavar="RUN", help="The run that gates compare with.")]
Explain = Annotated[bool, Option("--explain", help="Also fit the models that show where a lead comes from.")]


def _version(asked: bool) -> None:
    if asked:
        console.show(f"coldstart {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, Option("--version", callback=_version, help="Show the version.")] = False,
) -> None:
    """Judge knowledge-tracing models by practice opportunity."""


def _from_logs(
    context: typer.Context,
    logs: Logs = None,
    out: Out = None,
    config: Config = None,
    models: Models = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    explain: Explain = False,
    since: Since = None,
    until: Until = None,
    as_of: AsOf = None,
    models_from: ModelsFrom = None,
    baseline: Baseline = None,
) -> None:
    from coldstart.configuration.gathering import gather, settle

    flags = {
        "out": out,
        "models": models,
        "explain": explain or None,
        "models_from": models_from,
        "baseline": baseline,
    }
    settings = settle(gather(logs or [], config, assignments or [], since=since, until=until, as_of=as_of, **flags))

    from coldstart.configuration.registry import named_models

    named_models(settings, {})  # A mistake in one is said before the stages are loaded.
    from coldstart.pipeline import commands

    if context.info_name == "prepare":
        commands.run_prepare(settings, overwrite)
    else:
        _conclude(commands.run(settings, overwrite))


def _from_run(
    context: typer.Context,
    run: Run,
    config: Config = None,
    models: Models = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    baseline: Baseline = None,
) -> None:
    from coldstart.configuration.gathering import gather, settle
    from kt_core.storage.run_folder import RunFolder

    overrides = gather([], config, assignments or [], models=models, baseline=baseline)
    settings = settle(overrides | {"out": run}, RunFolder.of(run).read_manifest().settings)

    from coldstart.pipeline import commands

    results = commands.run_later_stage(str(context.info_name), settings, overwrite)
    if context.info_name == "report":
        _conclude(results)


app.command("run", help="Prepare, fit, evaluate and report. Finished work is reused.")(_from_logs)
app.command("prepare", help="Read logs into a run's responses (Spark).")(_from_logs)
app.command("fit", help="Fit models and predict held-out students (Ray).")(_from_run)
app.command("evaluate", help="Compute metrics and intervals from the predictions (Spark).")(_from_run)
app.command("report", help="Judge the gates, and write the report, tables and charts.")(_from_run)


def _conclude(results: Results) -> None:
    from coldstart.monitoring.verdicts import EXIT_STATUS
    from coldstart.report.terminal import show_results

    show_results(results)
    raise typer.Exit(EXIT_STATUS[str(results.ledger.status)])


@app.command()
def status(run: Run) -> None:
    """Exit with the status that a finished run ended with. For schedulers that spark-submit does not pass it on to."""
    from coldstart.monitoring.verdicts import EXIT_STATUS
    from kt_core.storage.run_folder import RunFolder

    ended = str(RunFolder.of(run).read_finished().status)
    console.show(ended)
    raise typer.Exit(EXIT_STATUS[ended])


@app.command()
def inspect(
    logs: Logs = None,
    config: Config = None,
    assignments: Assignments = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what would be read, kept and dropped."""
    from coldstart.configuration.gathering import gather, settle

    settings = settle(gather(logs or [], config, assignments or []))
    from coldstart.tools.inspection import inspect_logs, show_inspection

    facts = inspect_logs(settings)
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        show_inspection(facts)


@app.command()
def simulate(
    out: Annotated[str, Option(help="A .csv or .parquet file, or a folder.")],
    students: int = 1000,
    skills: int = 20,
    responses: Annotated[int | None, Option(help="In all. Default: 60 a student.")] = None,
    seed: int = 0,
    overwrite: Overwrite = False,
) -> None:
    """Write a simulated log."""
    from coldstart.tools import simulation

    simulation.write_simulated(simulation.simulate(students, skills, responses, seed), out, overwrite)
    console.say(f"Simulated {students:,} students on {skills:,} skills: {out}")


@app.command()
def compare(
    before: Annotated[str, Argument(metavar="RUN_A")],
    after: Annotated[str, Argument(metavar="RUN_B")],
    out: Annotated[str | None, Option(metavar="FILE", help="Save every change as Parquet.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Show what changed from RUN_A to RUN_B."""
    from coldstart.monitoring import compare as comparing
    from coldstart.report.terminal import show_comparison
    from coldstart.results import Results
    from kt_core.schemas import CHANGES
    from kt_core.storage.location import table_of
    from kt_core.storage.run_folder import new_file

    target = None if out is None else new_file(out, overwrite)
    first, second = Results.load(before), Results.load(after)
    comparison = comparing.compare(first, second)
    show_comparison(comparison, second.evaluation)
    if target is not None:
        target.write_table(table_of(comparison.changes, CHANGES))


@app.command()
def history(
    folder: Annotated[str, Argument(metavar="FOLDER", help="A folder of runs.")],
    prune_before: Annotated[
        str | None,
        Option(metavar="DATE", help="Drop student-level rows from runs older than this date or span (90d)."),
    ] = None,
    out: Annotated[str | None, Option(metavar="FOLDER", help="Where to write the page. Default: FOLDER.")] = None,
) -> None:
    """Show trends across runs, and write FOLDER/history.html."""
    from coldstart.monitoring.history import History
    from coldstart.report.trends import publish_history

    runs = History.of(folder)
    if prune_before is not None:
        pruned, spared = runs.prune(prune_before)
        console.say(
            f"Pruned: {', '.join(pruned) or 'none'}. Kept because others depend on them: {', '.join(spared) or 'none'}."
        )
    publish_history(runs, out)


@app.command()
def mastery(
    run: Run,
    model: Annotated[str, Option(metavar="NAME", help="One of the run's models.")],
    out: Annotated[str, Option(metavar="FILE", help="The Parquet file to write.")],
    logs: Logs = None,
    config: Config = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
) -> None:
    """Write each student's present state on each skill."""
    from coldstart.configuration.gathering import gather
    from coldstart.tools.mastery import write_mastery

    n_rows = write_mastery(run, model, out, gather(logs or [], config, assignments or []), overwrite)
    console.show(f"{n_rows:,} states: {out}")


@app.command()
def forget(
    folder: Annotated[str, Argument(metavar="FOLDER", help="A run, or a folder of runs.")],
    student: Annotated[list[str], Option(metavar="ID", help="The student's id in the log. May be repeated.")],
    system: Annotated[str | None, Option(metavar="NAME", help="Only in this system. Default: in all.")] = None,
) -> None:
    """Remove a student's rows from every run under FOLDER."""
    from coldstart.monitoring import forgetting

    forgetting.forget(folder, student, system)


@app.command("check-model")
def check_model(
    model: Annotated[str, Argument(help="A model's name, or package.module:Class.")],
    assignments: Assignments = None,
) -> None:
    """Run the no-leak suite on a model. Here --set takes the model's own settings."""
    from coldstart import api
    from coldstart.configuration.gathering import gather

    for passed in api.check_model(api.model(model, **gather(assignments=assignments or []))):
        console.show(f"passed: {passed}")


@app.command()
def examples(folder: Annotated[Path, Argument(metavar="FOLDER")]) -> None:
    """Copy the spark-submit scripts, example configs and scheduling examples into a folder."""
    from coldstart.tools.examples import copy_examples

    console.show("\n".join(map(str, copy_examples(folder))))


@app.command("warm-up")
def warm_up() -> None:
    """Compile and cache what a first run would otherwise wait for."""
    from coldstart import warm_up as warming

    console.say("Warming up on a small simulated log.")
    warming.warm_up()


def run_command(arguments: Sequence[str], around: AbstractContextManager[None] | None = None) -> int:
    """Run a command line, and return its exit status."""
    try:
        with around or nullcontext():
            app(list(arguments), prog_name="coldstart")
    except SystemExit as stop:
        if stop.code in (130, signal.SIGTERM):  # Typer's status for Ctrl-C, and Ray's for a polite kill.
            console.say("Stopped. Run the same command to resume.")
            return 1
        if stop.code is None:
            return 0
        return stop.code if isinstance(stop.code, int) else 1
    except ColdstartError as error:
        console.say(f"Error: {error}")
        return error.status
    except Exception as error:
        if getattr(error, "errno", None) == errno.ENOSPC or "No space left on device" in str(error):
            console.say("Error: a disk is full. Free some space, and run the same command to resume.")
        elif getattr(error, "errno", None) in (errno.EROFS, errno.EACCES):
            console.say(f"Error: {error}. Check your access to it, or write somewhere else.")
            return 2
        else:
            console.say(traceback.format_exc())
        return 1
    return 0


def main(command: str | None = None) -> None:
    """The entry point. The spark-submit scripts name their command."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A scheduler's stop cleans up as Ctrl-C does.
    # Ray's crash handler would take that signal over, and leave it to kill the process once Ray has stopped.
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if command is None:
        ended = run_command(sys.argv[1:])
    else:
        from kt_spark.engine.session import submitted

        ended = run_command([command, *sys.argv[1:]], submitted())
    gc.freeze()  # Or Python walks every object that it loaded once more before it exits.
    sys.exit(ended)
