"""Sizes, counts and names, as people write and read them."""

from __future__ import annotations

import numbers
import re

_SIZE = re.compile(r"(\d+\.?\d*(?:e\d+)?|\.\d+)\s*(?:([kmgt])(i)?)?b?", re.IGNORECASE)


def parse_bytes(size: str | float) -> int:
    """A number of bytes, from a number or from text.

    >>> parse_bytes("256MB"), parse_bytes("1.5 GiB"), parse_bytes(4096)
    (256000000, 1610612736, 4096)
    """
    value = 0.0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        value = float(number) * (1024 if binary else 1000) ** power
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        value = float(size)
    if not 1 <= value < 2**63:
        raise ValueError(f"{size!r} is not a size; write it like '512MB', '4GiB' or 1000000")
    return int(value)


def format_bytes(count: float) -> str:
    """A size in decimal units.

    >>> format_bytes(44e9), format_bytes(550_000), format_bytes(12)
    ('44.0 GB', '550.0 kB', '12 B')
    """
    for power, unit in ((6, "EB"), (5, "PB"), (4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if count >= 0.99995 * 1000**power:
            return f"{count / 1000**power:.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    """A count with its noun, in the singular or the plural.

    >>> counted(1, "chunk"), counted(80000, "chunk")
    ('1 chunk', '80,000 chunks')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    r"""Text from a file or a user, with nothing left in it that a terminal would obey.

    >>> print(printable("µm\x1b[2J"))
    µm\x1b[2J
    """
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
