import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa

from coldstart.configuration.gathering import gather, settle
from coldstart.pipeline import commands
from kt_core.storage.run_folder import RunFolder
from kt_core.storage.workspace import Workspace
from kt_ray.models.histories import Histories
from kt_spark.evaluate.units import Predictions

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
HEADER = "student_id,item_id,skill,correct,order\n"


def prepare(*logs, out=None, **settings):
    """The responses of a log, in order, and the manifest. Small logs are spared the check for empty folds."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch("kt_spark.prepare.examine.fold_objections", return_value=[]),
    ):
        out = Path(out or scratch)
        commands.run_prepare(settle(gather(map(str, logs), out=str(out)) | settings))
        responses = pd.read_parquet(out / "responses").sort_values(["system", "student", "position", "skill"])
        manifest = manifest_of(out)
    rows = manifest["rows"]
    assert rows["read"] == rows["kept"] + sum(rows["dropped"].values())
    assert rows["kept"] == len(responses.drop_duplicates(["system", "response_id"]))
    return responses.reset_index(drop=True), manifest


def stored_predictions(folder, frame, n_files=1, matching_models=None):
    """A frame as the `predictions` of a run: in files that match row for row, or else in the order that it has."""
    workspace = Workspace(RunFolder.of(str(folder)), "made")
    frame = frame if "fallback" in frame else frame.assign(fallback=False)
    frame = frame if "skill_seen" in frame else frame.assign(skill_seen=True)

    def stored(name, rows):
        table = pa.Table.from_pandas(rows, preserve_index=False)
        fields = [field.with_type(pa.string()) if field.type == pa.large_string() else field for field in table.schema]
        return workspace.write_table(f"{name}.parquet", table.cast(pa.schema(fields)))

    if matching_models is None:
        parts = np.array_split(np.arange(len(frame)), n_files)
        return Predictions(workspace.run, [stored(k, frame.iloc[rows]) for k, rows in enumerate(parts)])
    frame = in_order(frame)
    matching = [
        tuple(stored(f"{model}{k}", block[block["model"] == model]) for model in matching_models)
        for k, block in frame.groupby(pd.factorize(frame["student"])[0] % n_files)
    ]
    return Predictions(workspace.run, [file for files in matching for file in files], matching)


def manifest_of(run):
    return json.loads((Path(str(run)) / "manifest.json").read_text())


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def times_written(folder, pattern="*"):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob(pattern) if path.is_file()}


def in_order(predictions):
    return predictions.sort_values(["system", "model", "student", "position", "skill"], ignore_index=True)


def assert_same_results(one, other):
    pd.testing.assert_frame_equal(in_order(one.predictions), in_order(other.predictions), check_exact=True)
    pd.testing.assert_frame_equal(one.metrics, other.metrics, rtol=1e-10)


def one_skill(answers):
    """Histories from a list of answers for each student."""
    offsets = np.cumsum([0, *map(len, answers)])
    n = offsets[-1]
    return Histories(
        offsets,
        np.arange(n, dtype=np.int32),
        np.zeros(n, np.int32),
        np.full(n, -1, np.int32),
        np.full(n, np.nan),
        np.concatenate(answers).astype(np.int8),
        np.array(["skill"], object),
        np.array([], object),
    )


def clean_environment(**more):
    """For a process of its own: nothing of this suite's Spark or Ray."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PYSPARK", "SPARK_"))}
    return kept | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | more


def command(*arguments, status=0, cwd=None, **environment):
    done = subprocess.run(
        list(map(str, arguments)),
        env=clean_environment(**environment),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found
