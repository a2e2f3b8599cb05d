"""Convert a folder of TIFFs to Zarr, save Zarr as gzip HDF5, and read .nii.gz into memory."""

import functools
import os
import shutil
import warnings
from pathlib import Path

from benchmarks.harness import arguments, compare, digest
from benchmarks.save import empty_target


def convert_with_slabwise(source, target):
    import slabwise as sw

    def job():
        sw.open(source).save(target)
        return target

    return job


def convert_with_dask(metadata, source, target):
    """With `metadata`, into our layout. Without, a chunk per file, which needs no rechunking."""
    import dask_image.imread
    import zarr

    warnings.simplefilter("ignore", FutureWarning)

    def job():
        planes = dask_image.imread.imread(f"{source}/*.tif")
        if metadata:
            shards = empty_target(target, metadata)
            planes.rechunk(shards).store(zarr.open_array(target, mode="r+"), lock=False)
        else:
            codec = zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")
            layout = {"chunks": planes.chunksize, "compressors": codec}
            stored = zarr.create_array(target, shape=planes.shape, dtype=planes.dtype, **layout)
            planes.store(stored, lock=False)
        return target

    return job


def hdf5_with_dask(source, target):
    """With slabwise's settings: shuffled, gzip level 1, and chunks of about 512 KiB."""
    import dask.array as da
    import h5py  # noqa: F401
    import zarr  # noqa: F401

    def job():
        settings = {"compression": "gzip", "compression_opts": 1, "shuffle": True}
        movie = da.from_zarr(source, chunks=(1, 55, 500, 500))
        da.to_hdf5(target, "/data", movie, chunks=(1, 1, 500, 500), **settings)
        return target

    return job


def load_with_slabwise(path):
    import nibabel  # noqa: F401

    import slabwise as sw

    return lambda: sw.open(path).compute()


def load_with_nibabel(path):
    import nibabel
    import numpy as np

    return lambda: np.asarray(nibabel.load(path).dataobj)


def main():
    import slabwise as sw
    from benchmarks import inputs

    given = arguments(__doc__, runs=3, scale=1)
    folder, target = (
        inputs.tiffs(given.folder, given.scale),
        os.path.join(given.folder, "saved.zarr"),
    )
    shutil.rmtree(target, ignore_errors=True)
    sw.open(folder).save(target)
    metadata = Path(target, "zarr.json").read_text()
    shutil.rmtree(target)
    contestants = {
        "slabwise": convert_with_slabwise,
        "dask-image, same layout": functools.partial(convert_with_dask, metadata),
        "dask-image, a chunk per file": functools.partial(convert_with_dask, None),
    }
    expected = digest(inputs.planes(given.folder, given.scale))
    compare("A folder of TIFFs to Zarr", contestants, (folder, target), given.runs, expected)

    movie, target = inputs.movie(given.folder, given.scale), os.path.join(given.folder, "saved.h5")
    Path(target).unlink(missing_ok=True)
    contestants = {"slabwise": convert_with_slabwise, "dask.array.to_hdf5": hdf5_with_dask}
    compare("Zarr to gzip HDF5", contestants, (movie, target), given.runs, digest(movie))

    contestants = {"slabwise": load_with_slabwise, "nibabel": load_with_nibabel}
    for name, make in [("A head scan", inputs.head), ("A CT-sized scan", inputs.body)]:
        path = make(given.folder, given.scale)
        compare(f"{name}, from .nii.gz into memory", contestants, (path,), 3 * given.runs)


if __name__ == "__main__":
    main()
