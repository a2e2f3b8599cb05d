"""Space, colour and kind survive a save, and what other programs will miss is said."""

import h5py
import numpy as np
import ome_zarr_models
import pytest
import tifffile
import zarr
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader
from support import assert_same, noise

import slabwise as sw

STORES = [("a.zarr", 2), ("a.zarr", 3), ("a.ome.zarr", 2), ("a.ome.zarr", 3), ("a.h5", None)]
VOLUME = noise((6, 20, 24))


def ome(path="a.ome.zarr"):
    return zarr.open_group(path, mode="r").attrs["ome"]


def told_once(words, array, **settings):
    with pytest.warns(UserWarning, match=words) as told:
        saved = array.save("a.ome.zarr", **settings)
    assert len(told) == 1
    ome_zarr_models.open_ome_zarr(zarr.open_group("a.ome.zarr", mode="r"))
    return saved


def photograph(samples=3, dtype="u1"):
    values = noise((20, 24, samples), dtype) // np.array([2, 4, 8, 1][:samples], dtype)
    tifffile.imwrite("in.tif", values, photometric="rgb")
    return sw.open("in.tif")


@pytest.mark.parametrize(("target", "zarr_format"), STORES)
@pytest.mark.parametrize(
    ("axes", "spatial"), [(["Time", "Y", "X"], None), (["Channels", "y", "x"], None), ("zyx", "yx")]
)
def test_space_and_kind_survive(target, zarr_format, axes, spatial):
    labels = sw.asarray(VOLUME, axes=axes, spatial=spatial, kind="labels")
    saved = labels.save(target, zarr_format=zarr_format, levels=3 if "ome" in target else None)
    assert_same(saved, VOLUME)
    for number in range(3 if "ome" in target else 1):
        level = sw.open(target, level=number)
        assert (level.spatial_axes, level.kind, len(level)) == ((1, 2), "labels", 6)
        assert all(np.isin(level[i].compute(), VOLUME[i]).all() for i in range(6))


def test_an_image_without_space_has_one_level():
    sw.asarray(noise((300, 300)), axes="yx", spatial=()).save("a.ome.zarr")
    assert len(ome()["multiscales"][0]["datasets"]) == 1


def test_labels_of_an_image_are_not_binned_across_their_own_slices():
    sw.asarray(VOLUME, axes="zyx").save("a.ome.zarr", levels=2)
    sw.asarray(VOLUME, axes="zyx", spatial="yx").save("a.ome.zarr", "labels/slices")
    small = sw.open("a.ome.zarr", "labels/slices", level=1)
    assert (small.shape, small.spatial_axes) == ((6, 10, 12), (1, 2))


@pytest.mark.parametrize(
    ("axes", "stored"), [("well,y,x", "tyx"), ("t,position,y,x", "tcyx"), ("t,c,well,y,x", "tczyx")]
)
def test_a_batch_axis_is_said_and_never_binned(axes, stored):
    values = noise((*[4] * (len(stored) - 2), 8, 8))
    words = f"to be {stored}, since OME-Zarr has no axis '(well|position)'; end the name in plain"
    assert_same(told_once(words, sw.asarray(values, axes=axes), levels=2), values)
    small = sw.open("a.ome.zarr", level=1)
    assert (small.shape, len(small.spatial_axes)) == ((4,) * len(stored), 2)


@pytest.mark.parametrize(("target", "zarr_format"), STORES)
@pytest.mark.parametrize(("samples", "dtype"), [(3, "u1"), (4, "u1"), (3, "u2")])
def test_colour_survives(target, zarr_format, samples, dtype):
    original = photograph(samples, dtype)
    original.save(target, zarr_format=zarr_format).save("out.tif")
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages[0].photometric == tifffile.PHOTOMETRIC.RGB
        assert_same(original, file.asarray())


@pytest.mark.parametrize(("samples", "dtype"), [(3, "u1"), (4, "u1"), (3, "u2")])
def test_colours_are_shown_in_one_range_from_black(samples, dtype):
    original = photograph(samples, dtype)
    original.save("a.ome.zarr")
    channels = ome()["omero"]["channels"]
    top = 255 if dtype == "u1" else int(original.max())
    assert {(c["window"]["start"], c["window"]["end"]) for c in channels} == {(0, top)}
    assert [c["color"] for c in channels if c["active"]] == ["FF0000", "00FF00", "0000FF"]


def test_three_bytes_at_the_end_are_colour_unless_they_have_names():
    picture = sw.asarray(photograph().compute(), axes="yxc")
    for names, ranges in [(None, 1), (["DAPI", "GFP", "RFP"], 3)]:
        picture.with_meta(channel_names=names).save("a.ome.zarr", overwrite=True)
        assert len({c["window"]["end"] for c in ome()["omero"]["channels"]}) == ranges


@pytest.mark.parametrize("units", [("micrometer", "meter", "meter"), ("second", "Hz", "second")])
def test_a_unit_that_does_not_fit_its_axis_is_kept_only_for_us(units):
    saved = told_once("will not see the unit", sw.asarray(VOLUME, axes="tyx", units=units))
    written = [axis.get("unit") for axis in ome()["multiscales"][0]["axes"]]
    assert written in ([None, "meter", "meter"], ["second", None, None])
    assert saved.units == units


def test_a_negative_spacing_is_said():
    assert told_once("along y is negative", sw.asarray(VOLUME, axes="zyx")[:, ::-1]).spacing[1] < 0


def test_a_turned_affine_is_said_and_kept():
    affine = np.array([[0.6, -0.8, 0, 1], [0.8, 0.6, 0, 2], [0, 0, 1, 3], [0, 0, 0, 1]])
    scan = sw.asarray(VOLUME, axes="zyx").with_meta(affine=affine)
    assert_same(told_once("no field for an affine", scan).affine, affine)


@pytest.mark.parametrize(("dtype", "better"), [("?", "uint8"), ("f2", "float32")])
def test_a_dtype_that_viewers_refuse_is_said(dtype, better):
    values = noise((8, 8), dtype)
    assert_same(told_once(f'astype."{better}"', sw.asarray(values, axes="yx")), values)


def test_an_unknown_axis_that_is_binned_is_said():
    array = sw.asarray(VOLUME, axes="angle,y,x")
    assert told_once("no axis 'angle'.*spatial=", array, levels=2).axes == ("z", "y", "x")


def test_attributes_never_make_an_image_look_like_a_plate():
    attrs = {"plate": "P1", "well": "A1", "labels": ["a"], "note": "mine"}
    volume = sw.asarray(VOLUME, axes="zyx").with_meta(attrs=attrs)
    assert volume.save("a.ome.zarr", zarr_format=2).attrs == attrs
    (image,) = Reader(parse_url("a.ome.zarr"))()
    assert_same(image.data[0].compute(), VOLUME)


def test_labels_without_a_name_are_said():
    sw.asarray(VOLUME, axes="zyx").save("a.ome.zarr")
    with pytest.warns(UserWarning, match='such as "labels/cells"'):
        sw.asarray(VOLUME, axes="zyx", kind="labels").save("a.ome.zarr", "labels")


def test_ordinary_saves_say_nothing():
    volume = sw.asarray(VOLUME, axes="zyx")
    assert volume.with_meta(affine=np.diag([2, 3, 4, 1])).save("a.ome.zarr").affine[0, 0] == 2
    assert volume.with_meta(units="kilometer").save("b.ome.zarr").units == ("kilometer",) * 3
    assert sw.asarray(VOLUME, axes="cyx")[::-1].save("c.ome.zarr").spacing == (1, 1, 1)
    assert (volume > 9).save("a.ome.zarr", "labels/mask").dtype == np.uint8


def test_an_attribute_that_gives_a_voxel_size_never_goes_stale():
    attrs = {"voxel_size": [8, 4, 2], "note": "mine"}
    volume = sw.asarray(VOLUME, axes="zyx", spacing=(8, 4, 2)).with_meta(attrs=attrs)
    assert volume.save("a.ome.zarr", levels=2).attrs == attrs
    assert sw.open("a.ome.zarr", level=1).attrs == {"note": "mine"}
    volume = sw.asarray(VOLUME, axes="xyz", spacing=(8, 4, 2)).with_meta(attrs=attrs)
    assert volume.save("b.ome.zarr").attrs == {"note": "mine"}


@pytest.mark.parametrize(
    ("axes", "spacing", "sizes"), [("X,Y,Z", (1, 2, 3), [3, 2, 1]), ("time,y,x", (2, 3), [1, 2, 3])]
)
def test_fiji_finds_the_voxel_size_in_hdf5(axes, spacing, sizes):
    original = sw.asarray(VOLUME, axes=axes, spacing=spacing, units="um")
    assert original.save("a.h5").spacing == original.spacing
    with h5py.File("a.h5") as file:
        assert file["data"].attrs["element_size_um"].tolist() == sizes
