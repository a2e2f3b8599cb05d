"""Draw balls, label and measure, beside NumPy, SciPy, cc3d and tilewise-ccl."""

import functools
import os
import shutil
import sys

import numpy as np

from benchmarks.harness import CORES, arguments, compare, digest, open_with_tensorstore
from benchmarks.save import ALLOWANCE_BYTES
from benchmarks.zoom import load

SHAPE, RADIUS = (20, 1024, 1024), 5


def points(count):
    import pandas as pd

    places = np.random.default_rng(0).uniform(0, SHAPE, (count, 3))
    return pd.DataFrame(places, columns=list("zyx")).assign(ID=range(count), Frame=0)


def balls_with_slabwise(count):
    import slabwise as sw

    table = points(count)
    return lambda: sw.label(sw.balls(table, SHAPE, RADIUS)).compute()


def balls_on_the_whole_grid(count):
    """The obvious code: every voxel's distance from every point."""
    from scipy import ndimage

    table = points(count)

    def job():
        voxels, mask = np.moveaxis(np.indices(SHAPE), 0, -1), np.zeros(SHAPE, bool)
        for point in table[list("zyx")].to_numpy():
            mask |= ((voxels - point) ** 2).sum(axis=-1) <= RADIUS**2
        return ndimage.label(mask)[0]

    return job


def balls_in_boxes(count):
    import cc3d

    table = points(count)

    def job():
        mask, centres = np.zeros(SHAPE, bool), table[list("zyx")].to_numpy()
        lows = np.maximum(np.ceil(centres - RADIUS), 0).astype(int).tolist()
        stops = np.minimum(centres + RADIUS + 1, SHAPE).astype(int).tolist()
        for centre, low, stop in zip(centres.tolist(), lows, stops):
            z, y, x = ((np.arange(a, b) - c) ** 2 for a, b, c in zip(low, stop, centre))
            mask[tuple(map(slice, low, stop))] |= z[:, None, None] + y[:, None] + x <= RADIUS**2
        return cc3d.connected_components(mask, connectivity=6, out_dtype=np.uint32).view("i4")

    return job


def values_of(name):
    if name == "noise":
        return np.random.default_rng(0).integers(0, 2, (512,) * 3, "u1")
    return np.full((512,) * 3, 0, "u1") if name == "nothing" else load(name)


def with_slabwise(name):
    import slabwise as sw

    values = values_of(name)
    return lambda: sw.label(values).compute()


def with_scipy(name):
    from scipy import ndimage

    values = values_of(name)
    return lambda: ndimage.label(values)[0]


def with_cc3d(name):
    import cc3d

    values, settings = values_of(name), {"connectivity": 6, "out_dtype": np.uint32}
    return lambda: cc3d.connected_components(values, binary_image=True, **settings).view("i4")


def saved_with_slabwise(source, target):
    import slabwise as sw

    def job():
        sw.label(sw.open(source)).save(target)
        return target

    return job


def saved_with_tilewise(source, target):
    import tilewise_ccl
    import zarr

    def job():
        settings = {"connectivity": 1, "max_threads": CORES, "labeler": "cc3d"}
        labels = tilewise_ccl.label_array(zarr.open_array(source, mode="r"), (256,) * 3, **settings)
        codec = zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")
        layout = {"chunks": (128,) * 3, "compressors": codec, "dtype": "i4"}
        labels.store(zarr.create_array(target, shape=labels.shape, **layout), lock=False)
        return target

    return job


def digest_of_objects(path):
    """With the objects numbered in C order, which tilewise-ccl does not promise."""
    labels = load(path)
    numbers, firsts = np.unique(labels.reshape(-1), return_index=True)
    table = np.zeros(numbers[-1] + 1, "i4")
    table[numbers[1:][np.argsort(firsts[1:])]] = np.arange(1, len(numbers))
    return digest(table[labels])


def all_steps(memory, source, target):
    import slabwise as sw

    sw.options(memory=memory, progress=False, scratch=os.path.dirname(target))

    def job():
        table = sw.measure(sw.label(sw.open(source)).save(target))
        shutil.rmtree(target)
        print(f"  {len(table):,} objects")
        return np.array([table["area"].sum(), table["label"].max() - len(table)])

    return job


def main():
    import slabwise as sw
    from benchmarks import inputs

    given = arguments(__doc__, scale=10, memory="256MB")
    for count, slow in [
        (16, {"NumPy on the whole grid, SciPy": (balls_on_the_whole_grid, 1)}),
        (10_000, {}),
    ]:
        contestants = {
            "slabwise": balls_with_slabwise,
            "NumPy in boxes, cc3d": balls_in_boxes,
            **slow,
        }
        compare(f"Balls and labels for {count:,} points", contestants, (count,), given.runs)
    mask, target = (
        inputs.mask(given.folder),
        os.path.abspath(os.path.join(given.folder, "saved.zarr")),
    )
    contestants = {"slabwise": with_slabwise, "cc3d": with_cc3d, "SciPy": (with_scipy, 2)}
    for title, name in [("the mask", mask), ("noise", "noise"), ("zeros", "nothing")]:
        compare(f"Labelling {title} in memory", contestants, (name,), given.runs)
    shutil.rmtree(target, ignore_errors=True)
    contestants = {"slabwise": saved_with_slabwise, "tilewise-ccl": saved_with_tilewise}
    compare(
        "Labelling the mask from Zarr to Zarr",
        contestants,
        (mask, target),
        3,
        check=digest_of_objects,
    )

    large = inputs.mask(given.folder, given.scale)
    expected = digest(
        np.array([given.scale * open_with_tensorstore(mask).read().result().sum(), 0.0])
    )
    contestants = {f"slabwise, memory={given.memory}": functools.partial(all_steps, given.memory)}
    (result,) = compare(
        f"Labelling, saving and measuring, scale {given.scale}",
        contestants,
        (large, target),
        1,
        expected,
    )
    with sw.options(memory=given.memory) as now:
        if result.peak_bytes > now.memory + ALLOWANCE_BYTES:
            sys.exit("slabwise exceeded its budget")


if __name__ == "__main__":
    main()
