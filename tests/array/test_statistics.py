"""Histograms, percentiles, thresholds and counts are exactly NumPy's and scikit-image's."""

import numpy as np
import pytest
from chains import budgets
from hypothesis import given
from hypothesis import strategies as st
from skimage import filters
from support import Chunked, Untouchable, assert_same, noise, reads_of

import slabwise as sw

REAL = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", ">f4", "f8"]
SHARES = st.floats(0, 100) | st.sampled_from([0, 50, 100, 99.8])


@st.composite
def movies(draw, dtypes=REAL):
    shape = draw(st.sampled_from([(1, 1, 1), (3, 4, 5), (2, 30, 41), (4, 90, 70)]))
    values = noise(shape, draw(st.sampled_from(dtypes)), draw(st.integers(0, 9)))
    if draw(st.booleans()):
        values = (values % draw(st.sampled_from([1, 3, 100]))).astype(values.dtype)
    chunks = tuple(draw(st.integers(1 + n // 5, min(n, 20))) for n in shape)
    return values, sw.asarray(Chunked(values, chunks), axes="tyx")


def tight():
    return budgets().map(lambda budget: budget | {"memory": "200kB"}) | st.just({})


@given(movies(), SHARES | st.lists(SHARES, min_size=1, max_size=3), tight())
def test_percentiles(movie, q, budget):
    values, array = movie
    if np.lib.NumpyVersion(np.__version__) < "2.4.0" and values.dtype.char in "ef":
        # Those versions find the rank of a single q in the values' precision, and we never do.
        q = np.atleast_1d(q).astype(float)
    with sw.options(**budget), np.errstate(all="ignore"):
        assert_same(sw.percentile(array, q), np.percentile(values, q))
        expected = np.stack([np.percentile(frame, q) for frame in values], -1)[..., None, None]
        assert_same(sw.percentile(array, q, per="t"), expected)


@pytest.mark.parametrize("per", ["t", "x", "tx"])
def test_many_small_frames_with_different_numbers_of_nans(per):
    values = noise((50, 9, 11), "f4")
    values[np.random.default_rng(0).random(values.shape) < 0.002] = np.nan
    lazy = sw.asarray(Chunked(values, (7, 4, 5)), axes="tyx")
    axes = tuple(i for i, name in enumerate("tyx") if name not in per)
    with sw.options(memory="200kB"):
        found = sw.percentile(lazy[::2], [10, 99.5], per=per)
    assert_same(found, np.percentile(values[::2], [10, 99.5], axes, keepdims=True))


@pytest.mark.parametrize("size", [20, 200_000])
def test_percentiles_with_nan_and_infinity(size):
    values = noise(size, "f8")
    values[:4] = np.nan, np.inf, -np.inf, -0.0
    array = sw.asarray(Chunked(values, (size // 7,)))
    assert np.isnan(sw.percentile(array, 50))
    assert_same(np.nanpercentile(array, [20, 50.5]), np.nanpercentile(values, [20, 50.5]))


@given(
    movies(),
    st.integers(1, 300) | st.just([-5, 0, 1, 2.5, 90]),
    st.sampled_from([None, (1, 50)]),
    tight(),
)
def test_histograms(movie, bins, limits, budget):
    values, array = movie
    with sw.options(**budget), np.errstate(all="ignore"):
        try:
            expected = np.histogram(values, bins, limits)
        except (ValueError, IndexError):
            return
        for found, wanted in zip(sw.histogram(array, bins, limits), expected):
            assert_same(found, wanted)


def test_weights_and_density():
    values, weights = noise((40, 50), "f4"), noise((40, 50), "u1").astype(int)
    a, w = (sw.asarray(Chunked(x, (7, 9))) for x in (values, weights))
    assert_same(np.histogram(a, 9, weights=w)[0], np.histogram(values, 9, weights=weights)[0])
    assert_same(np.histogram(a, 9, density=True)[0], np.histogram(values, 9, density=True)[0])
    assert_same(np.bincount(w, w), np.bincount(weights.ravel(), weights.ravel()))


@given(movies([*REAL, "?"]), tight())
def test_unique_and_bincount(movie, budget):
    values, array = movie
    with sw.options(**budget):
        for found, wanted in zip(
            np.unique(array, return_counts=True), np.unique(values, return_counts=True)
        ):
            assert_same(found, wanted)
        if values.dtype.kind in "bu" and values.itemsize <= 2:
            assert_same(np.bincount(array, minlength=5), np.bincount(values.ravel(), minlength=5))


def test_unique_strings_and_nan():
    for values in (np.array(list("banana"), "T"), np.array([np.nan, 1, np.nan, 1, 0])):
        assert_same(np.unique(sw.asarray(Chunked(values, (2,)))), np.unique(values))


@pytest.mark.filterwarnings("ignore:threshold_otsu is expected")
@given(movies(["i1", "u1", "i2", "u2", "f4", "f8"]), tight())
def test_otsu(movie, budget):
    values, array = movie
    with sw.options(**budget):
        assert sw.threshold_otsu(array) == filters.threshold_otsu(values)
        per_frame = sw.threshold_otsu(array, per="t")
    assert per_frame.shape == (len(values), 1, 1)
    assert per_frame.ravel().tolist() == [filters.threshold_otsu(frame) for frame in values]


def test_otsu_of_the_largest_integers_is_one_of_them():
    large = [2**63 + 2**20 * step for step in (1, 2, 3, 50, 51, 52)]
    assert sw.threshold_otsu(np.array(large, "u8")) == large[2]
    movie = sw.asarray(np.array([[2**60 + 1] * 4, [1, 2, 10, 11]], "u8"), axes="tx")
    assert sw.threshold_otsu(movie, per="t").tolist() == [[2**60 + 1], [2]]


def _windowed(frame, q):
    finite = frame[np.isfinite(frame)]
    if not finite.size:
        return np.zeros(frame.shape, "u1")
    low, high = np.percentile(finite, q) if q else (finite.min(), finite.max())
    return sw.window(frame, low, high).compute()


@pytest.mark.parametrize("q", [None, (1, 99.8)])
@pytest.mark.parametrize("dtype", ["u2", "i2", "f4"])
def test_windows_from_the_data(dtype, q):
    values = noise((4, 500, 600), dtype) // np.arange(1, 5, dtype=dtype)[:, None, None]
    if dtype == "f4":
        values[0, 0, :3], values[2] = (np.nan, np.inf, -np.inf), np.nan
    array = sw.asarray(Chunked(values, (1, 500, 300)), axes="tyx")
    assert_same(sw.window(array, percentiles=q), _windowed(values, q))
    per_frame = sw.window(array, percentiles=q, per="t")
    sw.clear_cache()
    assert reads_of(per_frame[1].compute) == 2
    assert_same(per_frame, np.stack([_windowed(frame, q) for frame in values]))


def test_a_window_with_one_given_bound():
    assert sw.window([0, 5, 10], low=5).compute().tolist() == [0, 0, 255]
    assert sw.window([0, 5, 10], low=50).compute().tolist() == [0, 0, 0]


def test_narrow_integers_take_one_pass():
    a = sw.asarray(Chunked(noise((50, 1000, 1000)), (1, 500, 1000)), axes="tyx")
    with sw.options(memory="50MB", workers=2):
        for statistic in (sw.histogram, sw.threshold_otsu, lambda a: sw.percentile(a, 5, per="t")):
            assert reads_of(lambda: statistic(a)) == 100  # noqa: B023


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: sw.percentile(a, 101), ValueError, "range"),
        (lambda a: sw.percentile(a, 5, per="t"), ValueError, "no axis is named 't'"),
        (lambda a: sw.percentile(a[:0], 5), ValueError, "empty array"),
        (lambda a: sw.histogram(a, 10**9), ValueError, "limit"),
        (lambda a: sw.histogram(a, 5, (3, 1)), ValueError, "max must be larger"),
        (lambda a: sw.window(a, 0, 1, percentiles=(1, 9)), ValueError, "not both"),
        (lambda a: np.bincount(a / 2), TypeError, "whole numbers|cast"),
        (lambda a: a.sum(axis=2), np.exceptions.AxisError, "axis 2"),
    ],
)
def test_bad_arguments_raise_before_any_read(call, error, message):
    with pytest.raises(error, match=message):
        call(sw.asarray(Untouchable((4, 4))))
