"""Objects that a function finds tile by tile are joined, and spots are found between voxels."""

import threading

import numpy as np
import pytest
from scipy import ndimage
from support import Chunked, Untouchable, assert_same

import slabwise as sw


def connected(tile):
    return ndimage.label(tile)[0]


@pytest.mark.filterwarnings("ignore:an object of at least")
@pytest.mark.parametrize("seed", range(12))
def test_small_objects_get_scipy_s_labels(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(5, (200, 60, 30)[seed % 3], 1 + seed % 3)
    mask = ndimage.binary_dilation(rng.random(shape) < (0.1, 0.02, 0.004)[seed % 3])
    widest = max(s.stop - s.start for box in ndimage.find_objects(connected(mask)) for s in box)
    lazy, size = Chunked(mask, (7,) * mask.ndim), rng.integers(5, 20, mask.ndim)
    with sw.options(workers=1 + seed % 3, memory="8MB"):
        labels = sw.segment(connected, lazy, size=size, halo=widest, concurrent=seed % 2)
        assert_same(labels[..., 1::3], connected(mask)[..., 1::3])
        assert_same(labels, connected(mask))


@pytest.mark.parametrize("halo", [0, 6])
def test_two_that_touch_at_a_face_stay_two(halo, recwarn):
    truth = np.zeros((20, 32), "u2")
    truth[4:9, 11:16], truth[4:9, 16:21] = 7, 3
    assert_same(sw.segment(lambda a: a, truth, size=16, halo=halo), np.int32([0, 2, 1])[truth // 3])
    assert len(recwarn) == (halo == 0)


def test_an_object_that_is_larger_than_the_halo_is_joined_and_said():
    disc = np.hypot(*np.ogrid[-20:20, -20:20]) < 15
    with pytest.warns(UserWarning, match="give a halo that is as wide"):
        assert_same(sw.segment(connected, disc, size=10, halo=2), disc.astype("i4"))


def test_tiles_that_disagree():
    first, second = np.zeros((2, 14), int)
    first[6:11], first[12:14] = 1, 2
    second[3:9] = 5
    answers = iter([first, second])
    with sw.options(workers=1):
        labels = sw.segment(lambda tile: next(answers), np.zeros(20), size=10, halo=4).compute()
    assert labels.tolist() == [0] * 6 + [1] * 5 + [2] * 4 + [0] * 5


@pytest.mark.parametrize("axes", ["tcyx", "tyxc"])
def test_a_tile_is_of_one_frame_with_all_channels_and_comes_once_on_one_thread(axes):
    mask = np.zeros((2, 30, 40), bool)
    mask[:, 5:9, 18:23] = mask[1, 20:22, 3:5] = True
    movie = np.stack([mask, mask, ~mask], axes.index("c"))
    shapes, threads = [], set()

    def function(tile, same):
        shapes.append(np.moveaxis(tile, axes.index("c") - 1, 0).shape)
        threads.add(threading.get_ident())
        return connected(tile.take(0, axes.index("c") - 1) & same.take(1, axes.index("c") - 1))

    lazy = sw.asarray(movie, axes=axes, spacing={"x": 0.5})
    with sw.options(workers=3):
        labels = sw.segment(function, lazy, movie, size=(99, 20), halo=6)
        assert "segment" in labels.explain()
        assert_same(
            labels,
            connected(mask * [[[1]], [[0]]])
            + (connected(mask[1]) + 1) * mask * np.int32([[[0]], [[1]]]),
        )
        labels[1].compute()
    assert (shapes, len(threads)) == ([(3, 30, 26)] * 4, 1)
    assert (labels.axes, labels.spacing[-1], labels.kind) == (tuple("tyx"), 0.5, "labels")


def test_nothing_found_and_a_save_that_resumes():
    assert_same(sw.segment(connected, np.zeros((5, 6)), size=99, halo=9), np.zeros((5, 6), "i4"))
    mask = ndimage.binary_dilation(np.random.default_rng(0).random((60, 70)) < 0.005)
    saved = sw.segment(connected, mask, size=16, halo=8).save("a.zarr", resume=True)
    assert_same(saved, connected(mask))


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda tile: tile[1:], ValueError, r"shape \(4, 5\), not \(3, 5\)"),
        (lambda tile: tile / 2, TypeError, "integers, not float64"),
        (lambda tile: tile > 0, TypeError, "ndimage.label"),
        (lambda tile: -tile, ValueError, "negative"),
        (ndimage.label, TypeError, "not tuple"),
    ],
)
def test_a_wrong_result_is_named(function, error, words):
    with pytest.raises(error, match=words):
        sw.segment(function, np.ones((4, 5), int), size=8, halo=1).compute()


def test_mistakes_are_refused_before_anything_is_read():
    movie = sw.asarray(Untouchable((3, 4, 5), "u2"), axes="tyx")
    for settings in [
        {"size": 0, "halo": 1},
        {"size": 4, "halo": -1},
        {"size": 4, "halo": (1, 1, 1)},
    ]:
        with pytest.raises(ValueError, match=r"size|halo"):
            sw.segment(connected, movie, **settings)
    for sigma in (0, -1, (1, 1, 1)):
        with pytest.raises(ValueError, match="sigma"):
            sw.find_spots(movie, sigma, 1)


def spots_at(centres, shape, sigma):
    places = np.moveaxis(np.indices(shape), 0, -1)
    return sum(1000 * np.exp(-(((places - c) / sigma) ** 2).sum(-1) / 2) for c in centres)


@pytest.mark.usefixtures("small_regions")
def test_spots_in_a_thin_stack_at_seams_and_borders():
    centres = np.array([[2, 15.5, 15.5], [2.2, 30.3, 40.8], [2, 0, 50], [1.8, 31.7, 8.1]])
    frames = [spots_at(centres[:n], (5, 40, 60), (0.8, 2, 2)) for n in (4, 0, 2)]
    movie = (100 + np.array(np.broadcast_arrays(*frames))).astype("u2")
    lazy = sw.asarray(Chunked(movie, (1, 2, 16, 16)), axes="tzyx")
    with sw.options(memory="4MB"):
        table = sw.find_spots(lazy, (0.8, 2, 2), 100)
    assert list(table.columns) == ["z", "y", "x", "frame", "intensity"]
    assert table.equals(sw.find_spots(sw.asarray(movie, axes="tzyx"), (0.8, 2, 2), 100))
    table = table.sort_values(["frame", "x"])
    assert table["frame"].tolist() == [0, 0, 0, 0, 2, 2]
    np.testing.assert_allclose(table[["z", "y", "x"]], centres[[3, 0, 1, 2, 0, 1]], atol=0.1)
    assert table["intensity"].iloc[2] == movie[0, 2, 30, 41]
    assert int(sw.balls(table, like=lazy, radius=1, ids=True).max()) == 6


def test_the_threshold_is_on_the_normalised_response():
    image = spots_at([[20, 20]], (41, 41), 3)
    peak = -9 * ndimage.gaussian_laplace(image, 3)[20, 20]
    assert [len(sw.find_spots(image, 3, peak * share)) for share in (0.997, 1.001)] == [1, 0]
    assert list(sw.find_spots(image[:0], 3, 1).columns) == ["y", "x", "frame", "intensity"]


@pytest.mark.parametrize("sigma", [0.1, 0.5, (0.6, 1.5, 1.5), 2])
def test_a_flat_background_adds_nothing_to_a_spot(sigma):
    image = spots_at([[5, 20, 20]], (10, 40, 40), 1.5)
    assert not len(sw.find_spots(0 * image + 60_000, sigma, 1e-6))
    plain, raised = (sw.find_spots(image + level, sigma, 5)[["z", "y", "x"]] for level in (0, 6e4))
    np.testing.assert_allclose(raised, plain, atol=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_would_hide_spots_is_refused(value):
    image = spots_at([[20, 20]], (41, 41), 2)
    image[20, 26] = value
    with pytest.raises(ValueError, match="NaN or infinity"):
        sw.find_spots(image, 2, 10)


@pytest.mark.parametrize("turns", range(4))
def test_the_ends_of_a_concave_object_in_two_halos_are_no_objects(turns):
    mask = np.zeros((64, 64), bool)
    mask[24, 36:46] = mask[33, 36:46] = mask[24:34, 45] = True
    mask = np.rot90(mask, turns)
    assert_same(sw.segment(connected, mask, size=32, halo=10), connected(mask))
