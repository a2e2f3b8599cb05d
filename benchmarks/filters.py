"""A Gaussian, medians, a correlation, a pipeline from TIFFs to labels, and inference."""

import functools
import os
import shutil

import numpy as np

from benchmarks.harness import arguments, compare, near

SIGMA, BACKGROUND, MIN_SIZE = 2, (15, 31, 31), 200
WINDOW = (64, 64, 64)
WEIGHTS = np.random.default_rng(0).random((5, 5, 5))


def loaded(path):
    import zarr

    return zarr.open_array(path, mode="r")[...].astype("f4")


def smooth_with_slabwise(path):
    import slabwise as sw

    values = loaded(path)
    return lambda: sw.gaussian_filter(values, SIGMA).compute()


def smooth_with_scipy(path):
    from scipy import ndimage

    values = loaded(path)
    return lambda: ndimage.gaussian_filter(values, SIGMA)


def smooth_with_dask(path, chunks):
    import dask.array as da
    from dask_image import ndfilters

    values = da.from_array(loaded(path), chunks, name=False)
    return lambda: ndfilters.gaussian_filter(values, SIGMA).compute()


def read(path, key):
    import zarr

    return zarr.open_array(path, mode="r")[key].astype(np.uint16).view(np.uint16)


def median_with_slabwise(path, key, size):
    import slabwise as sw

    values = read(path, key)
    return lambda: sw.median_filter(values, size, mode="mirror").compute()


def median_with_scipy(path, key, size):
    from scipy import ndimage

    values = read(path, key)
    return lambda: ndimage.median_filter(values, size, mode="mirror")


def median_with_diplib(path, key, size):
    """It uses all cores, and lists the axes from the last to the first."""
    import diplib

    image, kernel = read(path, key), diplib.Kernel(list(size[::-1]), "rectangular")
    image = diplib.Image(image, None)
    return lambda: np.asarray(diplib.MedianFilter(image, kernel, ["mirror"]))


def correlate_with_slabwise(path):
    import slabwise as sw

    values = loaded(path)
    return lambda: sw.correlate(values, WEIGHTS).compute()


def correlate_with_scipy(path):
    from scipy import ndimage

    values = loaded(path)
    return lambda: ndimage.correlate(values, WEIGHTS)


def pipeline_with_slabwise(folder, target, memory=None):
    """The steps of the tutorial."""
    import slabwise as sw

    def job():
        with sw.options(memory=memory):
            movie = sw.open(f"{folder}/*.tif", axes="tzyx")
            clean = sw.white_tophat(sw.gaussian_filter(movie, 1), BACKGROUND).persist()
            labels = sw.label(clean > sw.threshold_otsu(clean, per="t"))
            labels = sw.keep_labels(labels, min_size=MIN_SIZE).save(target, zarr_format=2)
            sw.measure(labels, clean, properties=("area", "intensity_mean"))
        return target

    return job


def pipeline_with_dask(folder, target):
    """A frame is a chunk, the cleaned movie is stored once, and sizes come from `bincount`.

    `ndmeasure.area` and `mean` make a task for each label and chunk, and take far longer.
    """
    import dask
    import dask.array as da
    import tifffile
    from dask_image import ndfilters, ndmeasure
    from scipy import ndimage
    from skimage.filters import threshold_otsu

    def job():
        paths = sorted(os.path.join(folder, name) for name in os.listdir(folder))
        with tifffile.TiffFile(paths[0]) as first:
            like = first.series[0].shape, first.series[0].dtype
        movie = da.stack([da.from_delayed(dask.delayed(tifffile.imread)(p), *like) for p in paths])
        smooth, size = ndfilters.gaussian_filter(movie, (0, 1, 1, 1)), (1, *BACKGROUND)
        opened = ndfilters.maximum_filter(ndfilters.minimum_filter(smooth, size), size)
        (smooth - opened).to_zarr(scratch := f"{target}.clean", zarr_format=2)
        clean = da.from_zarr(scratch)
        mask = clean.map_blocks(lambda frame: frame > threshold_otsu(frame), dtype=bool)
        structure = np.zeros((3,) * 4, bool)
        structure[1] = ndimage.generate_binary_structure(3, 1)
        labels, count = ndmeasure.label(mask, structure)
        labels, count = dask.persist(labels, count)
        count_up = functools.partial(dask.delayed(bincount), length=int(count) + 1)
        blocks = list(zip(labels.to_delayed().flat, clean.to_delayed().flat))
        sizes, _ = sum(count_up(*pair) for pair in blocks).compute()
        kept = np.where(sizes >= MIN_SIZE, np.arange(len(sizes)), 0).astype("i4")
        labels.map_blocks(kept.take, dtype="i4").to_zarr(target, zarr_format=2)
        shutil.rmtree(scratch)
        return target

    return job


def bincount(labels, image, length):
    flat = labels.ravel()
    return np.array([np.bincount(flat, None, length), np.bincount(flat, image.ravel(), length)])


def network():
    import torch

    torch.manual_seed(0)
    layers = [torch.nn.Conv3d(a, b, 3, padding=1) for a, b in ((1, 8), (8, 8), (8, 2))]
    return torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1], torch.nn.ReLU(), layers[2])


def predict_with_slabwise(path):
    import slabwise as sw

    values, model = loaded(path) / 1000, network().eval()
    return lambda: sw.predict(values, model, WINDOW, batch_size=2).compute()


def predict_with_monai(path):
    import torch
    from monai.inferers import sliding_window_inference

    values, model = torch.from_numpy(loaded(path) / 1000)[None, None], network().eval()

    def job():
        with torch.no_grad():
            return sliding_window_inference(values, WINDOW, 2, model, mode="gaussian")[0].numpy()

    return job


def main():
    from benchmarks import inputs

    given = arguments(__doc__, runs=3, only="")
    if given.only in ("", "gaussian"):
        contestants = {"slabwise": smooth_with_slabwise, "SciPy": smooth_with_scipy}
        for chunks in (64, 256, 256), (256, 256, 256):
            contestants[f"dask-image, {chunks}"] = functools.partial(
                smooth_with_dask, chunks=chunks
            )
        compare("Gaussian, in memory", contestants, (inputs.volume(given.folder, 4),), given.runs)
    if given.only in ("", "median"):
        contestants = {"slabwise": median_with_slabwise, "SciPy": (median_with_scipy, 1)}
        contestants["DIPlib"] = median_with_diplib
        cube = inputs.volume(given.folder), ..., (3, 3, 3)
        compare("Median of 3x3x3", contestants, cube, given.runs)
        square = inputs.movie(given.folder), np.s_[0, :2], (1, 15, 15)
        compare("Median of 15x15, on two planes", contestants, square, given.runs)
    if given.only in ("", "correlate"):
        contestants = {"slabwise": correlate_with_slabwise, "SciPy": correlate_with_scipy}
        compare("Correlation with 5x5x5", contestants, (inputs.volume(given.folder),), given.runs)
    if given.only in ("", "pipeline"):
        contestants = {
            "slabwise": pipeline_with_slabwise,
            "slabwise, 256 MB": functools.partial(pipeline_with_slabwise, memory="256MB"),
            "dask-image": (pipeline_with_dask, 1),
        }
        paths = inputs.frames(given.folder), os.path.join(given.folder, "labels.zarr")
        compare("From TIFFs to labels", contestants, paths, given.runs)
    if given.only in ("", "predict"):
        contestants = {"slabwise": predict_with_slabwise, "MONAI": predict_with_monai}
        path, check = inputs.volume(given.folder), near(given.folder, 1e-5)
        compare("Sliding-window inference", contestants, (path,), given.runs, check)


if __name__ == "__main__":
    main()
