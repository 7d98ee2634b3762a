"""Paths and URIs, as people copy them from Spark and Hadoop; and a container's share of the machine."""

import pytest
from pyarrow import fs

from kt_core import machine
from kt_core.errors import SettingsError
from kt_core.storage.location import Location
from tests.helpers import write

# With these, Arrow asks nobody where the bucket is or who the user is.
S3 = "?region=us-east-1&endpoint_override=127.0.0.1:1"


@pytest.mark.parametrize("start", ["", "file:", "file://", "FILE://localhost"])
def test_a_local_uri_is_the_local_path(tmp_path, start):
    location = Location.of(f"{start}{tmp_path}/a b/log?.csv")
    assert location.is_local and location.path == f"{tmp_path}/a b/log?.csv"


@pytest.mark.parametrize("scheme", ["s3", "s3a", "s3n"])
@pytest.mark.parametrize("path", ["", "/logs", "/day=[12]/part ?.csv", "/**/é*.csv", "/a#b"])
def test_an_object_stores_uri_keeps_its_glob_and_its_options(scheme, path):
    location = Location.of(f"{scheme}://key:hunter2@bucket{path}{S3}")
    assert (location.path, str(location)) == (f"bucket{path}", f"{scheme}://bucket{path}")
    assert location.filesystem.region == "us-east-1"


@pytest.mark.parametrize(("uri", "advice"), [("dbfs:/logs", "/dbfs/logs"), ("hdfs:/logs", "URI"), ("wat:/logs", "URI")])
def test_a_uri_with_one_slash_never_becomes_a_local_folder(uri, advice, monkeypatch):
    monkeypatch.setenv("ARROW_LIBHDFS_DIR", "/no/such/folder")
    with pytest.raises(SettingsError, match=f"Cannot use {uri}.*{advice}"):
        Location.of(uri)


def test_a_store_that_cannot_rename_is_written_whole_or_not_at_all(tmp_path):
    class LikeAzure(fs.SubTreeFileSystem):
        type_name = "abfs"

        def move(self, *_):
            raise NotImplementedError("needs a hierarchical namespace")

    root = Location(LikeAzure(str(tmp_path), fs.LocalFileSystem()), "", "abfs://")
    (root / "one").write_text("whole")
    with pytest.raises(ZeroDivisionError), (root / "one").writing() as stream:
        stream.write(b"half")
        raise ZeroDivisionError
    (root / "one").move_to(root / "two")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"two": "whole"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({}, 64),
    ],
)
def test_a_containers_cpu_quota_is_respected(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    for name, content in files.items():
        write(tmp_path / name, content)
    assert machine.cores(tmp_path) == expected
