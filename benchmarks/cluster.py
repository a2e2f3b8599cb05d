"""Beside `dask.array` on one local cluster, and what planning and each task cost the driver."""

import functools
import os
import shutil
import time
import tracemalloc

import numpy as np

from benchmarks.harness import CORES, arguments, compare

LAYOUT = {"chunks": (1, 1, 500, 1000), "shards": (1, 55, 1000, 1000)}


def windowed(movie):
    return (np.clip(movie, 0, 1000) / 1000 * 255).astype("u1")


def with_slabwise(job, address, source, target):
    import distributed

    import slabwise as sw

    client = distributed.Client(address)
    sw.options(cluster=client)

    def run():
        client.run(sw.clear_cache)
        movie = sw.open(source)
        if job == "sum":
            return movie.sum((2, 3), dtype="u8").compute()
        windowed(movie).save(target, **LAYOUT)
        return target

    return run


def with_dask(job, address, source, target, chunks):
    import dask.array as da
    import distributed
    import zarr

    client = distributed.Client(address)

    def run():
        movie = da.from_zarr(source, chunks=chunks)
        if job == "sum":
            return movie.sum((2, 3), dtype="u8").compute(scheduler=client)
        codec = zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")
        out = zarr.create_array(target, shape=movie.shape, dtype="u1", compressors=codec, **LAYOUT)
        da.store(windowed(movie).rechunk(LAYOUT["shards"]), out, lock=False, scheduler=client)
        return target

    return run


def planning(client, folder):
    """From the call of `save` to its first task."""
    import zarr

    import slabwise as sw

    source = os.path.join(folder, "empty.zarr")
    zarr.create_array(
        source, shape=(1000, 100, 3200, 3200), chunks=(1, 100, 32, 32), dtype="u2", overwrite=True
    )

    class Planned(Exception):
        pass

    def stop(*arguments, **settings):
        raise Planned

    def plan():
        started = time.perf_counter()
        try:
            lazy = windowed(sw.open(source))
            lazy.save(os.path.join(folder, "never.zarr"), chunks=(1, 100, 32, 32), resume=True)
        except Planned:
            return time.perf_counter() - started

    client.submit = stop
    with sw.options(cluster=client):
        seconds = plan()
        tracemalloc.start()
        plan()
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    print(f"\nPlanning a save of 10,000,000 chunks: {seconds:.2f} s, {peak:.1f} MB")
    tracemalloc.stop()
    del client.submit


def per_task(client, folder, count=2000):
    """Tasks of one empty file each, so that only their overhead is left."""
    import psutil
    import zarr

    import slabwise as sw
    from slabwise.geometry.tuning import tuning

    source, target = (os.path.join(folder, name) for name in ("empty.zarr", "tasks.zarr"))
    zarr.create_array(source, shape=(count, 8), chunks=(1, 8), dtype="u1", overwrite=True)
    tuning.task_bytes = tuning.smallest_task_bytes = 1

    def seconds():
        own = lambda: sum(psutil.Process().cpu_times()[:2])  # noqa: E731
        return np.array([own(), sum(client.run(own).values())])

    before = seconds()
    with sw.options(cluster=client):
        sw.open(source).save(target, resume=True, chunks=(1, 8), shards=False)
    driver, worker = 1000 * (seconds() - before) / count
    print(f"Per task: {driver:.1f} ms of the driver and scheduler, {worker:.1f} ms of a worker")
    shutil.rmtree(target)


def main():
    import distributed

    from benchmarks import inputs

    given = arguments(__doc__, runs=3)
    paths = inputs.movie(given.folder), os.path.abspath(os.path.join(given.folder, "out.zarr"))
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(n_workers=CORES, **settings) as client:
        contestants = {
            "slabwise": with_slabwise,
            "dask.array, stored chunks": (functools.partial(with_dask, chunks=None), 1),
        }
        for chunks in (1, 55, 250, 500), LAYOUT["shards"]:
            contestants[f"dask.array, {chunks}"] = functools.partial(with_dask, chunks=chunks)
        for job, title in ("save", "Window the movie and save it"), ("sum", "Sum each plane"):
            compare(title, contestants, (job, client.scheduler.address, *paths), given.runs)
        planning(client, given.folder)
        per_task(client, given.folder)


if __name__ == "__main__":
    main()
