"""Loops of small requests, and what a process's first job costs beyond its second."""

import os
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks.harness import arguments, compare

REQUESTS, FILES = 1000, 5000
ANALYSIS = """
import sys, time, numpy as np
values = np.load("values.npy")
if sys.argv[1] == "slabwise":
    import slabwise as sw
    def job():
        smooth = sw.gaussian_filter(sw.zoom(values, 2), 1)
        return len(sw.measure(sw.label(smooth > 400, 1), smooth))
else:
    from scipy import ndimage
    def job():
        smooth = ndimage.gaussian_filter(ndimage.zoom(values, 2, mode="mirror"), 1)
        return ndimage.label(smooth > 400)[1]
for _ in range(2):
    started = time.perf_counter()
    print(job(), time.perf_counter() - started)
"""


def values_with_slabwise(path):
    import slabwise as sw

    a = sw.open(path)
    return lambda: np.array([a[1, n % 64, n // 64].compute() for n in range(REQUESTS)])


def values_with_zarr(path):
    import zarr

    a = zarr.open_array(path, mode="r")
    return lambda: np.array([a[1, n % 64, n // 64] for n in range(REQUESTS)])


def planes_with_slabwise(folder):
    """After every file has been read once, which gives it the most to watch for changes."""
    import slabwise as sw

    a = sw.open(f"{folder}/*.tif")
    a.max().compute()
    return lambda: np.array([a[n].compute() for n in range(0, FILES, FILES // REQUESTS)])


def planes_with_tifffile(folder):
    import tifffile

    numbers = range(0, FILES, FILES // REQUESTS)
    return lambda: np.array([tifffile.imread(f"{folder}/z{n:04}.tif") for n in numbers])


def small_frames():
    return np.random.default_rng(0).integers(0, 4000, (10_000, 32, 32), "u2")


def percentiles_with_slabwise():
    import slabwise as sw

    frames = sw.asarray(small_frames(), axes="tyx")
    return lambda: sw.percentile(frames, 99, per="t")


def percentiles_with_numpy():
    frames = small_frames()
    return lambda: np.percentile(frames, 99, axis=(1, 2), keepdims=True)


def first_jobs(work, runs):
    from benchmarks import inputs

    np.save(f"{work}/values.npy", inputs.tissue((12, 256, 256), 0))
    names, counts = os.environ | {"NUMBA_CACHE_DIR": os.path.abspath(work)}, set()

    def seconds(library):
        command = [sys.executable, "-c", ANALYSIS, library]
        said = subprocess.check_output(command, cwd=work, env=names, text=True).split()
        counts.update(said[::2])
        return np.array(said[1::2], float)

    ever = seconds("slabwise")[0]
    first, second = np.min([seconds("slabwise") for _ in range(runs)], axis=0)
    unit = np.min([seconds("SciPy") for _ in range(runs)])
    if len(counts) > 1:
        sys.exit(f"the numbers of objects disagree: {counts}")
    print(f"\nZoom, smooth, label and measure. SciPy takes {unit:.2f} s for the first three.")
    for name, taken in [
        ("the first run ever", ever),
        ("a process's first run", first),
        ("its second", second),
        ("the difference", first - second),
    ]:
        print(f"{name:<24}{taken:>7.2f} s{taken / unit:>7.2f} times SciPy's")


def main():
    import tifffile

    from benchmarks import inputs

    given = arguments(__doc__, runs=3)
    contestants = {"slabwise": values_with_slabwise, "zarr": values_with_zarr}
    path = inputs.volume(given.folder)
    compare(f"{REQUESTS:,} single values of one chunk", contestants, (path,), given.runs)
    with tempfile.TemporaryDirectory(dir=given.folder) as work:
        for n in range(FILES):
            tifffile.imwrite(f"{work}/z{n:04}.tif", np.full((64, 64), n, "u2"))
        contestants = {"slabwise": planes_with_slabwise, "tifffile": planes_with_tifffile}
        compare(f"{REQUESTS:,} planes of {FILES:,} files", contestants, (work,), given.runs)
        contestants = {"slabwise": percentiles_with_slabwise, "NumPy": percentiles_with_numpy}
        compare("A percentile of each of 10,000 small frames", contestants, (), given.runs)
        first_jobs(work, given.runs)


if __name__ == "__main__":
    main()
