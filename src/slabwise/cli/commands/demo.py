"""`slabwise demo`: the jobs that slabwise is for, on small data that it makes itself."""

import os
import time
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

import slabwise as sw
from slabwise.cli import parameters as p
from slabwise.geometry.messages.text import counted, format_bytes, printable
from slabwise.storage.scratch.folders import ScratchFolder

_FILES = ("movie.zarr", "windowed.zarr", "zoomed.ome.zarr", "genotypes.zarr")
_CALLS = (200_000, 60, 2)
_SHAPE = (6, 40, 256, 256)
_SPACING = (30.0, 1.0, 0.4, 0.4)
_NUCLEI = 40


def demo(
    folder: Annotated[str, typer.Argument(help="Where to put the demo's files.")],
    memory: p.Memory = None,
    workers: p.Workers = None,
    progress: p.Progress = None,
) -> None:
    """Make small data, run slabwise's jobs on it, and check each result against NumPy or SciPy.

    Example: slabwise demo out
    """
    source, target, zoomed, calls = paths = [os.path.join(folder, name) for name in _FILES]
    for path in paths:
        if os.path.exists(path) and not _is_ours(path):
            raise FileExistsError(f"{path} exists and the demo did not make it; use another folder")
    with sw.options(memory=memory, workers=workers, progress=progress):
        values = _drifting_nuclei()
        _store_badly(values, source)
        _window(values, source, target)
        _zoom(values, source, zoomed)
        _label(values, source)
        _select(calls)
        _patches(values, source)
        _split(values, source, os.path.join(folder, "picture.png"))
    print(printable(f"Next, try: slabwise info {source}, or with napari: slabwise view {source}"))


def _mark(path: str) -> dict[str, str]:
    """The attributes of a demo file. They hold its name, since a user's copy inherits them too."""
    return {"made_by": "slabwise demo", "as": os.path.basename(path)}


def _is_ours(path: str) -> bool:
    try:
        return sw.open(path).attrs == _mark(path)
    except ValueError:
        return False


def _drifting_nuclei() -> NDArray[Any]:
    """Fluorescent nuclei that drift and bleach, seen by a 12-bit camera with shot noise."""
    rng = np.random.default_rng(0)
    positions = [np.arange(n, dtype="f4") * step for n, step in zip(_SHAPE[1:], _SPACING[1:])]
    centres = rng.uniform(0.1, 0.9, (_NUCLEI, 3)) * [axis[-1] for axis in positions]
    radii, brightness = rng.uniform(3, 5, _NUCLEI), rng.uniform(400, 1200, _NUCLEI)
    movie = np.empty(_SHAPE, np.uint16)
    for t in range(_SHAPE[0]):
        centres += rng.normal(0, 0.8, centres.shape)
        z, y, x = (
            np.exp(-(((axis - centre[:, None]) / radii[:, None]) ** 2))
            for axis, centre in zip(positions, centres.T)
        )
        light = 100 + 0.95**t * np.einsum("n,nz,ny,nx->zyx", brightness, z, y, x, optimize=True)
        movie[t] = np.minimum(rng.poisson(light), 4095)
    return movie


def _store_badly(values: NDArray[Any], path: str) -> None:
    movie = sw.asarray(values, axes="tzyx", spacing=_SPACING, units=("second", *["micrometer"] * 3))
    with sw.counters() as written:
        saved = movie.with_meta(attrs=_mark(path)).save(
            path, chunks=(1, 20, 16, 32), zarr_format=2, compression="lz4", overwrite=True
        )
    print(printable(f"1. Made a movie of {_NUCLEI} drifting nuclei: {path}"))
    print(
        f"   {saved.dtype} {saved.shape}, {format_bytes(saved.nbytes)}, cut by guesswork into "
        f"{counted(written.chunks_written, 'chunk')} of {saved.chunks}."
    )


def _window(values: NDArray[Any], source: str, target: str) -> None:
    started = time.perf_counter()
    movie: Any = sw.open(source)
    with sw.counters() as work:
        shown = (np.clip(movie, 0, 1000) / 1000 * 255).astype("uint8")
        saved = shown.with_meta(attrs=_mark(target)).save(target, overwrite=True)
    print(printable(f"2. Windowed it in {time.perf_counter() - started:.2f} s: {target}"))
    print('   (np.clip(movie, 0, 1000) / 1000 * 255).astype("uint8").save(...)')
    print(
        f"   Read {counted(work.chunks_read, 'chunk')} and wrote {work.chunks_written:,} of "
        f"{saved.chunks}, a layout chosen for scrolling through planes."
    )
    _check(sw.open(target), (np.clip(values, 0, 1000) / 1000 * 255).astype("uint8"))


def _zoom(values: NDArray[Any], source: str, target: str) -> None:
    from scipy import ndimage

    started = time.perf_counter()
    frame = sw.open(source)[0, 10:22].with_meta(attrs=_mark(target))
    saved = sw.zoom(frame, (2.5, 1.25, 1.25), dtype=float).save(target, overwrite=True)
    print(printable(f"3. Zoomed part of it in {time.perf_counter() - started:.2f} s: {target}"))
    print('   sw.zoom(frame, (2.5, 1.25, 1.25)).save("....ome.zarr")')
    print(f"   Cubic, from {frame.shape} to {saved.shape}, with a pyramid for viewing.")
    expected = ndimage.zoom(values[0, 10:22], (2.5, 1.25, 1.25), float, mode="mirror")
    if not np.allclose(saved, expected, 0, 1e-9 * np.ptp(values)):
        raise ValueError("the result differs from SciPy's; please report this")
    print(
        f"   Checked it: all {expected.size:,} values equal SciPy's, with no seam between chunks."
    )


def _label(values: NDArray[Any], source: str) -> None:
    from scipy import ndimage

    started = time.perf_counter()
    frame = sw.open(source)[0]
    table = sw.measure(labels := sw.label(frame > 400), frame)
    centres = table[[f"centroid-{axis}" for axis in range(3)]].to_numpy()
    markers = sw.balls(centres, like=frame, radius=2, spacing=frame.spacing, ids=table["label"])
    print(
        f"4. Labelled and measured {labels.count:,} objects in "
        f"{time.perf_counter() - started:.2f} s."
    )
    print("   table = sw.measure(sw.label(frame > 400), frame)")
    print(f"   A ball round each centroid covers {int(np.count_nonzero(markers)):,} voxels in all.")
    _check(labels, ndimage.label(values[0] > 400)[0], "SciPy")


def _select(path: str) -> None:
    rng = np.random.default_rng(1)
    frequencies = rng.beta(0.3, 2, _CALLS[0]).astype("f4")[:, None, None]
    values = (rng.random(_CALLS, "f4") < frequencies).astype("i1")
    passed, cohort = rng.random(_CALLS[0]) < 0.6, np.sort(rng.choice(_CALLS[1], 20, replace=False))
    calls = sw.asarray(values, axes=("variants", "samples", "ploidy")).with_meta(attrs=_mark(path))
    calls.save(path, chunks=(10_000, 30, 2), overwrite=True)
    started = time.perf_counter()
    with sw.counters() as work:
        page = sw.open(path)[passed][:, cohort][50_000:60_000].compute()
    print(printable(f"5. Paged through genotypes in {time.perf_counter() - started:.3f} s: {path}"))
    print("   calls[passed][:, cohort][50_000:60_000].compute()")
    print(f"   Read only the {counted(work.chunks_read, 'chunk')} that hold those rows.")
    _check(page, values[passed][:, cohort][50_000:60_000])


def _patches(values: NDArray[Any], source: str) -> None:
    started, size = time.perf_counter(), (16, 32, 32)
    subjects = [{"image": frame, "nuclei": frame > 400} for frame in sw.open(source)]
    folder = ScratchFolder()
    try:
        settings: Any = {"sampler": sw.LabelSampler("nuclei"), "cache": sw.Cache(folder.path)}
        patches = sw.Patches(subjects, size, per_subject=8, **settings)
        items = list(patches)
        with sw.counters() as work:
            items += list(patches)
    finally:
        folder.remove()
    print(f"6. Drew {len(items)} training patches in {time.perf_counter() - started:.2f} s.")
    print('   sw.Patches(subjects, (16, 32, 32), per_subject=8, sampler=sw.LabelSampler("nuclei"))')
    print(f"   The second epoch read {counted(work.chunks_read, 'chunk')} from the store.")
    places = [(i["subject"], *map(slice, i["corner"], i["corner"] + size)) for i in items]
    _check([item["image"][0] for item in items], np.array([values[place] for place in places]))


def _split(values: NDArray[Any], source: str, target: str) -> None:
    from scipy import ndimage

    started, frame = time.perf_counter(), sw.open(source)[0]
    mask = sw.gaussian_filter(frame, (0.4, 1, 1)) > 400
    nuclei = sw.split_touching(mask, min_distance=6)
    print(
        f"7. Split {sw.label(mask).count:,} blobs into {int(nuclei.max()):,} nuclei in "
        f"{time.perf_counter() - started:.2f} s."
    )
    print("   sw.split_touching(sw.gaussian_filter(frame, (0.4, 1, 1)) > 400, min_distance=6)")
    _check(nuclei > 0, ndimage.gaussian_filter(values[0], (0.4, 1, 1)) > 400, "SciPy")
    sw.snapshot(frame, target, labels=nuclei, projection=True)
    print(printable(f"8. Drew the first frame from three sides, with those nuclei: {target}"))
    print('   sw.snapshot(frame, "picture.png", labels=nuclei, projection=True)')


def _check(result: Any, expected: NDArray[Any], library: str = "NumPy") -> None:
    if not np.array_equal(np.asarray(result), expected):
        raise ValueError(f"the result differs from {library}'s; please report this")
    print(f"   Checked it: all {expected.size:,} values equal {library}'s.")
