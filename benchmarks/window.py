"""Clip, scale and cast a 4D movie, from badly chunked Zarr into memory."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness import CORES, arguments, compare, open_with_tensorstore


def windowed(a):
    return (np.clip(a, 0, 1000) / 1000 * 255).astype("u1")


def boxes(shape, block):
    axes = [[slice(i, min(i + m, n)) for i in range(0, n, m)] for n, m in zip(shape, block)]
    return list(itertools.product(*axes))


def with_slabwise(path):
    import slabwise as sw

    return lambda: windowed(sw.open(path)).compute()


def with_dask(path, chunks=None):
    import dask.array as da
    import zarr  # noqa: F401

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


def main():
    from benchmarks import inputs

    given = arguments(__doc__, scale=1)
    contestants = {
        "slabwise": with_slabwise,
        "Dask, stored chunks": with_dask,
        "Dask, chunks of (1, 55, 250, 500)": functools.partial(with_dask, chunks=(1, 55, 250, 500)),
        "thread pool, tensorstore and NumPy": with_thread_pool,
        "the same, with a hand-made lookup table": functools.partial(
            with_thread_pool, use_table=True
        ),
    }
    path = inputs.movie(given.folder, given.scale)
    compare("Windowing the movie into memory", contestants, (path,), given.runs)


if __name__ == "__main__":
    main()
