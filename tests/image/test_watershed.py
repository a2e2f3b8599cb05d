"""Peaks and basins are scikit-image's, and where heights tie they follow one rule in any tiles."""

import heapq

import numpy as np
import pytest
from scipy import ndimage
from skimage import feature, segmentation
from support import Chunked, Untouchable, assert_same, reads_of, spiral

import slabwise as sw
from slabwise.geometry.tuning import tuning

pytestmark = pytest.mark.usefixtures("small_regions")


class Case:
    """Smooth heights in many small tiles."""

    def __init__(self, seed, monkeypatch):
        self.rng = rng = np.random.default_rng(seed)
        rank = 1 + seed % 3
        self.shape = tuple(rng.integers(1, (300, 70, 24)[rank - 1], rank).tolist())
        self.heights = ndimage.gaussian_filter(rng.random(self.shape), rng.choice([0, 1, 3]))
        self.mask = ndimage.gaussian_filter(rng.random(self.shape), 1) > rng.choice([0, 0.45])
        self.markers = rng.integers(1, 99, self.shape) * (rng.random(self.shape) < 0.01)
        self.connectivity = int(rng.integers(1, rank + 1))
        self.options = {"workers": int(rng.integers(1, 4)), "memory": "4MB"}
        monkeypatch.setattr(tuning, "smallest_flooded_size", rng.choice([8, 64, 512]))
        monkeypatch.setattr(tuning, "region_bytes", rng.choice([2**9, 2**12]))

    def lazy(self, values):
        return Chunked(values, tuple(self.rng.integers(2, 9, values.ndim).tolist()))

    def flooded(self, heights, markers):
        with sw.options(**self.options):
            given = self.lazy(heights), self.lazy(markers), self.connectivity
            return sw.watershed(*given, mask=self.mask).compute()


@pytest.mark.parametrize("seed", range(18))
def test_distinct_heights_give_scikit_image_s_basins(seed, monkeypatch):
    case = Case(seed, monkeypatch)
    markers = case.markers.astype(["u1", "i4", "u8"][seed // 6])
    expected = segmentation.watershed(case.heights, markers, case.connectivity, mask=case.mask)
    assert_same(case.flooded(case.heights, markers), expected)


def by_the_rule(heights, markers, mask, connectivity):
    """The stated rule, on the whole array."""
    labels = markers * mask
    ways = np.argwhere(ndimage.generate_binary_structure(heights.ndim, connectivity)) - 1
    heap = sorted((heights[p], 0, p) for p in map(tuple, np.argwhere(labels).tolist()))
    while heap:
        level, steps, place = heapq.heappop(heap)
        for there in map(tuple, (ways + place).tolist()):
            is_inside = all(0 <= i < n for i, n in zip(there, heights.shape))
            if is_inside and mask[there] and not labels[there]:
                labels[there] = labels[place]
                cost = (heights[there], 0) if heights[there] > level else (level, steps + 1)
                heapq.heappush(heap, (*cost, there))
    return labels


@pytest.mark.parametrize("seed", range(18))
def test_tied_heights_follow_the_rule(seed, monkeypatch):
    case = Case(seed, monkeypatch)
    heights = np.digitize(case.heights, np.quantile(case.heights, [0.3, 0.5, 0.8])).astype("u1")
    markers = -case.markers if seed % 2 else case.markers
    expected = by_the_rule(heights, markers, case.mask, case.connectivity)
    assert_same(case.flooded(heights, markers), expected)


def test_a_basin_winds_through_many_tiles(monkeypatch):
    monkeypatch.setattr(tuning, "smallest_flooded_size", 64)
    monkeypatch.setattr(tuning, "region_bytes", 64)
    first, path = [[0, 0]], spiral(41)[1]
    assert_same(sw.watershed(np.zeros(path.shape, "u1"), first, mask=path), path.astype("i4"))


def test_markers_keep_their_own_height():
    heights, markers = np.array([0, 1, 2, 3, 9, 3]), np.array([1, 0, 0, 0, 2, 0])
    assert_same(sw.watershed(heights, markers), np.array([1, 1, 1, 1, 2, 2]))


def test_frames_are_flooded_apart_and_when_they_are_needed():
    heights = np.random.default_rng(0).random((3, 20, 20))
    movie, points = sw.asarray(Chunked(heights, (1, 10, 10)), axes="tyx"), [[0, 3, 3], [2, 5, 5]]
    basins = sw.watershed(movie, [*points, [2, 15, 9], points[0]])
    assert [reads_of(basins[t].compute) for t in (2, 2)] == [4, 0]
    markers = np.zeros((20, 20), "i4")
    markers[5, 5], markers[15, 9] = 2, 3
    expected = [markers * 0 + 4, markers * 0, segmentation.watershed(heights[2], markers)]
    assert_same(basins, expected)
    assert (basins.kind, basins.axes) == ("labels", movie.axes)


@pytest.mark.parametrize("seed", range(24))
def test_peaks_are_scikit_image_s(seed, monkeypatch):
    case = Case(seed, monkeypatch)
    image, rng = case.heights, case.rng
    if seed % 2:
        image = (1 + np.digitize(image, np.quantile(image, [0.3, 0.5, 0.8]))).astype("u2")
    settings = {
        "min_distance": int(rng.integers(1, 5)),
        "threshold_abs": rng.choice([None, 0.5]),
        "threshold_rel": rng.choice([None, None, 0.9]),
        "exclude_border": [True, False, 1, tuple(range(image.ndim))][seed // 6],
        "num_peaks": [np.inf, np.inf, 3, np.inf][seed % 4],
    }
    with sw.options(**case.options):
        found = sw.peak_local_max(case.lazy(image), **settings)
    assert_same(found, feature.peak_local_max(image, **settings))


def test_a_ridge_across_chunks_an_edge_and_frames():
    ridge = np.zeros((9, 40))
    ridge[4, 10:30] = 1
    assert sw.peak_local_max(Chunked(ridge, (3, 7)), 4).tolist() == [
        [4, x] for x in range(10, 30, 4)
    ]
    assert sw.peak_local_max([-1, -5, -7], exclude_border=False).tolist() == [[0]]
    movie = sw.asarray([ridge * 9, ridge * 0 + 5, ridge], axes="tyx")
    found = sw.peak_local_max(movie, 4, threshold_abs=0, threshold_rel=0.5, num_peaks=2)
    assert found.tolist() == [[0, 4, 10], [0, 4, 14], [2, 4, 10], [2, 4, 14]]


def test_touching_balls_are_split_by_the_spacing_and_in_each_frame(monkeypatch):
    z, y, x = np.ogrid[:9, :40, :60]
    pair = [(3 * z - 12) ** 2 + (y - 20) ** 2 + (x - at) ** 2 <= 100 for at in (20, 37)]
    mask = np.array([pair[0] | pair[1], pair[0] & False, pair[0] | True, pair[1]])
    mask[0, 0, 0, 0] = mask[0, 4, 8, 20] = True
    movie = sw.asarray(Chunked(mask, (1, 4, 16, 16)), axes="tzyx", spacing=(1, 3, 1, 1))
    labels = sw.split_touching(movie, 6).compute()
    assert_same(labels > 0, mask)
    assert [len(np.unique(frame[frame > 0])) for frame in labels] == [4, 0, 1, 1]
    assert len(np.unique(labels)) == 7 == labels.max() + 1
    for own, other in (pair, pair[::-1]):
        assert len(np.unique(labels[0][own & ~other])) == 1
    monkeypatch.setattr(tuning, "smallest_flooded_size", 64)
    with sw.options(memory="2MB", workers=3):
        assert_same(sw.split_touching(movie, 6).save("split.zarr", resume=True), labels)


@pytest.mark.parametrize("shape", [(0, 4), (1, 1), (1, 5, 5)])
def test_empty_and_thin_arrays(shape):
    ones = np.ones(shape, "i4")
    assert_same(sw.split_touching(ones, 2), ones)
    assert_same(sw.watershed(ones, ones), ones)
    assert sw.peak_local_max(ones).shape == (0, len(shape))


def test_a_nan_is_named():
    with pytest.raises(ValueError, match="height is NaN"):
        sw.watershed([0, np.nan, 1], [[0]]).compute()
    with pytest.raises(ValueError, match="has a NaN"):
        sw.peak_local_max([0, np.nan, 1])
    assert_same(sw.watershed([0, np.nan], [[0]], mask=[1, 0]), np.array([1, 0], "i4"))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda a: sw.watershed(a, np.ones((5, 4), int)), ValueError, r"shape \(5, 4\)"),
        (lambda a: sw.watershed(a, 25), ValueError, "rows of 2"),
        (lambda a: sw.watershed(a, [[0, 0], [-1, 2]]), IndexError, r"marker 1 lies at \[-1, 2\]"),
        (lambda a: sw.watershed(a, [[4, 0]]), IndexError, "outside"),
        (lambda a: sw.watershed(a, [[0.5, 0]]), TypeError, "integers"),
        (lambda a: sw.watershed(a, a > 0), TypeError, "sw.label"),
        (lambda a: sw.watershed(a, a, 3), ValueError, "connectivity"),
        (lambda a: sw.watershed(a, a, mask=[True]), ValueError, "mask"),
        (lambda a: sw.peak_local_max(a, 0), ValueError, "min_distance"),
        (lambda a: sw.peak_local_max(a, exclude_border=-1), ValueError, "exclude_border"),
        (lambda a: sw.split_touching(a, -2), ValueError, "min_distance"),
    ],
)
def test_mistakes_are_refused_before_anything_is_read(call, error, words):
    with pytest.raises(error, match=words):
        call(sw.asarray(Untouchable((4, 5), "u2")))
