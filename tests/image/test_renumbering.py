"""Labels that are dropped at the border, kept by size, or given new numbers."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from skimage import segmentation
from support import Chunked, Untouchable, assert_same

import slabwise as sw

pytestmark = pytest.mark.usefixtures("small_regions")


def blobs(shape, seed, most=4):
    """Labels that touch each other, and that each have several parts."""
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.random(shape), 1)
    return (field > np.quantile(field, 0.8)) * rng.integers(1, most + 1, shape)


@pytest.mark.parametrize("seed", range(24))
def test_a_cleared_border_is_scikit_image_s(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([1, 2, 17, 30], 1 + seed % 3, p=[0.05, 0.05, 0.45, 0.45]))
    labels = blobs(shape, seed).astype(["u1", "i8", "?", "u4"][seed % 4])
    with sw.options(workers=1 + seed % 3, memory="1MB"):
        found = sw.clear_border(Chunked(labels, tuple(map(int, rng.integers(3, 9, len(shape))))))
        assert_same(found, segmentation.clear_border(labels))


def test_a_movie_has_no_border_in_time():
    movie = blobs((3, 20, 30), 0)
    expected = np.array([segmentation.clear_border(frame) for frame in movie])
    found = sw.clear_border(sw.asarray(Chunked(movie, (1, 8, 8)), axes="tyx"))
    assert expected[0].any()
    assert_same(found[1], expected[1])
    assert_same(found, expected)
    assert "border" in found.explain()


@pytest.mark.parametrize("count", [0, 1, 3, 100])
@pytest.mark.parametrize("axes", ["tyx", "yxc", "zyx"])
def test_the_largest_labels_of_each_frame(count, axes):
    labels = blobs((6, 20, 5), count, 9)
    expected = labels.copy()
    for frame in {"tyx": expected, "yxc": np.moveaxis(expected, 2, 0), "zyx": [expected]}[axes]:
        sizes = np.bincount(frame.ravel(), minlength=10)
        ranked = sorted((n for n in range(1, 10) if sizes[n] <= 14), key=lambda n: -sizes[n])
        frame[~np.isin(frame, ranked[:count])] = 0
    lazy = sw.asarray(Chunked(labels, (2, 7, 2)), axes=axes)
    assert_same(sw.keep_labels(lazy, max_size=14, largest=count), expected)


@pytest.mark.parametrize("dtype", ["u1", "i4", "u8"])
@pytest.mark.parametrize("first", [0, 2**40])
def test_tracks_give_new_numbers_frame_by_frame(dtype, first):
    labels = blobs((4, 20, 30), 1, 9).astype(dtype)
    movie = sw.asarray(Chunked(labels, (3, 7, 9)), axes="tyx")
    table = sw.measure(movie).sample(frac=0.7, random_state=0)
    table["particle"] = first + np.arange(len(table)) % 11
    expected = np.zeros(labels.shape, "i8" if first else "i4")
    for row in table.itertuples():
        expected[row.frame][labels[row.frame] == row.label] = row.particle + 1
    assert_same(sw.relabel(movie, pd.concat([table, table]), "particle", id_offset=1), expected)
    assert_same(sw.relabel(movie[:2], table, "particle", id_offset=1), expected[:2])
    one = table[table["frame"] == 2]
    assert_same(sw.relabel(movie[2], one, "particle", id_offset=1), expected[2])
    assert_same(sw.relabel(movie, table[:0], "particle"), np.zeros(labels.shape, "i4"))


def test_a_table_without_frames_holds_for_all_and_may_list_labels_that_cannot_occur():
    movie = sw.asarray(np.array([[[1, 2, 3]], [[44, 2, 0]]], "u1"), axes="tyx")
    found = sw.relabel(movie, {"label": [300, 2, 1], "kind": [9, 8, 7]}, "kind")
    assert_same(found, np.array([[[7, 8, 0]], [[0, 8, 0]]], "i4"))
    assert found.kind == "labels"


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"label": [1], "id": [0]}, "id_offset=1"),
        ({"label": [1], "id": [np.nan]}, "whole numbers"),
        ({"label": [1], "track": [1]}, "needs a column 'id'"),
        ({"id": [1]}, "needs a column 'label'"),
        ({"label": [0], "id": [1]}, "background"),
        ({"label": [-1], "id": [1]}, "negative"),
        ({"label": [4, 4], "id": [1, 2]}, "label 4 has two values"),
        ({"frame": [0, 1], "label": [4, 4], "id": [1, 2]}, "several frames"),
    ],
)
def test_a_bad_table_is_refused_before_anything_is_read(table, words):
    with pytest.raises(ValueError, match=words):
        sw.relabel(Untouchable((4, 5), "u2"), table, "id")


@pytest.mark.parametrize("depth", [1, 3])
def test_a_thin_stack_is_cleared_at_its_sides_only(depth):
    from skimage.segmentation import clear_border

    mask = np.random.default_rng(0).random((2, depth, 30, 40)) < 0.08
    padded = np.pad(mask, [(0, 0), (1, 1), (0, 0), (0, 0)])
    expected = np.array([clear_border(frame)[1:-1] for frame in padded])
    movie = sw.asarray(mask, axes="tzyx")
    assert expected.any()
    assert_same(sw.clear_border(movie, axes="yx"), expected)
    with pytest.warns(UserWarning, match="z is so short"):
        assert not sw.clear_border(movie[:, :1]).any()


@pytest.mark.parametrize("container", [list, tuple, np.array])
def test_a_choice_of_rows_is_not_taken_for_the_ids_0_and_1(container):
    with pytest.raises(TypeError, match="whole numbers, not bool"):
        sw.keep_labels([1, 2, 0, 3], container([False, True, True]))
