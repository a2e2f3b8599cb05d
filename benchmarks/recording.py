"""Record a movie frame by frame, beside a plain save of it, and append 10,000 times."""

import os
import shutil
import statistics
import sys
import time

import numpy as np

from benchmarks.harness import CORES, arguments, compare, digest
from benchmarks.save import ALLOWANCE_BYTES


def frames_in(source, axes):
    """The movie in memory, as a camera's library would hand it out: its planes, or its stacks."""
    import zarr

    values = zarr.open_array(source, mode="r")[...]
    return values.reshape(-1, *values.shape[1 - len(axes) :])


def saving(source, axes, target, memory):
    import slabwise as sw

    sw.options(memory=memory, progress=False)
    movie = sw.asarray(frames_in(source, axes), axes=axes)

    def job():
        movie.save(target)
        return target

    return job


def recording(source, axes, target, memory):
    import slabwise as sw

    sw.options(memory=memory, progress=False)
    frames = frames_in(source, axes)

    def job():
        with sw.record(target, axes=axes) as recorder:
            for frame in frames:
                recorder.append(frame)
        return target

    return job


def with_acquire_zarr(source, axes, target, memory):
    """With our chunks and codec, but without our checksums, which it lacks."""
    import acquire_zarr as aqz

    frames = frames_in(source, axes)
    kinds = {"t": aqz.DimensionType.TIME}
    edges = {"t": (0, 1, 1), "z": (220, 1, 55), "y": (1000, 500, 2), "x": (1000, 500, 2)}
    dimensions = [
        aqz.Dimension(
            name=name,
            kind=kinds.get(name, aqz.DimensionType.SPACE),
            **dict(zip(("array_size_px", "chunk_size_px", "shard_size_chunks"), edges[name])),
        )
        for name in axes
    ]
    compression = aqz.CompressionSettings(
        compressor=aqz.Compressor.BLOSC1, codec=aqz.CompressionCodec.BLOSC_ZSTD, level=1, shuffle=1
    )
    array = aqz.ArraySettings(dimensions=dimensions, data_type=np.uint16, compression=compression)

    def job():
        stream = aqz.ZarrStream(
            aqz.StreamSettings(store_path=target, arrays=[array], max_threads=CORES)
        )
        for frame in frames:
            stream.append(frame)
        stream.close()
        return target

    return job


def zarr_append(source, axes, target, memory):
    import zarr

    frames = frames_in(source, axes)
    codec = zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")

    def job():
        shape, chunks = (0, *frames.shape[1:]), (*[1] * (frames.ndim - 2), 500, 500)
        stored = zarr.create_array(
            target, shape=shape, chunks=chunks, dtype="u2", compressors=codec
        )
        for frame in frames:
            stored.append(frame[None])
        return target

    return job


def streamed(source, axes, target, memory):
    """One frame over and over, so that the peak is the recorder's own."""
    import zarr

    import slabwise as sw

    sw.options(memory=memory, progress=False)
    frame = zarr.open_array(source, mode="r")[0, 100]

    def job():
        with sw.record(target, axes=axes) as recorder:
            for _ in range(2000):
                recorder.append(frame)
        return target

    return job


def append_many(target, count):
    """The median time of ten appends around the 10th, and of the last ten."""
    import slabwise as sw

    frame = np.random.default_rng(0).poisson(100, (1, 256, 256)).astype("u2")
    array, times = sw.asarray(frame, axes="tyx"), []
    for _ in range(count):
        started = time.perf_counter()
        saved = array.save(target, append="t")
        times.append(time.perf_counter() - started)
    if not (len(saved) == count and (saved == frame).all()):
        sys.exit(f"{target} is not what was appended")
    early, late = (1000 * statistics.median(own) for own in (times[5:15], times[-10:]))
    name = os.path.basename(target)
    print(f"{name:<20} 10th {early:6.2f} ms   {count:,}th {late:6.2f} ms   {late / early:.2f}x")
    (shutil.rmtree if os.path.isdir(target) else os.remove)(target)


def main():
    import slabwise as sw
    from benchmarks import inputs

    given = arguments(__doc__, runs=3, memory="256MB", appends=10_000)
    source = inputs.movie(given.folder, 1)
    target = os.path.abspath(os.path.join(given.folder, "recorded.zarr"))
    shutil.rmtree(target, ignore_errors=True)
    contestants = {
        "slabwise, a plain save": saving,
        "slabwise, record": recording,
        "acquire-zarr": with_acquire_zarr,
        "zarr's append": zarr_append,
    }
    for title, axes in ("440 planes of 2 MB", "tyx"), ("2 stacks of 440 MB", "tzyx"):
        expected = digest(frames_in(source, axes))
        parameters = source, axes, target, given.memory
        compare(f"Recording {title}, held in memory", contestants, parameters, given.runs, expected)
    parameters = source, "tyx", target, given.memory
    (result,) = compare("Recording 4 GB", {"slabwise, record": streamed}, parameters, 1)
    with sw.options(memory=given.memory) as now:
        if result.peak_bytes > now.memory + ALLOWANCE_BYTES:
            sys.exit("slabwise exceeded its budget and the allowance")
    print("\nAppending a plane of 256 by 256 with save(append=)")
    for name in "appended.zarr", "appended.h5":
        append_many(os.path.join(given.folder, name), given.appends)


if __name__ == "__main__":
    main()
