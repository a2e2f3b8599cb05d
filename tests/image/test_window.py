import numpy as np
import pytest
from support import Chunked, assert_same, noise

import slabwise as sw


@pytest.mark.parametrize("source", ["?", "u1", "i2", "u2", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("target", ["u1", "i1", "u2", "i4", "f4"])
def test_window_is_its_formula(source, target):
    values = noise((3, 200, 200), source)
    expected = (np.clip(values.astype("f8"), -20, 90.5) + 20) / 110.5
    if target != "f4":
        limits = np.iinfo(target)
        expected = np.rint(expected * (limits.max - limits.min) + limits.min)
    lazy = sw.window(sw.asarray(Chunked(values, (2, 70, 200))), -20, 90.5, dtype=target)
    assert_same(lazy, expected.astype(target))


def test_ties_round_to_even():
    assert sw.window([1, 3, 5, 7], 0, 510).compute().tolist() == [0, 2, 2, 4]


@pytest.mark.parametrize("dtype", ["u1", "i2", "u8", "i8"])
def test_the_ends_and_the_values_that_are_not_numbers(dtype):
    limits, values = np.iinfo(dtype), [-np.inf, 0, np.nan, 1, np.inf]
    expected = [limits.min, limits.min, 0, limits.max, limits.max]
    assert sw.window(values, 0, 1, dtype=dtype).compute().tolist() == expected
    assert sw.window(values, 1, 1, dtype=dtype).compute().tolist() == [0] * 5


def test_the_widest_window():
    assert sw.window([-1e308, 0, 1e308], -1e308, 1e308, dtype="f8").compute().tolist() == [
        0,
        0.5,
        1,
    ]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"low": 5, "high": 1}, ValueError, "low is 5 and high is 1"),
        ({"low": np.nan, "high": 1}, ValueError, "finite"),
        ({"low": "0", "high": 1}, TypeError, "number"),
        ({"low": 0, "high": 1, "dtype": "c8"}, TypeError, "real numbers"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        sw.window([1], **arguments)
