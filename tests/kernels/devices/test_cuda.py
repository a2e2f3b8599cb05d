"""What can be checked of CUDA without a GPU: that the source compiles, and the adapter's calls."""

import contextlib
import ctypes
import glob
import importlib.util
import os
import re
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage
from support import assert_same, noise

import slabwise as sw
from slabwise.kernels.devices import checks, choosing, cuda
from slabwise.kernels.devices.session import Queue


def nvrtc():
    package = importlib.util.find_spec("nvidia")
    for folder in package.submodule_search_locations if package else ():
        for library in glob.glob(f"{folder}/*/lib/libnvrtc.so.*"):
            for builtins in glob.glob(library.split(".so")[0] + "-builtins.so.*"):
                ctypes.CDLL(builtins)
            return ctypes.CDLL(library)
    return (pytest.fail if os.environ.get("CI") else pytest.skip)("NVRTC is not installed")


def compiled(source):
    library, program, size = nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    create = library.nvrtcCreateProgram
    assert not create(ctypes.byref(program), source.encode(), b"a.cu", 0, None, None)
    options = (ctypes.c_char_p * len(cuda.OPTIONS))(*map(str.encode, cuda.OPTIONS))
    failure = library.nvrtcCompileProgram(program, len(options), options)
    what = "ProgramLog" if failure else "PTX"
    getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    getattr(library, f"nvrtcGet{what}")(program, text := ctypes.create_string_buffer(size.value))
    assert not failure, text.value.decode()
    return text.value.decode()


def test_the_source_compiles_for_cuda(on, monkeypatch):
    """Of each program that the checks and a few jobs build. They run on the other device."""
    sources, build = set(), on.device.build
    monkeypatch.setattr(on.device, "_programs", dict(on.device._programs))
    kept, on.device._programs = on.device._programs, {}
    monkeypatch.setattr(on.device, "build", lambda source: sources.add(source) or build(source))
    assert not any(fault for _, fault in checks.faults_of(on.device))
    values = noise((5, 6, 7), "f4")
    on(sw.zoom(sw.uniform_filter(sw.maximum_filter(values, 2), 2).astype("u2") + 1, 2, order=1))
    on(sw.binary_erosion(np.floor(abs(sw.correlate(values, np.eye(2)[None]))) > 1))
    if on.device.has_float64:
        on(sw.rotate(np.sqrt(sw.distance_transform_edt(values > 0)), 30, (1, 2)))
    kept.update(on.device._programs)
    assert len(sources) > 14
    for source in sources:
        code = compiled(source)
        assert ".entry " in code
        assert "fma." not in code or "#define TAPS" in source
        assert on.device.has_float64 or ".f64" not in code
        assert not re.search(r"atom\S*64", code)


class Failure(RuntimeError):
    status = 2


class StandIn:
    """The part of CuPy that the adapter uses, with two cards, on top of another device.

    As in CUDA, each thread has a current context. A call of the runtime without one opens the
    context of the thread's device, which at first is device 0.
    """

    def __init__(self, device):
        self.opened, self.free_bytes = set(), np.inf
        self._device, self._thread = device, threading.local()
        self._queue: Queue = device.new_queue()
        self._blocks, self._lock = {}, threading.RLock()
        runtime = SimpleNamespace(
            CUDARuntimeError=Failure,
            getDeviceCount=lambda: 2,
            getDeviceProperties=lambda _: {"name": b"A card", "totalGlobalMem": 2**33},
            setDevice=self._set_device,
            malloc=self._malloc,
            free=self._free,
            memcpyAsync=self._copy,
            memcpyHostToDevice=1,
            memcpyDeviceToHost=2,
        )
        driver = SimpleNamespace(
            CUDADriverError=Failure,
            ctxGetCurrent=self.current,
            ctxSetCurrent=lambda context: setattr(self._thread, "context", context),
        )
        compiler = SimpleNamespace(CompileException=Failure)
        self.cuda = SimpleNamespace(
            runtime=runtime, driver=driver, compiler=compiler, Stream=self._stream
        )

    def current(self):
        return getattr(self._thread, "context", 0)

    def _set_device(self, number):
        self._thread.context = 100 + number
        self._use()

    def _use(self):
        self._thread.context = self.current() or 100
        self.opened.add(self.current() - 100)

    def _malloc(self, size_bytes):
        self._use()
        if size_bytes > self.free_bytes:
            raise Failure("cudaErrorMemoryAllocation: out of memory")
        memory = self._queue.allocate(size_bytes)
        self._blocks[id(memory)] = memory
        return id(memory)

    def _free(self, pointer):
        self._use()
        if pointer:
            del self._blocks[pointer]

    def _copy(self, target, source, size_bytes, kind, stream):
        self._use()
        host = (ctypes.c_uint8 * size_bytes).from_address(source if kind == 1 else target)
        with self._lock:
            if kind == 1:
                self._queue.upload(np.frombuffer(host, "u1"), self._blocks[target])
            else:
                self._queue.download(self._blocks[source], np.frombuffer(host, "u1"))

    def _stream(self, non_blocking):
        def synchronize():
            self._use()
            with self._lock:
                self._queue.finish()

        self._use()
        stream = contextlib.nullcontext()
        stream.ptr, stream.synchronize = 1, synchronize
        return stream

    def RawModule(self, code, options):
        self._use()
        program = self._device.build(code)

        def function(name):
            def launch(grid, block, arguments):
                self._use()
                given = [self._blocks[a] if a.dtype == "u8" else a for a in arguments]
                with self._lock:
                    self._queue.launch(program, name, grid[0], given)

            return launch

        return SimpleNamespace(compile=self._use, get_function=function)


@pytest.fixture
def cupy(first, monkeypatch):
    stand_in = StandIn(first.device)
    monkeypatch.setattr(cuda, "require", lambda *_: stand_in)
    monkeypatch.setattr(choosing, "_found", {})
    return stand_in


@pytest.mark.parametrize("workers", [1, 3])
def test_the_second_card_opens_no_context_on_the_first(cupy, workers):
    values = noise((40, 30, 30), "f4")
    with sw.options(device="cuda:1", workers=workers, memory="1MB"):
        assert_same(sw.gaussian_filter(values, 1), ndimage.gaussian_filter(values, 1))
        assert_same(sw.gaussian_filter(values[0], 1), ndimage.gaussian_filter(values[0], 1))
        choosing.device_in_force().rest(0)
    assert cupy.opened == {1}
    assert not cupy.current()
    assert not cupy._blocks


def test_a_thread_keeps_the_card_that_its_program_chose(cupy):
    cupy.cuda.runtime.setDevice(0)
    with sw.options(device="cuda:1"):
        sw.gaussian_filter(noise((9, 9), "f4"), 1).compute()
    assert cupy.current() == 100


def test_cuda_s_error_for_a_full_card_shrinks_the_regions(cupy):
    values, cupy.free_bytes = noise((60, 60, 60), "f4"), 400_000
    with sw.options(device="cuda:1", workers=1), sw.counters() as counted:
        assert_same(sw.gaussian_filter(values, 1), ndimage.gaussian_filter(values, 1))
    assert counted.bytes_from_device == values.nbytes


def test_auto_leaves_out_a_card_whose_compiler_is_missing(cupy, monkeypatch):
    def refuse(code, options):
        raise RuntimeError("CuPy failed to load libnvrtc.so.12")

    monkeypatch.setattr(cupy, "RawModule", refuse)
    with pytest.warns(UserWarning, match=r"cuda:. .* is left out.*has no compiler .*libnvrtc"):
        chosen = choosing._best_device.__wrapped__()
    assert not (chosen and chosen.name.startswith("cuda"))
