"""The failures that end in one line, and not in a traceback."""

from __future__ import annotations

from slabwise.geometry.messages.text import printable

EXPECTED = (OSError, ValueError, TypeError, LookupError, MemoryError, ArithmeticError, ImportError)


def message_of(error: BaseException) -> str:
    text = str(error) or type(error).__name__
    if isinstance(error, KeyError) and error.args:
        text = str(error.args[0])
    elif isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return printable("; ".join([text, *getattr(error, "__notes__", ())]))
