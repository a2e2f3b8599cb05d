"""Regions, counts by cohort, a Gram matrix, and NumPy's functions that reorder or accumulate."""

import tempfile
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.genotypes import ALLELES
from benchmarks.harness import CORES, arguments, compare

ROWS, BLOCK = 500_000, 10_000
COHORTS = np.random.default_rng(0).permutation(200) % 26


def cohorts_with_slabwise(path):
    import slabwise as sw

    return lambda: sw.count_alleles(sw.open(path)[:ROWS], ALLELES, cohorts=COHORTS).compute()


def in_threads(work):
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(work, (slice(start, start + BLOCK) for start in range(0, ROWS, BLOCK))))


def cohorts_with_allel(path):
    import allel
    import zarr

    members = {number: np.flatnonzero(number == COHORTS) for number in range(26)}

    def job():
        calls, out = zarr.open_array(path, mode="r"), np.empty((ROWS, 26, ALLELES), "i4")

        def count(rows):
            found = allel.GenotypeArray(calls[rows]).count_alleles_subpops(members, ALLELES - 1)
            np.stack([own.values for own in found.values()], 1, out=out[rows])

        in_threads(count)
        return out

    return job


def gram_with_slabwise(path):
    import slabwise as sw

    def job():
        calls = sw.open(path)[:ROWS].reshape(ROWS, -1).astype("f4")
        return (calls.T @ calls).compute()

    return job


def gram_with_blas(path):
    """Its sums are whole numbers below 2^24, and so are exact in any order."""
    import slabwise as sw

    calls = sw.open(path)[:ROWS].compute().reshape(ROWS, -1).astype("f4")
    return lambda: calls.T @ calls


def main():
    import slabwise as sw
    from benchmarks import inputs

    given = arguments(__doc__)
    path = inputs.genotypes(given.folder, 1)
    counters = {"slabwise": cohorts_with_slabwise, "scikit-allel in threads": cohorts_with_allel}
    compare("26 cohorts over 500,000 variants", counters, (path,), given.runs)
    products = {"slabwise": gram_with_slabwise, "BLAS, on floats in memory": gram_with_blas}
    compare("The Gram matrix of their 400 haplotypes", products, (path,), given.runs)
    decoding = min(timeit.repeat(sw.open(path)[:ROWS].compute, number=1, repeat=3))
    print(f"Decoding them takes {decoding:.3f} s.")
    time_masked_sums(path)
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        time_regions(Path(folder))
        time_saves(path, Path(folder))


def time_regions(folder, count=40_000_000, contigs=20):
    import zarr

    import slabwise as sw

    each, path = count // contigs, folder / "positions.vcz"
    at = np.tile(np.random.default_rng(0).integers(1, 100, each).cumsum(dtype="i4"), contigs)
    contig, length = np.arange(contigs, dtype="i1").repeat(each), np.ones(count, "i1")
    length[::1000] = 120
    for key, values in {"contig": contig, "position": at, "length": length}.items():
        sw.asarray(values, axes=["variants"]).save(path, f"variant_{key}", chunks=BLOCK)
    root = zarr.open_group(path)
    root.attrs["contigs"] = [f"chr{number}" for number in range(contigs)]
    root.create_array("region_index", shape=(1, 6), dtype="i4")
    index = sw.open_group(path).isel(variants=slice(None))["region_index"].compute()
    sw.asarray(index, axes=["rows", "fields"]).save(path, "region_index", overwrite=True)

    def find():
        return sw.open_group(path).region("chr7:30,000,000-50,000,000")["variant_position"]

    seconds = min(timeit.repeat(find, number=1, repeat=10))
    expected = at[(contig == 7) & (at <= 50_000_000) & (at + length > 30_000_000)]
    with sw.counters() as counted:
        found = find()
    assert np.array_equal(found.compute(), expected)
    print(f"\nOpening 40 million variants and finding a region takes {1000 * seconds:.1f} ms.")
    print(f"It reads {counted.chunks_read} chunks.")


def time_masked_sums(path):
    import slabwise as sw

    calls = sw.open(path)[:ROWS]
    sums = calls.sum((1, 2), where=calls >= 0), np.where(calls >= 0, calls, 0).sum((1, 2))
    assert np.array_equal(*sw.compute(*sums))
    masked, apart = (min(timeit.repeat(own.compute, sw.clear_cache, number=1)) for own in sums)
    print(f"sum(where=) takes {masked:.2f} s, and where followed by sum {apart:.2f} s.")


def time_saves(path, folder):
    import dask.array as da
    import zarr

    import slabwise as sw

    jobs = {
        "cumsum": (lambda a: a.cumsum(0, dtype="i2"), (BLOCK, 100, 2)),
        "a plain copy": (lambda a: a, (BLOCK, 100, 2)),
        "reshape": (lambda a: a.reshape(ROWS, 400), (BLOCK, 200)),
    }
    for name, (change, chunks) in jobs.items():

        def ours(change=change, chunks=chunks):
            change(sw.open(path)[:ROWS]).save(folder / "ours.zarr", chunks=chunks, overwrite=True)

        def theirs(change=change):
            like = zarr.open_array(folder / "ours.zarr")
            settings = {"chunks": like.chunks, "compressors": like.compressors, "overwrite": True}
            out = zarr.create_array(
                folder / "dask.zarr", shape=like.shape, dtype=like.dtype, **settings
            )
            calls = da.from_zarr(path, chunks=(2 * BLOCK, -1, -1))[:ROWS]
            change(calls).store(out, lock=False)

        mine, dasks = (min(timeit.repeat(job, number=1, repeat=3)) for job in (ours, theirs))
        assert np.array_equal(sw.open(folder / "ours.zarr"), sw.open(folder / "dask.zarr"))
        print(f"{name}, saved: {mine:.2f} s, and with Dask {dasks:.2f} s ({dasks / mine:.1f}x)")


if __name__ == "__main__":
    main()
