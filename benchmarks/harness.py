"""Runs each contestant in a fresh process, checks that they agree, and prints a table.

A contestant is a function that imports what it needs and returns the job, a function without
arguments. Only the job is timed. It returns an array, or the path of what it wrote.
"""

import argparse
import hashlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import platform
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
NEAR = "near enough"


class Result(NamedTuple):
    seconds: float
    first_seconds: float
    peak_bytes: int
    digest: str


def arguments(description, **defaults):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--folder", default="benchmark-data", help="where inputs and outputs go")
    for name, default in {"runs": 5, **defaults}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    given = parser.parse_args()
    os.makedirs(given.folder, exist_ok=True)
    packages = ("slabwise", "numpy", "zarr", "dask", "tensorstore")
    versions = ", ".join(
        f"{name} {importlib.metadata.version(name)}"
        for name in packages
        if importlib.util.find_spec(name)
    )
    print(f"Python {platform.python_version()}, {versions}; {CORES} cores")
    return given


def open_with_tensorstore(path):
    import tensorstore

    driver = "zarr3" if Path(path, "zarr.json").exists() else "zarr"
    kvstore = {"driver": "file", "path": os.path.abspath(path)}
    return tensorstore.open({"driver": driver, "kvstore": kvstore}).result()


def digest(result, change=None):
    """A fingerprint of the shape, dtype and values; of a store, as tensorstore or h5py read it."""
    if isinstance(result, str) and result.endswith(".h5"):
        import h5py

        with h5py.File(result) as file:
            result = file["data"][...]
    if isinstance(result, str):
        stored = open_with_tensorstore(result)
        step = max(2**31 * stored.shape[0] // (stored.size * stored.dtype.numpy_dtype.itemsize), 1)
        rows = range(0, stored.shape[0], step)
        parts = (stored[i : min(i + step, stored.shape[0])].read().result() for i in rows)
        shape = stored.shape
    else:
        parts, shape = [result], result.shape
    total = hashlib.sha256()
    for part in parts:
        for row in part if change else [part]:
            values = np.ascontiguousarray(change(row) if change else row)
            total.update(values.reshape(-1).view("u1"))
    return f"{values.dtype} {tuple(shape)} {total.hexdigest()}"


class Near(NamedTuple):
    """A check that `pick(result)` is within `tolerance` of the values in a file.

    Up to `share` of the values may differ by 1 more. Without a file, the result becomes it.
    """

    path: str
    tolerance: float
    pick: Callable
    share: float

    def __call__(self, result):
        values = self.pick(result)
        if not os.path.exists(self.path):
            np.save(self.path, values)
        expected = np.load(self.path, mmap_mode="r")
        if values.shape != expected.shape:
            return f"the shape {values.shape}"
        errors = np.abs(np.subtract(values, expected, dtype="f4"))
        is_near = errors.max() <= self.tolerance + (self.share > 0)
        return (
            NEAR
            if is_near and (errors > self.tolerance).mean() <= self.share
            else f"off by {errors.max()}"
        )


def near(folder, tolerance, pick=np.asarray, share=0, expected=None):
    """For results that cannot be equal bit for bit. The first contestant's is the default."""
    path = Path(folder, "expected.npy")
    path.unlink(missing_ok=True)
    if expected is not None:
        np.save(path, expected)
    return Near(str(path), tolerance, pick, share)


def peak_bytes():
    if sys.platform == "linux":
        # ru_maxrss would include the parent's size at the moment of the fork.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _remove(path):
    (shutil.rmtree if os.path.isdir(path) else os.remove)(path)


def _measure(contestant, parameters, runs, check):
    job, times, result = contestant(*parameters), [], None
    for _ in range(runs):
        if isinstance(result, str):
            _remove(result)
        result = None
        if "slabwise" in sys.modules:
            sys.modules["slabwise"].clear_cache()
        started = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - started)
    measured = Result(min(times), times[0], peak_bytes(), check(result))
    if isinstance(result, str):
        _remove(result)
    return measured


def measure(contestant, parameters, runs, check=digest):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, contestant, parameters, runs, check).result()


def compare(title, contestants, parameters, runs, expected=None, check=digest):
    """Ratios are to the first contestant. Exits with an error unless all results are equal.

    `expected` is a digest, or a check from `near`. A slow contestant may come in a pair with its
    own number of runs.
    """
    check, expected = (expected, NEAR) if isinstance(expected, Near) else (check, expected)
    print(f"\n{title} (best of {runs})")
    print(f"{'':<44}{'seconds':>9}{'ratio':>8}{'first run':>11}{'peak MB':>9}")
    results = []
    for name, contestant in contestants.items():
        contestant, own_runs = contestant if isinstance(contestant, tuple) else (contestant, runs)
        results.append(result := measure(contestant, parameters, own_runs, check))
        ratio = result.seconds / results[0].seconds
        print(
            f"{name:<44}{result.seconds:>9.3f}{ratio:>8.1f}{result.first_seconds:>11.3f}"
            f"{result.peak_bytes / 1e6:>9.0f}",
            flush=True,
        )
        expected = expected or result.digest
        if result.digest != expected:
            sys.exit(f"{name} disagrees: {result.digest} is not {expected}")
    return results
