"""A queue with its buffers, and the arrays that lie in them.

A queue runs its work in order. So a buffer can be used again as soon as its last array is dropped,
even if the kernels that read it have not run yet.
"""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.regions import Box, Shape, crop
from slabwise.runtime.buffers import contiguous, staged
from slabwise.runtime.counters import count

GROUP_SIZE = 64
_SPARE_BYTES = 2**18
_SLACK = 1.5
"""How much larger a buffer may be than its array, and a session than its arrays ever were."""


class DeviceMemoryError(MemoryError):
    """The device has no room for another buffer."""


class Queue(ABC):
    """A back end's stream of copies and kernel launches, which run in order.

    Only `download` and `finish` have to wait. The caller keeps uploaded arrays alive until then.
    """

    @abstractmethod
    def allocate(self, size_bytes: int) -> Any: ...

    @abstractmethod
    def free(self, memory: Any) -> None:
        """Work that is in the queue may still use the memory."""

    @abstractmethod
    def upload(self, data: NDArray[np.uint8], memory: Any) -> None: ...

    @abstractmethod
    def download(self, memory: Any, data: NDArray[np.uint8]) -> None: ...

    @abstractmethod
    def launch(self, program: Any, name: str, groups: int, arguments: list[Any]) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...


class _Block(NamedTuple):
    memory: Any
    size_bytes: int


class Buffer:
    """A block of memory on a device, which goes back to its session when it is dropped."""

    def __init__(self, block: _Block, spare: list[_Block]) -> None:
        self.block, self._spare = block, spare

    def __del__(self) -> None:
        self._spare.append(self.block)


def c_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A strided view of a buffer. Its `strides` and its `start` count values, not bytes."""

    buffer: Buffer
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    start: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether it lies in C order from the buffer's first byte on, as most kernels need it."""
        steps = zip(self.shape, self.strides, c_strides(self.shape))
        return not self.start and all(n == 1 or own == usual for n, own, usual in steps)

    def __getitem__(self, box: Box) -> DeviceArray:
        """`box` has a slice for each axis."""
        parts = [range(length)[part] for length, part in zip(self.shape, box, strict=True)]
        return replace(
            self,
            shape=tuple(map(len, parts)),
            strides=tuple(part.step * stride for part, stride in zip(parts, self.strides)),
            start=self.start + sum(part.start * step for part, step in zip(parts, self.strides)),
        )

    def rearranged(self, view_axes: Sequence[int | None], shape: Shape) -> DeviceArray:
        """Its axis `i` becomes `view_axes[i]`. The other axes of `shape` are broadcast."""
        steps = {axis: s for axis, s, n in zip(view_axes, self.strides, self.shape) if n > 1}
        return replace(self, shape=shape, strides=tuple(steps.get(i, 0) for i in range(len(shape))))

    def view(self, dtype: Any) -> DeviceArray:
        """The same bits as another dtype of the same size."""
        return replace(self, dtype=np.dtype(dtype))


class Session:
    """A queue and its reusable buffers, which one worker borrows for one chain of steps."""

    def __init__(
        self, queue: Queue, program: Callable[..., Any], real: np.dtype[Any], largest_bytes: int
    ) -> None:
        """`program` compiles a source file, and `real` is the widest float that the device has."""
        self.program, self.real = program, real
        self._queue, self._largest_bytes = queue, largest_bytes
        self._spare: list[_Block] = []
        self._held_bytes = self._most_used_bytes = 0
        self._sent: list[NDArray[Any]] = []
        self._lock = threading.RLock()

    def empty(self, shape: Shape, dtype: Any) -> DeviceArray:
        dtype = np.dtype(dtype)
        block = self._take(math.prod(shape) * dtype.itemsize)
        return DeviceArray(Buffer(block, self._spare), dtype, shape, c_strides(shape))

    def _take(self, size_bytes: int) -> _Block:
        if size_bytes > self._largest_bytes:
            raise DeviceMemoryError(f"the device has no buffer of {size_bytes:,} bytes")
        # Eight size classes per doubling let buffers of similar sizes stand in for each other.
        step = 1 << max(size_bytes.bit_length() - 4, 10)
        rounded = min(max(-(-size_bytes // step), 1) * step, self._largest_bytes)
        with self._lock:
            sizes = [block.size_bytes for block in self._spare]
            if fitting := [size for size in sizes if rounded <= size <= _SLACK * rounded]:
                return self._spare.pop(sizes.index(min(fitting)))
            used_bytes = self._held_bytes - sum(sizes) + rounded
            self._most_used_bytes = max(self._most_used_bytes, used_bytes)
            self._trim(max(int(_SLACK * self._most_used_bytes) - used_bytes, _SPARE_BYTES))
            block = _Block(self._queue.allocate(rounded), rounded)
            self._held_bytes += rounded
        return block

    def upload(self, values: Any, dtype: Any = None) -> DeviceArray:
        """Copies values to the device. A broadcast axis is sent once, and stays broadcast."""
        values = np.asarray(values, dtype)
        own = crop(values, tuple(slice(None if step else 1) for step in values.strides))
        if own.dtype.kind == "b" and own.view(np.uint8).max(initial=0) > 1:
            # Pillow's masks hold 255 for true, and the kernels would weigh that byte.
            own = own.view(np.uint8).astype(bool)
        array, data = self.empty(own.shape, own.dtype), contiguous(own).reshape(-1).view(np.uint8)
        if len(data):
            self._sent.append(data)
            self._queue.upload(data, array.buffer.block.memory)
            count(bytes_to_device=len(data))
        return array.rearranged(range(values.ndim), values.shape)

    def download(self, array: DeviceArray, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Copies a dense array to the host, and waits for it."""
        assert array.is_dense
        out = np.empty(array.shape, array.dtype) if out is None else out
        with staged(out) as stage:
            data = stage.reshape(-1, copy=False).view(np.uint8)
            self._queue.download(array.buffer.block.memory, data)
        count(bytes_from_device=len(data))
        return out

    def launch(self, program: Any, name: str, items: int, *arguments: DeviceArray | int) -> None:
        """Runs at least that many work items. A kernel gets an array's buffer from its start."""
        given = [
            own.buffer.block.memory if isinstance(own, DeviceArray) else np.int32(own)
            for own in arguments
        ]
        self._queue.launch(program, name, groups_for(items), given)

    def finish(self) -> None:
        self._queue.finish()
        self._sent.clear()

    def rest(self, keep_bytes: int) -> None:
        """After a job, frees the spare buffers beyond `keep_bytes`."""
        with self._lock:
            self._most_used_bytes = 0
            self._trim(keep_bytes)

    def _trim(self, keep_bytes: int) -> None:
        """Frees the spare buffers that have waited longest."""
        while sum(block.size_bytes for block in self._spare) > keep_bytes:
            block = self._spare.pop(0)
            self._held_bytes -= block.size_bytes
            self._queue.free(block.memory)


def groups_for(items: int) -> int:
    return -(-items // GROUP_SIZE)
