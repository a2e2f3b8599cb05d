"""Balls, labels, zoom and a Gaussian on a device, beside the peers that can use it.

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


def with_slabwise(job, given, device):
    import slabwise as sw

    sw.options(device=device)
    if job == "balls":
        points = points_of(given)
        return lambda: sw.balls(points, SHAPE, RADIUS).compute()
    values = loaded(given, bool if job == "label" else "f4")
    if job == "label":
        return lambda: sw.label(values, 3).compute()
    if job == "zoom":
        return lambda: sw.zoom(values, 2, order=1, mode="nearest", grid_mode=True).compute()
    return lambda: sw.gaussian_filter(values, 2, mode="nearest").compute()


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
    values = loaded(path, "u1" if job == "label" else "f4")
    if job == "label":
        return lambda: cle.pull(cle.connected_component_labeling(values, connectivity="box"))
    if job == "zoom":
        return lambda: cle.pull(
            cle.scale(values, None, 2, 2, 2, centered=False, interpolate=True, resize=True)
        )
    return lambda: cle.pull(cle.gaussian_blur(values, None, 2, 2, 2))


def with_cupy(job, path, device):
    import cupy
    from cupyx.scipy import ndimage

    from slabwise.kernels.devices.choosing import device_named

    cupy.cuda.Device(int(device_named(device).name.split(":")[1].split(",")[0])).use()
    values = loaded(path, bool if job == "label" else "f4")
    work = {
        "label": lambda there: ndimage.label(there, cupy.ones((3, 3, 3)))[0],
        "zoom": lambda there: ndimage.zoom(there, 2, order=1, mode="nearest", grid_mode=True),
        "gaussian": lambda there: ndimage.gaussian_filter(there, 2, mode="nearest"),
    }[job]
    return lambda: work(cupy.asarray(values)).get()


def in_c_order(labels):
    """Peers number the same objects in their own ways."""
    flat = labels.reshape(-1)
    numbers, firsts = np.unique(flat[flat > 0], return_index=True)
    table = np.zeros(numbers[-1] + 1, "f4")
    table[numbers[np.argsort(firsts)]] = np.arange(1, len(numbers) + 1)
    return table[labels]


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
    peer = {"CuPy": with_cupy} if is_cuda else {"pyclesperanto": with_clesperanto}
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
    ):
        if given.only in ("", job):
            check = near(given.folder, tolerance, pick)
            compare(f"{job.title()}, 256³ voxels", ours | peer, (job, path), given.runs, check)


if __name__ == "__main__":
    main()
