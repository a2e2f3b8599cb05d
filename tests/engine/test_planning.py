"""Costs, as counts: chunks read, bytes spilled and bytes held."""

import functools
import gc
import os
import pickle
import re
import sys
import threading

import numcodecs
import numpy as np
import pytest
import zarr
from support import (
    Chunked,
    Untouchable,
    assert_same,
    noise,
    reads_of,
    run_python,
    stored,
    write_zarr,
)

import slabwise as sw
from slabwise.graph.cache import chunk_cache
from slabwise.runtime import machine


def planned(text, pattern):
    return float(re.search(pattern, text)[1].replace(",", ""))


def test_one_row_of_a_petabyte_reads_only_its_chunks():
    huge = zarr.create_array("a.zarr", shape=(100_000,) * 3, chunks=(4, 4, 1000), dtype="u2")
    huge[50_000:50_008, 4:8] = 7
    row = (sw.open("a.zarr") * 2 + 1)[50_001, 5]
    assert planned(row.explain(), r"reads +(\d+) chunks") == 100
    with sw.counters() as counted:
        assert_same(row, np.full(100_000, 15, "u2"))
    assert counted.chunks_read == 100
    files = [f"a.zarr/c/12500/1/{i}" for i in range(100)]
    assert counted.bytes_read == sum(map(os.path.getsize, files))


def test_a_step_skips_the_chunks_that_it_steps_over():
    a = stored(noise((100, 10)), (5, 5))
    assert reads_of(a[::-20, 7].compute) == 5


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize(
    "work",
    [
        lambda a: (a * a + a).compute(),
        lambda a: a[3:, ::-1, 1:].T.compute(),
        lambda a: (a[1:] - a[:-1]).compute(),
        lambda a: np.pad(a, 3, "reflect").compute(),
        lambda a: sw.compute(a + 1, a > 5),
        lambda a: a.save("b.zarr", access="slices"),
        lambda a: a.save("b.zarr", chunks=(16, 64, 64)),
    ],
)
def test_each_chunk_is_read_once_though_the_array_exceeds_the_budget(work, workers):
    source = Chunked(noise((330, 200, 300)), (11, 50, 100))
    with sw.options(memory="30MB", workers=workers):
        reads = reads_of(lambda: work(sw.asarray(source)))
    # A worker that falls behind the others can find a shared chunk evicted.
    assert 360 <= reads <= (360 if workers == 1 else 430)


def test_a_background_that_fits_is_read_once_for_all_frames():
    frames, background = noise((60, 500, 500)), Chunked(noise((500, 500), seed=1), (100, 500))
    with sw.options(memory="12MB", workers=2):
        difference = sw.asarray(Chunked(frames, (1, 250, 500))) - sw.asarray(background)
        assert_same(difference, frames - background.values)
    assert len(background.asked) == 5


def test_the_cache_serves_the_next_plane_until_it_is_cleared():
    a = stored(noise((20, 40, 40)), (10, 20, 20))
    assert [reads_of(a[z].compute) for z in (0, 1, 10, 2)] == [4, 0, 4, 0]
    sw.clear_cache()
    assert reads_of(a[0].compute) == 4


def test_the_cache_keeps_to_the_budget():
    a = sw.asarray(Chunked(noise((50, 10, 100, 100)), (1, 10, 100, 100)))
    with sw.options(memory="2MB"):
        for t in range(50):
            a[t, 0].compute()
            assert 0 < chunk_cache.held_bytes <= 2e6


def test_threads_that_want_one_chunk_decode_it_once(monkeypatch):
    askers, everyone_has_asked = set(), threading.Event()

    def asking(*arguments, get=chunk_cache.get, **settings):
        askers.add(threading.current_thread())
        if len(askers) == 8:
            everyone_has_asked.set()
        return get(*arguments, **settings)

    monkeypatch.setattr(chunk_cache, "get", asking)
    source = Chunked(noise((8, 9)), (8, 9), lambda box: everyone_has_asked.wait(5))
    a, rows = sw.asarray(source, concurrent=True), {}
    threads = [
        threading.Thread(target=lambda i=i: rows.update({i: a[i].compute()})) for i in range(8)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(np.stack([rows[i] for i in range(8)]), source.values)
    assert (len(source.asked), len(askers)) == (1, 8)


def test_a_failed_read_is_not_remembered():
    failures = [OSError("try again")]

    def fail_once(box):
        if failures:
            raise failures.pop()

    source = Chunked(noise(4), (4,), fail_once)
    a = sw.asarray(source)
    with pytest.raises(OSError, match="try again"):
        a.compute()
    assert chunk_cache.held_bytes == 0
    assert_same(a, source.values)


CLASHES = {
    "planes to series": (lambda a: a, {"access": "series"}),
    "a transposed save": (lambda a: a.T[::-1] // 2, {"access": "slices"}),
    "operands that clash": (lambda a: a + a.T, {}),
}


@pytest.mark.parametrize("name", CLASHES)
def test_clashing_layouts_spill_and_leave_no_scratch(name):
    change, settings = CLASHES[name]
    values = noise((300, 200, 300))
    a = change(sw.asarray(Chunked(values, (1, 200, 300))))
    assert "spill" not in a.explain("a.zarr", **settings)
    with sw.options(memory="8MB", workers=2) as now, sw.counters() as counted:
        assert "spill" in a.explain("a.zarr", **settings)
        a.save("a.zarr", **settings)
    uses = 2 if name == "operands that clash" else 1
    assert counted.chunks_read <= 300 * uses
    assert 0 < counted.bytes_spilled <= 1.01 * values.nbytes * uses
    assert not os.listdir(now.scratch)
    assert_same(zarr.open_array("a.zarr")[...], change(values))


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
def test_a_spill_that_runs_out_of_room_says_what_to_do():
    stored(noise((300, 200, 300)), (1, 200, 300), compressors=None)
    result = run_python("""
        import resource, slabwise as sw
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, 10**7))
        sw.options(memory="8MB")
        try:
            sw.open("source.zarr").save("a.zarr", access="series")
        except OSError as error:
            print(error)
    """)
    assert re.search(r"cannot write the spill .*scratch=", result.stdout)
    assert (os.listdir(), os.listdir(sw.options().scratch)) == (["source.zarr"], [])


@pytest.mark.parametrize("memory", ["3MB", "6MB", "12MB", "1GB"])
@pytest.mark.parametrize("chunks", [(1, 200, 300), (16, 64, 64), (64, 33, 37)])
def test_explain_predicts_the_reads(chunks, memory):
    a = sw.asarray(Chunked(noise((200, 200, 300)), (23, 50, 70)))
    with sw.options(memory=memory, workers=1):
        expected = planned(a.explain("a.zarr", chunks=chunks), r"reads +([\d,]+) chunks")
        actual = reads_of(lambda: a.save("a.zarr", chunks=chunks))
    assert expected / 1.5 <= actual <= expected * 1.5
    assert actual <= 3.5 * 9 * 4 * 5


def test_workers_are_dropped_before_the_budget_is_broken():
    source = Chunked(noise((8, 1000, 1000)), (1, 1000, 1000))
    for memory, workers in (("1GB", 8), ("20MB", 3), ("5MB", 1)):
        with sw.options(memory=memory, workers=8):
            assert planned(sw.asarray(source).explain(), r"on (\d+) worker") == workers
            assert_same(sw.asarray(source), source.values)


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs Linux's /proc")
@pytest.mark.parametrize(
    "work",
    [
        "sw.window(a, 0, 900).save('b.zarr', access='blocks')",
        "(np.sqrt(a) + np.pad(a[2:-2, 2:-2, 2:-2], 2)).save('b.zarr', compression='lz4')",
        "a.save('b.zarr', access='series', compression='lz4')",
        "np.concatenate([a[:40], a[40:].astype('f8')[:, ::-1].astype('u2') + a[:-40]]).persist()",
    ],
)
@pytest.mark.slow
def test_measured_memory_keeps_to_the_budget(work):
    plane = sw.asarray(noise((1000, 1000)) % 1000)
    np.broadcast_to(plane, (150, 1000, 1000)).save("a.zarr", chunks=(1, -1, -1), compression="lz4")
    result = run_python(f"""
        import numpy as np, slabwise as sw
        def held(name):
            return int(open("/proc/self/status").read().split(name + ":")[1].split()[0])
        sw.options(memory="48MB", workers=4)
        a = sw.open("a.zarr")
        a[:1, :9].save("warm.zarr")
        open("/proc/self/clear_refs", "w").write("5")
        before = held("VmRSS")
        {work}
        print(1024 * (held("VmHWM") - before))
    """)
    assert int(result.stdout) < 48e6 + 8e6


@pytest.mark.skipif(sys.platform != "linux", reason="the holes are glibc's")
def test_cached_chunks_leave_no_holes_in_the_heap():
    """Blosc's buffer for a block left one beside each chunk, which added half to the cache."""
    chunks, blosc = (1, 55, 50, 100), numcodecs.Blosc("lz4")
    write_zarr("a.zarr", noise(chunks) % 1000, chunks, compressors=blosc, zarr_format=2)
    zarr.open_array("a.zarr").resize((3, 55, 1000, 1000))
    for t, y, x in list(np.ndindex(3, 20, 10))[1:]:
        os.link("a.zarr/0.0.0.0", f"a.zarr/{t}.0.{y}.{x}")
    result = run_python("""
        import psutil, slabwise as sw
        from slabwise.kernels.cpu import jit
        jit.COMPILE_ABOVE_SIZE = 0
        sw.options(memory="400MB", workers=2)
        a = sw.open("a.zarr")
        a[0, 0].compute()
        before = psutil.Process().memory_info().rss
        a[1, 0].compute(), a[2, 0].compute()
        print(psutil.Process().memory_info().rss - before)
    """)
    assert 0.8 < int(result.stdout) / 220e6 < 1.2


def test_persist_computes_once_and_frees_its_space():
    source = Chunked(noise((30, 40)), (7, 7))
    kept = (sw.asarray(source, axes="yx", spacing=2) // 3).with_meta(attrs={"any": {1}}).persist()
    part, scratch = kept[5:], sw.options().scratch
    source.asked.clear()
    del kept
    sw.clear_cache()
    assert_same(pickle.loads(pickle.dumps(part)), source.values[5:] // 3)
    assert_same(part, source.values[5:] // 3)
    assert (source.asked, part.origin, part.attrs) == ([], (10, 0), {"any": {1}})
    assert os.listdir(scratch)
    del part
    gc.collect()
    assert not os.listdir(scratch)


def test_options_nest_and_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("SLABWISE_MEMORY", "1GiB")
    monkeypatch.setenv("SLABWISE_PROGRESS", "off")
    now = sw.options()
    with sw.options(workers=7):
        with sw.options(memory="5MB", workers=3):
            assert (now.memory, now.workers) == (5_000_000, 3)
        assert (now.memory, now.workers, now.progress) == (2**30, 7, False)
    with pytest.raises(ValueError, match="workers: 0 is not a whole number"):
        sw.options(memory="1MB", workers=0)
    assert now.memory == 2**30
    monkeypatch.setenv("SLABWISE_MEMORY", "plenty")
    with pytest.raises(ValueError, match="SLABWISE_MEMORY: 'plenty' is not a size"):
        sw.asarray([1]).compute()


CGROUPS = {
    "0::/job/step": {
        "job/memory.max": "800000000",
        "job/memory.current": "700000000",
        "job/memory.stat": "anon 1\nactive_file 100000000\ninactive_file 200000000",
        "job/step/memory.max": "max",
        "job/step/cpu.max": "50000 100000",
    },
    "4:memory:/job\n3:cpu,cpuacct:/job": {
        "memory/job/memory.limit_in_bytes": "800000000",
        "memory/job/memory.usage_in_bytes": "700000000",
        "memory/job/memory.stat": "total_inactive_file 300000000",
        "cpu,cpuacct/job/cpu.cfs_quota_us": "100000",
        "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
    },
}


@pytest.mark.parametrize("membership", CGROUPS, ids=["v2", "v1"])
def test_defaults_follow_the_control_group(membership, tmp_path, monkeypatch):
    for name, text in {**CGROUPS[membership], "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    for cached in ("total_memory_bytes", "_cpu_quota"):
        monkeypatch.setattr(machine, cached, getattr(machine, cached).__wrapped__)
    assert (sw.options().memory, sw.options().workers) == (200_000_000, 1)
    with pytest.raises(MemoryError, match=r"400\.0 MB is free"):
        sw.asarray(Untouchable((500, 1000, 1000), "u1")).compute()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_workers_follow_the_cpu_affinity():
    run_python("""
        import os, slabwise as sw
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        assert sw.options().workers == 1
    """)


@pytest.mark.parametrize("memory", ["12MB", "1GB"])
def test_a_costly_background_is_made_once(memory):
    values = noise((40, 500, 600))
    a = sw.asarray(Chunked(values, (1, 250, 600)))
    difference = a - functools.reduce(np.minimum, a)
    with sw.options(memory=memory, workers=2):
        assert reads_of(lambda: difference.save("a.zarr", access="slices")) <= 5 * 80
    assert_same(sw.open("a.zarr"), values - values.min(0))
