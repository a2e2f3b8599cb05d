"""The Array's surface: NumPy's functions, laziness, immutability and its errors."""

import copy
import operator
import pickle

import numpy as np
import pytest
import scipy.special
from support import Chunked, Untouchable, assert_same, noise, stored

import slabwise as sw

VALUES = noise((6, 7, 8), "f4")
CALLS = {
    "power": lambda a: abs(a) ** 0.5 + a**2 + 2 ** (a / 100),
    "bool power": lambda a: (a > 0) ** 2,
    "divmod": lambda a: divmod(a, 7)[0] - divmod(9, a)[1],
    "frexp": lambda a: np.frexp(a)[1],
    "shifts": lambda a: (a.astype("i2") << 2 | 1) >> np.uint8(1),
    "transcendental": lambda a: np.exp(np.sin(a.astype("f8"))),
    "scipy ufunc": lambda a: scipy.special.expit(a),
    "ufunc dtype": lambda a: np.add(a, 1, dtype="f8"),
    "ndarray on the left": lambda a: np.arange(8) - a,
    "list operand": lambda a: a * list(range(8)),
    "compare with text": lambda a: a == "x",
    "clip keywords": lambda a: np.clip(a, min=-3, max=np.arange(8)),
    "clip method": lambda a: a.clip(max=2),
    "isin": lambda a: np.isin(a.astype("i1"), [1, 2, 3, 40], invert=True),
    "isclose": lambda a: np.isclose(a, a.round(1), atol=0.02),
    "complex": lambda a: (a + 2j).imag + np.real(a),
    "strings": lambda a: np.strings.add(a.astype("i1").astype(str), "!"),
    "times": lambda a: a.astype("i4").astype("m8[s]") + np.datetime64("2020-01-01"),
    "moveaxis": lambda a: np.moveaxis(a, [0, 1], [-1, 0]),
    "swapaxes": lambda a: a.swapaxes(0, -1).T,
    "rot90": lambda a: np.rot90(a, 3, (2, 0)),
    "flips": lambda a: np.flipud(np.fliplr(np.flip(a))),
    "squeeze": lambda a: np.expand_dims(a[:1], (0, -1)).squeeze(-1).squeeze(),
    "roll": lambda a: np.roll(a, (2, -11), (0, 2)),
    "hstack": lambda a: np.hstack([a[0, 0], np.ones(3), a[1, 1]]),
    "vstack": lambda a: np.vstack([a[0, 0], a[1]]),
    "stack with dtype": lambda a: np.stack([a, a], dtype="f8"),
    "iterate": lambda a: np.stack(list(a), -1),
    "pad one width": lambda a: np.pad(a, 2, constant_values=np.nan),
    "like": lambda a: np.zeros_like(a, "u1") + np.ones_like(a) * np.full_like(a, 2.5),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_numpys_functions_are_lazy_and_give_numpys_answer(call):
    lazy = call(sw.asarray(Untouchable(VALUES.shape, VALUES.dtype)))
    expected = call(VALUES)
    assert isinstance(lazy, sw.Array)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    assert_same(call(sw.asarray(Chunked(VALUES, (4, 3, 5)))), expected)


@pytest.mark.parametrize(
    "call",
    [
        np.gradient,
        np.fft.fft,
        np.linalg.norm,
        lambda a: np.add.at(a, 0, 1),
        lambda a: np.einsum("ij->j", a),
    ],
)
def test_an_unsupported_function_raises_and_loads_nothing(call):
    with pytest.raises(TypeError, match="slabwise array"):
        call(sw.asarray(Untouchable((4, 4))))


@pytest.mark.parametrize(
    "change",
    [
        lambda a: operator.setitem(a, 0, 1),
        lambda a: np.add(a, 1, out=np.empty(4)),
        lambda a: np.add(np.ones(4), 1, out=a),
        lambda a: np.clip(a, 0, 1, out=a),
        lambda a: operator.iadd(np.ones(4), a),
    ],
)
def test_arrays_are_immutable(change):
    with pytest.raises(TypeError, match="immutable"):
        change(sw.asarray(np.zeros(4)))


def test_nothing_that_a_user_holds_can_change_an_expression():
    values, offset = np.arange(4), np.ones(4, int)
    a = stored(values, (2,), attributes={"tags": ["x"]})
    total = alias = a + offset
    total += 1
    offset[:] = 9
    a.compute()[:] = 7
    a.attrs["tags"].append("y")
    assert_same(alias, values + 1)
    assert_same(total, values + 2)
    assert a.attrs == {"tags": ["x"]}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a[:, 7], IndexError, "index 7 is out of bounds for axis 1 with size 7"),
        (lambda a: a[0, 0, 0, 0], IndexError, "too many indices"),
        (lambda a: a[..., 0, ...], IndexError, "single ellipsis"),
        (lambda a: a[1.0], IndexError, "integers"),
        (lambda a: a[::0], ValueError, "step cannot be zero"),
        (lambda a: a + np.ones(3), ValueError, r"shapes \(6, 7, 8\) \(3,\)"),
        (lambda a: a + 70000, OverflowError, "out of bounds for uint16"),
        (lambda a: a.astype("u1", casting="safe"), TypeError, "cannot cast"),
        (lambda a: a.astype(object).astype(str), TypeError, "would depend on the values"),
        (lambda a: a.transpose(0, 0, 1), ValueError, "repeated axis"),
        (lambda a: np.flip(a, 3), np.exceptions.AxisError, "axis 3"),
        (lambda a: a.squeeze(0), ValueError, "has size 6"),
        (lambda a: np.concatenate([a, a.T]), ValueError, r"index 1 has shape \(8, 7, 6\)"),
        (lambda a: np.stack([a, a[1:]]), ValueError, "same shape"),
        (lambda a: np.pad(a, -1), ValueError, "negative"),
        (lambda a: np.pad(a, 1, "linear_ramp"), ValueError, "pads in the modes"),
        (lambda a: np.broadcast_to(a, (2**61, 6, 7, 8)), ValueError, "limit"),
        (lambda a: a[(None,) * 30], ValueError, "limit is 32"),
        (lambda a: a + np.ma.masked_equal([1], 1), TypeError, "mask"),
        (lambda a: sw.asarray([a, a]), TypeError, "np.stack"),
        (lambda a: sw.asarray("a.zarr"), TypeError, "sw.open"),
        (lambda a: sw.asarray({}), TypeError, "shape, dtype and slicing"),
        (bool, ValueError, "ambiguous"),
        (float, TypeError, "without axes"),
        (lambda a: np.asarray(a, copy=False), ValueError, "copy=False"),
    ],
)
def test_mistakes_raise_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call(sw.asarray(Untouchable((6, 7, 8))))


def test_scalars():
    a = sw.asarray(np.array([[3, 0]], "u1"))
    assert (int(a[0, 0]), float(a[0, 0] / 2), bool(a[0, 1]), a[:, 0].item()) == (3, 1.5, False, 3)
    assert (f"{a[0, 0]:03d}", "abcd"[a[0, 0]]) == ("003", "d")
    assert_same(np.asarray(a, "f4"), np.array([[3, 0]], "f4"))


def test_an_expression_may_be_thousands_of_operations_deep():
    values = noise((3000, 5), "i8")
    a = sw.asarray(Chunked(values, (100, 5)))
    total = a[0]
    for row in range(1, len(a)):
        total = (total + a[row])[::-1]
    expected = values[0]
    for row in values[1:]:
        expected = (expected + row)[::-1]
    assert_same(copy.deepcopy(pickle.loads(pickle.dumps(total))), expected)


def test_an_expression_that_reuses_itself_does_not_grow_exponentially():
    expected = noise((9, 9), "i8")
    a = sw.asarray(Chunked(expected, (4, 4)))
    for _ in range(60):
        a, expected = a * 3 + a.T[::-1], expected * 3 + expected.T[::-1]
    assert_same(a, expected)


def test_chunks_follow_an_expression():
    a = stored(noise((20, 30)), (5, 10), shards=(10, 30))
    assert (a.chunks, a.shards, a.nbytes, a.size, len(a)) == ((5, 10), (10, 30), 1200, 600, 20)
    assert ((a + 1).T.chunks, a[::2, 3].chunks, (a + 1).shards) == ((10, 5), (3,), None)


def test_reprs_read_nothing_and_keep_text_as_text():
    hostile = "<b>\x1b[2J"
    a = sw.asarray(Untouchable((2, 5000, 5000)), axes="cyx", spacing=0.5, units=hostile)
    a = a.with_meta(channel_names=[hostile, "GFP"], attrs={hostile: 1})
    assert "(2, 5000, 5000) uint16, 100.0 MB" in repr(a)
    assert "c, y, x" in repr(a)
    assert "\x1b" not in repr(a)
    assert "<b>" not in a._repr_html_()
    assert a._repr_html_().count("&lt;b&gt;") == 4
