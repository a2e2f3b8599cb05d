"""What runs before its consumers runs once, only for the frames that are needed, and together."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import ndimage
from support import Chunked, Untouchable, assert_same, noise, reads_of, stored

import slabwise as sw
from slabwise.engine.plan.planner import Planner
from slabwise.engine.prepared import Prepared
from slabwise.geometry.index_map import IndexMap, Selection
from slabwise.graph.schedule import Schedule

VALUES = noise((6, 16, 64, 64)) % 1000


@pytest.fixture
def movie():
    return stored(VALUES, (1, 4, 64, 64)).with_meta(axes="tzyx")


def counting(calls):
    def function(frame):
        calls.append(frame.shape)
        return frame + 1

    return function


def test_statistics_that_are_ready_together_share_their_reads():
    values = noise((64, 256, 256)) % 1000
    a = sw.asarray(Chunked(values, (1, 256, 256)))
    lazy = [a.min(), a.max(), a.sum(0), sw.label(a > 990)]
    with sw.options(memory="6MB"):
        assert reads_of(lambda: sw.compute(*lazy[:3], lazy[3][0])) == 64
    assert_same(lazy[3], ndimage.label(values > 990)[0])


def test_a_result_lasts_until_its_source_is_replaced(movie):
    brightest = movie.max()
    assert reads_of(brightest.compute) == 24
    sw.clear_cache()
    assert reads_of((movie[0, 0] / brightest).compute) == 1
    assert reads_of(pickle.loads(pickle.dumps(brightest)).compute) == 0
    sw.asarray(VALUES // 2).save("source.zarr", overwrite=True, chunks=movie.chunks, shards=False)
    assert int(sw.open("source.zarr").max()) == 499


def test_labels_of_a_frame_need_only_the_frames_before_it(movie):
    labels = sw.label(movie > 900)
    assert [reads_of(labels[t].compute) for t in (1, 0, 2, 5)] == [8, 0, 4, 12]
    in_space = np.pad(ndimage.generate_binary_structure(3, 1)[None], [(1, 1)] + [(0, 0)] * 3)
    expected, count = ndimage.label(VALUES > 900, in_space)
    assert_same(labels, expected)
    assert labels.count == count


def test_a_loop_of_reductions_takes_work_in_proportion_to_its_length(monkeypatch):
    def steps_for(length):
        a, level, expected = sw.asarray(VALUES[0, 0]), 0, 0
        for _ in range(length):
            level = np.maximum(a, level).min() + 1
            expected = np.maximum(VALUES[0, 0], expected).min() + 1
        steps.clear()
        assert int(level) == expected
        return len(steps)

    def noting(self, *arguments, begin=Schedule.__init__, **keywords):
        begin(self, *arguments, **keywords)
        steps.extend(self.steps)

    steps = []
    monkeypatch.setattr(Schedule, "__init__", noting)
    assert steps_for(200) <= 10.5 * steps_for(20)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("workers", [1, 8])
def test_a_filter_after_map_frames_runs_each_frame_once(workers, resume):
    values, calls = noise((4, 64, 128, 128)) % 1000, []
    lazy = sw.asarray(Chunked(values, (1, 8, 128, 128)), axes="tzyx")
    smooth = sw.gaussian_filter(sw.map_frames(counting(calls), lazy, dtype="u2"), 2)
    with sw.options(memory="16MB", workers=workers):
        saved = smooth.save("a.zarr", chunks=(1, 16, 64, 64), shards=False, resume=resume)
    assert len(calls) == 4
    assert_same(saved, ndimage.gaussian_filter(values + 1, (0, 2, 2, 2)))


def test_a_mask_from_each_pixels_colour_needs_no_pass_of_its_own():
    values = noise((1024, 1024, 3), "u1")
    slide = stored(values, (128, 128, 3))
    with sw.options(memory="8MB"), sw.counters() as work:
        saved = np.where(slide.mean(-1, keepdims=True) < 200, slide, 0).save("a.zarr")
    assert (work.chunks_read, work.bytes_spilled) == (64, 0)
    assert_same(saved, np.where(values.mean(-1, keepdims=True) < 200, values, 0))


@pytest.mark.parametrize("shape", [(512, 2048, 2048), (4000, 8192, 8192)])
def test_more_workers_add_no_spill_and_few_reads(shape):
    blurred = sw.gaussian_filter(sw.asarray(Untouchable(shape, chunks=(1, *shape[1:]))), 2)
    costs = []
    for workers in (2, 8, 32, 128):
        with sw.options(memory="4GB", workers=workers):
            text = blurred.explain("a.zarr")
        costs.append((text.count("\nspill"), max(map(float, re.findall(r"ion ([\d.]+)", text)))))
    assert len({spills for spills, _ in costs}) == 1
    assert max(again for _, again in costs) <= 2


def plane(lazy, t, z):
    picks = {0: Selection.of_array(np.array([t])), 1: Selection.of_array(np.array([z]))}
    return IndexMap.along(lazy.shape, picks)


def test_a_prepared_expression_plans_once_and_runs_each_frame_once(movie, monkeypatch):
    calls, plans = [], []

    def noting(*arguments, plan=Planner.plan):
        plans.append(arguments)
        return plan(*arguments)

    monkeypatch.setattr(Planner, "plan", noting)
    lazy = sw.map_frames(counting(calls), movie, dtype="u2") * 2
    prepared = Prepared(lazy._expression.node)
    places = [(t, z) for t in range(3) for z in range(16)]
    with ThreadPoolExecutor(4) as pool:
        planes = list(pool.map(lambda at: prepared.compute(plane(lazy, *at)), places))
    assert_same(np.reshape(planes, (3, 16, 64, 64)), (VALUES[:3] + 1) * 2)
    assert len(calls) == 3
    assert len(plans) <= 8


@pytest.mark.parametrize("workers", [1, 4])
def test_a_float_sum_of_a_crop_reads_each_chunk_once(workers):
    values = noise((64, 512, 512), "f4")
    cropped = sw.asarray(Chunked(values, (32, 64, 64)))[3:, 5:, 7:]
    with sw.options(memory="6MB", workers=workers), sw.counters() as work:
        assert float(cropped.sum(dtype="f8")) == pytest.approx(values[3:, 5:, 7:].sum(dtype="f8"))
    assert (work.chunks_read, work.bytes_spilled) == (128, 0)


def test_a_float_sum_has_the_same_bits_if_its_tiles_are_filled_in_parts():
    values, totals = noise((200, 512, 512)), []
    for memory in ("30MB", "2GB"):
        projection = sw.asarray(Chunked(values, (200, 32, 32))).max(0)
        with sw.options(memory=memory), sw.counters() as work:
            totals.append(float((projection / np.float32(3)).std()))
        assert (work.chunks_read, work.bytes_spilled) == (256, 0)
    assert totals[0] == totals[1] == pytest.approx((values.max(0) / 3).std(), 1e-4)


def test_a_prepared_expression_may_hold_a_barrier_and_its_copy(movie):
    lazy = (movie - (top := movie.max())) + pickle.loads(pickle.dumps(top))
    assert_same(Prepared(lazy._expression.node).compute(plane(lazy, 1, 2))[0, 0], VALUES[1, 2])
