"""One image whose frames and channels are arrays of their own, in HDF5 or N5."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.bases.boxes import read_box
from slabwise.formats.bases.file_reader import FileReader
from slabwise.formats.bases.shared import Shared
from slabwise.geometry.grids import cell_box, regular_grid
from slabwise.geometry.regions import Box, Shape, check_shape
from slabwise.graph.reader import Reader
from slabwise.storage.files import File

_KEPT_OPEN = 64


class _Held:
    """The members that a pass keeps open. Their files may be many, so only the first ones are."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack, self._lock, self._members = stack, threading.Lock(), set[Reader]()

    def add(self, member: Reader) -> None:
        with self._lock:
            if member not in self._members and len(self._members) < _KEPT_OPEN:
                self._stack.enter_context(member.reading())
                self._members.add(member)


@contextlib.contextmanager
def _holding() -> Iterator[_Held]:
    with contextlib.ExitStack() as stack:
        yield _Held(stack)


class JoinedReader(FileReader):
    """Reads arrays of one shape as one array, along new leading axes of the lengths `lead`.

    `open_member` gives the array at an index into the `lead` axes, and must pickle.
    A member may be padded beyond `shape`. Its bits are taken as `dtype`.
    """

    def __init__(
        self,
        files: list[File],
        format: str,
        open_member: Callable[[Shape], Reader],
        lead: Shape,
        shape: Shape | None = None,
        dtype: np.dtype[Any] | None = None,
    ) -> None:
        first = open_member(corner := (0,) * len(lead))
        self._is_padded, shape = shape is not None, shape or first.shape
        check_shape(lead + shape)
        grid = regular_grid(lead + shape, (1,) * len(lead) + first.chunks[: len(shape)])
        codecs = first.format.partition(", ")[2]
        super().__init__(files, dtype or first.dtype, grid, f"{format}, {codecs}")
        self._open, self._rank, self._stored_dtype = open_member, len(lead), first.dtype
        self._members, self._held = {corner: self._checked(first)}, Shared(_holding)
        self.paths += first.paths
        self.reads_parts = first.reads_parts

    def _checked(self, member: Reader) -> Reader:
        shape = self.shape[self._rank :]
        fits = len(member.shape) == len(shape) and min(np.subtract(member.shape, shape)) >= 0
        if member.dtype != self._stored_dtype or not (
            fits if self._is_padded else member.shape == shape
        ):
            raise ValueError(
                f"{member.name} holds {member.dtype} {member.shape}, where {self.name} needs "
                f"{self._stored_dtype} {shape}"
            )
        return member

    def has_changed(self) -> bool:
        for file in self.files:
            file.check()
        return False

    def reading(self) -> contextlib.AbstractContextManager[object]:
        return self._held.using()

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any]:
        if (member := self._members.get(index := chunk[: self._rank])) is None:
            member = self._members[index] = self._checked(self._open(index))
        with self._held.using() as held:
            held.add(member)
            values = read_box(member, cell_box(self.grid, chunk, part)[self._rank :])
        return values.astype(self._stored_dtype, copy=False).view(self.dtype)[(None,) * self._rank]
