"""Calls the user's own function, and checks what it returns."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.geometry.messages.warning import ignoring_warnings
from slabwise.geometry.metadata.aligning import aligned
from slabwise.geometry.regions import Shape
from slabwise.graph.node import Node, Values
from slabwise.graph.reader import native
from slabwise.image import filter_arguments as read

PROBE_EDGE = 16
LARGER_PROBE_EDGE = 64
LARGEST_PROBE_SIZE = 2**22


class Checked:
    """Wraps the user's function, to find its dtype and to check the shape and dtype it returns."""

    def __init__(
        self,
        function: Callable[..., Any],
        dtype: DTypeLike | None,
        probes: Sequence[tuple[Shape, np.dtype[Any]]],
        larger: Sequence[Shape],
    ) -> None:
        """If the function fails on `probes`, it is tried on richer blocks of `larger` shapes."""
        self._function, self._casts = function, dtype is not None
        found = self._tried(probes, False) if dtype is None else dtype
        if found is None:
            found = self._tried([(shape, own) for shape, (_, own) in zip(larger, probes)], True)
        self._is_guess = found is None
        self.dtype = native(np.dtype(probes[0][1] if found is None else found))
        self.name = getattr(function, "__name__", type(function).__name__)

    def _tried(
        self, probes: Sequence[tuple[Shape, np.dtype[Any]]], is_rich: bool
    ) -> np.dtype[Any] | None:
        """The function's dtype for made-up blocks, or None if it fails on them."""
        if max(math.prod(shape) for shape, _ in probes) <= LARGEST_PROBE_SIZE:
            with contextlib.suppress(Exception), ignoring_warnings():
                blocks = (
                    _made_up(shape, dtype, is_rich, n) for n, (shape, dtype) in enumerate(probes)
                )
                if (found := np.asarray(self._function(*blocks)).dtype).kind in "biufc":
                    return found
        return None

    def __call__(self, blocks: Sequence[Values]) -> Values:
        shape, returned = blocks[0].shape, self._function(*blocks)
        if returned is None or isinstance(returned, tuple):
            raise TypeError(f"{self.name} must return one array, not {type(returned).__name__}")
        result = np.asarray(returned)
        if result.shape != shape:
            raise ValueError(
                f"{self.name} was given the shape {shape} and returned {result.shape}; it must "
                "keep the shape. To change the size of an array, use sw.zoom"
            )
        is_harmless = not self._is_guess and _loses_nothing(result, self.dtype)
        if not (self._casts or is_harmless or native(result.dtype) == self.dtype):
            raise TypeError(
                f"{self.name} returned {result.dtype} where {self.dtype} was expected; pass dtype="
            )
        return result


def _made_up(shape: Shape, dtype: np.dtype[Any], is_rich: bool, seed: int) -> Values:
    """A rich block has many grey levels, and floats from 0 to 1, as scikit-image expects."""
    rng = np.random.default_rng(seed)
    if is_rich and dtype.kind in "iu":
        return rng.integers(0, min(np.iinfo(dtype).max, 255), shape).astype(dtype)
    if is_rich and dtype.kind != "b":
        return rng.random(shape).astype(dtype)
    return rng.integers(0, 3, shape).astype(dtype)


def _loses_nothing(values: Values, dtype: np.dtype[Any]) -> bool:
    # NumPy deems it safe to turn any integer into float64.
    is_wide = values.dtype.kind in "iu" and values.itemsize == 8 and dtype.kind in "fc"
    # Booleans must stay booleans, since ~ inverts a mask and a number differently.
    return bool(np.can_cast(values.dtype, dtype)) and not is_wide and values.dtype != bool


def operands_of(name: str, function: Any, arrays: Sequence[Any]) -> list[Expression]:
    if not callable(function) or not arrays:
        raise TypeError(f"{name} takes a function, and then at least one array")
    return [read.numbers(name, array, "biufc") for array in arrays]


def of_one_shape(operands: Sequence[Expression]) -> Expression:
    """Checks that the operands have one shape, and returns the first with the metadata of all."""
    shape = operands[0].shape
    if odd := [array.shape for array in operands if array.shape != shape]:
        raise ValueError(f"the arrays have the shapes {shape} and {odd[0]}; use np.broadcast_to")
    return Expression(operands[0].node, aligned([array.meta for array in operands], shape))


def result_of(array: Expression, node: Node, kind: str | None) -> Array:
    """`node` on the grid of `array`. By default integers keep its kind, and the rest are images."""
    result = Array(read.in_place_of(array, node, None if node.dtype.kind in "iu" else "image"))
    return result if kind is None else result.with_meta(kind=kind)
