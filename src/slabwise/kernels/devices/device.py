"""What a back end must offer, and what all back ends share: programs, queues and buffers.

A worker borrows a session, which is a queue with its own buffers, for one step of one region. So
one worker's transfers and kernels overlap with another's, and with the reading of the rest.
"""

from __future__ import annotations

import contextlib
import importlib.resources
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

GROUP_SIZE = 64
SESSIONS = 4
_LARGEST_INDEX = 2**31 - 2**20
_SPARE_BYTES = 2**18
_KEPT_BYTES = 2**23
"""The size of the buffers that each session keeps between jobs."""


def type_name(dtype: np.dtype[Any]) -> str:
    """The name of `dtype` in `dialect.h`, such as "u16"."""
    return f"{dtype.kind.replace('b', 'u')}{8 * dtype.itemsize}"


def source_of(file: str, settings: Mapping[str, Any]) -> str:
    folder = importlib.resources.files("slabwise.kernels.devices") / "source"
    defined = {"GROUP_SIZE": GROUP_SIZE, **settings}
    lines = [f"#define {k} {int(v) if isinstance(v, bool) else v}" for k, v in defined.items()]
    return "\n".join([*lines, *((folder / n).read_text("utf-8") for n in ("dialect.h", file))])


class Queue(ABC):
    """A back end's stream of copies and kernel launches, which run in order.

    Only `download` and `finish` have to wait. The caller keeps uploaded arrays alive until then.
    """

    @abstractmethod
    def allocate(self, size_bytes: int) -> Any: ...

    @abstractmethod
    def upload(self, data: NDArray[np.uint8], memory: Any) -> None: ...

    @abstractmethod
    def download(self, memory: Any, data: NDArray[np.uint8]) -> None: ...

    @abstractmethod
    def launch(self, program: Any, name: str, groups: int, arguments: list[Any]) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...


class Device(ABC):
    """A GPU or another OpenCL device. It compiles each program once, and lends out sessions."""

    name: str
    """How to ask for it, such as "opencl:0"."""
    model: str
    has_float64: bool
    shares_memory: bool
    """Whether its buffers take up the host's memory."""
    memory_bytes: int
    largest_buffer_bytes: int
    errors: tuple[type[Exception], ...]

    def __init__(self) -> None:
        self._programs: dict[Any, Any] = {}
        self._idle: list[Session] = []
        self._compiling, self._turns = threading.Lock(), threading.Semaphore(SESSIONS)

    @abstractmethod
    def build(self, source: str) -> Any: ...

    @abstractmethod
    def new_queue(self) -> Queue: ...

    @property
    def room_bytes(self) -> int:
        """The limit for all the buffers of one step. It leaves some memory to other programs."""
        return min(self.memory_bytes // (2 * SESSIONS), self.largest_buffer_bytes, _LARGEST_INDEX)

    def program(self, file: str, **settings: Any) -> Any:
        key = file, *settings.items()
        if key not in self._programs:
            with self._compiling:
                if key not in self._programs:
                    source = source_of(file, {"HAS_FLOAT64": self.has_float64, **settings})
                    with self._naming_failures():
                        self._programs[key] = self.build(source)
        return self._programs[key]

    @contextlib.contextmanager
    def session(self) -> Iterator[Session]:
        with self._turns, self._naming_failures():
            try:
                session = self._idle.pop()
            except IndexError:
                session = Session(self)
            try:
                yield session
            finally:
                session.release()
            self._idle.append(session)

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except self.errors as error:
            raise OSError(f"{self.name} ({self.model}) failed: {error}") from error

    def rest(self) -> None:
        """After a job, gives back all but a few buffers."""
        for session in list(self._idle):
            session.trim(_KEPT_BYTES)


class Buffer(NamedTuple):
    """A block of memory on a device."""

    memory: Any
    size_bytes: int


class Session:
    """A queue and its reusable buffers, which one worker borrows for one step of one region."""

    def __init__(self, device: Device) -> None:
        self.device, self._queue = device, device.new_queue()
        self._used: list[Buffer] = []
        self._spare: list[Buffer] = []
        self._sent: list[NDArray[Any]] = []
        self._lock = threading.Lock()

    def empty(self, size_bytes: int) -> Buffer:
        # Eight size classes per doubling let buffers of similar sizes stand in for each other.
        step = 1 << max(size_bytes.bit_length() - 4, 10)
        rounded = min(max(-(-size_bytes // step), 1) * step, self.device.largest_buffer_bytes)
        if size_bytes > rounded:
            raise MemoryError(f"{self.device.name} has no buffer of {size_bytes:,} bytes")
        with self._lock:
            sizes = [buffer.size_bytes for buffer in self._spare]
            fitting = [size for size in sizes if rounded <= size <= rounded + 2 * step]
            buffer = self._spare.pop(sizes.index(min(fitting))) if fitting else None
        if buffer is None:
            # What is held never grows beyond what one step has needed.
            self.trim(max(sum(sizes) - rounded, _SPARE_BYTES))
            buffer = Buffer(self._queue.allocate(rounded), rounded)
        self._used.append(buffer)
        return buffer

    def upload(self, values: Any, dtype: Any = None) -> Buffer:
        data = np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8)
        buffer = self.empty(len(data))
        if len(data):
            self._sent.append(data)
            self._queue.upload(data, buffer.memory)
        return buffer

    def download(self, buffer: Buffer, out: NDArray[Any]) -> None:
        self._queue.download(buffer.memory, out.reshape(-1, copy=False).view(np.uint8))

    def launch(self, program: Any, name: str, groups: int, *arguments: Buffer | int) -> None:
        given = [a.memory if isinstance(a, Buffer) else np.int32(a) for a in arguments]
        self._queue.launch(program, name, groups, given)

    def release(self, keep: int = 0) -> None:
        """Waits for the queue, and frees for reuse all but the first buffers that were taken."""
        self._queue.finish()
        self._sent.clear()
        with self._lock:
            self._spare += self._used[keep:]
        del self._used[keep:]

    def trim(self, keep_bytes: int) -> None:
        """Drops the spare buffers that have waited longest."""
        with self._lock:
            while self._spare and sum(b.size_bytes for b in self._spare) > keep_bytes:
                del self._spare[0]


def groups_for(items: int) -> int:
    return -(-items // GROUP_SIZE)
