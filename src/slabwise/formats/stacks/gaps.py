"""Notices a numbered series that is out of order, or lacks a file, which shifts all later ones."""

from __future__ import annotations

import datetime
import itertools
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.geometry.messages.warning import warn

_NUMBER = re.compile("([0-9]+)")
_SIGNED_DECIMAL = re.compile(r"((?:(?<!\d)-)?(?:(?<!\d\.)\d+\.\d+(?!\.?\d)|\d+))", re.ASCII)
"""Neither the hyphen of 3-4 nor the dots of 1.2.3 are part of a number."""
_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_.y]?(\d\d)[-_.m]?(\d\d)(?!\d)", re.ASCII)

_Index = tuple[int, ...]


def in_checked_order(name: str, paths: list[str]) -> list[str]:
    """`paths` are in natural order, which takes z0.25 to come after z0.5, and z-6 after z0."""
    by_value, is_even = _by_value(paths)
    if by_value != paths and is_even:
        return by_value
    if by_value != paths:
        early, late = next(pair for pair in zip(paths, by_value) if pair[0] != pair[1])
        warn(
            f"{name} is read with {early} before {late}, since a hyphen or a dot may only separate "
            "numbers. If they are negative or decimal, give the files as a list"
        )
    elif gap := find_gap(paths):
        warn(
            f"there is a gap in the numbers of {name}: a file seems to be missing after {gap}, "
            "which shifts all later ones. If that is meant, give the files as a list"
        )
    return paths


def _by_value(paths: list[str]) -> tuple[list[str], bool]:
    """Sorted by signed and decimal numbers, and whether those go up evenly, which is no chance."""
    start = len(os.path.commonpath(paths))
    if not re.search("-[0-9]|[0-9][.][0-9]", "/".join(path[start:] for path in paths)):
        return paths, False
    rows: list[list[Any]] = [_SIGNED_DECIMAL.split(path[start:].casefold()) for path in paths]
    series = defaultdict(list)
    for row in rows:
        series[tuple(row[::2])].append(row)
    are_even = []
    for alike in series.values():
        for i in range(1, len(alike[0]), 2):
            # A hyphen that all names have is a separator.
            is_separator = all(row[i].startswith("-") for row in alike)
            digits_start = 1 if is_separator else 0
            is_plain = all(row[i][digits_start:].isdigit() for row in alike)
            for row in alike:
                row[i - 1] += "-" if is_separator else ""
                row[i] = abs(float(row[i])) if is_separator else float(row[i])
            if not is_plain and len(values := sorted({row[i] for row in alike})) > 1:
                steps = np.diff(values)
                are_even.append(len(steps) > 1 and np.allclose(steps, steps[0], 0.05, 0))
    # Versions such as 1.1 and 1.10 have the same value.
    if not are_even or len(set(map(tuple, rows))) < len(rows):
        return paths, False
    return [path for _, path in sorted(zip(rows, paths))], all(are_even)


def find_gap(paths: Sequence[str]) -> str | None:
    """The path after which one is missing. Numbers that do not count, such as times, have no gaps.

    >>> find_gap(["z0.tif", "z10.tif", "z30.tif"]), find_gap(["405.tif", "488.tif", "561.tif"])
    ('z10.tif', None)
    >>> find_gap(["t0_c0.tif", "t0_c1.tif", "t1_c1.tif", "t2_c0.tif", "t2_c1.tif"])
    't0_c1.tif'
    """
    if len(paths) < 3:
        return None
    by_index = _indices(paths)
    fields = [sorted(set(values)) for values in zip(*by_index)]
    # A field that numbers every file decides alone, whatever else the names hold.
    counters = [i for i, values in enumerate(fields[1:], 1) if len(values) == len(by_index)]
    befores = {i: _before_gap(fields[i]) for i in counters or range(1, len(fields))}
    if any(befores[i] is None and _is_counting(fields[i]) for i in counters):
        return None
    for i, before in befores.items():
        # Minutes start again within a series, and what they skip then is no gap.
        wraps = i in counters and len(fields[0]) == 1 and fields[i] != [n[i] for n in by_index]
        if before is not None and not wraps:
            return next(path for index, path in reversed(by_index.items()) if index[i] == before)
    return _before_hole(by_index, fields)


def _indices(paths: Sequence[str]) -> dict[_Index, str]:
    """A number for the text of each path, and then the numbers in it.

    Files with more or fewer numbers than most have are not part of the series.
    """
    start = len(os.path.commonpath(paths))
    rows = [_NUMBER.split(_DATE.sub(_day_number, path[start:])) for path in paths]
    texts: dict[str, int] = {}
    found = {}
    for path, row in zip(paths, _without_stamps(rows)):
        # A minus sign does not make another series.
        text = texts.setdefault("0".join(row[::2]).replace("-", ""), len(texts))
        found[text, *map(int, row[1::2])] = path
    usual = Counter(map(len, found)).most_common(1)[0][0]
    return {index: path for index, path in found.items() if len(index) == usual}


def _day_number(date: re.Match[str]) -> str:
    try:
        return str(datetime.date(*map(int, date.groups())).toordinal())
    except ValueError:
        return date[0]


def _without_stamps(rows: list[list[str]]) -> list[list[str]]:
    """Names end at the first number that tells them all apart, unless the last one counts too.

    What follows is a time stamp or a random identifier.
    """
    lengths = set(map(len, rows))
    lasts = [int(row[-2]) for row in rows if len(row) > 1]
    if len(lengths) == 1 and min(_steps(lasts), default=0) > 0:
        return rows
    for end in range(2, max(lengths), 2):
        if len({tuple(row[:end]) for row in rows}) == len(rows):
            return [row[:end] for row in rows]
    return rows


def _steps(values: list[int]) -> list[int]:
    return [b - a for a, b in itertools.pairwise(values)]


def _is_counting(values: list[int]) -> bool:
    """Whether they go up in multiples of one step, and mostly by that step or twice it."""
    steps = _steps(values)
    step = min(steps, default=0)
    is_near = 2 * sum(each <= 2 * step for each in steps) >= len(steps)
    return step == math.gcd(*steps) and is_near


def _before_gap(values: list[int]) -> int | None:
    if not _is_counting(values):
        return None
    step = min(steps := _steps(values), default=0)
    if len(set(steps)) > 1 and all(value >= 100 and value % 100 < 60 for value in values):
        # On a clock, 1300 follows 1259.
        ticks = [value // 10**4 * 3600 + value // 100 % 100 * 60 + value % 100 for value in values]
        if min(_steps(ticks)) == step and _is_counting(ticks):
            steps = _steps(ticks)
    return next((value for value, each in zip(values, steps) if each > step), None)


def _before_hole(by_index: dict[_Index, str], fields: list[list[int]]) -> str | None:
    """Where names have several fields, and the files fill most of the grid that those span."""
    if math.prod(map(len, fields)) >= 2 * len(by_index):
        return None
    before, last = None, max(by_index)
    for index in itertools.product(*fields):
        if index not in by_index and before and index < last:
            return before
        before = by_index.get(index)
    return None
