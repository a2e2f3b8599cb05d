"""Counts each variant's alleles, for all cohorts in one pass over its calls."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.jit import on_arrays
from slabwise.kernels.cpu.pointers import pointer

_MOST_SCANNED = 8


def _scan_for_each(calls: Any, out: Any) -> int:
    """For one cohort and few alleles, a vectorised pass for each is quickest."""
    beyond, alleles, width = 0, out.shape[1], calls.shape[1]
    for row in range(len(calls)):
        line, top = calls[row], calls[row, 0]
        for at in range(width):
            top = max(top, line[at])
        beyond += top >= alleles
        for allele in range(alleles):
            count, wanted = np.int32(0), calls.dtype.type(allele)
            for at in range(width):
                count = np.int32(count + (line[at] == wanted))
            out[row, allele] = count
    return beyond


def _tally(calls: Any, bases: Any, slots: Any, out: Any) -> int:
    """A cohort has a slot for each allele, one before them for missing calls, and one after them.

    `bases` has the slot of allele 0 for each call of a row. The last cohort is those left out.
    """
    beyond, (cohorts, alleles) = 0, out.shape[1:]
    counts, firsts = pointer(slots.ctypes.data, np.int32), pointer(bases.ctypes.data, np.int32)
    for row in range(len(calls)):
        line, found = calls[row], pointer(out[row].ctypes.data, np.int32)
        for at in range(len(slots)):
            counts[at] = 0
        for at in range(calls.shape[1]):
            counts[firsts[at] + min(max(np.int64(line[at]), -1), alleles)] += 1
        for cohort in range(cohorts):
            first = cohort * (alleles + 2) + 1
            beyond += counts[first + alleles]
            for allele in range(alleles):
                found[cohort * alleles + allele] = counts[first + allele]
    return beyond


def count(calls: NDArray[Any], cohorts: NDArray[Any], out: NDArray[np.int32]) -> bool:
    """Counts the calls into `out`, and returns False if one names an allele that `out` lacks.

    `calls` has the axes (variants, columns), and `out` (variants, cohorts, alleles). `cohorts` has
    the cohort of each column, or -1 for a column that is left out.
    """
    _, cohort_count, alleles = out.shape
    if cohort_count == 1 and alleles <= _MOST_SCANNED and not cohorts.any():
        return not on_arrays(_scan_for_each, [calls], [out[:, 0]])
    bases = (cohorts % (cohort_count + 1) * (alleles + 2) + 1).astype(np.int32)
    slots = np.empty((cohort_count + 1) * (alleles + 2), np.int32)
    return not on_arrays(_tally, [calls, bases], [slots, out])
