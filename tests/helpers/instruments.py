"""TIFF files laid out as microscopes' programs write them."""

import json
import struct
from pathlib import Path

import numpy as np
import tifffile

_SHORT, _LONG, _TEXT, _RATIONAL = 3, 4, 2, 5


def write_micro_manager(path, planes, summary, plane_fields=None):
    """`planes` maps (channel, slice, frame, position) to uint16 pixels, in the order taken."""
    text = json.dumps({"MicroManagerVersion": "2.0", "SlicesFirst": False, **summary}).encode()
    data = bytearray(b"II*\0" + bytes(36) + text + bytes(len(text) % 2))
    notes = json.dumps(plane_fields or {"Camera": "demo"}).encode() + b"\0\0"
    notes_at, one_at = len(data), len(data) + len(notes)
    data += notes + struct.pack("<II", 1, 1)
    link_at, index = 4, b""
    for place, pixels in planes.items():
        rows, columns = pixels.shape
        # Micro-Manager's pages have 13 tags, and tifffile counts on that.
        tags = [
            *((256, _LONG, 1, columns), (257, _LONG, 1, rows), (258, _SHORT, 1, 16)),
            *((259, _SHORT, 1, 1), (262, _SHORT, 1, 1), (273, _LONG, 1, len(data) + 162)),
            *((277, _SHORT, 1, 1), (278, _SHORT, 1, rows), (279, _LONG, 1, pixels.nbytes)),
            *((282, _RATIONAL, 1, one_at), (283, _RATIONAL, 1, one_at), (296, _SHORT, 1, 3)),
            (51123, _TEXT, len(notes) - 1, notes_at),
        ]
        struct.pack_into("<I", data, link_at, len(data))
        index += struct.pack("<5I", *place, len(data))
        data += struct.pack("<H", 13) + b"".join(struct.pack("<HHII", *tag) for tag in tags)
        link_at = len(data)
        data += bytes(4) + pixels.tobytes()
    struct.pack_into("<8I", data, 8, 54773648, len(data), 0, 0, 0, 0, 2355492, len(text))
    Path(path).write_bytes(data + struct.pack("<II", 3453623, len(planes)) + index)


def write_scanimage(path, pages, settings):
    """A BigTIFF of ScanImage 2016 or later, which repeats its settings in the Software tag."""
    text = "\n".join(f"SI.{name} = {value}" for name, value in settings.items())
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for page in pages:
            tiff.write(page, software=text, metadata=None, contiguous=False)


def write_lsm(path, volume, **fields):
    """Slices of one channel, each followed by its thumbnail."""
    info = np.zeros((), np.dtype(tifffile.TIFF.CZ_LSMINFO))
    sizes = dict(zip(("DimensionZ", "DimensionY", "DimensionX"), volume.shape))
    fields |= {"MagicNumber": 50350412, "StructureSize": info.nbytes, **sizes}
    for name, value in (fields | {"DimensionChannels": 1, "DimensionTime": 1}).items():
        info[name] = value
    tag = (34412, "B", info.nbytes, info.tobytes(), True)
    with tifffile.TiffWriter(path) as tiff:
        for plane in volume:
            tiff.write(plane, extratags=[tag], metadata=None)
            tiff.write(plane[::2, ::2], subfiletype=1, metadata=None)


def write_stk(path, volume, z_step, pixel_size):
    """MetaMorph's stack: one page, whose planes follow each other. Sizes are in hundredths."""
    per_plane = [z_step, 100, 2460000, 0, 2460000, 0] * len(volume)
    tags = [(33628, "2I", 4, [1] * 8, True), (33629, "2I", 3 * len(volume), per_plane, True)]
    tifffile.imwrite(path, volume[0], extratags=tags, metadata=None)
    data = bytearray(Path(path).read_bytes() + volume[1:].tobytes())
    with tifffile.TiffFile(path) as tiff:
        settings_at = tiff.pages.first.tags[33628].valueoffset
        type_at = tiff.pages.first.tags[33628].offset + 2
        count_at = tiff.pages.first.tags[33629].offset + 4
    end = len(data)
    struct.pack_into("<8I", data, settings_at, 3, 1, 4, end, 5, end, 6, end + 8)
    struct.pack_into("<H", data, type_at, _LONG)
    struct.pack_into("<I", data, count_at, len(volume))
    Path(path).write_bytes(data + struct.pack("<III3s", pixel_size, 100, 3, b"um\0"))


def write_fluoview(path, pages, dimensions):
    """`dimensions` are a name, length, origin, step and unit each, fastest first."""
    header = np.zeros((), np.dtype(tifffile.TIFF.MM_HEADER))
    header["Dimensions"] = [*dimensions, *[("", 1, 0, 0, "")] * (10 - len(dimensions))]
    tags = [(34361, "B", header.nbytes, header.tobytes(), True), (34362, "d", 8, [0] * 8, True)]
    tifffile.imwrite(path, pages, extratags=tags, metadata=None, photometric="minisblack")
