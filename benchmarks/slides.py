"""Score the tissue tiles of a JPEG slide, and write its pyramid, within a memory budget."""

import functools
import os
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np

from benchmarks.harness import CORES, arguments, compare, near
from benchmarks.save import ALLOWANCE_BYTES

TILE = 256
MASK_STEP = 32
TISSUE_SHARE = 0.2
BATCH = 16
LEVELS = 8


def tissue_mask(edge):
    """A thumbnail with a few large sections."""
    from scipy import ndimage

    seeds = np.random.default_rng(0).random((9, 9))
    field = ndimage.zoom(seeds, edge // MASK_STEP / 9, order=3)
    return field > np.quantile(field, 1 - TISSUE_SHARE)


def make_slide(folder, edge, stored):
    """As a scanner writes it, in tiles of `stored` pixels. They come from a stock of textures."""
    import imagecodecs
    import tifffile
    from scipy import ndimage

    path = os.path.join(folder, f"slide-{edge}-{stored}.tif")
    if os.path.exists(path):
        return path
    rng, mask = np.random.default_rng(1), tissue_mask(edge)

    def texture(is_tissue):
        grain = ndimage.gaussian_filter(rng.normal(0, 1, (stored, stored)), 2.5)[..., None]
        colour = (205, 140, 190) + grain * (330, 400, 200) if is_tissue else 243 + 8 * grain
        noisy = colour + rng.normal(0, 3 if is_tissue else 1, (stored, stored, 3))
        return imagecodecs.jpeg8_encode(noisy.clip(0, 255).astype("u1"), 80)

    stock = [[texture(is_tissue) for _ in range(61)] for is_tissue in (False, True)]
    places = (np.arange(0, edge, stored) + stored // 2).clip(max=edge - 1) // MASK_STEP
    kinds = mask[np.ix_(places, places)].ravel().tolist()
    tifffile.imwrite(
        f"{path}.part",
        (stock[kind][number % 61] for number, kind in enumerate(kinds)),
        shape=(edge, edge, 3),
        dtype="u1",
        tile=(stored, stored),
        compression="jpeg",
        photometric="ycbcr",
        subsampling=(2, 2),
        resolution=(4e4, 4e4),
        resolutionunit="CENTIMETER",
        metadata=None,
        bigtiff=True,
    )
    os.replace(f"{path}.part", path)
    return path


def score(batch):
    """So cheap that the reading is what is timed."""
    return batch[:, :, ::4, ::4].mean(axis=(1, 2, 3))


def scoring(path, edge, memory):
    import slabwise as sw

    sw.options(memory=memory, progress=False)
    mask = tissue_mask(edge)
    return lambda: sw.map_tiles(score, sw.open(path), TILE, mask=mask, batch_size=BATCH).compute()


@functools.cache
def _opened(path):
    import openslide

    return openslide.OpenSlide(path)


def _read_and_score(path, corners):
    batch = np.empty((len(corners), 3, TILE, TILE), "f4")
    for tile, (y, x) in zip(batch, corners):
        picture = _opened(path).read_region((x, y), 0, (TILE, TILE))
        tile[...] = np.asarray(picture)[..., :3].transpose(2, 0, 1)
    return score(batch)


def with_openslide(pool_type, path, edge, memory):
    import multiprocessing

    import openslide  # noqa: F401

    count, step, mask = edge // TILE, TILE // MASK_STEP, tissue_mask(edge)
    forks = {"mp_context": multiprocessing.get_context("fork")}

    def job():
        _opened.cache_clear()
        shares = mask[: count * step, : count * step].reshape(count, step, count, step).mean((1, 3))
        corners = (np.argwhere(shares >= 0.5) * TILE).tolist()
        batches = [corners[i : i + BATCH] for i in range(0, len(corners), BATCH)]
        result = np.zeros((count, count), "f4")
        with pool_type(CORES, **(forks if pool_type is ProcessPoolExecutor else {})) as pool:
            found = pool.map(functools.partial(_read_and_score, path), batches)
            result[shares >= 0.5] = np.concatenate(list(found))
        return result

    return job


def pyramid(path, target, quality, memory):
    import slabwise as sw

    sw.options(memory=memory, progress=False)

    def job():
        sw.open(path).save(target, levels=LEVELS, compression="jpeg", quality=quality)
        return target

    return job


def with_libvips(path, target, quality, memory):
    import pyvips

    pyvips.cache_set_max(0)
    layout = {"tile": True, "tile_width": 512, "tile_height": 512, "pyramid": True, "subifd": True}

    def job():
        image = pyvips.Image.tiffload(path, access="sequential")
        image.tiffsave(target, **layout, compression="jpeg", Q=quality, bigtiff=True)
        return target

    return job


def coarse_means(path):
    """Of blocks of the fifth level, in which the losses of JPEG cancel."""
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        values = tiff.pages.first.pages[3].asarray()
    count = len(values) // 16
    return values[: 16 * count, : 16 * count].reshape(count, 16, count, 16, 3).mean((1, 3))


def main():
    import slabwise as sw

    given = arguments(__doc__, runs=3, edge=40_000, memory="256MB")
    readers = {
        "slabwise": scoring,
        "OpenSlide, a pool of threads": functools.partial(with_openslide, ThreadPoolExecutor),
        "OpenSlide, a pool of processes": functools.partial(with_openslide, ProcessPoolExecutor),
    }
    ours = []
    for stored in 240, TILE:
        path = make_slide(given.folder, given.edge, stored)
        title = f"Scoring the tissue's tiles of {TILE}, from stored tiles of {stored}"
        parameters = path, given.edge, given.memory
        ours += compare(title, readers, parameters, given.runs, near(given.folder, 0.01))[:1]
    target = os.path.join(given.folder, "pyramid.ome.tif")
    for quality in 90, 80:
        title = f"Writing a pyramid of {LEVELS} levels at the quality {quality}"
        writers, check = (
            {"slabwise": pyramid, "libvips": with_libvips},
            near(given.folder, 3, coarse_means),
        )
        ours += compare(title, writers, (path, target, quality, given.memory), 1, check)[:1]
    with sw.options(memory=given.memory) as now:
        if max(result.peak_bytes for result in ours) > now.memory + ALLOWANCE_BYTES:
            sys.exit("slabwise exceeded its budget and the allowance")


if __name__ == "__main__":
    main()
