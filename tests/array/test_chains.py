"""Random expressions equal NumPy's, whatever the dtypes, chunks, workers and budget."""

import math
import pickle
import tempfile

import numpy as np
import pytest
import zarr
from chains import budgets, draw_chain, roomy, sources
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same

import slabwise as sw

pytestmark = pytest.mark.usefixtures("small_regions")


@settings(max_examples=4 * settings().max_examples)
@given(st.data(), sources(), budgets())
def test_a_chain_computes_to_numpys_answer(data, source, budget):
    expected, array = draw_chain(data, *source)
    with sw.options(**roomy(array, budget)):
        assert_same(array, expected)


@given(st.data(), sources(), budgets(), st.sampled_from([2, 3]))
def test_a_pickled_chain_saves_numpys_answer(data, source, budget, zarr_format):
    expected, array = draw_chain(data, *source)
    chunks = tuple(data.draw(st.integers(1 + n // 3, n + 1)) for n in expected.shape)
    layout = data.draw(
        st.sampled_from(
            [{"chunks": chunks}, {"access": "series"}, {"access": "blocks"}, {}]
            + [{"chunks": chunks, "shards": tuple(2 * n for n in chunks)}] * (zarr_format == 3)
        )
    )
    # A region is at least one output chunk, of every input at once.
    budget = roomy(array, budget)
    budget["memory"] += 64 * math.prod(layout.get("chunks", expected.shape))
    with tempfile.TemporaryDirectory(dir=".") as folder, sw.options(**budget):
        copy = pickle.loads(pickle.dumps(array))
        saved = copy.save(f"{folder}/a.zarr", zarr_format=zarr_format, **layout)
        assert_same(np.asarray(zarr.open_array(f"{folder}/a.zarr")[...]), expected)
        with sw.options(memory="1GB"):
            assert_same(saved, expected)


@given(st.data(), sources(), budgets())
def test_chains_computed_together_do_not_disturb_each_other(data, source, budget):
    first = draw_chain(data, *source)
    second = draw_chain(data, *first)
    pairs = [first, second, source, first]
    with sw.options(**roomy(second[1], budget)):
        results = sw.compute(*(array for _, array in pairs))
    for result, (expected, _) in zip(results, pairs):
        assert_same(result, expected)
    assert not np.shares_memory(results[0], results[3])
