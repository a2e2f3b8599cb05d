"""Partitions and layouts against their definitions."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabwise.geometry.grids import Partition
from slabwise.geometry.index_map import Selection
from slabwise.geometry.indices import Stride, listed
from slabwise.geometry.layouts import ACCESS_PATTERNS, choose_chunks, choose_shards
from slabwise.geometry.messages.text import parse_bytes
from slabwise.geometry.metadata.space import Meta

LENGTH = 60


def subsets(low, min_size=0):
    loose = st.sets(st.integers(low, LENGTH - 1), min_size=min_size)
    even = st.builds(Stride, st.integers(low, 30), st.integers(31, LENGTH), st.integers(1, 20))
    return loose.map(lambda s: listed(np.array(sorted(s), "i8"))) | even


@given(subsets(1), subsets(0, min_size=1))
def test_splitting_puts_each_position_in_its_cell(cuts, indices):
    partition, positions = Partition(LENGTH, cuts), indices.to_array()
    cells = np.searchsorted(cuts.to_array(), positions, "right")
    parts = partition.split(indices)
    assert [cell for cell, _, _ in parts] == sorted(set(cells))
    for cell, stretch, within in parts:
        assert list(positions[stretch]) == list(positions[cells == cell])
        assert list(within.to_array() + partition.bounds(cell)[0]) == list(positions[stretch])


@given(subsets(1), subsets(1), st.integers(1, 9))
def test_derived_partitions(cuts, other_cuts, unit):
    partition, other = Partition(LENGTH, cuts), Partition(LENGTH, other_cuts)
    edges = partition.edges()
    assert partition.longest == np.diff(edges).max()
    assert list(partition.mirrored().edges()) == sorted(LENGTH - edges)
    assert list(partition.refined(other).edges()) == sorted({*edges, *other.edges()})
    assert list(partition.common(other).edges()) == sorted({*edges} & {*other.edges()})
    coarse = partition.on_multiples(unit)
    assert list(coarse.cuts.to_array()) == [cut for cut in edges[1:-1] if cut % unit == 0]
    if coarse.longest > unit:
        halved = coarse.halved(Partition.regular(LENGTH, unit))
        assert halved.longest < coarse.longest
        assert not (halved.cuts.to_array() % unit).any()
    else:
        assert coarse.halved(Partition.regular(LENGTH, unit)) is None


@given(st.data())
def test_selections_compose(data):
    expected, selection = np.arange(LENGTH), Selection.of_range(range(LENGTH))
    for _ in range(3):
        if len(expected) and data.draw(st.booleans()):
            picks = np.array(data.draw(st.lists(st.integers(0, len(expected) - 1))), "i8")
            inner = Selection.of_array(picks)
        else:
            picks = data.draw(st.slices(len(expected)))
            inner = Selection.of_range(range(len(expected))[picks])
        expected, selection = expected[picks], selection.then(inner)
        assert list(selection.to_array()) == list(expected)


@given(
    st.lists(st.sampled_from([0, 1, 2, 3, 40, 333, 2048, 100_000]), min_size=1, max_size=5),
    st.sampled_from([1, 2, 8]),
    st.sampled_from(ACCESS_PATTERNS),
    st.integers(1, 700),
)
def test_chosen_layouts_are_neither_tiny_nor_huge(shape, itemsize, access, source_edge):
    shape, meta = tuple(shape), Meta.blank(len(shape))
    source = tuple(Partition.regular(n, source_edge) for n in shape)
    chunks = choose_chunks(shape, itemsize, meta, access, 2**19, source)
    assert all(1 <= edge <= max(n, 1) for edge, n in zip(chunks, shape))
    total = math.prod(shape) * itemsize
    assert min(total, 2**15) <= math.prod(chunks) * itemsize <= 2**19
    shards = choose_shards(shape, chunks, itemsize) or chunks
    assert all(shard % edge == 0 for shard, edge in zip(shards, chunks))
    assert math.prod(shards) * itemsize <= 2**28


@pytest.mark.parametrize("text", ["", "lots", "-5MB", "0", "1e400", "12 XB", True, float("nan")])
def test_bad_sizes_are_refused(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_bytes(text)
