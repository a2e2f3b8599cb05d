"""Reductions equal NumPy's, whatever the chunks, and share their passes."""

import os
import warnings

import numpy as np
import pytest
from chains import DTYPES, budgets, draw_chain, roomy, sources
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import Chunked, Untouchable, assert_same, noise, reads_of

import slabwise as sw
from slabwise.kernels.cpu import jit

EXACT = ["min", "max", "nanmin", "nanmax", "any", "all", "count_nonzero", "ptp"]
POSITIONS = ["argmin", "argmax", "nanargmin", "nanargmax"]
ROUNDED = [f"{nan}{name}" for nan in ("", "nan") for name in ("sum", "mean", "var", "std")]


def axes_of(rank):
    some = st.lists(st.integers(0, rank - 1), unique=True).map(tuple) if rank else st.just(())
    return st.none() | some | (st.integers(-rank, rank - 1) if rank else st.nothing())


@pytest.mark.usefixtures("small_regions")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=5 * settings().max_examples)
@given(st.data(), sources(), budgets(), st.sampled_from(EXACT + POSITIONS + ROUNDED))
def test_a_reduction_equals_numpys(data, source, budget, name):
    values, array = source
    if values.dtype.kind == "f":
        holes = noise(values.shape, "u1") < data.draw(st.sampled_from([0, 20, 200]))
        values, array = np.where(holes, np.nan, values), np.where(holes, np.nan, array)
    axis = data.draw(axes_of(values.ndim))
    assume(not (name in POSITIONS and isinstance(axis, tuple)))
    keywords = {"axis": axis, "keepdims": data.draw(st.booleans())}
    if name not in (*POSITIONS, "count_nonzero", "ptp") and data.draw(st.booleans()):
        keywords["where"] = noise(values.shape[data.draw(st.integers(0, 1)) :], bool)
        if name.endswith(("min", "max")):
            keywords["initial"] = 1
    if name.endswith(("var", "std")):
        keywords["ddof"] = data.draw(st.integers(0, 1))
    function = getattr(np, name)
    with sw.options(**roomy(array, budget)):
        try:
            expected = np.asarray(function(values, **keywords))
        except (ValueError, TypeError) as error:
            with pytest.raises(ValueError if isinstance(error, ValueError) else TypeError):
                function(array, **keywords).compute()
            return
        result = function(array, **keywords)
        if name not in ROUNDED or expected.dtype.kind in "iu":
            assert_same(result, expected)
            return
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
        wide = values.astype(np.promote_types(values.dtype, "f8"))
        precise = np.asarray(function(wide, **keywords)).astype(expected.dtype)
        tolerance = max(2 * np.finfo(expected.dtype).eps, 1e-12)
        slack = 1e-13 * np.nanmax(np.abs(wide), initial=0)
        np.testing.assert_allclose(result.compute(), precise, tolerance, slack)


@st.composite
def reducing_steps(draw, values):
    name = draw(
        st.sampled_from(
            ["max", "min", "any", "count_nonzero"] + ["sum"] * (values.dtype.kind in "biu")
        )
    )
    function, axis = getattr(np, name), draw(axes_of(values.ndim))
    if draw(st.booleans()):
        return lambda a, b: function(a.real, axis), None
    return lambda a, b: np.minimum(a.real, function(a.real, axis, keepdims=True)), None


@pytest.mark.usefixtures("small_regions")
@settings(max_examples=2 * settings().max_examples)
@given(st.data(), sources(dtypes=DTYPES[:10]), budgets())
def test_reductions_within_chains_and_together(data, source, budget):
    first = draw_chain(data, *source, reducing_steps)
    second = draw_chain(data, *first, reducing_steps)
    with sw.options(**roomy(second[1], budget)):
        for result, (expected, _) in zip(sw.compute(first[1], second[1]), (first, second)):
            assert_same(result, expected)
        assert_same(second[1], second[0])


VALUES = noise((60, 300, 400))


@pytest.fixture
def large():
    """Far larger than the budget, so that the cache can hide no second read."""
    with sw.options(memory="4MB", workers=2):
        yield sw.asarray(Chunked(VALUES, (5, 100, 200)), axes="tyx")


def test_reductions_along_any_axes_share_one_pass(large):
    def several(a):
        return a.max(), a.sum(axis=(1, 2)), (a > 9).sum(axis=(0, 1)), a.argmin(), a // 2

    with sw.counters() as counted:
        results = sw.compute(*several(large))
    assert counted.chunks_read == 72
    for result, expected in zip(results, several(VALUES)):
        assert_same(result, expected)


def test_the_mean_is_taken_once(large):
    centred = large - large.mean()
    assert reads_of(lambda: centred.save("a.zarr", chunks=(5, 50, 100))) == 2 * 72
    assert reads_of(centred[0].compute) <= 6
    assert_same(sw.open("a.zarr"), VALUES - VALUES.mean())


def test_a_frames_statistic_reads_only_that_frame(large):
    assert reads_of((large / large.max("yx", keepdims=True))[7].compute) <= 12
    sw.clear_cache()
    assert reads_of(large.max("t")[:100, :200].compute) == 12


def test_a_large_result_is_streamed():
    values = noise((12, 1500, 1500), "u1")
    a = sw.asarray(Chunked(values, (1, 500, 500)))
    with sw.options(memory="60MB", workers=2) as now, sw.counters() as counted:
        a.var(0).save("a.zarr")
    assert (counted.chunks_read, os.listdir(now.scratch)) == (108, [])
    np.testing.assert_allclose(sw.open("a.zarr").compute(), values.var(0), 1e-12)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_counting_alleles_reads_each_chunk_once(is_compiled, monkeypatch):
    monkeypatch.setattr(jit, "is_worth_starting", lambda size: is_compiled)
    values = noise((50_000, 100, 2), "u1").astype("i1") % 5 - 1

    def counts(calls):
        return np.stack([(calls == allele).sum(axis=(1, 2)) for allele in range(4)], axis=1)

    source = Chunked(values, (5000, 50, 2))
    with sw.options(memory="8MB"):
        assert_same(counts(sw.asarray(source)), counts(values))
        assert len(source.asked) == 20
        assert_same(sw.asarray(source).sum(axis=(1, 2)), values.sum(axis=(1, 2)))


def test_floats_accumulate_in_float64():
    ones = sw.asarray(np.broadcast_to(np.float32(0.1), (2**20, 2)))
    assert_same(ones.sum(0), np.full(2, 2**20 * np.float32(0.1), "f4"))
    offset = 1e12 + noise(5000, "u1").astype(float)
    assert float(sw.asarray(Chunked(offset, (7,))).var()) == pytest.approx(
        (offset - 1e12).var(), 1e-13
    )


def test_a_remembered_result_does_not_outlive_its_store():
    total = sw.asarray([1, 2]).save("a.zarr").sum()
    assert int(total) == 3
    sw.asarray([5, 6]).save("a.zarr", overwrite=True)
    assert int(total) == 11


def test_reductions_are_lazy_and_keep_the_other_axes():
    a = sw.asarray(Untouchable((5, 6, 7)), axes="zyx", spacing=(3, 2, 1), kind="labels")
    assert (a.max("z").axes, a.max("z").spacing, a.max("z").kind) == (("y", "x"), (2, 1), "labels")
    assert a.mean("z").kind == "image"
    assert "mean" in (a - a.mean()).explain()


def test_all_nan_warns_as_numpy_does():
    a = sw.asarray([[np.nan, np.nan], [1, np.nan]])
    with pytest.warns(RuntimeWarning, match="All-NaN"):
        assert_same(np.nanmax(a, 1), [np.nan, 1])
    with warnings.catch_warnings(action="error"):
        assert float(np.nanmean(a)) == 1


def test_many_half_precision_extremes_warn_of_no_absent_nan():
    values = np.ones((2, 70_000), "f2") * np.arange(2, dtype="f2")[:, None]
    values[1, ::2] = 3
    assert_same(np.nanmax(sw.asarray(values), axis=0), np.nanmax(values, axis=0))
