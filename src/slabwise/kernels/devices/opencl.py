"""OpenCL, through pyopencl."""

from __future__ import annotations

import functools
from typing import Any

from slabwise.kernels.devices.device import SESSIONS, Device
from slabwise.kernels.devices.session import GROUP_SIZE, Queue
from slabwise.runtime.extras import require

NO_DRIVER = (
    "no OpenCL device was found; install the OpenCL driver of your GPU's maker, or for the CPU: "
    "pip install 'pyopencl[pocl]'"
)
UNKNOWN_PROCESSOR = (
    "the only OpenCL driver is a PoCL that is too old to know this processor; install the OpenCL "
    "driver of your GPU's maker, or conda-forge's pocl-cpu, and set OCL_ICD_VENDORS to the folder "
    "etc/OpenCL/vendors of its environment"
)


def find() -> list[Device]:
    """The usable OpenCL devices, with the GPUs first."""
    cl = require("pyopencl", "opencl", "OpenCL")
    found = [
        device for platform in _listed(cl.get_platforms) for device in _listed(platform.get_devices)
    ]
    found = [d for d in found if d.available and d.max_work_group_size >= GROUP_SIZE]
    if not found:
        raise OSError(NO_DRIVER)
    if not (found := [device for device in found if _knows_the_processor(cl, device)]):
        raise OSError(UNKNOWN_PROCESSOR)
    found.sort(key=lambda d: (not d.type & cl.device_type.GPU, _shares_memory(d)))
    return [_Device(cl, number, device) for number, device in enumerate(found)]


def _listed(function: Any) -> list[Any]:
    """Calls a function that lists things. OpenCL raises for an empty list, and this does not."""
    import pyopencl as cl

    try:
        return list(function())
    except cl.Error:
        return []


def _knows_the_processor(cl: Any, device: Any) -> bool:
    """PoCL lists a processor that is newer than its compiler, and then builds nothing for it."""
    if device.platform.name != "Portable Computing Language":
        return True
    try:
        cl.Program(cl.Context([device]), "kernel void nothing(void) {}").build(["-w"])
    except cl.Error as error:
        return "unknown target CPU" not in str(error)
    return True


def _shares_memory(device: Any) -> bool:
    import pyopencl as cl

    try:
        return bool(device.host_unified_memory)
    except (cl.Error, AttributeError):
        return not device.type & cl.device_type.GPU


class _Device(Device):
    def __init__(self, cl: Any, number: int, device: Any) -> None:
        # That simulator crashes if two threads use it at once.
        super().__init__(1 if device.platform.name == "Oclgrind" else SESSIONS)
        self.cl, self._device, self.errors = cl, device, (cl.Error,)
        self.name, self.model = f"opencl:{number}", f"{device.name.strip()}, {device.platform.name}"
        self.has_float64 = "cl_khr_fp64" in device.extensions.split()
        self.is_gpu = bool(device.type & cl.device_type.GPU)
        self.shares_memory = _shares_memory(device)
        self.memory_bytes = device.global_mem_size
        self.largest_buffer_bytes = device.max_mem_alloc_size

    def is_out_of_memory(self, error: Any) -> bool:
        """NVIDIA's driver allocates at a buffer's first use, and may report "out of resources"."""
        codes = self.cl.status_code
        full = codes.MEM_OBJECT_ALLOCATION_FAILURE, codes.OUT_OF_RESOURCES, codes.OUT_OF_HOST_MEMORY
        return getattr(error, "code", None) in full

    @functools.cached_property
    def context(self) -> Any:
        return self.cl.Context([self._device])

    def build(self, source: str) -> Any:
        return self.cl.Program(self.context, source).build(["-w"])

    def new_queue(self) -> Queue:
        with self._compiling:
            return _Queue(self.cl, self.context)


class _Queue(Queue):
    def __init__(self, cl: Any, context: Any) -> None:
        self._cl, self._context, self._queue = cl, context, cl.CommandQueue(context)
        # A kernel holds its arguments, so threads cannot share one.
        self._kernels: dict[tuple[int, str], Any] = {}
        # Dropping the event of a copy would wait for it.
        self._copies: list[Any] = []

    def allocate(self, size_bytes: int) -> Any:
        return self._cl.Buffer(self._context, self._cl.mem_flags.READ_WRITE, size_bytes)

    def free(self, memory: Any) -> None:
        memory.release()

    def upload(self, data: Any, memory: Any) -> None:
        self._copies.append(self._cl.enqueue_copy(self._queue, memory, data, is_blocking=False))

    def download(self, memory: Any, data: Any) -> None:
        self._cl.enqueue_copy(self._queue, data, memory)

    def launch(self, program: Any, name: str, groups: int, arguments: list[Any]) -> None:
        if (key := (id(program), name)) not in self._kernels:
            self._kernels[key] = self._cl.Kernel(program, name)
        self._kernels[key](self._queue, (groups * GROUP_SIZE,), (GROUP_SIZE,), *arguments)

    def finish(self) -> None:
        self._queue.finish()
        self._copies.clear()
