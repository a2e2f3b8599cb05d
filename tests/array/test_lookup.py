"""A lookup in a table in memory gives NumPy's answer, and reads nothing until it is asked to."""

import pickle
import tracemalloc

import numpy as np
import pytest
from support import Chunked, Untouchable, assert_same, noise, reads_of, stored

import slabwise as sw
from slabwise.engine.fingerprints.fingerprint import fingerprint
from slabwise.formats.states import Survey

POSITIONS = np.random.default_rng(0).integers(-7, 7, (5, 6, 7))
TABLES = {
    "integers": noise(7, "i2"),
    "swapped": noise(7, ">f4"),
    "strided": noise(14, "u8")[::-2],
    "flags": noise(7, bool),
    "words": np.array(["a", "bb", "", "dddd", "e", "f", "g"]),
    "strings": np.array([*"abcdef", "long" * 9], np.dtypes.StringDType()),
    "objects": np.array([None, 1, "two", 3.0, 4, 5, 6], object),
    "dates": np.arange(7).astype("M8[s]"),
    "records": noise(14, "u2").view([("a", "u2"), ("b", "u2")]),
    "colours": noise((7, 3), "u1"),
    "columns": noise((5, 7), ">i4").T,
    "no columns": np.zeros((7, 0)),
}


def lazy(values, chunks=(2, 4, 3), **meta):
    return sw.asarray(Chunked(values, chunks[: values.ndim]), **meta)


@pytest.mark.usefixtures("small_regions")
@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("dtype", ["i1", "u1", ">i2", "u4", "i8", "u8"])
def test_a_lookup_equals_numpys(name, dtype):
    table = TABLES[name]
    positions = (POSITIONS if "i" in dtype else POSITIONS % 7).astype(dtype)
    for part in np.s_[...], np.s_[0, 0], np.s_[0, 0, 0, ...], np.s_[:0]:
        source = Chunked(positions, (2, 4, 3))
        result = sw.asarray(table)[sw.asarray(source)[part]]
        assert not source.asked
        expected = np.asarray(table[positions][part], table.dtype)
        assert_same(pickle.loads(pickle.dumps(result)), expected)
    assert_same(sw.asarray(table)[lazy(positions)][..., ::-2], table[positions][..., ::-2])


@pytest.mark.parametrize(
    "pick",
    [
        lambda table, a: table[a, 1],
        lambda table, a: table[a, ::-1][..., [0, 2, 0]],
        lambda table, a: table[:, 0][None, a, ...],
        lambda table, a: (table * 2)[a],
        lambda table, a: table.T[:, a],
        lambda table, a: table.take(a, axis=0),
        lambda table, a: np.take(table.T, a, axis=-1),
        lambda table, a: np.take(table[:, 0], a > 0),
        lambda table, a: np.take(table[:, 0], a * 100, mode="wrap"),
        lambda table, a: np.take(table, a * 3, 0, mode="clip"),
        lambda table, a: table[:, 1][table[:, 0][a] % 7],
    ],
)
def test_other_spellings_are_lazy_too(pick):
    source, table = Chunked(POSITIONS, (2, 4, 3)), TABLES["colours"]
    result = pick(sw.asarray(table), sw.asarray(source))
    assert not source.asked
    assert_same(result, pick(table, POSITIONS))


def test_an_array_that_is_no_table_is_indexed_as_by_a_list():
    values, rows = noise((7, 3, 2)), POSITIONS[0, 0]
    assert_same(sw.asarray(values)[lazy(rows)], values[rows])
    assert_same(sw.asarray(values[..., 0])[lazy(rows), rows % 3], values[rows, rows % 3, 0])
    assert_same(
        np.take(lazy(values), lazy(rows * 9), mode="wrap"), values.take(rows * 9, mode="wrap")
    )
    assert sw.asarray(values[..., 0], spacing=2)[lazy(rows)].spacing == (1, 2)
    channels = sw.asarray([1, 2], axes="c").with_meta(channel_names=["a", "b"])
    assert channels[sw.asarray([1])].channel_names == ("b",)
    with pytest.raises(IndexError, match="index 9 is out of bounds for axis 1 with size 3"):
        lazy(values)[:, sw.asarray([9])]
    with pytest.raises(IndexError, match="float64"):
        sw.asarray([1, 2])[sw.asarray([0.0])]


@pytest.mark.parametrize("table", ["integers", "colours"])
@pytest.mark.parametrize(
    ("dtype", "bad"), [("u1", 7), ("i1", -8), ("u2", 60_000), ("i4", 7), ("u8", 2**64 - 1)]
)
def test_only_a_value_that_is_there_and_out_of_range_raises(table, dtype, bad):
    # These are enough values for the steps to be replaced by a table over the whole dtype.
    positions, table = (noise((2, 400, 400)) % 7).astype(dtype), TABLES[table]
    positions[1, 5, 5] = bad
    result = np.sqrt(abs(sw.asarray(table)[lazy(positions, (1, 400, 400))]))
    assert_same(result[0], np.sqrt(abs(table[positions[0]])))
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds for axis 0 with size 7"):
        result.compute()


def test_an_empty_table():
    table = sw.asarray(np.zeros(0))
    assert_same(table[lazy(POSITIONS)[:0]], np.zeros((0, 6, 7)))
    with pytest.raises(IndexError, match="with size 0"):
        table[lazy(POSITIONS)].compute()


def test_a_lookup_fuses_with_the_steps_around_it():
    labels = stored(POSITIONS, (1, 6, 7))
    result = sw.asarray(TABLES["integers"])[labels - 0] + 1
    assert "subtract, look up, add" in result.explain()
    assert reads_of(result[3].compute) == 1


def test_the_result_lies_where_the_positions_do():
    affine = np.diag([2.0, 3, 4, 1])
    labels = sw.asarray(Untouchable((4, 5, 6)), axes="zyx").with_meta(affine=affine, kind="labels")
    merged = sw.asarray([1, 2], axes="x", spacing=9)[labels]
    assert (merged.axes, merged.spacing, merged.kind) == (("z", "y", "x"), (2, 3, 4), "labels")
    colours = sw.asarray(TABLES["colours"])[labels[0]]
    assert (colours.axes, colours.spatial_axes, colours.kind) == (("y", "x", "c"), (0, 1), "image")
    np.testing.assert_array_equal(colours.affine, labels[0].affine)
    assert sw.asarray(TABLES["columns"])[labels[0]].spatial_axes == (0, 1)
    named = sw.asarray(np.ones((2, 2)), axes=[None, "c"]).with_meta(channel_names=["u", "v"])
    assert named[labels].sel(c="v").shape == labels.shape
    assert sw.asarray([1, 2], axes="t")[sw.asarray([0, 0, 1])].axes == ("t",)
    image = labels.with_meta(kind="image")
    assert (sw.asarray([0.5])[labels].kind, sw.asarray([1])[image].kind) == ("image", "image")
    assert sw.asarray([1], kind="labels")[image].kind == "labels"


@pytest.mark.parametrize("name", ["integers", "colours"])
def test_a_fingerprint_follows_the_values_of_the_table(name):
    table, labels = TABLES[name], stored(POSITIONS, (1, 6, 7))
    first, same, other = (
        fingerprint(sw.asarray(values)[labels]._expression.node, Survey())
        for values in (table, table.copy(), table + 1)
    )
    assert first == same != other
    assert not first.unknown
    assert_same(sw.asarray(table)[labels].save("out.zarr", resume=True), table[POSITIONS])


@pytest.mark.parametrize("part", [np.s_[:, 0], np.s_[:, :3], np.s_[:]])
def test_a_large_table_is_not_copied(part):
    table, positions = np.zeros((2**20, 4))[part], lazy(POSITIONS)
    tracemalloc.start()
    sw.asarray(table)[positions].compute()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < table.nbytes / 4
