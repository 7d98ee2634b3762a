"""Doing once, after installing, what a first run would otherwise wait for."""

import compileall
import tempfile
from pathlib import Path

from coldstart import api
from kt_spark.engine.session import class_archive


def warm_up() -> None:
    """A small study compiles and caches the kernels, and lets the JVM save the classes that it loads."""
    for package in ("coldstart", "kt_core", "kt_ray", "kt_spark"):
        compileall.compile_dir(Path(__file__).parent.parent / package, quiet=2)
    archive = class_archive()
    with tempfile.TemporaryDirectory(dir=archive and archive.parent) as folder:
        saved = Path(folder, "classes.jsa")
        if archive is not None:
            archive.unlink(missing_ok=True)
        java = {"spark.driver.defaultJavaOptions": f'"-XX:ArchiveClassesAtExit={saved}" -Xlog:cds*=off'}
        api.run(api.simulate(60, 2, 600), Path(folder, "run"), dkvmn={"epochs": 1}, spark={"config": java})
        if archive is not None and saved.exists():
            saved.replace(archive)
