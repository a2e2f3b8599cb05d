"""Functions of whole *core* axes, which are applied for each position along the other axes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.routines.rearranging import with_rank
from slabwise.array.wrapping import to_operand
from slabwise.geometry.grids import NaturalGrid, Partition, coarsest
from slabwise.geometry.metadata.aligning import aligned
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.regions import Region, Shape, places_in, select, shape_of, whole
from slabwise.graph.node import Node, Run, Values, deliver
from slabwise.graph.nodes.sources import blank

_SIDE = r"\((?:\w+(?:,\w+)*)?,?\)(?:,\((?:\w+(?:,\w+)*)?,?\))*"
_WORKING_COPIES = 3


class OverCores(Node):
    """Calls a function on blocks that are whole along their core axes.

    The inputs have their first `rank` axes in common, and the other axes of each are its core.
    """

    effort = 16

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        inputs: Sequence[Node],
        rank: int,
        core: Shape,
        dtype: np.dtype[Any],
        calls_user: bool = False,
    ) -> None:
        super().__init__(inputs[0].shape[:rank] + core, dtype, inputs)
        self._name, self._function, self._rank, self.calls_user = name, function, rank, calls_user

    def describe(self) -> str:
        return f"{self._name}, on whole axes of {[n.shape[self._rank :] for n in self.inputs]}"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        loop = coarsest([grid[: self._rank] for grid in input_grids])
        return *loop, *map(Partition, self.shape[self._rank :])

    def worked_region(self, region: Region) -> Region:
        return *region[: self._rank], *whole(self.shape[self._rank :])

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        loop = region[: self._rank]
        return [
            (node, (*loop, *whole(node.shape[self._rank :]))) for node in self.inputs if node.size
        ]

    def working_bytes(self, region: Region, run: Run) -> int:
        read = sum(node.result_bytes(part) for node, part in self.requests(region))
        return _WORKING_COPIES * read + self.result_bytes(self.worked_region(region))

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        worked, read = self.worked_region(region), iter(inputs)
        loop = shape_of(worked[: self._rank])
        blocks = [
            next(read).view()
            if node.size
            else np.empty(loop + node.shape[self._rank :], node.dtype)
            for node in self.inputs
        ]
        for block in blocks:
            block.flags.writeable = False
        result = np.asarray(self._function(*blocks))
        if result.shape != shape_of(worked):
            raise ValueError(
                f"{self._name} got the shapes {[block.shape for block in blocks]} and returned "
                f"{result.shape}, where its signature says {shape_of(worked)}"
            )
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise TypeError(f"{self._name} returned {result.dtype}, and not {self.dtype}")
        if self.dtype.kind in "SU" and (result.astype(self.dtype) != result).any():
            raise ValueError(f"{self._name} returned text that is too long for {self.dtype}")
        return deliver(
            select(result, places_in(worked, region)).astype(self.dtype, copy=False), out
        )


def over_cores(node: OverCores, meta: Meta) -> Expression:
    return Expression(node if node.size else blank(node.shape, node.dtype), meta)


def parsed(signature: str) -> tuple[list[list[str]], list[list[str]]]:
    """The names of the core axes of each input and of each output."""
    text = re.sub(r"\s", "", signature)
    if not re.fullmatch(f"{_SIDE}->{_SIDE}", text):
        raise ValueError(f"{signature!r} is no signature such as '(i),(i,j)->(j)'")
    given, made = (
        [re.findall(r"\w+", own) for own in re.findall(r"\(.*?\)", side)]
        for side in text.split("->")
    )
    return given, made


def _with_loop(
    arrays: Sequence[Expression], cores: Sequence[Sequence[str]]
) -> tuple[list[Expression], int]:
    """The arrays, broadcast along all but their core axes, and the number of those others."""
    for number, (array, core) in enumerate(zip(arrays, cores)):
        if array.ndim < len(core):
            raise ValueError(f"array {number} has {array.ndim} axes, and its core is {tuple(core)}")
    loop = np.broadcast_shapes(*(a.shape[: a.ndim - len(core)] for a, core in zip(arrays, cores)))
    wide = (with_rank(array, len(loop) + len(core)) for array, core in zip(arrays, cores))
    return [array.broadcast_to(loop + array.shape[len(loop) :]) for array in wide], len(loop)


class _OneOutput:
    """Calls a function and picks its result `number`, which is -1 if it returns only one."""

    def __init__(
        self, function: Callable[..., Any], number: int, keywords: Mapping[str, Any]
    ) -> None:
        self._function, self._number, self._keywords = function, number, dict(keywords)

    def __call__(self, *blocks: Values) -> Any:
        results = self._function(*blocks, **self._keywords)
        return results if self._number < 0 else results[self._number]


def gufunc_outputs(
    function: Callable[..., Any],
    signature: str,
    arguments: Sequence[Any],
    dtypes: Any,
    output_sizes: Mapping[str, int] | None,
    keywords: Mapping[str, Any],
) -> list[Expression]:
    given, made = parsed(signature)
    if len(given) != len(arguments):
        raise ValueError(f"{signature!r} has {len(given)} inputs, but {len(arguments)} are given")
    arrays, rank = _with_loop([*map(to_operand, arguments)], given)
    sizes, axes = dict(output_sizes or {}), dict[str, Axis]()
    for array, core in zip(arrays, given):
        for name, length, axis in zip(core, array.shape[rank:], array.meta.axes[rank:]):
            if sizes.setdefault(name, length) != length:
                raise ValueError(
                    f"the core axis {name!r} has the lengths {sizes[name]} and {length}"
                )
            axes.setdefault(name, replace(axis, world_step=None))
    if unknown := [name for core in made for name in core if name not in sizes]:
        raise ValueError(f"no input has the axis {unknown[0]!r}; give its length in output_sizes")
    calls = [_OneOutput(function, n if len(made) > 1 else -1, keywords) for n in range(len(made))]
    if dtypes is None:
        dtypes = [_tried(call, arrays, rank) for call in calls]
    dtypes = list(dtypes) if isinstance(dtypes, list | tuple) else [dtypes]
    if len(dtypes) != len(made):
        raise ValueError(f"{signature!r} has {len(made)} outputs, but output_dtypes {len(dtypes)}")
    loops = [Meta(array.meta.without_affine().axes[:rank]) for array in arrays]
    loop, nodes = aligned(loops, arrays[0].shape[:rank]).axes, [array.node for array in arrays]
    name = getattr(function, "__name__", "the function")
    return [
        over_cores(
            OverCores(
                name, call, nodes, rank, tuple(sizes[n] for n in core), _any_length(dtype), True
            ),
            Meta(
                loop + tuple(axes[n] if n in axes and core.count(n) == 1 else Axis() for n in core)
            ),
        )
        for call, core, dtype in zip(calls, made, dtypes)
    ]


def _any_length(dtype: Any) -> np.dtype[Any]:
    """Text whose length is not given may have any."""
    return np.dtypes.StringDType() if np.dtype(dtype) == np.dtype(str) else np.dtype(dtype)


def _tried(call: _OneOutput, arrays: Sequence[Expression], rank: int) -> np.dtype[Any]:
    ones = [np.broadcast_to(np.ones((), a.dtype), (1,) * rank + a.shape[rank:]) for a in arrays]
    try:
        with np.errstate(all="ignore"):
            found = np.asarray(call(*ones)).dtype
            return np.dtype(str) if found.kind == "U" else found
    except Exception as error:
        error.add_note("The function was tried on ones to learn its dtype; give output_dtypes.")
        raise
