"""A small cluster on loopback: Spark standalone with two workers, and a separate two-node Ray with a token.

    python scripts/local_cluster.py COMMAND...

starts it, runs COMMAND with SPARK_MASTER, RAY_JOBS_ADDRESS, RAY_HEAD_ADDRESS and Ray's token in its
environment, and stops it. With no command, it prints those as shell exports and waits for Ctrl-C.

Its executors and workers have the libraries but cannot import coldstart, as on a real cluster.
"""

import os
import shlex
import signal
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import pyspark

from kt_ray.engine.cluster import confine_to_loopback

_SECONDS_TO_START = 120


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def start_spark(scratch: Path, cleanup: ExitStack) -> str:
    home, port = Path(pyspark.__file__).parent, free_port()
    url = f"spark://127.0.0.1:{port}"
    environment = os.environ | {
        "SPARK_HOME": str(home),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_DIRS": str(scratch),
        "SPARK_DAEMON_JAVA_OPTS": "-Dspark.master.rest.enabled=false -XX:TieredStopAtLevel=1",
    }
    roles = {"master": ["master.Master", "--port", str(port)]}
    roles |= {name: ["worker.Worker", "-c", "1", "-m", "2g", "-d", str(scratch / name), url] for name in ("one", "two")}
    for name, (role, *options) in roles.items():
        command = [
            str(home / "bin/spark-class"),
            f"org.apache.spark.deploy.{role}",
            "--host",
            "127.0.0.1",
            "--webui-port",
            "0",
        ]
        log = cleanup.enter_context(open(scratch / f"{name}.log", "w"))  # noqa: SIM115
        process = subprocess.Popen([*command, *options], env=environment, stdout=log, stderr=log)
        cleanup.callback(process.wait)
        cleanup.callback(process.terminate)
        if name == "master":
            _wait_for(scratch / "master.log", "ALIVE", 1)
    _wait_for(scratch / "master.log", "Registering worker", 2)
    return url


def _wait_for(log: Path, text: str, times: int) -> None:
    deadline = time.monotonic() + _SECONDS_TO_START
    while log.read_text().count(text) < times:
        if time.monotonic() > deadline:
            sys.exit(f"Spark did not start:\n{log.read_text()}")
        time.sleep(0.2)


def start_ray(scratch: Path, cleanup: ExitStack) -> dict[str, str]:
    confine_to_loopback()
    os.environ["RAY_TMPDIR"] = str(scratch)
    # With this file in HOME, Ray's API server does not ask cloud metadata addresses where it is running.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    with mock.patch.dict(os.environ, HOME=str(scratch), PYTHONUSERBASE=site.getuserbase()):
        from ray.cluster_utils import Cluster

        node: dict[str, Any] = {"num_cpus": 1, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}
        cluster = Cluster()
        cleanup.callback(cluster.shutdown)
        dashboard: dict[str, Any] = {
            "include_dashboard": True,
            "dashboard_host": "127.0.0.1",
            "dashboard_port": free_port(),
        }
        head = cluster.add_node(dashboard_agent_listen_port=free_port(), **dashboard, **node)
        cluster.add_node(dashboard_agent_listen_port=free_port(), **node)
    _wait_for_jobs(f"http://{head.webui_url}")
    return {"RAY_JOBS_ADDRESS": f"http://{head.webui_url}", "RAY_HEAD_ADDRESS": cluster.address}


def _wait_for_jobs(address: str) -> None:
    """The head answers before the agent that runs its jobs does."""
    from ray.job_submission import JobSubmissionClient

    deadline = time.monotonic() + _SECONDS_TO_START
    while True:
        try:
            JobSubmissionClient(address).submit_job(entrypoint="true")
            return
        except RuntimeError:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


def hide_this_package(scratch: Path) -> None:
    """From here on, new Python processes find every installed library, but not an editable install."""
    (scratch / "site").mkdir()
    (scratch / "site/sitecustomize.py").write_text(
        "import sys\nsys.meta_path[:] = [f for f in sys.meta_path if '__editable__' not in f.__module__]\n"
    )
    os.environ["PYTHONPATH"] = str(scratch / "site")
    os.chdir(scratch)


def main(command: list[str]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    outside, here = dict(os.environ), os.getcwd()
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp", prefix="c")))
        hide_this_package(scratch)
        exports = {"SPARK_MASTER": start_spark(scratch, cleanup), **start_ray(scratch, cleanup)}
        exports |= {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        exports |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
        if command:
            return subprocess.run(command, env=outside | exports, cwd=here, check=False).returncode
        print(
            "\n".join(f"export {name}={shlex.quote(value)}" for name, value in exports.items()),
            "# ready",
            sep="\n",
            flush=True,
        )
        try:
            signal.pause()
        except KeyboardInterrupt:
            return 0
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
