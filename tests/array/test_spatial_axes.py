"""Which axes are space, and that every operation keeps the others apart."""

import pickle

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage
from support import assert_same, noise

import slabwise as sw

VALUES = noise((3, 9, 10), "f8")
BATCHES = [
    {"axes": ["T", "Y", "X"]},
    {"axes": ["Time", "y", "x"]},
    {"axes": ["channels", "row", "column"]},
    {"axes": ["well", "y", "x"]},
    {"axes": ["Position", "y", "x"]},
    {"axes": "zyx", "spatial": "yx"},
    {"spatial": (-2, -1)},
]


def named(names, **more):
    axes = [None if name == "?" else name for name in names.split()]
    return sw.asarray(np.zeros((2,) * len(axes)), axes=axes, **more)


@pytest.mark.parametrize(
    ("names", "spatial"),
    [
        ("? ? ? ?", (0, 1, 2, 3)),
        ("T C Z Y X", (2, 3, 4)),
        ("frames channel y x", (2, 3)),
        ("well field y x", (2, 3)),
        ("Scene tile y x", (2, 3)),
        ("? y x", (0, 1, 2)),
        ("angle y x", (0, 1, 2)),
        ("? z y x", (1, 2, 3)),
        ("x y z echo", (0, 1, 2)),
        ("variants samples", (0, 1)),
        ("t", ()),
    ],
)
def test_names_decide(names, spatial):
    assert named(names).spatial_axes == spatial


def test_the_user_decides_first_and_none_resets():
    a = named("t z y x", spatial="tx")
    assert a.spatial_axes == (0, 3)
    assert a.with_meta(spatial=None).spatial_axes == (1, 2, 3)
    assert a.with_meta(spatial=["Y", -1]).spatial_axes == (2, 3)
    assert "spatial    t, x" in repr(a)
    for bad, error in ("yq", ValueError), ((1, 1), ValueError), ([True, False], TypeError):
        with pytest.raises(error):
            a.with_meta(spatial=bad)


def test_the_choice_follows_operations_and_saves():
    a = named("z y x", spatial="yx")
    same = [a + 1, np.ones(a.shape) * a, np.pad(a, 1), np.concatenate([a, a]), a[[1, 0, 0]]]
    same += [sw.label(a), sw.zoom(a, 2), a.persist(), pickle.loads(pickle.dumps(a))]
    same += [a.save(name) for name in ("a.zarr", "a.h5", "a.tif")]
    assert {b.spatial_axes for b in same} == {(1, 2)}
    assert (a.T.spatial_axes, a[None].spatial_axes) == ((0, 1), (2, 3))
    assert a.max("y").spatial_axes == (1,)


def test_an_axis_beside_a_volume_does_not_become_space_when_z_goes():
    a = named("angle z y x")
    assert {b.spatial_axes for b in (a[:, 0], a.max("z"), a.isel(z=1).save("a.zarr"))} == {(1, 2)}


@pytest.mark.parametrize("meta", BATCHES)
@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("gaussian_filter", 1),
        ("gaussian_laplace", 1),
        ("uniform_filter", 3),
        ("median_filter", 3),
        ("grey_opening", 3),
        ("correlate", np.arange(6.0).reshape(2, 3)),
        ("binary_erosion", None),
        ("binary_fill_holes", None),
        ("zoom", 2),
    ],
)
def test_operations_work_plane_by_plane(meta, name, argument):
    values = VALUES > -30 if name.startswith("binary") else VALUES
    more = {"mode": "mirror"} if name == "zoom" else {}
    found = getattr(sw, name)(sw.asarray(values, **meta), argument, **more).compute()
    expected = [getattr(ndimage, name)(plane, argument, **more) for plane in values]
    np.testing.assert_allclose(found, expected, atol=1e-7)


@pytest.mark.parametrize("meta", BATCHES)
def test_objects_stay_in_their_planes(meta):
    mask = np.zeros((3, 6, 6), bool)
    mask[:, 1:3, 1:3] = mask[1, 5, 5] = True
    labels = sw.label(sw.asarray(mask, **meta))
    table = sw.measure(labels)
    assert table.iloc[:, :3].to_numpy().tolist() == [[0, 1, 4], [1, 2, 4], [1, 3, 1], [2, 4, 4]]
    assert_same(
        sw.keep_labels(labels, table[table["area"] < 2]), np.where(labels == 3, 3, labels * 0)
    )
    assert sw.resample(sw.asarray(mask, **meta), spacing=0.5).shape == (3, 12, 12)


def test_a_table_names_its_frames_after_their_axes():
    labels = sw.asarray(np.ones((2, 2, 2, 3, 3), int), axes=["well", "Time", "C", "Y", "X"])
    table = sw.measure(labels, properties=["area"])
    assert list(table) == ["well", "frame", "channel", "label", "area"]
    assert table.attrs["axes"] == ["y", "x"]


def test_an_image_s_channels_are_found_under_any_name():
    image = sw.asarray(VALUES, axes=["Channel", "y", "x"])
    table = sw.measure(np.ones((9, 10), int), image, properties=["intensity_max"])
    assert table.iloc[0, 1:].tolist() == VALUES.max((1, 2)).tolist()


@pytest.mark.parametrize(
    "mix",
    [
        lambda a: sw.gaussian_filter(a, 1),
        lambda a: sw.binary_dilation(a),
        lambda a: sw.zoom(a, 2),
        lambda a: sw.label(a),
        lambda a: sw.resample(a, spacing=0.5),
    ],
)
def test_an_unknown_axis_beside_a_plane_is_mixed_with_one_warning(mix):
    a = named("angle y x")
    with pytest.warns(UserWarning, match=r"'angle'.*spatial=\('y', 'x'\)") as said:
        mix(mix(a[::-1]) + 1), mix(a)
    assert [warning.filename for warning in said] == [__file__]
    mix(named("angle y x", spatial=["angle", "y", "x"]))
    mix(named("? y x"))
    sw.gaussian_filter(named("angle y x"), (1, 1, 1))


def test_an_array_without_space_says_that_nothing_is_filtered():
    with pytest.warns(UserWarning, match="none of the axes"):
        sw.gaussian_filter(named("time"), 1)


def test_arguments_that_count_wells_among_the_axes_still_work():
    a = sw.asarray(noise((2, 3, 9, 10), "f8"), axes=["well", "c", "y", "x"])
    expected = ndimage.gaussian_filter(a.compute(), (0, 0, 1, 2))
    assert_same(sw.gaussian_filter(a, (0, 1, 2)), expected)
    assert_same(sw.label(a > 0, 3), sw.label(a > 0, 2).compute())


def test_indexing_by_axis_name():
    a = sw.asarray(VALUES, axes=["Time", "y", "x"], spacing=0.5)
    assert_same(
        a.isel(t=-1, x=[4, 2], y=VALUES[0, :, 0] > 0), VALUES[-1][VALUES[0, :, 0] > 0][:, [4, 2]]
    )
    assert a.isel({"x": slice(2, None, 2)}).origin == (0, 0, 1)
    for bad, error, message in (
        ({"z": 0}, ValueError, "no axis is named 'z'"),
        ({"t": 3}, IndexError, "'t'"),
        ({"t": 0, "Time": 1}, ValueError, "repeated"),
        ({"t": "first"}, TypeError, "use sel"),
    ):
        with pytest.raises(error, match=message):
            a.isel(**bad)


def test_indexing_by_channel_name():
    a = sw.asarray(VALUES, axes=["C", "y", "x"]).with_meta(channel_names=["DAPI", "GFP", "RFP"])
    assert_same(a.sel(c="GFP"), VALUES[1])
    assert_same(a.sel(channel=["RFP", "DAPI"]), VALUES[[2, 0]])
    assert a.sel(c=["RFP"]).channel_names == ("RFP",)
    assert_same(sw.asarray(a.to_xarray()).sel(c="RFP"), VALUES[2])
    with pytest.raises(KeyError, match=r"'gfp'; they are 'DAPI', 'GFP', 'RFP'"):
        a.sel(c="gfp")
    with pytest.raises(KeyError, match="2 of the channels"):
        np.concatenate([a, a]).sel(c="GFP")
    with pytest.raises(KeyError, match="no names"):
        a.with_meta(channel_names=None).sel(c="GFP")
    for bad in {"c": 0}, {"y": "top"}:
        with pytest.raises(TypeError, match="use isel"):
            a.sel(**bad)


def test_a_renamed_axis_drops_a_unit_that_no_longer_fits():
    a = sw.asarray(VALUES, axes="zyx", spacing=(2, 0.5, 0.5), origin=4, units="um")
    for name in ("t", "Time", "c", "well"):
        b = a.with_meta(axes=[name, "y", "x"])
        assert (b.spacing, b.origin, b.units) == ((1, 0.5, 0.5), (0, 4, 4), (None, "um", "um"))
    movie = a.with_meta(axes="tyx", units={"t": "s"})
    assert (movie.spacing[0], movie.units[0]) == (2, "s")
    assert movie.with_meta(axes="zyx").units[0] is None
    assert a.with_meta(axes=["depth", "row", "column"]).units == a.units


@pytest.mark.parametrize("meta", BATCHES[:2] + BATCHES[3:6])
def test_a_snapshot_does_not_show_frames_as_depth(meta):
    def pixels(array, name, **more):
        with Image.open(sw.snapshot(array, name, **more)) as drawn:
            return np.asarray(drawn)

    batch = sw.asarray(VALUES, **meta)
    found = pixels(batch, "a.png", at={batch.axes[0]: 2}, projection=True)
    assert found.shape == pixels(sw.asarray(VALUES, axes="tyx"), "b.png").shape


def test_rows_of_a_table_keep_objects_in_their_own_frames():
    labels = sw.asarray(np.tile([[1, 0, 2]], (3, 1, 1)), axes="tyx", kind="labels")
    rows = {"frame": [0, 2, 2], "label": [2, 1, 2]}
    for table in rows, pd.DataFrame(rows), pd.DataFrame(rows, dtype=float):
        assert sw.keep_labels(labels, table).tolist() == [[[0, 0, 2]], [[0, 0, 0]], [[1, 0, 2]]]
    assert sw.keep_labels(labels, pd.DataFrame({"label": [2], "area": [1]})).tolist()[1] == [
        [0, 0, 2]
    ]
    with pytest.raises(ValueError, match="several frames"):
        sw.keep_labels(labels[0], rows)
    with pytest.raises(ValueError, match="needs a column 'label'"):
        sw.keep_labels(labels, pd.DataFrame({"frame": [0], "id": [1]}))


@pytest.mark.filterwarnings("ignore:taking the axes")
@pytest.mark.parametrize("target", ["a.tif", "a.ome.zarr"])
def test_the_axis_named_c_stays_the_channels_beside_a_synonym(target):
    values = noise((2, 3, 8, 8), "u1")
    a = sw.asarray(values, axes=["channel", "c", "y", "x"]).with_meta(channel_names=list("abc"))
    assert_same(a.save(target).sel(c="b"), values[:, 1])


def test_a_radius_for_every_axis_must_stay_within_a_well():
    plate = sw.asarray(np.zeros((3, 9, 9)), axes=["well", "y", "x"])
    expected = sw.balls([[1, 4, 4]], plate.shape, radius=(0.5, 2, 3)).compute()
    assert_same(sw.balls([[1, 4, 4]], like=plate, radius=(0.5, 2, 3)), expected)
    with pytest.raises(ValueError, match="spatial="):
        sw.balls([[1, 4, 4]], like=plate, radius=(1, 2, 3))
