"""Ranks, the user's function of a window, and the rarer morphology, against SciPy."""

import ctypes
import os

import numpy as np
import pytest
from filter_cases import WholeCase, ranked
from scipy import LowLevelCallable, ndimage
from support import Chunked, Untouchable, assert_same, noise

import slabwise as sw
from slabwise.geometry.tuning import tuning
from slabwise.image.filters import dense
from slabwise.kernels.cpu import jit

CASES = int(os.environ.get("SEEDS", 12))


@pytest.fixture(autouse=True)
def _quickly(monkeypatch, many_filter_tiles):
    monkeypatch.setattr(jit, "is_worth_starting", lambda size: False)
    monkeypatch.setattr(tuning, "least_regions", 4)
    monkeypatch.setenv("SLABWISE_WORKERS", "1")


def masked(seed):
    case = WholeCase(seed)
    case.values = case.rng.random(case.shape) < case.pick([0.1, 0.6, 0.95])
    return case


@pytest.mark.parametrize("method", ["network", "histogram"])
def test_ranks_and_percentiles(method, monkeypatch):
    if method == "histogram":
        monkeypatch.setattr(dense, "_LARGEST_NETWORK", 0)
        monkeypatch.setattr(dense, "_method_for", dense._method_for.__wrapped__)
    for seed in range(CASES):
        case = WholeCase(seed)
        mask, origin = case.kernel()
        more = {"footprint": mask, "origin": origin, "output": case.pick([None, "f8"])}
        more |= case.border() | {"cval": 3}
        case.check("rank_filter", int(case.rng.integers(-mask.sum(), mask.sum())), **more)
        case.check("percentile_filter", case.pick([0, 10, 33.4, -20, 99, 100, -100]), **more)


def test_ranks_that_are_left_to_scipy():
    values = noise((12, 14), "f4")
    values[3, 4] = np.nan
    assert_same(sw.rank_filter(Chunked(values, (5, 5)), 2, 3), ndimage.rank_filter(values, 2, 3))
    line, settings = noise((9,), "u1"), {"size": 30, "mode": "constant", "cval": 7.5}
    assert_same(sw.rank_filter(line, 27, **settings), ranked("rank_filter", line, 27, **settings))
    large = sw.rank_filter(2**62 + np.array([1, 5, 3, 4]), 2, 4, mode="constant", cval=0.5)
    assert_same(large - 2**62, [1, 3, 4, 4])


@pytest.mark.parametrize(
    "name", ["black_tophat", "morphological_gradient", "morphological_laplace"]
)
def test_differences_of_grey_morphology(name):
    for seed in range(CASES):
        case = WholeCase(seed)
        mask, origin = case.kernel()
        choices = [{"footprint": mask}, {"size": mask.shape}]
        if case.values.dtype.kind == "f":
            choices.append({"footprint": mask, "structure": case.rng.random(mask.shape)})
        case.check(name, origin=origin, **case.pick(choices), **case.border())
    values = noise((8, 9), "u1")
    expected = getattr(ndimage, name)(values, 3, output=np.empty((8, 9), "i2"))
    assert_same(getattr(sw, name)(values, 3, output="i2"), expected)


def test_the_gradient_of_a_mask_is_its_outline():
    mask = np.arange(6) > 2
    assert_same(sw.morphological_gradient(mask, 3), np.isin(np.arange(6), [2, 3]))


def test_hit_or_miss():
    for seed in range(CASES):
        case = masked(seed)
        (first, origin1), (second, origin2) = case.kernel(), case.kernel()
        sparse = first & (case.rng.random(first.shape) < 0.3)
        more = [
            {},
            {"structure1": first, "origin1": origin1},
            {"structure1": sparse, "structure2": ~second, "origin1": origin1, "origin2": origin2},
        ]
        case.check("binary_hit_or_miss", **case.pick(more))


@pytest.mark.parametrize(
    "name", ["binary_erosion", "binary_dilation", "binary_opening", "binary_closing"]
)
def test_repeating_until_nothing_changes_and_structures_of_zeros(name, monkeypatch):
    monkeypatch.setattr(tuning, "region_bytes", 200)
    for seed in range(CASES // 2):
        case = masked(seed)
        structure, origin = case.kernel()
        structure[tuple(np.array(structure.shape) // 2 + origin)] = True
        more = {"structure": structure & bool(seed % 5), "origin": origin}
        more |= {"iterations": case.pick([0, -1]), "border_value": case.pick([0, 1])}
        more |= {"mask": case.rng.random(case.shape) < 0.7} if seed % 4 else {}
        case.check(name, brute_force=True, **more)


def test_an_origin_pairs_with_the_axes_in_the_order_given():
    mask, settings = noise((3, 7, 8), "u1") > 30, {"origin": (1, 0), "axes": (2, 1)}
    assert_same(sw.binary_erosion(mask, **settings), ndimage.binary_erosion(mask, **settings))


def test_filling_holes_with_any_structure(monkeypatch):
    monkeypatch.setattr(tuning, "region_bytes", 200)
    for seed in range(CASES):
        case = masked(seed)
        structure, origin = case.kernel()
        settings = {"origin": origin, "border_value": 1, "brute_force": True, **case.settings}
        empty = np.zeros(case.shape, bool)
        # SciPy's own call writes out of bounds for some structures that exceed the array.
        outside = ndimage.binary_dilation(empty, structure, -1, ~case.values, **settings)
        source = Chunked(case.values, (4,) * len(case.shape))
        lazy = sw.binary_fill_holes(source, structure, origin=origin, **case.settings)
        assert_same(lazy, ~outside)


def test_a_function_of_each_window():
    def tilted(values, scale, *, plus):
        return scale * values[0] - values[-1] + len(values) + plus

    for seed in range(CASES):
        case = WholeCase(seed)
        mask, origin = case.kernel()
        more = {"extra_arguments": (0.5,), "extra_keywords": {"plus": 2}, **case.border()}
        output = case.pick([None, "f4"])
        case.check("generic_filter", tilted, footprint=mask, origin=origin, output=output, **more)


def test_the_function_sees_each_window_once_and_may_change_between_jobs():
    values, seen, scale = noise((9, 11), "f8"), [], [1]

    def centre(window):
        seen.append(window[4])
        return scale[0] * window[4]

    lazy = sw.generic_filter(Chunked(values, (3, 3)), centre, 3)
    assert_same(lazy, values)
    assert sorted(seen) == sorted(values.flat)
    highest = lazy.max()
    assert float(highest) == values.max()
    scale[0] = 2
    assert float(highest) == 2 * values.max()
    with pytest.raises(TypeError, match="one real number, not None"):
        sw.generic_filter(values, lambda window: None, 3).compute()


def test_a_compiled_function_of_each_window():
    doubles = ctypes.POINTER(ctypes.c_double)

    @ctypes.CFUNCTYPE(ctypes.c_int, doubles, ctypes.c_ssize_t, doubles, ctypes.c_void_p)
    def ends(window, length, result, data):
        result[0] = window[0] - window[length - 1]
        return 1

    values, function = noise((7, 8), "f4"), LowLevelCallable(ends)
    expected = ndimage.generic_filter(values, function, (2, 3))
    assert_same(sw.generic_filter(Chunked(values, (3, 3)), function, (2, 3)), expected)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("rank_filter", (2, 3)),
        ("percentile_filter", (80, 3)),
        ("generic_filter", (np.ptp, 3)),
        ("black_tophat", (3,)),
        ("morphological_gradient", (3,)),
        ("morphological_laplace", (3,)),
        ("binary_hit_or_miss", ([[1, 0]],)),
        ("binary_dilation", ([[0, 1, 1]], 0)),
        ("binary_fill_holes", (np.eye(3),)),
    ],
)
def test_frames_never_mix(name, arguments):
    values = (noise((3, 7, 8), "i2") % 3).astype("i2")
    movie = sw.asarray(Chunked(values, (2, 3, 3)), axes="tyx", spacing=(5, 2, 2))
    lazy = getattr(sw, name)(movie, *arguments)
    assert_same(lazy, [getattr(ndimage, name)(frame, *arguments) for frame in values])
    assert (lazy.axes, lazy.spacing) == (movie.axes, movie.spacing)


@pytest.mark.parametrize("shape", [(), (0, 3)], ids=["no axes", "empty"])
def test_arrays_without_axes_or_values(shape):
    values, ones = np.full(shape, 3, "i2"), np.ones((3,) * len(shape))
    calls = {
        (): "laplace uniform_filter binary_erosion binary_dilation binary_opening binary_closing "
        "binary_fill_holes binary_propagation binary_hit_or_miss",
        (1,): "gaussian_filter gaussian_laplace gaussian_gradient_magnitude median_filter "
        "minimum_filter grey_dilation white_tophat black_tophat morphological_laplace",
        (0, 3): "rank_filter percentile_filter",
        (np.ptp, 3): "generic_filter",
    }
    for arguments, names in [*calls.items(), ((2 * ones,), "correlate convolve")]:
        for name in names.split():
            expected = getattr(ndimage, name)(values, *arguments)
            assert_same(getattr(sw, name)(values, *arguments), expected)
    labels, count = ndimage.label(values)
    assert_same(sw.label(values), labels)
    assert sw.label(values).count == count


def test_a_size_beside_a_footprint_is_ignored_with_one_warning():
    values = noise((6, 7))
    with pytest.warns(UserWarning, match="ignoring size") as caught:
        lazy = sw.black_tophat(values, 5, np.eye(2))
    assert len(caught) == 1
    assert_same(lazy, ndimage.black_tophat(values, footprint=np.eye(2)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: sw.rank_filter(a, 9, 3), ValueError, "from -9 to 8, not 9"),
        (lambda a: sw.rank_filter(a, 0.5, 3), TypeError, "whole number"),
        (lambda a: sw.rank_filter(a, 1), TypeError, "size or a footprint"),
        (lambda a: sw.percentile_filter(a, 101, 3), ValueError, "from -100 to 100"),
        (lambda a: sw.percentile_filter(a, np.nan, 3), ValueError, "from -100 to 100"),
        (lambda a: sw.percentile_filter(a, (1, 99), 3), TypeError, "a number"),
        (lambda a: sw.generic_filter(a, 3), TypeError, "and then a function"),
        (lambda a: sw.morphological_laplace(a > 0, 3), TypeError, 'output="int8"'),
        (lambda a: sw.binary_hit_or_miss(a, [1, 0]), ValueError, "axes="),
    ],
)
def test_what_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(sw.asarray(Untouchable((9, 9))))
