"""However a job is run, its answer is the same, and it costs about what `explain` says."""

import os
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage
from support import assert_same, noise, stored

import slabwise as sw
from slabwise.geometry.tuning import tuning

SHAPE = (12, 24, 96, 128)
LAYOUTS = [(1, 1, 96, 128), (1, 24, 32, 32), (12, 6, 16, 16), (2, 8, 48, 64), (5, 7, 40, 50)]
SEEDS = range(int(os.environ.get("SEEDS", 5)))


def note_call(frame):
    with open("calls", "a") as log:
        log.write("x")
    return frame[::-1]


IN_SPACE = (0, 1, 1, 1)
STEPS = {
    "scale": (lambda a: a * np.float32(0.3), None),
    "flip": (lambda a: a[:, ::-1, :, ::-1], None),
    "difference": (lambda a: a - np.concatenate([a[:1], a[:-1]]), None),
    "blur": (lambda a: sw.gaussian_filter(a, 1), lambda v: ndimage.gaussian_filter(v, IN_SPACE)),
    "maximum": (
        lambda a: sw.maximum_filter(a, 3),
        lambda v: ndimage.maximum_filter(v, (1, 3, 3, 3)),
    ),
    "background": (lambda a: a - a.min(0), None),
    "per frame": (lambda a: a - a.mean((1, 2, 3), keepdims=True), None),
    "total": (lambda a: a / a.std(), None),
    "cumsum": (lambda a: np.cumsum(a, 0), None),
    "function": (
        lambda a: sw.map_frames(note_call, a, dtype=a.dtype),
        lambda v: v[:, ::-1],
    ),
    "clip": (lambda a: np.minimum(a, a.max() / 2), None),
}


def drawn(seed):
    """A lazy movie after some steps, NumPy's answer, a layout to save it in, and a budget."""
    draw = random.Random(seed)
    values = (noise(SHAPE) % 1000).astype("f4")
    names = draw.choices(list(STEPS), k=draw.randint(1, 3))
    stored(values, draw.choice(LAYOUTS), compressors=None)

    def build():
        sw.clear_cache()
        lazy = sw.open("source.zarr", axes="tzyx")
        for name in names:
            lazy = STEPS[name][0](lazy)
        return lazy

    for name in names:
        values = (STEPS[name][1] or STEPS[name][0])(values)
    layout = {"chunks": draw.choice(LAYOUTS), "shards": False, "compression": None}
    return names, build, values, layout, draw.choice(["8MB", "24MB", "200MB"])


def planned_reads(text):
    return sum(int(n.replace(",", "")) for n in re.findall(r"reads +([\d,]+) chunk", text))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_workers_resuming_and_a_cluster_change_neither_the_answer_nor_much_of_the_cost(
    seed, nearby_cluster, monkeypatch
):
    monkeypatch.setattr(tuning, "fold_tile_size", 2**13)
    names, build, expected, layout, memory = drawn(seed)
    draw = random.Random(seed)
    ways = [({"workers": n}, False) for n in (1, draw.choice([2, 3, 8]), draw.choice([32, 128]))]
    ways += [({"workers": draw.choice([1, 4, 128])}, True), ({"cluster": nearby_cluster}, False)]
    results, reads, calls = [], [], []
    for settings, resume in ways:
        lazy = build()
        Path("calls").write_text("")
        with sw.options(memory=memory, **settings), sw.counters() as work:
            text = lazy.explain("out.zarr", resume=resume, **layout)
            saved = lazy.save("out.zarr", resume=resume, **layout)
        results.append(saved.compute())
        reads.append(work.chunks_read)
        calls.append(len(Path("calls").read_text()))
        shutil.rmtree("out.zarr")
    np.testing.assert_allclose(results[0], expected, 1e-4, 1e-5 * np.abs(expected).max())
    for result in results[1:]:
        assert_same(result, results[0])
    assert max(reads[:-1]) <= 2 * min(reads), (names, memory, reads)
    # Threads keep a small source in the cache for the next pass, and a cluster does not.
    assert reads[-1] <= max(2, text.count("\npass ")) * min(reads), (names, memory, reads)
    assert max(calls) <= 2 * min(calls), (names, memory, calls)


@pytest.mark.parametrize("seed", SEEDS)
def test_explain_predicts_what_is_then_counted(seed):
    names, build, _, layout, memory = drawn(seed)
    draw = random.Random(seed)
    resume, workers = draw.random() < 0.5, draw.choice([1, 2, 16])
    with sw.options(memory=memory, workers=workers):
        lazy = build()
        text = lazy.explain("out.zarr", resume=resume, **layout)
        with sw.counters() as work:
            lazy.save("out.zarr", resume=resume, **layout)
    planned = planned_reads(text)
    assert 0.75 * work.chunks_read <= planned <= 1.25 * work.chunks_read, (names, text)
    assert ("spill" in text) <= (work.bytes_spilled > 0)


@pytest.mark.parametrize("then", ["flip", "function"])
def test_a_step_that_would_not_fit_beside_the_next_one_is_spilled(then):
    values = (noise(SHAPE) % 1000).astype("f4")
    stored(values, (12, 6, 16, 16))
    lazy = STEPS[then][0](np.cumsum(sw.open("source.zarr", axes="tzyx"), 0))
    with sw.options(memory="16MB"), sw.counters() as work:
        saved = lazy.save("out.zarr", chunks=(1, *SHAPE[1:]))
    assert_same(saved.compute(), (STEPS[then][1] or STEPS[then][0])(np.cumsum(values, 0)))
    assert work.chunks_read == 192
    assert 0 < work.bytes_spilled <= values.nbytes
