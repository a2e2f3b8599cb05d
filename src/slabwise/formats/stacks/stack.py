"""Many files of one shape and dtype, as one array. Each is opened when it is first read."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.bases.boxes import read_box
from slabwise.formats.container import Opened
from slabwise.formats.stacks.listing import Listing
from slabwise.geometry.grids import Partition, cell_box
from slabwise.geometry.messages.warning import warn, warning_once
from slabwise.geometry.metadata.aligning import misplacement_mm
from slabwise.geometry.metadata.attributes import Attrs, describes_values, scales
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.regions import Box, Shape, check_shape
from slabwise.graph.reader import Reader
from slabwise.storage.stamps import Watch

CHECKED_ON_OPENING = 32
_KEPT_OPEN = 512
_MOST_DRIFT = 0.25
"""As a share of a file's extent."""


def open_stack(
    listing: Listing, name: str, open_member: Callable[[str], Opened], watch: Watch
) -> Opened:
    given: set[Hashable] = set()
    first, meta = _saying_once(open_member, given, listing.paths[0])
    attrs = {key: value for key, value in meta.attrs.items() if describes_values(key, value)}
    open_member = functools.partial(_comparing_scales, open_member, listing.paths[0], attrs)
    open_member = functools.partial(_saying_once, open_member, given)
    reader = StackReader(listing, name, open_member, first, watch)
    is_placed, count = meta.affine is not None, len(listing.paths)
    others = list(range(1, count)) if is_placed else _suspects(listing.paths, first)
    is_described = attrs or any(axis.is_calibrated for axis in meta.axes)
    if is_described and count - 1 not in (0, *others):
        others.append(count - 1)
    apart: set[int] = set()
    for number in others:
        other = reader.open_member(number)[1]
        attrs = {k: v for k, v in attrs.items() if repr(v) == repr(other.attrs.get(k))}
        if other.affine is None:
            apart.update(_axes_apart(meta, other, first.shape))
        if is_placed and (other.affine is None or misplacement_mm(meta, other, first.shape)):
            warn(
                f"{listing.paths[number]} lies elsewhere in space than {listing.paths[0]}, so "
                "the stack has no affine"
            )
            meta, is_placed = meta.without_affine(), False
        if (agreed := _agreed(meta.axes, other.axes)) != meta.axes and not is_placed:
            warn(
                f"{listing.paths[number]} has other axes or another voxel size than "
                f"{listing.paths[0]}, so the stack does not state them"
            )
            meta = replace(meta, axes=agreed, channel_names=None)
    if meta.spare_steps:
        # The distance between planes is not known.
        meta = meta.without_affine()
    if clash := set(filter(None, listing.names)) & set(meta.names or ()):
        raise ValueError(f"{name} names the axis {clash.pop()!r}, which each file has already")
    # Files that lie side by side are tiles or wells, and not the slices of a volume.
    is_space = False if apart and listing.names == (None,) else None
    axes = (
        *(Axis(axis_name, is_space=is_space) for axis_name in listing.names),
        *(replace(a, origin=0.0) if i in apart else a for i, a in enumerate(meta.axes)),
    )
    names = listing.channel_names or meta.channel_names
    return reader, replace(meta, axes=axes, channel_names=names, attrs=attrs, fill_value=None)


def _saying_once(open_member: Callable[[str], Opened], given: set[Hashable], path: str) -> Opened:
    """Opens a file, without repeating a warning that another file of the stack has given."""
    with warning_once(given):
        return open_member(path)


def _comparing_scales(
    open_member: Callable[[str], Opened], first: str, first_attrs: Attrs, path: str
) -> Opened:
    """Opens a file, and warns if it scales its values in another way than the first one does."""
    reader, meta = open_member(path)
    for key, value in (*first_attrs.items(), *meta.attrs.items()):
        if scales(key, value) and repr(first_attrs.get(key)) != repr(meta.attrs.get(key)):
            warn(
                f"{path} has another {key} than {first}, so what one states does not hold for "
                "the stack, whose values are read as they are stored; open the files one by one"
            )
    return reader, meta


def _axes_apart(mine: Meta, theirs: Meta, shape: Shape) -> list[int]:
    """The spatial axes along which two files lie further apart than a stage drifts."""
    pairs = ((i, mine.axes[i], theirs.axes[i]) for i in mine.spatial_axes)
    return [
        i
        for i, a, b in pairs
        if mine.affine is None
        and a.unit == b.unit
        and shape[i] > 1
        and abs(a.origin - b.origin) > _MOST_DRIFT * shape[i] * abs(a.spacing)
    ]


def _agreed(mine: Sequence[Axis], theirs: Sequence[Axis]) -> tuple[Axis, ...]:
    """`mine`, without what `theirs` contradict."""
    axes = []
    for a, b in zip(mine, theirs):
        is_alike = a.unit == b.unit and math.isclose(a.spacing, b.spacing, rel_tol=1e-4)
        if a.name and b.name and a.name != b.name:
            a = Axis()
        elif a.is_calibrated and b.is_calibrated and not is_alike:
            a = a.without_place()
        axes.append(a)
    return tuple(axes)


def _suspects(paths: Sequence[str], first: Reader) -> list[int]:
    """The files to check now: all if they are few, else those of the most unusual sizes."""
    if len(paths) <= CHECKED_ON_OPENING or first.concurrency > 1:
        return list(range(1, min(len(paths), CHECKED_ON_OPENING)))
    sizes = np.array([os.path.getsize(path) for path in paths])
    oddness = np.abs(sizes - np.median(sizes))
    return sorted(int(i) for i in np.argsort(-oddness)[:CHECKED_ON_OPENING] if oddness[i])


class StackReader(Reader):
    """Reads the files of a listing along new leading axes, in the chunks of the first file."""

    def __init__(
        self,
        listing: Listing,
        name: str,
        open_member: Callable[[str], Opened],
        first: Reader,
        watch: Watch,
    ) -> None:
        check_shape(listing.shape + first.shape)
        grid = (*(Partition.regular(length, 1) for length in listing.shape), *first.grid)
        super().__init__(name, first.dtype, grid)
        self._listing, self._open, self._rank = listing, open_member, len(listing.shape)
        self._members, self._first = {0: first}, first
        self._watch = watch
        self.paths = tuple(p if "://" in p else os.path.realpath(p) for p in listing.paths)
        self.reads_parts, self.concurrency = first.reads_parts, first.concurrency
        self.format = f"files of {first.format}"
        self.stream_order, self.part_order = (
            order and (*range(self._rank), *(self._rank + axis for axis in order))
            for order in (first.stream_order, first.part_order)
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_members": {}}

    @property
    def decoding_bytes(self) -> int:
        return self._first.decoding_bytes

    def usage(self) -> tuple[int, int] | None:
        are_files = all(map(os.path.isfile, self.paths))
        return (len(self.paths), sum(map(os.path.getsize, self.paths))) if are_files else None

    def has_changed(self) -> bool:
        others = () if self._first.notices_changes else list(self._members.values())
        identities = {member: member.identity for member in (self._first, *others)}
        for member in identities:
            member.replacements()
        has = any(member.identity != old for member, old in identities.items())
        # A file that was not open yet cannot know that it is newer than the cached ones.
        if has := has or self._watch.has_changed():
            self._members = {}
            self._watch.reset()
            self.renew_identity()
        return has

    def open_member(self, number: int) -> Opened:
        path, first = self._listing.paths[number], self._first
        member, meta = self._open(path)
        self._watch.look_at(path)
        if (member.shape, member.dtype) != (first.shape, first.dtype):
            raise ValueError(
                f"{path} holds {member.dtype} {member.shape}, but {self._listing.paths[0]} holds "
                f"{first.dtype} {first.shape}; only files of one shape and dtype can be stacked"
            )
        if len(self._members) >= _KEPT_OPEN:
            self._members = {}
        self._members[number] = member
        return member, meta

    def _member(self, chunk: Shape) -> Reader:
        number = int(np.ravel_multi_index(chunk[: self._rank], self._listing.shape))
        return self._members.get(number) or self.open_member(number)[0]

    def chunk_before(self, chunk: Shape) -> Shape | None:
        member = self._member(chunk)
        is_alike = member.chunks == self._first.chunks
        earlier = member.chunk_before(chunk[self._rank :]) if is_alike else None
        return earlier and (*chunk[: self._rank], *earlier)

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any]:
        box = cell_box(self.grid, chunk, part)
        return read_box(self._member(chunk), box[self._rank :])[(None,) * self._rank]
