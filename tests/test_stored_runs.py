"""What an earlier release stored opens whole in this one."""

import shutil

import numpy as np
import pandas as pd

import coldstart
from tests.helpers import ROOT, in_order


def test_a_version_1_run_opens_and_its_models_predict_the_same(cli, tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/version-1.zip", tmp_path)
    stored = coldstart.load(tmp_path / "run")
    assert stored.manifest["format_version"] == 1 and len(stored.models) == 9
    assert all(len(stored.table(name)) for name in stored.manifest["stages"]["evaluate"]["tables"])
    again = coldstart.run(
        tmp_path / "log.csv", tmp_path / "again", models_from=tmp_path / "run", baseline=tmp_path / "run"
    )
    pd.testing.assert_frame_equal(in_order(again.predictions), in_order(stored.predictions), atol=1e-6)
    changes = again.table("changes").query("metric == 'rmse'")
    np.testing.assert_allclose(changes["value"], 0, atol=1e-6)
    assert "Table 2" in cli("report", tmp_path / "run")
