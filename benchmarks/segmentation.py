"""The distance transform, the watershed and measuring, and the first two within a small budget."""

import functools
import os
import sys

import numpy as np

from benchmarks.harness import CORES, arguments, compare, measure, near
from benchmarks.save import ALLOWANCE_BYTES
from benchmarks.zoom import load

SAMPLING, SHAPE, BALLS, RADIUS = (2, 1, 1), (128, 512, 512), 4000, 9
PROPERTIES = [
    *("label", "area", "centroid", "bbox", "intensity_mean", "axis_major_length"),
    *("axis_minor_length", "inertia_tensor", "moments_central"),
]
BUDGET_BYTES = 256_000_000


def background(path):
    return load(path)[:256] == 0


def distances_with_slabwise(path):
    import slabwise as sw

    mask = background(path)
    return lambda: sw.distance_transform_edt(mask, SAMPLING, dtype="f4").compute()


def distances_with_scipy(path):
    from scipy import ndimage

    mask = background(path)
    return lambda: ndimage.distance_transform_edt(mask, SAMPLING).astype("f4")


def distances_with_edt(path):
    import edt

    mask = background(path)
    return lambda: edt.edt(mask, anisotropy=SAMPLING, parallel=CORES)


def make_balls(path):
    """Balls that touch, the depths in them as heights, and a marker in the middle of each."""
    import slabwise as sw

    centres = np.random.default_rng(0).integers(0, SHAPE, (BALLS, 3))
    mask, markers = sw.balls(centres, SHAPE, RADIUS).compute(), np.zeros(SHAPE, "i4")
    markers[tuple(centres.T)] = np.arange(1, BALLS + 1)
    heights = -sw.distance_transform_edt(mask, dtype="f4").compute()
    np.savez(path, heights=heights, markers=markers, mask=mask)


def flooding(watershed, path):
    heights, markers, mask = np.load(path).values()
    return lambda: np.asarray(watershed(heights, markers, mask=mask))


def basins_with_slabwise(path):
    import slabwise as sw

    return flooding(sw.watershed, path)


def basins_with_scikit_image(path):
    from skimage.segmentation import watershed

    return flooding(watershed, path)


def basins_with_bioimage_cpp(path):
    from bioimage_cpp.segmentation import watershed

    return flooding(watershed, path)


class MostlyEqual:
    """Each library settles tied heights in its own way, so a few voxels may have another label."""

    def __init__(self, path, expected):
        np.save(path, expected)
        self.path = path

    def __call__(self, result):
        expected = np.load(self.path)
        share = (result != expected).sum() / np.count_nonzero(expected)
        print(f"  ({share:.1%} of the next one's voxels differ from scikit-image's)", flush=True)
        return "mostly equal" if share < 0.1 and ((result > 0) == (expected > 0)).all() else ""


def many_objects():
    """100,000 of them, each with a few hundred voxels."""
    import slabwise as sw

    rng = np.random.default_rng(0)
    centres = np.argwhere(np.ones((10, 100, 100))) * 10 + rng.uniform(3, 7, (100_000, 3))
    labels = sw.balls(centres, (100, 1000, 1000), rng.uniform(2, 5, 100_000), ids=True).compute()
    return labels, rng.integers(0, 4000, labels.shape, "u2")


def table_with_slabwise():
    import slabwise as sw

    arrays = many_objects()
    return lambda: sw.measure(*arrays, properties=PROPERTIES).to_numpy()


def table_with_scikit_image():
    from skimage.measure import regionprops_table

    arrays = many_objects()
    return lambda: np.column_stack([*regionprops_table(*arrays, PROPERTIES).values()])


def compressed(table):
    """So that one tolerance serves small and large numbers."""
    return np.arcsinh(table)


def saving(name, path, target):
    import slabwise as sw

    sw.options(memory=BUDGET_BYTES)

    def job():
        mask = sw.open(path)
        if name == "split_touching":
            sw.split_touching(mask, 8).save(target)
        else:
            sw.distance_transform_edt(mask, dtype="f4").save(target)
        return target

    return job


def main():
    from benchmarks import inputs

    given = arguments(__doc__, runs=3, scale=10, only="")
    mask, work = inputs.mask(given.folder), os.path.abspath(given.folder)
    if given.only in "distances":
        contestants = {"slabwise": distances_with_slabwise, "edt": distances_with_edt}
        contestants["SciPy"] = distances_with_scipy, 1
        compare("Distances", contestants, (mask,), given.runs, near(work, 1e-4))
    if given.only in "watershed":
        make_balls(balls := f"{work}/balls.npz")
        check = MostlyEqual(f"{work}/expected.npy", basins_with_scikit_image(balls)())
        contestants = {"slabwise": basins_with_slabwise, "bioimage-cpp": basins_with_bioimage_cpp}
        contestants["scikit-image"] = basins_with_scikit_image, 1
        compare("A watershed", contestants, (balls,), given.runs, "mostly equal", check)
    if given.only in "measure":
        contestants = {
            "slabwise": table_with_slabwise,
            "scikit-image": (table_with_scikit_image, 1),
        }
        compare("Measuring", contestants, (), given.runs, near(work, 1e-3, compressed))
    for name in ("distance_transform_edt", "split_touching") if given.only in "saved" else ():
        for scale in (1, given.scale):
            parameters = inputs.mask(given.folder, scale), f"{work}/saved.zarr"
            result = measure(functools.partial(saving, name), parameters, 1, str)
            print(
                f"{name} at scale {scale}: {result.seconds:.1f} s, {result.peak_bytes / 1e6:.0f} MB"
            )
            if result.peak_bytes > BUDGET_BYTES + ALLOWANCE_BYTES:
                sys.exit("slabwise exceeded its budget")


if __name__ == "__main__":
    main()
