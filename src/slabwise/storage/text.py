"""Turns the bytes of a file that does not state its encoding into text."""

from __future__ import annotations

import codecs

_PREFERENCE = {
    "utf_32": 0,
    "utf_16": 0,
    "utf_8": 1,
    "cp1252": 2,
    "latin_1": 3,
    "utf_16_le": 4,
    "utf_16_be": 4,
}
"""The first two need a byte order mark, and Latin-1 has the five bytes that Windows-1252 lacks.

The library's own ranking is made for prose. It reads many a short table as Chinese in UTF-16.
"""
_MOST_MESS = 3.2
"""On the library's scale, numbers and symbols seldom pass 3, and UTF-16 read as bytes is 4."""


def decoded(data: bytes, name: str, most_mess: float = _MOST_MESS) -> str:
    """The text of the file called `name`, without a byte order mark.

    >>> [decoded("5 µm".encode(encoding), "a.txt") for encoding in ("utf-8", "utf-16", "cp1252")]
    ['5 µm', '5 µm', '5 µm']
    """
    import charset_normalizer

    # In a file that is not all UTF-8, the mark would become part of the first word.
    data = data.removeprefix(codecs.BOM_UTF8)
    matches = charset_normalizer.from_bytes(
        data, threshold=most_mess, cp_isolation=list(_PREFERENCE), preemptive_behaviour=False
    )
    if not (fitting := [each for match in matches for each in match.could_be_from_charset]):
        raise ValueError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    return data.decode(min(fitting, key=_PREFERENCE.__getitem__))
