"""Charts as SVG, PNG and PDF. vl-convert holds Python's lock while it draws, so this is done in other processes."""

import math
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from tempfile import TemporaryFile
from typing import Any

import vl_convert

from kt_core.machine import cores

_FROM_SVG: dict[str, Callable[[str], bytes]] = {
    "svg": str.encode,
    "png": partial(vl_convert.svg_to_png, scale=2),
    "pdf": vl_convert.svg_to_pdf,
}
_CHARTS_PER_PROCESS = 5  # Starting a process costs as much as drawing three.


def to_svg(spec: dict[str, Any]) -> str:
    return vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])


@contextmanager
def drawing(specs: dict[str, Any], formats: Sequence[str]) -> Iterator[Callable[[], dict[str, bytes]]]:
    """Starts drawing these charts. Gives a function that waits for their files, by name.

    However the block ends, no process is left. (`multiprocessing` would run the caller's script again.)
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-m", __name__, *formats]
    charts = list(specs.items())
    processes: list[subprocess.Popen[bytes]] = []
    n_processes = min(cores(), math.ceil(len(charts) / _CHARTS_PER_PROCESS))

    def finished_files() -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        for process in processes:
            drawn, complaint = process.communicate()
            if process.returncode:
                raise RuntimeError(f"Drawing the charts failed: {complaint.decode(errors='replace')}")
            files |= pickle.loads(drawn)
        return files

    with ExitStack() as cleanup:
        for k in range(n_processes):
            job = cleanup.enter_context(TemporaryFile())
            pickle.dump(dict(charts[k::n_processes]), job)
            job.seek(0)
            pipes: dict[str, Any] = {"stdin": job, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            processes.append(cleanup.enter_context(subprocess.Popen(command, env=environment, **pipes)))
            cleanup.callback(processes[-1].kill)
        yield finished_files


def _draw(specs: dict[str, Any], formats: Sequence[str]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for name, spec in specs.items():
        svg = to_svg(spec)
        files |= {f"{name}.{ending}": _FROM_SVG[ending](svg) for ending in formats}
    return files


if __name__ == "__main__":
    pickle.dump(_draw(pickle.load(sys.stdin.buffer), sys.argv[1:]), sys.stdout.buffer)
