"""Kernels are compiled once, and later processes run them without numba."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import run_python

from slabwise.kernels.cpu import jit

LOOK_UP = """
import sys, numpy as np
from slabwise.kernels.cpu.lookup import look_up
out = np.empty(2, "u1")
look_up(np.arange(256, dtype="u1")[::-1].copy(), np.array([0, 5], "u1"), out)
assert out.tolist() == [255, 250]
if "numba" in sys.modules:
    open("compilers", "a").write("x")
"""


@pytest.fixture
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))


def compilers():
    return len(Path("compilers").read_text())


def test_a_second_process_runs_a_whole_analysis_without_numba():
    code = """
        import sys, numpy as np, slabwise as sw
        from slabwise.kernels.cpu import jit
        jit.COMPILE_ABOVE_SIZE = 0
        values = np.random.default_rng(0).integers(0, 999, (12, 40, 40), "u2")
        smooth = sw.gaussian_filter(sw.zoom(values, 2), 1)
        assert len(sw.measure(sw.label(sw.window(smooth, 0, 999) > 140), smooth))
        assert SECOND <= ("numba" not in sys.modules)
    """
    run_python(code.replace("SECOND", "False"))
    run_python(code.replace("SECOND", "True"))


@pytest.mark.usefixtures("_empty_cache")
def test_of_processes_that_start_together_one_compiles():
    children = [subprocess.Popen([sys.executable, "-c", LOOK_UP]) for _ in range(64)]
    assert [child.wait() for child in children] == [0] * 64
    assert compilers() == 1


@pytest.mark.usefixtures("_empty_cache")
def test_damaged_code_is_compiled_again():
    run_python(LOOK_UP)
    (stored,) = (path for path in Path("cache").rglob("look_up*") if not path.suffix)
    data = bytearray(stored.read_bytes())
    data[len(data) // 2] ^= 1
    stored.write_bytes(data)
    run_python(LOOK_UP)
    run_python(LOOK_UP)
    assert compilers() == 2


def test_kernels_work_where_nothing_can_be_stored():
    Path("file").write_text("")
    run_python(LOOK_UP, env=os.environ | {"NUMBA_CACHE_DIR": os.path.abspath("file")})
    assert compilers() == 1


@pytest.mark.usefixtures("_empty_cache")
def test_kernels_that_differ_only_in_a_constant_are_kept_apart():
    def adding(amount):
        def add(number):
            return number + amount

        return jit.compiled(add, "int64")

    assert [adding(amount)(5) for amount in (1, 2, 1)] == [6, 7, 6]


@pytest.mark.usefixtures("_empty_cache")
def test_an_array_of_another_type_is_refused_and_an_exception_is_raised():
    def mark(out, place):
        if place >= len(out):
            raise IndexError
        out[place] = 1

    kernel, frozen = jit.compiled(mark, ("int32", 1, "C", True), "int64"), np.zeros(4, "i4")
    frozen.flags.writeable = False
    others = np.zeros(4, ">i4"), np.zeros(4, "i2"), np.zeros((4, 1), "i4"), np.zeros(8, "i4")[::2]
    for wrong in (*others, frozen, [0] * 4):
        with pytest.raises(TypeError, match="argument 0 of the kernel mark"):
            kernel(wrong, 0)
    with pytest.raises(RuntimeError, match="the kernel mark raised"):
        kernel(np.zeros(4, "i4"), 4)
