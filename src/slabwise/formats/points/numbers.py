"""Turns a column of text into numbers, with a decimal point or a decimal comma."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MISSING = frozenset(("", "nan", "na", "n/a", "#n/a", "null", "none", "-"))
_SAMPLED_ROWS = 2000
_SPACES = str.maketrans({"\u2212": "-", "\xa0": "", "\u202f": "", "'": "", "\u2019": ""})


def _pattern(point: str, group: str) -> re.Pattern[str]:
    whole = rf"(\d*|[1-9]\d{{0,2}}([{group} ]\d{{3}})+)"
    return re.compile(rf"[+-]?{whole}([{point}]\d*)?([eE][+-]?\d+)?", re.ASCII)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def decimal_mark(columns: Sequence[Sequence[str]], delimiter: str | None) -> str:
    """The mark that most of the numbers which could have only one of them have."""
    votes = {".": 0, ",": 0}
    has_commas = False
    for cell in itertools.chain.from_iterable(column[:_SAMPLED_ROWS] for column in columns):
        text = cell.strip().translate(_SPACES)
        fits = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(text)]
        has_commas |= len(fits) == 2 and "," in text
        if len(fits) == 1 and any(map(str.isdigit, text)):
            votes[fits[0]] += 1
    # Only thousands or three decimals can tie. A table with commas between its cells has points.
    return (
        ","
        if votes[","] > votes["."] or (votes[","] == votes["."] and has_commas and delimiter != ",")
        else "."
    )


def to_numbers(cells: Sequence[str], mark: str) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """The numbers, with NaN where there is none, and which cells hold some other text."""
    is_text = np.zeros(len(cells), bool)
    joined = "".join(cells)
    if not re.search("[,_]" if mark == "." else "[._]", joined):
        plain = cells if mark == "." else [cell.replace(",", ".") for cell in cells]
        for dtype in (np.int64, np.float64):
            try:
                return np.fromiter(
                    map(int if dtype is np.int64 else float, plain), dtype, len(cells)
                ), is_text
            except (ValueError, OverflowError):
                pass
    values, are_whole = np.full(len(cells), np.nan), True
    for i, cell in enumerate(cells):
        text = cell.strip().translate(_SPACES)
        if _PATTERNS[mark].fullmatch(text) and re.search(r"^[^eE]*\d", text):
            text = re.sub(r"[ .]" if mark == "," else "[ ,]", "", text).replace(",", ".")
            values[i], are_whole = float(text), are_whole and text.lstrip("+-").isdigit()
        else:
            is_text[i], are_whole = text.casefold() not in MISSING, False
    return values.astype(np.int64) if are_whole and np.abs(values).max(
        initial=0
    ) < 2**53 else values, is_text
