"""The array API standard's functions and NumPy's compositions, on arrays that Hypothesis draws."""

import inspect
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.array_api import make_strategies_namespace
from numpy.testing.overrides import get_overridable_numpy_array_functions
from support import Chunked, Untouchable, noise

import slabwise as sw
from slabwise.array.routines.functions import FUNCTIONS

xps = make_strategies_namespace(np, api_version="2023.12")
UNARY = """abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh exp expm1 floor
imag isfinite isinf isnan log log1p log2 log10 logical_not negative positive real reciprocal round
sign signbit sin sinh square sqrt tan tanh trunc ones_like zeros_like matrix_transpose tril triu
nonzero unique_counts"""
BINARY = """add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
copysign divide equal floor_divide greater greater_equal hypot less less_equal logaddexp logical_and
logical_or logical_xor maximum minimum multiply nextafter not_equal pow remainder subtract
broadcast_arrays"""
REDUCING = "all any argmax argmin count_nonzero max min"
ALONG = "cumulative_sum diff expand_dims flip sort squeeze unstack"


def small(x):
    """Whole numbers whose sums and products are exact in any order."""
    return (np.real(x) > 0).astype(x.dtype)


CALLS = {
    **{name: lambda f, x, y, axis: f(x) for name in UNARY.split()},
    **{name: lambda f, x, y, axis: f(x, y) for name in BINARY.split()},
    **{name: lambda f, x, y, axis: f(x, axis=axis, keepdims=True) for name in REDUCING.split()},
    **{name: lambda f, x, y, axis: f(x, axis=axis) for name in ALONG.split()},
    **dict.fromkeys(
        ["sum", "prod", "mean", "std", "var"], lambda f, x, y, axis: f(small(x), axis=axis)
    ),
    "cumulative_prod": lambda f, x, y, axis: f(small(x), axis=axis, include_initial=True),
    "argsort": lambda f, x, y, axis: f(x, axis=axis, stable=True),
    "astype": lambda f, x, y, axis: f(small(np.real(x)), y.dtype),
    "broadcast_to": lambda f, x, y, axis: f(x, (2, *x.shape)),
    "can_cast": lambda f, x, y, axis: f(x, y.dtype),
    "result_type": lambda f, x, y, axis: f(x, y).str,
    "clip": lambda f, x, y, axis: f(np.real(x), 1, 50),
    "concat": lambda f, x, y, axis: f([x, y], axis=axis),
    "stack": lambda f, x, y, axis: f([x, x], axis=axis or 0),
    "empty_like": lambda f, x, y, axis: (f(x).shape, f(x).dtype.str),
    "full_like": lambda f, x, y, axis: f(x, 1, dtype=y.dtype),
    "matmul": lambda f, x, y, axis: f(small(x), np.matrix_transpose(small(x))),
    "tensordot": lambda f, x, y, axis: f(small(x), small(x).T, axes=min(x.ndim, 1)),
    "vecdot": lambda f, x, y, axis: f(small(x), small(y)),
    "moveaxis": lambda f, x, y, axis: f(x, axis or 0, -1),
    "permute_dims": lambda f, x, y, axis: f(x, range(x.ndim)[::-1]),
    "repeat": lambda f, x, y, axis: f(x, 2, axis=axis),
    "reshape": lambda f, x, y, axis: f(x, x.shape[::-1]),
    "roll": lambda f, x, y, axis: f(x, -4, axis=axis),
    "searchsorted": lambda f, x, y, axis: f(np.sort(x, None), y),
    "take": lambda f, x, y, axis: f(x, [-1, 0, 0], axis=axis) if x.size else 0,
    "take_along_axis": lambda f, x, y, axis: f(x, np.argsort(x, axis, stable=True), axis=axis),
    "tile": lambda f, x, y, axis: f(x, (2, 1)),
    "unique_values": lambda f, x, y, axis: np.sort(f(x)),
    "where": lambda f, x, y, axis: f(x != 0, x, y),
}


@st.composite
def operands(draw, shapes):
    """The same values for NumPy, and for slabwise in chunks."""
    values = draw(xps.arrays(xps.scalar_dtypes(), shapes))
    chunks = tuple(draw(st.integers(1, n + 1)) for n in values.shape)
    return values, sw.asarray(Chunked(values, chunks))


def assert_agree(found, expected, name):
    if isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_agree(*pair, name)
        return
    found, expected = np.asarray(found), np.asarray(expected)
    if expected.dtype.kind in "fc":
        # NumPy's vector and scalar loops round some functions differently.
        limit = 8 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(found, expected, limit, limit, err_msg=name, strict=True)
    else:
        np.testing.assert_array_equal(found, expected, name, strict=True)


@settings(max_examples=settings().max_examples // 5)
@given(st.data())
def test_the_standard_s_functions_give_numpy_s_results_or_errors(data):
    x, lazy_x = data.draw(operands(xps.array_shapes(min_dims=0, max_dims=3, min_side=0)))
    y, lazy_y = data.draw(
        operands(st.just(x.shape) | xps.broadcastable_shapes(x.shape, min_side=0))
    )
    axis = data.draw(st.sampled_from([*range(-x.ndim, x.ndim), None]))
    for name, call in CALLS.items():
        if axis is None and name in ("diff", "expand_dims", "unstack"):
            continue
        function = getattr(np, name)
        with warnings.catch_warnings(action="ignore"):
            try:
                expected = call(function, x, y, axis)
            except (TypeError, ValueError, IndexError):
                with pytest.raises((TypeError, ValueError, IndexError)):
                    np.asarray(call(function, lazy_x, lazy_y, axis))
            else:
                assert_agree(call(function, lazy_x, lazy_y, axis), expected, name)


@pytest.mark.parametrize("dtype", ["i1", "f4"])
@pytest.mark.parametrize(
    "call",
    [
        "np.append(a, [1, 2]), np.append(a, a, 'x' if a is not values else 1)",
        "np.compress([True, False, True], a), a.compress([False, True], 1)",
        "np.column_stack([a, a[:, 0]]), np.dstack([a[0], a[1]]), np.dstack([a, a])",
        "*np.split(a, 3), *np.array_split(a, 4, 1), *np.split(a, [5, 2, -1, 99])",
        "a.diagonal(), np.diagonal(a, -4), a[None].diagonal(2, 2, 1), a.diagonal(99), a.trace(1)",
        "np.tril(a, -1), np.triu(a, 2), np.tril(a[0]), a.conj()",
        "np.select([a > 20, a < 0], [a, 2.5], -1), np.select([a > 0], [a])",
        "np.interp(a, [0, 50], [1, 2], left=-1), np.angle(a, True), np.sinc(a), np.isposinf(a)",
        "np.average(a), np.average(a, 0, np.arange(9)), np.average(a, 1, a > -90, keepdims=True)",
        "np.average(a, (1, 0), np.arange(126).reshape(14, 9)), np.outer(a[0], a[:2])",
        "np.cov(a[:, 0], a[None, :, 1], rowvar=False), np.cov(a, a[:, :2], rowvar=False)",
        "np.cov(a), np.cov(a, rowvar=False, ddof=3), np.cov(a[0]), np.cov(a[0], a[1:3], bias=True)",
        "np.corrcoef(a), np.corrcoef(a[0], a[1], False), np.corrcoef(a, dtype='f4')",
    ],
)
def test_compositions(call, dtype):
    values = noise((9, 14), dtype)
    lazy = sw.asarray(Chunked(values, (4, 5)), axes="yx")
    results = (eval(f"[{call}]", {"np": np, "a": a, "values": values}) for a in (lazy, values))
    for found, expected in zip(*results, strict=True):
        assert (type(found), found.dtype) == (sw.Array, expected.dtype)
        np.testing.assert_allclose(found.compute(), expected, 1e-5, 1e-5, strict=True)


def test_the_manual_lists_exactly_what_raises():
    page = (Path(__file__).parents[2] / "docs/reference/missing.md").read_text()
    missing = " ".join(row.split("|")[2] for row in page.splitlines() if row.startswith("| "))
    listed = {name for name in re.findall(r"`(\w+)`", missing) if hasattr(np, name)} - {"outer"}
    overridable = get_overridable_numpy_array_functions()
    lacking = {
        name
        for name, own in vars(np).items()
        if callable(own) and own in overridable and own not in FUNCTIONS
        if "\nlike :" not in inspect.getdoc(own)
    }
    # NumPy 2.4 removed in1d.
    assert listed == lacking - {"in1d"} | {"matvec", "vecmat"}
    with pytest.raises(TypeError, match=r"numpy\.gradient is not supported"):
        np.gradient(sw.asarray(Untouchable((9, 9))))


def test_a_table_for_plain_values_is_not_loaded_unasked():
    with pytest.raises(TypeError, match=r"np\.interp is lazy only in its first argument"):
        np.interp(2.0, sw.asarray(Untouchable((9,))), np.arange(9))
