"""TIFF's series, pyramids and metadata, and the OME-TIFF that we write."""

import numpy as np
import ome_types
import pytest
import tifffile
from PIL import Image
from support import assert_same, noise

import slabwise as sw
from slabwise.geometry.tuning import tuning

TEXT = '<b>&amp; "µ"\x1b[2J]]>'


def test_series_and_levels():
    a, b = noise((3, 64, 64)), noise((20, 30), "f4")
    with tifffile.TiffWriter("a.ome.tif") as tiff:
        fields = {"axes": "CYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "Name": "big"}
        fields["Channel"] = {"Name": ["a", "b", "c"]}
        tiff.write(a, subifds=1, photometric="minisblack", tile=(32, 32), metadata=fields)
        tiff.write(a[:, ::2, ::2], subfiletype=1, photometric="minisblack")
        tiff.write(b, metadata={"PhysicalSizeX": 7, "PhysicalSizeXUnit": "nm"})
    with pytest.raises(ValueError, match="give a key; its keys are '0', '1'"):
        sw.open("a.ome.tif")
    assert_same(second := sw.open("a.ome.tif", 1), b)
    assert (second.spacing, second.units) == ((1, 7), (None, "nanometer"))
    assert_same(half := sw.open("a.ome.tif", "big", level=1), a[:, ::2, ::2])
    assert (half.spacing, half.origin) == ((1, 1, 1), (0, 0.25, 0.25))
    assert half.channel_names == ("a", "b", "c")
    assert list(sw.open_group("a.ome.tif")) == ["0", "1"]


def test_an_imagej_hyperstack():
    values = noise((2, 3, 4, 5, 6))
    fields = {"axes": "TZCYX", "spacing": 2, "unit": "um", "finterval": 30, "xorigin": 4}
    tifffile.imwrite("a.tif", values, imagej=True, resolution=(4, 2), metadata=fields)
    assert_same(a := sw.open("a.tif"), values)
    assert (a.axes, a.spacing, a.origin[-1]) == (tuple("tzcyx"), (30, 2, 1, 0.5, 0.25), -1)
    assert a.units == ("second", "micrometer", None, "micrometer", "micrometer")


def test_a_plane_that_kept_its_stack_s_description_opens_with_a_warning():
    description = "ImageJ=1.54\nimages=9\nslices=9\n"
    tifffile.imwrite("a.tif", noise((50, 60)), description=description, metadata=None)
    with pytest.warns(UserWarning, match="says that it has 9 planes"):
        assert_same(sw.open("a.tif"), noise((50, 60)))


@pytest.mark.parametrize("shape", [(1, 1), (3, 1, 8, 9), (4, 8, 9, 1), (2, 8, 1), (8, 9, 3)])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_shapes_are_tifffile_s(shape, compression):
    photometric = "rgb" if shape[-1] == 3 else "minisblack"
    tifffile.imwrite("a.tif", noise(shape), compression=compression, photometric=photometric)
    assert_same(sw.open("a.tif"), tifffile.imread("a.tif"))


def test_tiles_that_were_never_written_are_zeros():
    tile = noise((16, 16))
    tifffile.imwrite("a.tif", iter([tile, None]), shape=(16, 32), dtype="u2", tile=(16, 16))
    assert_same(sw.open("a.tif"), np.hstack([tile, 0 * tile]))


def test_a_corrupt_strip_names_the_file():
    tifffile.imwrite("a.tif", noise((64, 64)), compression="zlib")
    with open("a.tif", "r+b") as file:
        file.seek(2000), file.write(b"rubbish")
    with pytest.raises(OSError, match=r"a\.tif is damaged: its strip or tile 0"):
        sw.open("a.tif").compute()


@pytest.mark.parametrize("compression", ["auto", None])
@pytest.mark.parametrize(
    ("shape", "dtype", "axes", "stored_axes"),
    [
        ((9, 11), "u2", None, "yx"),
        ((3, 9, 11), "?", None, "zyx"),
        ((2, 3, 9, 11), "f4", None, "tzyx"),
        ((2, 1, 3, 9, 11), "i2", None, "tczyx"),
        ((9, 11, 3), "u1", None, "yxc"),
        ((2, 9, 11, 4), "u1", None, "zyxc"),
        ((9, 11, 2), "u1", "yxc", "cyx"),
        ((9, 11, 5, 2), "u2", "xyzt", "ztyx"),
        ((2, 9, 11), "u2", [None, "y", "x"], "zyx"),
        ((2, 40, 4100), "u1", "cyx", "cyx"),
        ((1, 600, 4100, 3), "u1", "tyxc", "tyxc"),
        ((2, 700, 300), "u2", ["time", "row", "column"], "tyx"),
    ],
)
def test_what_we_write_is_valid_ome_tiff(shape, dtype, axes, stored_axes, compression):
    values = noise(shape, dtype)
    saved = sw.asarray(values, axes=axes).save("a.tif", compression=compression)
    if isinstance(axes, str):
        values = values.transpose([axes.index(name) for name in stored_axes])
    assert_same(saved, values)
    assert saved.axes == tuple(stored_axes)
    with tifffile.TiffFile("a.tif") as tiff:
        assert tiff.series[0].kind == "ome"
        assert_same(tiff.asarray(), values.squeeze())
        ome_types.from_xml(tiff.ome_metadata, validate=True)
    if dtype in ("u1", "u2"):
        with Image.open("a.tif") as first:
            assert_same(plane := np.asarray(first), values.reshape(-1, *plane.shape)[0])


def test_text_stays_text_in_the_xml_the_notebook_and_the_terminal():
    a = sw.asarray(noise((2, 4, 5)), axes="cyx", spacing=0.1, units="nm")
    saved = a.with_meta(channel_names=[TEXT, "é"], attrs={TEXT: TEXT}).save("a.tif")
    assert (saved.channel_names, saved.attrs) == ((TEXT, "é"), {TEXT: TEXT})
    pixels = ome_types.from_xml(tifffile.tiffcomment("a.tif"), validate=True).images[0].pixels
    assert [channel.name for channel in pixels.channels] == [TEXT.replace("\x1b", "\\x1b"), "é"]
    assert (pixels.physical_size_x, pixels.physical_size_x_unit.value) == (0.1, "nm")
    assert "<b>" not in saved._repr_html_()
    assert "\x1b" not in repr(saved)


def test_another_program_s_calibration_wins_over_our_record():
    sw.asarray(noise((4, 5)), axes="yx", spacing=0.5, units="µm").save("a.tif")
    tifffile.tiffcomment("a.tif", tifffile.tiffcomment("a.tif").replace('X="0.5"', 'X="9"'))
    assert sw.open("a.tif").spacing == (0.5, 9)


def test_a_large_file_is_bigtiff(monkeypatch):
    monkeypatch.setattr(tuning, "classic_tiff_bytes", 5000)
    assert_same(sw.asarray(noise((60, 60))).save("a.tif"), noise((60, 60)))
    with tifffile.TiffFile("a.tif") as tiff:
        assert tiff.is_bigtiff


@pytest.mark.parametrize(
    ("values", "settings", "error", "message"),
    [
        (np.ones((2, 2), "i8"), {}, TypeError, "cannot store the dtype int64"),
        (np.ones((2, 2), "f2"), {}, TypeError, "cannot store the dtype float16"),
        (np.ones(2), {}, ValueError, "planes of y and x"),
        (np.ones((2,) * 6), {}, ValueError, "planes of y and x"),
        (np.ones((0, 2)), {}, ValueError, "planes of y and x"),
        (np.ones((2, 2)), {"chunks": 1}, ValueError, "chunks does not apply"),
        (np.ones((2, 2)), {"compression": "lz4"}, ValueError, "auto, gzip, jpeg or none"),
        (np.ones((2, 2)), {"key": "a"}, ValueError, "takes no key"),
    ],
)
def test_what_it_cannot_hold_raises(values, settings, error, message, tmp_path):
    with pytest.raises(error, match=message):
        sw.asarray(values).save("a.tif", **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA"])
@pytest.mark.parametrize("is_transparent", [False, True])
def test_png(mode, is_transparent):
    picture = Image.fromarray(noise((9, 11, 4), "u1")).convert("RGB").convert(mode)
    has_key = is_transparent and mode in ("L", "P")
    picture.save("a.png", **({"transparency": 3} if has_key else {}))
    plain = {"1": "L", "P": "RGB"}.get(mode, mode) + "A" * has_key
    with Image.open("a.png") as stored:
        assert_same(sw.open("a.png"), np.asarray(stored.convert(plain)))


def colour_axes(a):
    return [i for i, axis in enumerate(a._expression.meta.axes) if axis.is_colour]


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("samples", [3, 4])
def test_colour_is_written_as_rgb_wherever_it_stands(dtype, samples):
    values = noise((samples, 8, 9), dtype)
    tifffile.imwrite("a.tif", values, photometric="rgb", planarconfig="separate")
    assert colour_axes(a := sw.open("a.tif")) == [0]
    assert colour_axes(a.save("b.tif")) == [2]
    with tifffile.TiffFile("b.tif") as tiff:
        assert tiff.pages.first.photometric == tifffile.PHOTOMETRIC.RGB
        np.testing.assert_array_equal(tiff.asarray(), values.transpose(1, 2, 0))


def test_colour_beside_channels():
    values = noise((2, 8, 9, 3), "u1")
    fields = {"axes": "CYXS", "Channel": {"Name": ["before", "after"]}}
    tifffile.imwrite("a.ome.tif", values, photometric="rgb", metadata=fields)
    for a in (sw.open("a.ome.tif"), sw.open("a.ome.tif").save("b.ome.tif")):
        assert_same(a, values)
        assert (a.spatial_axes, colour_axes(a)) == ((1, 2), [3])
        assert a.channel_names == ("before", "after")
    assert ome_types.from_tiff("b.ome.tif", validate=True).images[0].pixels.size_c == 6


@pytest.mark.parametrize(("mode", "colour"), [("RGB", [2]), ("RGBA", [2]), ("LA", [])])
def test_a_png_s_colour(mode, colour):
    Image.new(mode, (5, 4)).save("a.png")
    assert colour_axes(sw.open("a.png")) == colour
