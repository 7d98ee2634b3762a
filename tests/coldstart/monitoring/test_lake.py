"""A job that runs every night on a lake that grows and changes, and whose data sometimes break."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

import coldstart
from kt_core.errors import InputError, RunFolderError
from tests.conftest import program
from tests.helpers import ROOT, command, contents, in_order, write

pytestmark = pytest.mark.slow

START = pd.Timestamp("2024-03-01", tz="UTC")
BREAKAGES = {
    "base rate is 100%": lambda rows, rng: rows.assign(correct=1),
    "commonest reason is no_skill": lambda rows, rng: rows.assign(
        skill=rows["skill"].mask(rng.random(len(rows)) < 0.3)
    ),
    "The volume is": lambda rows, rng: rows[rng.random(len(rows)) < 0.05],
    "skills that training never met": lambda rows, rng: rows.assign(skill=rows["skill"].str.upper()),
    "The calibration of pfa": lambda rows, rng: rows.assign(correct=0),
}


def day(n):
    return str((START + pd.Timedelta(days=n)).date())


def between(rows, first, last):
    return (rows["timestamp"] >= day(first)) & (rows["timestamp"] < day(last))


def gauges(path):
    families = text_string_to_metric_families(Path(path).read_text())
    return {family.name.removeprefix("coldstart_"): family.samples[0].value for family in families if family.samples}


def arrive(lake, rows, on=None, name="part"):
    for date, own in rows.groupby(rows["timestamp"].dt.strftime("%F")):
        (lake / f"date={on or date}").mkdir(parents=True, exist_ok=True)
        own.to_parquet(lake / f"date={on or date}/{name}.parquet")


def test_broken_weeks_fail_and_name_their_cause_and_healthy_ones_do_not(spark, tmp_path):
    """Each week is a system of one run: 100 healthy ones of 40 to 250 students, and four of each broken kind."""
    rng = np.random.default_rng(0)
    pool = coldstart.simulate(students=30_000, skills=5, responses=360_000).drop(columns=["timestamp", "school"])
    starts = iter(np.cumsum(np.round(100 * rng.lognormal(0, 0.35, 400)).clip(40, 250)).astype(int).tolist())
    taken = 0

    def week(system, first_day):
        nonlocal taken
        first, taken = taken, next(starts)
        rows = pool.iloc[slice(*np.searchsorted(pool["student_id"], [first, taken]))]
        return rows.assign(
            system=system, timestamp=START + pd.Timedelta(days=first_day) + pd.to_timedelta(rows["order"], "m")
        )

    causes = {f"{kind}/{k}": cause for kind, cause in enumerate(BREAKAGES) for k in range(4)}
    names = [*map(str, range(100)), *causes]
    weeks = [week(name, 0) for name in names]
    weeks += [BREAKAGES[causes[name]](week(name, 7), rng) if name in causes else week(name, 7) for name in names]
    log, columns = tmp_path / "log.parquet", {"system": "system"}
    pd.concat(weeks).to_parquet(log)
    coldstart.run(log, tmp_path / "models", models="pfa", since=day(0), until=day(7), columns=columns)
    sources = {"models_from": tmp_path / "models", "baseline": tmp_path / "models"}
    night = coldstart.run(log, tmp_path / "night", since=day(7), until=day(14), copied_answers="keep", **sources)
    checks, gates = (pd.DataFrame(night.gates[name]) for name in ("checks", "gates"))
    failed = checks[checks["verdict"] == "fail"].groupby("system")["message"].agg(" ".join)
    assert [name for name, cause in causes.items() if cause not in failed.get(name, "")] == []
    alarms = {*failed.index, *gates.loc[gates["verdict"] == "fail", "system"]} - causes.keys()
    doubts = {*checks.loc[checks["verdict"] == "inconclusive", "system"]} - causes.keys()
    assert len(alarms) <= 5 and len(doubts) <= 15 and night.gates["health"] == "bad data"


@pytest.fixture(scope="module")
def events():
    rows = coldstart.simulate(students=2500, skills=5, responses=50_000, seed=3)
    return rows.assign(student_id="pupil-" + rows["student_id"].astype(str))


def test_thirty_nights(cli, events, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lake, rng = tmp_path / "logs", np.random.default_rng(0)
    runs = lake / "runs"  # Among the logs, where people do put them.
    arrive(lake, events[between(events, -60, 0)])
    is_late = between(events, 0, 30) & (rng.random(len(events)) < 0.02)
    config = write(
        tmp_path / "nightly.yaml", f"{{logs: logs, since: 7d, max_age: 2d, prometheus_file: {runs}/job.prom}}"
    )
    with_models = {}

    def refit(n):
        models, baseline = runs / f"models-{n}", runs / f"baseline-{n}"
        cli("run", lake, "--until", day(n - 14), "--models", "pfa", "--set", "groups=school", "--out", models)
        cli("run", lake, "--since", day(n - 14), "--until", day(n), "--models-from", models, "--out", baseline)
        for name, folder in {"models": models, "baseline": baseline}.items():
            (runs / name).unlink(missing_ok=True)
            (runs / name).symlink_to(folder.name)

    def night(n, *more, status=0):
        sources = ["--models-from", runs / "models", "--baseline", runs / "baseline"]
        with_models[n] = os.readlink(runs / "models")
        printed = cli(
            "run", "--config", config, "--as-of", day(n), "--out", runs / day(n), *sources, *more, status=status
        )
        assert gauges(runs / "job.prom")["exit_status"] == status or n < max(with_models)
        return printed

    refit(0)
    gone = events.loc[between(events, 0, 1), "student_id"].iloc[0]
    for n in range(1, 31):
        new = events[between(events, n - 1, n) & ~is_late & ((events["student_id"] != gone) | (n < 20))]
        if n >= 10:
            new = new.assign(arm=np.where(new["student_id"].str[-1] < "5", "A", "B"))
        arrive(lake, new)
        arrive(lake, new.head(5), name="sent again")
        arrive(
            lake, events[between(events, n - 2, n - 1) & is_late & (events["student_id"] != gone)], day(n - 1), "late"
        )
        half_written = write(lake / f"date={day(n)}/next.parquet", b"PAR1 and no more")
        if n == 15:
            refit(15)
        if n == 25:
            week = {path: pd.read_parquet(path) for k in range(18, 25) for path in lake.glob(f"date={day(k)}/*")}
            for path, rows in week.items():
                rows.assign(correct=1).to_parquet(path)
            assert "Bad data" in (printed := night(n, status=3)) and "base rate is 100%" in printed
            for path, rows in week.items():
                rows.to_parquet(path)
        else:
            assert "Healthy" in night(n, *(["--set", "groups=arm"] if n >= 10 else []))
        half_written.unlink()
        if n == 6:
            assert "scored again" in night(5)
        if n == 19:
            assert "What remains" in cli("forget", runs, "--student", gone)
            for path in lake.glob("date=*/*.parquet"):
                pd.read_parquet(path).query("student_id != @gone").to_parquet(path)
        if n % 10 == 0:
            cli("history", runs, "--prune-before", day(n - 8))

    last = coldstart.load(runs / day(30))
    assert set(last.table("groups")["group"]) == {"A", "B"}
    assert set(coldstart.load(runs / day(9)).table("groups")["column"]) == {"school"}
    clean = events[
        (events["timestamp"] < day(30)) & (events["student_id"] != gone) & ~(is_late & between(events, 29, 30))
    ]
    whole = coldstart.run(clean, tmp_path / "whole", models_from=runs / "models").predictions
    expected = in_order(whole[between(whole, 23, 30)])[["response_id", "opportunity", "p"]]
    pd.testing.assert_frame_equal(in_order(last.predictions)[list(expected)], expected)
    assert gauges(runs / "job.prom")["responses_scored"] == len(expected)
    for path in runs.rglob("*.parquet"):
        assert gone not in set(pd.read_parquet(path).get("student", [])), path

    moved = Path(shutil.move(runs, tmp_path / "moved"))
    history = pd.read_csv(moved / "history.csv").drop_duplicates("run").set_index("run")
    assert len(history) == 34 and list(history.index[history["status"] == "fail"]) == [day(25)]
    for n in (3, 28):
        assert coldstart.load(moved / day(n)).manifest["settings"]["models_from"] == str(moved / with_models[n])
        assert coldstart.load(moved / day(n)).ledger.pruned == (n == 3)
        assert len(coldstart.load(moved / day(n)).model("pfa").parameters) == 5
    cli("report", moved / day(28))


def test_limits_can_be_set_and_a_share_of_one_fails_its_ceiling(cli, events, tmp_path):
    holiday = events[~between(events, 0, 7) | events["student_id"].str.contains("[0-4]1$")]
    holiday.to_parquet(tmp_path / "log.parquet")
    holiday.assign(correct=1).to_parquet(tmp_path / "all right.parquet")
    cli(
        "run",
        tmp_path / "log.parquet",
        "--since",
        day(-30),
        "--until",
        day(0),
        "--models",
        "pfa",
        "--out",
        tmp_path / "a",
    )
    window = [
        "--since",
        day(0),
        "--until",
        day(7),
        "--models-from",
        tmp_path / "a",
        "--out",
        tmp_path / "b",
        "--overwrite",
    ]
    night = ["run", tmp_path / "log.parquet", *window, "--baseline", tmp_path / "a"]
    assert "change checks.min_volume, which is 0.25" in cli(*night, status=3)
    cli(*night, "--set", "checks.min_volume=0")
    gate = "gates=[{metric: base_rate, ceiling: 0.9, opportunities: [all]}]"
    printed = cli("run", tmp_path / "all right.parquet", *window, "--since", day(-30), "--set", gate, status=3)
    assert "is 1.000. Its ceiling is 0.9" in printed


def test_the_job_file_is_written_on_failure_too(cli, tmp_path):
    cli(
        "run",
        tmp_path / "absent.csv",
        "--out",
        tmp_path / "run",
        "--set",
        f"prometheus_file={tmp_path}/a.prom",
        status=2,
    )
    found = gauges(tmp_path / "a.prom")
    assert (
        found["exit_status"] == 2
        and abs(found["last_run_timestamp_seconds"] - pd.Timestamp.now("UTC").timestamp()) < 60
    )


def test_what_a_lake_may_hold(spark, events, tmp_path):
    lake, rows = tmp_path / "lake", events[between(events, 0, 10)]
    arrive(lake, rows[between(rows, 0, 8)])
    arrive(lake, rows[between(rows, 9, 10)].assign(score=0.5))
    arrive(lake, rows[between(rows, 8, 9)].assign(score=0.5), on=day(20))
    write(lake / f"date={day(21)}/cut.csv", 'student_id,"skill')
    settings = {"models": "pfa", "until": day(9)}
    first = coldstart.run(lake, lake / "run", predictions={"own": {"column": "score"}}, since=day(8), **settings)
    assert first.manifest["rows"]["read"] == len(rows) and first.ledger.inputs["default"].files_after_until == 2
    assert len(first.predictions) == 2 * between(rows, 8, 9).sum()
    second = coldstart.run(f"{lake}/**/*.parquet", tmp_path / "b", models_from=lake / "run", since=day(8), until=day(9))
    assert second.models == ["pfa", "own"] and second.manifest["rows"]["read"] == len(rows)
    assert coldstart.run(rows, tmp_path / "c", models_from=lake / "run").models == ["pfa"]
    with pytest.raises(InputError, match="no column for group"):
        coldstart.run(lake, tmp_path / "d", groups=["shcool"], **settings)
    (lake / f"date={day(2)}/part.parquet").unlink()
    with pytest.raises(RunFolderError, match="the log has changed"):
        coldstart.run(lake / "date=*/*.parquet", tmp_path / "b", models_from=lake / "run", since=day(8), until=day(9))
    (lake / f"date={day(2)}/part.parquet").symlink_to(tmp_path / "nowhere")
    for log in (lake, lake / "date=*/*.parquet"):
        with pytest.raises(InputError, match="leads nowhere"):
            coldstart.run(log, tmp_path / "d", **settings)


def test_late_events_with_times_as_text_are_read_and_broken_times_are_counted(spark, events, tmp_path):
    rows = events[between(events, -30, 7)]
    is_broken = between(rows, 0, 7) & (np.arange(len(rows)) % 10 == 1)
    rows = rows.assign(timestamp=rows["timestamp"].astype(str).mask(is_broken, "when?")).sort_values(
        "timestamp", key=lambda _: rows["timestamp"]
    )
    for date, part in {day(0): rows.iloc[:-300], day(7): rows.iloc[-300:]}.items():
        (tmp_path / f"lake/date={date}").mkdir(parents=True)
        part.to_parquet(tmp_path / f"lake/date={date}/part.parquet")
    settings = {"since": day(0), "until": day(7), "on_bad_rows": "quarantine", "max_bad_share": 0.05}
    facts = coldstart.run(tmp_path / "lake", tmp_path / "run", models="pfa", **settings).ledger.systems["default"]
    assert facts.rows.read == len(rows) and facts.dropped_in_window["bad_row"] == pytest.approx(is_broken.sum(), abs=1)


def test_forgetting_leaves_a_run_that_can_be_used(cli, log, tmp_path):
    bad = log.iloc[[0]].assign(student_id=7, correct=5, order=9999)
    write(tmp_path / "log.csv", pd.concat([log, bad]).to_csv(index=False) + "one,too many,7,1,skill 1,1,,1,school 1\n")
    run, settings = tmp_path / "runs/a", {"models": "pfa,elo", "on_bad_rows": "quarantine", "repeats": 2}
    before = coldstart.run(tmp_path / "log.csv", run, **settings)
    kept, metrics = in_order(before.predictions.query("student != '7'")), before.metrics
    assert "2 rows of quarantine" in cli("forget", tmp_path / "runs", "--student", "7.0")
    after = coldstart.load(run)
    pd.testing.assert_frame_equal(in_order(after.predictions), kept)
    pd.testing.assert_frame_equal(after.metrics, metrics)
    assert all("7" not in set(pd.read_parquet(path).get("student", [])) for path in run.rglob("*.parquet"))
    assert after.manifest["rows"]["dropped"]["forgotten"] == (log["student_id"] == 7).sum()
    unchanged = contents(run)
    assert "Found in 0 of 1 runs" in cli("forget", run, "--student", "7") and contents(run) == unchanged
    cli("mastery", run, "--model", "pfa", "--out", tmp_path / "mastery.parquet")
    cli("fit", run, "--models", "skill-mean")
    cli("evaluate", run)
    cli("report", run)
    assert coldstart.load(run).metrics["students"].max() == 299
    cli("run", tmp_path / "log.csv", "--models-from", run, "--baseline", run, "--out", tmp_path / "runs/b")


def test_a_read_only_folder_gets_a_message(copy_of_run, tmp_path):
    script = """mount --bind -o ro "$1" "$1"
        coldstart history "$1"; echo status $?
        coldstart mastery "$1" --model bkt --out "$1/states.parquet"; echo status $?
        coldstart history "$1" --out "$2"; echo status $?"""
    private = (program("unshare"), "--map-root-user", "--mount")
    done = command(*private, "sh", "-c", script, "sh", copy_of_run, tmp_path / "page")
    assert [line for line in done.stdout.splitlines() if line.startswith("status")] == [
        "status 2",
        "status 2",
        "status 0",
    ]
    assert done.stderr.count("Name another place with --out") == 2 and (tmp_path / "page/history.html").exists()


def test_the_refit_script_and_a_backfill(events, tmp_path):
    for name in ("conf", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    arrive(tmp_path / "logs", events[between(events, -50, 10)])
    command("examples/refit.sh", day(0), "--models", "pfa", cwd=tmp_path)
    for n in (9, 8):
        assert "Healthy" in command("examples/nightly.sh", day(n), cwd=tmp_path).stdout
    assert gauges(tmp_path / "runs/coldstart.prom")["window_end_timestamp_seconds"] == pd.Timestamp(day(9)).timestamp()
    assert coldstart.load(tmp_path / "runs" / day(8)).manifest["settings"]["models_from"].endswith(f"models-{day(0)}")
