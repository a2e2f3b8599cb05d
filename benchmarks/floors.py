"""Each job beside its floor: the decoding, encoding or copying alone, on all cores.

A floor computes nothing, so there is no result to compare. The other benchmarks check the jobs'.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import filters, genotypes, objects, save, window, zoom
from benchmarks.harness import CORES, arguments, measure


def on_all_cores(function, items):
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(lambda first: [function(item) for item in items[first::CORES]], range(CORES)))


def blosc():
    from numcodecs import blosc

    blosc.use_threads = False
    return blosc


def chunk_files(store):
    return [path for path in sorted(Path(store).iterdir()) if path.name[0] != "."]


def decoding(files):
    codec = blosc()
    return lambda: on_all_cores(lambda path: len(codec.decompress(path.read_bytes())), files)


def copying(source, shape, dtype):
    """Reads all of `source`, and writes all of a new array."""

    def job():
        out = np.empty(shape, dtype)
        reads, writes = (np.array_split(a.reshape(-1), 16) for a in (source, out))
        on_all_cores(lambda n: writes[n].fill(reads[n].max(initial=1)), range(16))

    return job


def encoding(values, target):
    """With slabwise's codec and its size of chunk."""
    codec, chunks = blosc(), np.array_split(values.reshape(-1), values.nbytes // 2**19)

    def write(number):
        with open(f"{target}/{number}", "wb") as file:
            for chunk in chunks[number::16]:
                file.write(codec.compress(chunk, b"zstd", 1, codec.SHUFFLE, 2**18))

    def job():
        os.mkdir(target)
        on_all_cores(write, range(16))
        return target

    return job


def in_turn(*jobs):
    return lambda: [job() for job in jobs][-1]


def window_floor(path):
    return in_turn(decoding(chunk_files(path)), copying(np.empty(0), (2, 220, 1000, 1000), "u1"))


def save_floor(path, target, *_):
    values = window.windowed(np.arange(2**16, dtype="u2")).take(zoom.load(path))
    return in_turn(decoding(chunk_files(path)), encoding(values, target))


def zoom_floor(path, order):
    return copying(zoom.load(path), (512,) * 3, "u2")


def saved_zoom_floor(path, target, order):
    values = zoom.with_slabwise(path, order)()
    return in_turn(decoding(chunk_files(path)), encoding(values, target))


def gaussian_floor(path):
    return copying(values := filters.loaded(path), values.shape, "f4")


def label_floor(path):
    return copying(values := zoom.load(path), values.shape, "i4")


def saved_label_floor(path, target):
    return in_turn(decoding(chunk_files(path)), encoding(objects.with_slabwise(path)(), target))


def page_floor(path):
    rows = np.flatnonzero(next(genotypes.selection(path)))[genotypes.PAGE] // 10_000
    return decoding([Path(path, f"{row}.{half}.0") for row in np.unique(rows) for half in (0, 1)])


def balls_floor(count):
    return copying(np.empty(0), objects.SHAPE, "i4")


def warm_epoch(root):
    from benchmarks import training

    loader, unpack = training.with_slabwise(training.subjects_in(root), f"{root}-cache", 0)
    training.epoch(loader, unpack)
    return lambda: training.epoch(loader, unpack)


def epoch_floor(root):
    """Every patch's bytes, an int16 and a uint8 per voxel, from one piece into a reused batch."""
    from benchmarks import training

    count = len(training.subjects_in(root)) * training.PER_SUBJECT
    patches = np.ones((count, 3 * training.SIZE**3), "u1")
    batch = patches[: training.BATCH].copy()
    return lambda: on_all_cores(
        lambda n: np.copyto(batch[n % len(batch)], patches[n]), range(count)
    )


def main():
    from benchmarks import inputs

    given = arguments(__doc__, only="")
    movie, volume, mask = (
        make(given.folder) for make in (inputs.movie, inputs.volume, inputs.mask)
    )
    shutil.rmtree(target := os.path.abspath(f"{given.folder}/saved.zarr"), ignore_errors=True)
    jobs = {
        "Window the movie": (window.with_slabwise, window_floor, movie),
        "Window and save it": (
            save.with_slabwise,
            save_floor,
            movie,
            target,
            window.windowed,
            "auto",
            None,
        ),
        "Zoom, order 1": (zoom.with_slabwise, zoom_floor, volume, 1),
        "Zoom, order 3": (zoom.with_slabwise, zoom_floor, volume, 3),
        "Zoom and save, order 3": (zoom.saved_with_slabwise, saved_zoom_floor, volume, target, 3),
        "Gaussian": (filters.smooth_with_slabwise, gaussian_floor, inputs.volume(given.folder, 4)),
        "Label": (objects.with_slabwise, label_floor, mask),
        "Label and save": (objects.saved_with_slabwise, saved_label_floor, mask, target),
        "Balls and labels": (objects.balls_with_slabwise, balls_floor, 10_000),
        "An epoch of patches": (warm_epoch, epoch_floor, inputs.subjects(given.folder)),
        "A page of genotypes": (
            genotypes.page_with_slabwise,
            page_floor,
            inputs.genotypes(given.folder),
        ),
    }
    print(f"\n{'':<28}{'seconds':>9}{'floor':>9}{'ratio':>8}")
    for name, (job, floor, *parameters) in jobs.items():
        if given.only in name:
            ours, least = (
                measure(f, parameters, given.runs, type_name).seconds for f in (job, floor)
            )
            print(f"{name:<28}{ours:>9.3f}{least:>9.3f}{ours / least:>8.1f}", flush=True)


def type_name(result):
    return type(result).__name__


if __name__ == "__main__":
    main()
