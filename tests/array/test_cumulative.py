"""`cumsum`, `cumprod` and `ufunc.accumulate`, against NumPy, bit for bit."""

import os

import numpy as np
import pytest
from support import Chunked, Untouchable, assert_same, noise, reads_of, stored

import slabwise as sw
from slabwise.kernels.cpu import jit


@pytest.mark.parametrize("memory", ["300kB", "1GB"])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("dtype", ["?", "u1", "i2", ">u2", "f2", "f4", "f8", "c8"])
def test_values_and_dtypes_are_numpys(dtype, axis, memory, monkeypatch):
    monkeypatch.setattr(jit, "is_worth_starting", lambda size: memory == "1GB")
    values = noise((37, 23, 50), dtype)
    lazy = sw.asarray(Chunked(values, (5, 8, 16)))
    with sw.options(memory=memory, workers=3), np.errstate(all="ignore"):
        assert_same(np.cumsum(lazy, axis), np.cumsum(values, axis))
        assert_same(lazy.cumprod(axis), values.cumprod(axis))
        assert_same(np.maximum.accumulate(lazy, axis), np.maximum.accumulate(values, axis))


@pytest.mark.parametrize("memory", ["100kB", "1GB"])
@pytest.mark.parametrize(
    "key", [np.s_[-1], np.s_[::-7, 3], np.s_[[900, 2, 2, 411]], np.s_[5:5], np.s_[10:700, ::2]]
)
def test_any_part_is_right(key, memory):
    values = noise((1000, 30), "f4")
    with sw.options(memory=memory):
        assert_same(sw.asarray(Chunked(values, (64, 7))).cumsum(0)[key], values.cumsum(0)[key])


@pytest.mark.parametrize("shape", [(), (0,), (1,), (9,), (4, 5)])
def test_without_an_axis_the_array_is_flattened(shape):
    values = noise(shape)
    assert_same(np.cumsum(sw.asarray(values), dtype="u1"), np.cumsum(values, dtype="u1"))


def test_mistakes_are_refused_before_anything_is_read():
    lazy = sw.asarray(Untouchable((4, 5)), axes="yx")
    assert lazy.cumsum("x").axes == ("y", "x")
    with pytest.raises(np.exceptions.AxisError):
        np.cumsum(lazy, 2)
    with pytest.raises(TypeError, match="out"):
        np.cumsum(lazy, 0, out=np.empty((4, 5)))


def test_each_chunk_is_read_once_and_none_after_the_last_wanted():
    values = noise((400, 100, 100), "f4")
    lazy = stored(values, (4, 50, 100))
    with sw.options(memory="4MB") as now:
        assert reads_of(lazy.cumsum(0)[39, :50].compute) == 10
        sw.clear_cache()
        assert "reads    200 chunks" in lazy.cumsum(0).explain("a.zarr")
        assert reads_of(lambda: lazy.cumsum(0).save("a.zarr")) == 200
    assert_same(sw.open("a.zarr"), values.cumsum(0))
    assert not os.listdir(now.scratch)


def test_a_chunk_whose_sums_exceed_the_budget():
    values = noise(10**6, "u1")
    with sw.options(memory="4MB"):
        assert_same(np.cumsum(stored(values, (500_000,))), np.cumsum(values))


def test_a_filter_before_it_and_a_loop_over_planes_read_little():
    values = noise((6, 64, 64, 64), "f4")
    movie = stored(values, (1, 4, 64, 64)).with_meta(axes="tzyx")
    with sw.options(memory="6MB"):
        with sw.counters() as once:
            np.cumsum(sw.gaussian_filter(movie, 2), "z").compute()
        sums = np.cumsum(movie, "z")
        with sw.counters() as stepping:
            planes = [sums[:, z].compute() for z in range(64)]
    assert_same(np.stack(planes, 1), np.cumsum(values, 1))
    assert once.chunks_read == 96
    assert stepping.chunks_read <= 3 * 96
