"""The totals that statistics are made of, and the procedures that several of them share."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from slabwise.array.statistics.frames import Accumulator, Procedure
from slabwise.graph.node import Values
from slabwise.kernels.cpu import jit, sums

Counted = tuple[Values, Values]
"""Distinct values in order, and how often each occurs."""


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Whether a dtype has so few values that each can have a counter."""
    return dtype.kind in "biu" and dtype.itemsize <= 2


def counter_bytes(dtype: np.dtype[Any]) -> int:
    return 8 << (8 * dtype.itemsize)


def _count_codes(is_compiled: bool, values: Values) -> Values:
    codes = values.view(f"u{values.itemsize}")
    if is_compiled:
        return sums.count_codes(codes)
    return np.bincount(codes, minlength=1 << (8 * values.itemsize))


def _distinct(values: Values) -> list[Counted]:
    return [np.unique(values, return_counts=True)]


def _joined(a: Counted, b: Counted) -> Counted:
    values, places = np.unique(np.concatenate([a[0], b[0]]), return_inverse=True)
    counts = np.zeros(len(values), np.int64)
    np.add.at(counts, places, np.concatenate([a[1], b[1]]))
    return values, counts


def _merge_runs(runs: list[Counted], more: list[Counted]) -> list[Counted]:
    """Joins only runs of similar length, which keeps many distinct values from quadratic time."""
    for run in more:
        while runs and len(runs[-1][0]) <= 2 * len(run[0]):
            run = _joined(runs.pop(), run)
        runs.append(run)
    return runs


def count_values(dtype: np.dtype[Any], size: int, uses_counters: bool = True) -> Procedure:
    """Returns `Counted`. `size` is the size of the whole job."""
    if not (uses_counters and is_narrow(dtype)):
        return functools.reduce(_joined, (yield Accumulator(_distinct, _merge_runs)))
    part = functools.partial(_count_codes, jit.is_worth_starting(size))
    counts = yield Accumulator(part, operator.iadd)
    codes = np.flatnonzero(counts)
    values = codes.astype(f"u{dtype.itemsize}").view(dtype)
    order = np.argsort(values)
    return values[order], counts[codes[order]]


def _extremes(values: Values) -> Values:
    return np.array([values.min(), values.max()])


def _outermost(a: Values, b: Values) -> Values:
    return _extremes(np.concatenate([a, b]))


EXTREMES = Accumulator(_extremes, _outermost, is_last=False)
"""The least and the greatest value, or NaN twice."""
