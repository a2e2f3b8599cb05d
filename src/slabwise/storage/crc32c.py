"""Finds a compiled CRC-32C, which is the checksum of Zarr's chunks and shard indexes.

google-crc32c has no compiled build for free-threaded Python, and its fallback in Python does only
about 3 MB/s. The function in imagecodecs stands in for it there.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from slabwise.geometry.messages.warning import ignoring_warnings, warn

Crc32c = Callable[[Any], int]

_CHECK_TEXT, _CHECK_VALUE = b"123456789", 0xE3069283


@functools.cache
def fastest() -> Crc32c:
    with ignoring_warnings(RuntimeWarning):
        import google_crc32c

    usual: Crc32c = google_crc32c.value
    if google_crc32c.implementation == "c":
        return usual
    # Older versions of imagecodecs lack the function, or give values that are not the standard's.
    with contextlib.suppress(AttributeError, ImportError):
        import imagecodecs

        other: Crc32c = imagecodecs.isal_crc32c
        if other(_CHECK_TEXT) == _CHECK_VALUE:
            return other
    warn(
        "checksums are computed in pure Python, which makes saving and reading Zarr very slow; "
        "upgrade imagecodecs, or install a compiled build of google-crc32c"
    )
    return usual
