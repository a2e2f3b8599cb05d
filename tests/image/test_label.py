"""Labels are SciPy's, and tables scikit-image's, whatever the blocks."""

import os
import pickle

import numpy as np
import pandas as pd
import pytest
import skimage.measure
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from support import Chunked, assert_same, noise, reads_of, run_python, stored

import slabwise as sw
from slabwise.geometry.tuning import tuning


def scipy_label(values, connectivity=1, axes=None):
    structure = ndimage.generate_binary_structure(values.ndim, connectivity)
    for axis in set(range(values.ndim)) - set(range(values.ndim) if axes is None else axes):
        np.moveaxis(structure, axis, 0)[[0, 2]] = False
    return ndimage.label(values, structure)


@pytest.fixture
def small_blocks(monkeypatch, small_regions):
    """A block for each chunk."""
    monkeypatch.setattr(tuning, "label_tile_bytes", 1)


@st.composite
def images(draw, most_values=1):
    rank = draw(st.integers(1, 4))
    longest = {1: 200, 2: 80, 3: 12, 4: 6}[rank]
    shape = draw(st.tuples(*[st.integers(1, longest)] * rank))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    is_set = rng.random(shape) < draw(st.sampled_from([0, 0.1, 0.3, 0.5, 0.8, 1]))
    values = is_set * rng.integers(1, most_values + 1, shape)
    return values, draw(st.tuples(*(st.integers(max(n // 3, 1), n) for n in shape)))


@settings(max_examples=settings().max_examples // 2)
@given(
    images(), st.sampled_from(["?", "u1", "i2", "f4"]), st.sampled_from(["60kB", "1GB"]), st.data()
)
def test_labels_are_scipy_s(small_blocks, image, dtype, memory, data):
    values, chunks = image[0].astype(dtype), image[1]
    axes = data.draw(
        st.none() | st.lists(st.sampled_from(range(values.ndim)), min_size=1, unique=True)
    )
    connectivity = data.draw(st.integers(1, len(axes or values.shape)))
    expected, count = scipy_label(values, connectivity, axes)
    key = tuple(data.draw(st.slices(n)) for n in values.shape)
    with sw.options(memory=memory, workers=data.draw(st.integers(1, 3))):
        labels = sw.label(Chunked(values, chunks), connectivity, axes=axes)
        assert_same(labels[key], expected[key])
        assert_same(labels, expected)
        assert labels.count == count


@settings(max_examples=settings().max_examples // 4)
@given(images(3).filter(lambda image: image[0].ndim < 4 and min(image[0].shape) > 1), st.data())
def test_equal_values_join_as_in_scikit_image(small_blocks, image, data):
    values, chunks = image
    connectivity = data.draw(st.integers(1, values.ndim))
    expected = skimage.measure.label(values, connectivity=connectivity).astype("i4")
    source = Chunked((values * -1.5).astype(data.draw(st.sampled_from(["i1", "f2", "f8"]))), chunks)
    assert_same(sw.label(source, connectivity, by_value=True), expected)


def test_any_symmetric_structure(small_blocks):
    for seed in range(int(os.environ.get("SEEDS", 30))):
        rng = np.random.default_rng(seed)
        shape = tuple(rng.choice([1, 6, 9], rng.integers(2, 4), p=[0.1, 0.5, 0.4]).tolist())
        structure = rng.random((3,) * len(shape)) < rng.choice([0.1, 0.3])
        structure |= np.flip(structure)
        mask, chunks = rng.random(shape) < 0.5, tuple(rng.integers(3, 7, len(shape)).tolist())
        expected, count = ndimage.label(mask, structure)
        labels = sw.label(Chunked(mask, chunks), structure=structure)
        assert_same(labels, expected)
        assert labels.count == count
    with pytest.raises(ValueError, match="must be symmetric"):
        sw.label([1, 0], structure=[1, 1, 0])
    with pytest.raises(ValueError, match="a length of 3"):
        sw.label([1, 0], structure=np.ones(5))


@pytest.mark.parametrize("flips", list(np.ndindex(2, 2)))
def test_objects_that_meet_only_at_a_block_s_corner(flips, small_blocks):
    values = np.zeros((8, 8, 8), bool)
    values[:4, :4, :4] = values[4:, 4:, 4:] = True
    values = np.flip(values, tuple(np.flatnonzero([0, *flips])))
    for connectivity, count in [(1, 2), (2, 2), (3, 1)]:
        labels = sw.label(Chunked(values, (4, 4, 4)), connectivity)
        assert_same(labels, scipy_label(values, connectivity)[0])
        assert labels.count == count


def test_a_spiral_through_every_block(small_blocks):
    values, (y, x), (dy, dx) = np.zeros((101, 101), bool), (50, 50), (0, 1)
    for turn in range(100):
        for _ in range(2 * (turn // 2 + 1)):
            values[y, x], y, x = True, y + dy, x + dx
        dy, dx = dx, -dy
    assert_same(sw.label(Chunked(values, (13, 17))), values.astype("i4"))


@pytest.mark.parametrize("memory", ["2MB", "20MB"])
def test_speckle_with_many_objects_spills_and_is_read_once(memory):
    values = noise((60, 200, 200), "u1") < 50
    expected, count = scipy_label(values)
    labels = sw.label(stored(values, (20, 50, 100)))
    with sw.options(memory=memory, workers=2), sw.counters() as counted:
        assert_same(labels.save("labels.zarr"), expected)
    assert labels.count == count > 2**16
    assert counted.bytes_spilled > 10**6
    assert reads_of(labels[30].compute) == 0
    assert_same(pickle.loads(pickle.dumps(labels))[7], expected[7])


def test_more_than_2_to_the_31_voxels():
    shape = (2100, 1024, 1024)
    points = [(2090, 1000, 1000), (5, 5, 5), (2090, 1000, 1008), (2099, 5, 5)]
    labels = sw.label(sw.balls(points, shape, 4))
    assert labels.count == 3
    assert [int(labels[point]) for point in points] == [2, 1, 2, 3]


def test_the_summary_of_speckle_stays_within_the_budget():
    result = run_python("""
        import numpy as np, slabwise as sw
        def peak():
            return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        chequered = np.indices((2, 500, 500)).sum(0) % 2 == 0
        volume = np.concatenate([sw.asarray(chequered)] * 200)
        sw.options(memory="16MB")
        sw.label(volume[:40]).count
        before = peak()
        assert sw.label(volume).count == 50_000_000
        print(peak() - before)
    """)
    assert int(result.stdout) < 50e6


def test_frames_never_join_and_what_follows_is_a_plain_array():
    movie = sw.asarray(np.ones((3, 4, 4, 2), bool), axes="tyxc", spacing=2)
    labels = sw.label(movie, None)
    assert_same(labels[:, 0, 0], np.arange(1, 7, dtype="i4").reshape(3, 2))
    assert (labels.kind, labels.spacing, type(labels + 1)) == ("labels", movie.spacing, sw.Array)
    assert sw.label(np.zeros((0, 3))).count == 0
    assert sw.label(sw.label(np.eye(3)) > 1, 2).count == 1
    with pytest.raises(ValueError, match=r"from 1 .* to 2"):
        sw.label(movie, 3)


def test_a_replaced_source_is_labelled_again():
    labels = sw.label(sw.asarray(np.eye(4, dtype="u1")).save("a.zarr"))
    assert labels.count == 4
    sw.asarray(np.ones((4, 4), "u1")).save("a.zarr", overwrite=True)
    assert labels.count == 1


PROPERTIES = (
    "label",
    "area",
    "centroid",
    "bbox",
    "intensity_mean",
    "intensity_min",
    "intensity_max",
)


def regionprops(labels, image, **settings):
    properties = (*PROPERTIES, "centroid_weighted")
    return pd.DataFrame(skimage.measure.regionprops_table(labels, image, properties, **settings))


def assert_tables_equal(found, expected):
    sums = [name for name in found if name.startswith("intensity_sum")]
    for name in sums:
        np.testing.assert_allclose(found[name], found[name.replace("sum", "mean")] * found["area"])
    pd.testing.assert_frame_equal(found.drop(columns=sums), expected, rtol=1e-9, atol=1e-9)


@settings(max_examples=settings().max_examples // 4)
@given(
    images(5).filter(
        lambda image: image[0].ndim in (2, 3) and min(image[0].shape) > 1 and image[0].any()
    ),
    st.sampled_from(["u1", "i4", "i8"]),
    st.sampled_from(["u2", "f8"]),
    st.sampled_from([(), (2,)]),
)
def test_tables_are_scikit_image_s(small_regions, image, label_dtype, dtype, channels):
    labels, chunks = (image[0] * 50).astype(label_dtype), image[1]
    values = np.abs(noise(labels.shape + channels, dtype)) // 2 + 1
    assert_tables_equal(sw.measure(Chunked(labels, chunks), values), regionprops(labels, values))


def test_frames_channels_and_physical_units():
    labels, values = noise((3, 5, 20, 30), "u1") // 64, noise((3, 2, 5, 20, 30), "f8") ** 2
    movie, image = (
        sw.asarray(labels, axes="tzyx", spacing=(2, 0.5, 0.25)),
        sw.asarray(values, axes="tczyx"),
    )
    table = sw.measure(movie, image, physical=True)
    for frame, rows in table.groupby("frame"):
        expected = regionprops(
            labels[frame], np.moveaxis(values[frame], 0, -1), spacing=(2, 0.5, 0.25)
        )
        pd.testing.assert_frame_equal(rows.reset_index()[list(expected)], expected)
    assert len(table) == 9
    shifted = sw.measure(movie.transpose("zytx")[1:], physical=True, properties=["centroid"])
    assert list(shifted) == ["frame", "label", "centroid-0", "centroid-1", "centroid-2"]
    assert shifted["centroid-0"].between(4.5, 5.5).all()


def test_unusual_tables():
    huge = sw.measure(np.array([0, 2**63 + 1, 5, 5], "u8"), [1, np.nan, 2, -2])
    assert huge["label"].tolist() == [5, 2**63 + 1]
    np.testing.assert_equal(huge["intensity_max"].to_numpy(), [2, np.nan])
    assert sw.measure(np.zeros((3, 3), int), np.eye(3)).shape == (0, 14)
    for arguments, keywords, message in [
        ([np.eye(2) > 0], {}, "sw.label"),
        ([[-1, 1]], {}, "cannot be negative"),
        ([[1, 1], [1, 1, 1]], {}, r"shape \(2,\), and the image \(3,\)"),
        ([[1]], {"properties": ["intensity_mean"]}, "needs an image"),
        ([[1]], {"properties": ["roundness"]}, "choose from area"),
        ([[1]], {"properties": ["solidity"]}, "2 or 3 spatial axes"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            sw.measure(*arguments, **keywords)


@pytest.mark.parametrize("dtype", ["u2", "i4", "u8"])
@pytest.mark.parametrize("factor", [1, 100])
def test_keeping_labels(dtype, factor, small_regions):
    labels = scipy_label(noise((40, 50), "u1") < 110)[0].astype(dtype)
    scaled = labels * np.array(factor**2 if dtype != "u2" else factor, dtype)
    sizes, source = np.bincount(labels.ravel().astype(int))[labels], Chunked(scaled, (9, 20))
    expected = scaled * ((sizes >= 3) & (sizes <= 9))
    assert_same(sw.keep_labels(source, min_size=3, max_size=9), expected)
    renumbered = np.unique(expected, return_inverse=True)[1].astype(dtype)
    assert_same(sw.keep_labels(source, min_size=3, max_size=9, relabel=True), renumbered)
    ids = {*np.unique(scaled)[[2, 5]].tolist(), 0, -1, 2**40}
    assert_same(sw.keep_labels(source, ids), scaled * np.isin(labels, [2, 5]))
    assert not sw.keep_labels(source, []).any()


def test_sizes_are_counted_in_each_frame_and_after_lazy_labelling():
    tracks = sw.asarray([[7, 7, 0, 3], [7, 0, 3, 3]], axes="tx")
    assert_same(sw.keep_labels(tracks, min_size=2, relabel=True), [[2, 2, 0, 0], [0, 0, 1, 1]])
    kept = sw.keep_labels(sw.label([1, 0, 1, 1, 0, 1]), min_size=2)
    for _ in range(2):
        assert_same(kept, np.array([0, 0, 2, 2, 0, 0], "i4"))
