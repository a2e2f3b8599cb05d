"""Chooses the chunks and shards of a stored array.

The choice depends on the shape, the item size, the kinds of the axes, the wanted access and the
source's chunks. It never depends on the budget or the number of workers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from slabwise.geometry.grids import NaturalGrid
from slabwise.geometry.indices import Stride
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.regions import Shape, even_edge, resized, slab_shape

ACCESS_PATTERNS = ("auto", "slices", "blocks", "series")
SHARDED_CHUNK_BYTES = 2**19
"""Decodes in under a millisecond, and still dwarfs the cost of finding it."""
FILE_CHUNK_BYTES = 2**21
"""For formats that spend a whole file on each chunk."""
SHARD_BYTES = 2**28
CHUNKS_PER_SHARD = 2**14
_PICTURE_EDGE = 32
_SLAB_DEPTH = 16
_DEEPEST_GROWING_EDGE = 64
_SMALLEST_GROWING_BYTES = 2**15


def choose_chunks(
    shape: Shape, itemsize: int, meta: Meta, access: str, chunk_bytes: int, source: NaturalGrid
) -> Shape:
    """A chunk shape of about `chunk_bytes` that suits `access`."""
    if access not in ACCESS_PATTERNS:
        raise ValueError(f"access must be one of {', '.join(ACCESS_PATTERNS)}, not {access!r}")
    if not shape:
        return ()
    size = max(chunk_bytes // max(itemsize, 1), 1)
    chunks = [1] * len(shape)
    plane, volume = plane_axes(shape, meta), meta.spatial_axes[-3:]
    is_picture = len(plane) == 2 and all(shape[i] >= _PICTURE_EDGE for i in plane)

    def spread(axes: Sequence[int], limit: int = size) -> None:
        """Gives `axes` edges as equal as their lengths allow, out of the size that is left."""
        for done, axis in enumerate(sorted(axes, key=lambda i: shape[i])):
            room = size // (math.prod(chunks) // chunks[axis])
            edge = min(int(room ** (1 / (len(axes) - done)) + 1e-9), limit)
            chunks[axis] = _suited_edge(shape[axis], edge, source, axis)

    # Colour samples after the plane's axes are always read together.
    spread([i for i in range(max(plane, default=0) + 1, len(shape)) if shape[i] <= 4])
    if access == "series":
        time = meta.find("t") or 0
        spread([time])
        spread([i for i in plane if i != time])
    elif access == "slices" or (access == "auto" and is_picture and _is_movie(shape, meta)):
        spread(plane)
    elif access == "auto" and is_picture:
        spread([i for i in volume if i not in plane], _SLAB_DEPTH)
        spread(plane)
    else:
        spread(volume)
    # Small planes leave a chunk too small to be worth its overhead: stack several.
    for axis in reversed(range(len(shape))):
        if math.prod(chunks) * 8 <= size and chunks[axis] == 1:
            spread([axis], size // (4 * math.prod(chunks)))
    return tuple(chunks)


def growing_chunks(
    shape: Shape, itemsize: int, meta: Meta, access: str, chunk_bytes: int, axis: int
) -> Shape:
    """As `choose_chunks`, for an array that grows along `axis`.

    An append rewrites the chunks that it shares with earlier frames, so only small frames share
    any, unless `access` asks for that.
    """
    free, is_deep = (None,) * len(shape), access in ("blocks", "series")
    shape = resized(shape, axis, _DEEPEST_GROWING_EDGE if is_deep else 1)
    chunks = choose_chunks(shape, itemsize, meta, access, chunk_bytes, free)
    frames = _SMALLEST_GROWING_BYTES // max(math.prod(chunks) * itemsize, 1)
    return resized(chunks, axis, chunks[axis] * max(frames, 1))


def as_first_read(meta: Meta) -> Meta:
    """The axes as release 0.1.0 saw them: by exact names, and all space but "t" and "c"."""
    names = [axis.name if axis.name in tuple("tczyx") else None for axis in meta.axes]
    return Meta(tuple(Axis(name, is_space=name not in ("t", "c")) for name in names))


def plane_axes(shape: Shape, meta: Meta) -> list[int]:
    """The axes of the picture that a viewer shows."""
    spatial, names = list(meta.spatial_axes), meta.usual_names
    if "y" in names and "x" in names:
        return sorted((names.index("y"), names.index("x")))
    has_samples = len(spatial) > 2 and shape[spatial[-1]] <= 4
    return spatial[-3:-1] if has_samples else spatial[-2:]


def _is_movie(shape: Shape, meta: Meta) -> bool:
    names = meta.usual_names
    return "t" in names or sum(name != "c" and n > 1 for name, n in zip(names, shape)) > 3


def _suited_edge(length: int, wanted: int, source: NaturalGrid, axis: int) -> int:
    """An edge near `wanted`; if possible one that lets a region hold whole chunks of both."""
    wanted, partition = max(wanted, 1), source[axis]
    even = even_edge(length, wanted)
    if partition is None or length <= wanted or not isinstance(partition.cuts, Stride):
        return even
    period = partition.longest
    if len(partition) == 1 or even % period == 0 or period % even == 0:
        return even
    if period <= wanted:
        return period * even_edge(-(-length // period), wanted // period)
    divisors = (edge for edge in range(wanted, wanted // 2, -1) if period % edge == 0)
    return next(divisors, even)


def choose_shards(shape: Shape, chunks: Shape, itemsize: int) -> Shape | None:
    """Whole chunks, neighbours in C order, in files of up to `SHARD_BYTES` before compression."""
    counts = tuple(-(-length // edge) for length, edge in zip(shape, chunks))
    wanted = min(SHARD_BYTES // max(math.prod(chunks) * itemsize, 1), CHUNKS_PER_SHARD)
    per_shard = slab_shape(counts, wanted)
    if math.prod(per_shard) == 1:
        return None
    return tuple(count * edge for count, edge in zip(per_shard, chunks))


def dividing_edge(length: int, wanted: int) -> int:
    """The divisor of `length` that is nearest to `wanted`, by ratio."""
    low = [n for n in range(1, min(math.isqrt(length), 2**20) + 1) if length % n == 0]
    return min([*low, *(length // n for n in low)], key=lambda n: abs(math.log(n / wanted)))
