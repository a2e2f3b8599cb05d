"""Zoom, resample and build a pyramid, beside the tools that people use for each."""

import functools
import os
import shutil
import sys
import warnings

import numpy as np

from benchmarks.harness import CORES, arguments, compare, near, open_with_tensorstore
from benchmarks.save import ALLOWANCE_BYTES

SPACING = (2.0, 0.8, 0.8)
TURN_DEGREES = (10, 5, 20)


def load(path):
    return open_with_tensorstore(path).read().result()


def with_slabwise(path, order):
    import slabwise as sw

    values = load(path)
    return lambda: sw.zoom(values, 2, order=order).compute()


def with_scipy(path, order):
    from scipy import ndimage

    values = load(path)
    return lambda: ndimage.zoom(values, 2, order=order, mode="mirror")


def with_torch(path, order):
    """It is given float32 and may return it, which spares it two conversions."""
    import torch

    values = torch.from_numpy(load(path).astype("f4"))[None, None]
    settings = {"scale_factor": 2, "mode": "trilinear", "align_corners": True}
    return lambda: torch.nn.functional.interpolate(values, **settings)[0, 0].numpy()


def saved_with_slabwise(path, target, order, memory=None):
    import slabwise as sw

    sw.options(memory=memory, progress=False)

    def job():
        sw.zoom(sw.open(path), 2, order=order).save(target)
        return target

    return job


def saved_with_dask(path, target, order):
    import dask.array as da
    import zarr
    from dask_image.ndinterp import affine_transform

    warnings.simplefilter("ignore")

    def job():
        source = da.from_zarr(path, chunks=128)
        shape = tuple(2 * n for n in source.shape)
        steps = np.diag([(n - 1) / (m - 1) for n, m in zip(source.shape, shape)])
        settings = {"output_shape": shape, "output_chunks": (128,) * 3, "prefilter": order > 1}
        zoomed = affine_transform(source, steps, order=order, **settings)
        codec = zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")
        layout = {"chunks": zoomed.chunksize, "compressors": codec}
        zoomed.store(zarr.create_array(target, shape=shape, dtype="u2", **layout), lock=False)
        return target

    return job


def grids(path, is_oblique):
    """The scan, and the grid to resample it to, about the same centre."""
    from scipy.spatial.transform import Rotation

    import slabwise as sw

    scan = sw.asarray(load(path), spacing=SPACING).with_meta(affine=np.diag([*SPACING, 1]))
    like = sw.resample(scan, spacing=1)
    if is_oblique:
        turn, centre = np.eye(4), (like.affine @ [*np.subtract(like.shape, 1) / 2, 1])[:3]
        turn[:3, :3] = Rotation.from_euler("xyz", TURN_DEGREES, degrees=True).as_matrix()
        turn[:3, 3] = centre - turn[:3, :3] @ centre
        like = like.with_meta(affine=turn @ like.affine)
    return scan, like


def resampled_with_slabwise(path, is_oblique):
    import slabwise as sw

    scan, like = grids(path, is_oblique)
    return lambda: sw.resample(scan, like=like).compute()


def resampled_with_itk(path, is_oblique):
    """ITK's x is our last axis. It truncates to integers, so it may be 1 below us."""
    import SimpleITK

    scan, like = grids(path, is_oblique)
    image = SimpleITK.GetImageFromArray(scan.compute())
    image.SetSpacing(SPACING[::-1])
    grid = {
        "size": like.shape[::-1],
        "outputOrigin": like.affine[2::-1, 3].tolist(),
        "outputSpacing": (1, 1, 1),
        "outputDirection": like.affine[2::-1, 2::-1].ravel().tolist(),
    }

    def job():
        job.image = SimpleITK.Resample(image, **grid)
        return SimpleITK.GetArrayViewFromImage(job.image)

    return job


def pyramid_with_slabwise(path, target):
    import slabwise as sw

    def job():
        sw.open(path, axes="zyx").save(target, levels=4)
        return target

    return job


def pyramid_with_ngff_zarr(path, target):
    """Bin shrinking is its fastest method, and takes the same means."""
    import dask.array as da
    import ngff_zarr

    def job():
        image = ngff_zarr.to_ngff_image(da.from_zarr(path, chunks=128), dims=list("zyx"))
        method = ngff_zarr.Methods.DASK_BIN_SHRINK
        levels = ngff_zarr.to_multiscales(image, [2, 4, 8], method, chunks=128, cache=False)
        ngff_zarr.to_ngff_zarr(target, levels, version="0.5")
        return target

    return job


def pyramid_with_ome_zarr(path, target):
    import dask.array as da
    import zarr
    from ome_zarr.writer import write_image

    warnings.simplefilter("ignore")

    def job():
        codec = zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")
        factors = [dict.fromkeys("zyx", f) for f in (2, 4, 8)]
        settings = {"axes": "zyx", "scale_factors": factors, "method": "local_mean"}
        options = {"chunks": (128,) * 3, "compressors": codec}
        group = zarr.create_group(target)
        write_image(da.from_zarr(path, chunks=128), group, storage_options=options, **settings)
        return target

    return job


def first_levels(target):
    """The first level's first planes, and the second level."""
    import zarr

    group = zarr.open_group(target, mode="r")
    first, second, *rest = (d["path"] for d in group.attrs["ome"]["multiscales"][0]["datasets"])
    assert len(rest) == 2
    return np.concatenate([group[first][:64].ravel(), group[second][...].ravel()])


def inner(result):
    """Tools differ in what they make of the outermost voxels, and of what lies outside."""
    values = load(result) if isinstance(result, str) else result
    return values[tuple(slice(n // 3, 2 * n // 3) for n in values.shape)]


def middle_planes(target):
    return open_with_tensorstore(target)[2000:2002].read().result()


def expected_middle_planes(path):
    from scipy import ndimage

    source = open_with_tensorstore(path)
    steps = [(n - 1) / (2 * n - 1) for n in source.shape]
    settings = {"output_shape": (2, 512, 512), "mode": "mirror", "output": float}
    block = source[960:1040].read().result()
    return ndimage.affine_transform(block, steps, (2000 * steps[0] - 960, 0, 0), **settings)


def main():
    from benchmarks import inputs

    given = arguments(__doc__, runs=5, scale=10, memory="256MB")
    folder, path = given.folder, inputs.volume(given.folder)
    target = os.path.abspath(os.path.join(folder, "saved.zarr"))
    image = os.path.abspath(os.path.join(folder, "saved.ome.zarr"))
    for leftover in (target, image):
        shutil.rmtree(leftover, ignore_errors=True)
    print(f"PyTorch, ITK and Dask use all {CORES} cores; SciPy can use one.")
    for order in (1, 3):
        peers = {"PyTorch, float32": with_torch} if order == 1 else {}
        contestants = {"slabwise": with_slabwise, **peers, "SciPy": (with_scipy, 1)}
        # Ties may round either way, and PyTorch does not round.
        check = near(folder, 1 if order == 1 else 0.5, share=1e-5)
        compare(
            f"Zooming by 2 in memory, order {order}", contestants, (path, order), given.runs, check
        )
    for order in (1, 3):
        contestants = {"slabwise": saved_with_slabwise, "dask-image": (saved_with_dask, 1)}
        check = near(folder, 1, inner)
        compare(
            f"The same from Zarr to Zarr, order {order}",
            contestants,
            (path, target, order),
            3,
            check,
        )
    for name, is_oblique in [("1 mm", False), ("a turned grid", True)]:
        contestants = {"slabwise": resampled_with_slabwise, "SimpleITK": resampled_with_itk}
        compare(
            f"Resampling to {name}",
            contestants,
            (path, is_oblique),
            given.runs,
            near(folder, 1, inner),
        )
    contestants = {
        "slabwise": pyramid_with_slabwise,
        "ngff-zarr": pyramid_with_ngff_zarr,
        "ome-zarr-py": pyramid_with_ome_zarr,
    }
    large = inputs.volume(folder, given.scale)
    compare(
        "A pyramid of four levels", contestants, (large, image), 3, near(folder, 1, first_levels)
    )

    name, bounded = (
        f"slabwise, memory={given.memory}",
        functools.partial(saved_with_slabwise, memory=given.memory),
    )
    check = near(folder, 0.5001, middle_planes, expected=expected_middle_planes(large))
    (result,) = compare(
        f"Cubic, Zarr to Zarr, scale {given.scale}", {name: bounded}, (large, target, 3), 1, check
    )
    import slabwise as sw

    with sw.options(memory=given.memory) as now:
        if result.peak_bytes > now.memory + ALLOWANCE_BYTES:
            sys.exit("slabwise exceeded its budget")


if __name__ == "__main__":
    main()
