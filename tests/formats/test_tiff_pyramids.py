"""Tiled pyramids in OME-TIFF, as other programs read them."""

import os

import numpy as np
import pytest
import scipy.ndimage as ndi
import tifffile
from command import slabwise
from support import assert_same, noise

import slabwise as sw
from slabwise.geometry.tuning import tuning
from slabwise.kernels.cpu import jit

SMOOTH = ndi.zoom(noise((30, 35, 3), "u1"), (1101 / 30, 1301 / 35, 1), order=1)


def halved(array, times):
    for _ in range(times):
        array = sw.downscale(array, {"y": 2, "x": 2})
    return array


def assert_valid(path):
    import ome_types

    with tifffile.TiffFile(path) as tiff:
        ome_types.validate_xml(tiff.ome_metadata)
        return ome_types.from_xml(tiff.ome_metadata).images[0].pixels


@pytest.mark.parametrize(
    ("shape", "axes", "dtype", "kind"),
    [
        ((1101, 1301, 3), "yxc", "u1", "image"),
        ((2, 3, 70, 1030), "czyx", "u2", "image"),
        ((530, 1, 40), "ytx", "f4", "image"),
        ((600, 515), "yx", "u4", "labels"),
        ((600, 515), "yx", "?", "image"),
    ],
)
@pytest.mark.parametrize("memory", ["1GB", "6MB"])
def test_each_level_is_the_half_of_the_one_before_and_keeps_its_place(
    shape, axes, dtype, kind, memory
):
    values = noise(shape, dtype) % 3 if kind == "labels" else noise(shape, dtype)
    array = sw.asarray(values, axes=axes, spacing=0.25, origin=7, units="um", kind=kind)
    with sw.options(memory=memory):
        saved = array.save("a.ome.tif", levels=4)
    assert_same(saved.transpose(axes), values)
    assert_valid("a.ome.tif")
    for level in range(4):
        found, expected = sw.open("a.ome.tif", level=level), halved(saved, level)
        assert_same(found, expected.compute())
        assert (found.spacing, found.origin, found.kind) == (
            expected.spacing,
            expected.origin,
            kind,
        )
        assert_same(tifffile.imread("a.ome.tif", level=level), expected.compute().squeeze())


@pytest.mark.parametrize(("quality", "most_error"), [(None, 1.2), (60, 3)])
@pytest.mark.parametrize("is_colour", [True, False])
def test_tifffile_libvips_and_openslide_read_a_jpeg_pyramid(quality, most_error, is_colour):
    import openslide
    import pyvips

    values = SMOOTH if is_colour else SMOOTH[..., 0]
    array = sw.asarray(values, axes="yxc"[: values.ndim], spacing=0.5, units="um")
    saved = array.save("a.ome.tif", levels=3, compression="jpeg", quality=quality)
    assert (saved.axes, saved.spacing) == (array.axes, array.spacing)
    assert os.path.getsize("a.ome.tif") < values.nbytes / 4
    pixels = assert_valid("a.ome.tif")
    assert (pixels.physical_size_x, pixels.channels[0].samples_per_pixel) == (
        0.5,
        1 + 2 * is_colour,
    )
    for level in range(3):
        found = sw.open("a.ome.tif", level=level).compute()
        assert (
            np.abs(found - halved(array, level).compute().astype(int)).mean()
            < most_error * 2**level
        )
        assert_same(tifffile.imread("a.ome.tif", level=level), found)
        theirs = pyvips.Image.tiffload("a.ome.tif", subifd=level - 1, revalidate=True).numpy()
        assert np.abs(theirs - found.astype(int)).mean() < 0.5
    if is_colour:
        with openslide.OpenSlide("a.ome.tif") as slide:
            theirs = np.asarray(slide.read_region((0, 0), 0, slide.dimensions))[..., :3]
        assert np.abs(theirs - values.astype(int)).mean() < most_error


def test_colours_that_come_first_stay_colours():
    sw.asarray(SMOOTH[:99, :99], axes="yxc").save("a.ome.zarr").save("a.tif", compression="jpeg")
    assert tifffile.imread("a.tif").shape == (99, 99, 3)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize(("shape", "axes"), [((3, 2, 21, 34), "tcyx"), ((2, 19, 31, 3), "tyxc")])
def test_compiled_halving_equals_numpy_s(dtype, shape, axes, monkeypatch):
    array = sw.downscale(sw.asarray(noise(shape, dtype), axes=axes), 2)
    expected = array.compute()
    monkeypatch.setattr(tuning, "smallest_bulk_size", 0)
    monkeypatch.setattr(jit, "COMPILE_ABOVE_SIZE", 0)
    for index in ..., np.s_[1:, 1:, 1:, 1:], np.s_[::2, :, ::2]:
        assert_same(array[index], expected[index])


def test_what_jpeg_would_spoil_is_refused_and_the_old_file_stays():
    image = sw.asarray(SMOOTH[:20, :20], axes="yxc")
    image.save("a.ome.tif")
    for array, how, message in [
        (image[..., 0].with_meta(kind="labels"), {}, "would turn labels"),
        (image > 9, {}, "would turn labels or a mask"),
        (image.astype("u2"), {}, "only uint8, and not uint16"),
        (sw.asarray(noise((9, 9, 4), "u1"), axes="yxc"), {}, "no alpha"),
        (image, {"quality": 0.9}, "from 1 to 100"),
        (image, {"quality": 80, "compression": "gzip"}, "quality does not apply"),
        (image, {"levels": 0}, "levels must be from 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            array.save("a.ome.tif", overwrite=True, **{"compression": "jpeg"} | how)
    with pytest.raises(ValueError, match="quality does not apply"):
        image.save("a.zarr", quality=80)
    assert_same(sw.open("a.ome.tif"), SMOOTH[:20, :20])


def test_the_command_saves_pyramids_appends_and_regions():
    sw.asarray(SMOOTH[:40, :40], axes="yxc").save("a.zarr")
    slabwise("convert", "a.zarr", "a.ome.tif", "--levels=2", "--compression=jpeg", "--quality=70")
    assert sw.open("a.ome.tif", level=1).shape == (20, 20, 3)
    sw.zeros((50, 40, 3), "u1", axes="yxc").save("b.zarr")
    slabwise("convert", "a.zarr", "b.zarr", "--into-region=10:")
    slabwise("convert", "a.zarr", "b.zarr", "--append=y")
    assert_same(sw.open("b.zarr")[10:], np.tile(SMOOTH[:40, :40], (2, 1, 1)))


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("samples", [(), (2,), (3,)])
def test_compiled_halving_has_the_bits_of_numpy_s(dtype, samples, request):
    values, factors = noise((2, 61, 70, *samples), dtype), (1, 2, 2, *[1] * len(samples))
    values[0, :20] = np.iinfo(dtype).max
    expected = sw.downscale(values, factors).compute()
    request.getfixturevalue("in_bulk")
    assert_same(sw.downscale(values, factors), expected)
    assert_same(sw.downscale(values, factors)[1:, 3:, 5:], expected[1:, 3:, 5:])
