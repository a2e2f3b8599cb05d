"""Builds the node that interpolates along each axis, for both `zoom` and `resample`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array import elementwise as each
from slabwise.array.routines.joining import constant
from slabwise.array.wrapping import from_node
from slabwise.geometry.interpolation.sampling import Sampling
from slabwise.geometry.metadata.space import Meta
from slabwise.graph.barriers.barrier import Stored
from slabwise.graph.node import Node, Values
from slabwise.image.transform.separable import Separable

_LARGEST_WINDOW = 2**19
"""The most input values that one output may need. Beyond it, axes are shrunk one at a time."""


def interpolated(
    name: str, source: Node, samplings: dict[int, Sampling], dtype: np.dtype[Any], cval: Any
) -> Node:
    """The node that applies one `Sampling` to each of some axes of `source`, and gives `dtype`."""
    shape = tuple(samplings[i].length if i in samplings else n for i, n in enumerate(source.shape))
    if 0 in shape:
        return constant(np.zeros((), dtype), shape)
    if not source.size:
        raise ValueError(f"cannot {name} the empty shape {source.shape} to {shape}")
    if dtype != source.dtype and {dtype.kind, source.dtype.kind} - set("biufc"):
        raise TypeError(f"{name} converts only between numbers, not {source.dtype} to {dtype}")
    only_copies = all(sampling.only_copies for sampling in samplings.values())
    if only_copies and source.dtype.kind in "iu" and dtype.kind in "iu" and dtype != source.dtype:
        source = each.apply("saturate", _saturated, [from_node(source)], dtype=dtype).node
    if only_copies and dtype == source.dtype:
        return Separable(name, source, samplings, dtype, cval) if samplings else source
    refuse_extended(name, dtype)
    return by_parts(
        source, dtype, cval, lambda part, real, value: _staged(name, part, samplings, real, value)
    )


def sampled_meta(meta: Meta, only_copies: bool) -> Meta:
    """The result's metadata. Attributes about the values stay if those were only copied."""
    return replace(meta, fill_value=None) if only_copies else meta.with_new_values()


def refuse_extended(name: str, dtype: np.dtype[Any]) -> None:
    """Raises for floats wider than float64, which is the type that the kernels add in."""
    if dtype.kind in "fc" and np.finfo(dtype).bits > 64:
        raise TypeError(f"{name} takes floats of up to 64 bits, not {dtype}; use .astype() first")


def _saturated(values: Values, dtype: np.dtype[Any]) -> Values:
    limits = np.iinfo(dtype)
    return np.asarray(np.clip(values, limits.min, limits.max), dtype)


def by_parts(
    source: Node, dtype: np.dtype[Any], cval: Any, make: Callable[[Node, np.dtype[Any], Any], Node]
) -> Node:
    """Calls `make`, which builds a linear operation, once for real values and twice for complex.

    The real and the imaginary parts are then computed apart, and joined again.
    """
    if source.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"complex values need a complex dtype, not {dtype}")
    if dtype.kind != "c":
        return make(source, dtype, cval)
    real, array = np.empty(0, dtype).real.dtype, from_node(source)
    first = from_node(make(each.real(array).node, real, np.real(cval)))
    second = from_node(make(each.imag(array).node, real, np.imag(cval)))
    return each.apply("complex", _complex, [first, second], dtype=dtype).node


def _complex(real: Values, imaginary: Values, dtype: np.dtype[Any]) -> Values:
    values = np.empty(real.shape, dtype)
    values.real, values.imag = real, imaginary
    return values


def _staged(
    name: str, source: Node, samplings: dict[int, Sampling], dtype: np.dtype[Any], cval: Any
) -> Node:
    samplings = dict(samplings)
    windows = {axis: min(s.width, s.border.length) for axis, s in samplings.items()}
    for axis in sorted(windows, key=windows.__getitem__, reverse=True):
        if math.prod(windows.values()) > _LARGEST_WINDOW and samplings[axis].merges:
            shrunk = Separable(name, source, {axis: samplings.pop(axis)}, np.dtype(float), cval)
            source = Stored("shrunk axis", shrunk)
            del windows[axis]
    return Separable(name, source, samplings, dtype, cval)
