"""Zeiss's CZI, through pylibCZIrw, which puts a mosaic's tiles together.

The axes come in czifile's order, and those of length 1 are left out, as it does.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.bases.shared import Shared
from slabwise.formats.kinds import BIOFORMATS2RAW
from slabwise.formats.metadata.xml import naming_malformed, parsed
from slabwise.formats.microscopes.axes import (
    colour_axis,
    stage_axis,
    warn_of_early_end,
    with_channels,
)
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.placing import stated_axis
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.regions import Box
from slabwise.runtime.extras import require
from slabwise.storage.files import Damaged, File, require_local

_NAMES = {"V": "view", "H": "phase", "I": "illumination", "R": "rotation", "B": "block"}
_LETTERS = (*_NAMES, "T", "C", "Z")
_DTYPES = {
    "Gray8": "u1",
    "Gray16": "u2",
    "Gray32Float": "f4",
    "Bgr24": "u1",
    "Bgr48": "u2",
    "Bgr96Float": "f4",
}
_DIMENSIONS = "Metadata/Information/Image/Dimensions"
_UNEVEN = 0.5
_MOSAIC_CHUNK_EDGES = 2048, 8192


class _Tile(NamedTuple):
    plane: tuple[int, ...]
    """Its position along each of `_LETTERS`."""
    left: int
    top: int
    width: int
    height: int
    factor: float
    """How many pixels of the full image one of its own covers, along x."""
    pixel_type: str


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    czi = require("pylibCZIrw.czi", "microscopes", f"reading {file.name}")
    require_local(file, "CZI")
    file.check()
    try:
        with contextlib.closing(czi.CziReader(file.path)) as reader:
            yield reader
    except RuntimeError as error:
        raise OSError(f"{file.name} is damaged: it is truncated or corrupt ({error})") from None


@functools.lru_cache(maxsize=2)
def _contents(file: File) -> tuple[dict[int | None, list[_Tile]], Element]:
    """Each scene's tiles, in the order of the scenes' numbers, and the metadata."""
    tiles: dict[int | None, list[_Tile]] = {}

    def note(number: int, block: Any) -> bool:
        at, box = block.coordinate.to_dict(), block.logicalRect
        plane = tuple(at.get(letter, 0) for letter in _LETTERS)
        factor = box.w / max(block.physicalSize.w, 1)
        # A tile that is shrunk along y alone is neither at full size nor part of a pyramid.
        factor = _UNEVEN if factor == 1 and box.h != block.physicalSize.h else factor
        tile = _Tile(plane, box.x, box.y, box.w, box.h, factor, block.pixelType.name)
        tiles.setdefault(at.get("S"), []).append(tile)
        return True

    with _opened(file) as reader:
        reader.enumerate_subblocks(note)
        root = parsed(reader.raw_metadata, file.name)
    return dict(sorted(tiles.items(), key=lambda item: item[0] or 0)), root


def _scene_element(root: Element, number: int | None) -> Element:
    found = root.find(f"{_DIMENSIONS}/S/Scenes/Scene[@Index='{number or 0}']")
    return Element("Scene") if found is None else found


def scenes(file: File) -> list[str]:
    tiles, root = _contents(file)
    return [_scene_element(root, number).get("Name", "") for number in tiles]


def _factors(tiles: list[_Tile]) -> list[int]:
    """How much each level is shrunk. Tiles on an edge have rounded sizes, so large ones decide."""
    full = {tile.plane for tile in tiles if tile.factor == 1}
    tiles = [tile for tile in tiles if tile.plane in full]
    large = (tile.factor for tile in tiles if tile.width / tile.factor >= 8 * tile.factor**0.5)
    found = {round(factor) for factor in large if factor > 1}
    base = min(found - {1}, default=2)
    return sorted({1, *(base ** round(math.log(factor, base)) for factor in found)})


def levels(file: File, scene: int) -> int:
    return len(_factors(list(_contents(file)[0].values())[scene]))


def open_image(file: File, scene: int, level: int) -> _Scene:
    with naming_malformed(file.name):
        return _Scene(file, list(_contents(file)[0])[scene], level)


class _Scene:
    """One level of one scene, as an `Image`."""

    def __init__(self, file: File, number: int | None, level: int) -> None:
        every = _contents(file)[0][number]
        if not (tiles := [tile for tile in every if tile.factor == 1]):
            raise ValueError(f"{file.name} has no pixels at their full size; {BIOFORMATS2RAW}")
        channel = _LETTERS.index("C")
        if others := {tile.plane[channel] for tile in every} - {t.plane[channel] for t in tiles}:
            warn(
                f"the channels {sorted(others)} of {file.name} have another resolution, and are "
                f"left out; to get them, {BIOFORMATS2RAW}"
            )
        self._handle = Shared(functools.partial(_opened, file))
        self._number, self._factor = number, _factors(every)[level]
        self._types = {tile.plane[channel]: tile.pixel_type for tile in tiles}
        kinds = set(self._types.values())
        colours = {kind.startswith("Bgr") for kind in kinds}
        if len(colours) > 1 or not kinds <= _DTYPES.keys():
            raise ValueError(f"{file.name} has pixels of the types {kinds}; {BIOFORMATS2RAW}")
        self.dtype, self._is_colour = np.result_type(*map(_DTYPES.get, kinds)), colours.pop()
        self._positions = _positions(file.name, tiles)
        self._letters = [letter for letter, own in self._positions.items() if len(own) > 1]
        self._left, self._top = min(t.left for t in tiles), min(t.top for t in tiles)
        bottom, right = max(t.top + t.height for t in tiles), max(t.left + t.width for t in tiles)
        self._extent = bottom - self._top, right - self._left
        plane = tuple(max(length // self._factor, 1) for length in self._extent)
        samples = (3,) if self._is_colour else ()
        lead = [len(self._positions[letter]) for letter in self._letters]
        self.shape = (*lead, *plane, *samples)
        # A chunk decodes every tile that it touches, so it is made larger than one.
        edge = int(np.clip(2 * max(max(t.width, t.height) for t in tiles), *_MOSAIC_CHUNK_EDGES))
        self.chunks = (*[1] * len(lead), edge, edge, *samples)
        self.metadata = self._described(file)

    def _described(self, file: File) -> Meta:
        root = _contents(file)[1]
        steps = {
            distance.get("Id"): float(distance.findtext("Value") or 0) * 1e6
            for distance in root.iterfind("Metadata/Scaling/Items/Distance")
        }
        interval = root.findtext(f"{_DIMENSIONS}/T/Positions/Interval/Increment")
        known = {
            **{letter: Axis(name, is_space=False) for letter, name in _NAMES.items()},
            "T": stated_axis("t", interval, "second"),
            "C": Axis("c"),
            "Z": stated_axis("z", steps.get("Z"), "micrometer"),
        }
        axes = [known[letter] for letter in self._letters]
        for name, corner in zip("yx", self._corner(file, steps)):
            step = steps.get(name.upper(), 0)
            axis = stage_axis(name, step * self._factor, corner + step * (self._factor - 1) / 2)
            axes.append(axis if step else replace(axis, spacing=float(self._factor)))
        axes += [colour_axis("C" in self._letters)] if self._is_colour else []
        names = dict(enumerate(root.iterfind(f"{_DIMENSIONS}/Channels/Channel")))
        own = [names[c].get("Name") if c in names else None for c in self._positions["C"]]
        return with_channels(axes, self.shape, own)

    def _corner(self, file: File, steps: dict[Any, float]) -> list[float]:
        """Where the tiles' coordinates tell the scenes apart, they are more exact than a stage."""
        tiles, root = _contents(file)
        sizes, scene = (steps.get("Y", 0), steps.get("X", 0)), _scene_element(root, self._number)
        centre = scene.findtext("CenterPosition", "").split(",")[::-1]
        if len(centre) != 2 and (position := scene.find("Positions/Position")) is not None:
            centre = [position.get("Y", "0"), position.get("X", "0")]
        if len(centre) == 2 and len({(own[0].left, own[0].top) for own in tiles.values()}) == 1:
            return [
                float(c) - (n - 1) * size / 2 for c, n, size in zip(centre, self._extent, sizes)
            ]
        return [self._top * sizes[0], self._left * sizes[1]]

    def reading(self) -> contextlib.AbstractContextManager[object]:
        return self._handle.using()

    def read(self, box: Box) -> NDArray[Any]:
        plane = {letter: own[0] for letter, own in self._positions.items()}
        plane |= {name: self._positions[name][part.start] for name, part in zip(self._letters, box)}
        (rows, columns), factor = box[len(self._letters) :][:2], self._factor
        corner = self._left + factor * columns.start, self._top + factor * rows.start
        size = factor * (columns.stop - columns.start), factor * (rows.stop - rows.start)
        kind = self._types[plane["C"]]
        with self._handle.using() as reader:
            try:
                values: NDArray[Any] = reader.read(
                    (*corner, *size), plane, self._number, 1 / factor, kind
                )
            except RuntimeError as error:
                raise Damaged(f"it is truncated or corrupt ({error})") from None
        values = values[..., ::-1] if self._is_colour else values[..., 0]
        return values.astype(self.dtype, copy=False)[(None,) * len(self._letters)]


def _positions(name: str, tiles: list[_Tile]) -> dict[str, list[int]]:
    """A scene's positions along each axis, without a last frame that was not finished."""
    planes, time = np.array([tile.plane for tile in tiles]), _LETTERS.index("T")
    frames, counts = np.unique(planes[:, time], return_counts=True)
    if len(frames) > 1 and counts[-1] < counts[:-1].min():
        warn_of_early_end(name, "t", len(frames) - 1, len(frames))
        planes = planes[planes[:, time] != frames[-1]]
    found = {
        letter: np.unique(own).tolist() if letter == "C" else list(range(own.min(), own.max() + 1))
        for letter, own in zip(_LETTERS, planes.T)
    }
    _, counts = np.unique(planes, axis=0, return_counts=True)
    if missing := math.prod(map(len, found.values())) - np.count_nonzero(counts == counts.max()):
        warn(
            f"{missing:,} planes of {name} were not acquired, or have fewer tiles than others; "
            "what they lack is read as zeros"
        )
    return found
