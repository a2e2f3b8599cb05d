"""Patches: their values, where they are drawn, their transforms, and what is refused."""

import collections
import copy
import gc
import os
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import monai
import nibabel
import numpy as np
import pytest
import torch
import torchio
from scipy import stats
from support import Chunked, assert_same, noise, reads_of, stored

import slabwise as sw
from slabwise.geometry.tuning import tuning
from slabwise.runtime.process_local import ProcessLocal
from slabwise.training import adapters

AFFINE = np.diag([1.0, 2, 3, 1])


def cohort(count=3, shape=(14, 17, 12), suffix="nii.gz"):
    """The subjects, and their values."""
    subjects, values = [], []
    for number in range(count):
        t1 = noise(shape, "i2", number)
        values.append({"t1": t1, "seg": (t1 > 30000).astype("u1")})
        subjects.append({key: f"{number}_{key}.{suffix}" for key in values[-1]})
        for key, path in subjects[-1].items():
            nibabel.Nifti1Image(values[-1][key], AFFINE).to_filename(path)
    return subjects, values


def patch_of(values, corner, size, pad="constant"):
    rank = len(corner)
    lead = values.ndim - rank
    padded = np.pad(values, [(0, 0)] * lead + [(60, 60)] * rank, pad)
    box = (slice(60 + c, 60 + c + n) for c, n in zip(corner, np.broadcast_to(size, rank)))
    return (patch := padded[(..., *box)]).reshape(-1, *patch.shape[lead:])


@pytest.mark.parametrize("cache", ["default", "none", "plain", "compressed"])
@pytest.mark.parametrize("suffix", ["nii.gz", "nii"])
def test_items_are_their_places_in_the_files(cache, suffix):
    subjects, values = cohort(suffix=suffix)
    subjects = [{**s, "id": f"s{n}", "folder": Path("x")} for n, s in enumerate(subjects)]
    chosen = {"default": None, "none": False}.get(cache, sw.Cache("c", compress=cache != "plain"))
    patches = sw.Patches(subjects, (8, 5, 16), per_subject=4, labels="seg", cache=chosen)
    assert [item["id"] for item in patches] == [f"s{n // 4}" for n in range(12)]
    for item in patches:
        assert (item["folder"], item["corner"][2]) == ("x", 0)
        for key, whole in values[item["subject"]].items():
            assert_same(item[key], patch_of(whole, item["corner"], (8, 5, 16)))
    assert sw.Cache().info().entries == 6 * ((cache, suffix) == ("default", "nii.gz"))
    assert patches[-1]["subject"] == 2
    with pytest.raises(IndexError, match="12 patches"):
        patches[12]


@pytest.mark.parametrize("pad", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_padding_and_margins(pad):
    values, seen = noise((2, 9, 30), "f4"), []

    def transform(item, rng):
        seen.append(item["a"].copy())
        return {**item, "a": item["a"][:, ::-1], "extra": item["a"] * 2}

    patches = sw.Patches(
        [{"a": stored(values, (1, 4, 7))}],
        (12, 6),
        per_subject=60,
        sampler=lambda subject, size, rng: rng.integers(-25, 35, 2),
        transform=transform,
        margin=(1, 3),
        pad=pad,
        seed=0,
    )
    for item in patches:
        assert_same(seen.pop(), patch_of(values, item["corner"] - (1, 3), (14, 12), pad))
        assert_same(
            item["a"], (expected := patch_of(values, item["corner"], (12, 6), pad))[:, ::-1]
        )
        assert_same(item["extra"], expected * 2)
        torch.from_numpy(item["a"])


def test_channels_come_first_axes_align_by_name_and_unsigned_is_widened():
    rgb, mask = noise((10, 11, 12, 3)), noise((12, 11, 10), "?")
    subject = {
        "rgb": sw.asarray(rgb, axes="zyxc"),
        "mask": sw.asarray(mask, axes="xyz"),
        "unnamed": np.moveaxis(rgb, 3, 0).astype(">f4"),
        "classes": np.array([0, 1]),
    }
    item = sw.Patches([subject], 4, cache=sw.Cache("c"))[0]
    expected = patch_of(np.moveaxis(rgb, 3, 0), item["corner"], 4)
    assert_same(item["rgb"], expected.astype("i4"))
    assert_same(item["unnamed"], expected.astype("f4"))
    assert_same(item["mask"], patch_of(mask.T, item["corner"], 4))
    assert_same(item["classes"], [0, 1])


def test_a_patch_of_a_huge_store_costs_its_own_chunks():
    import zarr

    store = zarr.create_array("big.zarr", shape=(10**4,) * 3, chunks=(64,) * 3, dtype="u1")
    store[:128, :128, :128] = 7
    for cache in (None, sw.Cache("c")):
        patches = sw.Patches([{"a": "big.zarr"}], 8, sampler=lambda *_: (60, 0, 0), cache=cache)
        assert (
            reads_of(lambda p=patches: assert_same(p[0]["a"], np.full((1, 8, 8, 8), 7, "u1"))) == 2
        )
    assert reads_of(lambda: patches[0]) == 0


def normalise(subject):
    os.mkdir(f"call-{os.urandom(4).hex()}")
    t1 = subject["t1"]
    t1 = ((t1 - t1.mean()) / float(t1.std())).astype("f4")
    return {"t1": sw.zoom(t1, 1.5, order=1), "seg": sw.zoom(subject["seg"], 1.5), "top": t1.max()}


@pytest.mark.parametrize("cache", [None, False, "own"])
def test_prepare_runs_once_and_its_result_is_cached(cache):
    subjects, _ = cohort()
    cache = sw.Cache("c") if cache else cache
    patches = sw.Patches(subjects, 8, labels=["seg"], prepare=normalise, cache=cache, seed=1)
    items = list(patches)
    if cache is not False:
        os.mkdir("gone"), [os.rename(p, f"gone/{p}") for s in subjects for p in s.values()]
        for item, again in zip(items, pickle.loads(pickle.dumps(patches)), strict=True):
            assert_same(again["t1"], item["t1"]), assert_same(again["top"], item["top"])
        assert len(list(Path().glob("call-*"))) == 3
        [os.rename(f"gone/{p}", p) for s in subjects for p in s.values()]
        patches.cache.clear()
        assert_same(copy.deepcopy(patches)[1]["t1"], items[1]["t1"])
    for item, subject in zip(items, subjects):
        opened = {"t1": sw.open(subject["t1"]), "seg": sw.open(subject["seg"], kind="labels")}
        for key in opened:
            assert_same(item[key], patch_of(normalise(opened)[key].compute(), item["corner"], 8))


def test_another_prepare_or_another_file_gets_other_values():
    subjects, values = cohort(1)
    for added in (1, 2):
        for t1 in (values[0]["t1"], values[0]["t1"] // 2):
            nibabel.Nifti1Image(t1, AFFINE).to_filename(subjects[0]["t1"])
            patches = sw.Patches(subjects, t1.shape, prepare=lambda s, n=added: {"t1": s["t1"] + n})
            assert_same(patches[0]["t1"][0], t1 + added)


def test_arrays_that_the_cache_cannot_vouch_for_last_for_one_dataset():
    for seed in (0, 1):
        source = Chunked(values := noise((9, 9), "f4", seed))
        patches = sw.Patches([{"a": source}], 9, per_subject=3, cache=sw.Cache("c"))
        for item in patches:
            assert_same(item["a"][0], values)
        assert len(source.asked) == 1


def test_an_item_depends_on_seed_epoch_and_index_alone():
    subjects = [{"a": noise((300, 300))}] * 2

    def corners(seed, epoch, order=range(6)):
        (patches := sw.Patches(subjects, 4, per_subject=3, seed=seed)).set_epoch(epoch)
        return {index: tuple(patches[index]["corner"]) for index in order}

    assert corners(0, 1) == corners(0, 1, range(6)[::-1])
    runs = [corners(0, 0), corners(0, 1), corners(1, 0), corners(None, 0), corners(None, 0)]
    assert len({corner for run in runs for corner in run.values()}) >= 29


def centres(subject, sampler, count, **settings):
    patches = sw.Patches([subject], 1, per_subject=count, sampler=sampler, seed=0, **settings)
    return collections.Counter(tuple(item["corner"]) for item in patches)


def assert_drawn_by(counts, weights):
    assert all(weights[place] for place in counts)
    found = [counts[place] for place in zip(*np.nonzero(weights))]
    assert stats.chisquare(found, weights[weights > 0] * sum(found) / weights.sum()).pvalue > 1e-3


@pytest.mark.filterwarnings("ignore:subject 0 has no label 9")
@pytest.mark.parametrize("is_stored", [False, True])
def test_draws_follow_their_chances_exactly(is_stored, monkeypatch, small_regions):
    monkeypatch.setattr(tuning, "smallest_sampler_cell_size", 8)
    seg = np.random.default_rng(0).choice([0, 1, 5], (5, 7, 3), p=[0.6, 0.3, 0.1])
    subject = {"seg": stored(seg, (3, 3, 2)) if is_stored else seg, "w": seg**2 / 7}
    settings = {"cache": sw.Cache("c")} if is_stored else {}
    for sampler, weights in [
        (None, np.ones(seg.shape)),
        (sw.LabelSampler("seg"), 0.67 * (seg > 0) / (seg > 0).sum() + 0.33 / seg.size),
        (
            sw.LabelSampler("seg", {1: 1, 5: 3, 9: 5}),
            (seg == 1) / (seg == 1).sum() + 3 * (seg == 5) / (seg == 5).sum(),
        ),
        (sw.LabelSampler("seg", [1]), 1.0 * (seg == 0)),
        (sw.WeightedSampler("w"), seg**2 / 7),
    ]:
        assert_drawn_by(centres(subject, sampler, 2500, **settings), weights)


@pytest.mark.filterwarnings("ignore:subject 0 has no non-zero label")
@pytest.mark.parametrize("sampler", [sw.LabelSampler("a", foreground=1), sw.WeightedSampler("a")])
def test_empty_maps_fall_back_and_edges_stay_in_the_patch(sampler):
    values = np.zeros((4, 5), "u1")
    assert_drawn_by(centres({"a": values}, sampler, 500), np.ones((4, 5)))
    (values := np.zeros((40, 50), "u1"))[39, 0] = 1
    assert tuple(sw.Patches([{"a": values}], 9, sampler=sampler)[0]["corner"]) == (31, 0)


def test_the_index_is_made_once_and_a_draw_reads_one_cell():
    (seg := np.ones((128, 128, 128), "u1"))[100, 20, 70] = 2
    stored(seg, (32, 32, 32))
    for reads in (65, 1):
        patches = sw.Patches([{"s": "source.zarr"}], 4, sampler=sw.LabelSampler("s", {2: 1}))
        sw.clear_cache()
        assert reads - 1 <= reads_of(lambda p=patches: p[0]) <= reads
        assert patches[0]["s"][0, 2, 2, 2] == 2


def test_torchio_keeps_labels_and_knows_the_place():
    subjects, values = cohort(1)
    affines = []

    def spy(subject):
        affines.append(subject["t1"].affine)
        return subject

    steps = torchio.Compose([torchio.RandomAffine(), torchio.RandomNoise()])
    adapted = sw.from_torchio(lambda subject: steps(spy(subject)))
    settings = {"per_subject": 2, "labels": ["seg"], "margin": 2, "seed": 0}
    patches = sw.Patches(subjects, 8, transform=adapted, **settings)
    states = torch.get_rng_state(), np.random.get_state()[1], random.getstate()
    first, other, again = patches[0], patches[1], patches[0]
    assert torch.equal(states[0], torch.get_rng_state())
    assert (states[1] == np.random.get_state()[1]).all()
    assert states[2] == random.getstate()
    assert_same(again["t1"], first["t1"])
    assert set(np.unique([first["seg"], other["seg"]])) == {0, 1}
    np.testing.assert_allclose(affines[0][:, 3], AFFINE @ [*first["corner"] - 2, 1])
    flipped = sw.Patches(subjects, 8, transform=sw.from_torchio(torchio.Flip(1)), **settings)[0]
    assert_same(flipped["t1"], patch_of(values[0]["t1"], flipped["corner"], 8)[:, :, ::-1])


def test_transforms_in_two_threads_take_turns_with_the_global_generators(monkeypatch):
    inside, has_come = threading.Event(), threading.Event()

    class Announcing:
        lock = threading.RLock()

        def __enter__(self):
            if inside.is_set():
                has_come.set()
            self.lock.acquire()

        def __exit__(self, *error):
            self.lock.release()

    def draw(item):
        inside.set()
        has_come.wait()
        return {**item, "drawn": (random.random(), np.random.random(), torch.rand(1).item())}

    monkeypatch.setattr(adapters, "generators_lock", ProcessLocal(Announcing))
    patches = sw.Patches([ONES], 2, per_subject=9, transform=sw.from_monai(draw), seed=0)
    state = random.getstate()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(patches.__getitem__, 0)
        inside.wait()
        items = [pool.submit(patches.__getitem__, 1).result(), first.result()]
    assert random.getstate() == state
    assert [item["drawn"] for item in items] == [patches[1]["drawn"], patches[0]["drawn"]]


def test_a_second_pass_without_an_epoch_is_said_once():
    def passes(patches, count, indices=range(8)):
        return [tuple(patches[index]["corner"]) for _ in range(count) for index in indices]

    def dataset(seed=0):
        return sw.Patches([{"a": noise((99, 99))}], 2, per_subject=8, seed=seed)

    looked_at = dataset()
    passes(looked_at, 20, [0, 1, 2]), passes(looked_at, 1), passes(copy.deepcopy(looked_at), 1)
    with pytest.warns(UserWarning, match="set_epoch") as caught:
        assert len(set(passes(looked_at, 3))) == 8
    assert len(caught) == 1
    assert len(set(passes(dataset(None), 3))) > 8
    (on_purpose := dataset()).set_epoch(0)
    assert len(set(passes(on_purpose, 3))) == 8


def test_monai_is_reseeded_for_each_item():
    steps = monai.transforms.Compose(
        [monai.transforms.RandGaussianNoised("a", 1), monai.transforms.Flipd(["a", "b"], 0)]
    )
    values = noise((6, 7), "i2")
    subjects = [{"a": np.zeros((6, 7), "f4"), "b": values, "id": "x"}]
    patches = sw.Patches(subjects, (6, 7), per_subject=2, transform=sw.from_monai(steps), seed=0)
    first, other, again = patches[0], patches[1], patches[0]
    assert type(first["a"]) is np.ndarray
    assert_same(again["a"], first["a"]), assert_same(first["b"][0], values[::-1])
    assert (first["a"] != other["a"]).all()
    assert first["id"] == "x"


@pytest.mark.parametrize("cache", [None, False])
def test_bad_files_name_their_subject(cache):
    subjects, values = cohort(5)
    Path("1_t1.nii.gz").write_bytes(Path("1_t1.nii.gz").read_bytes()[:3000])
    Path("2_t1.nii.gz").write_text("not an image" * 50)
    nibabel.Nifti1Image(values[3]["seg"][1:], AFFINE).to_filename("3_seg.nii.gz")
    nibabel.Nifti1Image(values[4]["seg"], AFFINE * [-1, 1, 1, 1]).to_filename("4_seg.nii.gz")
    patches = sw.Patches(subjects, 12, cache=cache)
    for index, error, message in [
        (1, OSError, r"subject 1, 't1': .*1_t1\.nii\.gz is damaged"),
        (2, ValueError, r"subject 2, 't1': .*2_t1\.nii\.gz is not a NIfTI"),
        (
            3,
            ValueError,
            r"subject 3: 'seg' \(.*3_seg\.nii\.gz\) is on another grid.*\(13, 17, 12\)",
        ),
        (4, ValueError, r"subject 4: 'seg' \(.*4_seg\.nii\.gz\) is on another grid.*affine"),
    ]:
        with pytest.raises(error, match=message):
            patches[index]
    with pytest.raises(FileNotFoundError, match=r"subject 1, 'a': .*x\.nii does not exist"):
        sw.Patches([subjects[0], {"a": "x.nii"}], 4, cache=cache)


ONES = {"a": np.ones((5, 5))}


@pytest.mark.parametrize(
    ("subjects", "settings", "error", "message"),
    [
        ([], {}, ValueError, "at least one"),
        (ONES, {}, ValueError, "list of dicts"),
        (["a.nii"], {}, TypeError, "must be a dict"),
        ([{"a": "folder"}], {}, ValueError, "has no image"),
        ([{**ONES, "subject": 1}], {}, ValueError, "own 'subject'"),
        ([ONES], {"size": 0}, ValueError, "at least 1"),
        ([ONES], {"size": 2.5}, TypeError, "whole numbers"),
        ([ONES], {"size": (2, 2, 2)}, ValueError, "2 spatial axes"),
        ([{"a": np.ones((2, 5, 5, 5))}], {}, ValueError, "none is named"),
        ([ONES], {"labels": ["b"]}, ValueError, "no subject has"),
        ([ONES], {"pad": "zeros"}, ValueError, "pad must be"),
        ([ONES], {"cache": "folder"}, TypeError, r"sw\.Cache"),
        ([ONES], {"sampler": sw.LabelSampler("b")}, KeyError, "no image 'b'"),
        ([{"a": -ONES["a"]}], {"sampler": sw.WeightedSampler("a")}, ValueError, "not negative"),
        ([ONES], {"sampler": lambda *_: (0.5, 1)}, ValueError, "2 whole numbers"),
        ([ONES], {"transform": torchio.Flip(0)}, TypeError, "from_torchio"),
        ([ONES], {"transform": lambda *_: None}, TypeError, "must return the item"),
        ([ONES], {"transform": lambda *_: ONES, "margin": 1}, ValueError, "keep the size"),
        ([ONES], {"prepare": lambda s: None}, TypeError, "what prepare returns"),
        ([ONES], {"prepare": lambda s: s["b"]}, KeyError, "in prepare, on subject 0"),
        ([{"a": np.full((2, 2), 2**63, "u8")}], {}, ValueError, r"2\*\*63"),
    ],
)
def test_what_is_refused(subjects, settings, error, message):
    with pytest.raises(error, match=message):
        sw.Patches(subjects, **{"size": 2, **settings})[0]


def test_an_eager_prepare_is_cached_and_not_kept_in_memory():
    subjects, values = cohort(2, (9, 10, 11))
    results = []

    def prepare(subject):
        results.append(weakref.ref(result := np.asarray(subject["t1"]) * 2))
        return {"t1": result}

    cache = sw.Cache("c")
    patches = sw.Patches(subjects, (9, 10, 11), prepare=prepare, cache=cache)
    for calls, then_clears in (2, False), (2, True), (4, False):
        for number, item in enumerate(patches):
            assert_same(item["t1"][0], values[number]["t1"] * 2)
        gc.collect()
        assert [result() for result in results] == [None] * calls
        if then_clears:
            cache.clear()


def test_a_list_of_paths_is_an_image_with_channels():
    subjects, values = cohort(2, (9, 10, 11))
    subject = {"both": [s["t1"] for s in subjects], "seg": subjects[0]["seg"]}
    item = sw.Patches([subject], (9, 10, 11))[0]
    assert_same(item["both"], np.stack([v["t1"] for v in values]))


def test_mistakes_of_those_who_come_from_other_libraries():
    subjects, _ = cohort(1, (9, 10, 11))
    with pytest.raises(ValueError, match="labels names 'sge'"):
        sw.Patches(subjects, 4, labels=["sge"], prepare=copy.copy)[0]
    with pytest.raises(TypeError, match="TorchIO image's path"):
        sw.Patches([torchio.Subject(t1=torchio.ScalarImage(subjects[0]["t1"]))], 4)
    with pytest.raises(TypeError, match=r"sw\.UniformSampler"):
        sw.Patches(subjects, 4, sampler=torchio.UniformSampler(4))
    with pytest.raises(TypeError, match="RandFlipd"):
        sw.from_monai(monai.transforms.Compose([monai.transforms.RandFlip()]))


def test_an_opened_image_that_prepare_passes_on_is_fetched_again_after_eviction():
    subjects = [{key: sw.open(path) for key, path in s.items()} for s in cohort()[0]]
    patches = sw.Patches(subjects, 8, prepare=copy.copy, cache=sw.Cache("c"), seed=1)
    first = patches[1]
    patches.cache.clear()
    assert_same(copy.deepcopy(patches)[1]["t1"], first["t1"])


@pytest.mark.parametrize(
    ("function", "keyword", "message"),
    [
        (sw.Patches, "patch_size", "Patches does not take patch_size=; use size="),
        (sw.Patches, "num_workers", r"use patches.loader\(num_workers="),
        (sw.LabelSampler, "label_name", "LabelSampler does not take label_name=; use key="),
        (sw.WeightedSampler, "patch_size", "give the size to sw.Patches"),
        (sw.Cache, "size", "Cache does not take size=; .* folder=, max_size=, compress="),
    ],
)
def test_another_library_s_keyword_is_answered_with_ours(function, keyword, message):
    with pytest.raises(TypeError, match=message):
        function(**{keyword: 1})
