"""What real clusters do differently from one machine, where that can be shown without separate hosts."""

import re
import sys
from unittest import mock

import pytest

from kt_core.errors import ClusterLostError, SetupError
from kt_core.settings import Ray
from kt_ray.engine import cluster
from tests.helpers import BIN, ROOT, command

pytestmark = pytest.mark.slow

LOCAL = (BIN / "spark-submit", "--master", "local[1]", "--conf", "spark.ui.enabled=false")


def test_under_spark_submit_the_context_starts_before_the_settings_are_read(tmp_path):
    """Even for `fit`, which needs no Spark: YARN fails a driver that has none."""
    said = command(*LOCAL, ROOT / "jobs/fit.py", tmp_path / "no run", status=2).stderr
    said += command(*LOCAL, ROOT / "jobs/fit.py", "--help").stderr
    assert said.count("Submitted application") == 2


def test_a_scheduler_can_ask_for_a_runs_status(cli, copy_of_run, tmp_path):
    assert "pass" in cli("status", copy_of_run)
    cli("report", copy_of_run, "--set", "gates=[{floor: 0.99}]", status=3)
    assert "fail" in cli("status", copy_of_run, status=3)
    assert "is not a run" in cli("status", tmp_path / "nothing", status=2)


def test_spark_connect_gets_a_message(log_file, tmp_path):
    done = command(BIN / "coldstart", "prepare", log_file, "--out", tmp_path, status=2, SPARK_REMOTE="sc://127.0.0.1:1")
    assert "Spark Connect" in done.stderr and "spark-submit --master" in done.stderr


def test_python_needs_no_more_than_the_advised_overhead(tmp_path):
    """With blocks of full size. The overhead is what YARN and Kubernetes allow a container beyond its JVM's heap."""
    script = """if True:
        import sys, psutil, coldstart
        from coldstart.tools import simulation
        simulation.write_simulated(simulation.simulate(9_000, 100, 900_000), sys.argv[1] + "/log")
        with coldstart.session(spark={"cores": 1}):
            models = "bkt,pfa,skill-mean"
            run = coldstart.run(sys.argv[1] + "/log", sys.argv[1] + "/run", models=models, groups="school")
            for process in psutil.Process().children(recursive=True):
                if "kt_spark.engine.daemon" in process.as_dict(["cmdline"], ad_value=[])["cmdline"][-3:]:
                    print(open(f"/proc/{process.pid}/status").read())
    """
    said = command(sys.executable, "-c", script, tmp_path).stdout
    peak = max(map(int, re.findall(r"VmHWM:\s*(\d+) kB", said))) / 1024
    advised = int(re.search(r"memoryOverhead=(\d+)m", (ROOT / "docs/cluster.md").read_text())[1])
    assert 300 < peak < advised - 384  # Spark's own default, for what the JVM needs beside its heap.


def test_only_embedded_ray_refuses_a_version_that_it_does_not_know(monkeypatch):
    monkeypatch.setattr(cluster, "version", lambda _: "2.99.0")
    with pytest.raises(SetupError, match="Ray 2.99.0 cannot be embedded.*ray.address"):
        cluster.confine_to_loopback()


def test_a_ray_that_stays_silent_is_given_up_with_a_message(spark):
    from kt_ray.engine import job

    silent = mock.Mock(**{"get_job_info.side_effect": ConnectionError("no route")})
    with pytest.raises(ClusterLostError, match="has not answered for 1 s.*the-job may still be running"):
        job._follow(silent, "the-job", Ray(address="http://head:8265", lost_contact_seconds=1), print)
    assert silent.get_job_info.call_count > 1


def test_a_gpu_node_with_no_c_compiler_uses_the_plain_loop(monkeypatch):
    from kt_ray.models.neural import dkvmn_scan

    monkeypatch.setattr(dkvmn_scan, "scan_by_loop", lambda *_: "by loop")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    dkvmn_scan.can_use_triton.cache_clear()
    try:
        assert dkvmn_scan._scan_on_gpu(*[None] * 5) == "by loop"
    finally:
        dkvmn_scan.can_use_triton.cache_clear()


def test_executors_need_only_the_libraries_that_the_docs_list():
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys("filelock jinja2 yaml ray rich torch typer safetensors".split()))
        import kt_spark.evaluate.result_tables, kt_spark.external_predictions, kt_spark.prepare.write
        print("loaded")
    """
    assert "loaded" in command(sys.executable, "-c", script, cwd=ROOT).stdout
