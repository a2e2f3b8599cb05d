"""Which axes of a subject's images are space, when they share a grid, and what labels hold."""

import contextlib
import copy
import functools

import monai
import nibabel
import numpy as np
import pytest
import torch
import torchio
from PIL import Image
from support import assert_same, noise

import slabwise as sw


@pytest.mark.parametrize("voxel_mm", [0.0005, 0.9, 4])
@pytest.mark.parametrize(
    ("shift_voxels", "stretch", "is_same"),
    [(0.004, 0, True), (0.02, 0, False), (0, 1e-4, True), (0, 1e-3, False)],
)
def test_patches_arithmetic_and_stacks_agree_on_what_is_one_grid(
    voxel_mm, shift_voxels, stretch, is_same
):
    affine = np.diag([voxel_mm, voxel_mm, 2 * voxel_mm, 1.0])
    moved = affine * [1 + stretch, 1, 1, 1]
    moved[:3, 3] += shift_voxels * voxel_mm
    for path, own in ("a.nii", affine), ("b.nii", moved):
        nibabel.Nifti1Image(np.ones((30, 4, 4), "u1"), own).to_filename(path)
    a, b = sw.open("a.nii"), sw.open("b.nii")
    for work, expecting, outcome in [
        (lambda: a + b, pytest.raises, ValueError),
        (lambda: np.stack([a, b]), pytest.raises, ValueError),
        (lambda: sw.Patches([{"a": a, "b": b}], 2)[0], pytest.raises, ValueError),
        (lambda: sw.open(["a.nii", "b.nii"]), pytest.warns, UserWarning),
    ]:
        with contextlib.nullcontext() if is_same else expecting(outcome, match="affine|voxel size"):
            work()


def only_patch(subject, size, **settings):
    return sw.Patches([subject], size, sampler=at_the_start, **settings)[0]


def at_the_start(subject, size, rng):
    return (0,) * len(size)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"axes": ("Time", "Y", "X")},
        {"axes": ("wells", "y", "x")},
        {"axes": ("channel", "y", "x")},
        {"axes": ("echo", "y", "x"), "spatial": "yx"},
        {"spatial": (1, 2)},
    ],
)
def test_what_is_not_space_becomes_channels(settings, cache):
    image = sw.asarray(values := noise((3, 9, 8), "i2"), **settings)
    image.save("a.zarr")
    for given in image, "a.zarr", "a.zarr":
        item = only_patch({"a": given}, 4, cache=cache and sw.Cache("c"), prepare=copy.copy)
        assert_same(item["a"], values[:, :4, :4])


def test_a_size_may_still_have_an_entry_for_positions_but_not_for_channels():
    values = noise((3, 9, 8), "i2")
    item = only_patch({"a": sw.asarray(values, axes=("position", "y", "x"))}, (1, 4, 4))
    assert_same(item["a"], values[None, :1, :4, :4])
    with pytest.raises(ValueError, match=r"2 spatial axes.*spatial="):
        only_patch({"a": sw.asarray(values, axes="cyx")}, (1, 4, 4))


def test_names_align_in_any_case():
    values = noise((5, 5), "i2")
    subject = {"a": sw.asarray(values, axes=("Y", "X")), "b": sw.asarray(values.T, axes="xy")}
    assert_same(only_patch(subject, 5)["b"][0], values)


def test_planes_of_a_placed_volume_keep_their_affine():
    affine = np.array([[0, 0, 1, 5], [0, 2, 0, 6], [3, 0, 0, 7], [0, 0, 0, 1.0]])
    image = sw.asarray(noise((3, 9, 8), "i2"), axes="zyx", spatial="yx").with_meta(affine=affine)
    seen = []
    spy = sw.from_torchio(lambda subject: seen.append(subject["a"].affine) or subject)
    assert only_patch({"a": image, "b": image}, 4, transform=spy)["a"].shape == (3, 4, 4)
    assert_same(seen[0], affine[:, [1, 2, 0, 3]])


def test_an_axis_of_unknown_name_is_cut_along_with_one_warning():
    subjects = [{"a": sw.asarray(noise((5, 9, 8)), axes=("angle", "y", "x"))} for _ in range(2)]
    with pytest.warns(UserWarning, match="'angle'.*spatial=") as caught:
        assert [item["a"].shape for item in sw.Patches(subjects, 4)] == [(1, 4, 4, 4)] * 2
    assert len(caught) == 1
    assert sw.Patches(subjects, (4, 4, 4))[0]["a"].shape == (1, 4, 4, 4)


@pytest.mark.parametrize(
    ("suffix", "shape", "axes"),
    [
        ("nii.gz", (6, 6, 6), ("c", "x", "y", "z")),
        ("npy", (6, 6, 6), ("c", None, None, None)),
        ("png", (6, 6), ("c", "y", "x")),
        ("png", (6, 6, 3), (None, "y", "x", "c")),
    ],
)
def test_listed_files_are_channels_that_never_blend(suffix, shape, axes):
    paths, seen = [f"{number}.{suffix}" for number in range(3)], []
    for number, path in enumerate(paths):
        values = np.full(shape, 50 * number, "u1")
        Image.fromarray(values).save(path) if suffix == "png" else sw.asarray(values).save(path)

    def prepare(subject):
        seen.append(subject["a"].axes)
        return {"a": sw.zoom(sw.maximum_filter(subject["a"], 3), 2)}

    patch = only_patch({"a": paths}, 4, prepare=prepare)["a"]
    assert seen == [axes]
    assert_same(np.unique(patch.reshape(3, -1), axis=1), np.uint8([[0], [50], [100]]))


def test_listed_planes_are_a_volume_if_the_size_or_another_image_says_so():
    values, paths = noise((6, 7, 8), "u1"), [f"{z}.png" for z in range(6)]
    for path, plane in zip(paths, values):
        Image.fromarray(plane).save(path)
    assert_same(only_patch({"a": paths}, (4, 4, 4))["a"][0], values[:4, :4, :4])
    assert_same(only_patch({"a": paths, "b": values}, 4)["a"][0], values[:4, :4, :4])
    assert_same(only_patch({"a": paths}, (4, 4))["a"], values[:, :4, :4])
    with pytest.warns(UserWarning, match=r"6 files .* channels.*\(4, 4, 4\)"):
        assert_same(only_patch({"a": paths}, 4)["a"], values[:, :4, :4])


def test_the_reader_for_torchio_knows_names_in_any_case():
    values = noise((2, 3, 4, 5), "i2")
    sw.asarray(values, axes=("well", "Z", "Y", "X"), spacing=(3, 2, 1)).save("a.zarr")
    tensor, affine = sw.Cache("c").torchio_reader("a.zarr")
    assert_same(tensor, values.transpose(0, 3, 2, 1))
    assert_same(np.abs(affine), np.diag([1.0, 2, 3, 1]))
    np.save("ids.npy", np.full((2, 2), 2**63, "u8"))
    with pytest.raises(ValueError, match=r"2\*\*63"):
        sw.Cache("c").torchio_reader("ids.npy")


def test_a_lacking_label_is_said_once_with_its_subject():
    subjects = [{"seg": np.array([[0, 1], [2, 3]]) % top} for top in (4, 3, 3, 2)]
    patches = sw.Patches(subjects, 1, per_subject=3, sampler=sw.LabelSampler("seg", [0, 1, 1, 1]))
    with pytest.warns(UserWarning, match="has no label") as caught:
        assert all(item["seg"].item() for item in patches)
    assert [str(each.message).partition(",")[0] for each in caught] == [
        "subject 1 has no label 3 in 'seg'",
        "subject 3 has no label 2 in 'seg'",
    ]
    for values, sampler, message in [
        (np.zeros((2, 2), "u1"), sw.LabelSampler("seg"), "no non-zero label"),
        (np.full((2, 2), 0.99), sw.LabelSampler("seg", {1: 1}), "nearly whole"),
        (np.full((2, 2), 2.0**53), sw.LabelSampler("seg", {2**53 + 1: 1}), "no label 9007"),
    ]:
        with pytest.warns(UserWarning, match=message):
            sw.Patches([{"seg": values}], 1, sampler=sampler)[0]


@pytest.mark.parametrize("transform", [None, lambda item, rng: item])
@pytest.mark.parametrize("edge", [2, 100])
def test_large_ids_are_drawn_and_batched_exactly(edge, transform):
    large = 2**60 + 1
    (ids := np.full((edge, edge), large - 1, "u8"))[1, 1] = large
    sampler = sw.LabelSampler("a", {large: 1})
    assert sw.Patches([{"a": ids}], 1, sampler=sampler)[0]["a"].item() == large

    def batch(other):
        subjects = [{"a": ids, "id": np.uint64(large), "n": large}, {"a": other, "id": 3, "n": 0.5}]
        (only,) = sw.Patches(subjects, edge, transform=transform).loader(2, shuffle=False)
        return only

    both = batch(np.ones(ids.shape, "f4"))
    assert_same(both["a"][:, 0].numpy(), np.stack([ids, ids * 0 + 1]).astype("i8"))
    assert (both["id"].tolist(), both["n"]) == ([large, 3], [large, 0.5])
    with pytest.raises(ValueError, match=r"subject 1 gives float32.*2\*\*53"):
        batch(np.full(ids.shape, 0.5, "f4"))


def test_another_library_s_transform_does_not_spoil_labels_in_silence():
    small = noise((8, 8, 8), "u1") % 2 * 5
    large = small.astype("i8") * (2**25 + 1)
    turn = functools.partial(monai.transforms.Rotated, "seg", (0.3, 0, 0))

    def patch(values, transform):
        return only_patch({"seg": values}, 8, labels="seg", transform=transform)["seg"][0]

    assert_same(patch(large, sw.from_torchio(torchio.Flip(0))), large[::-1])
    assert set(np.unique(patch(small, sw.from_monai(turn(mode="nearest"))))) == {0, 5}
    for transform in sw.from_torchio(torchio.RandomAffine()), sw.from_monai(turn(mode="nearest")):
        with pytest.raises(ValueError, match="rounded the ids of 'seg'"):
            patch(large, transform)
    with pytest.warns(UserWarning, match="blended the labels of 'seg'"):
        patch(small, sw.from_monai(turn()))


def levels(item, rng):
    seg = item["seg"]
    return {
        "seg": [seg, seg[:, ::2, ::2]],
        "flat": torch.from_numpy(seg[0, ::4, ::2].copy()),
        "twice": {"up": seg.repeat(2, 1).repeat(2, 2)},
        "by hand": seg[:, 4:-4:2, 4:-4:2],
        "matrix": np.eye(4),
        "matrices": np.ones((5, 3, 3)),
        "embedding": np.ones((12, 48)),
    }


def test_a_margin_is_cropped_from_arrays_at_any_whole_scale():
    values = noise((40, 40), "i2")
    item = only_patch({"seg": values}, 16, margin=4, transform=levels)
    seg = values[None, :16, :16]
    assert_same(item["seg"][0], seg), assert_same(item["seg"][1], seg[:, ::2, ::2])
    assert_same(item["flat"].numpy(), seg[0, ::4, ::2])
    assert_same(item["twice"]["up"], seg.repeat(2, 1).repeat(2, 2))
    assert_same(item["by hand"], seg[:, ::2, ::2])
    assert_same(item["matrix"], np.eye(4))
    assert (item["matrices"].shape, item["embedding"].shape) == ((5, 3, 3), (12, 48))


def test_an_array_of_the_final_size_is_told_by_its_values_or_left_with_a_warning():
    def add(item, rng):
        return {**item, "half": item["a"][:, ::2, ::2], "weights": 2 * item["a"][:, 8:-8, 8:-8]}

    with pytest.warns(UserWarning, match="'weights'.*left as it is"):
        item = only_patch({"a": noise((40, 40), "f4")}, 16, margin=8, transform=add)
    assert_same(item["half"], item["a"][:, ::2, ::2])
    assert_same(item["weights"], 2 * item["a"])


@pytest.mark.parametrize(
    ("margin", "step", "message"),
    [(3, 2, "no whole number"), (4, 8, "no whole number"), (8, 4, "or without")],
)
def test_a_scale_whose_margin_cannot_be_told_is_refused(margin, step, message):
    def shrink(item, rng):
        return {**item, "small": item["a"][:, ::step, ::step] / 2}

    with pytest.raises(ValueError, match=f"'small'.*{message}"):
        only_patch({"a": noise((40, 40))}, 16, margin=margin, transform=shrink)


CUBE = np.arange(216, dtype="i2").reshape(6, 6, 6)


def test_an_image_without_a_place_does_not_hide_that_two_others_disagree():
    image = sw.asarray(CUBE, axes="xyz").with_meta(affine=np.eye(4))
    with pytest.raises(ValueError, match="'seg' is on another grid than 'image'"):
        sw.Patches([{"weights": CUBE, "image": image, "seg": image[::-1]}], 6)[0]


def test_an_image_without_names_does_not_keep_the_others_from_one_order():
    named = sw.asarray(CUBE, axes="zyx")
    item = sw.Patches([{"weights": CUBE, "image": named, "seg": named.T}], 6)[0]
    assert_same(item["seg"], item["image"])


def test_a_transform_gets_the_affine_of_an_image_that_has_one():
    affine, seen = np.diag([2.0, 3, 4, 1]), []
    image = sw.asarray(CUBE, axes="xyz").with_meta(affine=affine)
    transform = sw.from_torchio(lambda subject: seen.append(subject["image"].affine) or subject)
    sw.Patches([{"weights": CUBE, "image": image}], 6, transform=transform)[0]
    assert_same(seen[0], affine)


def test_a_transform_that_changes_plain_values_in_place_changes_only_its_item():
    def move(item, rng):
        item["boxes"][0][0] += 1
        item["points"]["first"] += 1
        item["centre"] += 1
        return item

    plain = {"boxes": [[0, 4]], "points": {"first": np.zeros(1)}, "centre": torch.zeros(1)}
    for item in sw.Patches([{"image": CUBE, **plain}], 2, per_subject=3, transform=move):
        assert (item["boxes"], item["points"]["first"], item["centre"]) == ([[1, 4]], 1, 1)


def test_channels_in_another_order_are_told_of_with_a_remedy_that_works():
    image = sw.asarray(CUBE[:2], axes="cyx").with_meta(channel_names=["DAPI", "GFP"])
    subjects = [{"image": image}, {"image": image[::-1]}]
    with pytest.warns(UserWarning, match=r"subject 1 has the channels .*c=\['DAPI', 'GFP'\]"):
        list(sw.Patches(subjects, 6))
    for item in sw.Patches(subjects, 6, prepare=lambda s: {"a": s["image"].sel(c=["DAPI", "GFP"])}):
        assert_same(item["a"], CUBE[:2])


@pytest.mark.parametrize(
    "enlarged", [functools.partial(sw.zoom, zoom=2), functools.partial(sw.resample, spacing=0.5)]
)
def test_a_sampled_map_that_prepare_blends_is_told_of(enlarged):
    seg = sw.asarray(CUBE % 2 * 5, axes="zyx", spacing=1)

    def labels_in(order=None, **settings):
        settings["prepare"] = lambda subject: {"seg": enlarged(subject["seg"], order=order)}
        patches = sw.Patches([{"seg": seg}], 8, sampler=sw.LabelSampler("seg"), **settings)
        return set(np.unique(patches[0]["seg"]))

    with pytest.warns(UserWarning, match=r"prepare interpolates 'seg'.*labels=\['seg'\]"):
        assert labels_in() - {0, 5}
    assert labels_in(labels="seg") == labels_in(order=0) == {0, 5}


def test_nan_around_a_mask_is_no_foreground():
    mask = np.where(CUBE == 100, 1, np.nan)
    sampler = sw.LabelSampler("mask", foreground=1)
    patches = sw.Patches([{"mask": mask}], 1, per_subject=4, sampler=sampler)
    assert [item["mask"].item() for item in patches] == [1] * 4
