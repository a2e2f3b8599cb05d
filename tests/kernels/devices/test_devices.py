"""Balls, labels, zoom and separable filters, on every device, with and without float64."""

import numpy as np
import pytest
from on_device import NAMES
from scipy import ndimage
from support import Chunked, assert_same, noise

import slabwise as sw
from slabwise.kernels.devices import choosing
from slabwise.kernels.devices import device as base

MODES = ("constant", "nearest", "mirror", "reflect", "grid-wrap", "grid-constant")


def shape_for(on, rng):
    """An axis of 70 is longer than a group of work items. The simulator gets at most one."""
    shape = rng.choice([2, 9, 70], rng.integers(1, 4)).tolist()
    return (*(min(n, 3) for n in shape[:-1]), shape[-1]) if on.is_simulated else tuple(shape)


def test_the_required_device_is_among_those_tested(request):
    if not (required := request.config.getoption("require_device")):
        pytest.skip("none is required")
    assert choosing.device_named(required).name in NAMES


@pytest.mark.parametrize("ids", [None, True])
def test_balls_are_identical(on, ids, small_regions):
    for seed in on.seeds(15):
        rng = np.random.default_rng(seed)
        shape = tuple(
            rng.choice(
                [1, 7, 23] if on.is_simulated else [1, 7, 23, 70], rng.integers(2, 4)
            ).tolist()
        )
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


@pytest.mark.large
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
        session.launch(program, "add", len(a), both := session.upload(a), session.upload(b))
        session.download(both, found)
    with np.errstate(over="ignore"):
        assert_same(found, a + b)


def test_labels_are_scipy_s(on, small_regions):
    for seed in on.seeds(40):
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


@pytest.mark.large
def test_many_work_items_race_to_join_one_object(on):
    mask = np.random.default_rng(0).random((100, 150, 150)) < 0.35
    snake = np.zeros((20_001, 9), bool)
    snake[::2], snake[1::4, 0], snake[3::4, -1] = True, True, True
    for values in (mask, snake, snake.T):
        assert_same(on(sw.label(values)), ndimage.label(values)[0])


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_zoom(on, dtype, small_regions):
    for seed in on.seeds(36):
        rng = np.random.default_rng(seed)
        values = noise(shape_for(on, rng), dtype, seed)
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
    for seed in on.seeds(24):
        rng = np.random.default_rng(seed)
        dtype = "u2" if seed % 2 and (on.device.has_float64 or is_extreme) else "f4"
        values = noise(shape_for(on, rng), "u2", seed).astype(dtype)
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


def test_means_of_floats_are_added_up_in_the_cpu_s_order(on_float64):
    values = np.random.default_rng(1).integers(0, 30, (3, 90)) / 10
    for size in (2, 21, 32):
        on_float64.check(sw.uniform_filter1d(values, size))


def test_oclgrind_reports_an_access_beyond_a_buffer(first, reports):
    if not first.is_simulated:
        pytest.skip("it would damage a real device's memory")
    with first.device.session() as session:
        program = session.program("runs.c")
        session.launch(program, "begin", 9, session.empty((8,), "i4"), 9)
    assert "Invalid write of size 4" in reports()[0]
