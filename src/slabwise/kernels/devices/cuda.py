"""CUDA, through CuPy."""

from __future__ import annotations

from typing import Any

from slabwise.kernels.devices.device import GROUP_SIZE, Device, Queue
from slabwise.runtime.extras import require

OPTIONS = ("--fmad=false",)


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
    def __init__(self, cupy: Any, number: int) -> None:
        super().__init__()
        self._cupy, self._number = cupy, number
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

    def build(self, source: str) -> Any:
        with self._cupy.cuda.Device(self._number):
            module = self._cupy.RawModule(code=source, options=OPTIONS)
            module.compile()
        return module

    def new_queue(self) -> Queue:
        return _Queue(self._cupy, self._number)


class _Queue(Queue):
    """A CUDA stream. Each call selects its device and stream, since any thread may make it."""

    def __init__(self, cupy: Any, number: int) -> None:
        self._cupy, self._device = cupy, cupy.cuda.Device(number)
        self._kernels: dict[tuple[int, str], Any] = {}
        with self._device:
            self._stream = cupy.cuda.Stream(non_blocking=True)

    def allocate(self, size_bytes: int) -> Any:
        # Not from CuPy's pool, which would keep what the session gives back.
        with self._device:
            memory = self._cupy.cuda.MemoryPointer(self._cupy.cuda.Memory(size_bytes), 0)
            return self._cupy.ndarray((size_bytes,), "uint8", memory)

    def upload(self, data: Any, memory: Any) -> None:
        with self._device:
            memory[: len(data)].set(data, self._stream)

    def download(self, memory: Any, data: Any) -> None:
        with self._device:
            memory[: len(data)].get(self._stream, out=data)
        self.finish()

    def launch(self, program: Any, name: str, groups: int, arguments: list[Any]) -> None:
        with self._device, self._stream:
            if (key := (id(program), name)) not in self._kernels:
                self._kernels[key] = program.get_function(name)
            self._kernels[key]((groups,), (GROUP_SIZE,), tuple(arguments))

    def finish(self) -> None:
        with self._device:
            self._stream.synchronize()
