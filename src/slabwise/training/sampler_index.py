"""Draws a voxel of a map, by its weight or its label.

A weighted draw takes two steps. A small index, which holds the running total of the weights over
the cells of a coarse grid, picks a cell. That one cell is then read, to pick a voxel. So the
chances are exact, and a draw costs about the same in a volume of any size.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from slabwise.array.expression import Expression
from slabwise.cache.entry import LARGE_BYTES, Entry
from slabwise.engine.computing import stream
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import Region, Shape, box_of, grown, whole
from slabwise.geometry.tuning import tuning
from slabwise.graph.barriers.passes import Constraints
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.nodes.sources import InMemory
from slabwise.runtime.progress import quietly
from slabwise.storage.stamps import digest
from slabwise.training.images import Image, Subject
from slabwise.training.items import Corner
from slabwise.training.subjects import naming

_MOST_CELLS = 2**18

NON_ZERO, WEIGHTS = "non-zero", "weights"
Rule = str | int
"""How voxels are weighed: one of those two, or the label that a voxel must have."""


def _weights(values: Values, rule: Rule, rank: int) -> Values:
    """The weight of each voxel, over all channels."""
    channels = tuple(range(values.ndim - rank))
    if rule == WEIGHTS:
        if values.dtype.kind == "c" or not 0 <= values.min() <= values.max() < np.inf:
            raise ValueError("weights must be finite and not negative")
        return np.asarray(values.sum(channels, np.float64))
    found = values != 0 if rule == NON_ZERO else values == rule
    if values.dtype.kind == "f" and rule == NON_ZERO:
        # Some programs write NaN outside a mask.
        found &= ~np.isnan(values)
    elif values.dtype.kind == "f" and values.dtype.type(rule).item() != rule:
        # To compare them, NumPy has rounded the label to the map's float type.
        found = np.zeros_like(found)
    return np.asarray(found.any(channels) if channels else found)


def _cell_for(shape: Shape) -> Shape:
    def is_enough(cell: Shape) -> bool:
        is_coarse = math.prod(_counts(shape, cell)) <= _MOST_CELLS
        return is_coarse and math.prod(cell) >= tuning.smallest_sampler_cell_size

    return grown((1,) * len(shape), shape, is_enough)


def _counts(shape: Shape, cell: Sequence[int]) -> Shape:
    return tuple(-(-length // edge) for length, edge in zip(shape, cell))


def _running_totals(array: Expression, cell: Shape, rules: tuple[Rule, ...]) -> Values:
    rank, lead = len(cell), array.shape[: -len(cell)]
    sums = np.zeros((len(rules), *_counts(array.shape[-rank:], cell)))

    def add(region: Region, values: Sequence[Values], run: Run) -> None:
        box = box_of(region)[-rank:]
        place = tuple(slice(p.start // edge, -(-p.stop // edge)) for p, edge in zip(box, cell))
        for number, rule in enumerate(rules):
            run.check()
            weights = _weights(values[0], rule, rank)
            for axis, edge in enumerate(cell):
                parts = np.split(weights, range(edge, weights.shape[axis], edge), axis)
                dtype = np.float64 if rule == WEIGHTS else np.int64
                weights = np.stack([part.sum(axis, dtype) for part in parts], axis)
            sums[number][place] = weights

    with quietly():
        stream(array.node, Constraints((*lead, *cell), 10), add, "indexing")
    return np.cumsum(sums.reshape(len(rules), -1), axis=1)


@contextlib.contextmanager
def _made(make: Callable[[], Values], is_for_all: bool) -> Iterator[Node]:
    yield InMemory(make())


def _source_entry(subject: Subject, image: Image) -> Entry | None:
    """The entry that an image has in the cache, or would have. Its index is named after it."""
    owner = subject._owner
    if image.entry or not (owner and owner.folder and image.file):
        return image.entry
    return owner.entry_for(image.array, subject._number, image.name, "index")


class SamplerIndex(NamedTuple):
    """The running totals of one map's weights over its cells, with one row for each rule."""

    image: Image
    cell: Shape
    rules: tuple[Rule, ...]
    load_totals: Callable[[], Values]

    @classmethod
    def of(cls, subject: Subject, key: str, rules: tuple[Rule, ...]) -> SamplerIndex:
        if key not in subject._images:
            raise KeyError(
                f"subject {subject._number} has no image {key!r}; it has {list(subject._images)}"
            )
        if (key, rules) not in subject._indexes:
            thumbnail = subject._thumbnails.get(key)
            image = thumbnail.image if thumbnail else subject._images[key]
            subject._indexes[key, rules] = cls._new(subject, image, rules)
        index: SamplerIndex = subject._indexes[key, rules]
        return index

    @classmethod
    def _new(cls, subject: Subject, image: Image, rules: tuple[Rule, ...]) -> SamplerIndex:
        cell = _cell_for(image.shape)
        make = functools.partial(_running_totals, image.arranged(), cell, rules)
        if not (source := _source_entry(subject, image)):
            return cls(image, cell, rules, functools.cache(make))
        shape = len(rules), math.prod(_counts(image.shape, cell))
        name = digest("index", source.about.name, image.spatial, cell, rules)
        about = replace(
            source.about,
            name=name,
            shape=shape,
            dtype=np.dtype(float),
            meta=Meta.blank(2),
            pieces=None,
            is_source=False,
        )
        entry = Entry(source.folder, about, functools.partial(_made, make), LARGE_BYTES)
        return cls(
            image, cell, rules, functools.cache(lambda: entry.read(box_of(whole(shape))).copy())
        )

    def totals(self) -> Values:
        with naming(self.image.number, self.image.name, self.image.file):
            return self.load_totals()

    def corner(
        self, subject: Subject, shares: Sequence[float], size: Shape, rng: np.random.Generator
    ) -> Shape | None:
        """Draws a patch's corner, or returns None if no rule with a share has any weight."""
        image, cell, totals = self.image, self.cell, self.totals()
        chances = np.cumsum(np.multiply(shares, totals[:, -1] > 0, dtype=float))
        if not chances[-1]:
            return None
        rule = _drawn(chances, rng)
        place = np.unravel_index(_drawn(totals[rule], rng), _counts(image.shape, cell))
        start = tuple(int(i) * edge for i, edge in zip(place, cell))
        shape = tuple(min(edge, n - first) for edge, n, first in zip(cell, image.shape, start))
        image.cut(start, values := np.empty((image.channels, *shape), image.dtype), 0)
        weights = _weights(values, self.rules[rule], len(shape))
        voxel = np.unravel_index(_drawn(np.cumsum(weights, dtype=float), rng), shape)
        drawn = tuple(first + int(i) for first, i in zip(start, voxel))
        if thumbnail := subject._thumbnails.get(image.name):
            spans = ((own[i], own[i + 1]) for own, i in zip(thumbnail.edges, drawn))
            drawn = tuple(int(rng.integers(low, max(high, low + 1))) for low, high in spans)
        corner = Corner(
            max(min(at - edge // 2, n - edge), 0) for at, edge, n in zip(drawn, size, subject.shape)
        )
        corner.voxel = drawn
        return corner


def _drawn(totals: Values, rng: np.random.Generator) -> int:
    """Draws a position, with a chance in proportion to its step in the running total."""
    return int(np.searchsorted(totals, (1 - rng.random()) * totals[-1]))
