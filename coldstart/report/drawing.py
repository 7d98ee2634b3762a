"""Charts as SVG, PNG and PDF. vl-convert holds Python's lock while it draws, so this is done in other processes."""

import os
import pickle
import subprocess
import sys
from typing import Any

import vl_convert

_PNG_SCALE = 2


def to_svg(spec: dict[str, Any]) -> str:
    return vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])


def draw_elsewhere(specs: dict[str, Any]) -> dict[str, bytes]:
    """The files of these charts, by name. `multiprocessing` would run the caller's script again."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, input=pickle.dumps(specs), capture_output=True, env=environment, check=False)
    if done.returncode:
        raise RuntimeError(f"Drawing the figures failed: {done.stderr.decode(errors='replace')}")
    return dict(pickle.loads(done.stdout))


def _draw(specs: dict[str, Any]) -> dict[str, bytes]:
    files = {}
    for name, spec in specs.items():
        svg = to_svg(spec)
        files[f"{name}.svg"] = svg.encode()
        files[f"{name}.png"] = vl_convert.svg_to_png(svg, scale=_PNG_SCALE)
        files[f"{name}.pdf"] = vl_convert.svg_to_pdf(svg)
    return files


if __name__ == "__main__":
    pickle.dump(_draw(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
