"""Whole subjects, padding, keys, and the way from a prediction back to the scan."""

import datetime
import itertools
import os
import threading
import types

import dask.array
import numpy as np
import pytest
from scipy import ndimage, special
from support import Chunked, assert_same, noise

import slabwise as sw


def test_whole_subjects_of_any_shapes():
    subjects = [
        {"image": noise(shape, "i2"), "seg": noise(shape, "u1")} for shape in [(5, 6, 7), (9, 4, 3)]
    ]
    whole = sw.Patches(subjects, None, labels="seg", seed=0)
    for subject, item, batch in zip(
        subjects * 2, [*whole, *whole], [*whole.loader(shuffle=False)] * 2, strict=True
    ):
        assert_same(item["image"][0], subject["image"])
        assert_same(batch["seg"][0, 0].numpy(), subject["seg"])
    with pytest.raises(ValueError, match="whole subjects"):
        sw.Patches(subjects, None, sampler=sw.LabelSampler("seg"))


@pytest.mark.parametrize(
    ("pad", "expected"),
    [
        (-1000, (-1000, 0)),
        ({"seg": 255}, (0, 255)),
        ({"ct": "edge", "seg": 9}, (4, 9)),
        ("edge", (4, 4)),
    ],
)
def test_labels_are_never_padded_with_the_image_s_value(pad, expected):
    subject = {"ct": np.full((3, 3), 4, "i2"), "seg": np.full((3, 3), 4, "u1")}
    patches = sw.Patches([subject], 5, labels="seg", pad=pad)
    for item in (patches[0], next(iter(patches.loader()))):
        assert (item["ct"].ravel()[-1], item["seg"].ravel()[-1]) == expected


@pytest.mark.parametrize(
    ("pad", "words"),
    [
        ({"seg": -1}, "uint8, which cannot hold"),
        (np.nan, "int16"),
        ({"sge": 1}, "'sge'"),
        ("zeros", "a number or one of"),
    ],
)
def test_a_padding_that_does_not_fit_is_refused(pad, words):
    subject = {"ct": np.ones((3, 3), "i2"), "seg": np.ones((3, 3), "u1")}
    with pytest.raises(ValueError, match=words):
        sw.Patches([subject], 5, labels="seg", pad=pad)[0]


def test_an_eager_prepare_stays_cached_under_its_key_until_a_source_changes():
    calls = []
    for number in range(2):
        np.save(f"{number}.npy", noise((9, 9), "u1", number))

    def prepare(subject):
        calls.append(1)
        smooth = ndimage.gaussian_filter(subject["image"].compute() * 1.0, 1)
        return {
            **subject,
            "smooth": smooth,
            "own": sw.map_overlap(np.abs, subject["image"], halo=0),
            "top": smooth.max(),
        }

    def run(key, order=(0, 1)):
        subjects, before = [{"image": f"{n}.npy", "age": n} for n in order], len(calls)
        patches = sw.Patches(subjects, None, prepare=prepare, key=key, cache=sw.Cache("cache"))
        for n, item in zip(order, patches):
            assert_same(item["smooth"][0], ndimage.gaussian_filter(np.load(f"{n}.npy") * 1.0, 1))
            assert_same(item["own"][0], np.load(f"{n}.npy"))
            assert (item["top"], item["age"]) == (item["smooth"].max(), n)
        return len(calls) - before

    assert [run("v1"), run("v1", (1, 0)), run("v2"), run(None)] == [2, 0, 2, 2]
    np.save("1.npy", noise((9, 8), "u1"))
    assert run("v1") == 1
    for folder, _, names in os.walk("cache/slabwise-cache-1/entries"):
        for name in (name for name in names if not name.endswith(".json")):
            os.remove(os.path.join(folder, name))
    assert run("v1") >= 2


def test_the_bounding_box():
    mask = np.zeros((2, 30, 40), bool)
    mask[0, 5, 20] = mask[1, 9, 38] = True
    source = Chunked(mask, (1, 8, 8))
    assert sw.bounding_box(sw.asarray(source, axes="cyx"), (1, 3)) == np.s_[0:2, 4:11, 17:40]
    assert len(source.asked) == 2 * 4 * 5
    assert sw.bounding_box(mask[:1]) == ndimage.find_objects(mask[:1].astype(int))[0]
    assert sw.bounding_box(mask[0] & False, 2) == np.s_[0:0, 0:0]


@pytest.mark.parametrize("turn", [0, 0.3])
def test_what_lies_beyond_the_outer_edges_gets_its_own_value(turn):
    affine = np.array(
        [
            [np.cos(turn), np.sin(turn), 0, 1],
            [-np.sin(turn), np.cos(turn), 0, 2],
            [0, 0, 1, 2],
            [0, 0, 0, 1],
        ]
    ) @ np.diag([2, 2, 2, 1])
    crop = sw.asarray(noise((2, 4, 5, 3), "u1") / 2, axes="cxyz").with_meta(affine=affine)
    scan = sw.asarray(np.zeros((12, 13, 9)), axes="xyz").with_meta(affine=np.eye(4))
    places = (np.linalg.inv(affine) @ [*np.indices(scan.shape).reshape(3, -1), np.ones(scan.size)])[
        :3
    ].T
    inside = (
        ((places >= -0.5) & (places <= np.subtract((4, 5, 3), 0.5))).all(axis=1).reshape(scan.shape)
    )
    found = sw.resample(crop, like=scan, outside=-1)
    assert_same(found, np.where(inside, sw.resample(crop, like=scan).compute(), -1))
    assert_same(found.affine, scan.affine)
    with pytest.raises(ValueError, match="cannot hold"):
        sw.resample(crop.astype("u1"), like=scan, outside=np.nan)


def lopsided(batch):
    return np.concatenate([batch.cumsum(2), batch.cumsum(3) ** 2, -batch], axis=1)


@pytest.mark.parametrize(
    ("mirror", "flips"), [(False, [()]), (True, [(), (2,), (3,), (2, 3)]), ("x", [(), (3,)])]
)
@pytest.mark.parametrize("activation", [None, "softmax", "sigmoid"])
def test_mirrored_predictions_and_their_activations(mirror, flips, activation):
    image = sw.asarray(noise((20, 24), "u1") / 255, axes="yx")

    def mean_of_flips(batch):
        return np.mean([np.flip(lopsided(np.flip(batch, axes)), axes) for axes in flips], axis=0)

    logits = sw.predict(image, mean_of_flips, 8).compute()
    expected = {
        None: logits,
        "softmax": special.softmax(logits, 0),
        "sigmoid": special.expit(logits),
    }
    found = sw.predict(image, lopsided, 8, batch_size=2, mirror=mirror, activation=activation)
    np.testing.assert_allclose(found, expected[activation], 1e-4, 1e-6)
    assert_same(found[1, 3:4, 5], found.compute()[1, 3:4, 5])


def test_the_next_batch_is_prepared_while_the_model_runs(monkeypatch):
    from slabwise.image.tiled import predict

    prepared, calls, extended = threading.Semaphore(0), itertools.count(), predict.extended
    monkeypatch.setattr(predict, "extended", lambda *a: prepared.release() or extended(*a))

    def model(batch):
        for _ in range({0: 2, 4: 0}.get(next(calls), 1)):
            assert prepared.acquire(timeout=30)
        return batch

    with sw.options(workers=1):
        assert_same(
            sw.predict(np.ones((8, 40)), model, 8, overlap=0, channels=1), np.ones((1, 8, 40), "f4")
        )


def test_a_hundred_classes_become_labels_on_the_scan_s_grid_within_the_budget():
    values, windows = ndimage.zoom(noise((5, 5, 5), "u1") / 2.55, 8, order=1), []
    image = sw.asarray(values, axes="zyx", spacing=1.5)
    scan = sw.asarray(np.zeros((50, 60, 60)), axes="zyx", spacing=(1.2, 1, 1))

    def model(batch):
        windows.append(1)
        return -np.abs(batch - np.arange(100, dtype="f4").reshape(-1, 1, 1, 1))

    def labels():
        logits = sw.predict(image, model, 16, channels=100)
        return sw.resample(logits, like=scan).argmax("c").astype("u1")

    with sw.options(memory="24MB", workers=2):
        assert labels().nbytes * 400 > 2 * 24e6
        saved = labels().save("labels.nii.gz")
    assert len(windows) == 27
    assert_same(saved.transpose(), labels())


def test_scores_are_monai_s():
    import torch
    from monai import metrics

    a, b = (
        np.digitize(ndimage.zoom(noise((4, 5, 5), "u1", n), 5, order=1), [90, 140, 190])
        for n in (0, 1)
    )
    a[3, 3, 3], b[0, 0, 0], b[9, 9, 9] = 4, 4, 5
    spacing = (2.5, 1.0, 0.7)
    with sw.options(memory="1MB"):
        table = sw.compare_labels(
            sw.asarray(Chunked(a, (7, 7, 7)), spacing=spacing), b.astype("f4")
        )
    hot = [torch.from_numpy(np.stack([own == n for n in range(1, 5)])[None]) for own in (a, b)]
    assert table.iloc[4].tolist() == [5, 0, np.inf, np.inf]
    np.testing.assert_allclose(table.dice[:4], metrics.compute_dice(*hot)[0], 1e-6)
    for column, percentile in [("hausdorff", None), ("hausdorff95", 95)]:
        expected = metrics.compute_hausdorff_distance(
            *hot, True, percentile=percentile, spacing=spacing
        )
        np.testing.assert_allclose(table[column][:4], expected[0], 1e-5)


def test_frames_masks_and_mistakes_in_comparing():
    full, empty = np.ones((2, 3, 5), bool), np.zeros((2, 3, 5), bool)
    dot = empty.copy()
    dot[1, 1, 2] = True
    table = sw.compare_labels(sw.asarray(full, axes="tyx"), dot)
    assert table[["frame", "label", "hausdorff"]].to_numpy().tolist() == [
        [0, 1, np.inf],
        [1, 1, 5**0.5],
    ]
    assert sw.compare_labels(empty, empty).shape == (0, 4)
    for other, words in [
        (full[0], "shapes"),
        (full / 2, "whole numbers"),
        (sw.asarray(full, spacing=3), "spacings"),
    ]:
        with pytest.raises(ValueError, match=words):
            sw.compare_labels(sw.asarray(full, spacing=2), other)


def only_image(subject, prepare):
    patches = sw.Patches([subject], None, prepare=prepare, key="v1", cache=sw.Cache("cache"))
    return patches[0]["image"][0]


def test_subjects_that_share_a_key_and_a_place_keep_their_own_values():
    def amplified(subject):
        gain = getattr(subject["gain"], "day", subject["gain"])
        return {"image": sw.map_overlap(lambda block: block * gain, subject["image"], halo=1)}

    values = noise((6, 7), "f4")
    for gain, day in itertools.product((2, 3), (False, True)):
        subject = {"image": values, "gain": datetime.date(2020, 1, gain) if day else gain}
        assert_same(only_image(subject, amplified), values * gain)


def test_a_key_notices_a_change_in_the_file_that_a_header_names():
    with open("a.mhd", "w") as header:
        header.write("NDims = 2\nDimSize = 7 6\nElementType = MET_UCHAR\nElementDataFile = a.raw\n")
    calls = []

    def prepare(subject):
        calls.append(1)
        return {"image": subject["image"] + 1}

    for number in (1, 5):
        np.full((6, 7), number, "u1").tofile("a.raw")
        os.utime("a.raw", (number, number))
        for _ in range(2):
            assert_same(only_image({"image": "a.mhd"}, prepare), np.full((6, 7), number + 1, "u1"))
    assert len(calls) == 2


def test_prepare_may_change_plain_values_in_place():
    calls, others = [], {"boxes": [np.array([np.nan, 1])], "site": ("a", 1)}
    subject = {"image": np.ones((4, 4)), "point": np.array([1.0, 2.0]), "others": others}

    def prepare(subject):
        calls.append(1)
        subject["point"] *= 2
        return subject

    for _ in range(2):
        item = sw.Patches([subject], None, prepare=prepare, key="v1", cache=sw.Cache("cache"))[0]
        assert_same(item["point"], np.array([2.0, 4.0]))
        assert_same(subject["point"], np.array([1.0, 2.0]))
        assert item["others"]["site"] == ("a", 1)
    assert len(calls) == 1


def test_a_list_that_prepare_changes_in_place_is_not_taken_for_the_subjects_own():
    def prepare(subject):
        subject["tags"].append("new")
        return subject

    for _ in range(2):
        subject = {"image": np.ones((4, 4)), "tags": ["old"]}
        patches = sw.Patches([subject], None, prepare=prepare, key="v1", cache=sw.Cache("cache"))
        with pytest.warns(UserWarning, match="cannot stay cached under the key"):
            assert patches[0]["tags"] == ["old", "new"]
        assert subject["tags"] == ["old"]


@pytest.mark.parametrize("kind", ["array", "object"])
def test_a_subject_that_the_cache_cannot_see_into_is_not_kept_under_a_key(kind):
    def prepare(subject):
        return {"image": subject["image"].compute() * getattr(subject["more"], "gain", 1)}

    for gain in (2, 3):
        values = np.ones((6, 7))
        subject = {"image": values, "more": types.SimpleNamespace(gain=gain)}
        if kind == "array":
            subject = {"image": dask.array.from_array(values * gain, name=False), "more": 0}
        with pytest.warns(UserWarning, match="key= does not keep it"):
            assert_same(only_image(subject, prepare), values * gain)


@pytest.mark.parametrize(("dtype", "number"), [("f2", 1e6), ("u1", -1), ("f4", 1j)])
def test_a_number_that_the_dtype_cannot_hold_is_refused(dtype, number):
    image = sw.asarray(np.ones((4, 4), dtype)).with_meta(spacing=(1, 1))
    with pytest.raises(ValueError, match="cannot hold outside"):
        sw.resample(image, like=image, outside=number)
    with pytest.raises(ValueError, match=r"cannot hold the padding|pad must be"):
        sw.Patches([{"image": image}], 8, pad=number)[0]


def test_predict_mirrors_along_directions_of_the_patient():
    affine = np.eye(4)[:, [2, 0, 1, 3]]
    scan = sw.asarray(noise((4, 5, 6), "f4")).with_meta(affine=affine)

    def found(mirror):
        return sw.predict(
            scan, lambda x: x.cumsum(2).cumsum(3).cumsum(4), scan.shape, mirror=mirror
        )

    assert_same(found(("AP", "SI")).compute(), found((0, 2)).compute())
    assert_same(found("LR").compute(), found(1).compute())
