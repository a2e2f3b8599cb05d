"""Parses the XML in a file's metadata. Entities are refused, since they can expand without end."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from xml.etree.ElementTree import Element, ParseError

from slabwise.formats.metadata.record import broken


def parsed(text: str | bytes, name: str) -> Element:
    from defusedxml.ElementTree import fromstring

    try:
        root: Element = fromstring(text)
    except (ParseError, ValueError, LookupError) as error:
        raise broken(name, f"its XML is truncated, or is refused ({error!r})") from None
    return root


@contextlib.contextmanager
def naming_malformed(name: str) -> Iterator[None]:
    """Surrounds code that takes fields from metadata without checking each of them."""
    try:
        yield
    except (AttributeError, TypeError, ValueError, LookupError, ArithmeticError) as error:
        if name in str(error):
            raise
        raise broken(name, f"a field is missing or malformed ({error!r})") from None
