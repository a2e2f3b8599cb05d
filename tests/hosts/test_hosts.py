"""A Dask cluster of several hosts, which share one data folder and nothing else.

Each host mounts that folder through FUSE, and so numbers its files in its own way. The folder lies
on a file system whose times are whole seconds.
"""

import os
import subprocess
import threading
import time
from pathlib import Path

import dask
import distributed
import numpy as np
import pytest
from hosts import DELAY_S, Host, Network
from scipy import ndimage
from support import assert_same, noise, stored

import slabwise as sw
from slabwise.geometry.tuning import tuning
from slabwise.runtime.options import setting

VALUES = ndimage.gaussian_filter(noise((6, 24, 96, 96)), (0, 2, 2, 2))
SLOW_S = 0.3
"""What each frame takes in the jobs that are disturbed."""


class Site:
    """The scheduler, in this process, and the hosts that have joined it."""

    def __init__(self, folder, client, network):
        self.data, self.scratch = folder / "data", folder / "scratch"
        self.client, self.network, self.hosts, self._folder = client, network, [], folder

    def start(self, *more_mounts, memory="1GB"):
        mounts = [
            f"unionfs -o nonempty,hard_remove {self._folder}/disk=RW {self.data}",
            f"mount -t tmpfs private {self.scratch}",
            *more_mounts,
        ]
        self.hosts.append(Host(self.network, self.client.scheduler.address, mounts, memory))
        return self.hosts[-1]

    def settle(self, count):
        """Waits until the scheduler has just that many workers."""
        deadline = time.monotonic() + 120
        while len(self.client.nthreads()) != count:
            assert time.monotonic() < deadline
            assert all(host.is_running for host in self.hosts)
            time.sleep(0.1)

    def stop(self, host):
        self.hosts.remove(host)
        # A killed process still closes its connections, and a host that loses power does not.
        self.network.cut_off.add(host.address)
        host.kill()

    def run(self, job, **settings):
        sw.clear_cache()
        with sw.options(cluster=self.client, **settings), sw.counters() as work:
            result = job()
        assert work.chunks_read == 0
        return result


@pytest.fixture(scope="module")
def _site(tmp_path_factory):
    network, folder = Network(), tmp_path_factory.mktemp("site")
    commands = "mkdir disk data scratch && mke2fs -q -t ext4 -I 128 image 2G"
    commands += " && mount -o loop image disk && mount --bind disk data"
    subprocess.run(commands, shell=True, check=True, cwd=folder)
    config = {"distributed.scheduler.worker-ttl": "8s", "distributed.comm.timeouts.connect": "5s"}
    settings = {"host": network.address, "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        dask.config.set(config),
        distributed.LocalCluster(n_workers=0, protocol="tcp", **settings) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield (site := Site(folder, client, network))
        for host in site.hosts:
            host.kill()
    subprocess.run("umount -l data disk", shell=True, check=True, cwd=folder)


@pytest.fixture
def site(_site, monkeypatch, request):
    while len(_site.hosts) < 3:
        _site.start()
    _site.settle(3)
    (folder := _site.data / request.node.name.replace("[", "-").rstrip("]")).mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SLABWISE_SCRATCH", str(_site.scratch))
    monkeypatch.setattr(tuning, "smallest_task_bytes", 1)
    return _site


@pytest.fixture
def movie(site):
    return stored(VALUES, (1, 12, 48, 48)).with_meta(axes="tzyx")


def test_the_hosts_are_apart(site):
    def facts():
        return os.uname().nodename, os.stat(mine).st_ino, os.listdir(scratch)

    (mine := Path("mine").absolute()).touch()
    (site.scratch / "private").touch()
    scratch, started = str(site.scratch), time.monotonic()
    names, inodes, listings = zip(*site.client.run(facts).values())
    assert time.monotonic() - started > 2 * DELAY_S
    assert len({*names, os.uname().nodename}) == 4
    assert mine.stat().st_ino not in inodes
    assert not any("private" in listing for listing in listings)
    assert mine.stat().st_mtime_ns % 10**9 == 0


def fused(movie):
    places = [(0, 0, 0), (0, 0, 70.5), (1, 60, 3)]
    tiles = [movie[0].with_meta(spacing=1, origin=place) for place in places]
    return sw.fuse(
        [sw.shift(tile, (0, -y % 1, -x % 1), order=1) for tile, (_, y, x) in zip(tiles, places)]
    )


JOBS = {
    "save": lambda a: sw.window(a, percentiles=(1, 99), per="t"),
    "label": lambda a: sw.label(a > sw.threshold_otsu(a)),
    "split": lambda a: sw.split_touching(a[:2] > 33_500, 3),
    "fuse": fused,
    "spill": lambda a: a.cumsum("t", "u2"),
}


@pytest.mark.filterwarnings("ignore:.*overlaps")
@pytest.mark.parametrize("name", JOBS)
def test_results_are_those_of_one_machine(site, movie, name):
    saved = site.run(lambda: JOBS[name](movie).save("result.ome.zarr"), memory="8MB")
    assert_same(saved, JOBS[name](movie).compute())
    assert sorted(os.listdir()) == ["result.ome.zarr", "source.zarr"]


@pytest.mark.parametrize("name", ["a.npy", "a.tif", "a.h5", "a.nii.gz"])
def test_single_files_are_read_on_every_host(site, name):
    saved = sw.asarray(VALUES).save(name)
    assert_same(site.run(lambda: (saved + 1).save("result.zarr")), saved.compute() + 1)


def slowly(movie, log):
    """Each call leaves a file in the shared folder `log`, named after its host."""
    os.mkdir(log := os.path.abspath(log))

    def negative(frame):
        Path(log, f"{os.uname().nodename}-{os.urandom(4).hex()}").touch()
        time.sleep(SLOW_S)
        return ~frame

    return sw.map_frames(negative, movie, per=["t", "z"], dtype="u2")


def hosts_in(log):
    return {name.partition("-")[0] for name in os.listdir(log)}


def name_of(host):
    return f"link{host.address.rpartition('.')[2]}"


def when_at_work(host, action):
    """Starts a thread that calls `action` once the host is in the middle of a task."""

    def watch():
        while name_of(host) not in hosts_in("calls"):
            time.sleep(0.01)
        action()

    (thread := threading.Thread(target=watch, daemon=True)).start()
    return thread


def slow_job(movie, labels):
    lazy, expected = slowly(movie[:, :8], "calls"), ~VALUES[:, :8]
    if labels:
        mask = lazy > 32_767
        lazy, expected = sw.label(mask), sw.label(sw.asarray(expected > 32_767, axes="tzyx"))
    return lambda: lazy.save("result.zarr", chunks=(1, 2, 96, 96), shards=False), expected


@pytest.mark.parametrize("labels", [False, True])
def test_a_host_is_lost_in_mid_job(site, movie, labels):
    job, expected = slow_job(movie, labels)
    watcher = when_at_work(lost := site.hosts[0], lambda: site.stop(lost))
    assert_same(site.run(job, memory="2MB"), expected)
    assert not watcher.is_alive()
    assert sorted(os.listdir()) == ["calls", "result.zarr", "source.zarr"]


@pytest.mark.parametrize("seconds", [3, 20])
def test_a_host_is_cut_off_and_goes_on_writing(site, movie, seconds):
    """After the longer time the scheduler has given its tasks to others, and turns it away."""
    job, expected = slow_job(movie, False)

    def cut_off():
        site.network.cut_off.add(host.address)
        time.sleep(seconds)
        site.network.cut_off.remove(host.address)

    watcher = when_at_work(host := site.hosts[0], cut_off)
    saved = site.run(job, memory="2MB")
    files = sorted(Path("result.zarr").rglob("*"))
    watcher.join(60)
    assert not watcher.is_alive()
    assert_same(sw.open("result.zarr"), expected)
    assert_same(saved, expected)
    assert sorted(Path("result.zarr").rglob("*")) == files
    assert sorted(os.listdir()) == ["calls", "result.zarr", "source.zarr"]
    site.stop(host)


@pytest.mark.parametrize("hidden", ["source", "twin", "target"])
def test_what_one_host_cannot_see_is_one_error_before_any_work(site, hidden):
    for folder in ("in", "out", "other"):
        os.mkdir(folder)
    stored(VALUES[:, ::-1], (2, 12, 48, 48), "other/a.zarr")
    movie = stored(VALUES, (1, 12, 48, 48), "in/a.zarr").with_meta(axes="tzyx", spacing=2)
    os.utime("other/a.zarr/zarr.json", (1, 1))
    mount = {
        "source": f"mount -t tmpfs own {Path('in').absolute()}",
        "twin": f"mount --bind {Path('other').absolute()} {Path('in').absolute()}",
        "target": f"mount -t tmpfs own {Path('out').absolute()}",
    }[hidden]
    odd = site.start(mount)
    site.settle(4)
    problem = {"source": "cannot see .*in/a.zarr", "target": "cannot see .*out"}
    try:
        with pytest.raises(OSError, match=f"{odd.address}.* {problem.get(hidden, 'sees another')}"):
            site.run(lambda: sw.label(slowly(movie, "calls") > 9).save("out/b.zarr"))
    finally:
        site.stop(odd)
    assert os.listdir("calls") == os.listdir("out") == []


def test_hosts_that_arrive_late_are_used_within_their_own_memory(site, movie, capsys):
    for host in list(site.hosts):
        site.stop(host)
    site.settle(0)
    budgets = Path("budgets").absolute()
    budgets.mkdir()

    def noting(frame):
        (budgets / str(setting("memory"))).touch()
        return frame

    threading.Timer(2, site.start, kwargs={"memory": "900MB"}).start()
    lazy = sw.map_frames(noting, slowly(movie, "calls"), per=["t", "z"], dtype="u2")

    def second():
        while not os.listdir("calls"):
            time.sleep(0.05)
        site.start(memory="900MB")

    threading.Thread(target=second, daemon=True).start()
    saved = site.run(lambda: lazy.save("result.zarr", chunks=(1, 2, 96, 96), shards=False))
    assert_same(saved, ~VALUES)
    assert hosts_in("calls") == set(map(name_of, site.hosts))
    assert len(site.hosts) == 2
    assert os.listdir(budgets) == ["450000000"]
    assert capsys.readouterr().err.count("waiting for the cluster to get a worker") == 1


def test_the_cache_follows_a_file_that_is_rewritten_within_a_second(site, tmp_path):
    cache = sw.Cache(tmp_path)
    for number in range(3):
        np.save("a.npy", values := noise((9, 9), seed=number))
        assert_same(cache("a.npy"), values)
