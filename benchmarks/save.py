"""Save a movie within a memory budget, at scale 1 beside peers and at a larger scale alone.

At scale 10 this needs about 30 GB of disk.
"""

import functools
import importlib
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import CORES, arguments, compare, digest, open_with_tensorstore
from benchmarks.window import boxes, windowed

ALLOWANCE_BYTES = 300e6
"""For the interpreter and the libraries."""


def unchanged(a):
    return a


def with_slabwise(source, target, change, access, memory):
    import slabwise as sw

    sw.options(memory=memory, progress=False, scratch=os.path.dirname(target))

    def job():
        change(sw.open(source)).save(target, access=access)
        return target

    return job


def empty_target(target, metadata):
    """An array with the very layout and codecs that slabwise chooses."""
    os.makedirs(target)
    Path(target, "zarr.json").write_text(metadata)
    return tuple(json.loads(metadata)["chunk_grid"]["configuration"]["chunk_shape"])


def with_dask(metadata, source, target, change, *_, module="dask.array"):
    import zarr

    da = importlib.import_module(module)

    def job():
        shards = empty_target(target, metadata)
        stored = zarr.open_array(source, mode="r")
        blocks = (1, 55, 250, 500) if stored.ndim == 4 else (10, -1, -1)
        result = change(da.from_zarr(stored, chunks=blocks)).rechunk(shards)
        result.store(zarr.open_array(target, mode="r+"), lock=False)
        return target

    return job


def with_tensorstore(metadata, source, target, change, *_):
    import numpy as np
    import tensorstore  # noqa: F401

    def job():
        shards = empty_target(target, metadata)
        reading, writing = open_with_tensorstore(source), open_with_tensorstore(target)

        def copy(box):
            values = reading[box].read().result()
            if change is not unchanged:
                values = change(np.arange(2**16, dtype="u2"))[values]
            writing[box].write(values).result()

        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(copy, boxes(reading.shape, shards)))
        return target

    return job


def main():
    import slabwise as sw
    from benchmarks import inputs

    given = arguments(__doc__, runs=2, scale=10, memory="256MB")
    target = os.path.abspath(os.path.join(given.folder, "saved.zarr"))
    with sw.options(memory=given.memory) as now:
        limit_bytes = now.memory + ALLOWANCE_BYTES
    for title, make, change, access in [
        ("Windowing the movie and saving it", inputs.movie, windowed, "auto"),
        ("Turning the movie into time series", inputs.movie, unchanged, "series"),
        (
            "Turning one long recording of planes into time series",
            inputs.planes,
            unchanged,
            "series",
        ),
    ]:
        results = []
        for scale in (1, given.scale):
            source = make(given.folder, scale)
            parameters = (source, target, change, access, given.memory)
            contestants = {f"slabwise, memory={given.memory}": with_slabwise}
            shutil.rmtree(target, ignore_errors=True)
            if scale == 1:
                change(sw.open(source)).save(target, access=access)
                metadata = Path(target, "zarr.json").read_text()
                shutil.rmtree(target)
                contestants["Dask, same layout"] = functools.partial(with_dask, metadata)
                contestants["dask-array, same layout"] = functools.partial(
                    with_dask, metadata, module="dask_array"
                )
                contestants["tensorstore, same layout"] = functools.partial(
                    with_tensorstore, metadata
                )
            expected = digest(source, change)
            heading = f"{title}, scale {scale}"
            results.append(compare(heading, contestants, parameters, given.runs, expected)[0])
        print(
            f"Scale {given.scale} took {results[1].seconds / results[0].seconds:.1f} times as long."
        )
        if max(result.peak_bytes for result in results) > limit_bytes:
            sys.exit(f"slabwise exceeded {limit_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
