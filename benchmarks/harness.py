"""Runs each contestant in a fresh process, checks that they agree, and prints a table.

A contestant is a function that imports what it needs and returns the job, a function without
arguments. Only the job is timed. It returns an array, or the path of what it wrote.
"""

import argparse
import hashlib
import importlib.metadata
import multiprocessing
import os
import platform
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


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
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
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


def _peak_bytes():
    if sys.platform == "linux":
        # ru_maxrss would include the parent's size at the moment of the fork.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _remove(path):
    (shutil.rmtree if os.path.isdir(path) else os.remove)(path)


def _measure(contestant, parameters, runs):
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
    measured = Result(min(times), times[0], _peak_bytes(), digest(result))
    if isinstance(result, str):
        _remove(result)
    return measured


def measure(contestant, parameters, runs):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, contestant, parameters, runs).result()


def compare(title, contestants, parameters, runs, expected=None):
    """Ratios are to the first contestant. Exits with an error unless all results are equal."""
    print(f"\n{title} (best of {runs})")
    print(f"{'':<44}{'seconds':>9}{'ratio':>8}{'first run':>11}{'peak MB':>9}")
    results = []
    for name, contestant in contestants.items():
        results.append(result := measure(contestant, parameters, runs))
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
