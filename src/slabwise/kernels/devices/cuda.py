"""CUDA, through CuPy.

Only CuPy's compiler, its streams and its thin wrappers of the runtime are used. Its arrays and its
`with Device(n)` blocks would select device 0 on a thread that had none, and open a context there.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from slabwise.kernels.devices.device import Device
from slabwise.kernels.devices.session import GROUP_SIZE, Queue
from slabwise.runtime.extras import require
from slabwise.runtime.threads import for_each

OPTIONS = ("--fmad=false",)
_OUT_OF_MEMORY = 2
"""The status in both the runtime's and the driver's errors."""


def find() -> list[Device]:
    cupy = require("cupy", "cuda", "CUDA")
    try:
        count, cause = cupy.cuda.runtime.getDeviceCount(), ""
    except RuntimeError as error:
        count, cause = 0, f" ({error})"
    if not count:
        raise OSError(
            f"no CUDA device was found{cause}; install NVIDIA's driver, or use OpenCL on other GPUs"
        )
    return [_Device(cupy, number) for number in range(count)]


class _Device(Device):
    is_gpu = True

    def __init__(self, cupy: Any, number: int) -> None:
        super().__init__()
        self.cupy, self._number = cupy, number
        facts = cupy.cuda.runtime.getDeviceProperties(number)
        self.name, self.model = f"cuda:{number}", facts["name"].decode(errors="replace")
        self.has_float64 = True
        self.shares_memory = bool(facts.get("integrated"))
        self.memory_bytes = self.largest_buffer_bytes = facts["totalGlobalMem"]
        self.errors = (
            cupy.cuda.runtime.CUDARuntimeError,
            cupy.cuda.driver.CUDADriverError,
            cupy.cuda.compiler.CompileException,
        )

    def is_out_of_memory(self, error: Any) -> bool:
        return getattr(error, "status", None) == _OUT_OF_MEMORY

    @functools.cached_property
    def _context(self) -> int:
        """The device's primary context, which PyTorch and CuPy use too."""
        cuda, found = self.cupy.cuda, list[int]()

        def select(number: int) -> None:
            cuda.runtime.setDevice(number)
            # Before CUDA 12, only the first call that needed a context made it current.
            cuda.runtime.free(0)
            found.append(cuda.driver.ctxGetCurrent())

        # On a thread of its own, since a thread's choice of a device cannot be taken back.
        for_each(select, [self._number], 1, waiting=lambda: None)
        return found[0]

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        """The runtime and CuPy follow the driver's current context. A thread gets its own back."""
        driver = self.cupy.cuda.driver
        context, before = self._context, driver.ctxGetCurrent()
        driver.ctxSetCurrent(context)
        try:
            yield
        finally:
            driver.ctxSetCurrent(before)

    def build(self, source: str) -> Any:
        try:
            with self.selected():
                module = self.cupy.RawModule(code=source, options=OPTIONS)
                module.compile()
        except self.errors:
            raise
        except (ImportError, RuntimeError) as error:
            raise OSError(
                f"{self.name} has no compiler ({error}); install it with: "
                "pip install 'slabwise[cuda]'"
            ) from error
        return module

    def new_queue(self) -> Queue:
        return _Queue(self)


class _Queue(Queue):
    """A CUDA stream. Each call selects its device, since any thread may make it."""

    def __init__(self, device: _Device) -> None:
        self._selected, self._runtime = device.selected, device.cupy.cuda.runtime
        self._kernels: dict[tuple[int, str], Any] = {}
        with self._selected():
            self._stream = device.cupy.cuda.Stream(non_blocking=True)

    def allocate(self, size_bytes: int) -> np.uint64:
        """CuPy passes a NumPy scalar to a kernel by its bits, so this serves as the pointer."""
        with self._selected():
            return np.uint64(self._runtime.malloc(size_bytes))

    def free(self, memory: np.uint64) -> None:
        with self._selected():
            self._stream.synchronize()
            self._runtime.free(int(memory))

    def upload(self, data: Any, memory: np.uint64) -> None:
        self._copy(int(memory), data.ctypes.data, len(data), self._runtime.memcpyHostToDevice)

    def download(self, memory: np.uint64, data: Any) -> None:
        self._copy(data.ctypes.data, int(memory), len(data), self._runtime.memcpyDeviceToHost)
        self.finish()

    def _copy(self, target: int, source: int, size_bytes: int, kind: int) -> None:
        with self._selected():
            self._runtime.memcpyAsync(target, source, size_bytes, kind, self._stream.ptr)

    def launch(self, program: Any, name: str, groups: int, arguments: list[Any]) -> None:
        with self._selected(), self._stream:
            if (key := (id(program), name)) not in self._kernels:
                self._kernels[key] = program.get_function(name)
            self._kernels[key]((groups,), (GROUP_SIZE,), tuple(arguments))

    def finish(self) -> None:
        with self._selected():
            self._stream.synchronize()
