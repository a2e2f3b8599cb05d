"""The public `snapshot`, and the drawing that it shares with `save_movie`."""

from __future__ import annotations

import contextlib
import math
import operator
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.formats.writer import check_flag
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.metadata.axis_names import usual_name
from slabwise.graph.nodes.sources import readers_of
from slabwise.graph.reader import ChannelDisplay
from slabwise.storage.locations import PathLike, local_path
from slabwise.storage.staging import drafted
from slabwise.viewer.inputs import sort_out
from slabwise.viewer.pictures import drawing
from slabwise.viewer.pictures.canvas import Canvas
from slabwise.viewer.scene import Picture, compose, limits_of

MAX_SIZE = 4096
_MAKER = {"Software": "slabwise"}


@explaining_keywords
def snapshot(
    a: Any,
    path: PathLike,
    *,
    labels: Any = None,
    at: Mapping[str, int] | None = None,
    projection: bool = False,
    limits: tuple[float, float] | None = None,
    size: int = 512,
    overwrite: bool = False,
) -> str:
    """Draws three orthogonal slices, or maximum projections, as a PNG, and returns its path.

    The slices go through the middle of the first frame, or through `at`, such as {"t": 3, "z": 9}.
    Only they are read. The longest side gets `size` pixels, and the others keep their proportion.
    `labels` are tinted and outlined. `limits` are the values for black and for full brightness.
    An earlier snapshot is replaced, and another file only with `overwrite`.

    >>> import slabwise as sw
    >>> ball = sw.balls([[8, 20, 20]], (16, 40, 40), radius=6)
    >>> _ = sw.snapshot(ball, "ball.png", labels=sw.label(ball))
    """
    if not (target := local_path(path)).lower().endswith(".png"):
        raise ValueError(f"a snapshot is a PNG, so {target} must end in .png")
    sheets = Sheets(a, labels, at, projection, limits, size)
    sheets.check_target(target, overwrite, "snapshot", _is_snapshot)
    _write(sheets.draw({}), target)
    return target


class Sheets:
    """Draws the picture of a snapshot, or those of a movie, from the arguments of `snapshot`."""

    def __init__(
        self,
        a: Any,
        labels: Any,
        at: Mapping[str, int] | None,
        projection: bool,
        limits: tuple[float, float] | None,
        size: int,
    ) -> None:
        if not 1 <= operator.index(size) <= MAX_SIZE:
            raise ValueError(f"size must be from 1 to {MAX_SIZE} pixels, not {size}")
        if limits is not None and not (
            len(limits) == 2 and -math.inf < limits[0] < limits[1] < math.inf
        ):
            raise ValueError(f"limits must be two rising numbers, not {limits!r}")
        if not isinstance(at, Mapping | None):
            raise TypeError(f"at must give positions by axis, such as {{'z': 20}}, not {at!r}")
        self._arrays, self._size, self._projects = _arrays(a, labels), size, projection
        self.frame, pictures = compose(self._arrays)
        self._place = {self.axis_name(name): index for name, index in (at or {}).items()}
        if "c" in self._place:
            pictures = _with_channel(pictures, self._place.pop("c"))
        visible = (picture for picture in pictures if picture.display.is_visible)
        self._pictures = sorted(visible, key=lambda picture: picture.is_labels)
        self._limits = [limits or picture.display.limits for picture in self._pictures]

    def axis_name(self, name: str) -> str:
        spellings = {usual_name(own): own for own in (*self.frame.names, "c")}
        return name if name in self.frame.names else spellings.get(usual_name(name), name)

    def check_target(
        self, target: str, overwrite: bool, noun: str, is_ours: Callable[[str], bool]
    ) -> None:
        """Only an empty file, or one that `is_ours`, may be replaced without `overwrite`."""
        check_flag("overwrite", overwrite)
        readers = readers_of([array.node for _, array in self._arrays])
        if any(os.path.realpath(target) in reader.paths for reader in readers):
            raise ValueError(f"{target} is what the {noun} shows; choose another name")
        has_content = os.path.exists(target) and os.path.getsize(target)
        if has_content and not (overwrite or is_ours(target)):
            raise FileExistsError(
                f"{target} exists and is not a {noun} of slabwise's; pass {spelled('overwrite')}"
            )

    def _canvas(self, place: Mapping[str, int], is_flat: bool) -> Canvas:
        return Canvas(self.frame, {**self._place, **place}, self._size, self._projects, is_flat)

    def fix_limits(self, places: list[dict[str, int]]) -> None:
        """Gives all later pictures the contrast that suits the planes at these places."""
        canvases = [self._canvas(place, True) for place in places]
        for number, picture in enumerate(self._pictures):
            if not (picture.is_labels or self._limits[number]):
                cuts = [canvas.cut(picture, canvas.layout()[0])[0] for canvas in canvases]
                self._limits[number] = limits_of(np.ravel(cuts))

    def draw(self, place: Mapping[str, int], stamp: str | None = None) -> Image.Image:
        """A movie's frame has one plane, and its `stamp` for a caption."""
        canvas = self._canvas(place, stamp is not None)
        rows = canvas.layout()
        planes = [plane for row in rows for plane in row]
        pixels = {plane: np.zeros((*map(canvas.pixels, plane), 3)) for plane in planes}
        for picture, limits in zip(self._pictures, self._limits):
            cuts = canvas.cut(picture, planes)
            own = limits or limits_of(np.concatenate([cut.ravel() for cut in cuts]))
            for plane, cut in zip(planes, cuts):
                if picture.is_labels:
                    drawing.add_labels(pixels[plane], cut)
                else:
                    drawing.add_channel(pixels[plane], cut, own, str(picture.display.colour))
        panels = [[drawing.Panel(pixels[own], canvas.sides(own)) for own in row] for row in rows]
        caption = stamp or f"{self._arrays[0][0]}: {canvas.caption()}".removesuffix(": ")
        return drawing.sheet(panels, canvas.pixel_size, canvas.unit, caption)


def _arrays(a: Any, labels: Any) -> list[tuple[str, Expression]]:
    given = [sort_out([(None, value)]) for value in (a, labels) if value is not None]
    if not given or any(found.tables for found in given):
        raise TypeError("a snapshot shows arrays; draw a table of points with sw.balls")
    if labels is None:
        return given[0].arrays
    (name, overlay), image = given[1].arrays[0], given[0].arrays[0][1]
    is_bare = not any(axis.name or axis.is_calibrated for axis in overlay.meta.axes)
    lengths = iter(image.shape)
    if is_bare and not all(length in lengths for length in overlay.shape):
        raise ValueError(
            f"the labels have the shape {overlay.shape}, and the image {image.shape}; name their "
            "axes, or give them a spacing"
        )
    return [given[0].arrays[0], (name, replace(overlay, meta=replace(overlay.meta, kind="labels")))]


def _with_channel(pictures: list[Picture], channel: int) -> list[Picture]:
    images = [picture for picture in pictures if not picture.is_labels]
    if not -len(images) <= operator.index(channel) < len(images):
        raise IndexError(f"c={channel} is out of range for {len(images)} channels")
    chosen = replace(
        images[channel], display=ChannelDisplay("FFFFFF", images[channel].display.limits, True)
    )
    return [chosen, *(picture for picture in pictures if picture.is_labels)]


def _is_snapshot(path: str) -> bool:
    with contextlib.suppress(OSError), Image.open(path) as old:
        return _MAKER.items() <= old.info.items()
    return False


def _write(picture: Image.Image, target: str) -> None:
    text = PngImagePlugin.PngInfo()
    for key, value in _MAKER.items():
        text.add_text(key, value)
    with drafted(target) as draft:
        picture.save(draft, "PNG", pnginfo=text)
