"""The loader, with real workers and ranks. Reads are counted from outside the library."""

import collections
import gc
import json
import multiprocessing
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import monai
import numpy as np
import pytest
import torch
import torchio
from support import assert_same, noise, require_program
from test_patches import cohort, patch_of

import slabwise as sw
from slabwise.runtime.prefetch import Prefetcher
from slabwise.training.loader import order
from slabwise.training.patches import prefetcher

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(autouse=True)
def join_fetchers():
    """What a loader prefetches must not be counted by the next test."""
    yield prefetcher.get().flush
    prefetcher.get().flush()


@pytest.fixture
def fetching_in_line(monkeypatch):
    """Subjects are prefetched at once, so that what is evicted depends on the order alone."""

    def add(self, owner, requests, threads):
        for request in requests:
            request.fetch()

    monkeypatch.setattr(Prefetcher, "add", add)


def as_lists(loader):
    return [{key: value.tolist() for key, value in batch.items()} for batch in loader]


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_hold_the_right_patches_even_when_kept(workers):
    subjects, values = cohort(4, (70, 70, 70))
    for number, subject in enumerate(subjects):
        subject |= {"id": f"s{number}", "age": 40 + number / 2, "note": None}
    loader = sw.Patches(subjects, 64, per_subject=12).loader(4, num_workers=workers)
    # Views of some batches stay alive while the others' memory is used again.
    kept = [{**b, "t1": b["t1"][:, 0]} for n, b in enumerate(loader) if n % 3 == 0]
    assert (len(loader), len(kept)) == (12, 4)
    for batch in kept:
        for i, number in enumerate(batch["subject"].tolist()):
            assert (batch["id"][i], batch["age"][i]) == (f"s{number}", 40 + number / 2)
            box = tuple(slice(c, c + 64) for c in batch["corner"][i])
            assert_same(batch["t1"][i].numpy(), values[number]["t1"][box])
            assert_same(batch["seg"][i, 0].numpy(), values[number]["seg"][box])
        assert batch["note"] == [None] * 4


def test_a_worker_uses_its_shared_memory_again():
    # An earlier loader that was collected meanwhile would give up the segments.
    gc.collect()
    loader = sw.Patches([{"a": noise((9, 9))}], 4, per_subject=60).loader(num_workers=1)
    assert len({batch["a"].data_ptr() for batch in loader}) <= 5


class Both:
    def __init__(self):
        self.first = sw.from_torchio(torchio.RandomNoise())
        self.second = sw.from_monai(monai.transforms.RandShiftIntensityd("t1", 5.0, prob=1))

    def __call__(self, item, rng):
        return {**self.second(self.first(item, rng), rng), "drawn": rng.random()}


@pytest.mark.parametrize("augments", [False, True])
@pytest.mark.slow
def test_the_same_batches_whoever_makes_them(augments):
    subjects, _ = cohort(4)

    def run(**settings):
        transform = Both() if augments else None
        sampler = sw.LabelSampler("seg")
        patches = sw.Patches(
            subjects, 3, per_subject=3, sampler=sampler, transform=transform, seed=5
        )
        loader = patches.loader(batch_size=2, **settings)
        return [as_lists(loader) for _ in range(2)]

    first, second = expected = run()
    orders = [[n for batch in epoch for n in batch["subject"]] for epoch in expected]
    assert (
        orders[0] != orders[1] != sorted(orders[1]) == sorted(orders[0]) == sorted([*range(4)] * 3)
    )
    assert not any(batch in second for batch in first)
    assert run(num_workers=1) == run(num_workers=3, persistent_workers=True) == expected
    assert run(num_workers=1, multiprocessing_context="spawn", persistent_workers=True) == expected


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_set_epoch_reaches_the_persistent_workers_of_a_plain_loader(context):
    patches = sw.Patches([{"a": noise((99, 99))}], 2, per_subject=4, seed=0)
    settings = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
    loader = torch.utils.data.DataLoader(patches, 4, **settings)
    for epoch in (0, 7):
        patches.set_epoch(epoch)
        (batch,) = loader
        assert_same(batch["a"].numpy(), np.stack([item["a"] for item in patches]))


def raise_warnings(worker):
    warnings.simplefilter("error", UserWarning)


@pytest.mark.parametrize(("context", "persistent"), [("fork", False), ("spawn", True)])
def test_workers_notice_a_second_pass_without_an_epoch(context, persistent):
    patches = sw.Patches([{"a": noise((99, 99))}], 2, per_subject=8, seed=0)
    settings = {"multiprocessing_context": context, "persistent_workers": persistent}
    loader = torch.utils.data.DataLoader(
        patches, 2, True, num_workers=1, worker_init_fn=raise_warnings, **settings
    )
    assert len(list(loader)) == 4
    with pytest.raises(UserWarning, match="set_epoch"):
        list(loader)


def test_epochs_count_on_from_where_they_are_set():
    patches = sw.Patches([{"a": noise((99, 99))}], 2, per_subject=4, seed=0)
    epochs = [as_lists(patches.loader(2)) for _ in range(3)]
    (loader := patches.loader(2)).sampler.set_epoch(1)
    assert [as_lists(loader), as_lists(loader)] == epochs[1:]
    assert epochs[1] != epochs[2]


def test_the_arguments_of_a_data_loader():
    class Doubled(sw.Patches):
        def __getitem__(self, index):
            return {"a": super().__getitem__(index)["a"] * 2}

    subjects = [{"a": np.full((4, 4), n, dtype)} for n, dtype in enumerate(["u1", "i2", "f4"])]
    patches = sw.Patches(subjects, 2)

    def firsts(loader):
        return [batch["a"][..., 0, 0, 0].tolist() for batch in loader]

    assert firsts(patches.loader(3, shuffle=False)) == [[0, 1, 2]]
    assert firsts(patches.loader(2, shuffle=False, drop_last=True)) == [[0, 1]]
    assert firsts(patches.loader(None, sampler=[2, 2, 0])) == [2, 2, 0]
    assert firsts(Doubled(subjects, 2).loader(3, shuffle=False)) == [[0, 2, 4]]
    assert list(patches.loader(2, collate_fn=len)) == [2, 1]
    with pytest.raises(ValueError, match=r"subjects 0 and 1: only one of them has 'b'"):
        list(sw.Patches([subjects[0], {**subjects[0], "b": 1}], 2).loader(2, shuffle=False))


def test_a_worker_s_error_names_the_subject_and_the_file():
    subjects, _ = cohort()
    Path("2_seg.nii.gz").write_bytes(b"")
    with pytest.raises(OSError, match=r"subject 2, 'seg': .*2_seg\.nii\.gz is damaged"):
        list(sw.Patches(subjects, 4).loader(num_workers=2))


def served(web, subjects):
    return [{key: f"{web.url}/{path}" for key, path in subject.items()} for subject in subjects]


def test_coming_subjects_are_fetched_in_the_background(web, join_fetchers):
    subjects, _ = cohort(20)
    next(iter(sw.Patches(served(web, subjects), 4).loader(shuffle=False)))
    join_fetchers()
    largest = max(subjects, key=lambda subject: sum(map(os.path.getsize, subject.values())))
    wanted = {f"/{path}" for subject in (*subjects[:9], largest) for path in subject.values()}
    assert sorted(web.requests) == sorted(wanted)


class InTurns(sw.Patches):
    """Four workers make their batches strictly one after another."""

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.turns = [multiprocessing.Semaphore(int(worker == 0)) for worker in range(4)]

    def __getitems__(self, indices):
        if (worker := torch.utils.data.get_worker_info()) is None:
            return super().__getitems__(indices)
        self.turns[worker.id].acquire()
        try:
            return super().__getitems__(indices)
        finally:
            self.turns[(worker.id + 1) % 4].release()


@pytest.mark.parametrize("count", [12, 48])
@pytest.mark.slow
def test_a_cache_of_a_third_fetches_each_subject_once(web, count, fetching_in_line):
    subjects, values = cohort(count, (32, 32, 32))
    fetched = {0: [], 4: []}
    for workers, epochs in fetched.items():
        cache = sw.Cache(f"c{workers}", max_size=count * 32**3)
        patches = InTurns(served(web, subjects), 8, per_subject=8, cache=cache, seed=0)
        loader, mixed = patches.loader(4, num_workers=workers), 0
        for _ in range(3):
            for batch in loader:
                numbers, corner = batch["subject"].tolist(), batch["corner"][0]
                mixed += len(set(numbers)) > 1
                expected = values[numbers[0]]["t1"][tuple(slice(c, c + 8) for c in corner)]
                assert_same(batch["t1"][0, 0].numpy(), expected)
            epochs.append(collections.Counter(web.requests))
            web.requests.clear()
        assert count < 48 or mixed > 2 * len(loader)
    assert fetched[4] == fetched[0]
    first, *later = fetched[0]
    # One subject is fetched beforehand, to learn how many the cache holds.
    assert len(first) == 2 * count <= first.total() <= 2 * count + 2
    assert all(count <= len(epoch) == epoch.total() for epoch in later)


def test_two_ranks_read_each_file_once_and_then_leave_it_alone(web):
    require_program("strace")
    os.mkdir("slow"), os.chdir("slow")
    subjects = [{k: f"slow/{v}" for k, v in s.items()} for s in cohort(10, (30, 30, 30))[0]]
    os.chdir("..")
    Path("subjects.json").write_text(json.dumps(subjects[:6] + served(web, subjects[6:])))
    late, web.delay_s = [], 0.05
    web.fault = lambda path: late.append(path) if os.path.exists("epoch-0-is-over") else None
    traced = "trace=%file,%stat,%fstat,read,pread64,mmap"
    strace = ["strace", "-ff", "--seccomp-bpf", "-ttt", "-y", "-s0", "-e", traced, "-o", "trace"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [*strace, sys.executable, ROOT / "tests/helpers/ranks.py", rank], env=environment
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    lines = [line for path in Path().glob("trace.*") for line in path.read_text().splitlines()]
    over = min(float(line.split()[0]) for line in lines if "epoch-0-is-over" in line)
    touches = [line for line in lines if re.search(r'[/"]slow\b', line)]
    assert max(float(line.split()[0]) for line in touches) < over
    assert not late
    read = collections.Counter()
    for line in touches:
        if match := re.search(r"read\w*\(\d+<.*/(slow/.*?)>.* = (\d+)$", line):
            read[match[1]] += int(match[2])
    assert read == {p: os.path.getsize(p) for s in subjects[:6] for p in s.values()}
    assert web.bytes_sent == sum(os.path.getsize(p) for s in subjects[6:] for p in s.values())

    seen = [json.loads(Path(f"seen-{rank}.json").read_text()) for rank in "01"]
    for mine, theirs in zip(*seen):
        assert len(mine) == len(theirs) == 8
        counts = collections.Counter(row[0] for row in mine + theirs)
        assert sorted(counts.values()) == [3, 3, 3, 3, 4]
    seeded = {tuple(row) for rank in seen for epoch in rank[::2] for row in epoch}
    assert len(seeded) == 3 * 15


def test_warming_a_dataset(web):
    subjects, values = cohort()
    cache = sw.Cache("c")
    patches = sw.Patches(served(web, subjects), 4, prepare=lambda s: {"a": -s["t1"]}, cache=cache)
    cache.warm(patches)
    web.fault = lambda path: 500
    for item in patches:
        assert_same(item["a"], patch_of(-values[item["subject"]]["t1"], item["corner"], 4))


def test_ranks_with_different_room_still_share_out_every_patch():
    parts = [
        order.shuffled(
            12, 4, window, order.Share(rank, 3, False), *map(np.random.default_rng, (0, rank))
        )
        for rank, window in enumerate((None, 2, 8))
    ]
    assert sorted(np.concatenate(parts).tolist()) == list(range(48))


def test_small_files_of_large_volumes_do_not_thrash_the_cache(web, fetching_in_line):
    sw.asarray(noise((12, 12, 12))).save("0.nii.gz")
    for number in range(1, 25):
        sw.asarray(np.full((40, 40, 40), number, "int16")).save(f"{number}.nii.gz")
    subjects = [{"a": f"{web.url}/{number}.nii.gz"} for number in range(25)]
    patches = sw.Patches(subjects, 4, per_subject=8, cache=sw.Cache("c", max_size="1.1MB"), seed=0)
    loader = patches.loader(4)
    for _ in range(2):
        with sw.counters() as counted:
            assert len(list(loader)) == 50
        assert counted.bytes_read < 1.3 * sum(map(os.path.getsize, Path().glob("*.nii.gz")))


def test_augmented_epochs_fetch_each_file_once(web, join_fetchers):
    subjects, _ = cohort(4)
    recipe = sw.Augment.nnunet(probabilities={"rotate": 1})
    loader = sw.Patches(served(web, subjects), 4, augment=recipe, per_subject=3).loader()
    assert [len(list(loader)) for _ in range(2)] == [12, 12]
    join_fetchers()
    assert sorted(web.requests) == sorted(f"/{path}" for own in subjects for path in own.values())
