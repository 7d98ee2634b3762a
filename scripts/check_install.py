"""Install the committed code as users do, from a wheel and from git, and run a study with each install.

    python scripts/check_install.py

Each goes into a clean environment that is then made read-only, and runs from another folder, by the command and
by spark-submit. It takes several minutes.
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import Any

import pandas as pd

ROOT = Path(__file__).resolve().parents[1]
# Root may write anywhere, unless it gives that up.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []


def run(*line: Any, status: int = 0, **options: Any) -> str:
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True, check=False, **options)
    if done.returncode != status:
        sys.exit(f"{line} ended with status {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return done.stdout + done.stderr


def check(source: str, folder: Path) -> None:
    environment, work = folder / "environment", folder / "work"
    venv.create(environment, with_pip=True)
    run(environment / "bin/pip", "install", "--constraint", ROOT / "constraints.txt", source)
    run("chmod", "-R", "a-w", environment)
    work.mkdir()
    variables = os.environ | {
        "PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "XDG_CACHE_HOME": str(folder.parent / "cache"),
        "SPARK_LOCAL_IP": "127.0.0.1",
    }

    def as_user(line: str, status: int = 0) -> str:
        return run(*UNPRIVILEGED, "sh", "-c", line, status=status, cwd=work, env=variables)

    as_user(f"touch {environment}/lib/probe", status=1)
    as_user("coldstart examples . && coldstart simulate --students 200 --out log.csv")
    as_user("coldstart run log.csv --out command")
    as_user("spark-submit --conf spark.ui.enabled=false jobs/run.py log.csv --out submitted")
    tables = (pd.read_parquet(work / name / "metrics.parquet") for name in ("command", "submitted"))
    pd.testing.assert_frame_equal(*tables, rtol=1e-10)
    for asking, library in (("--models boost", "lightgbm"), ("--set ray.address=http://127.0.0.1:9", "aiohttp")):
        said = as_user(f"coldstart fit command --overwrite {asking}", status=2)
        remedy = said[said.index("pip install") :].strip().rstrip(".")
        if library not in as_user(f"{remedy} --dry-run --no-cache-dir").rpartition("Would install")[2]:
            sys.exit(f"`{remedy}` would not install {library}")
    print(f"passed: {source}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch, from_git = Path(name), f"git+{ROOT.as_uri()}"
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", scratch, from_git)
        check(str(next(scratch.glob("*.whl"))), scratch / "wheel")
        check(from_git, scratch / "git")


if __name__ == "__main__":
    main()
