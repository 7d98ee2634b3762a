"""The study on hosts that share no disk, and meet only in an S3-compatible server. The last tests kill some of them."""

import io
import os
import re
import shlex
import sys
import tarfile
import time

import pytest

import coldstart
from tests.cluster.hosts import Network
from tests.cluster.services import NAMES, S3_OPTIONS, start_cluster
from tests.conftest import program, require
from tests.helpers import ROOT, assert_same_results, wait_until

pytestmark = pytest.mark.slow

SAME = ("--set", "dkvmn.epochs=3", "--set", "groups=school")
# A glob, with a space and a question mark, under Hadoop's name for S3.
LOG = f"s3a://lake/logs/*/part ?.csv{S3_OPTIONS}"


@pytest.fixture(scope="module")
def hosts(log, tmp_path_factory):
    require(os.geteuid() == 0 and program("nsenter") and program("ip"), "root, to make hosts")
    with Network(NAMES, tmp_path_factory.mktemp("hosts")) as network:
        started = start_cluster(network, program("weed"))
        for number, part in log.groupby(log["student_id"] % 3):
            started["driver"].write(f"/tmp/logs/week/part {number}.csv", part.to_csv(index=False).encode())
        copy(started["driver"], "/tmp/logs", f"s3://lake/logs{S3_OPTIONS}")
        yield started


def copy(driver, source, target):
    script = """if True:
        import sys
        from kt_core.storage.location import Location
        source, target = map(Location.of, sys.argv[1:])
        for entry in source.entries(recursive=True):
            if entry.is_file:
                (target / entry.path[len(source.path) + 1 :]).write_bytes(source.at(entry.path).read_bytes())
    """
    driver.run(sys.executable, "-c", script, source, target, PYTHONPATH=str(ROOT))


def fetched(driver, name, folder):
    copy(driver, f"s3://lake/{name}{S3_OPTIONS}", f"/tmp/{name}")
    with tarfile.open(fileobj=io.BytesIO(driver.run("tar", "-c", name).stdout)) as archive:
        archive.extractall(folder, filter="data")
    return coldstart.load(folder / name)


def submit(log, out, *arguments, master="spark://driver:7077"):
    """With the flags that the docs advise, and with a host's silence taken for its death sooner than usual."""
    advised = re.search(r"spark-submit --master \S+(.*?)jobs/run.py", (ROOT / "docs/cluster.md").read_text(), re.S)
    flags = [word for word in shlex.split(advised[1]) if word.strip()]
    quick = {"network.timeout": "25s", "executor.heartbeatInterval": "3s", "network.timeoutInterval": "3s"}
    quick |= {"shuffle.io.maxRetries": 0, "shuffle.io.connectionTimeout": "8s", "ui.enabled": "false"}
    flags += [f"--conf=spark.{name}={value}" for name, value in quick.items()]
    job = (ROOT / "jobs/run.py", log, "--out", out, "--set", "ray.address=http://ray1:8265", *arguments)
    return ("env", f"PYTHONPATH=/tmp/site:{ROOT}", "spark-submit", "--master", master, *flags, *job)


def test_the_study_equals_the_embedded_one(hosts, finished, tmp_path):
    driver = hosts["driver"]
    # Nothing listens there, so the run would fail if the environment overrode the setting.
    elsewhere = {"RAY_ADDRESS": "http://ray2:8265", "RAY_API_SERVER_ADDRESS": "http://ray2:8265"}
    said = driver.run(*submit(LOG, f"s3://lake/study{S3_OPTIONS}", *SAME), **elsewhere).stderr.decode()
    assert_same_results(fetched(driver, "study", tmp_path), finished)
    assert {"spark1", "spark2"} == set(re.findall(r"Finished task .* on (\w+) \(executor", said))
    for name in ("ray1", "ray2"):
        assert b"kt_ray" in hosts[name].run("ls", "-R", "/tmp/ray/session_latest/runtime_resources").stdout


@pytest.mark.parametrize(
    ("source", "out", "master", "refusal"),
    [
        (
            "/tmp/logs",
            f"s3://lake/refused{S3_OPTIONS}",
            "spark://driver:7077",
            r"part \d.csv is on .*: Spark's host spark",
        ),
        (LOG, "file:/tmp/refused", "spark://driver:7077", "/tmp/refused is on the driver's own disk: Spark's host"),
        (LOG, "/tmp/refused", "local[1]", "/tmp/refused is on the driver's own disk: Ray's host ray"),
    ],
    ids=["log", "run folder", "run folder for Ray"],
)
def test_a_path_on_the_drivers_own_disk_is_refused_before_any_work(hosts, source, out, master, refusal):
    done = hosts["driver"].run(*submit(source, out, master=master), status=2)
    assert re.search(refusal, done.stdout.decode()) and b"Traceback" not in done.stdout
    assert b"ShuffleMapStage" not in done.stderr
    hosts["driver"].run("test", "-e", "/tmp/refused", status=1)


def test_a_cut_link_and_two_dead_hosts_change_nothing(hosts, finished, tmp_path):
    driver = hosts["driver"]
    process, log = driver.start("faults", *submit(LOG, f"s3://lake/faults{S3_OPTIONS}", *SAME))

    def when(condition):
        wait_until(lambda: process.poll() is not None or condition(), 300)
        assert process.poll() is None, log.read_text()[-4000:]

    # By then this host holds half of the shuffled log.
    when(lambda: re.search(r"ShuffleMapStage \d+ .* finished", log.read_text()))
    hosts["spark2"].kill()
    when(lambda: hosts["ray2"].is_running("ray::fit"))
    hosts["ray2"].kill()
    driver.set_link("down")
    time.sleep(8)
    driver.set_link("up")
    assert process.wait(400) == 0, log.read_text()[-4000:]
    assert "Ray did not answer" in log.read_text() and "Lost executor" in log.read_text()
    assert_same_results(fetched(driver, "faults", tmp_path), finished)


def test_no_host_tried_to_reach_beyond_the_cluster(hosts):
    assert {name: host.tries_with_no_route() for name, host in hosts.items()} == dict.fromkeys(NAMES, 0)
    # The count does see a try: with no address of its own, a host has no route even to the store.
    hosts["spark1"].run("ip", "address", "flush", "eth0")
    hosts["spark1"].run(sys.executable, "-c", "import socket; socket.create_connection(('store', 8333))", status=1)
    assert hosts["spark1"].tries_with_no_route() > 0
