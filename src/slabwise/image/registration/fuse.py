"""One array from tiles that lie where their origins or affines say."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines import rearranging
from slabwise.array.wrapping import from_node, is_lazy, to_expression
from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.text import format_bytes
from slabwise.geometry.regions import MAX_SIZE
from slabwise.image.registration.layout import extent, placed
from slabwise.image.registration.mosaic import Mosaic
from slabwise.image.registration.overlaps import registered
from slabwise.image.registration.tile_files import open_tiles
from slabwise.image.transform.interpolating import refuse_extended
from slabwise.image.transform.voxel_maps import grid_axes, voxel_map

_BLENDS = ("linear", "mean", "max", "first")
_HUGE_BYTES, _EMPTIEST = 2**40, 1000
"""A result above that size is refused if it is also this many times as large as all tiles."""


@explaining_keywords
def fuse(
    tiles: Any,
    *,
    blend: str = "linear",
    register: bool = False,
    flip: str = "",
    swap_xy: bool = False,
) -> Array:
    """One lazy array from `tiles`, on the first one's grid, with zeros in the gaps.

    `tiles` is a list of arrays or paths, or the path of Fiji's TileConfiguration.txt, of a folder,
    of a glob or of a file with several positions. Where they overlap, `blend` is "linear" (weighted
    by the distance to each tile's edge), "mean", "max" or "first". `register` reads the overlaps
    now, and moves the tiles by whole voxels until those agree. `swap_xy` exchanges the stage's
    directions, and then `flip`, such as "y", reverses some of them.

    >>> import slabwise as sw
    >>> left, right = sw.asarray([2, 2, 2]), sw.asarray([6, 6, 6], origin=2)
    >>> sw.fuse([left, right]).compute()
    array([2, 2, 4, 6, 6])
    """
    arrays = _opened(tiles)
    first, dtype = arrays[0], np.result_type(*{array.dtype for array in arrays})
    how, spatial = _blend_for(first, dtype, blend), list(grid_axes(first.meta))
    for number, array in enumerate(arrays):
        _check_alike(number, array, first)
    matrices = _matrices(arrays, len(spatial), flip, swap_xy)
    if register:
        steps = matrices[..., :-1]
        is_upright = np.isclose(steps, np.rint(steps), 0, 1e-6).all(axis=(1, 2))
        is_upright &= (np.abs(np.rint(steps)).sum(axis=2) == 1).all(axis=1)
        matrices[is_upright] = np.rint(matrices[is_upright])
    ends = np.array([extent(m, [a.shape[i] for i in spatial]) for m, a in zip(matrices, arrays)])
    _check_size(arrays, ends)
    frames = [axis for axis in range(first.ndim) if axis not in spatial]
    order = [*frames, *spatial]
    laid = [placed(a, order, matrix, own, dtype) for a, matrix, own in zip(arrays, matrices, ends)]
    if register:
        axes = enumerate(first.meta.axes[axis] for axis in frames)
        laid = registered(laid, tuple(i for i, a in axes if a.is_colour or a.usual_name == "c"))
    corner = np.min([tile.start for tile in laid], axis=0)
    laid = [tile._replace(start=tile.start - corner) for tile in laid]
    node = Mosaic(laid, how, compares=not register and first.meta.kind != "labels")
    moves = dict(zip(spatial, corner.tolist()))
    meta = first.meta.without_acquired().moved([moves.get(i, 0) for i in range(first.ndim)])
    meta = replace(
        meta, axes=tuple(replace(axis, cropped=0) for axis in meta.axes), fill_value=None
    )
    node_in_order = rearranging.transpose(from_node(node), np.argsort(order).tolist()).node
    return Array(Expression(node_in_order, meta))


def _opened(tiles: Any) -> list[Expression]:
    if isinstance(tiles, str | os.PathLike):
        tiles = [tiles]
    elif isinstance(tiles, np.ndarray) or is_lazy(tiles):
        raise TypeError("fuse takes a list of tiles, each with its origin, and not one array")
    lists = (open_tiles(own) if isinstance(own, str | os.PathLike) else [own] for own in tiles)
    if not (arrays := [to_expression(tile) for own in lists for tile in own]):
        raise ValueError("there are no tiles to fuse")
    return arrays


def _blend_for(first: Expression, dtype: np.dtype[Any], blend: str) -> str:
    """The checked blend. For labels and masks, "linear" takes the tile with the most weight."""
    if blend not in _BLENDS:
        raise ValueError(f"blend must be one of {', '.join(_BLENDS)}, not {blend!r}")
    if dtype.kind not in "biuf":
        raise TypeError(f"fuse needs real numbers, not {dtype}")
    refuse_extended("fuse", dtype)
    if not grid_axes(first.meta):
        raise ValueError(f"tiles need a spatial axis; list those with {spelled('spatial')}")
    if first.meta.kind == "labels" and blend == "mean":
        raise ValueError('labels are never averaged; blend them by "linear", "max" or "first"')
    is_discrete = first.meta.kind == "labels" or dtype.kind == "b"
    return "heaviest" if is_discrete and blend == "linear" else blend


def _traits(array: Expression) -> dict[str, Any]:
    meta, spatial = array.meta, grid_axes(array.meta)
    return {
        "axes": meta.usual_names,
        "spatial axes": spatial,
        "numbers of frames and channels": [
            n for axis, n in enumerate(array.shape) if axis not in spatial
        ],
        "channel names": meta.channel_names,
        "kind": meta.kind,
    }


def _check_alike(number: int, array: Expression, first: Expression) -> None:
    if not array.node.size:
        raise ValueError(f"tile {number} has the shape {array.shape}, which is empty")
    for (name, own), usual in zip(_traits(array).items(), _traits(first).values()):
        if own != usual:
            raise ValueError(f"tile {number} has the {name} {own}, and the first tile {usual}")
    if (array.meta.world_corner is None) != (first.meta.world_corner is None):
        raise ValueError(
            f"of tile {number} and the first tile, only one has an affine; give the other one, or "
            "drop it with .with_meta(affine=None) to go by spacing and origin"
        )
    for own, usual in ((array.meta.axes[i], first.meta.axes[i]) for i in grid_axes(first.meta)):
        is_unstated = abs(own.spacing) != abs(usual.spacing) and not (
            own.has_spacing and usual.has_spacing
        )
        if is_unstated or bool(own.unit) != bool(usual.unit):
            found = (f"{axis.spacing:g} {axis.unit or 'without a unit'}" for axis in (own, usual))
            raise ValueError(
                f"tile {number} has a spacing of {next(found)}, and the first of {next(found)}; "
                f"state both with {spelled('spacing flag')} and units="
            )


def _matrices(arrays: Sequence[Expression], rank: int, flip: str, swap_xy: bool) -> Floats:
    """For each tile, the matrix from the first tile's voxels to its own."""
    found = np.array([voxel_map(array, arrays[0], trusts_origins=True) for array in arrays])
    if (np.abs(found[:, rank:, [*range(rank), -1]]) > 0.5).any():
        raise ValueError("the tiles are planes, and by their affines do not lie in one plane")
    found = found[:, :rank, [*range(rank), -1]]
    if len(found) > 1 and np.allclose(found, found[0], 0, 1e-3):
        raise ValueError(
            f"all {len(found):,} tiles lie at one place, so their files state no stage position, "
            "or all the same; give each an origin, or list them in a TileConfiguration.txt"
        )
    if flip or swap_xy:
        steps = found[..., :-1]
        places = np.linalg.solve(steps, -found[..., -1:])
        found[..., -1:] = -steps @ (_stage_matrix(arrays[0], flip, swap_xy) @ places)
    return found


def _stage_matrix(first: Expression, flip: str, swap_xy: bool) -> Floats:
    """The matrix that swaps and flips a tile's offset from the first tile, in voxels."""
    axes = [first.meta.axes[axis] for axis in grid_axes(first.meta)]
    usual = [None] * len(axes) + ["z", "y", "x"]
    names = [axis.usual_name or name for axis, name in zip(axes, usual[-len(axes) :])]
    if not isinstance(flip, str):
        raise TypeError(f'flip must name axes, such as "y" or "xy", not {flip!r}')
    if unknown := {*flip.lower().replace(",", ""), *("xy" if swap_xy else "")} - {*names}:
        raise ValueError(f"the stage has no direction {min(unknown)!r}; the tiles have {names}")
    matrix, spacing = np.eye(len(axes)), np.abs([axis.spacing for axis in axes])
    if swap_xy:
        pair = [names.index("y"), names.index("x")]
        matrix[pair] = matrix[pair[::-1]]
    signs = np.array([-1 if name in [*flip.lower()] else 1 for name in names])
    return np.asarray((signs / spacing)[:, None] * matrix * spacing)


def _check_size(arrays: Sequence[Expression], ends: Floats) -> None:
    lengths, first = ends[:, 1].max(axis=0) - ends[:, 0].min(axis=0), arrays[0]
    voxel_bytes = first.node.nbytes / np.prod([first.shape[i] for i in grid_axes(first.meta)])
    with np.errstate(over="ignore"):
        size_bytes = min(lengths.prod() * voxel_bytes, float(MAX_SIZE))
    if size_bytes > max(_HUGE_BYTES, _EMPTIEST * sum(array.node.nbytes for array in arrays)):
        stray = int(np.abs(ends[:, 0] - np.median(ends[:, 0], axis=0)).max(axis=1)[::-1].argmax())
        origin = tuple(axis.origin for axis in arrays[-1 - stray].meta.axes)
        raise ValueError(
            f"the tiles span {format_bytes(int(size_bytes))}, over {_EMPTIEST:,} times their own "
            f"size; check their units, and tile {len(arrays) - 1 - stray}, which lies at {origin}"
        )
