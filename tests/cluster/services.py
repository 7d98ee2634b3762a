"""A cluster of six hosts: an S3-compatible store, a driver with Spark's master, two Spark workers and two Ray nodes."""

import json
import secrets
import sys
from pathlib import Path

import pyspark

from tests.cluster.hosts import Host
from tests.helpers import ROOT, wait_until

NAMES = ("store", "driver", "spark1", "spark2", "ray1", "ray2")
S3_OPTIONS = "?region=us-east-1&scheme=http&endpoint_override=store:8333"

# Even a node that is given its address opens a socket toward a public DNS server to learn it, in three places.
# Every Python process of a Ray host loads this first, and it answers that question for Ray.
KNOWN_ADDRESS = """
import importlib.machinery, os, sys

class KnownAddress:
    def find_spec(self, name, path, target=None):
        if name != "ray._private.services":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_answer(module):
            load(module)
            assert hasattr(module, "node_ip_address_from_perspective")
            module.node_ip_address_from_perspective = lambda *_: os.environ["HOST_ADDRESS"]

        spec.loader.exec_module = load_and_answer
        return spec

sys.meta_path.insert(0, KnownAddress())
"""


def start_cluster(network, weed):
    """Its hosts, by name."""
    key, secret = "coldstart", secrets.token_hex(16)
    everywhere = {
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_EC2_METADATA_DISABLED": "true",  # Or Arrow's S3 client asks a metadata address who and where it is.
        "SPARK_HOME": str(Path(pyspark.__file__).parent),
        "PYSPARK_PYTHON": sys.executable,
        "SPARK_DAEMON_JAVA_OPTS": "-Dspark.master.rest.enabled=false -XX:TieredStopAtLevel=1",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        # With Ray's own values it takes over five minutes to give up a task on a host that has gone silent.
        "RAY_grpc_client_keepalive_time_ms": "10000",
        "RAY_grpc_client_keepalive_timeout_ms": "20000",
        "PYTHONPATH": "/tmp/site",
    }
    hosts, folders = {}, {"driver": [ROOT], "store": [Path(weed).parent]}
    for name, address in network.addresses.items():
        own = {"SPARK_LOCAL_IP": address, "HOST_ADDRESS": address}
        hosts[name] = host = Host(network, name, everywhere | own, folders.get(name, []))
        host.write("/tmp/site/sitecustomize.py", KNOWN_ADDRESS.encode())
        # With this file, Ray's API server does not ask cloud metadata addresses where it is running.
        host.write("/tmp/home/ray_bootstrap_config.yaml", b"{}")
    _start_store(hosts["store"], weed, key, secret)
    _start_ray(hosts["ray1"], hosts["ray2"])
    _start_spark(hosts["driver"], [hosts["spark1"], hosts["spark2"]])
    bucket = f"fs.FileSystem.from_uri('s3://lake{S3_OPTIONS}&allow_bucket_creation=true')[0]"
    hosts["driver"].run(sys.executable, "-c", f"from pyarrow import fs; {bucket}.create_dir('lake')")
    return hosts


def _start_store(host, weed, key, secret):
    user = {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    host.write("/tmp/store/users.json", json.dumps({"identities": [user]}).encode())
    options = ("-dir=/tmp/store", f"-ip={host.address}", "-master.telemetry=false", "-master.volumeSizeLimitMB=64")
    s3 = ("-s3", "-s3.config=/tmp/store/users.json", "-s3.port.iceberg=0", "-volume.max=30")
    _, log = host.start("weed", weed, "server", *options, *s3)
    wait_until(lambda: "Start Seaweed S3 API Server" in log.read_text())


def _start_ray(head, other):
    def options(host):
        sizes = ("--num-cpus=1", "--object-store-memory=100000000", '--resources={"TPU": 0}')
        return ("ray", "start", "--block", "--disable-usage-stats", f"--node-ip-address={host.address}", *sizes)

    _, log = head.start("ray", *options(head), "--head", "--port=6379", f"--dashboard-host={head.address}")
    wait_until(lambda: "Ray runtime started" in log.read_text())
    _, log = other.start("ray", *options(other), f"--address={head.address}:6379")
    wait_until(lambda: "Ray runtime started" in log.read_text())


def _start_spark(master, workers):
    role = "org.apache.spark.deploy.{}"
    _, log = master.start("master", "spark-class", role.format("master.Master"), "--host", master.name)
    wait_until(lambda: "ALIVE" in log.read_text())
    for host in workers:
        options = ("--host", host.name, "-c", "1", "-m", "2g", "-d", "/tmp/work", f"spark://{master.name}:7077")
        host.start("worker", "spark-class", role.format("worker.Worker"), *options)
    wait_until(lambda: log.read_text().count("Registering worker") == len(workers))
