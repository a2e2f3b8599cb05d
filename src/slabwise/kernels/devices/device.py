"""What a back end must offer, and what all back ends share: programs, and the lending of sessions.

A worker borrows a session, which is a queue with its own buffers, for one chain of steps. So one
worker's transfers and kernels overlap with another's, and with the reading of the rest.
"""

from __future__ import annotations

import contextlib
import importlib.resources
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from slabwise.kernels.cpu.moving import limits_of
from slabwise.kernels.devices.session import GROUP_SIZE, DeviceMemoryError, Queue, Session

SESSIONS = 4
_LARGEST_INDEX = 2**31 - 2**20
_KEPT_BYTES = 2**23
"""The size of the buffers that each session keeps between jobs."""


def type_name(dtype: np.dtype[Any]) -> str:
    """The name of `dtype` in `dialect.h`, such as "u16"."""
    return f"{dtype.kind.replace('b', 'u')}{8 * dtype.itemsize}"


def storing(work: np.dtype[Any], result: np.dtype[Any], rounds: bool = False) -> dict[str, Any]:
    """The settings of a kernel that computes in `work`, and gives `result`.

    Floats become integers by rounding and saturating, or else by truncating and wrapping.
    """
    settings = {"WORK": type_name(work), "OUT": type_name(result), "CONVERSION": "CASTS"}
    if work.kind != "f" or result.kind == "f":
        return settings
    if not rounds:
        return settings | {"CONVERSION": "TRUNCATES"}
    _, low, high = limits_of(result)
    return settings | {
        "CONVERSION": "ROUNDS",
        "LOWEST": f"{-int(low)}UL",
        "HIGHEST": f"{int(high)}UL",
    }


def source_of(file: str, settings: Mapping[str, Any]) -> str:
    folder = importlib.resources.files("slabwise.kernels.devices") / "source"
    defined = {"GROUP_SIZE": GROUP_SIZE, **settings}
    lines = [f"#define {k} {int(v) if isinstance(v, bool) else v}" for k, v in defined.items()]
    return "\n".join([*lines, *((folder / n).read_text("utf-8") for n in ("dialect.h", file))])


class Device(ABC):
    """A GPU or another OpenCL device. It compiles each program once, and lends out sessions."""

    name: str
    """How to ask for it, such as "opencl:0"."""
    model: str
    is_gpu: bool
    has_float64: bool
    shares_memory: bool
    """Whether its buffers take up the host's memory."""
    memory_bytes: int
    largest_buffer_bytes: int
    errors: tuple[type[Exception], ...]

    def __init__(self, sessions: int = SESSIONS) -> None:
        self._programs: dict[Any, Any] = {}
        self._idle: list[Session] = []
        self._compiling, self._waiting = threading.Lock(), threading.Lock()
        self._sessions, self._turns = sessions, threading.Semaphore(sessions)

    @abstractmethod
    def build(self, source: str) -> Any: ...

    @abstractmethod
    def new_queue(self) -> Queue: ...

    @abstractmethod
    def is_out_of_memory(self, error: Any) -> bool:
        """Whether `error`, which is one of `errors`, means that the device is full."""

    @property
    def room_bytes(self) -> int:
        """The limit for all the arrays of one chain. It leaves some memory to other programs."""
        return min(self.memory_bytes // (2 * SESSIONS), self.largest_buffer_bytes, _LARGEST_INDEX)

    @property
    def real(self) -> np.dtype[Any]:
        return np.dtype(np.float64 if self.has_float64 else np.float32)

    def can_hold(self, dtype: np.dtype[Any]) -> bool:
        """Whether its kernels have a type for `dtype`."""
        return dtype.kind in "biu" or dtype in (np.float32, self.real)

    def can_compute_with(self, dtype: np.dtype[Any]) -> bool:
        """Whether it can weigh values of `dtype`. Without float64, float32 must hold them."""
        return self.can_hold(dtype) and (self.has_float64 or np.can_cast(dtype, np.float32))

    def program(self, file: str, **settings: Any) -> Any:
        key = file, *settings.items()
        if key not in self._programs:
            with self._compiling:
                if key not in self._programs:
                    source = source_of(file, {"HAS_FLOAT64": self.has_float64, **settings})
                    self._programs[key] = self.build(source)
        return self._programs[key]

    @contextlib.contextmanager
    def session(self, is_alone: bool = False) -> Iterator[Session]:
        """Lends a session. Its arrays may outlive it, and be read in a later session.

        A session that `is_alone` waits for all others to end, and gets their memory.
        """
        with contextlib.ExitStack() as turns, self._naming_failures():
            with self._waiting:
                for _ in range(self._sessions if is_alone else 1):
                    turns.enter_context(self._turns)
            if is_alone:
                self.rest(0)
            try:
                session = self._idle.pop()
            except IndexError:
                largest_bytes = min(self.largest_buffer_bytes, _LARGEST_INDEX)
                session = Session(self.new_queue(), self.program, self.real, largest_bytes)
            try:
                yield session
            finally:
                try:
                    session.finish()
                finally:
                    self._idle.append(session)

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except self.errors as error:
            if self.is_out_of_memory(error):
                raise DeviceMemoryError(f"{self.name} is out of memory: {error}") from error
            raise OSError(f"{self.name} ({self.model}) failed: {error}") from error

    def rest(self, keep_bytes: int = _KEPT_BYTES) -> None:
        """After a job, gives back all but a few buffers."""
        with self._naming_failures():
            for session in list(self._idle):
                session.rest(keep_bytes)
