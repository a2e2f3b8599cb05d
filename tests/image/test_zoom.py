"""Zooming equals SciPy on the whole array, whatever the chunks, regions and budget."""

import pickle
import warnings

import numpy as np
import pytest
import skimage.transform
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from support import Chunked, Untouchable, assert_close, assert_same, noise, reads_of, stored

import slabwise as sw
from slabwise.geometry.interpolation.sampling import MODES
from slabwise.geometry.tuning import tuning
from slabwise.kernels.cpu import jit
from slabwise.kernels.cpu.interpolation import enlarging

pytestmark = pytest.mark.filterwarnings("ignore:.*(grid_mode|It is recommended)")


def scipy_zoom(values, factors, **options):
    """In float64, and with no coordinate put outside by rounding alone."""
    result = ndimage.zoom(values.astype(float), factors, **options)
    if options.get("mode", "constant") in ("constant", "wrap") and not options.get("grid_mode"):
        pairs = zip(values.shape, result.shape)
        if any(m > 1 and (m - 1) * ((n - 1) / (m - 1)) > n - 1 for n, m in pairs):
            return ndimage.zoom(values.astype(float), factors, **options | {"mode": "mirror"})
    return result


@pytest.mark.parametrize("order", range(6))
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("grid_mode", [False, True])
@pytest.mark.parametrize("prefilter", [True, False])
def test_every_order_and_mode(order, mode, grid_mode, prefilter, small_regions):
    options = {"order": order, "mode": mode, "grid_mode": grid_mode, "prefilter": prefilter}
    for shape, factors in [((70, 45), (2.3, 0.7)), ((1, 2, 5, 90), (3, 2.5, 1, 0.21))]:
        values = noise(shape, "f8") + 1000
        a = sw.asarray(Chunked(values, (20,) * len(shape)))
        expected = scipy_zoom(values, factors, cval=990.5, **options)
        assert_close(sw.zoom(a, factors, cval=990.5, **options), expected, np.ptp(values))


@st.composite
def zooms(draw):
    rank = draw(st.integers(1, 4))
    shape = draw(st.tuples(*[st.integers(1, {1: 300, 2: 60, 3: 20, 4: 7}[rank])] * rank))
    factors = draw(st.tuples(*[st.sampled_from([0.1, 0.3, 0.5, 0.75, 1, 1.5, 2, 3.1])] * rank))
    options = {
        "order": draw(st.integers(0, 5 if rank < 4 else 3)),
        "mode": draw(st.sampled_from(list(MODES))),
        "grid_mode": draw(st.booleans()),
        "cval": draw(st.sampled_from([0, -3.5, 70])),
    }
    values = noise(shape, draw(st.sampled_from(["u1", "i2", "u2", "i4", "f4", "f8"])))
    return values, draw(st.tuples(*(st.integers(1, n) for n in shape))), factors, options


@settings(max_examples=settings().max_examples // 2)
@given(zooms(), st.sampled_from(["600kB", "100MB"]), st.integers(1, 3), st.data())
def test_any_region_equals_scipy_and_has_the_whole_s_bits(
    small_regions, case, memory, workers, data
):
    values, chunks, factors, options = case
    expected = scipy_zoom(values, factors, **options)
    whole = sw.zoom(values, factors, **options).compute()
    assert whole.dtype == values.dtype
    assert_close(whole, expected, np.ptp(np.append(values, options["cval"])))
    key = tuple(data.draw(st.slices(n)) if n else slice(None) for n in whole.shape)
    with sw.options(memory=memory, workers=workers):
        assert_same(sw.zoom(Chunked(values, chunks), factors, **options)[key], whole[key])


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "u4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    ("order", "factors"), [(1, 2), (3, 1.5), (3, (0.3, 2, 1)), (5, (1, 0.6, 1.4))]
)
def test_the_compiled_loops_give_numpy_s_bits(dtype, order, factors, monkeypatch):
    values, results = noise((30, 31, 32), dtype), []
    for compiles in (False, True):
        monkeypatch.setattr(jit, "is_worth_starting", lambda size, answer=compiles: answer)
        results.append(sw.zoom(values, factors, order=order).compute())
    assert_same(*results)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("order", "dtype", "result"), [(1, "u2", "u2"), (3, "f8", "i1")])
def test_three_axes_at_once_give_numpy_s_bits(mode, order, dtype, result, monkeypatch):
    """On frames that are reversed and strided, in tiles that small budgets cut on every axis."""
    values = noise((2, 18, 21, 50), dtype)[:, ::-1, :, ::2] * 300
    if dtype == "f8":
        values[0, 0, 0, 0], values[1, -1, -1, -1] = np.nan, np.inf
    options = {"order": order, "mode": mode, "grid_mode": True, "cval": 3, "dtype": result}
    zoomed = sw.zoom(values, (1.7, 2, 3.3), axes=(1, 2, 3), **options)
    monkeypatch.setattr(jit, "is_worth_starting", lambda size: False)
    expected = zoomed.compute()
    monkeypatch.setattr(jit, "is_worth_starting", lambda size: True)
    calls, enlarge = [], enlarging.enlarge
    monkeypatch.setattr(enlarging, "enlarge", lambda *given: calls.append(enlarge(*given)))
    for memory in ("2MB", "1GB"):
        with sw.options(memory=memory):
            assert_same(zoomed.compute(), expected)
            assert_same(zoomed[1, ::-3, 5:6, 1::7], expected[1, ::-3, 5:6, 1::7])
    assert calls


def test_integers_round_and_saturate_as_in_scipy():
    steps = np.array([-128, -128, 127, 127, -3, 0, 3, 4], "i1")
    for order in (1, 3):
        assert_same(sw.zoom(steps, shape=15, order=order), ndimage.zoom(steps, 15 / 8, order=order))
    assert_same(sw.zoom(steps, 2, dtype="u1"), ndimage.zoom(steps, 2, output="u1"))
    assert_same(sw.zoom(steps, 2, order=0, dtype="u8"), ndimage.zoom(steps, 2, "u8", order=0))
    assert_same(sw.zoom(steps > 0, 3, order=1), ndimage.zoom(steps > 0, 3, float, order=1) >= 0.5)
    assert sw.zoom(np.ones((40, 40), bool), 0.1, antialias=True).all()


@pytest.mark.parametrize(("size", "length", "order"), [(32, 160, 1), (256, 768, 3), (256, 768, 0)])
def test_constant_input_stays_constant_to_the_last_row(size, length, order):
    assert_same(
        sw.zoom(np.full(size, 200, "u1"), shape=length, order=order), np.full(length, 200, "u1")
    )
    np.testing.assert_allclose(
        sw.zoom(np.ones(size), shape=length, order=order).compute(), 1, 1e-14
    )


@pytest.mark.parametrize("dtype", ["i8", "u8", "?", "c16", "U3", "f2"])
def test_order_0_copies_values_exactly(dtype):
    values = noise((9, 12), dtype)
    rows, columns = (ndimage.zoom(np.arange(n), f, order=0) for n, f in [(9, 3), (12, 0.5)])
    assert_same(sw.zoom(values, (3, 0.5), order=0), values[rows][:, columns])


@pytest.mark.parametrize(("dtype", "reach"), [("f4", 20), ("f8", 30)])
def test_a_nan_stays_local(dtype, reach):
    values, near = noise(200, dtype), slice(195 - 2 * reach, 205 + 2 * reach)
    spoiled = np.where(np.arange(200) == 100, np.nan, values)
    zoomed, clean = sw.zoom(spoiled, 2).compute(), sw.zoom(values, 2).compute()
    assert np.isnan(zoomed[200])
    assert_same(np.delete(zoomed, near), np.delete(clean, near))


def test_complex_values_and_a_very_long_axis(monkeypatch):
    values = noise((20, 30), "c16")
    np.testing.assert_allclose(sw.zoom(values, 2).compute(), ndimage.zoom(values, 2), atol=1e-7)
    monkeypatch.setattr(tuning, "listed_samples", 10)
    for mode in MODES:
        zoomed = sw.zoom(line := noise(300, "f8"), 2, mode=mode, grid_mode=True)
        expected = scipy_zoom(line, 2, mode=mode, grid_mode=True)
        for key in (np.s_[:50], np.s_[200:300], np.s_[550:]):
            assert_close(zoomed[key], expected[key], np.ptp(line))


def test_frames_and_channels_stay_and_labels_are_copied():
    movie = sw.asarray(values := noise((2, 3, 10, 12), "u1"), axes="tcyx", spacing=(2, 4))
    expected = [[ndimage.zoom(plane, 2, prefilter=False) for plane in frame] for frame in values]
    for arguments in ({"zoom": 2}, {"shape": (20, 24)}, {"spacing": {"y": 1, "x": 2}}):
        assert_same(sw.zoom(movie, **arguments, prefilter=False), expected)
    assert sw.zoom(movie, 2, axes="t").shape == sw.zoom(movie, (2, 1, 1, 1)).shape == (4, 3, 10, 12)
    labels = sw.zoom(movie.with_meta(kind="labels"), 2)
    assert_same(labels, ndimage.zoom(values, (1, 1, 2, 2), order=0))
    assert pickle.loads(pickle.dumps(labels)).kind == "labels"


@pytest.mark.parametrize("grid_mode", [False, True])
@pytest.mark.parametrize("factors", [2, 0.4, (1, 3.3, 0.5)])
def test_a_landmark_keeps_its_place(grid_mode, factors):
    affine = np.array([[0, 0, 2, 5], [0, 3, 0, 6], [-4, 0, 0, 7], [0, 0, 0, 1.0]])
    for axis, positions in enumerate(np.indices((10, 11, 12), float)):
        a = sw.asarray(positions, spacing=(4, 3, 2)).with_meta(origin=(1, 2, 3), affine=affine)
        zoomed = sw.zoom(a, factors, order=1, mode="nearest", grid_mode=grid_mode)
        was = float(zoomed[2, 3, 2])
        now = zoomed.origin[axis] + (2, 3, 2)[axis] * zoomed.spacing[axis]
        assert now == pytest.approx(a.origin[axis] + was * a.spacing[axis])
        assert np.linalg.solve(affine, zoomed.affine @ (2, 3, 2, 1))[axis] == pytest.approx(was)


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize("shape", [(45, 70), (7, 200), (2, 3)])
def test_antialiasing_is_scikit_image_s(order, shape):
    values = noise((60, 100), "f8")
    expected = skimage.transform.resize(values, shape, order, anti_aliasing=True, clip=False)
    options = {"order": order, "mode": "mirror", "grid_mode": True, "antialias": True}
    assert_close(sw.zoom(values, shape=shape, **options), expected, np.ptp(values))


@pytest.mark.parametrize("antialias", [False, True])
def test_shrinking_a_lot_fits_a_small_budget(antialias):
    values = noise((200, 200, 200), "u1")
    zoomed = sw.zoom(Chunked(values, (20, 50, 50)), 0.02, antialias=antialias, dtype=float)
    with sw.options(memory="6MB"):
        result = zoomed.compute()
    smooth = (
        ndimage.gaussian_filter(values, 24.5, output=float, mode="mirror") if antialias else values
    )
    assert_close(result, scipy_zoom(smooth, 0.02), 255)


def test_only_the_chunks_that_are_needed_are_read():
    a = stored(noise((400, 400)), (20, 20))
    assert reads_of(sw.zoom(a, 2, order=1)[410:420, 410:420].compute) == 1
    assert reads_of(sw.zoom(a, shape=3, order=0).compute) <= 9
    with warnings.catch_warnings(action="error"):
        huge = sw.zoom(Untouchable((10**5,) * 3, chunks=(64,) * 3), 3)
    assert "read amplification" in huge[5000, :1000, :1000].explain()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"zoom": 0}, "positive and finite, not 0"),
        ({"zoom": (1, -2)}, "not -2"),
        ({"zoom": np.nan}, "not nan"),
        ({"spacing": np.inf}, "not inf"),
        ({"shape": (0, 2)}, "shape must be positive"),
        ({"zoom": (1, 2, 3)}, "3 entries, but the array has 2 axes"),
        ({"zoom": 2, "shape": (4, 4)}, "not zoom and shape"),
        ({}, "not none of them"),
        ({"zoom": 2, "order": 6}, "from 0 to 5"),
        ({"zoom": 2, "mode": "edge"}, "mode must be one of"),
        ({"zoom": 1e12}, "more than the limit"),
    ],
)
def test_bad_arguments_raise_at_once(arguments, message):
    with pytest.raises(ValueError, match=message):
        sw.zoom(Untouchable((4, 4)), **arguments)


@pytest.mark.parametrize("dtype", [np.longdouble, np.clongdouble])
def test_extended_precision_is_refused_where_it_would_be_interpolated(dtype):
    if np.finfo(dtype).bits == 64:
        pytest.skip("this platform has none")
    a = sw.asarray(np.ones((4, 4, 4), dtype)).with_meta(affine=np.eye(4))
    turned = a.with_meta(affine=[[0.8, 0.6, 0, 0], [-0.6, 0.8, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    with pytest.raises(TypeError, match="up to 64 bits"):
        sw.zoom(a, 2)
    with pytest.raises(TypeError, match="up to 64 bits"):
        sw.resample(a, like=turned, order=0)
    assert_same(sw.zoom(a, 2, order=0), np.ones((8, 8, 8), dtype))


def test_labels_are_never_interpolated():
    with pytest.raises(ValueError, match="never interpolated"):
        sw.zoom(sw.asarray([1, 2], kind="labels"), 2, order=1)


def test_a_tie_in_a_mirrored_zoom_goes_the_same_way_in_any_part():
    for length, factor in ((1001, 1.1), (1000, 1.2), (997, 2.3), (490, 1.5)):
        values = np.arange(length)
        lazy = sw.zoom(values, factor, order=0, mode="mirror", grid_mode=True)
        expected = ndimage.zoom(values, factor, order=0, mode="mirror", grid_mode=True)
        assert_same(lazy, expected)
        assert_same(lazy[3:-3], expected[3:-3])
