"""One subject's images on their common grid, and cutting patches from them."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.routines.indexing import getitem
from slabwise.array.routines.rearranging import transpose
from slabwise.cache.entry import entry_behind
from slabwise.cache.torchio_layout import check_signed, tensor_dtype
from slabwise.engine.prepared import Prepared
from slabwise.geometry.index_map import IndexMap
from slabwise.geometry.indices import IntArray
from slabwise.geometry.metadata.aligning import misplacement_mm
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.metadata.units import millimetres_in
from slabwise.geometry.regions import Box, Shape, box_shape, crop, region_of
from slabwise.graph.node import Values
from slabwise.graph.nodes.sources import InMemory, blank
from slabwise.image.masks import overlay
from slabwise.runtime.buffers import allocate, copy_rows
from slabwise.runtime.progress import quietly
from slabwise.training.subjects import Opened, Subjects, file_of, naming

PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
LARGEST_MATRIX = 16
_LEAST_THUMBNAIL_FACTOR = 1.9
_ROUNDING = 1
Pad = str | int | float
"""A constant, or one of the other modes."""


def _cut_axes(meta: Meta, rank: int) -> list[int]:
    """The axes along which a patch of `rank` axes is cut. The others are its channels."""
    spatial = list(meta.spatial_axes)
    if len(spatial) < rank:
        # A size may have an entry for wells or positions too, such as 1 for one of them at a time.
        chosen = meta.axes_for(rank) or spatial
        return spatial if {"t", "c"} & {meta.axes[i].name for i in chosen} else list(chosen)
    is_said = any(meta.axes[i].name or meta.axes[i].is_space for i in spatial[:-rank])
    return spatial if is_said else spatial[-rank:]


class Image:
    """An array seen as its channel axes, and then the subject's spatial axes."""

    def __init__(
        self, number: int, name: str, array: Expression, rank: int, names: list[str | None]
    ) -> None:
        """Spatial axes are put in the order of `names`, if they have those names."""
        self.number, self.name, self.array, self.file = number, name, array, file_of(array)
        spatial = _cut_axes(array.meta, rank)
        own = [array.meta.axes[axis].usual_name for axis in spatial]
        if all(own) and set(own) == set(names) and len(set(own)) == len(own):
            spatial = [spatial[own.index(name)] for name in names]
        self.spatial, self.shape = spatial, tuple(array.shape[axis] for axis in spatial)
        self._order = [axis for axis in range(array.ndim) if axis not in spatial] + spatial
        self._lead = tuple(array.shape[axis] for axis in self._order[: -len(spatial) or None])
        self._back = sorted(range(array.ndim), key=self._order.__getitem__)
        self.channels, self.dtype = math.prod(self._lead), tensor_dtype(array.dtype)
        self.entry = entry_behind(array.node)
        self.is_label = array.meta.kind == "labels"
        self.is_discrete = self.is_label or array.dtype == bool

    @functools.cached_property
    def _prepared(self) -> Prepared:
        return Prepared(self.array.node)

    def __str__(self) -> str:
        return f"{self.name!r} ({self.file})" if self.file else repr(self.name)

    @property
    def names(self) -> list[str | None]:
        return [self.array.meta.axes[axis].usual_name for axis in self.spatial]

    def arranged(self) -> Expression:
        return transpose(self.array, self._order)

    def grid(self) -> Meta:
        """The spatial axes alone. A length that has become a channel is a spare step."""
        meta = self.array.meta
        others = (meta.axes[axis] for axis in self._order if axis not in self.spatial)
        spare = tuple(axis.world_step for axis in others if axis.world_step) + meta.spare_steps
        axes = tuple(replace(meta.axes[axis], is_space=True) for axis in self.spatial)
        return Meta(axes, world_corner=meta.world_corner, spare_steps=spare)

    def affine(self) -> NDArray[np.float64] | None:
        grid = self.grid()
        return grid.affine if len(grid.axes) <= 3 else None

    def spacing(self) -> list[float]:
        """In millimetres where the unit is known. NaN where the spacing is not."""
        axes = (self.array.meta.axes[axis] for axis in self.spatial)
        return [
            a.spacing * (millimetres_in(a.unit) or 1) if a.is_calibrated else math.nan for a in axes
        ]

    def patch(self, corner: Shape, size: Shape, pad: Pad) -> Values:
        self.cut(corner, out := allocate((self.channels, *size), self.dtype), pad)
        return out

    def block(self, box: Box, pad: Pad) -> Values:
        """The channel axes and a box, which may be a read-only view of the cache or of an array."""
        is_inside = all(part.start >= 0 and part.stop <= n for part, n in zip(box, self.shape))
        is_plain = self.array.dtype != np.uint64 and (
            self.entry or isinstance(self.array.node, InMemory)
        )
        if not (is_inside and is_plain):
            return self.patch(tuple(part.start for part in box), box_shape(box), pad)
        parts, node = (*(slice(0, length) for length in self._lead), *box), self.array.node
        box = tuple(parts[i] for i in self._back)
        with naming(self.number, self.name, self.file), quietly():
            values = crop(node.values, box) if isinstance(node, InMemory) else self.entry.read(box)  # type: ignore[union-attr]
        return np.require(values, self.array.dtype, "A").transpose(self._order)

    def cut(self, corner: Shape, out: Values, pad: Pad) -> None:
        """Fills `out`, whose first axis is the channels. It may reach beyond the image."""
        size = out.shape[1:]
        out = out.reshape(*self._lead, *size)
        box = tuple(slice(c, c + n) for c, n in zip(corner, size))
        with naming(self.number, self.name, self.file):
            if all(part.start >= 0 and part.stop <= n for part, n in zip(box, self.shape)):
                self._read(box, out)
            elif isinstance(pad, str):
                self._cut_folded(box, out, pad)
            else:
                self._cut_with_constant(box, out, pad)

    def _cut_with_constant(self, box: Box, out: Values, pad: Pad) -> None:
        out[...] = pad
        inside = tuple(slice(max(p.start, 0), min(p.stop, n)) for p, n in zip(box, self.shape))
        if all(part.start < part.stop for part in inside):
            place = (slice(i.start - p.start, i.stop - p.start) for i, p in zip(inside, box))
            self._read(inside, crop(out, (*map(slice, self._lead), *place)))

    def _cut_folded(self, box: Box, out: Values, pad: Any) -> None:
        """Reads each stretch of the image that the padding repeats, and nothing between them."""
        stretches, picks = [], []
        for part, length in zip(box, self.shape):
            before, after = max(-part.start, 0), max(part.stop - length, 0)
            padded = np.pad(np.arange(length), (before, after), pad)
            needed, pick = np.unique(
                padded[part.start + before : part.stop + before], return_inverse=True
            )
            ends = [0, *(np.flatnonzero(np.diff(needed) > 1) + 1).tolist(), len(needed)]
            stretches.append(
                [
                    (slice(int(needed[a]), int(needed[b - 1]) + 1), slice(a, b))
                    for a, b in itertools.pairwise(ends)
                ]
            )
            picks.append(pick)
        values = np.empty((*self._lead, *(own[-1][1].stop for own in stretches)), out.dtype)
        for pairs in itertools.product(*stretches):
            source, place = zip(*pairs)
            self._read(source, values[(..., *place)])
        for axis, pick in enumerate(picks, len(self._lead)):
            values = values.take(pick, axis)
        out[...] = values

    def _read(self, box: Box, out: Values) -> None:
        parts = (*(slice(0, length) for length in self._lead), *box)
        box, out, node = (
            tuple(parts[i] for i in self._back),
            out.transpose(self._back),
            self.array.node,
        )
        with quietly():
            if self.entry:
                self.entry.read_into(box, out)
            elif isinstance(node, InMemory):
                copy_rows(crop(node.values, box), out)
            else:
                out[...] = self._prepared.compute(IndexMap.of_region(region_of(box)))
        check_signed(node.dtype, out)


class Thumbnail(NamedTuple):
    """A sampler's map that is coarser than the images."""

    image: Image
    edges: list[IntArray]
    """Along each axis, the images' first voxel in each of its own, and then the end."""


def _is_coarser(small: Image, large: Image) -> bool:
    """Whether `small` is a thumbnail of `large`, smaller by a factor of about 2 or more.

    A smaller difference is more likely a mistake. A map that says nothing of its place must also
    have the image's proportions.
    """
    ratios = np.divide(large.shape, small.shape)
    if small.channels > 1 or ratios.min() < 1 or ratios.max() < _LEAST_THUMBNAIL_FACTOR:
        return False
    if not np.isnan(small.spacing()).all():
        return True
    return bool(
        np.abs(np.divide(large.shape, ratios.max()) - small.shape).max()
        <= _ROUNDING + 0.02 * max(small.shape)
    )


class Subject(dict[str, Any]):
    """What a sampler gets: the plain values, and the images as lazy arrays.

    Their axes are the channel axes, if any, and then the spatial ones, whose lengths are `shape`.
    """

    def __init__(
        self,
        number: int,
        opened: Opened,
        rank: int | None,
        owner: Subjects | None = None,
        sampled: str | None = None,
    ) -> None:
        """`rank` is the number of spatial axes, if the patch size says it.

        `sampled` names the sampler's map, which alone may be a thumbnail's.
        """
        arrays = {name: value for name, value in opened.items() if isinstance(value, Expression)}
        is_guessed = rank is None
        if rank is None:
            ranks = {name: len(array.meta.spatial_axes) for name, array in arrays.items()}
            rank = max(ranks[lowest := min(ranks, key=ranks.__getitem__)], 1)
            if rank == 2 < max(ranks.values()) and arrays[lowest].node.size <= LARGEST_MATRIX:
                raise ValueError(
                    f"subject {number}: {lowest!r} has the shape {arrays[lowest].shape}, and is "
                    "taken for an image; to keep it as a plain value, give it as a list"
                )
        self._number, self._images = number, dict[str, Image]()
        self._indexes: dict[Any, Any] = {}
        names: list[str | None] = []
        for name, array in arrays.items():
            self._images[name] = image = Image(number, name, array, rank, names)
            names = names if any(names) else image.names
            with naming(number, name, image.file):
                _check(image, rank, is_guessed)
        self._thumbnails: dict[str, Thumbnail] = {}
        others = [image for image in self._images.values() if image.name != sampled]
        if sampled in self._images and others and _is_coarser(self._images[sampled], others[0]):
            with naming(number, sampled, self._images[sampled].file):
                self._enlarge(self._images[sampled], others[0])
        # An image without a place agrees with any, so it cannot stand for the others.
        for first, image in itertools.combinations(self._images.values(), 2):
            if problem := _difference(first, image):
                remedy = f"sw.resample(s[{image.name!r}], like=s[{first.name!r}])"
                if image.affine() is None and image.shape != first.shape == image.shape[::-1]:
                    remedy = f"s[{image.name!r}].T, if its axes are only reversed"
                raise ValueError(
                    f"subject {number}: {image} is on another grid than {first}: {problem}; put it "
                    f"there in prepare, with {remedy}"
                )
        # The one that says most about where the subject lies.
        self._first = min(
            self._images.values(),
            key=lambda image: (image.affine() is None, bool(np.isnan(image.spacing()).all())),
        )
        self.shape, self._owner = self._first.shape, owner
        super().__init__(opened)
        self.update({name: Array(image.arranged()) for name, image in self._images.items()})

    def _enlarge(self, coarse: Image, like: Image) -> None:
        """Patches of the map are cut from it as it lies on the image. Draws use it as it is."""
        grid = Expression(blank(like.shape, coarse.array.dtype), like.grid())
        placed = overlay(coarse.arranged(), grid)
        inside = [np.flatnonzero(np.diff(edges)) for edges in placed.edges]
        box = tuple(slice(own[0], own[-1] + 1) if own.size else slice(0, 1) for own in inside)
        edges = [own[part.start : part.stop + 1] for own, part in zip(placed.edges, box)]
        large = placed.on_grid().broadcast_to(like.shape).node
        arrays = (
            getitem(placed.values, box),
            Expression(large, replace(grid.meta, kind=coarse.array.meta.kind)),
        )
        small, self._images[coarse.name] = (
            Image(coarse.number, coarse.name, own, len(like.shape), like.names) for own in arrays
        )
        self._thumbnails[coarse.name] = Thumbnail(small, edges)


def _check(image: Image, rank: int, is_guessed: bool) -> None:
    array = image.array
    if array.dtype.kind not in "biufc":
        raise TypeError(f"patches must hold numbers, not {array.dtype}")
    if not array.node.size:
        raise ValueError(f"it is empty: its shape is {array.shape}")
    if len(image.spatial) != rank:
        raise ValueError(
            f"it has {len(image.spatial)} spatial axes in its shape {array.shape}, where {rank} "
            "are expected; give size one entry for each, which may be 1, or name them with spatial="
        )
    if is_guessed and rank > 3:
        raise ValueError(
            f"it has {rank} axes and none is named t or c; give size one entry for each spatial "
            "axis, and the leading ones are taken as channels"
        )


def _difference(first: Image, other: Image) -> str | None:
    if first.shape != other.shape:
        return f"its shape is {other.shape}, not {first.shape}"
    if first.affine() is not None and other.affine() is not None:
        farthest = misplacement_mm(first.grid(), other.grid(), first.shape)
        return f"its affine puts voxels up to {farthest:.3g} mm elsewhere" if farthest else None
    a, b = np.abs(first.spacing()), np.abs(other.spacing())
    if (np.abs(a - b) > 1e-3 * a).any():
        return f"its spacing is {tuple(b.tolist())}, not {tuple(a.tolist())}"
    return None
