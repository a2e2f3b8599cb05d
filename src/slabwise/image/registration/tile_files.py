"""Opens the tiles that a path stands for, each with its place on the stage."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from slabwise.array import opening
from slabwise.array.core import Array
from slabwise.array.wrapping import to_expression
from slabwise.formats import kinds
from slabwise.formats.container import KeyNeeded
from slabwise.formats.paths import InFile, InFiles, file_at, find, keys_to_choose
from slabwise.geometry.metadata.units import conversion
from slabwise.storage.locations import PathLike, StorageOptions, as_text, is_url
from slabwise.storage.text import decoded

MAX_CONFIGURATION_BYTES = 2**26
_SETTING = re.compile(r"(dim|multiseries)\s*=\s*\w+", re.IGNORECASE)
_ENTRY = re.compile(r"(?P<name>.+?)\s*;\s*(?P<series>\d*)\s*;\s*\((?P<place>[^()]*)\)[\s;]*")


def open_tiles(path: PathLike, key: str | None = None, **stated: Any) -> list[Array]:
    """From Fiji's TileConfiguration.txt, a folder, a glob, or a file of several positions.

    `key` and `stated` are the arguments of `sw.open` for each file.
    """
    options = stated.get("storage_options")
    if as_text(path).lower().endswith(".txt"):
        return list(_configured(as_text(path), key, stated))
    if not is_url(path) and not as_text(path).lower().rstrip("/\\").endswith(".zarr"):
        stores = os.path.join(glob.escape(as_text(path)), "*.zarr")
        path = stores if glob.glob(stores) else path
    found, tiles, read = find(path, None, options), list[Array](), set[str]()
    for own in found.listing.paths if isinstance(found, InFiles) else [as_text(path)]:
        # One file of an acquisition may open all of it.
        if own not in read:
            arrays = _images_in(own, key, stated)
            readers = (to_expression(array).node.reader for array in arrays)
            read.update(name for reader in readers if reader for name in reader.paths)
            tiles += arrays if len(arrays) > 1 else _positions_in(own, key, arrays[0], options)
    return tiles


def _images_in(path: str, key: str | None, stated: dict[str, Any]) -> list[Array]:
    try:
        array = opening.open(path, key, **stated)
    except KeyNeeded:
        keys = keys_to_choose(path, key, stated.get("storage_options"))
        return [array for own in keys for array in _images_in(path, own, stated)]
    found = find(path, key, stated.get("storage_options")) if "tile" in (array.axes or ()) else None
    if isinstance(found, InFile) and hasattr(module := found.kind.load(), "tile_keys"):
        source = found.file.path if found.file.concurrency == 1 else path
        keys = module.tile_keys(found.file, found.key)
        return [opening.open(source, own, **stated) for own in keys]
    return [array]


def _positions_in(path: str, key: str | None, array: Array, options: StorageOptions) -> list[Array]:
    """Micro-Manager's positions open as one array, with an axis for them."""
    found = find(path, key, options) if "r" in (array.axes or ()) else None
    if not (isinstance(found, InFile) and found.kind is kinds.TIFF):
        return [array]
    if not (stage := kinds.TIFF.load().stage_positions(found.file)):
        return [array]
    axis, places = stage
    tiles = [array[(*[slice(None)] * axis, number)] for number in range(len(places))]
    units = dict(zip(array.axes or (), array.units))
    factors = {name: conversion("micrometer", units[name]) for name in "zyx" if name in units}
    if not (factors.get("y") and factors.get("x")):
        raise ValueError(
            f"{path} states its stage positions in micrometres, but no pixel size; open each tile "
            "with spacing= and origin="
        )
    return [
        tile.with_meta(origin={name: place[name] * by for name, by in factors.items() if by})
        for tile, place in zip(tiles, places)
    ]


def _configured(path: str, key: str | None, stated: dict[str, Any]) -> Iterator[Array]:
    """Each line has a file, perhaps a series in it, and the place in pixels, with x first."""
    file = file_at(path, stated.get("storage_options"))
    if file.size > MAX_CONFIGURATION_BYTES:
        raise ValueError(
            f"{path} has {file.size:,} bytes; the limit is {MAX_CONFIGURATION_BYTES:,}"
        )
    for number, text in enumerate(decoded(file.head(file.size), path).splitlines(), 1):
        if not (line := text.strip()) or line.startswith("#") or _SETTING.fullmatch(line):
            continue
        place = _numbers(entry["place"]) if (entry := _ENTRY.fullmatch(line)) else []
        if not entry or len(place) not in (2, 3):
            raise ValueError(
                f"line {number} of {path} is {line[:200]!r}, and must be like "
                "'tile.tif; ; (0.0, 10.5)'"
            )
        source = os.path.join(os.path.dirname(path), entry["name"])
        tile = opening.open(source, entry["series"] or key, **stated).with_meta(affine=None)
        names = [to_expression(tile).meta.usual_names[axis] for axis in tile.spatial_axes]
        axes = list(tile.spatial_axes[::-1])
        if set(names) == set("xyz"[: len(names)]):
            axes = [tile.spatial_axes[names.index(name)] for name in "xyz"[: len(names)]]
        if any(place[len(axes) :]):
            raise ValueError(f"line {number} of {path} has a z, but {source} is a single plane")
        origin = [0 if axis in axes else own for axis, own in enumerate(tile.origin)]
        for axis, pixels in zip(axes, place):
            origin[axis] = pixels * tile.spacing[axis]
        yield tile.with_meta(origin=origin)


def _numbers(text: str) -> list[float]:
    """Empty unless all are finite."""
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        return []
    return numbers if np.isfinite(numbers).all() else []
