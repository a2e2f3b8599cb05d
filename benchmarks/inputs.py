"""The benchmarks' inputs. They are seeded, and never written with slabwise."""

import functools
from pathlib import Path

import nibabel
import numcodecs
import numpy as np
import tifffile
import zarr
from scipy import ndimage

FRAME = (220, 1000, 1000)
WRITTEN_VARIANTS = 2_500_000


def _made_once(make, suffix=".zarr"):
    """`make(path, scale)` becomes a function of a folder and a scale that returns the path."""

    @functools.wraps(make)
    def locate(folder, scale=1):
        path = Path(folder, f"{make.__name__}-x{scale}{suffix}").resolve()
        if not path.exists():
            print(f"making {path.name} ...", flush=True)
            draft = path.with_name(f"draft-{path.name}")
            make(draft, scale)
            draft.rename(path)
        return str(path)

    return locate


def _empty(path, shape, chunks, dtype="u2", codec=("lz4", 5, 1)):
    layout = {"chunks": chunks, "compressors": numcodecs.Blosc(*codec), "zarr_format": 2}
    return zarr.create_array(path, shape=shape, dtype=dtype, fill_value=0, overwrite=True, **layout)


def tissue(shape, seed):
    """What a 12-bit camera sees of fluorescent tissue: soft blobs, a dim floor and shot noise."""
    rng = np.random.default_rng(seed)
    cells = rng.standard_normal([n // 16 + 2 for n in shape]).astype("f4")
    blobs = ndimage.uniform_filter(cells[np.ix_(*(np.arange(n) // 16 for n in shape))], 13)
    photons = 100 + 2500 * np.maximum(blobs - 0.6, 0)
    photons += rng.standard_normal(shape, dtype="f4") * np.sqrt(photons)
    return photons.clip(0, 4095).astype("u2")


@_made_once
def movie(path, scale):
    """0.88 GB per unit of scale, in chunks that suit no way of reading it."""
    stored = _empty(path, (2 * scale, *FRAME), (1, 55, 50, 100))
    for seed in (0, 1):
        frame = tissue(FRAME, seed)
        for repeat in range(scale):
            stored[2 * repeat + seed] = np.roll(frame, 37 * repeat, axis=2)


@_made_once
def genotypes(path, scale):
    """20 million variants of 200 samples, of which 2.5 million per unit of scale are written.

    A mask over the variants and 100 sample indices lie beside it.
    """
    rng = np.random.default_rng(4)
    stored = _empty(path, (20_000_000, 200, 2), (10_000, 100, 2), "i1", ("zstd", 1, 2))
    for start in range(0, min(WRITTEN_VARIANTS * scale, stored.shape[0]), 100_000):
        stored[start : start + 100_000] = rng.integers(-1, 4, (100_000, 200, 2), dtype="i1")
    beside = path.with_name(path.name.removeprefix("draft-"))
    np.save(beside.with_suffix(".mask.npy"), rng.random(stored.shape[0]) < 0.5)
    np.save(beside.with_suffix(".samples.npy"), np.sort(rng.choice(200, 100, replace=False)))


@_made_once
def planes(path, scale):
    """The movie's planes as one long recording, a chunk each, as a camera writes them."""
    source = zarr.open_array(movie(path.parent, scale), mode="r")
    depth = FRAME[0]
    stored = _empty(path, (source.shape[0] * depth, *FRAME[1:]), (1, *FRAME[1:]))
    for t in range(source.shape[0]):
        stored[t * depth : (t + 1) * depth] = source[t]


@functools.partial(_made_once, suffix="")
def tiffs(path, scale):
    """The same planes, as a folder of uncompressed TIFFs."""
    source = zarr.open_array(planes(path.parent, scale), mode="r")
    path.mkdir(exist_ok=True)
    for number in range(source.shape[0]):
        tifffile.imwrite(path / f"z{number:05}.tif", source[number])


@functools.partial(_made_once, suffix="")
def frames(path, scale):
    """A time-lapse of 0.4 GB per unit of scale, as a TIFF stack for each frame."""
    path.mkdir(exist_ok=True)
    for t in range(8 * scale):
        tifffile.imwrite(path / f"t{t:03}.tif", tissue((96, 512, 512), 20 + t))


@functools.partial(_made_once, suffix=".nii.gz")
def head(path, scale):
    nibabel.Nifti1Image(tissue((181, 217, 181), 10).astype("i2"), np.eye(4)).to_filename(path)


@functools.partial(_made_once, suffix=".nii.gz")
def body(path, scale):
    values = tissue((512, 512, 400 * scale), 11).astype("i2")
    nibabel.Nifti1Image(values, np.eye(4)).to_filename(path)


@functools.partial(_made_once, suffix="")
def subjects(path, scale):
    """Sixteen head-sized scans with label maps, per unit of scale."""
    path.mkdir(exist_ok=True)
    for number in range(16 * scale):
        image = tissue((181, 217, 181), 10 + number).astype("i2")
        label = (ndimage.uniform_filter(image, 3) > 900).astype("u1")
        for name, values in (("t1", image), ("seg", label)):
            nibabel.Nifti1Image(values, np.eye(4)).to_filename(path / f"{number:03}_{name}.nii.gz")


@_made_once
def volume(path, scale):
    shape = (256 * scale, 256, 256)
    _empty(path, shape, (64,) * 3)[...] = tissue(shape, 2)


@_made_once
def mask(path, scale):
    """A thresholded image: large blobs with speckled rims."""
    stored = _empty(path, (512 * scale, 512, 512), (128,) * 3, "u1")
    block = (tissue((512,) * 3, 3) > 160).astype("u1")
    for repeat in range(scale):
        stored[512 * repeat : 512 * (repeat + 1)] = np.roll(block, 37 * repeat, axis=2)


@functools.partial(_made_once, suffix="")
def tiles(path, scale):
    """100 tiles, cut from one image with overlaps of about a tenth.

    Each is named by its first voxel. They fuse to 8 slices, or 0.28 GB, per unit of scale.
    """
    rng, period = np.random.default_rng(0), tissue((32, 1024, 1024), 0)
    for cell in np.ndindex(10, 10):
        y, x = (414 * n + (n > 0) * rng.integers(-9, 10) for n in cell)
        tile = period[
            np.ix_(
                *(
                    np.arange(a, a + n) % m
                    for a, n, m in zip((0, y, x), (8 * scale, 460, 460), period.shape)
                )
            )
        ]
        _empty(path / f"{y:05}-{x:05}.zarr", tile.shape, (8, 230, 230))[...] = tile
