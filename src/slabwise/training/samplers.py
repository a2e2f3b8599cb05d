"""Where patches are drawn.

A weighted draw takes two steps. A small index, which holds the running total of the weights over
the cells of a coarse grid, picks a cell. That one cell is then read, to pick a voxel. So the
chances are exact, and a draw costs about the same in a volume of any size.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.wrapping import is_lazy, to_expression
from slabwise.cache.entry import LARGE_BYTES, Entry
from slabwise.engine.computing import stream
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import Region, Shape, box_of, grown, whole
from slabwise.geometry.tuning import tuning
from slabwise.graph.barriers.passes import Constraints
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.nodes.sources import InMemory
from slabwise.runtime.progress import quietly
from slabwise.storage.stamps import digest
from slabwise.training.counts import SharedCounts
from slabwise.training.images import Image, Subject
from slabwise.training.items import Corner
from slabwise.training.subjects import naming

MAX_CLASSES = 256
_MOST_CELLS = 2**18


class UniformSampler:
    """Every position at which the patch lies inside the image is as likely.

    >>> import numpy as np, slabwise as sw
    >>> sw.UniformSampler()({"image": np.zeros((8, 3))}, (8, 4), np.random.default_rng(0))
    (0, 0)
    """

    def __call__(self, subject: Mapping[str, Any], size: Any, rng: np.random.Generator) -> Shape:
        subject, size = _placed(subject, size)
        return tuple(int(rng.integers(max(n - m, 0) + 1)) for n, m in zip(subject.shape, size))


class LabelSampler:
    """Centres patches on labelled voxels of the image `key`.

    A share `foreground` of the patches is centred on a non-zero voxel, and the rest lie anywhere.
    Or `probabilities`, such as `{0: 1, 1: 2, 2: 2}`, weighs the labels; those that a subject lacks
    are passed over, with one warning for each label. Where none is found the patch lies anywhere.
    Near an edge the patch moves inwards, and still holds the voxel.

    >>> import numpy as np, slabwise as sw
    >>> labels = np.zeros((50, 50), "u1")
    >>> labels[20, 30] = 1
    >>> sw.LabelSampler("seg", foreground=1)({"seg": labels}, (8, 8), np.random.default_rng(0))
    (16, 26)
    """

    @explaining_keywords
    def __init__(self, key: str, probabilities: Any = None, *, foreground: float = 0.67) -> None:
        if not isinstance(key, str) or isinstance(probabilities, float | int | str):
            raise TypeError(
                "give the label map's name, as in LabelSampler('seg', foreground=0.5) or "
                f"LabelSampler('seg', {{0: 1, 1: 2}}), not {key!r} and {probabilities!r}"
            )
        if not 0 <= foreground <= 1:
            raise ValueError(f"foreground must be from 0 to 1, not {foreground!r}")
        self._key, self._foreground = key, foreground
        self._shares: dict[Rule, float] = {_NON_ZERO: foreground}
        if probabilities is not None:
            is_named = isinstance(probabilities, Mapping)
            pairs = probabilities.items() if is_named else enumerate(probabilities)
            given = {_whole(label): float(share) for label, share in pairs}
            shares = list(given.values())
            if min(shares, default=-1) < 0 or not 0 < math.fsum(shares) < math.inf:
                raise ValueError(
                    f"probabilities must be finite, not negative and not all 0: {probabilities!r}"
                )
            if len(shares) > MAX_CLASSES:
                raise ValueError(
                    f"there are {len(shares):,} labels, and the limit is {MAX_CLASSES}"
                )
            self._shares = {label: share for label, share in sorted(given.items()) if share}
        self._told = SharedCounts(len(self._shares))

    def _index(self, subject: Subject) -> _Index:
        return _Index.of(subject, self._key, tuple(self._shares))

    def __call__(self, subject: Mapping[str, Any], size: Any, rng: np.random.Generator) -> Shape:
        subject, size = _placed(subject, size, self._key)
        index, shares = self._index(subject), list(self._shares.values())
        if lacking := np.flatnonzero(index.totals()[:, -1] == 0).tolist():
            self._tell(subject, [n for n in lacking if shares[n] and self._told.is_first(n)])
        if _NON_ZERO in self._shares:
            shares = [float(self._foreground > rng.random())]
        return index.corner(subject, shares, size, rng) or UniformSampler()(subject, size, rng)

    def _tell(self, subject: Subject, lacking: list[int]) -> None:
        if not lacking:
            return
        image, rules = subject._images[self._key], list(self._shares)
        labels = " or ".join(str(rules[number]) for number in lacking)
        what = "non-zero label" if labels == _NON_ZERO else f"label {labels}"
        who = f"subject {subject._number}" if subject._owner else "the subject"
        hint = ". Its values are floats: if they are only nearly whole, round them in prepare"
        warn(
            f"{who} has no {what} in {image}, so its patches are drawn elsewhere. Other subjects "
            f"that lack it are not reported{hint if image.dtype.kind == 'f' else ''}"
        )


class WeightedSampler:
    """Centres patches on voxels with chances in proportion to the image `key`.

    Where all weights are 0 the patch lies anywhere. Near an edge it moves inwards.

    >>> import numpy as np, slabwise as sw
    >>> sw.WeightedSampler("w")({"w": np.diag([0, 0, 0.5, 0])}, (1, 1), np.random.default_rng(0))
    (2, 2)
    """

    @explaining_keywords
    def __init__(self, key: str) -> None:
        self._key = key

    def _index(self, subject: Subject) -> _Index:
        return _Index.of(subject, self._key, (_WEIGHTS,))

    def __call__(self, subject: Mapping[str, Any], size: Any, rng: np.random.Generator) -> Shape:
        subject, size = _placed(subject, size, self._key)
        return self._index(subject).corner(subject, [1], size, rng) or UniformSampler()(
            subject, size, rng
        )


def map_of(sampler: Any) -> str | None:
    """The name of the image by which one of our samplers draws."""
    return sampler._key if isinstance(sampler, LabelSampler | WeightedSampler) else None


def _whole(label: Any) -> int:
    if isinstance(label, str) or int(label) != label:
        raise TypeError(f"the labels in probabilities must be whole numbers, not {label!r}")
    return int(label)


def _placed(subject: Mapping[str, Any], size: Any, key: str | None = None) -> tuple[Subject, Shape]:
    """A sampler of the user's may call ours with a dict of its own."""
    if not isinstance(subject, Subject):
        rank = len(size) if np.ndim(size) else None
        arrays = {
            name: to_expression(value)
            for name, value in subject.items()
            if is_lazy(value) or (isinstance(value, np.ndarray) and value.ndim >= (rank or 2))
        }
        subject = Subject(0, arrays, rank, sampled=key)
    return subject, tuple(size) if np.ndim(size) else (size,) * len(subject.shape)


_NON_ZERO, _WEIGHTS = "non-zero", "weights"
Rule = str | int
"""One of those two, or a label."""


def _weights(values: Values, rule: Rule, rank: int) -> Values:
    """Of each voxel, over all channels."""
    channels = tuple(range(values.ndim - rank))
    if rule == _WEIGHTS:
        if values.dtype.kind == "c" or not 0 <= values.min() <= values.max() < np.inf:
            raise ValueError("weights must be finite and not negative")
        return np.asarray(values.sum(channels, np.float64))
    found = values != 0 if rule == _NON_ZERO else values == rule
    if values.dtype.kind == "f" and rule == _NON_ZERO:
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
                dtype = np.float64 if rule == _WEIGHTS else np.int64
                weights = np.stack([part.sum(axis, dtype) for part in parts], axis)
            sums[number][place] = weights

    with quietly():
        stream(array.node, Constraints((*lead, *cell), 10), add, "indexing")
    return np.cumsum(sums.reshape(len(rules), -1), axis=1)


@contextlib.contextmanager
def _made(make: Callable[[], Values], is_for_all: bool) -> Iterator[Node]:
    yield InMemory(make())


class _Index(NamedTuple):
    image: Image
    cell: Shape
    rules: tuple[Rule, ...]
    load_totals: Callable[[], Values]

    @classmethod
    def of(cls, subject: Subject, key: str, rules: tuple[Rule, ...]) -> _Index:
        if key not in subject._images:
            raise KeyError(
                f"subject {subject._number} has no image {key!r}; it has {list(subject._images)}"
            )
        if (key, rules) not in subject._indexes:
            thumbnail = subject._thumbnails.get(key)
            image = thumbnail.image if thumbnail else subject._images[key]
            subject._indexes[key, rules] = cls._new(subject, image, rules)
        index: _Index = subject._indexes[key, rules]
        return index

    @classmethod
    def _new(cls, subject: Subject, image: Image, rules: tuple[Rule, ...]) -> _Index:
        cell = _cell_for(image.shape)
        make = functools.partial(_running_totals, image.arranged(), cell, rules)
        if not (source := image.entry or subject._entry_for(image)):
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
        """None if no rule with a share has any weight."""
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
    """A position, by its step in a running total."""
    return int(np.searchsorted(totals, (1 - rng.random()) * totals[-1]))
