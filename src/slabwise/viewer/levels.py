"""Coarser versions of an expression, for zoomed-out and 3D views.

Stored levels are used for a pyramid, for slices of one, and for value-by-value operations on
those. Beyond them, levels take every n-th voxel, so that they cost no more than what is shown.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from slabwise.array.expression import Expression
from slabwise.array.routines.indexing import getitem
from slabwise.formats.paths import open_path
from slabwise.geometry.index_map import IndexMap, Selection
from slabwise.geometry.regions import Shape
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Node
from slabwise.graph.nodes.elementwise import Elementwise
from slabwise.graph.nodes.sources import Source
from slabwise.graph.nodes.view import View, view
from slabwise.graph.reader import Reader
from slabwise.runtime.options import setting

TEXTURE_EDGE = 2048
"""What every graphics card takes, in 2D and in 3D."""
_COARSEST_EDGE = 1024
_MOST_VOXELS = 2**26
_ICON_EDGE = 128


def origin_of(node: Node) -> tuple[Node, IndexMap]:
    """The node that `node` is a view of, and that view."""
    if isinstance(node, View):
        return node.inputs[0], node.index_map
    return node, IndexMap.along(node.shape, {})


def operands(node: Node) -> Sequence[Node]:
    return node.inputs if isinstance(node, Elementwise) else [node]


def stored_levels(array: Expression) -> list[Expression]:
    """The array, and the same on each coarser level that all its sources have."""
    node, found = array.node, [array]
    leaves = operands(node)
    for coarse in itertools.zip_longest(*map(_coarser, leaves)):
        shape = next(level.shape for level in coarse if level)
        inputs = [level or _narrowed(leaf, shape) for leaf, level in zip(leaves, coarse)]
        ready = [level for level in inputs if level and level.shape == shape]
        if len(ready) < len(inputs):
            break
        level = Elementwise(node.program, ready) if isinstance(node, Elementwise) else ready[0]
        if level.size < found[-1].node.size:
            found.append(_covering(array, level))
    return found


def _covering(array: Expression, level: Node) -> Expression:
    meta = array.meta
    for axis, (length, coarse) in enumerate(zip(array.shape, level.shape)):
        meta = meta.resampled(axis, length / coarse, (length / coarse - 1) / 2)
    return Expression(level, meta)


def _coarser(leaf: Node) -> Iterator[Node]:
    source, index_map = origin_of(leaf)
    for reader in _readers_above(source.reader) if isinstance(source, Source) else ():
        selections = list(map(_scaled, index_map.selections, source.shape, reader.shape))
        chosen = tuple(selection for selection in selections if selection is not None)
        if len(reader.shape) != len(source.shape) or len(chosen) < len(selections):
            return
        lengths = dict(zip(index_map.view_axes, map(len, chosen)))
        shape = tuple(lengths.get(axis, length) for axis, length in enumerate(leaf.shape))
        yield view(Source(reader), replace(index_map, shape=shape, selections=chosen))


def _readers_above(reader: Reader) -> Iterator[Reader]:
    request = reader.request
    if request is None or request.level < 0 or "DICOM" in reader.format:
        return
    for level in itertools.count(request.level + 1):
        try:
            coarser = open_path(*request._replace(level=level))[0]
        except (IndexError, FileNotFoundError):
            return
        if coarser.dtype != reader.dtype:
            return
        yield coarser


def _scaled(selection: Selection, length: int, coarse: int) -> Selection | None:
    # A movie that is being recorded may have grown since its first level was opened.
    if coarse >= length:
        return selection
    if (steps := selection.as_range()) is None:
        return None
    first, last = sorted((2 * steps[end] + 1) * coarse // (2 * length) for end in (0, -1))
    scaled = range(first, last + 1, max(abs(steps.step) * coarse // length, 1))
    return Selection.of_range(scaled if steps.step > 0 else scaled[::-1])


def _narrowed(leaf: Node, shape: Shape) -> Node | None:
    """An operand such as a frame's mean, if it is the same all along the axes that shrink."""
    source, index_map = origin_of(leaf)
    varying = (axis for axis in index_map.view_axes if axis is not None)
    if any(shape[axis] != leaf.shape[axis] for axis in varying):
        return None
    return View(source, replace(index_map, shape=shape))


def lazy_levels(array: Expression) -> list[Expression]:
    """Strided levels of `array`, down to one whose plane, and then whose volume, fits a texture."""
    room_bytes = int(tuning.viewed_level_share * setting("memory"))
    most = min(_MOST_VOXELS, room_bytes // array.dtype.itemsize)
    steps, found = [1] * array.ndim, list[Expression]()

    def lengths() -> list[int]:
        return [-(-length // step) for length, step in zip(array.shape, steps)]

    def is_too_large(rank: int, edge: int) -> bool:
        return max(lengths()[-rank:]) > edge or math.prod(lengths()[-rank:]) > max(most, 1)

    def add_level() -> None:
        found.append(getitem(array, tuple(slice(None, None, step) for step in steps)))

    if is_too_large(2, TEXTURE_EDGE):
        while is_too_large(2, _COARSEST_EDGE):
            steps[-2:] = [2 * step for step in steps[-2:]]
            add_level()
    if array.ndim > 2 and is_too_large(3, TEXTURE_EDGE):
        is_spatial = array.ndim - 3 in array.meta.spatial_axes
        while is_too_large(3, TEXTURE_EDGE):
            plane = max(lengths()[-2:])
            # A 2D view takes this level too, once the image is that small on the screen. Frames
            # are therefore skipped only where it is no more than an icon.
            depth = lengths()[-3]
            if plane >= (depth if is_spatial else min(depth, _ICON_EDGE)):
                steps[-2:] = [2 * step for step in steps[-2:]]
            else:
                steps[-3] *= 2
        add_level()
    return found
