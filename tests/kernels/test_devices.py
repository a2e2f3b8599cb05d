"""One suite for every device that is present, with and without float64."""

import contextlib
import ctypes
import functools
import glob
import importlib.util
import itertools
import multiprocessing
import os
import re
import sys
import threading
import warnings

import numpy as np
import pytest
from command import slabwise
from scipy import ndimage
from support import Chunked, assert_same, noise, run_python

import slabwise as sw
from slabwise.cli import devices
from slabwise.kernels.devices import choosing, cuda, opencl
from slabwise.kernels.devices import device as base

MODES = ("constant", "nearest", "mirror", "reflect", "grid-wrap", "grid-constant")


def present():
    for back_end, allows_float64 in itertools.product(choosing.BACK_ENDS, (True, False)):
        with contextlib.suppress(ImportError, OSError):
            yield from (found.name for found in choosing.devices_of(back_end, allows_float64))


NAMES = list(present())


class Spy:
    """Runs expressions on one device, and notes what it was asked to do."""

    def __init__(self, name, monkeypatch):
        self.name, self.device = name, choosing.device_named(name)
        self.launches, self.allocated, self.peak_bytes = 0, [], 0
        launch, empty = base.Session.launch, base.Session.empty

        def counting(session, *arguments):
            self.launches += session.device is self.device
            launch(session, *arguments)

        def measuring(session, size_bytes):
            spare = list(session._spare)
            buffer = empty(session, size_bytes)
            self.allocated += [size_bytes] * (not any(buffer is old for old in spare))
            self.peak_bytes = max(self.peak_bytes, sum(b.size_bytes for b in session._used))
            return buffer

        monkeypatch.setattr(base.Session, "launch", counting)
        monkeypatch.setattr(base.Session, "empty", measuring)

    def __call__(self, lazy, **settings):
        before = self.launches
        with sw.options(device=self.name, **settings):
            result = lazy.compute()
        assert self.launches > before or not result.any()
        return result

    def check(self, lazy, is_exact=False):
        """The same bits as the CPU's, or without float64 the manual's tolerance."""
        found, expected = self(lazy), lazy.compute()
        if self.device.has_float64 or is_exact:
            assert_same(found, expected)
        else:
            allowed = 1e-5 * np.nanmax(np.abs(expected)) if expected.dtype.kind == "f" else 1
            assert found.dtype == expected.dtype
            np.testing.assert_allclose(found.astype(float), expected, 0, allowed)


@pytest.fixture(params=NAMES)
def on(request, monkeypatch):
    return Spy(request.param, monkeypatch)


@pytest.fixture
def first(monkeypatch):
    if not NAMES:
        pytest.skip("no device")
    return Spy(NAMES[0], monkeypatch)


def test_the_required_device_is_among_those_tested(request):
    if not (required := request.config.getoption("require_device")):
        pytest.skip("none is required")
    assert choosing.device_named(required).name in NAMES


@pytest.mark.parametrize("ids", [None, True])
def test_balls_are_identical(on, ids, small_regions):
    for seed in range(15):
        rng = np.random.default_rng(seed)
        shape = tuple(rng.choice([1, 7, 23, 70], rng.integers(2, 4)).tolist())
        # Tenths put many voxels within a rounding error of the boundary, and of a tie.
        points = (
            rng.integers(-3, np.multiply(shape, 2) + 3, (rng.choice([1, 9, 300]), len(shape))) / 2
        )
        spacing, radius = [
            (None, 5),
            (0.1, 0.5),
            (0.3, 0.9),
            (None, (2.5, 5, 1.5)[: len(shape)]),
            (None, 0),
        ][seed % 5]
        lazy = sw.balls(points, shape, radius, ids=ids, spacing=spacing)
        on.check(lazy, is_exact=True)
        on.check(lazy[::3, 1::2], is_exact=True)


@pytest.mark.parametrize("large", [2**40, 2**63 + 1])
def test_balls_in_frames_with_large_ids(on, large):
    points = [[0, 3, 4, 5], [2, 9, 9, 9], [2, 9, 9, 11]]
    like = sw.asarray(np.zeros((4, 12, 20, 20)), axes="tzyx")
    on.check(sw.balls(points, like=like, radius=4, ids=[large, 7, 8]), is_exact=True)


def test_sums_without_float64_are_those_with_it(on):
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 2**52, (2, 2**18), np.uint64) << rng.integers(
        0, 53, (2, 2**18), np.uint64
    )
    bits[0, ::7] = 2**52 - 1
    exponents = rng.choice([0, 1, 1000, 2046], 2**18) + rng.integers(-56, 3, (2, 2**18))
    a, b = (bits % 2**52 | exponents.clip(0, 2047).astype("u8") << 52).view(float)
    a, b = (
        np.nan_to_num(np.fmin(v.view("u8"), 2047 << 52).view(float), posinf=np.inf) for v in (a, b)
    )
    settings = {"HAS_FLOAT64": on.device.has_float64, "OUT": "u8", "HAS_IDS": 0}
    source = base.source_of("balls.c", settings)
    source += """KERNEL add(GLOBAL u64 *a, GLOBAL u64 *b) {
        a[GLOBAL_ID] = sum(a[GLOBAL_ID], b[GLOBAL_ID]);
    }"""
    found, program = np.empty_like(a), on.device.build(source)
    with on.device.session() as session:
        session.launch(
            program, "add", len(a) // base.GROUP_SIZE, both := session.upload(a), session.upload(b)
        )
        session.download(both, found)
    with np.errstate(over="ignore"):
        assert_same(found, a + b)


def test_labels_are_scipy_s(on, small_regions):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        shape = tuple(rng.choice([1, 5, 19], rng.integers(1, 5)).tolist())
        mask, connectivity = (
            rng.random(shape) < rng.choice([0.1, 0.3, 0.6]),
            rng.integers(len(shape)) + 1,
        )
        expected = ndimage.label(mask, ndimage.generate_binary_structure(len(shape), connectivity))[
            0
        ]
        assert_same(on(sw.label(Chunked(mask, (11,) * len(shape)), connectivity)), expected)
        values, axes = mask * rng.integers(1, 3, shape), range(max(len(shape) - seed % 2, 1))
        assert_same(
            *(run(sw.label(values, by_value=True, axes=list(axes))) for run in (on, np.asarray))
        )


def test_labels_by_a_structure_that_joins_only_some_diagonals(on):
    mask = noise((19, 23), bool)
    for structure in np.eye(3), [[1, 0, 1], [0, 1, 0], [1, 0, 1]], 1 - np.eye(3):
        assert_same(on(sw.label(mask, structure=structure)), ndimage.label(mask, structure)[0])


def test_differences_run_on_a_device_and_weights_without_symmetry_do_not_need_to(on):
    values = noise((9, 20), "i1").astype("f4")
    assert_same(on(sw.sobel(values)), ndimage.sobel(values))
    shifted = sw.correlate1d(sw.laplace(values), [1, 2, 1], origin=1)
    expected = ndimage.correlate1d(ndimage.laplace(values), [1, 2, 1], origin=1)
    assert_same(on(sw.correlate1d(shifted, [1, 2, 4])), ndimage.correlate1d(expected, [1, 2, 4]))


def test_many_work_items_race_to_join_one_object(on):
    mask = np.random.default_rng(0).random((100, 150, 150)) < 0.35
    snake = np.zeros((20_001, 9), bool)
    snake[::2], snake[1::4, 0], snake[3::4, -1] = True, True, True
    for values in (mask, snake, snake.T):
        assert_same(on(sw.label(values)), ndimage.label(values)[0])


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_zoom(on, dtype, small_regions):
    for seed in range(36):
        rng = np.random.default_rng(seed)
        values = noise(tuple(rng.choice([2, 9, 70], rng.integers(1, 4)).tolist()), dtype, seed)
        factors = rng.choice([0.4, 0.8, 1.3, 2.1], values.ndim)
        settings = {"mode": MODES[seed % 6], "order": seed // 6, "cval": 7.5}
        lazy = sw.zoom(
            Chunked(values, (16,) * values.ndim),
            factors,
            antialias=seed % 5 == 4 and seed > 5,
            **settings,
        )
        on.check(lazy, is_exact=seed < 6)
        on.check(lazy[::3], is_exact=seed < 6)


def test_zoomed_labels_keep_every_bit(on):
    values = noise((9, 10, 11), "i8") << 20
    on.check(sw.zoom(sw.asarray(values, kind="labels"), 1.7), is_exact=True)
    on.check(sw.zoom(values > 0, (2, 0.5, 3)), is_exact=True)


@pytest.mark.parametrize(
    "name", ["gaussian_filter", "uniform_filter", "minimum_filter", "maximum_filter"]
)
def test_filters(on, name, small_regions):
    is_extreme = name.startswith("m")
    for seed in range(24):
        rng = np.random.default_rng(seed)
        dtype = "u2" if seed % 2 and (on.device.has_float64 or is_extreme) else "f4"
        values = noise(
            tuple(rng.choice([2, 9, 70], rng.integers(1, 4)).tolist()), "u2", seed
        ).astype(dtype)
        if dtype == "f4" and values.size > 1000:
            values.flat[seed] = np.nan
        more = (
            {"order": seed % 3 // 2} if name == "gaussian_filter" and on.device.has_float64 else {}
        )
        lazy = getattr(sw, name)(
            values, rng.choice([2, 3, 5], values.ndim), mode=MODES[seed // 4], cval=3, **more
        )
        on.check(lazy, is_extreme)
        on.check(lazy[::7], is_extreme)


def test_an_array_larger_than_the_device(on, monkeypatch):
    monkeypatch.setattr(on.device, "memory_bytes", 8 * 2**19)
    monkeypatch.setattr(on.device, "largest_buffer_bytes", 2**19)
    values = noise((100, 110, 120), "u2").astype("f4")
    points = np.random.default_rng(0).random((3000, 3)) * values.shape
    for lazy in (
        sw.gaussian_filter(values, 1),
        sw.zoom(values[:60], 1.5, order=1),
        sw.zoom(values[0], 9),
        sw.zoom(values, 0.6, order=1, antialias=True),
    ):
        on.check(lazy)
    on.check(sw.balls(points, values.shape, 6, ids=True), is_exact=True)
    assert_same(on(sw.label(values > 40_000)), ndimage.label(values > 40_000)[0])
    assert 2**17 < on.peak_bytes < 1.4 * 2**19
    with pytest.raises(MemoryError, match=r"may use on .* 524\.3 kB; use the CPU"):
        on(sw.gaussian_filter(values, 10))


def test_programs_and_buffers_are_reused_for_other_shapes(first):
    first(sw.gaussian_filter(noise((40, 50, 60), "f4"), 1))
    programs = len(first.device._programs)
    first(sw.gaussian_filter(noise((7, 200), "f4"), 3))
    first.allocated.clear()
    values = Chunked(noise((400, 64, 64), "f4"), (4, 64, 64))
    before = first.launches
    first(sw.gaussian_filter(values, 1, axes=(1, 2)), memory="2MB", workers=1)
    assert len(first.device._programs) == programs
    assert len(first.allocated) < 30 < first.launches - before


def test_one_worker_reads_while_another_uses_the_device(first, monkeypatch):
    on_device, was_read, download = threading.Event(), threading.Event(), base.Session.download
    readers = []

    def on_read(box):
        readers.append(threading.current_thread())
        if threading.current_thread() is not readers[0]:
            assert on_device.wait(20)
            was_read.set()

    def slow(session, *arguments):
        if not on_device.is_set():
            on_device.set()
            assert was_read.wait(20)
        download(session, *arguments)

    monkeypatch.setattr(base.Session, "download", slow)
    values = sw.asarray(Chunked(noise((64, 64, 64), "f4"), (1, 64, 64), on_read), concurrent=True)
    first(sw.gaussian_filter(values, 1, axes=(1, 2)), memory="2MB", workers=2)


def test_explain_says_where_each_step_runs(on):
    values = noise((9, 9), "u2")
    lazy = sw.label(sw.median_filter(sw.gaussian_filter(values, 1), 3) > 9)
    with sw.options(device=on.name):
        text = lazy.explain()
        assert_same(
            lazy, ndimage.label(ndimage.median_filter(ndimage.gaussian_filter(values, 1), 3) > 9)[0]
        )
    assert f"(4, 4), on {on.name if on.device.has_float64 else 'the CPU'}\n" in text
    assert "(1, 1), on the CPU\n" in text
    assert f"label, on {on.name}\n" in text
    assert ", on " not in lazy.explain().split("reads")[0]


def test_a_device_is_chosen_by_number_or_model_and_an_absent_one_raises(first):
    back_end = first.name.split(":")[0]
    for name in (back_end.upper(), f"{back_end}: {first.device.model[:5]}"):
        with sw.options(device=name):
            assert choosing.device_in_force() is first.device
    for name in (f"{back_end}:99", f"{back_end}:abacus"):
        with pytest.raises(ValueError, match=f"there is no device {name}: {first.name} is "):
            sw.options(device=name)
    with pytest.raises(ValueError, match="device: 'gpu' is not cpu, opencl or cuda"):
        sw.options(device="gpu")
    assert sw.options().device == "cpu"


@pytest.mark.parametrize(("name", "module"), [("opencl", "pyopencl"), ("cuda", "cupy")])
def test_a_missing_library_says_what_to_install(name, module, monkeypatch):
    back_end = {"opencl": opencl, "cuda": cuda}[name]
    monkeypatch.setattr(choosing, "devices_of", lambda *_: back_end.find())
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'slabwise\[{name}\]'"):
        sw.options(device=name)
    monkeypatch.setenv("SLABWISE_DEVICE", name)
    with pytest.raises(ModuleNotFoundError):
        sw.zoom(np.ones(9), 2).compute()


def test_a_missing_driver_says_what_to_install(monkeypatch):
    if not any(name.startswith("opencl") for name in NAMES):
        pytest.skip("no OpenCL")
    os.mkdir("none")
    monkeypatch.setenv("OCL_ICD_VENDORS", os.path.abspath("none"))
    monkeypatch.setenv("POCL_DEVICES", "none")
    script = (
        "import slabwise as sw\ntry: sw.options(device='opencl')\nexcept OSError as e: print(e)"
    )
    assert "install the OpenCL driver" in run_python(script).stdout


def test_a_pocl_that_does_not_know_the_processor_says_what_to_install(monkeypatch):
    if not any("Portable" in choosing.device_named(name).model for name in NAMES):
        pytest.skip("no PoCL")
    import pyopencl as cl

    def refuse(*_):
        raise cl.RuntimeError("error: unknown target CPU 'generic'")

    pocl = [each for each in cl.get_platforms() if each.name.startswith("Portable")]
    monkeypatch.setattr(cl, "get_platforms", lambda: pocl)
    monkeypatch.setattr(cl.Program, "build", refuse)
    with pytest.raises(OSError, match=r"too old to know this processor.*pocl-cpu"):
        opencl.find()


def _zoom_and_report(pipe):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pipe.send((sw.zoom(np.arange(9.0), 2).compute(), [str(w.message) for w in caught]))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_forked_child_says_that_it_uses_the_cpu(first):
    context = multiprocessing.get_context("fork")
    mine, theirs = context.Pipe()
    with sw.options(device=first.name):
        (child := context.Process(target=_zoom_and_report, args=[theirs], daemon=True)).start()
    assert mine.poll(60)
    values, (message,) = mine.recv()
    child.join()
    assert_same(values, sw.zoom(np.arange(9.0), 2).compute())
    assert "cannot be used after a fork" in message


def test_the_commands(first):
    listing = slabwise("devices")
    assert f"{first.name:<10}{first.device.model}" in listing
    assert listing.count("agrees with the CPU") == 2 * len(NAMES)
    np.save("a.npy", mask := noise((20, 30), "?"))
    assert f"label, on {first.name}" in slabwise(
        "label", "a.npy", "b.npy", "--device", first.name, "--explain"
    )
    slabwise("label", "a.npy", "b.npy", "--device", first.name)
    assert_same(np.load("b.npy"), ndimage.label(mask)[0])


def test_the_self_check_notices_a_wrong_kernel(first, monkeypatch, capsys):
    """On devices that are found anew, and so have not yet compiled the right kernel."""
    source_of, back_ends = base.source_of, {"opencl": opencl, "cuda": cuda}
    found_anew = functools.cache(lambda back_end, *_: back_ends[back_end].find())
    monkeypatch.setattr(choosing, "devices_of", found_anew)
    monkeypatch.setattr(
        base, "source_of", lambda *a: source_of(*a).replace("> limits", ">= limits")
    )
    with pytest.raises(OSError, match="1 check failed"):
        devices.devices()
    assert "balls: DIFFERS" in capsys.readouterr().out


def nvrtc():
    package = importlib.util.find_spec("nvidia")
    for folder in package.submodule_search_locations if package else ():
        for library in glob.glob(f"{folder}/*/lib/libnvrtc.so.*"):
            for builtins in glob.glob(library.split(".so")[0] + "-builtins.so.*"):
                ctypes.CDLL(builtins)
            return ctypes.CDLL(library)
    return (pytest.fail if os.environ.get("CI") else pytest.skip)("NVRTC is not installed")


def compiled_for_cuda(file, **settings):
    library, program, size = nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    source = base.source_of(file, {"HAS_FLOAT64": 1, **settings}).encode()
    assert not library.nvrtcCreateProgram(ctypes.byref(program), source, b"a.cu", 0, None, None)
    options = (ctypes.c_char_p * len(cuda.OPTIONS))(*map(str.encode, cuda.OPTIONS))
    failure = library.nvrtcCompileProgram(program, len(options), options)
    what = "ProgramLog" if failure else "PTX"
    getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    getattr(library, f"nvrtcGet{what}")(program, text := ctypes.create_string_buffer(size.value))
    assert not failure, text.value.decode()
    return text.value.decode()


@pytest.mark.parametrize("has_float64", [0, 1])
def test_the_source_compiles_for_cuda(has_float64):
    real = "f64" if has_float64 else "f32"
    programs = [
        ("runs.c", {}),
        ("balls.c", {"OUT": "u8", "HAS_IDS": 0}),
        ("balls.c", {"OUT": "i64", "HAS_IDS": 1}),
    ]
    for operation in ("COPY", "TABLE", "FILTER", "MEAN", "MINIMUM", "MAXIMUM"):
        for out, rounds, truncates in (("f32", 0, 0), ("u16", 1, 0), ("i8", 0, 1)):
            types = {"IN": "u16", "OUT": out, "WORK": real}
            programs.append(
                (
                    "lines.c",
                    types | {"OPERATION": operation, "ROUNDS": rounds, "TRUNCATES": truncates},
                )
            )
    for file, settings in programs:
        code = compiled_for_cuda(file, HAS_FLOAT64=has_float64, **settings)
        assert re.search(r"\.entry (unite|draw|along)\(", code)
        assert "fma." not in code
        assert has_float64 or ".f64" not in code
        assert not re.search(r"atom\S*64", code)
