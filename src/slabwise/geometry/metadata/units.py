"""Units of length and time, under the names that OME-Zarr gives them."""

from __future__ import annotations

# Each name, with its size in millimetres or seconds, its symbol, and other spellings.
_LENGTHS: dict[str, tuple[float, str, *tuple[str, ...]]] = {
    "picometer": (1e-9, "pm"),
    "angstrom": (1e-7, "Å", "\u212b"),
    "nanometer": (1e-6, "nm"),
    "micrometer": (1e-3, "µm", "\u03bcm", "um", "micron"),
    "millimeter": (1.0, "mm"),
    "centimeter": (10.0, "cm"),
    "inch": (25.4, "in", "inches"),
    "meter": (1e3, "m"),
}
_TIMES: dict[str, tuple[float, str, *tuple[str, ...]]] = {
    "nanosecond": (1e-9, "ns"),
    "microsecond": (1e-6, "µs", "\u03bcs", "us", "usec"),
    "millisecond": (1e-3, "ms", "msec"),
    "second": (1.0, "s", "sec"),
    "minute": (60.0, "min"),
    "hour": (3600.0, "h", "hr"),
    "day": (86400.0, "d"),
}
_UNITS = _LENGTHS | _TIMES
_NAMES = {spelling: name for name, (_, *others) in _UNITS.items() for spelling in (name, *others)}
_NO_UNITS = ("", "pixel", "pixels", "px", "unknown", "none", "reference frame")
UNKNOWN_UNIT = "physical units"
"""For a table's coordinates that follow a spacing which has no unit."""


def unit_name(text: object) -> str | None:
    """The full name of a unit. One that we do not know stays as it is.

    >>> unit_name("µm"), unit_name("Microns"), unit_name("pixel"), unit_name("Hz")
    ('micrometer', 'micrometer', None, 'Hz')
    """
    if not isinstance(text, str) or (text := text.strip()).lower() in _NO_UNITS:
        return None
    # Case matters in a symbol, as in Mm and mm, but not in a word.
    word = text.lower().replace("metre", "meter").removesuffix("s") if len(text) > 3 else text
    return _NAMES.get(text) or _NAMES.get(word, text)


def symbol(unit: str | None) -> str | None:
    known = _UNITS.get(unit_name(unit) or "")
    return known[1] if known else None


def millimetres_in(unit: str | None) -> float | None:
    known = _LENGTHS.get(unit_name(unit) or "")
    return known[0] if known else None


def seconds_in(unit: str | None) -> float | None:
    known = _TIMES.get(unit_name(unit) or "")
    return known[0] if known else None


def conversion(unit: str | None, into: str | None) -> float | None:
    """What a number in `unit` is multiplied by. None unless both are lengths, or both times."""
    for measure in (millimetres_in, seconds_in):
        if (given := measure(unit)) and (wanted := measure(into)):
            return given / wanted
    return None
