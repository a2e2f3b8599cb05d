"""FreeSurfer's MGH and MGZ. nibabel parses the header, and we read the values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from slabwise.formats.bases.raw import RawReader, StreamReader, content_head
from slabwise.formats.container import Opened
from slabwise.formats.metadata.record import broken
from slabwise.geometry.metadata.placing import placed, stated_axis
from slabwise.geometry.metadata.space import Meta
from slabwise.storage.files import Damaged, File
from slabwise.storage.inflate import GZIP_MAGIC, head_of

_HEADER_BYTES = 284
_MOST_INFLATED_BYTES = 2**22
"""The time step follows the values, so it is read only from an MGZ file up to this size."""


def open_image(file: File, scene: int, level: int) -> Opened:
    from nibabel.freesurfer.mghformat import MGHHeader

    is_gzip = file.head(2) == GZIP_MAGIC
    head = content_head(file, _HEADER_BYTES, is_gzip)
    if len(head) < _HEADER_BYTES:
        raise Damaged("it is truncated within its header")
    # The upper bytes of the version may hold an intent.
    if head[3] != 1:
        raise ValueError(f"{file.name} is not an MGH file")
    try:
        header: Any = MGHHeader(head, check=False)
        shape, dtype = tuple(map(int, header.get_data_shape())), header.get_data_dtype()
    except KeyError as error:
        raise broken(file.name, f"its data type {error} is unknown") from None
    make, name = (StreamReader, "MGH, gzip") if is_gzip else (RawReader, "MGH")
    reader = make([file], name, _HEADER_BYTES, shape, dtype, True)
    axes = [stated_axis(letter, step, "mm") for letter, step in zip("xyz", header["delta"])]
    if len(shape) > 3:
        end, footer = _HEADER_BYTES + math.prod(shape) * dtype.itemsize, b""
        if not is_gzip and file.size >= end + 4:
            footer = file.read(end, 4).tobytes()
        elif is_gzip and end <= _MOST_INFLATED_BYTES:
            footer = head_of(file, 0, "gzip", end + 4)[end:]
        axes.append(stated_axis("t", np.frombuffer(footer.ljust(4, b"\0"), ">f4")[0], "ms"))
    return reader, placed(Meta(tuple(axes)), np.array(header.get_affine(), float))
