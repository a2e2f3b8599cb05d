"""Replaces a chain on one 8- or 16-bit input by a table that the chain itself fills.

The chain may have other inputs, such as a frame's mean, if each is constant over the region.

The table holds results for values that the data may lack, and those must raise no warning or
error. So the table is filled strictly. If any value upsets it, it is filled only over the range
that each region spans, and a region whose range upsets it too is computed without a table, which
warns exactly as NumPy does.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from slabwise.geometry.regions import crop, slab_shape, tiles
from slabwise.graph.node import Run, Values
from slabwise.graph.programs.program import Program
from slabwise.kernels.cpu import jit
from slabwise.kernels.cpu.lookup import can_look_up, look_up

# A lookup costs about as much as streaming this many bytes through NumPy's simplest loops.
_LOOKUP_COST = 16
_SIMPLE = {
    *("add", "subtract", "multiply", "negative", "absolute", "minimum", "maximum", "astype"),
    *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "clip"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"),
    *("logical_and", "logical_or", "logical_xor", "logical_not"),
}
CHECKING = "check for NaN"
"""The name of a step that warns by itself, and so must see only the values that are there."""
_COMPILED_TILE_SIZE = 2**24
_TAKEN_TILE_SIZE = 2**16
_SPANS_KEPT = 3

_Span = tuple[int, int]


@functools.lru_cache(maxsize=16)
def _known_tables(*key: Hashable) -> list[tuple[_Span, Values | None]]:
    return []


def suits_table(program: Program, dtype: np.dtype[Any]) -> bool:
    """Whether looking up is possible for this input dtype, and cheaper than computing."""
    if dtype.kind not in "iuf" or dtype.itemsize > 2 or not can_look_up(program.dtype):
        return False
    if any(step.operation.name == CHECKING for step in program.instructions):
        return False
    cost = sum(
        max(step.operation.dtype.itemsize, dtype.itemsize)
        * (1 if step.operation.name in _SIMPLE and dtype.kind != "f" else 8)
        for step in program.instructions
    )
    return cost >= _LOOKUP_COST


def whole_table(program: Program, dtype: np.dtype[Any], uses: int) -> Values | None:
    """The table of a chain on one input, if it repays its filling and no value upsets it."""
    if not suits_table(program, dtype) or uses < 1 << (8 * dtype.itemsize):
        return None
    run = Run(uses, _TAKEN_TILE_SIZE, False)
    return _table(program, [np.zeros((), dtype)], 0, _all_codes(dtype), run)


def _numbers_of(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"{'i' if dtype.kind == 'i' else 'u'}{dtype.itemsize}")


def _all_codes(dtype: np.dtype[Any]) -> _Span:
    limits = np.iinfo(_numbers_of(dtype))
    return limits.min, limits.max


def fill_from_table(
    program: Program, inputs: Sequence[Values], varying: int, out: Values, run: Run
) -> bool:
    """Fills `out`, unless the values' range holds one that warns or raises.

    Each input but number `varying` holds one value throughout.
    """
    values = inputs[varying]
    samples = [np.array(x[(0,) * x.ndim], x.dtype) for x in inputs]
    table = _table(program, samples, varying, _all_codes(values.dtype), run)
    if table is None:
        numbers = values.view(_numbers_of(values.dtype))
        span = int(numbers.min()), int(numbers.max())
        table = _table(program, samples, varying, span, run)
    if table is None:
        return False
    codes = values.view(f"u{values.itemsize}")
    # The compiled lookup is three times faster than `take`.
    compiled = jit.is_worth_starting(run.size)
    tile_shape = slab_shape(
        out.shape, _COMPILED_TILE_SIZE if compiled else min(run.tile_size, _TAKEN_TILE_SIZE)
    )
    for box in tiles(out.shape, tile_shape):
        run.check()
        if compiled:
            look_up(table, crop(codes, box), crop(out, box))
        else:
            table.take(crop(codes, box), out=crop(out, box), mode="clip")
    return True


def _table(
    program: Program, samples: list[Values], varying: int, span: _Span, run: Run
) -> Values | None:
    """A table that is right for all numbers in `span`, or None if one of them upsets the chain."""
    ambient, dtype = np.geterr(), samples[varying].dtype
    constants = (None if i == varying else x.tobytes() for i, x in enumerate(samples))
    known = _known_tables(program, *constants, *ambient.values())
    for (low, high), table in known:
        if table is not None and low <= span[0] and span[1] <= high:
            return table
        if table is None and span[0] <= low and high <= span[1]:
            return None

    def strict(stated: Mapping[str, Any]) -> Mapping[str, Any]:
        state = {**ambient, **stated}
        return {kind: "ignore" if how == "ignore" else "raise" for kind, how in state.items()}

    codes = np.arange(span[0], span[1] + 1).astype(f"u{dtype.itemsize}")
    results = np.empty(len(codes), program.dtype)
    inputs = [np.broadcast_to(sample, len(codes)) for sample in samples]
    inputs[varying] = codes.view(dtype)
    try:
        program.run(inputs, results, run, errors=strict)
    except (ArithmeticError, IndexError, ValueError):
        table = None
    else:
        table = np.zeros(1 << (8 * dtype.itemsize), program.dtype)
        table[codes] = results
    # The first entry answers for the whole dtype, and is asked for by every region.
    known[1:] = known[1:][-_SPANS_KEPT:]
    known.append((span, table))
    return table
