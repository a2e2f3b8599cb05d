"""`binary_propagation`, against SciPy on the whole array."""

import re

import numpy as np
import pytest
from scipy import ndimage
from support import Chunked, Untouchable, assert_same, reads_of, spiral

import slabwise as sw
from slabwise.geometry.tuning import tuning


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(tuning, "region_bytes", 1)


def test_a_spiral_that_winds_through_hundreds_of_tiles():
    seed, mask = spiral(160)
    lazy = sw.binary_propagation(seed, mask=sw.asarray(Chunked(mask, (8, 8))))
    assert re.search(r"more may follow.*\n.*400 chunks.*\nregions +400 of", lazy.explain())
    assert reads_of(lazy.compute) == 400
    assert_same(lazy, mask)
    mask = mask.copy()
    mask[80, :20] = False
    lazy = sw.binary_propagation(seed, mask=sw.asarray(Chunked(mask, (8, 8))))
    assert_same(lazy, ndimage.binary_propagation(seed, mask=mask))


@pytest.mark.parametrize("seed", range(60))
def test_any_structure_origin_and_border(seed):
    rng = np.random.default_rng(seed)
    ndim = rng.integers(1, 4)
    shape, chunks = rng.integers(1, [0, 60, 30, 12][ndim], ndim), rng.integers(1, 9, ndim)
    seeds, mask = rng.random(shape) < 0.03, rng.random(shape) < 0.6
    structure = rng.random(rng.integers(1, 5, ndim)) < 0.5
    centre = [int(rng.integers(n)) for n in structure.shape]
    structure[tuple(centre)] = True
    origin = [at - n // 2 for at, n in zip(centre, structure.shape)]
    settings = {"origin": origin, "border_value": int(rng.random() < 0.3)}
    # SciPy's own propagation writes out of bounds for some structures that exceed the array.
    expected = None
    grown = seeds
    while not np.array_equal(expected, grown):
        expected, grown = grown, ndimage.binary_dilation(grown, structure, mask=mask, **settings)
    lazy = sw.asarray(Chunked(seeds, tuple(chunks)))
    with sw.options(workers=int(rng.choice([1, 4]))):
        assert_same(sw.binary_propagation(lazy, structure, mask, **settings), expected)


def test_frames_never_mix_and_each_is_read_when_it_is_needed():
    rng = np.random.default_rng(0)
    seeds, mask = rng.random((5, 20, 20)) < 0.02, rng.random((5, 20, 20)) < 0.6
    lazy = sw.binary_propagation(sw.asarray(Chunked(seeds, (1, 10, 10)), axes="tyx"), mask=mask)
    assert [reads_of(lazy[t].compute) for t in (3, 1, 3)] == [4, 4, 0]
    assert_same(lazy, [ndimage.binary_propagation(s, mask=m) for s, m in zip(seeds, mask)])


def test_filling_holes_from_the_border():
    mask = ndimage.gaussian_filter(np.random.default_rng(1).random((20, 40, 40)), 1) > 0.49
    lazy = sw.asarray(Chunked(mask, (7, 16, 9)))
    outside = sw.binary_propagation(np.zeros(mask.shape), mask=~lazy, border_value=1)
    assert_same(~outside, ndimage.binary_fill_holes(mask))


@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (6, 7)])
def test_without_a_mask_it_fills_everything(shape):
    values = np.zeros(shape, "f4")
    values[-1:, -1:] = 0.5
    assert_same(sw.binary_propagation(values, output="u1"), np.ones(shape, "u1"))


def test_mistakes_are_refused_before_anything_is_read():
    lazy = sw.asarray(Untouchable((4, 5), bool))
    with pytest.raises(ValueError, match=r"true at its origin, which is at \(1, 1\)"):
        sw.binary_propagation(lazy, 1 - np.eye(3))
    with pytest.raises(ValueError, match="mask"):
        sw.binary_propagation(lazy, mask=np.ones((3, 3)))
