"""`python -m coldstart.warm_up` compiles and caches what the first run would otherwise wait for."""

import compileall
from pathlib import Path

import numpy as np

from coldstart.catalog import DEFAULT_MODELS
from coldstart.registry import build_model
from coldstart.report.page import vega_bundle
from kt_ray.models.checks import example_log
from kt_ray.models.fitted import fit


def main() -> None:
    for package in ("coldstart", "kt_core", "kt_ray", "kt_spark"):
        compileall.compile_dir(Path(__file__).parent.parent / package, quiet=2)
    rng = np.random.default_rng(0)
    for name in DEFAULT_MODELS:
        model = build_model(name, {})
        log = example_log(rng, model.per_skill).select(np.arange(20))
        fit(model, log, rng).predict(log)
    vega_bundle()


if __name__ == "__main__":
    main()
