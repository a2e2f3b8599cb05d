"""Every property of `regionprops_table` is scikit-image's, however the objects are cut."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from skimage import measure
from support import Chunked, Untouchable, reads_of

import slabwise as sw
from slabwise.geometry.tuning import tuning
from slabwise.image.objects.crops import FROM_CROPS
from slabwise.image.objects.properties import FROM_SUMS

pytestmark = pytest.mark.usefixtures("small_regions")

ALL = [name for name in (*FROM_SUMS, *FROM_CROPS) if name != "intensity_sum"]
OF_PLANES = ["eccentricity", "orientation", "perimeter", "perimeter_crofton"]
UNSCALED = ["moments_hu", "moments_weighted_hu"]


def blobs(shape, seed):
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.random(shape), 1.5)
    labels = ndimage.label(ndimage.binary_dilation(field > np.quantile(field, 0.93)))[0]
    return labels % 7 * 1000, rng.integers(1, 4000, (*shape, 2)).astype("u2")


def brightest(mask, values):
    return values[mask].max()


def halves(mask):
    return mask[: len(mask) // 2].sum(), mask[len(mask) // 2 :].sum()


def assert_equal_tables(found, expected):
    assert list(found.columns) == list(expected)
    for name, values in expected.items():
        if name == "slice":
            assert list(found[name]) == list(values)
        elif values.dtype == object:
            for own, theirs in zip(found[name], values, strict=True):
                np.testing.assert_allclose(own, theirs)
        else:
            scale = np.abs(np.nan_to_num(values)).max(initial=0)
            atol = 1e-3 if "central" in name else 1e-9 * scale + 1e-12
            np.testing.assert_allclose(found[name], values, 1e-7, atol, err_msg=name)


def test_the_list_of_properties_is_whole():
    blob = np.pad(np.ones((3, 4), int), 1)
    assert set(measure.regionprops(blob, blob)[0]) - {"label"} <= set(ALL)


@pytest.mark.parametrize("shape", [(50, 61), (17, 25, 22)])
@pytest.mark.parametrize("has_channels", [False, True])
@pytest.mark.parametrize("is_physical", [False, True])
def test_every_property(shape, has_channels, is_physical, monkeypatch):
    monkeypatch.setattr(tuning, "fold_tile_size", 300)
    monkeypatch.setattr(tuning, "crop_batch_size", 1000)
    labels, image = blobs(shape, has_channels + 2 * is_physical)
    image = image if has_channels else image[..., 0]
    spacing = (0.5, 2, 1.5)[: len(shape)] if is_physical else None
    left_out = (
        OF_PLANES + UNSCALED if len(shape) == 3 else OF_PLANES[2:] + UNSCALED if spacing else []
    )
    names = ["label", *(name for name in ALL if name not in left_out)]
    more = {"properties": names, "extra_properties": [brightest, halves]}
    expected = measure.regionprops_table(labels, image, spacing=spacing, **more)
    lazy, tables = sw.asarray(Chunked(labels, (9,) * len(shape)), spacing=spacing), []
    for options in ({"workers": 3, "memory": "2MB"}, {"workers": 1}):
        with sw.options(**options):
            tables.append(sw.measure(lazy, image, physical=is_physical, **more))
    assert_equal_tables(tables[0], expected)
    pd.testing.assert_frame_equal(*(t.select_dtypes("number") for t in tables), check_exact=True)


def test_frames_and_older_names():
    frames = [blobs((30, 40), seed)[0] for seed in (0, 1)]
    movie = sw.asarray(np.stack([frames[0], 0 * frames[0], frames[1]], -1), axes="yxt")
    table = sw.measure(movie, properties=["major_axis_length", "convex_area"])
    assert list(table.columns) == ["frame", "label", "major_axis_length", "convex_area"]
    for number, frame in zip((0, 2), frames):
        expected = measure.regionprops_table(frame, properties=["axis_major_length", "area_convex"])
        own = table[table["frame"] == number]
        np.testing.assert_allclose(own.iloc[:, 2:].T, list(expected.values()))


def test_an_ellipsoid_and_an_object_that_is_one_slice_thick_in_one_pass():
    z, y, x = np.ogrid[-6:7, -10:11, -14:15]
    labels = ((z / 4) ** 2 + (y / 8) ** 2 + (x / 12) ** 2 <= 1).astype("u1")
    labels[0, 2:9, 3:20] = 2
    lazy, tables = sw.asarray(Chunked(labels, (7, 11, 15))), []
    names = ["axis_minor_length", "moments_central"]
    assert reads_of(lambda: tables.append(sw.measure(lazy, properties=names))) == 8
    np.testing.assert_allclose(tables[0]["axis_minor_length"], [8, 0], atol=0.2)


def test_a_small_spread_on_a_large_mean_far_from_the_origin():
    labels, image = np.zeros((3, 200_000), "u1"), np.full((3, 200_000), 1e9)
    labels[:, -4:], image[:, -2:] = 1, 1e9 + 2e-3
    table = sw.measure(
        Chunked(labels, (2, 99_999)), image, properties=["intensity_std", "moments_central"]
    )
    np.testing.assert_allclose(table["intensity_std"], 1e-3, rtol=1e-3)
    assert (table["moments_central-0-2"][0], table["moments_central-0-3"][0]) == (15, 0)


def test_no_objects_give_the_columns():
    more = {
        "properties": ["label", "inertia_tensor", "intensity_std", "solidity"],
        "extra_properties": [halves],
    }
    zeros = np.zeros((4, 5), int)
    assert_equal_tables(
        sw.measure(zeros, zeros, **more), measure.regionprops_table(zeros, zeros, **more)
    )


def test_an_object_whose_box_exceeds_the_budget_is_named():
    with sw.options(memory="1MB"), pytest.raises(MemoryError, match="box round the label 1"):
        sw.measure(np.eye(400, dtype="u1"), properties=["solidity"])


def test_mistakes_are_refused_before_anything_is_read():
    labels = sw.asarray(Untouchable((3, 4, 5), "u2"))
    with pytest.raises(ValueError, match="orientation needs 2 spatial axes"):
        sw.measure(labels, properties=["orientation"])
    with pytest.raises(ValueError, match="intensity_median needs an image"):
        sw.measure(labels, properties=["intensity_median"])
    with pytest.raises(TypeError, match="list of functions"):
        sw.measure(labels, extra_properties=["area"])


@pytest.mark.parametrize("tile_size", [16, 300])
def test_tables_of_many_tiles_are_merged_on_the_way_to_the_same_bits(tile_size, monkeypatch):
    monkeypatch.setattr(tuning, "fold_tile_size", tile_size)
    rng = np.random.default_rng(0)
    labels = np.kron(rng.integers(0, 30, (14, 4, 4)), np.ones((5, 4, 4), int))
    image, names = rng.random(labels.shape), ["moments", "moments_weighted", "intensity_std"]
    tables = []
    for workers in (1, 5):
        with sw.options(workers=workers):
            tables.append(sw.measure(labels, image, properties=names).to_numpy()[:, 1:])
    expected = np.column_stack([*measure.regionprops_table(labels, image, names).values()])
    np.testing.assert_allclose(tables[0], expected, rtol=1e-11)
    np.testing.assert_array_equal(*tables)


def test_sizes_are_in_the_last_axis_s_unit_and_centroids_in_each_one_s_own():
    ball = sw.balls([[10, 10, 10]], (21, 21, 21), radius=6).compute().astype("i4")
    mixed = sw.asarray(ball, axes="zyx", spacing=(0.2, 100, 100), units=("um", "nm", "nm"))
    names = ["area", "axis_minor_length", "centroid_local", "moments_central", "area_filled"]
    table = sw.measure(mixed, properties=[*names, "centroid"], physical=True)
    for name, column in measure.regionprops_table(
        ball, None, names, spacing=(200, 100, 100)
    ).items():
        if "moments" not in name or name.endswith("2-0-0"):
            np.testing.assert_allclose(table[name], column, rtol=1e-12)
    assert table[["centroid-0", "centroid-1"]].to_numpy().tolist() == [[2, 1000]]
    with pytest.raises(ValueError, match="different names"):
        sw.measure(ball, extra_properties=[lambda mask: 1, lambda mask: 2])
