"""Sizes that a TIFF file merely claims, and files whose end was never written."""

import struct
import tracemalloc
from pathlib import Path

import imagecodecs
import numpy as np
import psutil
import pytest
import tifffile
from instruments import write_micro_manager
from support import assert_same, noise

import slabwise as sw

VOLUME = noise((12, 16, 16))


def assert_refused_cheaply(path, errors=(OSError, ValueError, MemoryError)):
    tracemalloc.start()
    try:
        with sw.options(memory="64MB"), pytest.raises(errors) as error:
            sw.open(path)[..., :4].compute()
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    assert path in str(error.value)


@pytest.mark.parametrize(
    ("honest", "claim"),
    [
        ('SizeT="1"', 'SizeT="900000000"'),
        ('PlaneCount="12"', 'PlaneCount="900000000"'),
        ('End="2"', 'End="900000000"'),
    ],
)
def test_planes_that_ome_claims(honest, claim):
    tifffile.imwrite(
        "a.ome.tif",
        VOLUME.reshape(4, 3, 16, 16),
        metadata={"axes": "ZAYX"},
        photometric="minisblack",
    )
    xml = tifffile.tiffcomment("a.ome.tif")
    assert honest in xml
    tifffile.tiffcomment("a.ome.tif", xml.replace(honest, claim).encode())
    assert_refused_cheaply("a.ome.tif")


@pytest.mark.parametrize(
    "description",
    ["ImageJ=1.5\nimages=900000000\nslices=900000000\n", '{"shape": [900000000, 16, 16]}'],
)
def test_planes_that_a_description_claims(description):
    tifffile.imwrite("a.tif", VOLUME[0], compression="zlib", description=description, metadata=None)
    # It is a warning where tifffile drops the description, as for a plane cut from a stack.
    assert_refused_cheaply("a.tif", (OSError, UserWarning))


def test_planes_that_micro_manager_s_index_claims():
    planes = {(0, 0, 0, 0): VOLUME[0], (0, 30000, 30000, 0): VOLUME[1]}
    write_micro_manager("a_MMStack.tif", planes, {"Frames": 1})
    assert_refused_cheaply("a_MMStack.tif")


@pytest.mark.parametrize(
    ("layout", "tags"),
    [
        ({"rowsperstrip": 1}, ["ImageLength"]),
        ({"compression": None}, ["ImageWidth", "ImageLength"]),
        ({"tile": (16, 16)}, ["ImageWidth", "ImageLength"]),
        ({"tile": (16, 16)}, ["TileWidth"]),
        ({"tile": (16, 16)}, ["TileWidth", "TileLength"]),
    ],
)
def test_strips_and_tiles_that_tags_claim(layout, tags):
    tifffile.imwrite("a.tif", VOLUME[0], metadata=None, **{"compression": "zlib", **layout})
    with tifffile.TiffFile("a.tif", mode="r+") as tiff:
        for name in tags:
            tiff.pages.first.tags[name].overwrite(2**24, dtype="I")
    assert_refused_cheaply("a.tif")


CODECS = ["jpeg", "jpeg2000", "png", "webp", "jpegxl", "jpegxr", "lerc"]


@pytest.mark.parametrize("codec", CODECS)
def test_a_strip_that_claims_to_be_a_large_picture(codec):
    encode = getattr(imagecodecs, f"{codec.replace('2000', '2k')}_encode")
    effort = {"effort": 1} if codec == "jpegxl" else {}
    strip = encode(np.zeros((1800, 1800, 3), "u1"), **effort)
    tifffile.imwrite("a.tif", iter([strip]), shape=(16, 16, 3), dtype="u1", compression=codec)
    assert_refused_cheaply("a.tif")


def test_a_small_picture_in_a_strip_that_claims_to_be_large(monkeypatch):
    tifffile.imwrite("a.tif", VOLUME[0], compression="png", metadata=None)
    with tifffile.TiffFile("a.tif", mode="r+") as tiff:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages.first.tags[name].overwrite(10**4, dtype="I")
    resident = [psutil.Process().memory_info().rss]

    def decode(data, out):
        resident.append(psutil.Process().memory_info().rss)
        return imagecodecs.png_decode(data, out=out)

    monkeypatch.setattr(tifffile.TIFF, "DECOMPRESSORS", {tifffile.COMPRESSION.PNG: decode})
    with pytest.raises(OSError, match="truncated"):
        sw.open("a.tif")[:2, :2].compute()
    assert resident[1] - resident[0] < 10**8


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("layout", [{"rowsperstrip": 16}, {"tile": (16, 32)}])
@pytest.mark.parametrize("samples", [1, 3, 4])
def test_honest_pictures_read_as_in_tifffile(codec, layout, samples):
    if (codec, samples) in (("webp", 1), ("jpeg", 4)):
        samples = 3
    tifffile.imwrite("a.tif", noise((40, 50, samples), "u1").squeeze(), compression=codec, **layout)
    assert_same(sw.open("a.tif"), tifffile.imread("a.tif"))


@pytest.mark.parametrize("codec", ["lzw", "zstd", "zlib", "lzma", "packbits"])
def test_a_strip_that_inflates_is_decoded_no_further_than_it_reaches(codec):
    # PackBits' encoder is very slow on a long run, so its stream is written out.
    encode = getattr(imagecodecs, f"{codec}_encode")
    strip = b"\x81\0" * 2**17 if codec == "packbits" else encode(bytes(2**24))
    tifffile.imwrite("a.tif", iter([strip]), shape=(16, 16), dtype="u1", compression=codec)
    tracemalloc.start()
    try:
        assert not sw.open("a.tif").compute().any()
    except OSError as error:
        assert "a.tif is damaged" in str(error)  # noqa: PT017
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**23


@pytest.mark.parametrize(
    "settings", [{}, {"imagej": True}, {"ome": True}, {"compression": "lzw"}, {"metadata": None}]
)
@pytest.mark.parametrize("share", [0.3, 0.5, 0.8])
def test_a_copy_that_ends_in_zeros(settings, share):
    tifffile.imwrite("a.tif", VOLUME, **settings)
    data = Path("a.tif").read_bytes()
    Path("a.tif").write_bytes(data[: int(share * len(data))].ljust(len(data), b"\0"))
    with pytest.raises(OSError, match=r"a\.tif is damaged"):
        sw.open("a.tif").compute()


def test_pages_in_a_circle():
    tifffile.imwrite("a.tif", noise((150, 2, 2)), metadata=None, photometric="minisblack")
    data = bytearray(Path("a.tif").read_bytes())
    with tifffile.TiffFile("a.tif") as tiff:
        struct.pack_into("<I", data, tiff.pages.next_page_offset, tiff.pages[120].offset)
    Path("a.tif").write_bytes(data)
    with pytest.raises(OSError, match="in a circle"):
        sw.open("a.tif")


@pytest.mark.parametrize("settings", [{}, {"imagej": True}])
def test_a_file_that_its_writer_has_not_closed(settings):
    with tifffile.TiffWriter("a.tif", **settings) as tiff:
        for plane in VOLUME:
            tiff.write(plane, contiguous=True)
        tiff.filehandle.flush()
        with pytest.warns(UserWarning, match="half written"):
            assert_same(sw.open("a.tif"), VOLUME[0])
    assert_same(sw.open("a.tif"), VOLUME)


def test_ome_xml_after_the_last_series_is_no_unfinished_plane():
    with tifffile.TiffWriter("a.ome.tif") as tiff:
        tiff.write(VOLUME), tiff.write(VOLUME[0])
    assert_same(sw.open("a.ome.tif", 1), VOLUME[0])
