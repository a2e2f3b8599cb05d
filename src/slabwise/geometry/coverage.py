"""Which parts of an array some boxes cover."""

from __future__ import annotations

import math
from collections.abc import Sequence

from slabwise.geometry.regions import Box, Shape, box_shape


def whole_box(shape: Shape) -> Box:
    return tuple(slice(0, length) for length in shape)


def common(a: Box, b: Box) -> Box | None:
    """The box that lies in both, or None if they do not meet."""
    box = tuple(slice(max(p.start, q.start), min(p.stop, q.stop)) for p, q in zip(a, b))
    return box if all(part.start < part.stop for part in box) else None


def within(box: Box, outer: Box) -> Box:
    """`box`, counted from the first corner of `outer`."""
    return tuple(slice(p.start - q.start, p.stop - q.start) for p, q in zip(box, outer))


def uncovered(box: Box, others: Sequence[Box]) -> list[Box]:
    """Boxes that do not overlap, and that make up the part of `box` outside all `others`.

    >>> uncovered((slice(0, 9),), [(slice(2, 4),), (slice(4, 12),)])
    [(slice(0, 2, None),)]
    """
    left = [box]
    for other in others:
        left = [piece for part in left for piece in _without(part, other)]
    return left


def _without(box: Box, other: Box) -> list[Box]:
    if (shared := common(box, other)) is None:
        return [box]
    return [
        (*shared[:axis], part, *box[axis + 1 :])
        for axis, (own, cut) in enumerate(zip(box, shared))
        for part in (slice(own.start, cut.start), slice(cut.stop, own.stop))
        if part.start < part.stop
    ]


def joined(boxes: Sequence[Box], new: Box, most: int) -> list[Box]:
    """`boxes` and `new`, merged where two make one box. Only the `most` largest are kept."""
    rest = list(boxes)
    while pair := next(((own, both) for own in rest if (both := _union(own, new))), None):
        rest.remove(pair[0])
        new = pair[1]
    return sorted([*rest, new], key=lambda box: -math.prod(box_shape(box)))[:most]


def _union(a: Box, b: Box) -> Box | None:
    """The union of two boxes, or None if that is not itself a box."""
    both = tuple(slice(min(p.start, q.start), max(p.stop, q.stop)) for p, q in zip(a, b))
    touch = [p.start <= q.stop and q.start <= p.stop for p, q in zip(a, b) if p != q]
    return both if both in (a, b) or touch == [True] else None
