"""What NRRD and MetaImage share: a header of text lines, then values here or in another file."""

from __future__ import annotations

import math
from collections.abc import Iterator

from slabwise.storage.files import File
from slabwise.storage.text import decoded

MAX_TEXT_HEADER_BYTES = 2**24


def header_lines(file: File, start: int = 0) -> Iterator[tuple[str, int]]:
    """Each line without its ending, and the position after it."""
    with file.buffered() as handle:
        handle.seek(position := start)
        while line := handle.readline(MAX_TEXT_HEADER_BYTES + 1):
            if (position := position + len(line)) - start > MAX_TEXT_HEADER_BYTES:
                raise ValueError(
                    f"the header of {file.name} is longer than the limit of "
                    f"{MAX_TEXT_HEADER_BYTES:,} bytes"
                )
            # Nearly every line is ASCII, which saves importing the library. A comment in another
            # code page is no reason to refuse the image.
            text = line.decode() if line.isascii() else decoded(line, file.name, math.inf)
            yield text.rstrip("\r\n"), position


def data_file(header: File, name: str) -> File:
    if name.split()[0].upper() == "LIST" or ("%" in name and len(name.split()) > 3):
        raise ValueError(
            f"{header.name} keeps each slice in a file of its own, which slabwise does not read; "
            "save it as one file"
        )
    return header.sibling(name.replace("\\", "/"))
