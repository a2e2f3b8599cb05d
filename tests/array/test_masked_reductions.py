"""A reduction of `a[mask]` equals NumPy's, and reads each chunk that the mask touches once."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Chunked, Untouchable, assert_same, noise

import slabwise as sw
from slabwise.engine.fingerprints.fingerprint import fingerprint
from slabwise.formats.states import Survey
from slabwise.geometry.indices import Stride
from slabwise.geometry.regions import whole
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Run
from slabwise.graph.nodes.gather import in_any_order
from slabwise.graph.schedule import Schedule

CHUNKS = (16, 32, 32)
VALUES = noise((16, 250, 256), "u1").astype("f4")
"""One slab of 64 chunks, which takes twice the budget."""
DENSE = noise(VALUES.shape, bool)
DENSE[:, 30:100, 60:200] = False
MASKS = {
    "dense": DENSE,
    "sparse": DENSE & (VALUES < 3),
    "evenly spaced": (np.arange(VALUES.size) % 64 == 5).reshape(VALUES.shape),
}


def assert_reads_once(use, mask):
    """`use` takes an array. Its answer must be NumPy's, from each touched chunk and no other."""
    source = Chunked(VALUES, CHUNKS)
    with sw.options(memory="2MB", workers=2), sw.counters() as counts:
        actual = np.asarray(use(sw.asarray(source)))
    np.testing.assert_allclose(actual, use(VALUES), 1e-5, strict=True)
    padded = np.pad(np.broadcast_to(mask, VALUES.shape), [(0, 0), (0, 6), (0, 0)])
    touched = np.argwhere(padded.reshape(16, 8, 32, 8, 32).any((0, 2, 4))) * 32
    assert sorted([y.start, x.start] for _, y, x in source.asked) == touched.tolist()
    assert counts.bytes_spilled == 0


@pytest.mark.parametrize(
    "name", ["sum", "mean", "min", "ptp", "std", "any", "all", "count_nonzero", "nanmax", "nanvar"]
)
def test_each_reduction_reads_once(name):
    assert_reads_once(lambda a: getattr(np, name)(a[DENSE]), DENSE)


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize(
    "use",
    [
        lambda a, mask: a[mask].mean(),
        lambda a, mask: (a[mask] * (a + 1)[mask.copy()]).sum(),
        lambda a, mask: (chosen := a[mask]).sum(where=chosen > 1),
        lambda a, mask: a[mask][None].max(axis=1),
    ],
    ids=["mean", "two selections", "where", "view"],
)
def test_steps_before_the_reduction_read_once(use, kind):
    assert_reads_once(lambda a: use(a, MASKS[kind]), MASKS[kind])


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize(
    "use",
    [
        lambda values: np.histogram(values, 9, (0, 255), weights=values + 1.0)[0],
        lambda values: np.unique(values, return_counts=True)[1],
        lambda values: np.percentile(values.astype("u1"), [1, 50]),
        lambda values: sw.threshold_otsu(values.astype("u1")),
    ],
    ids=["histogram", "unique", "percentile", "threshold"],
)
def test_each_statistic_reads_once(use, kind):
    assert_reads_once(lambda a: use(a[MASKS[kind]]), MASKS[kind])


def test_a_mask_over_some_axes_reads_once(monkeypatch):
    monkeypatch.setattr(tuning, "fold_tile_size", 2**14)
    lead, tail = DENSE[:, :, 100], DENSE[0]
    assert_reads_once(lambda a: a[lead].mean(), lead[..., None])
    assert_reads_once(lambda a: a[lead].mean(axis=0), lead[..., None])
    assert_reads_once(lambda a: a[:, tail].mean(axis=1), tail)


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize(
    "use",
    [
        lambda a, mask: a[mask].argmax(),
        lambda a, mask: np.nanargmin(a[mask]),
        lambda a, mask: (a[mask] * np.arange(mask.sum())).sum(),
        lambda a, mask: (a[mask] * a[np.roll(mask, 1)]).sum(),
        lambda a, mask: ((chosen := a[mask]) * chosen[::-1]).sum(),
        lambda a, mask: a[mask][:99].sum(),
        lambda a, mask: ((chosen := a[mask]) - chosen.max()).sum(),
        lambda a, mask: a[mask[..., 5]].sum(axis=1),
        lambda a, mask: a[mask].astype("U3").astype(object).sum(keepdims=True),
    ],
)
def test_what_depends_on_the_order_keeps_it(use, kind):
    values, mask = VALUES[:4, :30, :64].astype(int), MASKS[kind][:4, :30, :64]
    assert_same(use(sw.asarray(Chunked(values, (3, 8, 20))), mask), use(values, mask))


@pytest.mark.usefixtures("small_regions")
@given(st.data())
def test_any_stretch_of_the_values_comes_chunk_by_chunk(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=2)))
    shape += tuple(data.draw(st.lists(st.integers(1, 60), min_size=1, max_size=1)))
    rest = data.draw(st.sampled_from([(), (2,)]))
    chunks = tuple(data.draw(st.integers(1, n)) for n in shape)
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    mask = rng.random(shape) < data.draw(st.sampled_from([0.03, 0.5, 1]))
    mask.flat[0] = True
    values = noise(shape + rest)
    cells = np.ravel_multi_index(np.argwhere(mask).T // np.array(chunks)[:, None], shape)
    expected = values[mask][np.argsort(cells, kind="stable")]
    chosen = sw.asarray(Chunked(values, chunks + rest))[mask]
    (node,) = in_any_order([chosen._expression.node], (0,))
    start = data.draw(st.integers(0, len(expected) - 1))
    part = Stride(start, data.draw(st.integers(start + 1, len(expected))))
    run = Run(node.size, data.draw(st.integers(1, 99)), keeps_chunks=False)
    (actual,) = Schedule([node], (part, *whole(rest))).evaluate(run)
    assert_same(actual, expected[part.as_index()])


def test_a_chunk_is_worked_on_in_parts_if_the_budget_is_small():
    values, mask = noise((2, 500, 1000), "u1"), noise((2, 500, 1000), bool)
    with sw.options(memory="2.5MB", workers=1):
        actual = float(sw.asarray(Chunked(values, (2, 500, 500)))[mask].std())
    assert actual == pytest.approx(values[mask].std())


def test_planning_lists_no_chunks():
    mask = noise((1000, 1000), bool)
    total = sw.asarray(Untouchable((*mask.shape, 40), chunks=(2, 2, 1)))[mask].sum()
    (chosen,) = total._expression.node.inputs[0].inputs
    assert len(chosen.requests(whole(chosen.shape))) == 1


def test_a_reduction_changes_no_fingerprint_and_pickles():
    chosen = sw.asarray(VALUES).save("a.zarr", chunks=CHUNKS)[DENSE]
    before = fingerprint(chosen._expression.node, Survey())
    total = chosen.max()
    assert fingerprint(chosen._expression.node, Survey()) == before
    assert not fingerprint(total._expression.node, Survey()).unknown
    assert_same(pickle.loads(pickle.dumps(total)), VALUES[DENSE].max())
