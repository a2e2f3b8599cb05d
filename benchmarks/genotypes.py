"""Select variants by mask and samples by index, read a page of them, and count alleles."""

import functools
import importlib
import timeit
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.harness import CORES, arguments, compare, open_with_tensorstore

PAGE = slice(1_000_000, 1_100_000)
ALLELES = 4


def selection(path):
    return (np.load(Path(path).with_suffix(f".{name}.npy")) for name in ("mask", "samples"))


def page_with_slabwise(path):
    import slabwise as sw

    mask, samples = selection(path)
    return lambda: sw.open(path)[mask][:, samples][PAGE].compute()


def page_with_dask(path, module="dask.array"):
    import zarr  # noqa: F401

    da = importlib.import_module(module)
    mask, samples = selection(path)
    return lambda: da.from_zarr(path)[mask][:, samples][PAGE].compute()


def page_with_tensorstore(path):
    import tensorstore  # noqa: F401

    mask, samples = selection(path)
    return lambda: (
        open_with_tensorstore(path).oindex[np.flatnonzero(mask)[PAGE], samples].read().result()
    )


def page_with_tensorstore_views(path):
    import tensorstore  # noqa: F401

    mask, samples = selection(path)
    return lambda: open_with_tensorstore(path)[mask][:, samples][PAGE].read().result()


def page_with_zarr(path):
    import zarr

    mask, samples = selection(path)
    return lambda: zarr.open_array(path, mode="r").oindex[np.flatnonzero(mask)[PAGE], samples]


def allele_counts(calls):
    return np.stack([(calls == allele).sum(axis=(1, 2)) for allele in range(ALLELES)], axis=1)


def count_with_slabwise(path, rows):
    import slabwise as sw

    return lambda: allele_counts(sw.open(path)[:rows]).compute()


def count_with_dask(path, rows, module="dask.array"):
    import zarr  # noqa: F401

    da = importlib.import_module(module)
    return lambda: allele_counts(da.from_zarr(path, chunks=(20_000, -1, -1))[:rows]).compute()


def count_with_allel_and_dask(path, rows):
    import allel
    import dask.array as da
    import zarr  # noqa: F401

    def job():
        calls = allel.GenotypeDaskArray(da.from_zarr(path, chunks=(20_000, -1, -1))[:rows])
        return np.asarray(calls.count_alleles(ALLELES - 1).compute(), "i8")

    return job


def count_with_allel_in_threads(path, rows):
    import allel
    import zarr

    def job():
        calls = zarr.open_array(path, mode="r")

        def count(start):
            block = allel.GenotypeArray(calls[start : min(start + 20_000, rows)])
            return block.count_alleles(ALLELES - 1).values

        with ThreadPoolExecutor(CORES) as pool:
            return np.concatenate(list(pool.map(count, range(0, rows, 20_000))), dtype="i8")

    return job


def setting_up(path):
    import slabwise as sw

    calls, (mask, samples) = sw.open(path), selection(path)
    ours = min(timeit.repeat(lambda: calls[mask][:, samples], number=1, repeat=20))
    theirs = min(timeit.repeat(lambda: np.flatnonzero(mask), number=1, repeat=20))
    tracemalloc.start()
    chosen = calls[mask][:, samples]
    kept_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    print(
        f"\nSetting up {chosen.shape} takes {1000 * ours:.1f} ms and keeps "
        f"{kept_bytes / 1e6:.1f} MB; np.flatnonzero(mask) takes {1000 * theirs:.1f} ms (best of 20)"
    )


def main():
    from benchmarks import inputs

    given = arguments(__doc__, scale=1)
    path = inputs.genotypes(given.folder, given.scale)
    setting_up(path)
    pages = {
        "slabwise": page_with_slabwise,
        "Dask": page_with_dask,
        "dask-array": functools.partial(page_with_dask, module="dask_array"),
        "tensorstore, the same expression": page_with_tensorstore_views,
        "tensorstore, oindex of the page's rows": page_with_tensorstore,
        "zarr, oindex of the page's rows": page_with_zarr,
    }
    compare("Opening, selecting and reading a page", pages, (path,), given.runs)
    counters = {
        "slabwise": count_with_slabwise,
        "Dask": count_with_dask,
        "dask-array": functools.partial(count_with_dask, module="dask_array"),
        "scikit-allel on Dask": count_with_allel_and_dask,
        "scikit-allel on blocks, in a thread pool": count_with_allel_in_threads,
    }
    rows = inputs.WRITTEN_VARIANTS * given.scale
    compare("Counting alleles in the written rows", counters, (path, rows), given.runs)


if __name__ == "__main__":
    main()
