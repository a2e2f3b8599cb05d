"""Filters and morphology against SciPy, on whole arrays and on any part of them."""

import numpy as np
import pytest
from filter_cases import DTYPES, Case, median
from scipy import ndimage
from support import Chunked, Untouchable, assert_close, assert_same, noise, reads_of, stored

import slabwise as sw
from slabwise.geometry.tuning import tuning
from slabwise.image.filters import dense, passes
from slabwise.kernels.cpu import jit

GREY = (
    "minimum_filter",
    "maximum_filter",
    "grey_erosion",
    "grey_dilation",
    "grey_opening",
    "grey_closing",
    "white_tophat",
)
BINARY = ("binary_erosion", "binary_dilation", "binary_opening", "binary_closing")
CASES = 50
pytestmark = pytest.mark.usefixtures("many_filter_tiles")


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    "name", ["gaussian_filter", "gaussian_laplace", "gaussian_gradient_magnitude"]
)
@pytest.mark.slow
def test_gaussians_have_scipy_s_very_bits(name, compiles, monkeypatch):
    monkeypatch.setattr(tuning, "uncompiled_filter_terms", 0)
    monkeypatch.setattr(jit, "is_worth_starting", lambda size: compiles)
    for seed in range(CASES):
        dtypes = (*DTYPES, "c8") if name == "gaussian_filter" else DTYPES
        case = Case(seed, ("u2", "f4") if compiles else dtypes)
        if case.values.dtype == "i4":
            case.values //= 1000
        more = {"truncate": case.pick([4.0, 1.5]), **case.border(per_axis=True)}
        if name == "gaussian_filter":
            more |= {"order": case.each([0, 0, 1, 2, 3]), "radius": case.pick([None, None, 2])}
        if case.values.dtype.kind != "c":
            more["output"] = case.pick([None, None, "f4", "f4" if compiles else float])
        sigmas = [0.4, 1, 2.5, np.float32(1.3), 7] + [0] * (name == "gaussian_filter")
        case.check(name, case.each(sigmas), **more)


@pytest.mark.parametrize("name", ["uniform_filter", "minimum_filter", "maximum_filter"])
def test_compiled_windows_have_the_same_bits(name, monkeypatch):
    monkeypatch.setattr(tuning, "uncompiled_filter_terms", 0)
    for seed in range(CASES):
        case = Case(seed, ("u2", "f4"))
        values = case.values
        if values.dtype.kind == "f" and seed % 2:
            values.flat[seed % values.size] = np.nan
        size = case.each([1, 2, 3, 6, 13, 50])
        lazy = getattr(sw, name)(values, size, **case.border(True), **case.settings)
        monkeypatch.setattr(jit, "is_worth_starting", lambda size: False)
        expected = lazy.compute()
        monkeypatch.setattr(jit, "is_worth_starting", lambda size: True)
        assert_same(lazy.compute(), expected)


@pytest.mark.parametrize("memory", ["6MB", "2MB"])
def test_saving_in_planes_does_not_multiply_the_halos(memory, monkeypatch):
    values, sizes = noise((64, 256, 256), "u1"), []
    monkeypatch.setattr(tuning, "separable_tile_bytes", 2**16)
    monkeypatch.setattr(tuning, "filter_line_length", 256)
    apply = passes.Passes.apply

    def counting(self, blocks, *rest):
        sizes.append(blocks[0].size)
        apply(self, blocks, *rest)

    monkeypatch.setattr(passes.Passes, "apply", counting)
    lazy = sw.maximum_filter(stored(values, (16, 64, 64)), (25, 3, 3))
    with sw.options(memory=memory):
        saved = lazy.save("planes.zarr", chunks=(1, 256, 256))
    assert_same(saved, ndimage.maximum_filter(values, (25, 3, 3)))
    assert sum(sizes) < 2 * values.size


def test_a_small_budget_drops_workers_rather_than_multiply_the_halos():
    values = noise((30, 40, 50), "f8")
    lazy = sw.zoom(values, 2, mode="mirror")
    with sw.options(memory="1MB", workers=2):
        assert "1 worker" in lazy.explain()
        assert_close(lazy, ndimage.zoom(values, 2, mode="mirror"), np.ptp(values))


def test_a_budget_that_leaves_mostly_halos_warns():
    lazy = sw.gaussian_filter(np.zeros((200, 200, 200)), 6)
    with sw.options(memory="4MB"), pytest.warns(UserWarning, match="mostly halo"):
        lazy.explain()


def test_means():
    def close(result, expected):
        assert result.dtype == expected.dtype
        np.testing.assert_allclose(result, expected, 0, 1e-4 * (expected.dtype.kind == "f"))

    for seed in range(2 * CASES):
        case = Case(seed)
        size = case.each([1, 2, 3, 6, 13, 50])
        origin = case.pick([0, -1]) * (np.min(size) > 1)
        case.check("uniform_filter", size, origin=int(origin), compare=close, **case.border(True))


@pytest.fixture(params=[False, True], ids=["NumPy", "compiled"])
def _either_way(request, monkeypatch):
    monkeypatch.setattr(tuning, "uncompiled_filter_terms", -1)
    monkeypatch.setattr(jit, "is_worth_starting", lambda size: request.param)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize(
    ("dtype", "shape", "footprint"),
    [
        ("u2", (9, 40, 700), np.ones((3, 3, 3))),
        ("?", (9, 30, 40), np.ones((5, 5, 5))),
        ("u1", (40, 1500), np.ones((15, 15))),
        ("f2", (40, 90), np.hypot(*np.ogrid[-7:8, -7:8]) <= 7),
        ("f8", (3000,), np.ones(301)),
        ("i8", (60, 60), np.ones((46, 46))),
    ],
    ids=["cube", "mask", "square", "disc", "line", "too large for a network"],
)
def test_medians_of_large_windows_and_long_rows(dtype, shape, footprint, monkeypatch):
    monkeypatch.setattr(tuning, "footprint_tile_bytes", 2**20)
    values = noise(shape, "i2" if dtype == "i8" else dtype).astype(dtype)
    expected = median(values.astype("f4") if dtype == "f2" else values, footprint=footprint)
    assert_same(sw.median_filter(values, footprint=footprint), expected.astype(dtype))


@pytest.mark.usefixtures("_either_way")
def test_nan_and_infinity_spread_as_they_do_in_scipy():
    values = noise((30, 40), "f4")
    values[3, 4], values[20, 20], values[21, 21], values[10, 30] = np.nan, np.inf, -np.inf, np.nan
    assert_same(sw.median_filter(Chunked(values, (7, 9)), 3), median(values, size=3))
    for weights in [[1, 0, -2], [1e-20, 3, 0.5]], np.zeros((2, 2)):
        assert_same(sw.correlate(values, weights), ndimage.correlate(values, weights))


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("name", ["correlate", "convolve", "median_filter"])
@pytest.mark.slow
def test_medians_and_correlations_have_scipy_s_very_bits(name):
    for seed in range(CASES):
        case = Case(seed)
        mask, origin = case.kernel()
        if name == "median_filter":
            more = case.pick([{"footprint": mask}, {"size": mask.shape}])
        else:
            more = {"weights": mask * (case.rng.random(mask.shape) - 0.2) / mask.sum()}
        more["output"] = case.pick([None, None, "f4", "f8"])
        case.check(name, origin=origin, **more, **case.border())


def test_a_sliding_histogram_gives_scipy_s_median(monkeypatch):
    monkeypatch.setattr(dense, "_LARGEST_NETWORK", 0)
    monkeypatch.setattr(dense, "_method_for", dense._method_for.__wrapped__)
    monkeypatch.setattr(dense.networks, "select", None)
    for seed in range(CASES):
        case = Case(seed)
        mask, origin = case.kernel()
        more = case.pick([{"footprint": mask}, {"size": mask.shape}])
        case.check("median_filter", origin=origin, **more, **case.border())


def test_a_negative_zero_elsewhere_does_not_change_a_median_s_sign():
    values = np.zeros((50, 200))
    values[:, :50] = -0.0
    signs = np.signbit(sw.median_filter(values, 47).compute())
    assert_same(signs, np.signbit(values))


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i2", "u8"])
def test_a_median_whose_tables_in_scipy_would_not_fit_the_budget(dtype):
    values = noise((40, 45), dtype)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(values, 35, "wrap"), (71, 71))
    with sw.options(memory="30MB"):
        found = sw.median_filter(values, 71, mode="wrap").compute()
    assert_same(found, np.sort(windows.reshape(40, 45, -1))[..., 71**2 // 2])


@pytest.mark.parametrize("name", GREY)
def test_grey_morphology(name):
    for seed in range(CASES):
        case = Case(seed, (*DTYPES, "?"))
        mask, origin = case.kernel()
        choices = [{"footprint": mask}, {"size": mask.shape}, {"size": 30}]
        if "filter" not in name and case.values.dtype.kind == "f":
            choices.append({"footprint": mask, "structure": case.rng.random(mask.shape)})
        border = case.border()
        border["cval"] = border["cval"] if case.values.dtype != bool else int(border["cval"] > 0)
        case.check(name, origin=origin, **case.pick(choices), **border)


@pytest.mark.parametrize("name", BINARY)
def test_binary_morphology(name):
    for seed in range(CASES):
        case = Case(seed)
        case.values = case.values * (case.rng.random(case.shape) < case.pick([0.05, 0.5, 0.95]))
        mask, origin = case.kernel()
        more = case.pick([{}, {"structure": mask, "origin": origin}])
        more |= case.pick([{}, {"mask": case.rng.random(case.shape) < 0.7}])
        more |= {"iterations": case.pick([1, 1, 2, 9]), "border_value": case.pick([0, 1])}
        case.check(name, brute_force=True, **more)


def test_filling_holes():
    for seed in range(CASES):
        case = Case(seed)
        case.values = case.rng.random(case.shape) < case.pick([0.4, 0.7, 0.9])
        rank = len(case.axes)
        structure = ndimage.generate_binary_structure(rank, case.rng.integers(1, rank + 1))
        case.check("binary_fill_holes", case.pick([None, structure]))


def test_frames_and_channels_are_kept_apart_and_the_place_is_kept():
    values = noise((3, 2, 12, 14), "f4")
    movie = stored(values, (2, 1, 5, 5)).with_meta(axes="tcyx", spacing=(5, 1, 2, 2), origin=3)
    for name, argument in ("gaussian_laplace", 1.5), ("median_filter", 3), ("correlate", np.eye(3)):
        result = getattr(sw, name)(movie, argument)
        assert_same(result, getattr(ndimage, name)(values, argument, axes=(2, 3)))
        assert (result.axes, result.spacing, result.origin) == (
            movie.axes,
            movie.spacing,
            movie.origin,
        )
    for name in ("binary_opening", "binary_fill_holes"):
        assert_same(
            getattr(sw, name)(movie > -20), getattr(ndimage, name)(values > -20, axes=(2, 3))
        )
    swapped = ndimage.gaussian_filter(values, (1, 2), axes=(3, 0))
    assert_same(sw.gaussian_filter(movie, (1, 2), axes=("x", "t")), swapped)
    in_time = ndimage.gaussian_filter(values, (1, 0, 0, 2))
    assert_same(sw.gaussian_filter(movie, {"t": 1, "x": 2}), in_time)
    assert_same(sw.gaussian_filter(movie, (1, 0, 0, 2)), in_time)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
@pytest.mark.parametrize("part", [np.s_[...], np.s_[3:, ::7]])
def test_a_chain_evaluates_a_shared_step_once_per_region(mode, part):
    values, calls = noise((40, 50), "f4"), []
    g = sw.map_overlap(lambda a: calls.append(1) or a * 2, values, halo=0, dtype="f4")
    g = sw.gaussian_filter(g, 1, mode=mode)
    chain = sw.maximum_filter(g - sw.median_filter(g, 3, mode=mode), 2, mode=mode)[part]
    g = ndimage.gaussian_filter(values * 2, 1, mode=mode)
    expected = ndimage.maximum_filter(g - ndimage.median_filter(g, 3, mode=mode), 2, mode=mode)
    assert_same(chain, expected[part])
    assert len(calls) == int(chain.explain().split("regions")[1].split()[0]) > 1


def test_a_part_reads_only_its_halo_and_a_small_budget_gives_the_same():
    values = noise((96, 96, 96))
    smooth = sw.gaussian_filter(sw.asarray(Chunked(values, (16, 16, 16))), 2, output="f4")
    assert reads_of(smooth[40, 16:32, 70:72].compute) == 1 * 3 * 2 + 6
    with sw.options(memory="2MB"):
        assert_same(smooth, ndimage.gaussian_filter(values, 2, output="f4"))
    assert sw.median_filter(Untouchable((10**6,) * 3), 5).shape == (10**6,) * 3


def test_a_nan_stays_local_and_odd_arrays_pass():
    values = np.ones(20)
    values[5] = np.nan
    for name in ("uniform_filter", "maximum_filter", "minimum_filter"):
        assert np.flatnonzero(np.isnan(getattr(sw, name)(values, 3).compute())).tolist() == [
            4,
            5,
            6,
        ]
    large = np.array([2**62 + 1, 2**62 + 3, 5])
    assert sw.maximum_filter(large, 2).compute().tolist() == [2**62 + 1, 2**62 + 3, 2**62 + 3]
    for name in ("gaussian_filter", "median_filter", "white_tophat"):
        assert_same(getattr(sw, name)(np.ones((0, 4), "f4"), 3), np.ones((0, 4), "f4"))
        assert getattr(sw, name)(np.ones((4, 4), "f2"), 3).compute().dtype == "f2"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: sw.gaussian_filter(a, -1), ValueError, "not negative"),
        (lambda a: sw.gaussian_filter(a, 1e9), ValueError, "radius must be from"),
        (lambda a: sw.gaussian_filter(a, (1, 2, 3)), ValueError, "3 entries"),
        (lambda a: sw.gaussian_filter(a, 1, mode="edge"), ValueError, "mode must be one of"),
        (lambda a: sw.gaussian_filter(a, 1, output=np.ones(3)), TypeError, "immutable"),
        (lambda a: sw.gaussian_filter(a.with_meta(kind="labels"), 1), ValueError, "never averaged"),
        (lambda a: sw.median_filter(a), TypeError, "size or a footprint"),
        (lambda a: sw.median_filter(a, 2.5), TypeError, "whole numbers"),
        (lambda a: sw.median_filter(a, 10**5), ValueError, "the limit is"),
        (lambda a: sw.minimum_filter(a, 3, origin=2), ValueError, "from -1 to 1"),
        (lambda a: sw.correlate(a, [1, 2]), ValueError, "axes="),
        (lambda a: sw.correlate(a, np.ones((2, 3)), axes=(1, 0)), ValueError, "array's order"),
        (lambda a: sw.binary_erosion(a, 1 - np.eye(3), 0), ValueError, "true at its origin"),
        (lambda a: sw.binary_erosion(a, iterations=1.5), TypeError, "whole number"),
        (lambda a: sw.binary_dilation(a, mask=np.ones(3)), ValueError, "shape"),
    ],
)
def test_what_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(sw.asarray(Untouchable((9, 9))))


def test_the_median_of_one_axis_in_another_dtype_and_beside_nans():
    values = np.random.default_rng(0).random(5000)
    assert_same(sw.median_filter(values, 3, output="f4"), median(values, size=3).astype("f4"))
    values[::50] = np.nan
    expected = np.median(np.lib.stride_tricks.sliding_window_view(values, 5), axis=1)
    found = sw.median_filter(values, 5).compute()[2:-2]
    assert_same(found[~np.isnan(expected)], expected[~np.isnan(expected)])


def test_an_unused_cval_is_ignored():
    values = noise((900,), "u1")
    expected = ndimage.minimum_filter(values, 3, mode="wrap")
    assert_same(sw.minimum_filter(values, 3, mode="wrap", cval=-1), expected)


def test_an_order_or_origin_for_an_axis_that_is_not_filtered_is_refused():
    movie = sw.asarray(values := noise((3, 8, 9), "f4"), axes="tyx")
    with pytest.raises(ValueError, match="order is 1 for axis 0, which is not filtered"):
        sw.gaussian_filter(movie, 1, order=(1, 0, 0))
    with pytest.raises(ValueError, match="origin is 1 for axis 0"):
        sw.uniform_filter(movie, 3, origin=(1, 0, 0))
    expected = ndimage.gaussian_filter(values, (0, 1, 1), (0, 0, 1))
    assert_same(sw.gaussian_filter(movie, 1, order={"x": 1}), expected)
