"""`count_alleles`. Blocks of samples are counted apart, and a reduction adds those up."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from slabwise.array import elementwise
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.routines.rearranging import expand_dims, squeeze
from slabwise.array.routines.reductions import REDUCTIONS
from slabwise.array.wrapping import from_node, is_lazy, to_expression
from slabwise.geometry.grids import NaturalGrid, Partition, coarsened
from slabwise.geometry.indices import IntArray, Stride
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.regions import Region, places_in, select, shape_of, whole
from slabwise.graph.node import Node, Run, Values, deliver, natural_grid
from slabwise.graph.nodes.sources import blank
from slabwise.kernels.cpu import alleles as kernel
from slabwise.runtime.buffers import allocate

COUNT = np.dtype(np.int32)
MAX_COUNTS = 2**24
"""For one variant: the cohorts times the alleles."""
_BLOCK_SAMPLES = 2**11


class _Counted(Node):
    """Counts of alleles, with the axes (blocks of samples, variants, cohorts, alleles)."""

    effort = 16

    def __init__(self, calls: Node, cohorts: IntArray, alleles: int) -> None:
        samples = calls.shape[1]
        blocks = natural_grid([calls])[1] or Partition.regular(samples, _BLOCK_SAMPLES)
        (blocks,) = coarsened((blocks,), _BLOCK_SAMPLES)
        shape = len(blocks), calls.shape[0], int(cohorts.max()) + 1, alleles
        super().__init__(shape, COUNT, [calls])
        self._blocks, self._cohorts = blocks, cohorts

    def describe(self) -> str:
        return f"counts of {self.shape[3]:,} alleles in {self.shape[2]:,} cohorts"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        blocks = Partition.regular(self.shape[0], 1)
        return blocks, input_grids[0][0], *map(Partition, self.shape[2:])

    def worked_region(self, region: Region) -> Region:
        return *region[:2], *whole(self.shape[2:])

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        (calls,), ploidy = self.inputs, Stride(0, self.inputs[0].shape[2])
        return [
            (calls, (region[1], Stride(*self._blocks.bounds(number)), ploidy))
            for number in region[0].as_list()
        ]

    def working_bytes(self, region: Region, run: Run) -> int:
        read = max(node.result_bytes(part) for node, part in self.requests(region))
        return read + self.result_bytes(self.worked_region(region))

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        worked = self.worked_region(region)
        is_direct = out is not None and out.shape == shape_of(worked) and out[0].flags.c_contiguous
        found = out if is_direct and out is not None else allocate(shape_of(worked), COUNT)
        for number, calls, counts in zip(region[0].as_list(), inputs, found):
            run.check()
            cohorts = np.repeat(self._cohorts[slice(*self._blocks.bounds(number))], calls.shape[2])
            rows = np.require(calls.reshape(len(calls), -1), requirements=["C", "A"])
            if not kernel.count(rows, cohorts, counts):
                tops = rows[:, cohorts >= 0].max(axis=1)
                raise ValueError(
                    f"variant {region[1].as_list()[tops.argmax()]:,} has a call of allele "
                    f"{tops.max()}, and alleles={self.shape[3]} counts only those below that"
                )
        return found if is_direct else deliver(select(found, places_in(worked, region)), out)


def _numbered(cohorts: Any, samples: int) -> IntArray:
    """Each sample's place among the sorted cohorts, or -1."""
    import pandas

    if isinstance(cohorts, Mapping):
        raise TypeError(
            "cohorts lists each sample's cohort, in the callset's order, and is no dict"
        )
    if isinstance(cohorts, pandas.Series) and cohorts.index.inferred_type == "string":
        warn(
            "cohorts is taken in its own order, and the names in its index are ignored; put it in "
            'the order of the callset, with .loc[callset["sample_id"].compute()].to_numpy()'
        )
    given = np.array(np.asarray(cohorts) if is_lazy(cohorts) else cohorts, object)
    if given.shape != (samples,):
        raise ValueError(
            f"cohorts needs one value for each of the {samples:,} samples, and has the shape "
            f"{given.shape}"
        )
    given[:] = [own.strip() if isinstance(own, str | bytes) else own for own in given]
    given[np.ma.getmaskarray(cohorts) if np.ma.isMaskedArray(cohorts) else []] = None
    is_kept = np.array(
        [
            own not in ("", ".", b"", b".")
            if isinstance(own, str | bytes)
            else not (pandas.isna(own) or (isinstance(own, numbers.Real) and own < 0))
            for own in given
        ],
        bool,
    )
    found = np.full(samples, -1)
    try:
        found[is_kept] = np.unique(given[is_kept], return_inverse=True)[1]
    except TypeError:
        raise TypeError("cohorts must be all numbers or all text, so that they sort") from None
    return found


def count_alleles(calls: Any, alleles: int, *, cohorts: Any = None) -> Array:
    """How often each variant has each allele from 0 up to `alleles - 1`, lazily and as int32.

    `calls` has the axes (variants, samples, ploidy), or only the first two. Negative calls are
    missing, and a call beyond `alleles` raises. With a cohort for each sample, the result has the
    axes (variants, cohorts, alleles), and its cohorts are in sorted order. A sample whose cohort is
    negative, blank, ".", masked, None or NaN is left out.

    >>> import slabwise as sw
    >>> calls = [[[0, 1], [1, 1], [0, -1]]]
    >>> sw.count_alleles(calls, 2).compute().tolist()
    [[2, 3]]
    >>> sw.count_alleles(calls, 2, cohorts=["UK", "Mali", "UK"]).compute().tolist()
    [[[0, 2], [2, 1]]]
    """
    array = to_expression(calls)
    if array.ndim not in (2, 3) or array.dtype.kind not in "iu":
        raise ValueError(
            "calls must be whole numbers with the axes (variants, samples, ploidy), not "
            f"{array.dtype} {array.shape}"
        )
    if {"samples", "ploidy"} & {array.meta.axes[0].name} or array.meta.axes[1].name == "ploidy":
        raise ValueError(f"calls needs the variants and then the samples, not {array.meta.names}")
    alleles = operator.index(alleles) if is_lazy(alleles) else alleles
    if not isinstance(alleles, int | np.integer) or alleles < 1:
        raise ValueError(f"alleles must be the number of alleles, from 1 up, not {alleles!r}")
    array, samples = expand_dims(array, 2) if array.ndim == 2 else array, array.shape[1]
    places = np.zeros(samples, int) if cohorts is None else _numbered(cohorts, samples)
    shape = array.shape[0], 1 if cohorts is None else int(places.max(initial=-1)) + 1, int(alleles)
    if shape[1] * shape[2] > MAX_COUNTS:
        raise ValueError(
            f"{shape[1]:,} cohorts of {alleles:,} alleles exceed {MAX_COUNTS:,} counts"
        )
    node = blank(shape, COUNT)
    if array.node.size and node.size:
        if array.dtype == np.uint64:
            least = elementwise.call(np.minimum, array, np.iinfo(np.int64).max)
            array = elementwise.astype(least, np.int64)
        native = elementwise.astype(array, array.dtype.newbyteorder("="))
        parts = from_node(_Counted(native.node, places, shape[2]))
        is_one = parts.shape[0] == 1
        node = (squeeze(parts, 0) if is_one else REDUCTIONS["sum"](parts, 0, COUNT)).node
    variants = Axis(array.meta.axes[0].name or "variants")
    counts = Expression(node, Meta((variants, Axis("cohorts"), Axis("alleles"))))
    return Array(squeeze(counts, 1) if cohorts is None else counts)
