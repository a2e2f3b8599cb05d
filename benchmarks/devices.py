"""Each kernel and a chain of them on a device, beside the peers that can use it.

Every contestant starts from the host's memory and ends there. Labels join by corners, since
pyclesperanto 0.25 does so whichever connectivity it is given.
"""

import functools
import glob
import importlib.util
import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import arguments, compare, near

SHAPE, RADIUS = (20, 1024, 1024), 5
ON_MASKS = ("label", "distances")
WEIGHTS = np.random.default_rng(0).random((3, 3, 3)) / 27
WEIGHTS += np.flip(WEIGHTS)
TURN = np.array([[0.6, 0.8, 0, -50.3], [-0.64, 0.48, 0.6, 70.1], [0.48, -0.36, 0.8, 10.2]])
PEERS_JOBS = {
    "pyclesperanto": ("label", "zoom", "gaussian", "chain", "median", "correlate"),
    "cuCIM": ("label", "gaussian", "chain", "median", "distances"),
}
"""CuPy has all of them. pyclesperanto has no exact distances, and another rule for a border."""
EVERY_POINT = """
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL FP_CONTRACT OFF
__kernel void draw(__global const double *points, int count, double limit, __global uchar *out) {
    const size_t x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
    uchar found = 0;
    for (int n = 0; n < count; n++) {
        const double dz = z - points[n], dy = y - points[count + n], dx = x - points[2 * count + n];
        found |= dz * dz + dy * dy + dx * dx <= limit;
    }
    out[(z * get_global_size(1) + y) * get_global_size(0) + x] = found;
}
"""


def points_of(count):
    return np.random.default_rng(0).random((count, 3)) * SHAPE


def loaded(path, dtype):
    import slabwise as sw

    return sw.open(path).astype(dtype).compute()


def level_for(path):
    return float(np.percentile(loaded(path, "f4"), 80))


def with_slabwise(job, given, device):
    import slabwise as sw

    sw.options(device=device)
    if job == "balls":
        points = points_of(given)
        return lambda: sw.balls(points, SHAPE, RADIUS).compute()
    values = loaded(given, bool if job in ON_MASKS else "f4")
    level = level_for(given) if job == "chain" else None
    work = {
        "label": lambda: sw.label(values, 3),
        "zoom": lambda: sw.zoom(values, 2, order=1, mode="nearest", grid_mode=True),
        "gaussian": lambda: sw.gaussian_filter(values, 2, mode="nearest"),
        "chain": lambda: sw.label(sw.gaussian_filter(values, 2, mode="nearest") > level, 3),
        "median": lambda: sw.median_filter(values, 3, mode="nearest"),
        "correlate": lambda: sw.correlate(values, WEIGHTS, mode="nearest"),
        "affine": lambda: sw.affine_transform(values, TURN, order=1),
        "distances": lambda: sw.distance_transform_edt(values, dtype="f4"),
    }[job]
    return lambda: work().compute()


def with_every_point(job, count, device):
    import pyopencl as cl

    from slabwise.kernels.devices.choosing import device_named

    context, points = device_named(device).context, points_of(count).T.copy()
    queue, draw = cl.CommandQueue(context), cl.Program(context, EVERY_POINT).build().draw
    there = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, int(np.prod(SHAPE)))

    def run(count=count):
        table, out = (
            cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=points),
            np.empty(SHAPE, bool),
        )
        draw(queue, SHAPE[::-1], None, table, np.int32(count), np.float64(RADIUS**2), there)
        cl.enqueue_copy(queue, out, there)
        return out

    run(0)
    return run


def with_clesperanto(job, path, device):
    import pyopencl

    # It brings its own loader, which must be told of a driver that came with pyopencl.
    if drivers := glob.glob(f"{pyopencl.__path__[0]}/.libs/libpocl*.so"):
        folder = tempfile.TemporaryDirectory()
        Path(folder.name, "pocl.icd").write_text(drivers[0])
        os.environ.setdefault("OCL_ICD_VENDORS", folder.name)
    import pyclesperanto as cle

    from slabwise.kernels.devices.choosing import device_named

    cle.select_device(device_named(device).model.split(",")[0])
    values = loaded(path, "u1" if job in ON_MASKS else "f4")
    if job == "chain":
        level = level_for(path)

        def chain():
            mask = cle.greater_constant(cle.gaussian_blur(values, None, 2, 2, 2), None, level)
            return cle.pull(cle.connected_component_labeling(mask, connectivity="box"))

        return chain
    if job == "median":
        return lambda: cle.pull(cle.median(values, None, 1, 1, 1, "box"))
    if job == "correlate":
        return lambda: cle.pull(cle.convolve(values, WEIGHTS.astype("f4")))
    if job == "label":
        return lambda: cle.pull(cle.connected_component_labeling(values, connectivity="box"))
    if job == "zoom":
        return lambda: cle.pull(
            cle.scale(values, None, 2, 2, 2, centered=False, interpolate=True, resize=True)
        )
    return lambda: cle.pull(cle.gaussian_blur(values, None, 2, 2, 2))


def with_cupy(job, path, device, uses_cucim=False):
    import cupy
    from cupyx.scipy import ndimage

    from slabwise.kernels.devices.choosing import device_named

    cupy.cuda.Device(int(device_named(device).name.split(":")[1].split(",")[0])).use()
    values = loaded(path, bool if job in ON_MASKS else "f4")
    level = level_for(path) if job == "chain" else None
    work = {
        "label": lambda there: ndimage.label(there, cupy.ones((3, 3, 3)))[0],
        "zoom": lambda there: ndimage.zoom(there, 2, order=1, mode="nearest", grid_mode=True),
        "gaussian": lambda there: ndimage.gaussian_filter(there, 2, mode="nearest"),
        "chain": lambda there: work["label"](work["gaussian"](there) > level),
        "median": lambda there: ndimage.median_filter(there, 3, mode="nearest"),
        "correlate": lambda there: ndimage.correlate(there, cupy.array(WEIGHTS), mode="nearest"),
        "affine": lambda there: ndimage.affine_transform(there, cupy.array(TURN), order=1),
        "distances": lambda there: ndimage.distance_transform_edt(there, float64_distances=False),
    }
    if uses_cucim:
        from cucim.core.operations.morphology import distance_transform_edt
        from cucim.skimage import filters, measure

        work |= {
            "label": lambda there: measure.label(there, connectivity=3),
            "gaussian": lambda there: filters.gaussian(there, sigma=2, preserve_range=True),
            "median": lambda there: filters.median(there, cupy.ones((3, 3, 3), bool)),
            "distances": distance_transform_edt,
        }
    return lambda: work[job](cupy.asarray(values)).get()


def in_c_order(labels):
    """Peers number the same objects in their own ways."""
    flat = labels.reshape(-1)
    numbers, firsts = np.unique(flat[flat > 0], return_index=True)
    table = np.zeros(numbers[-1] + 1, "f4")
    table[numbers[np.argsort(firsts)]] = np.arange(1, len(numbers) + 1)
    return table[labels]


def foreground(labels):
    """Each plane's share of it, and the number of objects in millions.

    A float32 Gaussian puts a few voxels on the other side of the threshold.
    """
    return np.append((labels > 0).mean(axis=(1, 2)), labels.max() / 1e6).astype("f4")


def inside(values):
    return values[2:-2, 2:-2, 2:-2]


def main():
    from benchmarks import inputs

    given = arguments(__doc__, runs=3, device="opencl", only="")
    is_cuda = given.device.startswith("cuda")
    ours = {
        f"slabwise on {name}": functools.partial(with_slabwise, device=name)
        for name in (given.device, f"{given.device},float32", "cpu")
    }
    on_cuda = {"CuPy": with_cupy, "cuCIM": functools.partial(with_cupy, uses_cucim=True)}
    peer = on_cuda if is_cuda else {"pyclesperanto": with_clesperanto}
    peer = {
        name: functools.partial(function, device=given.device)
        for name, function in peer.items()
        if importlib.util.find_spec(name.lower())
    }
    for count in (16, 10_000) if given.only in ("", "balls") else ():
        slow = (
            functools.partial(with_every_point, device=given.device),
            1 if count > 99 else given.runs,
        )
        contestants = ours | ({} if is_cuda else {"Every point at every voxel": slow})
        compare(f"Balls round {count:,} points", contestants, ("balls", count), given.runs)
    volume, mask = inputs.volume(given.folder), os.path.join(given.folder, "device-mask.npy")
    values = loaded(volume, "f4")
    np.save(mask, values > np.percentile(values, 80))
    for job, path, tolerance, pick in (
        ("label", mask, 0, in_c_order),
        ("zoom", volume, 0.1, inside),
        ("gaussian", volume, 0.1, inside),
        ("chain", volume, 0.001, foreground),
        ("median", volume, 0, inside),
        ("correlate", volume, 0.1, inside),
        ("affine", volume, 0.1, inside),
        ("distances", mask, 0.001, inside),
    ):
        if given.only in ("", job):
            check = near(given.folder, tolerance, pick)
            able = {name: own for name, own in peer.items() if job in PEERS_JOBS.get(name, [job])}
            compare(f"{job.title()}, 256³ voxels", ours | able, (job, path), given.runs, check)


if __name__ == "__main__":
    main()
