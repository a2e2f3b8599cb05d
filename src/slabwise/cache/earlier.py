"""Takes over the values that the first generation of readers cached, where they are still right.

Its items have the names of ours, but for the mark. An item that passes is renamed, so it is checked
once. That release may share the folder, and whatever it adds is checked in the same way.

Nothing here knows what has changed in a reader: cached chunks are compared with what it gives now.
Where metadata decides the order of planes or files, all of them are compared. In a fixed layout, a
new scale, byte order or axis order shows in any chunk whose values vary, so one such chunk speaks
for the rest. Chunks of a store that hold one value only may have been out of reach, and are all
compared.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from slabwise.cache.blocks import Block, mappings
from slabwise.cache.description import Description
from slabwise.geometry.grids import Overlap, overlaps
from slabwise.geometry.regions import Box, Shape, box_of, box_shape, crop, region_of
from slabwise.graph.node import Node, Values
from slabwise.graph.nodes.sources import readers_of
from slabwise.graph.reader import Reader
from slabwise.runtime.threads import for_each
from slabwise.storage.cache_folder import MARK, Folder
from slabwise.storage.files import Damaged


class EarlierItems:
    """The items that the first generation of readers cached for one entry.

    Only a source's own values are taken over, and nothing that was computed from them.
    """

    def __init__(self, folder: Folder, about: Description) -> None:
        self._folder, self._about = folder, about
        self._are_right: dict[str, bool] = {}
        self._has_agreed = self._has_differed = False

    def take(
        self, item: str, box: Box, opener: Callable[[bool], AbstractContextManager[Node]]
    ) -> Block | None:
        """The block that stands for our `item`. If the source cannot be asked, that is raised."""
        folder, about = self._folder, self._about
        if not (about.is_source and about.nbytes and self._are_right.get(item, True)):
            return None
        path, earlier = (folder.path(about.name, n) for n in (item, item.replace(MARK, "", 1)))
        if not os.path.exists(earlier):
            self._are_right[item] = False
            return None
        with folder.making(path):
            block = mappings.use(earlier, box_shape(box), about.dtype)
            if block is not None and item not in self._are_right:
                with opener(False) as node:
                    (reader,) = readers_of([node])
                    is_right = self._is_right(reader, block, box)
                self._are_right[item] = is_right
            is_kept = block is not None and self._are_right[item]
            # Windows neither renames nor removes a file that is mapped.
            del block
            mappings.forget(earlier)
            if not is_kept:
                folder.discard_items(earlier)
                return mappings.use(path, box_shape(box), about.dtype)
            try:
                os.rename(earlier, path)
                del self._are_right[item]
            except OSError:
                path = earlier  # the block is used where it lies
            return mappings.use(path, box_shape(box), about.dtype)

    def _is_right(self, reader: Reader, block: Block, box: Box) -> bool:
        wrong: list[Overlap] = []

        def check(overlap: Overlap) -> None:
            is_sampled = not self._is_trusted(reader, overlap.cell)
            if not (is_sampled or _may_lack_chunks(reader)):
                return
            cached = np.empty(box_shape(box_of(overlap.in_cell)), reader.dtype)
            block.read_into(overlap.in_region, cached)
            is_even = _are_equal(cached, cached.reshape(-1)[:1]).all()
            # The parts of a virtual dataset need not end where its chunks do.
            has_gaps = "virtual" in reader.format and _are_equal(cached, _fill(reader)).any()
            if is_sampled or is_even or has_gaps:
                if not _are_equal(cached, _stored(reader, overlap)).all():
                    wrong.append(overlap)
                    self._has_differed = True
                elif not is_even:
                    self._has_agreed = True

        order = reader.stream_order or range(len(box))
        first, *others = sorted(
            overlaps(reader.grid, region_of(box)), key=lambda o: [o.cell[axis] for axis in order]
        )
        try:
            with reader.reading():
                check(first)
                remaining = itertools.takewhile(lambda _: not wrong, others)
                for_each(check, remaining, reader.concurrency)
        except Damaged:
            return False
        return not wrong

    def _is_trusted(self, reader: Reader, cell: Shape) -> bool:
        """Whether the chunks that were compared so far speak for this one."""
        is_last = all(i + 1 == len(partition) for i, partition in zip(cell, reader.grid))
        # A store's last chunk may be cut off or padded, which the others do not show.
        is_special = is_last and _may_lack_chunks(reader)
        has_evidence = self._has_agreed and not self._has_differed
        return reader.has_fixed_layout and has_evidence and not is_special


def _may_lack_chunks(reader: Reader) -> bool:
    """In these formats, what could not be reached was read as fill values."""
    return any(name in reader.format for name in ("Zarr", "N5", "HDF5"))


def _fill(reader: Reader) -> Values:
    return np.full((), reader.fill_value, reader.dtype)


def _stored(reader: Reader, overlap: Overlap) -> Values:
    part = box_of(overlap.in_cell)
    values = reader.read(overlap.cell, part if reader.reads_parts else None)
    if values is None:
        return _fill(reader)
    return values if reader.reads_parts else crop(values, part)


def _are_equal(a: Values, b: Values) -> Any:
    """NaN equals NaN."""
    return np.asarray((a == b) | ((a != a) & (b != b)))
