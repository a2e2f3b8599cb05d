"""Undoes the codecs that zarr would let inflate to any size, with a limit on what they give."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from slabwise.formats.metadata.record import Json
from slabwise.runtime.buffers import allocate
from slabwise.storage import compressors
from slabwise.storage.compressors import DECODERS, Size, check_size, limit_of
from slabwise.storage.files import Bytes, Damaged

_IMAGECODECS = "imagecodecs_"
_KEEPING_THE_SIZE = (
    *("bfloat16", "bitorder", "byteshuffle", "checksum", "cms", "delta", "float24"),
    *("floatpred", "packints", "quantize", "xor"),
)
"""The filters of imagecodecs whose result is at most a few times their input."""


def can_inflate(codec: Json) -> bool:
    """`codec` is a configuration of numcodecs."""
    name = str(codec["id"])
    if name.startswith(_IMAGECODECS):
        return name.removeprefix(_IMAGECODECS) not in _KEEPING_THE_SIZE
    return name == "lzma" or (name in DECODERS and name != "crc32c")


def undo(codecs: Sequence[Json], data: Bytes, size: Size) -> Bytes:
    """`codecs` are in the order of encoding, and the first was given `size` bytes."""
    if not codecs:
        return data
    data = undo(codecs[1:], data, compressors.when_encoded(size))
    name, settings = codecs[0]["id"], codecs[0]
    try:
        if name == "lzma":
            given = {key: settings[key] for key in ("format", "filters") if key in settings}
            return compressors.decode("xz", data, size, **given)
        if name in DECODERS and can_inflate(settings):
            return compressors.decode(name, data, size)
        import numcodecs

        codec = numcodecs.get_codec(settings)
        if can_inflate(settings) and size is not None:
            # imagecodecs stops at the end of a plain buffer, or refuses one that is too small.
            decoded = codec.decode(data, out=allocate((limit_of(size) + 1,)).data)
        else:
            decoded = codec.decode(data)
        values = numcodecs.compat.ensure_ndarray(decoded)
    except (Damaged, MemoryError):
        raise
    except Exception as error:
        raise Damaged(f"{name} cannot decode it ({error})") from None
    check_size(values.nbytes, size)
    return np.frombuffer(values.ravel("A"), np.uint8)
