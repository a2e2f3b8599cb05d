"""Reads from the members of a stack or a joined image, whose chunks may differ from its own."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from slabwise.geometry.grids import cell_box, overlaps
from slabwise.geometry.regions import Box, box_of, box_shape, crop, region_of
from slabwise.graph.reader import Reader
from slabwise.runtime.buffers import allocate


def read_box(reader: Reader, box: Box) -> NDArray[Any]:
    """The values in `box`, whichever of the reader's chunks it overlaps."""
    wanted, out = list(overlaps(reader.grid, region_of(box))), None
    for cell, in_box, in_cell in wanted:
        values = reader.read(cell, box_of(in_cell) if reader.reads_parts else None)
        if values is not None and not reader.reads_parts:
            values = crop(values, box_of(in_cell))
        # A view of a larger chunk would hold more in the cache than is counted.
        is_alone = len(wanted) == 1 and (reader.reads_parts or cell_box(reader.grid, cell) == box)
        if values is not None and is_alone:
            return values
        out = allocate(box_shape(box), reader.dtype) if out is None else out
        crop(out, in_box)[...] = reader.fill_value if values is None else values
    assert out is not None
    return out
