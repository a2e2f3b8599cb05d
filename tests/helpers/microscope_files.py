"""Writes small LIF and Imaris files, for which there is no writing library."""

import struct
from pathlib import Path
from xml.sax.saxutils import quoteattr

import h5py
import numpy as np

_LIF_NUMBERS = {"X": 1, "Y": 2, "Z": 3, "T": 4, "M": 10}


def _lif_image(number, name, values, letters, extra=""):
    """Lengths are 2 micrometres or seconds apart. S is blue, green and red."""
    dimensions, channels = "", [(0, 0)]
    for letter, length, stride in zip(letters, values.shape, values.strides):
        if letter in "CS":
            channels = [(3 - c if letter == "S" else 0, c * stride) for c in range(length)]
            continue
        unit, size = ("s", 2) if letter == "T" else ("m", 2e-6)
        dimensions += (
            f'<DimensionDescription DimID="{_LIF_NUMBERS[letter]}" NumberOfElements="{length}" '
            f'Origin="0" Length="{size * (length - 1)}" Unit="{unit}" BitInc="0" '
            f'BytesInc="{stride}"/>'
        )
    described = "".join(
        f'<ChannelDescription DataType="0" ChannelTag="{tag}" Resolution="{8 * values.itemsize}" '
        'NameOfMeasuredQuantity="" Min="0" Max="255" Unit="" LUTName="Gray" IsLUTInverted="0" '
        f'BytesInc="{offset}" BitInc="0"><ChannelProperty><Key>DyeName</Key>'
        f"<Value>Leica/dye {c}</Value></ChannelProperty></ChannelDescription>"
        for c, (tag, offset) in enumerate(channels)
    )
    return (
        f"<Element Name={quoteattr(name)}><Data><Image><ImageDescription><Channels>{described}"
        f"</Channels><Dimensions>{dimensions}</Dimensions></ImageDescription>{extra}</Image></Data>"
        f'<Memory Size="{values.nbytes}" MemoryBlockID="MemBlock_{number}"/></Element>'
    )


def write_lif(path, images, missing_bytes=0, prologue=""):
    """`images` maps names to values, their axes' letters, and perhaps more XML.

    Values that are a view of a wider array are stored with that array's gaps.
    """
    elements = "".join(_lif_image(n, name, *own) for n, (name, own) in enumerate(images.items()))
    text = (
        f'{prologue}<LMSDataContainerHeader Version="2"><Element Name="project"><Children>'
        f"{elements}</Children></Element></LMSDataContainerHeader>"
    )
    data = struct.pack("<IIBI", 0x70, 2 * len(text) + 5, 0x2A, len(text)) + text.encode("utf-16-le")
    for number, (values, *_) in enumerate(images.values()):
        stored = (values if values.flags.c_contiguous else values.base).tobytes()
        name, stored = f"MemBlock_{number}", stored[: len(stored) - missing_bytes]
        data += struct.pack("<IIBQBI", 0x70, 0, 0x2A, len(stored), 0x2A, len(name))
        data += name.encode("utf-16-le") + stored
    Path(path).write_bytes(data)


def write_imaris(path, values, extent):
    """`values` are (t, c, z, y, x). Two levels, which are padded to whole chunks as Imaris does."""

    def describe(group, **fields):
        for name, value in fields.items():
            group.attrs[name] = np.frombuffer(str(value).encode("cp1252"), "S1")

    with h5py.File(path, "w") as file:
        for level, own in enumerate((values, values[..., ::2, ::2])):
            for t, c in np.ndindex(own.shape[:2]):
                group = file.create_group(
                    f"DataSet/ResolutionLevel {level}/TimePoint {t}/Channel {c}"
                )
                padded = np.pad(own[t, c], [(0, -n % 8) for n in own.shape[2:]], constant_values=9)
                group.create_dataset("Data", data=padded, chunks=(8, 8, 8), compression="gzip")
                describe(group, **{f"ImageSize{n}": s for n, s in zip("ZYX", own.shape[2:])})
        ends = {f"ExtMax{n}": 10 + size for n, size in enumerate(extent[::-1])}
        starts = {f"ExtMin{n}": 10 for n in range(3)}
        describe(file.create_group("DataSetInfo/Image"), Unit="µm", **starts, **ends)
        times = {f"TimePoint{t + 1}": f"2020-01-01 00:{t:02}:00.000" for t in range(len(values))}
        describe(file.create_group("DataSetInfo/TimeInfo"), **times)
        for c in range(values.shape[1]):
            describe(file.create_group(f"DataSetInfo/Channel {c}"), Name=f"dye {c}", Color="0 1 0")
