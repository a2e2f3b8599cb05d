"""Augmented patches. Each change is tested alone, or one that does nothing would go unnoticed."""

import numpy as np
import pytest
from scipy import ndimage, stats
from support import Chunked, assert_same, noise

import slabwise as sw
from slabwise.training.augmenting.recipe import PROBABILITIES

ALWAYS = dict.fromkeys(set(PROBABILITIES) - {"inverted_gamma"}, 1)
SHAPE, SIZE = (30, 36, 41), (8, 14, 11)


def always(**changes):
    return sw.Augment(**changes, probabilities=ALWAYS)


def items(subject, size, augment, count=4, **settings):
    labels = ["seg"] if "seg" in subject else []
    settings = {"per_subject": count, "labels": labels, "seed": 0, "cache": False} | settings
    return list(sw.Patches([subject], size, augment=augment, **settings))


@pytest.mark.parametrize(
    "changes",
    [
        {"rotate": 40},
        {"rotate": {"z": (20, 30)}},
        {"scale": (0.6, 2)},
        {"mirror": "zx"},
        {"rotate": 180, "scale": 3, "mirror": True},
    ],
)
@pytest.mark.parametrize("source", ["array", "chunks", "cache", "compressed"])
def test_an_item_is_its_subject_transformed_by_its_matrix(changes, source):
    image, seg = noise((2, *SHAPE), "i2"), noise(SHAPE, "u2")
    subject, cache = {"image": image, "seg": seg}, False
    if source != "array":
        subject = {
            "image": sw.asarray(Chunked(np.moveaxis(image, 0, -1), (9, 9, 9, 2)), axes="zyxc"),
            "seg": Chunked(seg, (9, 9, 9)),
        }
        cache = source != "chunks" and sw.Cache("cache", compress=source == "compressed")
    for item in items(subject, SIZE, always(**changes), pad=-1000.5, cache=cache):
        matrix = item["matrix"]
        assert not np.allclose(matrix[:3, :3], np.eye(3))
        expected = [
            ndimage.affine_transform(own, matrix, 0, SIZE, "f4", 1, cval=-1000.5) for own in image
        ]
        assert item["image"].dtype == "f4"
        np.testing.assert_allclose(item["image"], expected, 1e-6, 1e-6)
        assert_same(item["seg"][0], ndimage.affine_transform(seg, matrix, 0, SIZE, "i4", 0))


@pytest.mark.parametrize(
    ("pad", "mode"),
    [("edge", "nearest"), ("reflect", "mirror"), ("symmetric", "reflect"), ("wrap", "grid-wrap")],
)
def test_numpy_s_modes_pad_a_subject_that_is_smaller_than_the_patch(pad, mode):
    image, seg = noise((7, 9), "f8"), noise((7, 9), "u1")
    for item in items(
        {"image": image, "seg": seg}, (20, 16), always(rotate=90, scale=1.3), pad=pad
    ):
        for name, values, order in [("image", image, 1), ("seg", seg, 0)]:
            expected = ndimage.affine_transform(
                values, item["matrix"], 0, (20, 16), order=order, mode=mode
            )
            np.testing.assert_allclose(item[name][0], expected, 0, 1e-9)


def test_a_thick_sliced_scan_turns_without_shear_or_within_its_plane():
    scan = {"image": sw.asarray(noise(SHAPE), axes="xyz", spacing=(0.8, 0.8, 5))}
    for item in items(scan, SIZE, always(rotate=30)):
        turn = np.diag([0.8, 0.8, 5]) @ item["matrix"][:3, :3] / [0.8, 0.8, 5]
        np.testing.assert_allclose(turn @ turn.T, np.eye(3), atol=1e-12)
        centre = item["matrix"] @ [3.5, 6.5, 5, 1]
        np.testing.assert_allclose(centre[:3], item["corner"] + [3.5, 6.5, 5])
    (item,) = items(scan, SIZE, always(rotate={"z": (30, 30)}), 1)
    assert (item["matrix"][2, :3].tolist(), item["matrix"][0, 0]) == (
        [0, 0, 1],
        pytest.approx(0.75**0.5),
    )
    recipe = sw.Augment.nnunet(mirror=False, probabilities={"rotate": 1, "scale": 1})
    thin = [item["matrix"] for item in items(scan, (16, 16, 4), recipe, 20)]
    assert all(matrix[2, :3].tolist() == [0, 0, 1] for matrix in thin)
    assert min(matrix[0, 0] for matrix in thin) < 0


@pytest.mark.parametrize("mirror", ["yz", ("AP", "SI"), "AP, IS"])
def test_mirroring_spares_left_and_right_in_any_order_of_axes(mirror):
    scan = sw.asarray(noise(SHAPE), axes="xyz").with_meta(affine=np.diag([-1, 1, 2, 1]))
    for image, signs in [(scan, [1, -1, -1]), (scan.transpose(), [-1, -1, 1])]:
        (item,) = items({"image": image}, 8, always(mirror=mirror), 1)
        assert np.diag(item["matrix"]).tolist() == [*signs, 1]


def test_elastic_displacements_are_smooth_reach_their_limit_and_move_labels_alike():
    ramps, seg = np.indices((60, 60, 60), float), np.arange(60**3).reshape(60, 60, 60)
    (item,) = items(
        {"image": ramps, "seg": seg},
        (20, 24, 22),
        always(elastic=3, rotate=20),
        1,
        sampler=lambda *_: (20, 20, 20),
    )
    places = np.einsum(
        "ij,j...->i...", item["matrix"][:3], [*np.indices((20, 24, 22)), np.ones((20, 24, 22))]
    )
    moves = item["image"] - places
    assert np.linalg.norm(moves, axis=0).max() == pytest.approx(3, 1e-5)
    assert np.abs(np.diff(moves, axis=1)).max() < 0.8
    assert_same(item["seg"][0], seg[tuple(np.rint(item["image"]).astype(int))])


@pytest.mark.parametrize("voxel", [(0, 0, 40), (15, 20, 3)])
def test_a_patch_that_is_drawn_for_a_class_still_holds_it(voxel):
    seg = np.zeros(SHAPE, "u1")
    seg[voxel] = 7
    for changes in (
        {"mirror": True},
        {"rotate": 180, "scale": (0.3, 4), "elastic": (0, 9), "mirror": True},
    ):
        sampler, augment = (
            sw.LabelSampler("seg", foreground=1),
            sw.Augment(**changes, probabilities={"rotate": 0.7, "scale": 0.7, "elastic": 0.5}),
        )
        for item in items({"seg": seg}, SIZE, augment, 40, sampler=sampler):
            assert set(np.unique(item["seg"])) == {0, 7}


def gamma(x, power):
    raised = ((x - x.min()) / np.ptp(x)) ** power
    return (raised - raised.mean()) / raised.std() * x.std() + x.mean()


def low_resolution(x, share):
    picked = [((np.arange(k := round(n * share)) + 0.5) * n / k).astype(int) for n in x.shape]
    coarse = x[np.ix_(*picked)]
    return ndimage.zoom(
        coarse, np.divide(x.shape, coarse.shape), order=1, mode="nearest", grid_mode=True
    )


@pytest.mark.parametrize(
    ("augment", "stated"),
    [
        (always(blur=0.8), lambda x: ndimage.gaussian_filter(x, 0.8)),
        (always(brightness=1.2), lambda x: x * 1.2),
        (always(contrast=1.5), lambda x: ((x - x.mean()) * 1.5 + x.mean()).clip(x.min(), x.max())),
        (always(gamma=0.7), lambda x: gamma(x, 0.7)),
        (
            sw.Augment(gamma=2, probabilities={"gamma": 0, "inverted_gamma": 1}),
            lambda x: -gamma(-x, 2),
        ),
        (always(low_resolution=0.6), lambda x: low_resolution(x, 0.6)),
        (
            always(brightness=2, low_resolution=0.5, gamma=1.4),
            lambda x: gamma(low_resolution(2 * x, 0.5), 1.4),
        ),
    ],
)
def test_each_change_of_intensity_is_its_plain_statement_per_channel_and_spares_labels(
    augment, stated
):
    image, seg = noise((2, *SIZE), "u1") * np.reshape([1, 3], (2, 1, 1, 1)) + 500, noise(SIZE, "u1")
    (item,) = items({"image": image, "seg": seg}, SIZE, augment, 1)
    np.testing.assert_allclose(item["image"], [stated(own.astype(float)) for own in image], 1e-5)
    assert_same(item["seg"][0], seg)


def test_noise_has_its_standard_deviation():
    (item,) = items({"image": np.full(SHAPE, 5)}, SHAPE, always(noise=0.5), 1)
    assert (item["image"].mean(), item["image"].std()) == pytest.approx((5, 0.5), abs=0.01)
    assert stats.kstest(item["image"].ravel(), stats.norm(5, 0.5).cdf).pvalue > 0.01
    assert len(np.unique(item["image"])) > 0.9 * item["image"].size


@pytest.mark.parametrize(
    ("name", "given", "measured"),
    [
        ("rotate", (10, 50), lambda item, x: np.degrees(np.arcsin(item["matrix"][1, 0]))),
        ("scale", (0.7, 1.4), lambda item, x: item["matrix"][0, 0]),
        ("brightness", (0.5, 3), lambda item, x: item["image"].mean() / x.mean()),
        ("contrast", (0.2, 0.9), lambda item, x: item["image"].std() / x.std()),
        ("elastic", 2, None),
        ("mirror", "y", None),
        ("noise", (1, 2), None),
        ("blur", (0.5, 1), None),
        ("gamma", (0.7, 1.5), None),
        ("low_resolution", (0.4, 0.7), None),
    ],
)
def test_each_change_happens_as_often_and_over_the_range_that_is_stated(name, given, measured):
    image, count = noise((6, 6), "u1").astype("f4"), 500
    drawn = items({"image": image}, 6, sw.Augment(**{name: given}), count)
    changed = [item for item in drawn if (item["image"] != image).any()]
    chance = {
        "mirror": 0.5,
        "noise": 0.1,
        "blur": 0.1,
        "brightness": 0.15,
        "contrast": 0.15,
        "gamma": 0.3,
        "low_resolution": 0.125,
    }.get(name, 0.2)
    assert abs(len(changed) / count - chance) < 3 * (chance * (1 - chance) / count) ** 0.5
    if measured:
        shares = (np.array([measured(item, image) for item in changed]) - given[0]) / np.ptp(given)
        assert 0 <= shares.min() < 0.1 < 0.9 < shares.max() <= 1


def test_a_transform_comes_afterwards_with_its_margin_and_its_place():
    import monai

    seen, image = [], sw.asarray(noise(SHAPE, "i2")).with_meta(affine=np.diag([2, 2, 2, 1]))
    look = sw.from_monai(
        monai.transforms.Lambdad("image", lambda x: seen.append(x.affine.numpy()) or x)
    )
    augment = always(rotate=30, mirror=True)
    (plain,), (wide,) = (
        items({"image": image}, SIZE, augment, 1, **more)
        for more in ({}, {"transform": look, "margin": 3})
    )
    np.testing.assert_allclose(wide["image"], plain["image"], 1e-5, 1e-3)
    np.testing.assert_allclose(seen[0] @ [3, 3, 3, 1], image.affine @ wide["matrix"][:, 3])


def test_batches_follow_the_seed_and_the_epoch_whatever_the_workers():
    subjects = [{"image": noise(SHAPE, "i2", n), "seg": noise(SHAPE, "u1", n)} for n in range(2)]
    augment = sw.Augment.nnunet(elastic=2, probabilities=ALWAYS)

    def epochs(workers):
        settings = {"labels": "seg", "label_levels": 3, "per_subject": 2, "seed": 1}
        loader = sw.Patches(subjects, SIZE, augment=augment, **settings).loader(
            4, num_workers=workers
        )
        return [batch for _ in range(2) for batch in loader]

    alone = epochs(0)
    for one, other in zip(alone, epochs(2), strict=True):
        assert one["image"].equal(other["image"])
        assert one["matrix"].shape == (4, 4, 4)
        assert other["seg"][2].equal(one["seg"][0][..., ::4, ::4, ::4])
    assert len({float(matrix[0, 0]) for batch in alone for matrix in batch["matrix"]}) == 8


@pytest.mark.parametrize("shape", [SHAPE, (1, 5, 6), (1, 1, 1)])
@pytest.mark.parametrize("value", [0, 1e30, 7])
def test_a_constant_image_stays_finite(value, shape):
    augment = sw.Augment.nnunet(elastic=2, noise=None, probabilities=ALWAYS | {"inverted_gamma": 1})
    for size in (SIZE, (1, 4, 4), 1):
        for item in items({"image": np.full(shape, value, "f4")}, size, augment, 2):
            assert np.isfinite(item["image"]).all()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: sw.Augment(scale=(1.4, 0.7)), ValueError, "reversed"),
        (lambda: sw.Augment(rotate={"z": (9, 1)}), ValueError, "reversed"),
        (lambda: sw.Augment(gamma=(0, 1)), ValueError, "gamma must be from"),
        (lambda: sw.Augment(noise=np.nan), ValueError, "noise must be from"),
        (lambda: sw.Augment(blur="much"), TypeError, "number or a range"),
        (lambda: sw.Augment(mirror=0.5), TypeError, "mirror must be"),
        (lambda: sw.Augment(probabilities={"flip": 1}), ValueError, "'flip'; choose from rotate"),
        (lambda: sw.Augment.nnunet(probabilities={"blur": 20}), ValueError, "0 to 1"),
        (lambda: items({"a": np.ones(SHAPE)}, 4, always(mirror="w")), ValueError, "axis 'w'"),
        (lambda: items({"a": np.ones((9, 9))}, 4, always(rotate={"x": 5})), ValueError, "plane"),
        (lambda: items({"a": np.full(SHAPE, np.nan)}, 4, always()), ValueError, "0, 'a'.*NaN"),
        (lambda: items({"a": np.ones(SHAPE), "matrix": 1}, 4, always()), ValueError, "rename"),
        (lambda: items({"a": np.ones(SHAPE)}, 4, print), TypeError, "as transform="),
        (lambda: items({"a": np.ones(SHAPE)}, 4, None, transform=always()), TypeError, "augment="),
    ],
)
def test_mistakes_get_one_clear_error(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(("across", "signs"), [(0, [-1, -1]), (1, [1, -1]), (2, [1, -1])])
def test_a_slice_is_not_mirrored_in_place_of_the_direction_that_it_lacks(across, signs):
    scan = sw.asarray(np.ones((8, 8, 8)), axes="xyz").with_meta(affine=np.eye(4))
    one = scan[(slice(None),) * across + (2,)]
    (item,) = items({"image": one}, 4, always(mirror=("AP", "SI")), count=1)
    assert np.diag(item["matrix"])[:2].tolist() == signs


@pytest.mark.parametrize("shape", [(1, 32, 32), (32, 32, 4)])
def test_a_subject_that_is_thinner_than_the_patch_stays_in_it(shape):
    recipe = always(rotate=30, scale=(0.7, 1.4), mirror=True)
    for item in items({"seg": np.ones(shape, "u1")}, 32, recipe, count=30):
        # It may shrink to a third, lose its outer half voxels, and turn half out of the patch.
        assert item["seg"].sum() > np.prod(shape) / 8


def test_wells_are_not_mixed():
    wells = np.arange(2.0)[:, None, None] * np.ones((9, 9))
    changes = {"scale": (0.5, 2), "elastic": 2, "blur": 1, "low_resolution": 0.5, "mirror": True}
    for rotate in (30, {"z": 30}):
        subject = {"image": sw.asarray(wells, axes=("well", "y", "x"))}
        for item in items(subject, (2, 4, 4), always(rotate=rotate, **changes), pad="edge"):
            np.testing.assert_allclose(item["image"][0], wells[:, :4, :4], atol=1e-6)


def test_a_plane_is_not_tilted():
    (item,) = items({"image": noise(SHAPE, "f4")}, (1, 8, 8), always(rotate={"y": 30}), count=1)
    assert_same(item["matrix"][:3, :3], np.eye(3))


def test_an_image_of_integers_is_not_padded_with_nan():
    with pytest.raises(ValueError, match="cannot be padded with nan"):
        items({"image": np.ones((4, 4), "u1")}, 8, always(gamma=2), pad=np.nan)
