"""A region's values stay on the device from step to step, and what that takes of its memory."""

import gc
import operator
import os
import re
import threading
import warnings

import numpy as np
import pytest
from scipy import ndimage
from support import Chunked, assert_same, noise, stored

import slabwise as sw
from slabwise.geometry.messages.text import parse_bytes
from slabwise.kernels.devices import choosing
from slabwise.kernels.devices.session import DeviceMemoryError, Session

TABLE_BYTES = 4000
"""What the weights and the borders of a few small filters take."""


def there(values):
    """The same values, after a step that puts them on the device."""
    return sw.shift(
        np.roll(values, 1, -1), [0] * (values.ndim - 1) + [-1], order=0, mode="grid-wrap"
    )


@pytest.mark.large
def test_smoothing_thresholding_and_labelling_send_each_byte_once(on_float64):
    values, memory = noise((48, 200, 256), "u2"), "20MB"
    smooth = ndimage.gaussian_filter(values, 1)
    labels = sw.label(sw.gaussian_filter(stored(values, (16, 100, 128)), 1) > 36_000)
    with sw.options(device=on_float64.name, memory=memory):
        plan = labels.explain()
    assert_same(on_float64(labels, "list_runs", memory=memory), ndimage.label(smooth > 36_000)[0])
    regions, *edges = map(int, re.search(r"(\d+) of up to \((\d+), (\d+), (\d+)", plan).groups())
    with_halos = np.prod([n + 8 * (-(-n // edge) - 1) for n, edge in zip(values.shape, edges)])
    sent, returned = on_float64.counted.bytes_to_device, on_float64.counted.bytes_from_device
    assert regions > 1
    assert 2 * with_halos <= sent < 1.04 * 2 * with_halos
    assert returned < values.size
    promised = re.search(
        r"moves +(.*) to the device and 0 B from it, beside the objects' runs", plan
    )
    assert parse_bytes(promised[1]) == pytest.approx(sent, rel=0.04)


def test_a_chain_that_forks_and_joins_crosses_once_each_way(on):
    values = noise((6, 30, 40), "u2")
    image = sw.asarray(values).astype("f4")
    edges = sw.gaussian_filter(image, 1) - sw.uniform_filter(image, 5)
    lazy = sw.median_filter(np.clip(edges.T[::-1, [3, 1, 1, 2]], 0, None) * 2, (3, 3, 1))
    on.check(lazy, workers=1)
    assert not on.declined
    assert on.counted.bytes_to_device < values[:, :8].nbytes + TABLE_BYTES
    assert lazy.nbytes <= on.counted.bytes_from_device < lazy.nbytes + 20


def test_a_threshold_for_each_frame_crosses_as_one_number_each(first):
    values, levels = noise((3, 20, 30), "f4"), np.float32([-5, 0, 5])[:, None, None]
    lazy = sw.gaussian_filter(values, (0, 1, 1)) > levels
    first.check(lazy, kernel="evaluate")
    assert 0 < first.counted.bytes_to_device - values.nbytes < values.nbytes / 4
    assert first.counted.bytes_from_device == values.size
    with sw.options(device=first.name):
        assert "moves    7.2 kB to the device and 1.8 kB from it\n" in lazy.explain()


def test_a_window_runs_as_its_table(on):
    on.check(sw.window(there(noise((20, 30), "u2")), 900, 50_000), True, "evaluate")
    assert on.counted.bytes_from_device == 20 * 30


def test_arithmetic_alone_is_not_worth_the_bus(first):
    lazy = sw.asarray(noise((9, 9), "f4")) * 2 > 1
    with sw.options(device=first.name), sw.counters() as counted:
        assert "on the CPU" in lazy.explain()
        lazy.compute()
    assert counted.bytes_to_device == 0


def test_the_device_is_free_while_a_user_s_function_runs(first, monkeypatch):
    """The function uses the device itself, which has only one session to lend."""
    monkeypatch.setattr(first.device, "_turns", threading.BoundedSemaphore(1))

    def smoothed_again(frame):
        assert first.device._turns.acquire(timeout=20)
        first.device._turns.release()
        return sw.gaussian_filter(frame, 1).compute()

    smooth = sw.gaussian_filter(sw.asarray(noise((2, 9, 20), "f4"), axes="tyx"), 1)
    first.check(smooth - sw.gaussian_filter(sw.map_frames(smoothed_again, smooth), 2), workers=1)


def test_random_graphs_of_steps_on_both_sides(first, many_filter_tiles):
    unary = [
        lambda a: sw.gaussian_filter(a, 0.6, mode="wrap"),
        lambda a: sw.maximum_filter(a, 2),
        np.cbrt,
        lambda a: a.T,
        lambda a: a[::-1],
        lambda a: a[:, [3, 3, 0, 5, 4, 1, 2]],
        lambda a: np.broadcast_to(a[2], a.shape),
        lambda a: np.concatenate([a[4:], a[:4]]),
    ]
    for seed in first.seeds(int(os.environ.get("SEEDS", 8))):
        rng = np.random.default_rng(seed)
        made = [sw.asarray(Chunked(noise((7, 7), "f4", seed), (3, 4)))]
        for _ in range(7):
            a, b = (made[i] for i in rng.integers(max(len(made) - 3, 0), len(made), 2))
            joins = rng.random() < 0.3
            made.append(unary[0](a) - unary[1](b) if joins else unary[rng.integers(8)](a))
        results = unary[0](made[-1]), made[-2], made[3][1:]
        with sw.options(device=first.name):
            found = sw.compute(*results)
        for own, lazy in zip(found, results):
            assert_same(own, lazy.compute())


def extremes(dtype):
    if dtype.kind == "f":
        most = np.finfo(dtype).max
        return np.array([0, 1, -1, 0.5, -2.5, 3.5, 300.7, most, -most, np.inf, np.nan], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([0, 1, 7, 100, limits.max // 2 + 1, limits.max, limits.min, -1]).astype(dtype)


def all_pairs(dtype):
    values = np.concatenate([extremes(np.dtype(dtype)), noise((9,), dtype)])
    return np.meshgrid(values, values)


COMPARING = [np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal]
COMPARING += [np.logical_and, np.logical_or, np.logical_xor, lambda a, b: np.logical_not(a)]
COMPARING += [lambda a, b: np.isnan(a), lambda a, b: np.isfinite(a), lambda a, b: a.astype(bool)]
PICKING = [np.minimum, np.maximum, lambda a, b: np.where(a, b, a), lambda a, b: np.clip(a, b, a)]
BITWISE = [operator.and_, operator.or_, operator.xor, lambda a, b: ~a]
ADDING = [np.add, np.subtract, np.multiply, lambda a, b: -a, lambda a, b: abs(a), lambda a, b: a**2]
ROUNDING = [lambda a, b, f=f: f(a) for f in (np.floor, np.ceil, np.trunc, np.rint)]
DIVIDING = [np.divide, lambda a, b: np.sqrt(a)]


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "f4", "f8"])
def test_each_call_gives_numpy_s_bits(on_float64, dtype):
    """A first axis chooses among the calls, so that a few kernels hold them all."""
    by_kind = {"b": BITWISE, "f": ADDING + ROUNDING + DIVIDING}
    others = PICKING + by_kind.get(np.dtype(dtype).kind, BITWISE + ADDING)
    for calls in (COMPARING, others):
        a, b = (np.stack([own] * len(calls)) for own in all_pairs(dtype))
        number, *given = map(there, (np.indices(a.shape, "u1")[0], a, b))
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            lazy = calls[0](*given)
            for i, call in enumerate(calls[1:], 1):
                lazy = np.where(number == i, call(*given), lazy)
            expected = np.stack([call(a[0], b[0]) for call in calls])
        assert_same(on_float64(lazy, "evaluate"), expected)
        assert not on_float64.declined
        assert on_float64.counted.bytes_from_device == expected.nbytes


def test_casts_and_mixed_dtypes_give_numpy_s_bits(on_float64):
    def mixed(a, b):
        wrapped = a.astype("u1") + a.astype("i2") * 3 + (a.astype("f4") / 2**40).astype("i4")
        return wrapped * 0.1 + b.astype("f4") * np.float32(0.3) + (b + 400).astype("u8") + (a > 0.5)

    a, b = noise((20, 20), "i8"), noise((20, 20), "f8")
    assert_same(on_float64(mixed(there(a), there(b)), "evaluate"), mixed(a, b))
    assert not on_float64.declined


@pytest.mark.parametrize(
    "call",
    [lambda a: a > 70_000, lambda a: a // 7, lambda a: np.add(a, 1, dtype="f4"), lambda a: a * 1j],
)
def test_what_has_no_exact_kernel_is_left_to_numpy(first, call):
    values = noise((9, 9), "u4") >> 15
    assert_same(first(call(there(values.astype("u2")))), call(values.astype("u2")))
    assert_same(first(call(there(values))), call(values))


@pytest.mark.parametrize(
    ("call", "message"),
    [(lambda a: 1 / a, "divide by zero"), (lambda a: (a * 1e9).astype("i4"), "invalid value")],
)
def test_numpy_s_warnings_are_given(on_float64, call, message):
    values = noise((9, 9), "f4").round(-2)
    with warnings.catch_warnings(action="ignore"):
        expected = ndimage.maximum_filter(call(values), 2)
    with pytest.warns(RuntimeWarning, match=message):
        assert_same(on_float64(sw.maximum_filter(call(there(values)), 2)), expected)


def test_runs_are_found_on_the_device(on, small_regions):
    for seed in on.seeds(24):
        rng = np.random.default_rng(seed)
        shape = (*rng.choice([1, 5, 12], seed % 3).tolist(), int(rng.choice([2, 13])))
        mask = rng.random(shape) < rng.choice([0, 0.3, 0.6, 1])
        axes = list(range(max(len(shape) - seed % 2, 1)))
        expected = sw.label(mask, None, axes=axes).compute()
        assert_same(on(sw.label(there(mask), None, axes=axes), "count_runs"), expected)
    values = noise((9, 14), "u1") // 90
    assert_same(on(sw.label(there(values), by_value=True)), sw.label(values, by_value=True))


class Card:
    """Makes a device's memory run out once its buffers would take more than `free_bytes`."""

    def __init__(self, spy, monkeypatch, free_bytes=np.inf):
        self.free_bytes, self.sizes, self.peak_bytes = free_bytes, {}, 0
        self.allocations = self.refusals = 0
        spy.device.rest(0)
        kind = type(spy.device.new_queue())
        allocate, free = kind.allocate, kind.free

        def limited(queue, size_bytes):
            if sum(self.sizes.copy().values()) + size_bytes > self.free_bytes:
                self.refusals += 1
                raise DeviceMemoryError
            self.sizes[id(memory := allocate(queue, size_bytes))] = size_bytes
            self.peak_bytes = max(self.peak_bytes, sum(self.sizes.copy().values()))
            self.allocations += 1
            return memory

        def freeing(queue, memory):
            self.sizes.pop(id(memory), None)
            free(queue, memory)

        monkeypatch.setattr(kind, "allocate", limited)
        monkeypatch.setattr(kind, "free", freeing)


def large_jobs(values):
    points = np.random.default_rng(0).random((3000, 3)) * values.shape
    return [
        sw.gaussian_filter(values, 1),
        sw.zoom(values[:60], 1.5, order=1),
        sw.zoom(values[0], 9),
        sw.zoom(values, 0.6, order=1, antialias=True),
        sw.median_filter(values, 3) - sw.gaussian_filter(values, 1),
        sw.balls(points, values.shape, 6, ids=True),
        sw.label(values > 40_000),
        sw.label(sw.maximum_filter(values, 2) > 62_000),
        sw.rotate(values[:30], 30, (1, 2), order=1),
        sw.distance_transform_edt(values[:, :40, :50] > 90),
    ]


@pytest.mark.large
def test_an_array_larger_than_the_device(first, monkeypatch):
    monkeypatch.setattr(first.device, "memory_bytes", 8 * 2**20)
    card, values = Card(first, monkeypatch), noise((70, 110, 120), "u2").astype("f4")
    for lazy, again in zip(large_jobs(values), large_jobs(values)):
        assert_same(first(lazy, workers=1, memory="16MB"), again.compute())
    assert 2**19 < card.peak_bytes < 2 * 2**20
    with pytest.raises(MemoryError, match=r"may use on .* 1\.0 MB; use the CPU"):
        first(sw.gaussian_filter(values, 10))


@pytest.mark.large
@pytest.mark.parametrize("workers", [1, 3])
def test_regions_shrink_when_other_programs_have_taken_the_memory(first, monkeypatch, workers):
    card, values = Card(first, monkeypatch, 2**20), noise((70, 110, 120), "u2").astype("f4")
    gc.disable()
    try:
        for lazy, again in zip(large_jobs(values)[:-1], large_jobs(values)):
            card.refusals = 0
            with sw.options(device=first.name, workers=workers):
                found = lazy.compute()
            assert_same(found, again.compute())
            assert card.refusals > 0
            assert card.refusals < 12 or workers > 1
    finally:
        gc.enable()


def test_a_full_device_is_one_clear_error_and_auto_then_uses_the_cpu(first, monkeypatch):
    card, values = Card(first, monkeypatch, 0), noise((40, 110, 120), "f4")
    lazy = sw.gaussian_filter(values, 1)
    with pytest.raises(
        MemoryError, match=r'out of memory, even for .* kB; end other .*device="cpu"'
    ):
        first(lazy, workers=1)
    assert card.refusals < 12
    monkeypatch.setattr(choosing, "_best_device", lambda: first.device)
    with sw.options(device="auto"):
        assert_same(lazy, ndimage.gaussian_filter(values, 1))
        monkeypatch.setattr(first.device, "memory_bytes", 2**12)
        assert_same(lazy, ndimage.gaussian_filter(values, 1))


@pytest.mark.large
def test_programs_and_buffers_are_reused_for_other_shapes(first, monkeypatch):
    first(sw.gaussian_filter(noise((40, 50, 60), "f4"), 1))
    programs = len(first.device._programs)
    first(sw.gaussian_filter(noise((7, 200), "f4"), 3))
    card, values = Card(first, monkeypatch), Chunked(noise((400, 64, 64), "f4"), (4, 64, 64))
    first(sw.gaussian_filter(values, 1, axes=(1, 2)), memory="2MB", workers=1)
    assert len(first.device._programs) == programs
    assert card.allocations < 20 < len(first.kernels) / 2


@pytest.mark.large
def test_one_worker_reads_while_another_uses_the_device(first, monkeypatch):
    on_device, was_read, download = threading.Event(), threading.Event(), Session.download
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
        return download(session, *arguments)

    monkeypatch.setattr(Session, "download", slow)
    values = sw.asarray(Chunked(noise((64, 64, 64), "f4"), (1, 64, 64), on_read), concurrent=True)
    first(sw.gaussian_filter(values, 1, axes=(1, 2)), memory="2MB", workers=2)


@pytest.mark.large
def test_one_worker_s_transfer_overlaps_another_s_kernels(first, monkeypatch):
    both, launch, queues = threading.Barrier(2, timeout=20), Session.launch, set()

    def meeting(session, *arguments):
        launch(session, *arguments)
        if session._queue not in queues and len(queues) < 2:
            queues.add(session._queue)
            both.wait()

    monkeypatch.setattr(Session, "launch", meeting)
    lazy = sw.gaussian_filter(Chunked(noise((64, 128, 128), "f4"), (4, 128, 128)), 1, axes=(1, 2))
    first.check(lazy, memory="16MB", workers=2)
    assert len(queues) == 2


def test_explain_says_where_each_step_runs(on):
    values = noise((9, 9), "u2")
    lazy = sw.label(sw.median_filter(sw.gaussian_filter(values, 1), 13) > 9) > 0
    with sw.options(device=on.name):
        text = lazy.explain()
        smooth = ndimage.median_filter(ndimage.gaussian_filter(values, 1), 13)
        assert_same(lazy, ndimage.label(smooth > 9)[0] > 0)
        assert f"greater (fused on tiles), on {on.name}\n" in (there(values) > 9).explain()
    assert f"(4, 4), on {on.name if on.device.has_float64 else 'the CPU'}\n" in text
    assert "(6, 6), on the CPU\n" in text
    assert text.count("greater (fused on tiles), on the CPU\n") == 2
    assert f"label, on {on.name}\n" in text
    assert ", on " not in lazy.explain().split("reads")[0]


def test_any_byte_of_a_mask_counts_as_one(first):
    mask = (noise((9, 20), "?") * np.uint8(255)).view(bool)
    first.check(sw.gaussian_filter(mask, 1, output="f4"))


def test_explain_counts_labelled_values_that_come_back_whole(first):
    labels = sw.label(there(noise((20, 100), "u2") // 9000), by_value=True)
    with sw.options(device=first.name):
        assert "4.0 kB to the device and 4.0 kB from it, beside" in labels.explain()
        assert "transform, on the CPU" in sw.distance_transform_edt(np.ones(2**16 + 1)).explain()
