"""Refines the tiles' translations from their overlaps, by whole voxels.

Each overlap gives the shift at which its two sides correlate best. One least-squares fit then
moves all tiles at once, so that errors do not add up along a row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.computing import compute_nodes
from slabwise.geometry.indices import IntArray
from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Box, Shape, box_shape, grown, region_of
from slabwise.graph.node import Values
from slabwise.graph.nodes.view import region_view
from slabwise.image.registration.layout import Tile, TileIndex
from slabwise.runtime.options import setting
from slabwise.runtime.threads import for_each

_COMPARED_SIZE = 2**18
_BYTES_PER_PAIR = 2**28
_FEWEST_VOXELS = 16
_STANDARD_ERRORS = 3
_PEAK_WIDTH, _LEAST_DROP = 3, 0.05
"""The best shift must score that much higher than any that is that many voxels from it."""
_WEAKEST, _SHORTFALL = 0.3, 0.15
_STRUCTURED = 0.5
_LARGEST_RESIDUAL = 1.5


def disagreement_message() -> str:
    return (
        "the tiles' overlaps do not agree. If the stage runs against the image's axes, give "
        f"{spelled('flip or swap')}"
    )


def central(box: Box, size: int) -> Box:
    """The middle of a box, with about `size` voxels at most."""
    shape = box_shape(box)
    edges = grown((1,) * len(box), shape, lambda own: math.prod(own) >= size)
    starts = [part.start + (n - edge) // 2 for part, n, edge in zip(box, shape, edges)]
    return tuple(slice(start, start + edge) for start, edge in zip(starts, edges))


def _correlation(a: Floats, b: Floats, counts: Values) -> float:
    a, b = a[counts], b[counts]
    if len(a) < _FEWEST_VOXELS:
        return 0
    with np.errstate(all="ignore"):
        a, b = a - a.mean(), b - b.mean()
        return float(np.nan_to_num((a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum())))


def _structure(values: Floats, counts: Values) -> float:
    """How alike neighbours are. Noise keeps two views of one thing from being more alike."""
    axis = int(np.argmax(values.shape))
    values, counts = np.moveaxis(values, axis, 0), np.moveaxis(counts, axis, 0)
    return _correlation(values[1:], values[:-1], counts[1:] & counts[:-1])


def _details(values: Floats, counts: Values, axis: int) -> tuple[Floats, Values]:
    """Differences along an axis, in which uneven lighting and gentle slopes count for little."""
    later, earlier = ((*[slice(None)] * axis, part) for part in (slice(2, None), slice(-2)))
    return values[later] - values[earlier], counts[later] & counts[earlier]


def _has_content(values: Floats, counts: Values) -> bool:
    return _structure(*_details(values, counts, int(np.argmax(values.shape)))) > _STRUCTURED


def do_agree(a: Floats, b: Floats, counts: Values) -> bool | None:
    """Whether two views show the same where `counts`. None if one shows nothing."""
    if not (_has_content(a, counts) and _has_content(b, counts)):
        return None
    return _correlation(a, b, counts) > _WEAKEST


class _Link(NamedTuple):
    """What the overlap of two tiles says about their places."""

    first: int
    second: int
    shift: Floats | None
    """How far the second tile must move against the first. None if no shift makes them agree.

    It is NaN along an axis on which the overlap does not tell, as along a fibre.
    """
    has_content: bool


def _correlations(lags: Box, a: Floats, in_a: Values, b: Floats, in_b: Values) -> Floats:
    """Pearson's r, and the number of voxels that count, with `b` moved by each lag along `a`."""
    from scipy import fft

    ends = [max(m - own.start, n + own.stop) for m, n, own in zip(a.shape, b.shape, lags)]
    shape = [fft.next_fast_len(max(*sizes), real=True) for sizes in zip(ends, a.shape, b.shape)]
    picked = np.ix_(*(np.arange(own.start, own.stop) % n for own, n in zip(lags, shape)))
    sides = []
    for values, counts in ((a, in_a), (b, in_b)):
        scaled = np.where(counts, values - values[counts].mean(), 0) / values[counts].std()
        sides.append([fft.rfftn(own, shape) for own in (counts.astype(float), scaled, scaled**2)])

    def sums(power_of_a: int, power_of_b: int) -> Floats:
        product = sides[0][power_of_a] * sides[1][power_of_b].conj()
        return np.asarray(fft.irfftn(product, shape)[picked])

    count, of_a, of_b = np.maximum(np.rint(sums(0, 0)), 1), sums(1, 0), sums(0, 1)
    spreads = np.array([sums(2, 0) - of_a**2 / count, sums(0, 2) - of_b**2 / count])
    spreads[spreads < 1e-6 * count] = np.inf
    return np.array([(sums(1, 1) - of_a * of_b / count) / np.sqrt(spreads.prod(axis=0)), count])


def _best_shift(nominal: IntArray, reach: IntArray, *views: Any) -> Floats | None:
    """The `_Link.shift` within `reach` of the `nominal` offset at which two sides match best.

    `views` are the first side's values and the mask of those that count, and then the second's.
    """
    sides = views[:2], views[2:]
    if any(counts.sum() < _FEWEST_VOXELS or not np.ptp(values[counts]) for values, counts in sides):
        return None
    r, count = _correlations(tuple(map(slice, nominal - reach, nominal + reach + 1)), *views)
    structure = min(_structure(*side) for side in sides)
    is_valid = count >= max(count[tuple(reach)] / 4, _FEWEST_VOXELS)
    # Fisher's z, less what chance gives to an overlap with so few independent voxels.
    z = np.where(is_valid, np.arctanh(np.clip(r, 0, 1 - 1e-9)), -np.inf)
    scores = z - _STANDARD_ERRORS / np.sqrt(count * np.clip(1 - structure, 1e-3, 1))
    best = np.unravel_index(scores.argmax(), scores.shape)
    if scores[best] < _WEAKEST or r[best] < structure - _SHORTFALL:
        return None
    shift, margin = best - reach + 0.0, _LEAST_DROP + _STANDARD_ERRORS / math.sqrt(count[best])
    for axis in np.flatnonzero(reach).tolist():
        profile = scores.max(axis=tuple(i for i in range(z.ndim) if i != axis))
        distances = np.abs(np.arange(len(profile)) - best[axis])
        is_inner = np.isfinite(profile[distances == 1]).sum() == 2
        rival = profile[distances >= min(_PEAK_WIDTH, reach[axis])].max()
        if not is_inner or rival > scores[best] - margin:
            shift[axis] = np.nan
    return np.asarray(shift)


def _link(tiles: Sequence[Tile], frame: Box, first: int, second: int) -> _Link:
    pair = tiles[first], tiles[second]
    shortest = np.minimum(*(tile.stop - tile.start for tile in pair))
    reach = np.minimum(shortest // 3, np.maximum(shortest // 20, 24))
    ends = np.maximum(*(tile.start for tile in pair)), np.minimum(*(tile.stop for tile in pair))
    both = central(tuple(map(slice, *ends)), _COMPARED_SIZE)
    views, corners = list[tuple[Floats, Values]](), []
    for tile in pair:
        start = np.maximum([own.start for own in both] - reach, tile.start)
        stop = np.minimum([own.stop for own in both] + reach, tile.stop)
        region = region_of(
            tuple(map(slice, (start - tile.start).tolist(), (stop - tile.start).tolist()))
        )
        (values,) = compute_nodes([region_view(tile.node, (*region_of(frame), *region))])
        values = values.mean(axis=tuple(range(len(frame))), dtype=float)
        counts = tile.covers(region) & np.isfinite(values)
        views.append((np.where(counts, values, 0), counts))
        corners.append(start)
    nominal, longest = corners[1] - corners[0], int(np.argmax(box_shape(both)))
    shift = _best_shift(nominal, reach, *views[0], *views[1])
    if shift is None or np.isnan(shift).any():
        details = [own for view in views for own in _details(*view, longest)]
        other = _best_shift(nominal, reach, *details)
        if other is not None and (shift is None or np.isnan(other).sum() < np.isnan(shift).sum()):
            shift = other
    return _Link(first, second, shift, all(_has_content(*view) for view in views))


def _fitted(count: int, links: list[_Link], axis: int) -> tuple[IntArray, set[Any]]:
    """The moves along an axis that fit best, and the pairs of tiles that contradict those."""
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components
    from scipy.sparse.linalg import splu

    known = {link[:2]: link.shift[axis] for link in links if link.shift is not None}
    known = {pair: shift for pair, shift in known.items() if not np.isnan(shift)}
    pairs, shifts = np.array([*known], int).reshape(-1, 2), np.array([*known.values()])
    while True:
        rows = np.repeat(np.arange(len(pairs)), 2)
        signs = np.tile([-1.0, 1.0], len(pairs))
        matrix = sparse.csc_array((signs, (rows, pairs.reshape(-1))), (len(pairs), count))
        groups = connected_components(normal := matrix.T @ matrix, directed=False)[1]
        leaders = np.unique(groups, return_index=True)[1]
        pinned = sparse.csc_array((np.ones(len(leaders)), (leaders, leaders)), (count, count))
        moves = splu(sparse.csc_array(normal + pinned)).solve(matrix.T @ shifts)
        residuals = np.abs(matrix @ moves - shifts)
        if residuals.max(initial=0) <= _LARGEST_RESIDUAL:
            break
        is_kept = np.arange(len(pairs)) != residuals.argmax()
        pairs, shifts = pairs[is_kept], shifts[is_kept]
    # A group that nothing joins to the first tile stays, on average, where the stage has put it.
    means = np.bincount(groups, moves) / np.bincount(groups)
    means[groups[0]] = 0
    contradicting = set(known).difference(map(tuple, pairs.tolist()))
    return (np.rint(moves) - np.rint(means[groups])).astype(np.int64), contradicting


def registered(tiles: Sequence[Tile], averaged: Shape) -> list[Tile]:
    """Moves the tiles until the overlaps agree in the first frame, averaged along `averaged`."""
    index = TileIndex(np.array([t.start for t in tiles]), np.array([t.stop for t in tiles]))
    pairs = [(i, j) for i, t in enumerate(tiles) for j in index.under(t.start, t.stop) if j > i]
    lengths = tiles[0].node.shape[: -len(tiles[0].start)]
    frame = tuple(slice(0, n if axis in averaged else 1) for axis, n in enumerate(lengths))
    found: dict[tuple[int, int], _Link] = {}

    def compare(pair: tuple[int, int]) -> None:
        found[pair] = _link(tiles, frame, *pair)

    threads = min(setting("workers"), max(setting("memory") // _BYTES_PER_PAIR, 1))
    for_each(compare, pairs, int(threads))
    links = [found[pair] for pair in pairs]
    moves, dropped = zip(*(_fitted(len(tiles), links, axis) for axis in range(len(tiles[0].start))))
    wrong = {link[:2] for link in links if link.shift is None and link.has_content}.union(*dropped)
    right = [link.shift for link in links if link.shift is not None and link[:2] not in wrong]
    if len(wrong) > len(right):
        used = f"Only {len(right):,} of {len(pairs):,}"
        warn(f"{disagreement_message()}. {used} were used to move the tiles")
    elif len(tiles) > 1 and np.isnan(right).all():
        cause = (
            "has content that tells their places" if pairs else "exists at their stage positions"
        )
        warn(f"no overlap of the tiles {cause}, so they stay where the stage has put them")
    return [
        tile._replace(start=tile.start + move) for tile, move in zip(tiles, np.transpose(moves))
    ]
