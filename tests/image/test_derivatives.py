"""The filters along one axis, and the derivatives that are made of them, against SciPy."""

import os

import numpy as np
import pytest
from filter_cases import DTYPES, MODES, WholeCase
from scipy import ndimage
from support import Chunked, Untouchable, assert_same, noise, reads_of

import slabwise as sw
from slabwise.geometry.tuning import tuning
from slabwise.kernels.cpu import jit

CASES = int(os.environ.get("SEEDS", 12))


@pytest.fixture(autouse=True)
def _quickly(monkeypatch, many_filter_tiles):
    monkeypatch.setattr(jit, "is_worth_starting", lambda size: False)
    monkeypatch.setattr(tuning, "least_regions", 4)
    monkeypatch.setenv("SLABWISE_WORKERS", "1")


def along_one_axis(seed, dtypes=DTYPES):
    case = WholeCase(seed, dtypes)
    rank = len(case.shape)
    case.axes, case.settings = range(rank), {"axis": int(case.rng.integers(-rank, rank))}
    return case


def origin_for(case, size):
    return int(case.rng.integers(-(size // 2), (size + 1) // 2))


def weights_for(case):
    """Of any length. Some are symmetric or antisymmetric, exactly or but for the last bit."""
    weights = case.rng.random(case.pick([1, 2, 3, 4, 7, 30])) - case.pick([0, 0.4])
    weights = (weights + case.pick([0, 0, 1, -1]) * weights[::-1]) / 2
    weights[0] = np.nextafter(weights[0], case.pick([weights[0], 9]))
    return weights


@pytest.mark.parametrize("name", ["correlate1d", "convolve1d"])
def test_weighted_sums_have_scipy_s_very_bits(name):
    for seed in range(2 * CASES):
        case = along_one_axis(seed, (*DTYPES, "u4", "c8"))
        weights, is_real = weights_for(case), case.values.dtype.kind != "c"
        if case.values.dtype.kind in "fc" and seed % 3 == 0:
            weights, is_real = weights + 1j * case.rng.random(len(weights)), False
        output = case.pick([None, None, "f4" if is_real else "c16"])
        origin = origin_for(case, len(weights))
        case.check(name, weights, output=output, origin=origin, **case.border())


def test_compiled_weighted_sums_have_the_same_bits(monkeypatch):
    monkeypatch.setattr(tuning, "uncompiled_filter_terms", 0)
    monkeypatch.setattr(jit, "is_worth_starting", lambda size: True)
    for seed in range(CASES):
        case = along_one_axis(seed, ("u2", "f4"))
        weights = weights_for(case)
        case.check("correlate1d", weights, origin=origin_for(case, len(weights)), **case.border())


def test_a_gaussian_along_one_axis():
    for seed in range(CASES):
        case = along_one_axis(seed)
        more = {"order": case.pick([0, 1, 2]), "radius": case.pick([None, 2]), **case.border()}
        case.check("gaussian_filter1d", case.pick([0.4, 1, 7]), truncate=2.5, **more)


@pytest.mark.parametrize("name", ["uniform_filter1d", "minimum_filter1d", "maximum_filter1d"])
def test_windows_along_one_axis(name):
    for seed in range(CASES):
        # Sums of integers are exact, so SciPy's running sum has our bits.
        case = along_one_axis(seed, DTYPES[:4] if name == "uniform_filter1d" else DTYPES)
        size, output = case.pick([1, 2, 3, 6, 50]), case.pick([None, "f8"])
        case.check(name, size, output=output, origin=origin_for(case, size), **case.border())


@pytest.mark.parametrize("name", ["sobel", "prewitt", "laplace"])
def test_differences_wrap_round_as_scipy_s_do(name):
    for seed in range(CASES):
        case = (WholeCase if name == "laplace" else along_one_axis)(seed, (*DTYPES, "u4", "c8"))
        output = case.pick([None, None, "c16" if case.values.dtype.kind == "c" else "f4"])
        case.check(name, output=output, **case.border(per_axis=True))


@pytest.mark.parametrize("name", ["generic_laplace", "generic_gradient_magnitude"])
def test_a_derivative_of_the_user_s(name):
    def derivative(values, axis, output, mode, cval, first, *, last):
        library = sw if isinstance(values, sw.Array) else ndimage
        return library.correlate1d(values, [first, 1, last], axis, output, mode, cval)

    for seed in range(CASES):
        case = WholeCase(seed)
        more = {"extra_arguments": (-2,), "extra_keywords": {"last": 0.5}, **case.border(True)}
        case.check(name, derivative, output=case.pick([None, "f4"]), **more)


def test_frames_and_channels_mix_only_along_an_axis_that_is_asked_for():
    values = noise((3, 7, 8, 2), "f4")
    movie = sw.asarray(Chunked(values, (2, 3, 3, 2)), axes="tyxc", spacing=(5, 2, 2, 1))

    def plane_by_plane(function, *arguments):
        planes = [[function(plane, *arguments) for plane in f] for f in np.moveaxis(values, 3, 1)]
        return np.moveaxis(planes, 1, 3)

    assert_same(sw.sobel(movie), plane_by_plane(ndimage.sobel))
    assert_same(sw.prewitt(movie, "y"), plane_by_plane(ndimage.prewitt, 0))
    assert_same(sw.laplace(movie), plane_by_plane(ndimage.laplace))
    edges = sw.generic_gradient_magnitude(movie, sw.sobel)
    assert_same(edges, plane_by_plane(ndimage.generic_gradient_magnitude, ndimage.sobel))
    assert (edges.axes, edges.spacing) == (movie.axes, movie.spacing)
    assert_same(sw.maximum_filter1d(movie, 3), ndimage.maximum_filter1d(values, 3, 2))
    assert_same(sw.maximum_filter1d(movie, 3, -1), ndimage.maximum_filter1d(values, 3, 3))
    assert_same(sw.gaussian_filter1d(movie, 1, "t"), ndimage.gaussian_filter1d(values, 1, 0))
    in_time = [ndimage.sobel(values[..., c], 0, mode=MODES[:3]) for c in range(2)]
    assert_same(sw.sobel(movie, "t", mode=MODES[:3]), np.stack(in_time, -1))
    series = movie[:, 0, 0, 0]
    assert_same(sw.convolve1d(series, [1, 2]), ndimage.convolve1d(values[:, 0, 0, 0], [1, 2]))


def test_a_part_reads_only_its_halo_along_that_axis():
    array = sw.asarray(Chunked(noise((30, 30)), (3, 3)))
    assert reads_of(sw.correlate1d(array, [1, 2], 0)[3:6, 3:6].compute) == 3


def test_a_real_type_for_complex_values_is_promoted_with_a_warning():
    with pytest.warns(UserWarning, match="promoting"):
        lazy = sw.correlate1d([1j, 2], [1, 1], output=np.float32)
    assert_same(lazy, np.array([2j, 2 + 1j], "c8"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: sw.correlate1d(a, np.eye(2)), ValueError, "use sw.correlate"),
        (lambda a: sw.convolve1d(a, []), ValueError, "one number or more"),
        (lambda a: sw.convolve1d(a, ["a"]), TypeError, "must be numbers"),
        (lambda a: sw.correlate1d(a, [1, 2], origin=1), ValueError, "from -1 to 0"),
        (lambda a: sw.correlate1d(a, [1j], output="f4"), TypeError, "complex dtype"),
        (lambda a: sw.correlate1d(a, [1], axes=0), TypeError, "use axis="),
        (lambda a: sw.gaussian_filter1d(a, 0), ValueError, "positive"),
        (lambda a: sw.gaussian_filter1d(a, (1, 2)), TypeError, "one number"),
        (lambda a: sw.uniform_filter1d(a, 0), ValueError, "size must be from 1"),
        (lambda a: sw.minimum_filter1d(a, 3, (0, 1)), TypeError, "one axis"),
        (lambda a: sw.maximum_filter1d(a, 3, 2), ValueError, "out of bounds"),
        (lambda a: sw.sobel(a, "z"), ValueError, "no axis is named 'z'"),
        (lambda a: sw.sobel(a.with_meta(axes="tc")), ValueError, "choose one with axis="),
        (lambda a: sw.laplace(a.with_meta(kind="labels")), ValueError, "never averaged"),
        (lambda a: sw.generic_laplace(a, 2), TypeError, "needs a function"),
        (lambda a: sw.generic_laplace(a, ndimage.sobel), TypeError, "load the whole array"),
        (lambda a: sw.generic_laplace(a, lambda *_: np.ones((9, 9))), TypeError, "lazy array"),
        (lambda a: sw.generic_laplace(a, lambda *_: a[1:]), ValueError, r"shape \(8, 9\)"),
    ],
)
def test_what_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(sw.asarray(Untouchable((9, 9))))
