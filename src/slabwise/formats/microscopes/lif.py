"""Leica's LIF. liffile finds the images, and we read their values, which are never compressed."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.bases.images import keys_of, scene_number
from slabwise.formats.bases.raw import RawReader
from slabwise.formats.container import Opened, check_level
from slabwise.formats.kinds import BIOFORMATS2RAW
from slabwise.formats.metadata.record import broken
from slabwise.formats.metadata.xml import naming_malformed
from slabwise.formats.microscopes.axes import colour_axis, warn_of_early_end, with_channels
from slabwise.geometry.grids import cell_box
from slabwise.geometry.metadata.placing import stated_axis
from slabwise.geometry.metadata.space import Axis
from slabwise.geometry.metadata.units import conversion
from slabwise.geometry.regions import Box, Shape
from slabwise.runtime.extras import require
from slabwise.storage.files import Damaged, File, naming_damage
from slabwise.storage.stores import join

MAX_XML_BYTES = 2**29
_HEADER = struct.Struct("<9xI")
_DESCRIPTION = "Data/Image/ImageDescription"
_NAMES = {1: "x", 2: "y", 3: "z", 4: "t", 10: "tile"}
_WAVELENGTHS = (5, 9)
_BLUE = "3"


class _Stored(NamedTuple):
    name: str
    element: Element
    start: int
    size: int
    tiles: Any


class _Dimension(NamedTuple):
    stride: int
    length: int
    axis: Axis


@functools.lru_cache(maxsize=2)
def _images(file: File) -> list[_Stored]:
    liffile = require("liffile", "microscopes", f"reading {file.name}")
    with naming_damage(file.name):
        (length,) = _HEADER.unpack(file.read(0, _HEADER.size).data)
        if 2 * length > MAX_XML_BYTES:
            raise broken(file.name, f"its XML is larger than the limit of {MAX_XML_BYTES:,} bytes")
        if "<!DOCTYPE".encode("utf-16-le") in file.read(_HEADER.size, 2 * length).tobytes():
            raise broken(file.name, "its XML declares a document type, which could hold entities")
        try:
            with file.buffered() as handle, liffile.LifFile(handle) as lif:
                found = _elements(lif.xml_element.find("Element"), "")
                images = [liffile.LifImage(lif, element, path) for path, element in found]
                return [_stored(image, lif.memory_blocks) for image in images]
        except (liffile.LifFileError, SyntaxError, ValueError, KeyError, RecursionError) as error:
            raise Damaged(f"it is truncated or corrupt ({error})") from None


def _elements(parent: Element | None, path: str) -> Iterator[tuple[str, Element]]:
    """liffile's own list keeps only one of the images that share a name."""
    for element in () if parent is None else parent.iterfind("Children/Element"):
        own = join(path, element.get("Name", ""))
        if element.find("Data/Image") is not None:
            yield own, element
        yield from _elements(element, own)


def _stored(image: Any, blocks: dict[str, Any]) -> _Stored:
    memory = image.xml_element.find("Memory")
    block = None if memory is None else blocks.get(memory.get("MemoryBlockID"))
    start, size = (block.offset, block.size) if block else (0, 0)
    return _Stored(image.path, image.xml_element, start, size, image.tilescan)


def scenes(file: File) -> list[str]:
    return [image.name for image in _images(file)]


def tile_keys(file: File, key: str | int | None) -> list[str]:
    """The keys of a tile scan's tiles, each of which opens with its place on the stage."""
    number = scene_number(file.name, names := scenes(file), key)
    lengths = [own.length for own in _dimensions(_images(file)[number]) if own.axis.name == "tile"]
    return [f"{keys_of(names)[number]}/{tile}" for tile in range(sum(lengths))]


def open_file(file: File, key: str | int | None, level: int) -> Opened:
    """A scene's key may be followed by a tile's number."""
    names, (outer, _, tile) = scenes(file), str(key).rpartition("/")
    is_tile = outer and tile.isdecimal() and key not in names
    image = _images(file)[scene_number(file.name, names, outer if is_tile else key)]
    check_level(file.name, level)
    with naming_damage(file.name), naming_malformed(file.name):
        return _opened(file, image, int(tile) if is_tile else None)


def open_image(file: File, scene: int, level: int) -> Opened:
    with naming_malformed(file.name):
        return _opened(file, _images(file)[scene], None)


def _dimensions(image: _Stored) -> list[_Dimension]:
    found = []
    for own in image.element.iterfind(f"{_DESCRIPTION}/Dimensions/DimensionDescription"):
        number, length, stride = (
            int(own.get(n, "")) for n in ("DimID", "NumberOfElements", "BytesInc")
        )
        unit = {4: "second"}.get(number, "nanometer" if number in _WAVELENGTHS else "micrometer")
        factor = conversion(own.get("Unit"), unit) or 0
        # The length runs from the first position to the last one.
        step = factor * float(own.get("Length", 0)) / max(length - 1, 1)
        axis = stated_axis(_NAMES.get(number), step, unit, factor * float(own.get("Origin", 0)))
        if length > 1:
            found.append(
                _Dimension(stride, length, axis if axis.name else replace(axis, is_space=False))
            )
    return found


def _dtype(channel: Element) -> np.dtype[Any]:
    bits = int(channel.attrib["Resolution"])
    size = min(size for size in (1, 2, 4, 8) if bits <= 8 * size)
    return np.dtype(f"<{'uf'[int(channel.attrib['DataType'])]}{size}")


def _opened(file: File, image: _Stored, tile: int | None) -> Opened:
    channels = image.element.findall(f"{_DESCRIPTION}/Channels/ChannelDescription")
    channels.sort(key=lambda channel: int(channel.attrib["BytesInc"]))
    offsets, dtype = [int(own.attrib["BytesInc"]) for own in channels], _dtype(channels[0])
    if len(set(np.diff(offsets))) > 1 or len(set(map(_dtype, channels))) > 1:
        raise ValueError(f"the channels of {image.name} in {file.name} differ; {BIOFORMATS2RAW}")
    dimensions, start, is_colour = _dimensions(image), offsets[0], False
    if len(channels) > 1:
        stride = offsets[1] - offsets[0]
        is_colour = len(channels) == 3 and stride == dtype.itemsize
        dimensions.append(
            _Dimension(stride, len(channels), colour_axis(False) if is_colour else Axis("c"))
        )
    dimensions.sort(key=lambda own: -own.stride)
    if tile is None and image.tiles is not None and len(image.tiles) == 1:
        dimensions = _on_the_stage(image.tiles, dimensions, 0)
    elif tile is not None:
        dimensions, skipped = _of_tile(file, image, dimensions, tile)
        start += skipped
    strides, lengths, axes = zip(*dimensions)
    inner = (
        start + dtype.itemsize + sum((n - 1) * step for n, step in zip(lengths[1:], strides[1:]))
    )
    whole = min(max((image.size - inner) // strides[0] + 1, 0), lengths[0])
    warn_of_early_end(file.name, axes[0].name, whole, lengths[0])
    make = _Reversed if is_colour and channels[0].get("ChannelTag") == _BLUE else RawReader
    shape = (whole, *lengths[1:])
    reader = make([file], "LIF", image.start + start, shape, dtype, strides=strides)
    dyes = [own.findtext("ChannelProperty[Key='DyeName']/Value") for own in channels]
    return reader, with_channels(axes, shape, [dye and dye.removeprefix("Leica/") for dye in dyes])


def _of_tile(
    file: File, image: _Stored, dimensions: list[_Dimension], tile: int
) -> tuple[list[_Dimension], int]:
    """The other dimensions, placed on the stage, and the bytes before the tile."""
    along = next((own for own in dimensions if own.axis.name == "tile"), None)
    if along is None or tile >= along.length:
        raise KeyError(f"{image.name} in {file.name} has no tile {tile}")
    others = [own for own in dimensions if own is not along]
    return _on_the_stage(image.tiles, others, tile) if image.tiles else others, tile * along.stride


def _on_the_stage(scan: Any, dimensions: list[_Dimension], tile: int) -> list[_Dimension]:
    x, y = (1e6 * float(scan.tiles[tile][name]) for name in ("pos_x", "pos_y"))
    x, y = (y, x) if scan.swap_xy else (x, y)
    place = {"x": -x if scan.flip_x else x, "y": -y if scan.flip_y else y}
    return [
        own._replace(axis=replace(own.axis, origin=place[name], is_on_stage=True))
        if (name := own.axis.name or "") in place
        else own
        for own in dimensions
    ]


class _Reversed(RawReader):
    """Blue, green and red, given as red, green and blue."""

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any]:
        *others, colours = cell_box(self.grid, chunk, part)
        return self.read_box((*others, slice(3 - colours.stop, 3 - colours.start)))[..., ::-1]
