"""Computes a lazy mask into bits, without ever holding its booleans."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from slabwise.engine.computing import check_fit, stream
from slabwise.geometry import masks
from slabwise.geometry.indices import Indices
from slabwise.geometry.regions import Region, box_of, slab_shape, tiles
from slabwise.graph.barriers.passes import Constraints
from slabwise.graph.node import Node, Run, Values

_REPACKED_BYTES = 2**17


def compute_mask(node: Node) -> Indices:
    """The flat positions at which a boolean node is true."""
    values = node.values_in_memory() if node.size else np.zeros(0, bool)
    if values is not None:
        return masks.from_mask(values)
    shape = node.shape or (1,)
    check_fit(node.size // 4, "mask")
    # Each row starts on a byte of its own, so that no two regions write to the same byte.
    rows = np.zeros((*shape[:-1], -(-shape[-1] // 8)), np.uint8)

    def pack(region: Region, values: Sequence[Values], run: Run) -> None:
        box = box_of(region) or (slice(0, 1),)
        packed = np.packbits(np.atleast_1d(values[0]), axis=-1, bitorder="little")
        rows[box[:-1]][..., box[-1].start // 8 :][..., : packed.shape[-1]] = packed

    unit = (*(1,) * (len(node.shape) - 1), 8) if node.shape else None
    stream(node, Constraints(unit, 1), pack, "reading the mask")
    bits, rows = masks.blank_bits(node.size), rows.reshape(-1, rows.shape[-1])
    for lines, columns in tiles(rows.shape, slab_shape(rows.shape, _REPACKED_BYTES)):
        count = min(8 * columns.stop, shape[-1]) - 8 * columns.start
        flags = np.unpackbits(rows[lines, columns], axis=1, count=count, bitorder="little")
        masks.set_flags(bits, lines.start * shape[-1] + 8 * columns.start, flags)
    return masks.from_bits(bits)
