"""On a real Dask scheduler with two worker processes, on loopback."""

import os
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from command import slabwise
from scipy import ndimage
from support import assert_same, noise, run_python, spiral, stored

import slabwise as sw
from slabwise.engine.run import cluster
from slabwise.geometry.messages.remedies import FLAGS, spelling
from slabwise.geometry.tuning import tuning
from slabwise.runtime import progress

VALUES = noise((12, 10, 64, 64)) % 1000


@pytest.fixture(scope="module")
def _client(tmp_path_factory):
    import dask
    import distributed

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("workers"))
        for name, value in {
            "ACCESS_KEY_ID": "dummy",
            "SECRET_ACCESS_KEY": "dummy",
            "EC2_METADATA_DISABLED": "true",
        }.items():
            patch.setenv(f"AWS_{name}", value)
        settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
        with dask.config.set({"distributed.worker.profile.enabled": False}):
            local = distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings)
    with local, distributed.Client(local, set_as_default=False) as client:
        yield client


@pytest.fixture
def client(_client, monkeypatch):
    monkeypatch.setattr(tuning, "smallest_task_bytes", 1)
    _client.wait_for_workers(2)
    return _client


@pytest.fixture
def remotely(client):
    def run(job, memory="4MB"):
        sw.clear_cache()
        with sw.options(cluster=client, memory=memory), sw.counters() as work:
            result = job()
        assert work.chunks_read == 0
        return result

    return run


@pytest.fixture
def movie():
    return stored(VALUES, (1, 5, 32, 32)).with_meta(axes="tzyx")


JOBS = {
    "window": lambda a: sw.window(a, percentiles=(1, 99), per="t"),
    "selection": lambda a: a[a[:, 0, 0, 0] > 400][..., [9, 3, 3]],
    "sum": lambda a: a.sum((0, 2)),
    "argmax": lambda a: a.argmax(),
    "centred": lambda a: a - a.mean("t").astype("i4"),
    "histogram": lambda a: sw.histogram(a, 10, (0, 1000))[0],
    "zoom": lambda a: sw.zoom(a[0], 1.5),
    "function": lambda a: sw.map_overlap(
        lambda block: block[..., ::-1, :].cumsum(0)[..., ::-1, :], a, halo=1
    ),
    "labels": lambda a: sw.keep_labels(sw.label(a > sw.threshold_otsu(a) * 1.5), min_size=3),
    "float sums": lambda a: (a / np.float32(7)).sum((0, 1, 2)) / a.std(),
    "cumsum": lambda a: (a / np.float32(7)).cumsum("t"),
    "propagation": lambda a: sw.binary_propagation(a > 998, mask=a > 600),
    "persisted": lambda a: (a + 1).persist()[3:],
}


@pytest.mark.parametrize("name", JOBS)
def test_results_are_the_local_ones_and_the_driver_reads_nothing(name, movie, remotely):
    found = remotely(lambda: np.asarray(JOBS[name](movie)))
    assert_same(found, np.asarray(JOBS[name](movie)))


def test_a_spiral_is_followed_from_tile_to_tile(remotely, monkeypatch):
    monkeypatch.setattr(tuning, "region_bytes", 1)
    seed, path = spiral(32)
    lazy = sw.binary_propagation(seed, mask=stored(path, (8, 8)))
    assert_same(remotely(lambda: lazy.save("a.zarr", resume=True)), path)


def test_cells_are_found_as_they_are_without_a_cluster(remotely, monkeypatch):
    monkeypatch.setattr(tuning, "smallest_flooded_size", 512)
    monkeypatch.setattr(tuning, "shared_transform_bytes", 2**13)
    mask = sw.balls(
        np.random.default_rng(0).integers(0, (20, 50, 60), (30, 3)), (20, 50, 60), 4
    ).save("m.zarr")

    def cells():
        split = sw.clear_border(sw.split_touching(mask, 3))
        joined = sw.segment(lambda tile: tile, split, size=20, halo=14)
        return sw.compute(sw.expand_labels(split, 40), joined)

    found, expected = remotely(cells), cells()
    assert expected[1].max() > 2
    assert_same(np.array(found), np.array(expected))


def test_scratch_space_that_workers_cannot_see_is_not_used(remotely, monkeypatch):
    monkeypatch.setattr(cluster.Cluster, "sees", lambda self, folder: False)
    planes = stored(values := noise((64, 256, 256)), (1, 256, 256))
    with pytest.raises(OSError, match=r"workers cannot see .* name a shared folder"):
        remotely(planes.persist)
    saved = remotely(lambda: planes.cumsum(0, "u2").save("a.zarr", access="slices"), "8MB")
    assert_same(saved, values.cumsum(0, "u2"))
    assert sorted(os.listdir("a.zarr")) == ["c", "zarr.json"]


def test_labels_in_scratch_space_are_saved_and_measured(movie, remotely, monkeypatch):
    monkeypatch.setattr(tuning, "sent_bytes", 0)
    saved = remotely(lambda: sw.label(movie[0] > 700).save("a.zarr", chunks=8, shards=16))
    assert_same(saved, ndimage.label(VALUES[0] > 700)[0])
    pd.testing.assert_frame_equal(
        remotely(lambda: sw.measure(saved, movie[0])), sw.measure(saved, movie[0])
    )


@pytest.mark.parametrize("name", ["a.zarr", "a.ome.zarr", "g.zarr/x/a", "a.h5", "a.zip", "s3"])
def test_saves(name, movie, remotely, request):
    settings = {"shards": (2, 10, 64, 64)} if name != "a.h5" else {}
    if name == "s3":
        bucket = request.getfixturevalue("bucket")
        name, settings["storage_options"] = f"{bucket.url}/a.zarr", bucket.options
    settings |= {"levels": 2} if "ome" in name else {}
    with sw.counters() as work:
        saved = remotely(lambda: (movie + 1).save(name, **settings))
    assert_same(saved, VALUES + 1)
    assert bool(work.chunks_written) == name.endswith((".h5", ".zip"))
    if "ome" in name:
        (movie + 1).save("local/a.ome.zarr", **settings)
        assert Path(name, "zarr.json").read_text() == Path("local", name, "zarr.json").read_text()
        assert_same(sw.open(name, level=1), sw.open(f"local/{name}", level=1).compute())


def test_a_spill_is_written_by_the_workers(remotely):
    planes = stored(values := noise((64, 256, 256)), (1, 256, 256))
    settings = {"chunks": (64, 16, 16), "compression": None}
    assert "spill" in remotely(lambda: planes.explain("a.h5", **settings), "2MB")
    with sw.counters() as work:
        assert_same(remotely(lambda: planes.save("a.h5", **settings), "2MB"), values)
    assert not work.bytes_spilled


@pytest.mark.parametrize("saves", [False, True])
def test_a_worker_is_killed_midway(saves, movie, remotely):
    token = os.path.abspath("killed")

    def deadly(frame):
        if frame[0, 0, 0] == VALUES[7, 0, 0, 0] and not os.path.exists(token):
            os.mkdir(token)
            os._exit(1)
        return frame + 1

    lazy = sw.map_frames(deadly, movie, dtype="u2")
    if saves:
        assert_same(remotely(lambda: lazy.save("a.zarr", shards=(2, 10, 64, 64))), VALUES + 1)
        assert sorted(os.listdir("a.zarr")) == ["c", "zarr.json"]
    else:
        assert remotely(lambda: int(lazy.sum())) == (VALUES + 1).sum()
    assert os.path.exists(token)


def test_a_failure_arrives_and_the_save_resumes_without_the_cluster(movie, remotely):
    token, log = os.path.abspath("mended"), os.path.abspath("log")

    def fragile(frame):
        with open(log, "a") as file:
            file.write(".")
        if frame[0, 0, 0] == VALUES[9, 0, 0, 0] and not os.path.exists(token):
            raise ZeroDivisionError("frame 9")
        return frame + 1

    lazy, settings = (
        sw.map_frames(fragile, movie, dtype="u2"),
        {"resume": True, "shards": (1, 10, 64, 64)},
    )
    with pytest.raises(ZeroDivisionError, match="frame 9") as raised:
        remotely(lambda: lazy.save("a.zarr", **settings))
    assert "fragile" in [entry.name for entry in raised.traceback]
    os.mkdir(token)
    with sw.counters() as work:
        saved = lazy.save("a.zarr", **settings)
    assert work.chunks_read <= 4 * 8
    assert_same(saved, VALUES + 1)


def test_tasks_are_named_and_few_at_a_time_and_progress_is_shown(
    movie, client, remotely, monkeypatch
):
    from distributed import Future

    keys, untaken, counts, fractions = [], set(), [], []

    def submitting(*arguments, key, submit=client.submit, **placement):
        if key[0].startswith("slabwise-check"):
            return submit(*arguments, key=key, **placement)
        keys.append(key)
        untaken.add(key)
        counts.append(len(untaken))
        return submit(*arguments, key=key)

    def taking(future, result=Future.result):
        untaken.discard(future.key)
        return result(future)

    monkeypatch.setattr(client, "submit", submitting)
    monkeypatch.setattr(Future, "result", taking)
    monkeypatch.setattr(tuning, "task_bytes", 1)
    with progress.observed(lambda label, fraction: fractions.append(fraction)):
        remotely(
            lambda: (movie - movie.min()).save("my movie.zarr", chunks=(1, 5, 32, 32), shards=False)
        )
    from dask.utils import key_split

    names = [key_split(key) for key in keys]
    assert set(names) == {"slabwise-saving-my-movie-zarr-min", "slabwise-saving-my-movie-zarr"}
    assert names == sorted(names, reverse=True)
    assert len(keys) > 96
    assert (max(counts), untaken) == (2 * cluster.TASKS_PER_THREAD, set())
    assert len(set(fractions)) > 50
    assert fractions[-1] == pytest.approx(1)


def test_a_store_that_a_worker_cannot_see_is_no_empty_array(movie, remotely, monkeypatch):
    pickled, (path,) = cluster.Cluster._pickled, Path().glob("*.zarr")

    def then_unmount(*arguments):
        found = pickled(*arguments)
        os.rename(path, "elsewhere")
        return found

    monkeypatch.setattr(cluster.Cluster, "_pickled", then_unmount)
    with spelling(FLAGS), pytest.raises(FileNotFoundError, match=r"(?s)cannot see.*--scratch"):
        remotely(movie.compute)


@pytest.mark.parametrize("name", ["a.zarr", "a.h5", "a.npy"])
def test_another_source_at_the_same_path_is_refused(name, remotely, monkeypatch):
    source = sw.asarray(VALUES).save(f"here/{name}")
    sw.asarray(VALUES[::-1]).save(f"there/{name}")

    def then_mount(*arguments, expected_paths=cluster.expected_paths):
        expected = expected_paths(*arguments)
        os.rename("here", "elsewhere")
        os.rename("there", "here")
        return expected

    monkeypatch.setattr(cluster, "expected_paths", then_mount)
    with pytest.raises(OSError, match=rf"the worker .* sees another .*{name}, whose size or time"):
        remotely(lambda: source.save("b.zarr"))
    assert sorted(os.listdir()) == ["elsewhere", "here"]


def test_a_job_waits_for_a_worker_and_takes_the_memory_of_the_smallest(movie, tmp_path, capsys):
    import distributed

    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    settings |= {"threads_per_worker": 1, "processes": False, "local_directory": str(tmp_path)}
    with (
        distributed.LocalCluster(n_workers=0, protocol="tcp", **settings) as local,
        distributed.Client(local, set_as_default=False) as client,
        sw.options(cluster=client),
    ):
        assert "cluster" in (movie + 1).explain()
        local.adapt(minimum=0, maximum=1, interval="50ms", wait_count=10**6)
        assert_same((movie + 1).compute(), VALUES + 1)
        assert capsys.readouterr().err.count("waiting for the cluster") == 1

    class Crowded:
        """Dask lists only five workers, unless it is asked for all."""

        def scheduler_info(self, n_workers=5):
            limits = [*[10**9] * 6, 10**8][: None if n_workers < 0 else n_workers]
            workers = ({"nthreads": 2, "memory_limit": limit} for limit in limits)
            return {"workers": dict(enumerate(workers))}

    assert cluster.Cluster(Crowded()).settings["memory"] == 10**8 // 2 // 2


def test_what_does_not_pickle_is_named(movie, remotely):
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot be sent to the cluster .*lock"):
        remotely(sw.map_frames(lambda frame: lock and frame, movie).compute)


def test_the_command_takes_an_address(movie, client):
    (path,) = Path().glob("*.zarr")
    address = client.scheduler.address
    assert "on a cluster of 2 threads" in slabwise(
        "convert", path, "a.zarr", "--cluster", address, "--explain"
    )
    slabwise("convert", path, "a.zarr", "--cluster", address)
    assert_same(sw.open("a.zarr"), VALUES)
    assert "does not exist" in slabwise("stats", path, "--cluster", "scheduler.json", status=1)
    with pytest.raises(ValueError, match="cluster: 4 is neither"):
        sw.options(cluster=4)


def test_clearing_the_cache_reaches_the_workers(movie, remotely):
    for _ in range(3):
        assert_same(remotely(movie[:2].compute, "64MB"), VALUES[:2])
    zarr.open_array(next(Path().glob("*.zarr")))[:2] = 7
    assert (remotely(movie[:2].compute, "64MB") == 7).all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_connects_to_an_address_by_itself(client):
    printed = run_python(f"""
import os, signal, numpy as np, slabwise as sw

def total(count):
    with sw.options(cluster={client.scheduler.address!r}):
        print(sw.asarray(np.ones(count)).sum().compute(), flush=True)

total(3)
if not os.fork():
    signal.alarm(60)
    total(4)
    os._exit(0)
os.wait()
""")
    assert printed.stdout.split() == ["3.0", "4.0"]
