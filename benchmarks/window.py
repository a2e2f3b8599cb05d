"""Clip, scale and cast a 4D movie, from badly chunked Zarr into memory."""

import functools
import importlib
import importlib.metadata
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness import CORES, arguments, compare, open_with_tensorstore

FUSED = "zarr.core.codec_pipeline.FusedCodecPipeline"
TUNED_CHUNKS = (1, 55, 250, 500)


def windowed(a):
    return (np.clip(a, 0, 1000) / 1000 * 255).astype("u1")


def boxes(shape, block):
    axes = [[slice(i, min(i + m, n)) for i in range(0, n, m)] for n, m in zip(shape, block)]
    return list(itertools.product(*axes))


def with_slabwise(path):
    import slabwise as sw

    return lambda: windowed(sw.open(path)).compute()


def with_dask(path, chunks=None, module="dask.array"):
    import zarr  # noqa: F401

    da = importlib.import_module(module)
    return lambda: windowed(da.from_zarr(path, chunks=chunks)).compute()


def with_thread_pool(path, use_table=False):
    """One chunk per task and two threads per core were the fastest of the settings tried."""
    import tensorstore  # noqa: F401

    def job():
        source = open_with_tensorstore(path)
        result = np.empty(source.shape, "u1")
        change = windowed(np.arange(2**16, dtype="u2")).take if use_table else windowed

        def fill(box):
            result[box] = change(source[box].read().result())

        with ThreadPoolExecutor(2 * CORES) as pool:
            list(pool.map(fill, boxes(source.shape, source.chunk_layout.read_chunk.shape)))
        return result

    return job


def with_fused_zarr(path, module="dask.array"):
    import zarr

    zarr.config.set({"codec_pipeline.path": FUSED})
    return with_dask(path, TUNED_CHUNKS, module)


def has_fused_pipeline():
    module, _, name = FUSED.rpartition(".")
    return hasattr(importlib.import_module(module), name)


def with_dyna_zarr(path, backend="tensorstore"):
    """Its `compute` takes the whole array at once, so a pool pulls regions as its `write` does."""
    from dyna_zarr import io, operations

    def job():
        lazy = (operations.clip(io.read(path, backend), 0, 1000) / 1000 * 255).astype("u1")
        result = np.empty(lazy.shape, "u1")

        def fill(box):
            result[box] = lazy[box].compute()

        with ThreadPoolExecutor(2 * CORES) as pool:
            list(pool.map(fill, boxes(lazy.shape, (1, 55, 100, 200))))
        return result

    return job


def has_rust_engine():
    """dyna-zarr's is a fork of zarrista, and overwrites the original if both are installed."""
    return importlib.metadata.packages_distributions().get("zarrista") == ["zarrista-bounded"]


def with_cubed(path):
    """Its results always pass through a store."""
    import cubed
    import cubed.array_api as xp

    spec = cubed.Spec(allowed_mem="2GB", executor_name="threads", zarr_compressor=None)

    def job():
        movie = xp.astype(xp.clip(cubed.from_zarr(path, spec=spec), 0, 1000), xp.float64)
        return xp.astype(movie / 1000 * 255, xp.uint8).compute()

    return job


def with_blosc2(path):
    """It is given the movie in its own format, with the same codec and chunks of its choice."""
    import blosc2

    if not os.path.exists(own := f"{path}.b2nd"):
        values = open_with_tensorstore(path).read().result()
        blosc2.asarray(values, urlpath=own, cparams={"codec": blosc2.Codec.LZ4, "clevel": 5})
        del values

    def job():
        lazy = blosc2.clip(blosc2.open(own, mode="r"), 0, 1000) / 1000.0 * 255.0
        result, step = np.empty(lazy.shape, "u1"), lazy.chunks
        for box in boxes(lazy.shape, step):
            result[box] = lazy[box]
        return result

    return job


def main():
    from benchmarks import inputs

    given = arguments(__doc__, scale=1)
    contestants = {
        "slabwise": with_slabwise,
        "Dask, stored chunks": with_dask,
        f"Dask, chunks of {TUNED_CHUNKS}": functools.partial(with_dask, chunks=TUNED_CHUNKS),
        "dask-array, those chunks": functools.partial(
            with_dask, chunks=TUNED_CHUNKS, module="dask_array"
        ),
        "thread pool, tensorstore and NumPy": with_thread_pool,
        "the same, with a hand-made lookup table": functools.partial(
            with_thread_pool, use_table=True
        ),
        "dyna-zarr": with_dyna_zarr,
        "python-blosc2, from its own format": (with_blosc2, 2),
        "cubed": (with_cubed, 1),
    }
    if has_fused_pipeline():
        contestants["Dask with those chunks, zarr's fused pipeline"] = with_fused_zarr
        contestants["dask-array, those chunks and that pipeline"] = functools.partial(
            with_fused_zarr, module="dask_array"
        )
    if has_rust_engine():
        contestants["dyna-zarr, its Rust engine"] = functools.partial(
            with_dyna_zarr, backend="zarrista"
        )
    path = inputs.movie(given.folder, given.scale)
    compare("Windowing the movie into memory", contestants, (path,), given.runs)


if __name__ == "__main__":
    main()
