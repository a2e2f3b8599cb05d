"""Turn a volume, deskew a stack and fuse tiles, and fuse 8 GB within a small budget."""

import functools
import glob
import importlib.util
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness import CORES, arguments, compare, digest, measure, near
from benchmarks.save import ALLOWANCE_BYTES
from benchmarks.zoom import load

BUDGET_BYTES = 256_000_000
SCAN_SPACING, SCAN_DEGREES = (0.4, 0.104, 0.104), 30
FUSED_CHUNKS = (8, 512, 512)


def turned(path):
    from scipy.spatial.transform import Rotation

    values = load(path)[:256, :256, :256].astype("f4")
    turn, centre = Rotation.from_euler("zyx", [20, 30, 40], degrees=True).as_matrix(), [127.5] * 3
    return values, np.column_stack([turn, centre - turn @ centre])


def turn_with_slabwise(path, order):
    import slabwise as sw

    values, matrix = turned(path)
    return lambda: sw.affine_transform(values, matrix, order=order).compute()


def turn_with_scipy(path, order):
    from scipy import ndimage

    values, matrix = turned(path)
    return lambda: ndimage.affine_transform(values, matrix, order=order)


def turn_with_bioimage_cpp(path, order):
    """It has no threads of its own, but lets go of the GIL."""
    from bioimage_cpp.transformation import affine_transform

    values, matrix = turned(path)

    def job():
        out = np.empty_like(values)

        def slab(z):
            box = np.s_[z : z + 16, 0:256, 0:256]
            affine_transform(values, matrix, bounding_box=box, order=order, out=out[box])

        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(slab, range(0, 256, 16)))
        return out

    return job


def middle(result):
    """The libraries differ within a voxel of the source's border."""
    return result[64:192, 64:192, 64:192]


def deskewed(path, along="y"):
    import slabwise as sw

    return sw.deskew(
        sw.asarray(load(path)[0, :, :512], spacing=SCAN_SPACING), SCAN_DEGREES, along=along
    )


def deskew_with_slabwise(path, along):
    return deskewed(path, along).compute


def copy_of_deskewed(path, along):
    return deskewed(path, along).compute().copy


def deskew_with_scipy(path, along):
    from scipy import ndimage

    values, lazy = load(path)[0, :, :512], deskewed(path, along)
    sin, cos = np.sin(np.radians(SCAN_DEGREES)), np.cos(np.radians(SCAN_DEGREES))
    forward, axis = np.diag(SCAN_SPACING), "zyx".index(along)
    forward[[0, 0, axis, axis], [0, axis, 0, axis]] = (0, -0.104 * sin, 0.4, 0.104 * cos)
    matrix = np.linalg.solve(forward, np.column_stack([np.diag(lazy.spacing), lazy.origin]))
    return lambda: ndimage.affine_transform(values, matrix, output_shape=lazy.shape, order=1)


def inner(result):
    """Rounding decides whether SciPy takes a voxel on the border to be inside."""
    return result[1:-1:4]


def places_of(folder):
    """Each tile's path, and its first voxel, which its name states."""
    paths = sorted(glob.glob(f"{glob.escape(folder)}/*.zarr"))
    return {path: (0, *map(int, os.path.basename(path)[:-5].split("-"))) for path in paths}


def fuse_with_slabwise(folder, target, memory=None):
    import slabwise as sw

    sw.options(**({"memory": memory} if memory else {}))

    def job():
        tiles = [sw.open(path, origin=at) for path, at in places_of(folder).items()]
        sw.fuse(tiles).save(
            target, chunks=FUSED_CHUNKS, shards=False, compression="lz4", zarr_format=2
        )
        return target

    return job


def read_and_write_alone(folder, target):
    """Decodes every tile, and writes the result from memory."""
    import slabwise as sw

    places = places_of(folder)
    result = sw.fuse([sw.open(path, origin=at) for path, at in places.items()]).compute()

    def job():
        for path in places:
            sw.open(path).compute()
        sw.asarray(result).save(
            target, chunks=FUSED_CHUNKS, shards=False, compression="lz4", zarr_format=2
        )
        return target

    return job


def fuse_with_multiview_stitcher(folder, target):
    import numcodecs
    import zarr
    from multiview_stitcher import fusion
    from multiview_stitcher.spatial_image_utils import get_sim_from_array

    warnings.simplefilter("ignore")

    def in_threads(function, blocks):
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(function, blocks))

    def job():
        images = [
            get_sim_from_array(
                zarr.open(path),
                list("zyx"),
                translation=dict(zip("zyx", at)),
                transform_key="stage",
            )
            for path, at in places_of(folder).items()
        ]
        layout = {"zarr_format": 2, "compressor": numcodecs.Blosc("lz4", 5, 1)}
        fusion.fuse(
            images,
            transform_key="stage",
            output_chunksize=dict(zip("zyx", FUSED_CHUNKS)),
            output_zarr_url=target,
            zarr_options={"zarr_array_creation_kwargs": layout},
            batch_options={"batch_func": in_threads, "n_batch": 64},
        )
        return target

    return job


def middle_planes(path):
    """In the other planes, multiview-stitcher leaves a few voxels at the tiles' corners 0."""
    import zarr

    return np.squeeze(zarr.open(path)[..., 3:5, :, :])


def main():
    from benchmarks import inputs

    given = arguments(__doc__, runs=5, only="")
    movie, work = inputs.movie(given.folder), os.path.abspath(given.folder)
    if given.only in "turn":
        volume = inputs.volume(given.folder)
        contestants = {"slabwise": turn_with_slabwise, "SciPy": (turn_with_scipy, 2)}
        check = near(work, 1e-3, expected=turn_with_scipy(volume, 3)())
        compare("A cubic turn", contestants, (volume, 3), given.runs, check)
        contestants["bioimage-cpp"] = turn_with_bioimage_cpp
        compare("A linear turn", contestants, (volume, 1), given.runs, near(work, 1e-2, middle))
    for along in "yx" if given.only in "deskew" else "":
        contestants = {"slabwise": deskew_with_slabwise, "a copy of the result": copy_of_deskewed}
        contestants["SciPy"] = deskew_with_scipy, 1
        compare(
            f"Deskewing along {along}",
            contestants,
            (movie, along),
            given.runs,
            near(work, 1, inner),
        )
    if given.only in "fuse":
        contestants = {"slabwise": fuse_with_slabwise, "reading and writing": read_and_write_alone}
        if importlib.util.find_spec("multiview_stitcher"):
            contestants["multiview-stitcher"] = fuse_with_multiview_stitcher, 1
        parameters = inputs.tiles(given.folder), f"{work}/fused.zarr"
        compare("Fusing 100 tiles", contestants, parameters, 3, near(work, 1, middle_planes))
    if given.only in "saved":
        parameters = inputs.tiles(given.folder, 30), f"{work}/fused.zarr"
        result = measure(
            functools.partial(fuse_with_slabwise, memory=BUDGET_BYTES), parameters, 1, digest
        )
        print(
            f"\nFusing {result.digest.rpartition(' ')[0]}: {result.seconds:.1f} s, "
            f"{result.peak_bytes / 1e6:.0f} MB"
        )
        if result.peak_bytes > BUDGET_BYTES + ALLOWANCE_BYTES:
            sys.exit("slabwise exceeded its budget")


if __name__ == "__main__":
    main()
