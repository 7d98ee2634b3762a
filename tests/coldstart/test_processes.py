"""Whole commands in processes of their own: the network, signals, faults, spark-submit and clusters."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest

import coldstart
from kt_core.storage.location import Location
from tests import own_models
from tests.conftest import program
from tests.helpers import (
    BIN,
    ROOT,
    assert_same_results,
    clean_environment,
    command,
    in_order,
    times_written,
    wait_until,
    write,
)

pytestmark = pytest.mark.slow

SAME = ("--set", "dkvmn.epochs=3", "--set", "groups=school")


def marked(mark):
    """The live processes that inherited this mark in their environment."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TEST_MARK") == mark:
                found.append(process)
    return found


def hear_ctrl_c():
    """A suite started in the background would pass on its deafness to the signal."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def same_as_finished(run, finished, model):
    ours, expected = (
        in_order(one.predictions.query("model == @model", local_dict={"model": model})) for one in (run, finished)
    )
    pd.testing.assert_frame_equal(ours, expected, check_exact=True)


def test_an_embedded_run_stays_on_loopback_and_leaves_no_process(log_file, tmp_path):
    trace, mark = tmp_path / "trace", uuid.uuid4().hex
    calls = ("--seccomp-bpf", "-f", "-qq", "-e", "trace=connect,bind,sendto,sendmsg,sendmmsg", "-s", "0", "-o", trace)
    run = (BIN / "coldstart", "run", log_file, "--models", "pfa", "--out", tmp_path / "run")
    done = command(program("strace"), *calls, *run, TEST_MARK=mark, XDG_CACHE_HOME=str(tmp_path))
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text())
    assert len(addresses) > 20 and set(addresses) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "htons(53)" not in trace.read_text()
    assert not marked(mark)
    assert "Table 2" in done.stdout and "prepare: started" in done.stderr
    assert "\x1b" not in done.stderr and "\r" not in done.stderr


@pytest.mark.parametrize("how", ["ctrl-c", "kill"])
def test_an_interrupted_run_leaves_no_process_and_resumes(cli, finished, log_file, tmp_path, how):
    for fault in ("1 fine", "2 fine", "3 hang", "4 hang"):
        write(tmp_path / "faults" / fault, "")
    run, mark = tmp_path / "run", uuid.uuid4().hex
    own = ("--set", "own.model=tests.own_models:Troubled", "--set", f"own.faults={tmp_path}/faults")
    arguments = [
        "run",
        log_file,
        "--out",
        run,
        "--models",
        "own,pfa",
        "--set",
        "groups=school",
        "--set",
        "ray.cpus=2",
        *own,
    ]
    environment = clean_environment(TEST_MARK=mark)
    with open(tmp_path / "said", "w") as said:
        process = subprocess.Popen(
            [BIN / "coldstart", *arguments],
            env=environment,
            cwd=ROOT,
            stderr=said,
            start_new_session=True,
            preexec_fn=hear_ctrl_c,
        )
    try:
        wait_until(
            lambda: (
                len(list(run.glob(".work/fit-*/default.fold*.json"))) == 2 and (tmp_path / "faults/.4 hang").exists()
            )
        )
        assert len(marked(mark)) > 3
        assert "in use by another run" in cli(*arguments, status=2)
    finally:
        os.killpg(process.pid, signal.SIGINT) if how == "ctrl-c" else process.kill()
    assert process.wait(60) == (1 if how == "ctrl-c" else -signal.SIGKILL)
    # Once it is orphaned, one of Ray's agents may wait a minute before it exits.
    wait_until(lambda: not marked(mark), 5 if how == "ctrl-c" else 90)
    assert "Traceback" not in (tmp_path / "said").read_text()
    with pytest.raises(coldstart.ColdstartError, match="not finished"):
        coldstart.load(run)

    def written():
        found = times_written(run, "[!.]*.parquet").items()
        return {(path.parent.name, path.name, time) for path, time in found if path.parent.name in ("own", "responses")}

    done = written()
    cli(*arguments)
    assert len(done) == 4 and done < written()
    same_as_finished(coldstart.load(run), finished, "pfa")
    assert len(coldstart.load(run).predictions) == 2 * len(finished.responses)


def test_sigterm_to_the_nightly_script_while_figures_are_drawn_cleans_up(log_file, tmp_path):
    """By then Ray has been started and stopped, which is what would leave the signal unhandled."""
    write(tmp_path / "conf/nightly.yaml", f"logs: {log_file}\nmodels: [pfa]")
    mark, scratch = uuid.uuid4().hex, Path(tempfile.mkdtemp(dir="/tmp"))
    environment = clean_environment(TEST_MARK=mark, TMPDIR=str(scratch))
    script = [ROOT / "examples/nightly.sh", "2025-01-01"]

    def is_drawing():
        with suppress(psutil.Error):
            return any("coldstart.report.drawing" in process.cmdline() for process in marked(mark))

    with subprocess.Popen(script, env=environment, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(is_drawing)
        finally:
            process.terminate()
        assert process.wait(60) == 1
        assert not marked(mark)
        assert "Stopped. Run the same command" in process.stderr.read()
    scratch.rmdir()  # It is empty.
    assert not (tmp_path / "runs/2025-01-01/.work").exists()


def test_a_killed_ray_worker_is_retried_but_not_for_ever(spark, log, tmp_path):
    model = {"own": own_models.Troubled(faults=str(tmp_path / "faults"))}
    write(tmp_path / "faults/die", "")
    assert len(coldstart.run(log, tmp_path / "once", models=model).predictions) == len(log)
    assert (tmp_path / "faults/.die").exists()
    for number in range(20):
        write(tmp_path / f"faults/die {number}", "")
    with pytest.raises(Exception, match="worker died"):
        coldstart.run(log, tmp_path / "always", models=model, ray={"retries": 0})


def test_a_disk_that_fills_at_any_stage_loses_nothing(finished, log_file, tmp_path):
    """A real file system, mounted where only this process sees it, grows until the same command gets through."""
    script = """if True:
        import contextlib, io, shutil, subprocess, sys
        import pytest, coldstart
        from coldstart.cli import run_command
        log, disk, kept = sys.argv[1:]
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", disk], check=True)
        with coldstart.session():
            for kilobytes in (32, *range(400, 1500, 80), 16384):
                subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", disk], check=True)
                with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(io.StringIO()):
                    status = run_command(["run", log, "--out", disk, "--models", "pfa", "--set", "groups=school"])
                print(status, *said.getvalue().splitlines()[-2:])
                if status:
                    with pytest.raises(coldstart.ColdstartError, match="not finished"):
                        coldstart.load(disk)
        shutil.copytree(disk, kept)
    """
    (tmp_path / "disk").mkdir()
    private = (program("unshare"), "--map-root-user", "--mount")
    *failures, last = command(
        *private, sys.executable, "-c", script, log_file, tmp_path / "disk", tmp_path / "run"
    ).stdout.splitlines()
    stages = [re.fullmatch(r"1 (\w+): (?:started|done in \S+ s) Error: a disk is full.*", line) for line in failures]
    assert list(dict.fromkeys(stage and stage[1] for stage in stages)) == ["prepare", "fit", "evaluate", "report"], (
        failures
    )
    assert last.startswith("0 ")
    same_as_finished(coldstart.load(tmp_path / "run"), finished, "pfa")
    pd.testing.assert_frame_equal(
        coldstart.load(tmp_path / "run").metrics, finished.metrics.query("model == 'pfa'").reset_index(drop=True)
    )


def test_a_fit_sees_only_the_gpu_that_it_was_given(log_file, tmp_path):
    """Ray is told of two cards that are not there, which is enough to see what it shows each fit."""
    script = """if True:
        import functools, sys
        from kt_ray.engine import cluster
        cluster.confine_to_loopback()
        import ray, coldstart
        from tests.own_models import ReportsGpu
        ray.init = functools.partial(ray.init, num_gpus=2)
        with coldstart.session():
            for share in (1, 0):
                run = coldstart.run(sys.argv[1], models={"own": ReportsGpu()}, folds=3, ray={"gpus_per_fit": share})
                seen = run.parameters.pivot(index="fold", columns="parameter", values="value")
                print(sorted(set(seen["cards"])), seen["process"].nunique() if share else "")
    """
    done = command(sys.executable, "-c", script, log_file, cwd=ROOT, TMPDIR=str(tmp_path))
    assert done.stdout.splitlines() == ["[1.0] 3", "[0.0] "]


def test_logs_and_runs_in_s3_and_no_secret_is_kept(cli, finished, log_file, tmp_path):
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        port = server.get_host_and_port()[1]
        options = f"region=us-east-1&scheme=http&allow_bucket_creation=true&endpoint_override=127.0.0.1:{port}"
        bucket, logs, out = (f"s3://key:hunter2@bucket{path}?{options}" for path in ("", "/logs", "/run"))
        root = Location.of(bucket)
        root.filesystem.create_dir(root.path)
        (root / "logs/log.csv").write_bytes(log_file.read_bytes())
        printed = cli("run", logs, "--out", out, "--models", "pfa", "--set", "groups=school")
        same_as_finished(coldstart.load(out), finished, "pfa")
        printed += cli("run", logs.replace("/logs", "/missing"), "--out", out, status=2)
        (root / "run/.lock").write_text("another run")
        printed += cli("report", out, status=2)
        assert "in use by another run" in printed
        assert "hunter2" not in printed + "".join(
            (root / f"run/{name}").read_bytes().decode() for name in ("manifest.json", "report.html")
        )
    finally:
        server.stop()


@pytest.fixture(scope="module")
def cluster():
    """The environment of a running test cluster."""
    mark = uuid.uuid4().hex
    script = [sys.executable, ROOT / "scripts/local_cluster.py"]
    with subprocess.Popen(script, env=clean_environment(TEST_MARK=mark), stdout=subprocess.PIPE, text=True) as process:
        try:
            lines = [shlex.split(line) for line in iter(lambda: process.stdout.readline() or "# ready\n", "# ready\n")]
            exports = dict(line[1].split("=", 1) for line in lines if line[:1] == ["export"])
            assert "SPARK_MASTER" in exports
            yield exports | {"TEST_MARK": mark}
        finally:
            process.terminate()
    wait_until(lambda: not marked(mark), 30)


def submit(cluster, job, *arguments, **options):
    spark = ("--master", cluster["SPARK_MASTER"], "--conf", "spark.ui.enabled=false")
    return [
        BIN / "spark-submit",
        *spark,
        *(f"--{name}={value}" for name, value in options.items()),
        ROOT / f"jobs/{job}.py",
        *arguments,
    ]


def test_a_cluster_gives_the_embedded_results_though_an_executor_is_killed(cluster, finished, log_file, tmp_path):
    arguments = (log_file, "--out", tmp_path / "run", *SAME, "--set", f"ray.address={cluster['RAY_JOBS_ADDRESS']}")

    def executors():
        return [
            p
            for p in marked(cluster["TEST_MARK"])
            if p.name() == "java" and "CoarseGrainedExecutorBackend" in " ".join(p.cmdline())
        ]

    with open(tmp_path / "said", "w") as said:
        line = submit(cluster, "run", *arguments, name="given-name")
        process = subprocess.Popen(line, env=clean_environment(**cluster), cwd=tmp_path, stdout=said, stderr=said)
    try:
        wait_until(lambda: process.poll() is not None or "Starting task" in (tmp_path / "said").read_text())
        assert len(executors()) == 2, (tmp_path / "said").read_text()[-3000:]
        executors()[0].kill()
        assert process.wait(300) == 0, (tmp_path / "said").read_text()[-3000:]
    finally:
        process.kill()
    printed = (tmp_path / "said").read_text()
    assert "exited with code 137" in printed  # Spark's words for the loss depend on who notices first.
    assert "given-name" in printed and cluster["RAY_AUTH_TOKEN"] not in printed
    assert_same_results(coldstart.load(tmp_path / "run"), finished)


def test_the_stage_scripts_and_a_direct_address(cluster, finished, log_file, tmp_path):
    local = (BIN / "spark-submit", "--master", "local[1]", "--conf", "spark.ui.enabled=false")
    command(
        *local,
        ROOT / "jobs/prepare.py",
        log_file,
        "--out",
        tmp_path,
        "--models",
        "pfa",
        "--set",
        "groups=school",
        **cluster,
    )
    assert len(list(tmp_path.glob("responses/*.parquet"))) == 1  # One core was given, so one block.
    jobs_api = ("fit", tmp_path, "--set", f"ray.address={cluster['RAY_JOBS_ADDRESS']}")
    assert (
        "RAY_AUTH_TOKEN"
        in command(BIN / "coldstart", *jobs_api, status=2, **cluster | {"RAY_AUTH_TOKEN": "0" * 64}).stderr
    )
    too_much = ("--set", "ray.gpus_per_fit=1", "--models", "dkvmn")
    assert "asks for a core, 1 GPUs" in command(BIN / "coldstart", *jobs_api, *too_much, status=2, **cluster).stderr
    direct = (
        "--set",
        f"ray.address={cluster['RAY_HEAD_ADDRESS']}",
        "--set",
        "ray.gpus_per_fit=null",
        "--models",
        "pfa",
    )
    command(*local, ROOT / "jobs/fit.py", tmp_path, *direct, **cluster)
    command(*local, ROOT / "jobs/evaluate.py", tmp_path, **cluster)
    found = pd.read_parquet(Path(tmp_path, "metrics.parquet"))
    pd.testing.assert_frame_equal(
        found, finished.metrics.query("model == 'pfa'").sort_index().reset_index(drop=True), rtol=1e-10
    )
