"""SciPy's measurements of labelled objects: its values, and its types of result."""

import numpy as np
import pytest
from scipy import ndimage
from support import Chunked, Untouchable, noise, reads_of

import slabwise as sw
from slabwise.geometry.tuning import tuning

NAMES = ("sum_labels", "variance", "standard_deviation", "center_of_mass")


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(tuning, "region_bytes", 200)


def assert_alike(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected):
            assert_alike(*pair)
    else:
        np.testing.assert_allclose(
            found, expected, 1e-4 if found.dtype.char in "fF" else 1e-6, strict=True
        )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_any_labels_and_any_index(name):
    indices = [None, 2, 0, 9, [3, 1, 9, 1], range(4), [-1, 2, 300], [[1, 2], [3, 9]]]
    for seed in range(4 * len(indices)):
        rng, index = np.random.default_rng(seed), indices[seed % len(indices)]
        shape = tuple(rng.integers(2, 9, rng.integers(1, 4)).tolist())
        image = np.abs(noise(shape, rng.choice(["u2", "f4"]), seed))
        labels = rng.integers(-1, 4, shape[rng.integers(2) :] or shape)
        labels = labels.astype(["i4", "u1", "f8", "?"][seed // len(indices)])
        if name == "center_of_mass" and np.ndim(index) == 2:
            index = np.ravel(index)
        lazy = (Chunked(a, tuple(rng.integers(1, 5, a.ndim).tolist())) for a in (image, labels))
        expected = getattr(ndimage, name)(image, labels, index)
        assert_alike(getattr(sw, name)(*lazy, index), expected)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["?", "i2", "c16"])
def test_the_whole_array(name, dtype):
    image = noise((5, 7), dtype)
    assert_alike(getattr(sw, name)(Chunked(image, (2, 3))), getattr(ndimage, name)(image))


def test_large_ids_stay_apart_and_a_large_mean_does_not_spoil_a_variance():
    labels = np.array([2**63 + 1, 2**63 + 2, 2**63 + 2, 0], "u8")
    image = np.array([1, 60000, 60002, 7], "u2")
    assert sw.sum_labels(image, labels, labels).tolist() == [1, 120002, 120002, 7]
    assert sw.variance(image, labels, labels[:2]).tolist() == [0, 1]
    assert sw.sum_labels(image, labels, []).shape == (0,)


def test_each_chunk_is_read_once_and_every_axis_counts():
    image, labels = noise((4, 6, 6)), noise((4, 6, 6), "u1") % 3
    for index in 1, [1, 2]:
        movie = sw.asarray(Chunked(image, (1, 3, 6)), axes="tyx")
        assert reads_of(lambda: sw.center_of_mass(movie, labels, index)) == 8  # noqa: B023
        expected = ndimage.center_of_mass(image, labels, index)
        assert_alike(sw.center_of_mass(movie, labels, index), expected)


def test_bounding_boxes():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        shape = tuple(rng.integers(1, 9, seed % 4).tolist())
        labels = np.asarray(rng.integers(-2, 12, shape) * (rng.random(shape) < 0.3), "i2")
        source, most = Chunked(labels, (3,) * len(shape)), int(rng.choice([0, 0, 4, 20]))
        assert sw.find_objects(source, most) == ndimage.find_objects(labels, most)
    assert sw.find_objects([False, True]) == [(slice(1, 2),)]
    assert sw.find_objects(np.zeros((0, 3), int)) == []
    with pytest.raises(MemoryError, match=r"sw\.measure"):
        sw.find_objects([2**60])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: sw.sum_labels(a, a[1:], 1), ValueError, "broadcast"),
        (lambda a: sw.sum_labels(a, a.T, [1]), ValueError, "both 'y' and 'x'"),
        (lambda a: sw.variance(a, a, {1, 2}), TypeError, "a label or a sequence"),
        (lambda a: sw.variance(a * 1j, a, [1]), TypeError, "real numbers"),
        (lambda a: sw.center_of_mass(a[0, 0]), ValueError, "has axes"),
        (lambda a: sw.find_objects(a / 2), TypeError, "must be integers"),
        (lambda a: sw.find_objects(a, 2.5), TypeError, "whole number"),
        (lambda a: sw.sum(a), AttributeError, r"a\.sum\(\) for NumPy's, and sw\.sum_labels"),
        (lambda a: sw.maximum(a, a), AttributeError, r"np\.maximum for NumPy's"),
    ],
)
def test_what_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(sw.asarray(Untouchable((9, 9)), axes="yx"))
