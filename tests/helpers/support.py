"""What several test modules need."""

import os
import shutil
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import numpy as np
import pytest
import zarr

import slabwise as sw

CORPUS = Path(__file__).resolve().parents[3] / "shared" / "corpus"


def require_corpus():
    if not CORPUS.is_dir():
        if os.environ.get("CI"):
            pytest.fail(f"CI requires the corpus of real files in {CORPUS}")
        pytest.skip(f"the corpus of real files is not in {CORPUS}")


def require_program(name):
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs {name}")


def only_posix(reason):
    return pytest.mark.skipif(sys.platform == "win32", reason=reason)


def noise(shape, dtype="u2", seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, shape, dtype.newbyteorder("="), True)
    elif dtype.kind == "b":
        values = rng.random(shape) < 0.5
    else:
        values = rng.normal(0, 50, shape) + (
            1j * rng.normal(0, 5, shape) if dtype.kind == "c" else 0
        )
    return np.asarray(values).astype(dtype)


def write_zarr(path, values, chunks, **settings):
    """Stores `values` with zarr itself."""
    with warnings.catch_warnings(action="ignore"):
        stored = zarr.create_array(
            str(path), shape=values.shape, dtype=values.dtype, chunks=chunks, **settings
        )
        stored[...] = values
    return stored


def stored(values, chunks, path="source.zarr", **settings):
    write_zarr(path, values, chunks, **settings)
    return sw.open(path)


def read_with_tensorstore(path):
    import tensorstore

    driver = "zarr3" if Path(path, "zarr.json").exists() else "zarr"
    spec = {"driver": driver, "kvstore": {"driver": "file", "path": os.path.abspath(path)}}
    return tensorstore.open(spec).result().read().result()


def assert_same(actual, expected):
    """Equal in shape, dtype and every value. A lazy array must also have promised as much."""
    expected = np.asarray(expected)
    dtype = expected.dtype if expected.dtype.isnative else expected.dtype.newbyteorder("=")
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    np.testing.assert_array_equal(np.asarray(actual), expected.astype(dtype), strict=True)


def reads_of(work):
    with sw.counters() as counted:
        work()
    return counted.chunks_read


def snapshot(folder="."):
    """Every file and folder below `folder`, with the files' contents."""
    return {p.as_posix(): p.is_file() and p.read_bytes() for p in Path(folder).rglob("*")}


def run_python(code, *arguments, **settings):
    command = [sys.executable, "-c", textwrap.dedent(code), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **settings)
    assert result.returncode == 0, result.stderr
    return result


class Chunked:
    """A chunked array in memory that records what is asked of it."""

    def __init__(self, values, chunks=None, on_read=None):
        self.values, self.chunks, self.on_read = values, chunks, on_read
        self.shape, self.dtype = values.shape, values.dtype
        self.asked = []

    def __getitem__(self, box):
        self.asked.append(box)
        if self.on_read:
            self.on_read(box)
        return self.values[box]


class Untouchable:
    """An array of any size that fails the test when it is read."""

    def __init__(self, shape, dtype="u2", chunks=None):
        self.shape, self.dtype, self.chunks = shape, np.dtype(dtype), chunks

    def __getitem__(self, box):
        raise AssertionError(f"{box} was read")


def assert_close(actual, exact, spread):
    """Floats within 1e-9 of `spread` or their own rounding; integers but for ties at that much."""
    actual, tolerance = np.asarray(actual), 1e-9 * max(spread, 1)
    assert actual.shape == exact.shape
    if actual.dtype.kind == "f":
        np.testing.assert_allclose(actual, exact, np.finfo(actual.dtype).eps, tolerance)
    else:
        limits = np.iinfo(actual.dtype)
        errors = np.abs(actual - np.clip(exact, limits.min, limits.max))
        assert errors.max(initial=0) <= 0.5 + tolerance


def spiral(edge):
    """A seed in a square's corner, and a path one voxel wide that winds from it to the middle."""
    path = np.zeros((edge, edge), bool)
    for low in range(0, edge // 2 - 4, 4):
        high = edge - 1 - low
        path[low, max(low - 4, 0) : high] = path[low:high, high] = True
        path[high, low : high + 1] = path[low + 4 : high, low] = True
    seed = np.zeros_like(path)
    seed[0, 0] = True
    return seed, path
