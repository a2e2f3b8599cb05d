"""The first picture, and slider steps, in napari on slabwise and on Dask.

Needs a display; `xvfb-run` will do. The first picture is timed with all imports. A step's fetch is
napari's slice request, and the whole step adds napari's own events, but no drawing. Dask is given
its contrast limits, and has napari's cache.
"""

import hashlib
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.harness import arguments
from benchmarks.window import windowed

Z_STEPS = 100


def with_slabwise(path, change):
    import slabwise as sw

    return sw.view(change(sw.open(path, axes="tzyx")), block=False)


def with_dask(path, change, chunks=None):
    import dask.array as da
    import napari

    array, viewer = change(da.from_zarr(path, chunks=chunks)), napari.Viewer()
    settings = {"contrast_limits": (0, 255), "projection_mode": "none", "visible": False}
    layer = viewer.add_image(array, **settings)
    viewer.dims.current_step = (0, array.shape[1] // 2, 0, 0)
    layer.visible = True
    return viewer


def with_dask_slabs(path, change):
    """A task for each slab makes a small graph, and napari's cache keeps the slab."""
    return with_dask(path, change, (1, 55, 1000, 1000))


def unchanged(array):
    return array


def time_fetches(times):
    from napari.layers._scalar_field._slice import _ScalarFieldSliceRequest as Request

    def timed(request, fetch=Request.__call__):
        started = time.perf_counter()
        response = fetch(request)
        times[-1] += time.perf_counter() - started
        return response

    Request.__call__ = timed


def session(viewer_of, path, change, pause_s):
    for file in Path(path).rglob("*"):
        # Into the system's page cache.
        file.is_file() and file.read_bytes()
    started = time.perf_counter()
    viewer = viewer_of(path, change)
    viewer.screenshot(flash=False)
    first, seen = time.perf_counter() - started, hashlib.sha256()
    frames, middle = viewer.dims.nsteps[0], viewer.dims.current_step[1]
    steps = [(1, middle + 1 + n) for n in range(Z_STEPS)] + [(0, t) for t in range(1, frames)]
    time_fetches(fetches := [])
    wholes = []
    for axis, index in steps:
        fetches.append(0)
        started = time.perf_counter()
        viewer.dims.set_current_step(axis, index)
        wholes.append(time.perf_counter() - started)
        seen.update(np.ascontiguousarray(viewer.layers[0]._slice.image.raw))
        time.sleep(pause_s)
    viewer.close()
    figures = [np.percentile(part, (50, 95)) for part in np.split(np.array(fetches), [Z_STEPS])]
    return first, np.append(figures, np.median(wholes[:Z_STEPS])) * 1000, seen.hexdigest()


def compare(title, contestants, path, change, pause_s=0.0):
    columns = ("first, s", "z median", "z 95%", "t median", "t 95%", "whole z")
    print(f"\n{title}; steps in ms\n{'':<14}" + "".join(f"{name:>10}" for name in columns))
    digests = set()
    for name, viewer_of in contestants.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            first, steps, digest = pool.submit(session, viewer_of, path, change, pause_s).result()
        print(f"{name:<14}" + "".join(f"{figure:>10.1f}" for figure in (first, *steps)))
        digests.add(digest)
    if len(digests) > 1:
        sys.exit("the viewers showed different planes")


def main():
    import slabwise as sw
    from benchmarks import inputs

    folder = arguments(__doc__).folder
    both = {"slabwise": with_slabwise, "Dask": with_dask}
    for scale in (1, 10):
        movie, everyone = inputs.movie(folder, scale), both | {"Dask, slabs": with_dask_slabs}
        compare(
            f"The windowed movie at scale {scale}, steps without pause", everyone, movie, windowed
        )
    compare("The same, 10 steps a second", everyone, movie, windowed, 0.1)
    saved = os.path.join(folder, "shown.zarr")
    if not os.path.exists(saved):
        windowed(sw.open(movie, axes="tzyx")).save(saved)
    compare("That, saved in our layout, steps without pause", both, saved, unchanged)
    compare("The same, 10 steps a second", both, saved, unchanged, 0.1)


if __name__ == "__main__":
    main()
