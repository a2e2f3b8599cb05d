"""Hands batches from a worker to its parent in shared memory that is used again and again.

New shared memory costs several times the copying of a patch, in page faults on both sides. So a
worker keeps a few segments, each of which begins with a flag. The worker raises it when it fills
the segment, and the parent lowers it when the last tensor that looks at the segment has died.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from slabwise.geometry.regions import Shape
from slabwise.graph.node import Values
from slabwise.runtime.process_local import after_fork

Layouts = Mapping[str, tuple[Shape, np.dtype[Any]]]

_ALIGNMENT = 64
_MOST_REUSED = 8
_MOST_MAPPED = 128

_reused: list[Any] = []
"""A worker's segments."""
_mapped: dict[int, Any] = {}
"""The same segments in the parent, which PyTorch would otherwise unmap and map again."""


def forget() -> None:
    _reused.clear()
    _mapped.clear()


after_fork(forget)


def _starts(layouts: Layouts) -> list[int]:
    sizes = [1, *(math.prod(shape) * dtype.itemsize for shape, dtype in layouts.values())]
    return list(itertools.accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes))


def _views(memory: Values, layouts: Layouts) -> dict[str, Values]:
    return {
        name: np.ndarray(shape, dtype, memory, start)
        for (name, (shape, dtype)), start in zip(layouts.items(), _starts(layouts))
    }


def _new_segment(size: int) -> Any:
    """A tensor of `size` bytes in shared memory.

    In a worker, `default_collate` writes straight into shared memory, and `share_memory_` then has
    nothing to do. On its own, `share_memory_` makes a copy, which takes a third longer.
    """
    zeros = torch.zeros(1, dtype=torch.uint8, device="cpu").expand(size)
    return torch.utils.data.default_collate([zeros])[0].share_memory_()


class Parcel:
    """A batch in a worker. Unpickled in the parent, it is a dict of tensors and other values."""

    def __init__(self, layouts: Layouts, values: dict[str, Any]) -> None:
        """`values` is all of the batch, with None in place of each array in `layouts`."""
        size = _starts(layouts)[-1]
        free = [number for number, segment in enumerate(_reused) if not segment.numpy()[0]]
        fitting = [number for number in free if len(_reused[number]) >= size]
        if fitting:
            self._segment = _reused[fitting[0]]
        else:
            self._segment = _new_segment(size)
            if free:
                del _reused[free[0]]
            if len(_reused) < _MOST_REUSED:
                _reused.append(self._segment)
        self._is_reused = any(segment is self._segment for segment in _reused)
        self._segment.numpy()[0] = 1
        self._layouts, self.arrays = layouts, _views(self._segment.numpy(), layouts)
        self._values = values

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self._segment, self._is_reused, self._layouts, self._values)


class _Lease:
    """The base of every view of a received segment."""

    def __init__(self, segment: Any) -> None:
        self._memory, self._process = segment.numpy(), os.getpid()
        self.__array_interface__ = self._memory.__array_interface__

    def __del__(self, getpid: Any = os.getpid) -> None:
        if getpid() == self._process:
            self._memory[0] = 0


def _received(
    segment: Any, is_reused: bool, layouts: Layouts, values: dict[str, Any]
) -> dict[str, Any]:
    if is_reused:
        if len(_mapped) >= _MOST_MAPPED:
            _mapped.clear()
        _mapped[segment.data_ptr()] = segment
    return as_tensors(values | _views(np.asarray(_Lease(segment)), layouts))


def as_tensors(values: Mapping[str, Any]) -> dict[str, Any]:
    return {k: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for k, v in values.items()}
