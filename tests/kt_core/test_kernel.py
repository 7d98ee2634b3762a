"""Compiled kernels are kept on disk, and never outlive their source."""

import shutil
import sys

from tests.helpers import command, write

INNER = "from kt_core.jit.kernel import kernel\n@kernel\ndef inner():\n    return {}\n"
OUTER = """
from kt_core.jit.kernel import kernel
from kt_inner import inner
@kernel
def outer():
    return inner() + 1
"""
SCRIPT = "from kt_outer import outer; print(outer(), len(outer._compiled.stats.cache_hits))"


def test_code_shipped_in_a_new_zip_is_not_compiled_again_unless_a_kernel_that_it_calls_has_changed(tmp_path):
    def value_and_hits(name, inner):
        write(tmp_path / "code/kt_outer.py", OUTER)
        write(tmp_path / "code/kt_inner.py", INNER.format(inner))
        shipped = shutil.make_archive(tmp_path / name, "zip", tmp_path / "code")
        return command(sys.executable, "-c", SCRIPT, PYTHONPATH=shipped, XDG_CACHE_HOME=str(tmp_path)).stdout.split()

    assert value_and_hits("first", 1) == ["2", "0"]
    assert value_and_hits("second", 1) == ["2", "1"]
    assert value_and_hits("third", 5) == ["6", "0"]


def test_kernels_run_with_nowhere_to_keep_them(tmp_path):
    write(tmp_path / "code/kt_outer.py", OUTER)
    write(tmp_path / "code/kt_inner.py", INNER.format(1))
    shipped = shutil.make_archive(tmp_path / "code", "zip", tmp_path / "code")
    assert command(sys.executable, "-c", SCRIPT, PYTHONPATH=shipped, XDG_CACHE_HOME="/dev/null").stdout == "2 0\n"


def test_a_kernel_is_compiled_again_when_a_constant_that_it_imports_has_changed(tmp_path):
    write(tmp_path / "kt_outer.py", OUTER.replace("import inner", "import LIMIT").replace("inner()", "LIMIT"))
    for limit in (1, 50):
        write(tmp_path / "kt_inner.py", f"LIMIT = {limit}")
        assert command(sys.executable, "-c", SCRIPT, PYTHONPATH=str(tmp_path)).stdout == f"{limit + 1} 0\n"
