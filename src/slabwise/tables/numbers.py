"""Turns a column of text into numbers, with a decimal point or a decimal comma."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MISSING = frozenset(("", "nan", "na", "n/a", "#n/a", "null", "none", "-"))
_SAMPLED_ROWS = 2000
_EXACT_IN_A_FLOAT = 2**53
_WHOLE = re.compile(r"([+-]?\d{1,400})(\.0*)?")
_ZERO_PADDED = re.compile(r"^[ +-]*0\d+ *$", re.MULTILINE)
_SPACES = str.maketrans({"\u2212": "-", "\xa0": "", "\u202f": "", "'": "", "\u2019": ""})


def _pattern(point: str, group: str) -> re.Pattern[str]:
    whole = rf"(\d*|[1-9]\d{{0,2}}([{group} ]\d{{3}})+)"
    return re.compile(rf"[+-]?{whole}([{point}]\d*)?([eE][+-]?\d+)?", re.ASCII)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def decimal_mark(columns: Sequence[Sequence[str]], delimiter: str | None) -> str:
    """Whether a table writes its decimals with "." or with ",".

    Each number that can be read in only one way, such as `1,5`, is a vote. If the votes tie, a
    coordinate such as `1,234` is read as 1.234, unless commas separate the columns.
    """
    votes = {".": 0, ",": 0}
    has_commas = False
    for cell in itertools.chain.from_iterable(column[:_SAMPLED_ROWS] for column in columns):
        text = cell.strip().translate(_SPACES)
        fits = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(text)]
        has_commas |= len(fits) == 2 and "," in text
        if len(fits) == 1 and any(map(str.isdigit, text)):
            votes[fits[0]] += 1
    # Only thousands or three decimals can tie. A table with commas between its cells has points.
    if votes[","] == votes["."]:
        return "," if has_commas and delimiter != "," else "."
    return max(votes, key=votes.__getitem__)


def to_numbers(cells: Sequence[str], mark: str) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """The cells as numbers, with NaN for the rest, and a mask of the cells that hold other text."""
    is_text = np.zeros(len(cells), bool)
    joined = "".join(cells)
    if not re.search("[,_]" if mark == "." else "[._]", joined):
        plain = cells if mark == "." else [cell.replace(",", ".") for cell in cells]
        for parse, dtype in ((int, np.int64), (float, np.float64)):
            with contextlib.suppress(ValueError, OverflowError):
                return np.fromiter(map(parse, plain), dtype, len(cells)), is_text
    values, are_whole = np.full(len(cells), np.nan), True
    for i, cell in enumerate(cells):
        if (text := _plain(cell, mark)) is not None:
            values[i], are_whole = float(text), are_whole and text.lstrip("+-").isdigit()
        else:
            is_text[i], are_whole = not _is_missing(cell), False
    is_exact = are_whole and np.abs(values).max(initial=0) < _EXACT_IN_A_FLOAT
    return values.astype(np.int64) if is_exact else values, is_text


def _is_missing(cell: str) -> bool:
    return cell.strip().translate(_SPACES).casefold() in MISSING


def _plain(cell: str, mark: str) -> str | None:
    """A number in Python's spelling, or None for any other text."""
    text = cell.strip().translate(_SPACES)
    if not (_PATTERNS[mark].fullmatch(text) and re.search(r"^[^eE]*\d", text)):
        return None
    return re.sub(r"[ .]" if mark == "," else "[ ,]", "", text).replace(",", ".")


def whole_number(cell: str, mark: str) -> int | None:
    """The exact value of a cell such as 12 or 12.0, or None if it holds anything else."""
    match = _WHOLE.fullmatch(_plain(cell, mark) or "")
    return int(match[1]) if match else None


def to_column(cells: Sequence[str], mark: str) -> Any:
    """The cells as numbers if that loses nothing, and otherwise as text.

    For example, a column with `007` stays text, since that is a name and `7` would be another.
    """
    if not to_numbers(cells[:100], mark)[1].any():
        values, is_text = to_numbers(cells, mark)
        if not is_text.any() and not _ZERO_PADDED.search("\n".join(cells)):
            exact = values if values.dtype.kind == "i" else _without_rounding(values, cells, mark)
            if exact is not None:
                return exact
    return [cell.strip() or None for cell in cells]


def _without_rounding(values: NDArray[Any], cells: Sequence[str], mark: str) -> Any:
    """The floats, or integers if a float would round one of them. None if neither is exact."""
    import pandas as pd

    large = np.flatnonzero(np.abs(values) >= _EXACT_IN_A_FLOAT).tolist()
    if any(np.isinf(values[i]) and any(map(str.isdigit, cells[i])) for i in large):
        return None
    long = {i: n for i in large if (n := whole_number(cells[i], mark)) is not None}
    if not long:
        return values
    is_blank, numbers = np.isnan(values), [whole_number(cell, mark) for cell in cells]
    present = [number for number in numbers if number is not None]
    if len(present) + is_blank.sum() == len(cells):
        for dtype, nullable in ((np.int64, "Int64"), (np.uint64, "UInt64")):
            if np.iinfo(dtype).min <= min(present) and max(present) <= np.iinfo(dtype).max:
                return pd.array(numbers, nullable) if is_blank.any() else np.array(present, dtype)
    return values if all(int(values[i]) == number for i, number in long.items()) else None
