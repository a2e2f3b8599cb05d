"""Masks and index arrays give NumPy's answer, and read only the chunks that they must."""

import pickle
import re
import tracemalloc

import numpy as np
import pytest
import zarr
from chains import budgets, draw_chain, roomy, sources
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import Chunked, Untouchable, assert_same, noise, reads_of, stored

import slabwise as sw


def _generator(draw):
    return np.random.default_rng(draw(st.integers(0, 999)))


@st.composite
def lists_along(draw, length, shape=None):
    """Positions that may be unsorted, repeated, negative, unsigned or none."""
    rng = _generator(draw)
    shape = (draw(st.integers(0, 2 * length)),) if shape is None else shape
    positions = rng.integers(-length, max(length, 1), shape)
    form = draw(st.sampled_from(["array", "list", "sorted", "unsigned", "narrow"]))
    if form == "sorted":
        return np.sort(positions % max(length, 1))
    if form == "unsigned":
        return (positions % max(length, 1)).astype("u8")
    return (
        positions.tolist()
        if form == "list"
        else positions.astype("i2" if form == "narrow" else int)
    )


@st.composite
def masks_over(draw, shape):
    return np.asarray(
        _generator(draw).random(shape) < draw(st.sampled_from([0, 0.03, 0.5, 0.9, 1]))
    )


@st.composite
def keys(draw, shape):
    key, axis = [], 0
    lead = tuple(draw(st.lists(st.integers(0, 4), min_size=1, max_size=2)))
    while axis < len(shape):
        kind = draw(
            st.sampled_from(["slice"] * 3 + ["int", "list", "step", "step", "mask", "other"])
        )
        length, used = shape[axis], 1
        if kind == "slice" or (kind == "step" and not length):
            key.append(draw(st.slices(length) | st.just(slice(None))))
        elif kind == "int":
            key.append(draw(st.integers(-length, length)))
        elif kind == "list":
            key.append(draw(lists_along(length)))
        elif kind == "step":
            key.append(
                draw(lists_along(length, tuple(draw(st.sampled_from([n, n, 1])) for n in lead)))
            )
        elif kind == "mask":
            used = draw(st.integers(1, len(shape) - axis))
            key.append(draw(masks_over(shape[axis : axis + used])))
        else:
            key.append(draw(st.sampled_from([None, None, True, False, ...])))
            used = draw(st.integers(0, len(shape) - axis)) if key[-1] is ... else 0
        axis += used
    return tuple(key)


def _lazily(item):
    is_array = isinstance(item, np.ndarray) and item.ndim
    return sw.asarray(Chunked(item, tuple(1 + n // 3 for n in item.shape))) if is_array else item


@st.composite
def selections(draw, values):
    kind = draw(st.sampled_from(["index", "index", "lazy", "outer", "take", "self"]))
    if kind == "outer" and values.ndim:
        items = [draw(lists_along(n) | masks_over((n,))) for n in values.shape]
        return (
            lambda a, b: a.oindex[tuple(items)] if hasattr(a, "oindex") else _outer(a, items),
            None,
        )
    if kind == "take" and values.size:
        axis = draw(st.none() | st.integers(0, values.ndim - 1)) if values.ndim else None
        positions = draw(lists_along(values.size if axis is None else values.shape[axis]))
        mode = draw(st.sampled_from(["raise", "wrap", "clip"]))
        return lambda a, b: np.take(a, np.array(positions, int), axis, mode=mode), None
    if kind == "self":
        return lambda a, b: a[a.real > 0], None
    key = draw(keys(values.shape))
    lazy_key = tuple(map(_lazily, key)) if kind == "lazy" else key
    return lambda a, b: a[key if isinstance(a, np.ndarray) else lazy_key], None


def _outer(values, items):
    for axis, item in enumerate(items):
        values = values[(slice(None),) * axis + (item,)]
    return values


@pytest.mark.usefixtures("small_regions")
@pytest.mark.filterwarnings("ignore:Out of bound index found")
@settings(max_examples=4 * settings().max_examples)
@given(st.data(), sources(), budgets())
def test_chains_of_selections_equal_numpys(data, source, budget):
    expected, array = draw_chain(data, *source, selections)
    with sw.options(**roomy(array, budget)):
        assert_same(pickle.loads(pickle.dumps(array)), expected)


@pytest.mark.usefixtures("small_regions")
@pytest.mark.filterwarnings("ignore:Out of bound index found")
@given(st.data(), st.integers(1, 3))
def test_a_selection_reads_exactly_the_chunks_that_hold_its_values(data, workers):
    shape = tuple(data.draw(st.lists(st.integers(1, 14), min_size=1, max_size=3)))
    chunks = tuple(data.draw(st.integers(1, n)) for n in shape)
    cells = np.indices(shape) // np.reshape(chunks, (-1,) + (1,) * len(shape))
    numbers = np.ravel_multi_index(cells, shape)
    source = Chunked(numbers, chunks)
    array = sw.asarray(source) + 0
    for _ in range(data.draw(st.integers(1, 3))):
        key = data.draw(keys(numbers.shape))
        try:
            numbers = np.asarray(numbers[key])
        except IndexError:
            continue
        array = array[key]
        if re.search("gather|by a mask|reshape", array.explain()):
            # Points within points read the box around them.
            part = data.draw(hnp.basic_indices(numbers.shape))
            numbers, array = np.asarray(numbers[part]), array[part]
            break
    with sw.options(workers=workers):
        assert_same(array, numbers)
    assert len(source.asked) == len(np.unique(numbers))


CALLS = noise((120_000, 40, 2), "i1")
PASSED = noise(len(CALLS), bool)
ROWS = {
    "mask": PASSED,
    "sorted": np.flatnonzero(PASSED),
    "shuffled": np.random.default_rng(0).permutation(len(CALLS)),
    "repeated": np.random.default_rng(0).integers(0, len(CALLS), 100_000),
}


@pytest.mark.parametrize("memory", ["4MB", "1GB"])
@pytest.mark.parametrize("saves", [False, True], ids=["compute", "save"])
@pytest.mark.parametrize("rows", ROWS)
def test_each_chunk_is_read_once_whatever_the_order(rows, saves, memory):
    source, samples = Chunked(CALLS, (2000, 20, 2)), [*range(39, 0, -2), 4]
    chosen = (sw.asarray(source) + 1)[ROWS[rows]][:, samples]
    with sw.options(memory=memory, workers=1):
        result = chosen.save("a.zarr", chunks=(3000, 21, 2)) if saves else chosen.compute()
    assert len(source.asked) == 120
    assert_same(
        zarr.open_array("a.zarr")[...] if saves else result, (CALLS + 1)[ROWS[rows]][:, samples]
    )


def test_a_page_reads_only_its_chunks():
    calls = stored(CALLS, (2000, 20, 2))
    page = calls[PASSED][:, [3, 5, 11]][30_000:31_000]
    chunks = np.unique(np.flatnonzero(PASSED)[30_000:31_000] // 2000)
    assert reads_of(page.compute) == len(chunks)
    assert_same(page, CALLS[PASSED][:, [3, 5, 11]][30_000:31_000])


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_selection_of_millions_stays_a_bit_mask(is_lazy):
    mask = noise(20_000_000, bool)
    calls = sw.asarray(Untouchable((len(mask), 200, 2), "i1", (10_000, 100, 2)))
    key = sw.asarray(Chunked(mask, (100_001,))) if is_lazy else mask
    tracemalloc.start()
    with sw.options(memory="8MB"):
        chosen = (calls[key] + 1)[::-1][:, [1, 7, 3]][5:]
    sw.clear_cache()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert chosen.shape == (mask.sum() - 5, 3, 2)
    assert (held < 5e6, peak < 15e6) == (True, True)


def test_indices_are_copied():
    mask, positions = np.array([True, False, True]), np.array([0, 2, 1])
    a = sw.asarray([5, 6, 7])
    by_mask, by_list = a[mask], a[positions]
    mask[:], positions[:] = True, 0
    assert (by_mask.compute().tolist(), by_list.compute().tolist()) == ([5, 7], [5, 7, 6])


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (np.ones(9, bool), "along axis 0; size of axis is 10 but .* is 9"),
        (sw.asarray(Untouchable((10, 3), bool)), "along axis 1; size of axis is 4 but .* is 3"),
        ((slice(None), [0, 4]), "index 4 is out of bounds for axis 1 with size 4"),
        ([-11], "index -11 is out of bounds for axis 0 with size 10"),
        (np.array([2**64 - 1], "u8"), "out of bounds for axis 0"),
        (
            [0.0, 1.0],
            "valid indices, and the index for axis 0 with size 10 is float64",
        ),
        (1.0, "is float"),
        (([0, 1], [0, 1, 2]), r"shapes \(2,\) \(3,\)"),
    ],
)
def test_a_bad_index_raises_at_once(key, message):
    with pytest.raises(IndexError, match=message):
        sw.asarray(Untouchable((10, 4)))[key]


def test_names_follow_a_selection_and_uneven_spacing_goes():
    a = sw.asarray(np.zeros((3, 8, 8)), axes="cyx", spacing=2).with_meta(
        channel_names=["r", "g", "b"]
    )
    chosen = a.oindex[[2, 0], [0, 1, 5], [1, 3, 5]]
    assert (chosen.axes, chosen.channel_names) == (("c", "y", "x"), ("b", "r"))
    assert (chosen.spacing[1:], chosen.origin[2]) == ((1, 4), 2)
    assert a[:, np.eye(8, dtype=bool)].axes == ("c", None)


@pytest.mark.parametrize("other", [1, 2])
def test_two_slices_of_the_same_chunks_read_them_once(other):
    values = noise((100_000, 40, 3), "i1")
    calls = stored(values, (5000, 10, 3))
    with sw.options(memory="6MB", workers=2), sw.counters() as counted:
        assert_same(
            (calls[..., 0] != calls[..., other]).sum(1).compute(),
            (values[..., 0] != values[..., other]).sum(1),
        )
    assert counted.chunks_read == 80


def test_what_numpy_also_takes_or_refuses():
    a = sw.asarray(np.eye(3))
    assert_same(np.compress([1, 0, 1, 0], a, axis=0), np.eye(3)[[0, 2]])
    assert_same(sw.percentile(a, sw.asarray([50.0, 90])), np.percentile(np.eye(3), [50, 90]))
    with pytest.raises(IndexError, match="axis 1 with size 3 is float64"):
        a[:, 1.0]
    with pytest.raises(TypeError, match="std of a slabwise array does not take 'mean'"):
        np.std(a, mean=1)
