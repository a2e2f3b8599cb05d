"""Runs the manual's pages, and draws their results into docs/pictures: `make pictures`.

Each function below takes the names that its page has defined. The screenshots of napari and of
the served table are taken by hand.
"""

import contextlib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from PIL import Image
from scipy import ndimage

import slabwise as sw

DOCS = Path(__file__).resolve().parent
DRAWINGS = {}
"""By page: the picture's name, and a function that returns a figure or a file's path."""


def draws(page, name):
    return lambda function: DRAWINGS.setdefault(page, (name, function))[1]


def panels(*titles, height=2.9, **layout):
    figure = Figure((11, height), layout="constrained")
    axes = figure.subplots(1, len(titles), **layout)
    for own, title in zip(axes, titles):
        own.set_title(title)
        own.spines[["top", "right"]].set_visible(False)
    return figure, axes


def show(axes, values, cmap="gray", **style):
    axes.set_axis_off()
    return axes.imshow(np.asanyarray(values), cmap=cmap, **style)


def show_labels(axes, labels, alpha=1.0):
    colours = np.ma.masked_equal(np.asarray(labels), 0) % 10
    show(axes, colours, "tab10", vmin=-0.5, vmax=9.5, alpha=alpha, interpolation="nearest")


def outline(axes, mask, colour):
    axes.contour(np.asarray(mask), [0.5], colors=colour, linewidths=1.2)


@draws("tutorial.md", "tutorial")
def _tutorial(movie, clean, labels, **_):
    figure, axes = panels("The last frame", "Without its background", "Its nuclei")
    for own, array in zip(axes, (movie, clean, movie)):
        show(own, array[-1].max("z"))
    show_labels(axes[2], labels[-1].max("z"), 0.7)
    return figure


@draws("how-to/viewing.md", "slices")
def _slices(**_):
    return "slices.png"


@draws("how-to/zoom.md", "seams")
def _seams(rings, large, **_):
    whole, starts = ndimage.zoom(rings, 3, mode="mirror"), range(0, 100, 20)
    chunks = [[rings[i : i + 20, j : j + 20] for j in starts] for i in starts]
    apart = np.block([[ndimage.zoom(chunk, 3) for chunk in row] for row in chunks])
    figure, axes = panels("Chunk by chunk", "Its error", "sw.zoom", "Its error")
    for pair, zoomed in zip((axes[:2], axes[2:]), (apart, large.compute())):
        show(pair[0], zoomed)
        show(pair[1], abs(zoomed - whole), vmin=0, vmax=80)
    return figure


@draws("how-to/geometry.md", "drift")
def _drift(movie, steady, shifts, **_):
    figure, axes = panels("The maximum over time", "The same, steadied", "The shifts")
    show(axes[0], movie.max("t"))
    show(axes[1], steady.max("t"))
    axes[2].plot(shifts, "o-", label=["y", "x"])
    axes[2].set(xlabel="Frame", ylabel="Pixels")
    axes[2].legend()
    return figure


@draws("how-to/filters.md", "filters")
def _filters(**names):
    figure, axes = panels(*(titles := ("movie", "smooth", "edges", "mask")))
    for own, name in zip(axes, titles):
        show(own, names[name][2, 20])
    return figure


@draws("how-to/objects.md", "balls")
def _balls(movie, labels, table, **_):
    figure, axes = panels("The first frame", "The last frame", "The mean in each ball")
    for own, frame in zip(axes, (0, -1)):
        show(own, movie[frame])
        show_labels(own, labels[frame], 0.8)
    for label, rows in table.groupby("label"):
        axes[2].plot(rows["frame"], rows["intensity_mean"], "o-", color=f"C{label}")
    axes[2].set(xlabel="Frame")
    return figure


@draws("how-to/segmentation.md", "split")
def _split(image, mask, nuclei, **_):
    figure, axes = panels("The image", "sw.label", "The distances", "The result", height=2.5)
    for own in axes:
        show(own, image)
    show_labels(axes[1], sw.label(mask))
    show(axes[2], sw.distance_transform_edt(mask), "magma")
    show_labels(axes[3], nuclei)
    return figure


@draws("how-to/recording.md", "recording")
def _recording(counts, **_):
    frames = 0, 6, 11
    figure, axes = panels(*(f"{10 * t} min: {counts[t]} nuclei" for t in frames), "", height=2.5)
    for own, frame in zip(axes, frames):
        show(own, sw.open("live.ome.zarr")[frame], vmin=60, vmax=330)
        show_labels(own, sw.open("nuclei.ome.zarr")[frame], 0.7)
    axes[3].plot(10 * np.arange(len(counts)), counts, "o-")
    axes[3].set(xlabel="Minutes", ylabel="Nuclei")
    return figure


@draws("how-to/genotypes.md", "genotypes")
def _genotypes(page, cohort, **_):
    kinds = {"missing": "white", "0/0": "0.85", "0/1": "C9", "1/1": "navy"}
    figure = Figure((11, 2), layout="constrained")
    axes, colours = figure.subplots(), ListedColormap([*kinds.values()])
    axes.imshow(page.sum(2).clip(-1).T, colours, vmin=-1, vmax=2, extent=(1000, 1060, 7.5, -0.5))
    axes.set(xlabel="Variant, among those that passed", ylabel="Sample")
    axes.set_yticks(range(len(cohort)), cohort)
    keys = [Patch(facecolor=colour, edgecolor="k", label=name) for name, colour in kinds.items()]
    figure.legend(handles=keys, loc="outside right center")
    return figure


def _patches(images, labels):
    figure, axes = panels(*[""] * len(images), height=1.5)
    for own, image, mask in zip(axes, np.asarray(images), np.asarray(labels)):
        middle = np.s_[0, ..., image.shape[-1] // 2]
        show(own, image[middle])
        outline(own, mask[middle], "C1")
    return figure


@draws("how-to/training.md", "patches")
def _batch(batch, **_):
    return _patches(batch["t1"].numpy(), batch["seg"].numpy())


@draws("how-to/augmenting.md", "augmented")
def _augmented(patches, **_):
    items = [patches[i] for i in range(8)]
    return _patches(*([item[name] for item in items] for name in ("t1", "seg")))


@draws("how-to/saving.md", "layouts")
def _layouts(movie, saved, blocks, series, **_):
    stores = {"as it came": movie, "the default": saved, '"blocks"': blocks, '"series"': series}
    reads = {
        "One plane": np.s_[2, 20],
        "A patch of 32³": np.s_[2, :32, :32, :32],
        "One pixel over time": np.s_[:, 20, 8, 8],
    }
    figure, axes = panels(*reads, height=2.2, sharey=True)
    for own, part in zip(axes, reads.values()):
        decoded = []
        for store in stores.values():
            sw.clear_cache()
            with sw.counters() as counted:
                store[part].compute()
            decoded.append(counted.chunks_read * np.prod(store.chunks) * store.dtype.itemsize / 1e6)
        own.barh([*stores], decoded)
        own.set(xlabel="MB decoded")
    axes[0].invert_yaxis()
    return figure


@draws("how-to/devices.md", "devices")
def _devices(image, labels, **_):
    figure, axes = panels("The image", "Smoothed", "Thresholded and labelled")
    show(axes[0], image[10])
    show(axes[1], sw.gaussian_filter(image, 3)[10])
    show_labels(axes[2], labels[10])
    return figure


@draws("gallery/tracks.md", "nuclei")
def _nuclei(**_):
    return "nuclei.png"


@draws("gallery/population.md", "population")
def _population(**_):
    return "population.png"


@draws("gallery/mosaic.md", "mosaic")
def _mosaic(strips, upright, by_the_stage, mosaic, **_):
    figure = Figure((11, 3.6), layout="constrained")
    views = {
        "A strip from the side": strips[0][..., 40:60].max("x").T,
        "Deskewed": upright[0][..., 40:60].max("x"),
        "Fused by the stage's positions": by_the_stage[10:22].max("z"),
        "Registered": mosaic[10:22].max("z"),
    }
    raw, deskewed, *fused = views
    for title, own in figure.subplot_mosaic([[raw, *fused], [deskewed, *fused]]).items():
        show(own, views[title], vmin=0, vmax=1000)
        own.set_title(title)
    return figure


@draws("gallery/unet.md", "unet")
def _unet(losses, scan, seg, found, **_):
    figure, axes = panels("The loss", "", "True (blue) and found (orange)", "")
    axes[0].plot(losses)
    axes[0].set(xlabel="Batch")
    for own, z in zip(axes[1:], (11, 14, 17)):
        show(own, scan[..., z])
        outline(own, seg[..., z], "C0")
        outline(own, found[..., z], "C1")
    return figure


@draws("gallery/slide.md", "slide")
def _slide(slide, tissue, tiles, heat, **_):
    def extent(array):
        (top, left), (dy, dx), (height, width) = (
            array.origin[:2],
            array.spacing[:2],
            array.shape[:2],
        )
        return left - dx / 2, left + dx * (width - 0.5), top + dy * (height - 0.5), top - dy / 2

    figure, axes = panels("The slide", "The tissue mask, and its tiles", "The heat map")
    for own in axes[::2]:
        show(own, slide, extent=extent(slide))
    show(axes[1], tissue, "gray_r", extent=extent(tissue), vmax=3)
    for y, x in tiles.to_numpy() * slide.spacing[:2]:
        axes[1].add_patch(Rectangle((x, y), *heat.spacing, fill=False, edgecolor="C0"))
    scores = np.ma.masked_equal(heat.compute(), 0)
    shown = show(axes[2], scores, "inferno", extent=extent(heat), alpha=0.7)
    figure.colorbar(shown, label="Share of nuclei")
    return figure


def _in_the_browser(clean, **_):
    from playwright.sync_api import sync_playwright

    served = sw.serve(clean=clean, generous=clean > 110, strict=clean > 280, block=False)
    with contextlib.closing(served) as server, sync_playwright() as playwright:
        flags = ["--enable-unsafe-swiftshader", "--use-angle=swiftshader"]
        flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 900, "height": 520})
        page.goto(f"{server.url}?show=strict")
        page.wait_for_timeout(20_000)
        page.screenshot(path="remote.png")
    return "remote.png"


def draw(function, names, target):
    if isinstance(drawn := function(**names), Figure):
        drawn.savefig(target, dpi=80)
        drawn = target
    with Image.open(drawn) as picture:
        small = picture.convert("RGB").quantize(200)
    small.save(target, optimize=True)


def main(wanted):
    """Draws the pictures with these names, or else all."""
    drawings = DRAWINGS | {"gallery/remote.md": ("remote", _in_the_browser)}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "slabwise", "demo", f"{folder}/demo"], check=True)
        for page, (name, function) in drawings.items():
            if wanted and name not in wanted:
                continue
            shutil.copytree(f"{folder}/demo", f"{folder}/{name}/demo")
            with contextlib.chdir(f"{folder}/{name}"):
                text, names = (DOCS / page).read_text("utf-8"), {}
                for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
                    if not re.search(r"sw\.view\(|viewer\.", example):
                        exec(example, names)
                    elif "import" in example:
                        exec(example.partition("viewer =")[0], names)
                draw(function, names, DOCS / f"pictures/{name}.png")


if __name__ == "__main__":
    main(sys.argv[1:])
