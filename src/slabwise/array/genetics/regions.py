"""Finds the variants of a VCF Zarr that overlap regions such as "chr20:1-2,000,000"."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from slabwise.array.core import Array
from slabwise.array.routines.searching import Unsorted, searchsorted
from slabwise.engine.computing import compute_nodes
from slabwise.formats.zarr.writing.vcf import INDEX, INDEXED, POSITIONS
from slabwise.geometry.indices import IntArray
from slabwise.graph.node import Values
from slabwise.graph.nodes.concatenate import concatenate
from slabwise.graph.nodes.view import part_of

LAST_POSITION = 2**40 - 1
_NUMBER = r"(\d{1,20}|\d{1,3}(?:,\d{3}){1,6})"
_SPAN = re.compile(rf"{_NUMBER}(-{_NUMBER}?)?")
_EDGES_AT_ONCE = 8
_RENEW = "renew it with sw.open_group(...).isel(variants=slice(None)).save(...)"

Runs = list[tuple[int, int]]
"""Where runs of variants start and stop."""


class Span(NamedTuple):
    """A stretch of a contig. Positions count from 1, and both ends are included."""

    contig: int
    first: int = 0
    last: int = LAST_POSITION


def _bare(name: str) -> str:
    return name.lower().removeprefix("chr")


def parsed(text: str, contigs: Sequence[str]) -> Span:
    """The span that a region's text names. As in htslib, braces may surround a name with colons."""
    if not isinstance(text, str):
        raise TypeError(f'a region is text such as "chr20:1-2,000,000", not {text!r}')
    name, _, span = (text := text.strip()).rpartition(":")
    match = _SPAN.fullmatch(span.replace(" ", "").replace("\N{EN DASH}", "-"))
    if text in contigs and match and name in contigs:
        raise ValueError(
            f"{text!r} is a contig and also a part of {name!r}; put the name in braces"
        )
    if text in contigs or not (match and name):
        if name in contigs and text not in contigs:
            raise ValueError(f"{text!r} is no region such as '{name}:1-2,000,000'")
        name, match = text, None
    if name not in contigs and name.startswith("{") and name.endswith("}"):
        name = name[1:-1]
    if name not in contigs:
        near = [own for own in contigs if _bare(own) == _bare(name)]
        near = near or difflib.get_close_matches(name, contigs) or list(contigs[:10])
        hint = "; give several regions one by one" if re.search(r",(?!\d{3})", text) else ""
        raise ValueError(f"no contig is named {name!r}; the nearest are {near}{hint}")
    if not match:
        return Span(contigs.index(name))
    first = int(match[1].replace(",", ""))
    last = int(match[3].replace(",", "")) if match[3] else LAST_POSITION if match[2] else first
    if last < first <= LAST_POSITION:
        raise ValueError(f"the region {text!r} ends before it starts")
    return Span(contigs.index(name), min(first, LAST_POSITION), min(last, LAST_POSITION))


def by_index(span: Span, index: Values, fields: Sequence[Array]) -> Runs:
    """Finds the variants that overlap a span, and reads only the chunks on its edges.

    `fields` are those that the index is made from.
    """
    _, contigs, lows, highs, ends, counts = index.astype(np.int64).T
    stops = np.cumsum(counts)
    if counts.sum() != len(fields[0]):
        raise ValueError(
            f"{INDEX} counts {counts.sum():,} of {len(fields[0]):,} variants; {_RENEW}"
        )
    starts = stops - counts
    meets = (contigs == span.contig) & (lows <= span.last) & (np.maximum(ends, highs) >= span.first)
    is_inside = meets & (span.first <= lows) & (highs <= span.last)
    runs: Runs = list(zip(starts[is_inside].tolist(), stops[is_inside].tolist()))
    on_edges = np.flatnonzero(meets & ~is_inside)
    for first in range(0, len(on_edges), _EDGES_AT_ONCE):
        rows = on_edges[first : first + _EDGES_AT_ONCE]
        parts = _read(fields, list(zip(starts[rows].tolist(), stops[rows].tolist())))
        for row, (contig, at, *length) in zip(rows, parts):
            if (contig != span.contig).any() or (at.min(), at.max()) != (lows[row], highs[row]):
                raise ValueError(
                    f"{INDEX} does not describe the variants from {starts[row]:,}; {_RENEW}"
                )
            reach = at + np.maximum(length[0], 1) - 1 if length else at
            overlaps = (at <= span.last) & (reach >= span.first)
            edges = starts[row] + np.flatnonzero(np.diff(overlaps, prepend=False, append=False))
            runs += zip(edges[::2].tolist(), edges[1::2].tolist())
    return runs


def _read(fields: Sequence[Array], runs: Runs) -> list[IntArray]:
    """For each run, a row of each field's values. All come from one pass."""
    nodes = [
        concatenate([part_of(field._expression.node, (slice(*run),)) for run in runs], 0)
        for field in fields
    ]
    cuts = np.cumsum([stop - start for start, stop in runs[:-1]], dtype=int)
    return np.split(np.array(compute_nodes(nodes), np.int64), cuts, 1)


def by_bisection(span: Span, fields: Sequence[Array]) -> Runs:
    """For variants that are sorted by their contig's number, and then by position."""
    contigs, positions = (field.astype(np.int64) for field in fields)
    keys, base = contigs * (LAST_POSITION + 1) + positions, span.contig * (LAST_POSITION + 1)
    try:
        start, stop = searchsorted(keys, [base + span.first, base + span.last + 1]).tolist()
        if start == stop and not np.ptp(searchsorted(keys, [base, base + LAST_POSITION + 1])):
            # Bisection misses a whole contig if the file has them in another order than its header.
            _refuse_any(contigs == span.contig)
    except Unsorted as error:
        raise ValueError(
            f"the variants are not sorted by {INDEXED[0]} and {POSITIONS}, and there is no "
            f"{INDEX}; add a variant_length with .assign, or select with a mask"
        ) from error
    return [(start, stop)]


def _refuse_any(flags: Array) -> None:
    if flags.any():
        raise Unsorted


def joined(spans: Sequence[Span], find: Callable[[Span], Runs]) -> slice | IntArray:
    """The variants in any of the spans, each once and in the order of the store."""
    runs: list[list[int]] = []
    for start, stop in sorted(run for span in spans for run in find(span) if run[0] < run[1]):
        if runs and start <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], stop)
        else:
            runs.append([start, stop])
    if len(runs) > 1:
        return np.concatenate([np.arange(*run) for run in runs])
    return slice(*runs[0]) if runs else slice(0)
