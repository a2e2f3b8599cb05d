"""Puts slabwise's functions in the place of SciPy's, over sources in chunks of three.

Three departures concern the form of a call, and so nearly every test. They are bridged here, so
that those tests still check our values.
"""

import functools
import inspect
import math
import sys
import warnings

import numpy as np
from scipy import ndimage

import slabwise as sw
from slabwise.geometry.tuning import tuning

CHUNK_EDGE = 3
OTHER_MEANING = {"histogram"}
"""These are NumPy's functions in slabwise, and not SciPy's of the same name."""
NAMES = sorted({*ndimage.__all__} & {*sw.__all__} - OTHER_MEANING)
_ALIASES = {"sum": "sum_labels"}
_REGIONS = 4
_SOURCES = ("input", "mask", "labels")

FILLED_OUTPUT = "`output` can only be a dtype"
PAIR = "returns the labels alone, not a pair"
OTHER_ERROR = "A bad argument raises `ValueError` or `TypeError`"
BRIDGED = (FILLED_OUTPUT, PAIR, OTHER_ERROR)

used = set()
"""What the running test has called: names of our functions, and the bridges that they needed."""


class _InThrees:
    def __init__(self, values):
        self._values, self.shape, self.dtype = values, values.shape, values.dtype
        self.chunks = (CHUNK_EDGE,) * values.ndim

    def __getitem__(self, box):
        return self._values[box]


def _cut_into_regions(source):
    """SciPy's arrays are tiny, and each would otherwise be one region without any seam."""
    size_bytes = math.prod(source.shape) * source.dtype.itemsize
    tuning.region_bytes = tuning.label_tile_bytes = max(size_bytes // _REGIONS, 1)
    tuning.smallest_shared_work = tuning.smallest_shared_bytes = 1
    tuning.least_regions = _REGIONS


def _computed(result):
    if isinstance(result, tuple):
        return tuple(map(_computed, result))
    return result.compute() if isinstance(result, sw.Array) else result


class Swapped:
    """Calls our function with the arguments of SciPy's, and gives the result in SciPy's form."""

    def __init__(self, name):
        self._name, self._theirs = name, getattr(ndimage, name)
        self._ours = getattr(sw, _ALIASES.get(name, name))
        functools.update_wrapper(self, self._theirs)

    # SciPy's tests look each function up in a table of what it supports.
    def __hash__(self):
        return hash(self._theirs)

    def __eq__(self, other):
        return other is self or other is self._theirs

    def __call__(self, *arguments, **keywords):
        if sys._getframe(1).f_globals["__name__"].startswith("slabwise."):
            return self._theirs(*arguments, **keywords)
        if arguments and isinstance(arguments[0], sw.Array):
            # This is a test's own derivative, which one of our functions has called.
            return self._ours(*arguments, **keywords)
        used.add(self._name)
        try:
            return self._call_ours(arguments, keywords)
        except (ValueError, TypeError) as error:
            theirs = self._error_of_scipy(arguments, keywords)
            if theirs is None:
                raise
            if (type(theirs), str(theirs)) != (type(error), str(error)):
                used.add(OTHER_ERROR)
            raise theirs from error

    def _error_of_scipy(self, arguments, keywords):
        try:
            with warnings.catch_warnings(action="ignore"):
                self._theirs(*arguments, **keywords)
        except Exception as error:
            return error
        return None

    def _call_ours(self, arguments, keywords):
        given = inspect.signature(self._theirs).bind(*arguments, **keywords).arguments
        given |= given.pop("kwargs", {})
        for name in _SOURCES:
            if given.get(name) is not None:
                given[name] = _InThrees(np.asarray(given[name]))
        _cut_into_regions(given["input"])
        output = given.get("output")
        if fills := isinstance(output, np.ndarray):
            used.add(FILLED_OUTPUT)
            given["output"] = output.dtype.str
        lazy = self._ours(**given)
        result = _computed(lazy)
        if fills:
            if output.shape != result.shape:
                raise ValueError(f"the output has the shape {output.shape}, not {result.shape}")
            output[...], result = result, output
        if self._name != "label":
            return result
        used.add(PAIR)
        return lazy.count if fills else (result, lazy.count)


def swap():
    for name in (*NAMES, *_ALIASES):
        setattr(ndimage, name, Swapped(name))
