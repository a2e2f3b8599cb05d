"""The lookup table gives NumPy's values, and NumPy's warnings for the values present only."""

import numpy as np
import pytest
from support import Chunked, assert_same, noise

import slabwise as sw
from slabwise.graph.programs import table

SHAPE = (3, 300, 301)


@pytest.fixture(params=["take", "compiled"])
def lookups(request, monkeypatch):
    """Forces one way of looking up, and records for each region whether the table served it."""
    monkeypatch.setattr(table.jit, "is_worth_starting", lambda size: request.param == "compiled")
    served = []

    def recording(*arguments):
        served.append(table.fill_from_table(*arguments))
        return served[-1]

    monkeypatch.setattr("slabwise.graph.nodes.elementwise.fill_from_table", recording)
    with sw.options(workers=1):
        yield served


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", ">i2", "f2"])
@pytest.mark.parametrize("result", ["u1", "f2", "f8"])
def test_values(lookups, dtype, result):
    def chain(a):
        return (np.clip(a, 0, 100) / 100 * 255).astype(result)

    values = abs(noise(SHAPE, dtype)) if dtype == "f2" else noise(SHAPE, dtype)
    for source in (values, Chunked(values, (2, 100, 100))):
        assert_same(chain(sw.asarray(source)), chain(values))
        assert_same(chain(sw.asarray(source)).T[::-1, ::2], chain(values).T[::-1, ::2])
    assert_same(np.stack([chain(sw.asarray(values))] * 2, -1), np.stack([chain(values)] * 2, -1))
    assert lookups
    assert all(lookups)


@pytest.mark.parametrize(
    "chain", [lambda a: np.log(a) * 2, lambda a: 1000 / a, lambda a: 2 ** (a // 9), np.sqrt]
)
def test_absent_values_raise_nothing(lookups, chain):
    values = noise(SHAPE, "i2") % 100 + 1
    with np.errstate(all="raise"):
        assert_same(chain(sw.asarray(values)), chain(values))
    assert lookups
    assert all(lookups)


def test_an_absent_value_between_present_ones_raises_nothing(lookups):
    values = noise(SHAPE, "i2") | 1
    assert_same(1000 / sw.asarray(values), 1000 / values)


def test_present_values_warn_and_raise_as_in_numpy(lookups):
    values = noise(SHAPE, "i2") % 100 + 1
    values[-1, -1, -1] = 0
    quotient = 1000 / sw.asarray(values)
    with np.errstate(divide="ignore"):
        expected = 1000 / values
        assert_same(quotient, expected)
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        assert_same(quotient, expected)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        quotient.compute()
    with pytest.raises(ValueError, match="negative integer powers"):
        (2 ** (sw.asarray(values) - 1)).compute()


def test_the_error_state_under_which_an_operation_was_written_holds(lookups):
    values = noise(SHAPE, "u1")
    with np.errstate(divide="ignore"):
        lazy, expected = np.log(sw.asarray(values) * 1.0), np.log(values * 1.0)
    assert_same(lazy, expected)
    assert_same(lazy[0, 0], expected[0, 0])
