"""Distances equal SciPy's to the bit, and grown labels scikit-image's, however they are cut."""

import numpy as np
import pytest
from scipy import ndimage
from skimage import segmentation
from support import Chunked, Untouchable, assert_same, reads_of

import slabwise as sw
from slabwise.geometry.tuning import tuning

pytestmark = pytest.mark.usefixtures("small_regions")


def random_case(seed, monkeypatch):
    """A mask with some background, the same as a lazy array, a voxel size and options."""
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 9, 23, 40], rng.integers(1, 4))
    mask = rng.random(shape) > rng.choice([0.001, 0.02, 0.5, 0.95])
    mask.flat[rng.integers(mask.size)] = False
    sampling = [None, 0.3, rng.integers(1, 4, len(shape)), rng.random(len(shape)) + 0.1][seed % 4]
    monkeypatch.setattr(tuning, "shared_transform_bytes", rng.choice([1, 3000, 10**4, 10**8]))
    monkeypatch.setattr(tuning, "widest_transform_halo", rng.choice([0, 100]))
    monkeypatch.setattr(tuning, "least_regions", rng.choice([1, 30]))
    options = {"workers": int(rng.integers(1, 4)), "memory": int(rng.choice([4e5, 1e9]))}
    return mask, tuple(map(int, rng.integers(3, 12, len(shape)))), sampling, options


@pytest.mark.parametrize("seed", range(40))
def test_distances_and_indices_are_scipy_s(seed, monkeypatch):
    mask, chunks, sampling, options = random_case(seed, monkeypatch)
    distances, indices = ndimage.distance_transform_edt(mask, sampling, return_indices=True)
    with sw.options(**options):
        found = sw.distance_transform_edt(Chunked(mask, chunks), sampling, return_indices=True)
        assert_same(found[0][..., ::-3], distances[..., ::-3])
        assert_same(found[0], distances)
        assert_same(found[1], indices)
        assert_same(sw.distance_transform_edt(mask, sampling, dtype="f4"), distances.astype("f4"))


@pytest.mark.parametrize("seed", range(40))
def test_expanded_labels_are_scikit_image_s(seed, monkeypatch):
    mask, chunks, spacing, options = random_case(seed, monkeypatch)
    dtype, distance = ["u1", "i4", "u8"][seed % 3], [0, 1, 1.5, 3, np.inf][seed % 5]
    labels = (np.random.default_rng(seed).integers(1, 200, mask.shape) * ~mask).astype(dtype)
    spacing = 1 if spacing is None else spacing
    expected = segmentation.expand_labels(labels, distance, spacing)
    with sw.options(**options | {"memory": 10 * options["memory"]}):
        found = sw.expand_labels(Chunked(labels, chunks), distance, spacing)
        assert_same(found[..., 1::2], expected[..., 1::2])
        assert_same(found, expected)
    assert found.kind == "labels"


@pytest.mark.parametrize("shape", [(3, 6000), (6000, 3), (70_000, 2)])
def test_a_background_that_is_far_away(shape, monkeypatch):
    monkeypatch.setattr(tuning, "shared_transform_bytes", 1)
    mask, axis = np.ones(shape, bool), int(np.argmax(shape))
    np.moveaxis(mask, axis, 0)[-999] = False
    found = np.moveaxis(sw.distance_transform_edt(Chunked(mask, (500, 500))).compute(), axis, 0)
    assert_same(found[:, 0], np.abs(np.arange(max(shape)) - (max(shape) - 999.0)))


def test_frames_never_mix_and_each_is_read_when_it_is_needed(monkeypatch):
    monkeypatch.setattr(tuning, "shared_transform_bytes", 1)
    mask = np.random.default_rng(0).random((3, 12, 14)) > 0.03
    mask[2] = True
    movie = sw.asarray(Chunked(mask, (1, 6, 7)), axes="tyx", spacing=(9, 2, 0.5))
    distances, indices = sw.distance_transform_edt(movie, "spacing", return_indices=True)
    assert reads_of(distances[1].compute) == 4
    for t in (0, 1):
        expected = ndimage.distance_transform_edt(mask[t], (2, 0.5), return_indices=True)
        assert_same(distances[t], expected[0])
        assert_same(indices[1:, t], expected[1])
        assert_same(indices[0, t], np.full((12, 14), t, "i4"))
    assert np.isinf(distances[2].compute()).all()
    assert (indices[1:, 2].compute() == -1).all()
    assert (distances.axes, distances.spacing) == (movie.axes, movie.spacing)
    assert indices.spatial_axes == (2, 3)


def test_a_spacing_in_two_units_is_taken_in_the_last():
    mask = sw.asarray([[0, 1], [1, 1]], axes="yx", spacing=(2, 500), units=("um", "nm"))
    expected = ndimage.distance_transform_edt([[0, 1], [1, 1]], (2000, 500))
    np.testing.assert_allclose(sw.distance_transform_edt(mask, "spacing").compute(), expected)


def test_a_frame_without_labels_stays_empty():
    assert_same(sw.expand_labels(np.zeros((4, 5), "u2"), np.inf), np.zeros((4, 5), "u2"))


def test_an_empty_array():
    distances, indices = sw.distance_transform_edt(np.ones((0, 4)), return_indices=True)
    assert_same(distances, np.ones((0, 4)))
    assert_same(indices, np.ones((2, 0, 4), "i4"))


def test_each_pass_reads_what_the_last_one_stored_about_once():
    mask = Untouchable((5120, 512, 512), "u1", (128, 128, 128))
    with sw.options(memory="256MB", workers=2):
        text = str(sw.distance_transform_edt(mask, dtype="f4").explain())
    assert text.count("read amplification 1.00") == text.count("read amplification") == 2


def test_a_save_that_is_larger_than_the_budget():
    mask = ndimage.gaussian_filter(np.random.default_rng(0).random((60, 120, 130)), 3) < 0.515
    with sw.options(memory="3MB", workers=2):
        distances = sw.distance_transform_edt(Chunked(mask, (16, 32, 32)), (2, 1, 1))
        saved = distances.save("distances.zarr", chunks=(8, 32, 32), resume=True)
    assert_same(saved, ndimage.distance_transform_edt(mask, (2, 1, 1)))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda a: sw.distance_transform_edt(a, (1, 2, 3)), ValueError, "3 entries"),
        (lambda a: sw.distance_transform_edt(a, 0), ValueError, "positive"),
        (lambda a: sw.distance_transform_edt(a, "voxel"), ValueError, '"spacing"'),
        (lambda a: sw.distance_transform_edt(a, dtype="u2"), TypeError, "float32 or float64"),
        (lambda a: sw.distance_transform_edt(a, None, False), RuntimeError, "at least one"),
        (lambda a: sw.distance_transform_edt(a[0, 0]), ValueError, "has axes"),
        (lambda a: sw.expand_labels(a, -1), ValueError, "0 or more"),
        (lambda a: sw.expand_labels(a, np.nan), ValueError, "0 or more"),
        (lambda a: sw.expand_labels(a, (1, 2)), TypeError, "a number"),
        (lambda a: sw.expand_labels(a > 0), TypeError, "sw.label"),
    ],
)
def test_mistakes_are_refused_before_anything_is_read(call, error, words):
    with pytest.raises(error, match=words):
        call(sw.asarray(Untouchable((4, 5), "u2")))
