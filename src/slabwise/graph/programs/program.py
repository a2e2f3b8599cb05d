"""A chain of element-wise NumPy calls, run on one tile at a time.

The calls are NumPy's own, so the values and dtypes are exactly NumPy's. Intermediate values live
in a few tile-sized registers that stay in the processor's cache.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from slabwise.geometry.regions import crop, slab_shape, tiles
from slabwise.graph.node import Run, Values
from slabwise.runtime.buffers import allocate, item_bytes

_TILE_BYTES = 2**19


@dataclass(frozen=True, eq=False)
class Operation:
    """One call, whose arguments are tiles except where `constants` gives them by position."""

    name: str
    function: Callable[..., Any]
    dtype: np.dtype[Any]
    constants: Mapping[int, Any] = field(default_factory=dict)
    keywords: Mapping[str, Any] = field(default_factory=dict)
    takes_out: bool = False
    errors: Mapping[str, Any] = field(default_factory=dict)
    """The `np.errstate` under which the call was written, where that was not the default."""
    inner_bytes: int = 0
    """The item size of the function's own temporaries, where that exceeds the result's."""

    def apply(self, operands: Sequence[Values], out: Values) -> None:
        arguments = list(operands)
        for position, constant in self.constants.items():
            arguments.insert(position, constant)
        if self.takes_out:
            self.function(*arguments, out=out, **self.keywords)
        else:
            out[...] = self.function(*arguments, **self.keywords)


class Instruction(NamedTuple):
    """One element-wise call in a program, and where its operands come from."""

    operation: Operation
    operands: tuple[int, ...]
    """Input `i` is `~i`; the result of instruction `i` is `i`."""


class Program:
    """Instructions in order. The last one makes the result."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self.instructions = tuple(instructions)
        self.dtype = instructions[-1].operation.dtype
        self._register_dtypes: list[np.dtype[Any]] = []
        self._registers = self._assign_registers()
        self.register_bytes = sum(map(item_bytes, self._register_dtypes))
        self.widest_bytes = max(max(item_bytes(op.dtype), op.inner_bytes) for op, _ in instructions)

    def tile_size(self, inputs: Sequence[np.dtype[Any]], run: Run) -> int:
        """As many values as keep the widest register in the processor's cache."""
        widest = max(self.widest_bytes, *map(item_bytes, inputs))
        return min(run.tile_size, _TILE_BYTES // min(widest, 8))

    def _assign_registers(self) -> list[int]:
        """A register for each intermediate value, reused as soon as its value is dead."""
        last_use = {slot: i for i, step in enumerate(self.instructions) for slot in step.operands}
        registers: list[int] = []
        free: list[int] = []
        for i, (operation, operands) in enumerate(self.instructions[:-1]):
            free += [registers[slot] for slot in set(operands) if slot >= 0 and last_use[slot] == i]
            fitting = [r for r in free if self._register_dtypes[r] == operation.dtype]
            if fitting:
                free.remove(fitting[-1])
            else:
                self._register_dtypes.append(operation.dtype)
            registers.append(fitting[-1] if fitting else len(self._register_dtypes) - 1)
        return registers

    def run(
        self,
        inputs: Sequence[Values],
        out: Values,
        run: Run,
        *,
        errors: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None,
    ) -> None:
        """Fills `out`. `errors` maps each instruction's error state to the one to use."""
        if not out.ndim:
            inputs, out = [values[None] for values in inputs], out[None]
        tile_shape = slab_shape(out.shape, self.tile_size([x.dtype for x in inputs], run))
        buffers = [allocate(tile_shape, dtype) for dtype in self._register_dtypes]
        states = [
            errors(i.operation.errors) if errors else i.operation.errors for i in self.instructions
        ]
        for box in tiles(out.shape, tile_shape):
            run.check()
            result = out[box]
            registers = buffers
            if result.shape != tile_shape:
                registers = [b.ravel()[: result.size].reshape(result.shape) for b in buffers]
            # NumPy rounds some functions differently on backward strides, which only flips make.
            direct = min(result.strides) >= 0
            slots = [registers[r] for r in self._registers]
            slots.append(result if direct else np.empty(result.shape, result.dtype))
            slots += [_forwards(crop(values, box)) for values in reversed(inputs)]
            for (operation, operands), target, state in zip(self.instructions, slots, states):
                if state:
                    with np.errstate(**state):
                        operation.apply([slots[slot] for slot in operands], target)
                else:
                    operation.apply([slots[slot] for slot in operands], target)
            if not direct:
                result[...] = slots[len(self._registers)]


def _forwards(tile: Values) -> Values:
    return tile if min(tile.strides) >= 0 else tile.copy()
