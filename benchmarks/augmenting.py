"""Augmented patches of 96^3, image and label, on one core, with nnU-Net's recipe.

Every contestant gets the standardised subjects in its fastest form, and has the same probabilities.
The peers cut the larger patch that a rotation needs, as nnU-Net's loader does. Patches are random,
so the check is that they have the right shape, finite values and no new labels.
"""

import math
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from tempfile import TemporaryDirectory

import nibabel
import numpy as np
import torch

from benchmarks import harness, inputs
from benchmarks.training import SIZE, subjects_in

SUBJECTS = 4
WIDE = 154
"""What nnU-Net's `get_patch_size` gives for 96 and 30 degrees."""
USUAL = {"rotate": 0.2, "scale": 0.2, "noise": 0.1, "blur": 0.1, "brightness": 0.15}
USUAL |= {"contrast": 0.15, "low_resolution": 0.125, "inverted_gamma": 0.1, "gamma": 0.3}


def standardised(subject):
    t1 = subject["t1"].astype("f4")
    return {**subject, "t1": (t1 - t1.mean()) / t1.std()}


def with_slabwise(subjects, chances, folder):
    import slabwise as sw

    sw.options(workers=1)
    settings = {"labels": ["seg"], "prepare": standardised, "cache": sw.Cache(folder)}
    augment = sw.Augment.nnunet(probabilities=chances)
    patches = sw.Patches(subjects, SIZE, augment=augment, **settings)
    return lambda n: ((item := patches[n % len(patches)])["t1"], item["seg"])


def wide_patches(subjects):
    arrays = [
        {k: np.ascontiguousarray(nibabel.load(path).dataobj) for k, path in s.items()}
        for s in subjects
    ]
    arrays, rng = [*map(standardised, arrays)], np.random.default_rng(0)

    def cut(n):
        subject = arrays[n % len(arrays)]
        corner = rng.integers(np.subtract(subject["t1"].shape, WIDE) + 1)
        box = (None, *(slice(at, at + WIDE) for at in corner))
        return [torch.from_numpy(subject[name][box].copy()) for name in ("t1", "seg")]

    return cut


def with_batchgenerators(subjects, chances, folder):
    from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
    from batchgeneratorsv2.transforms.intensity.contrast import BGContrast, ContrastTransform
    from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
    from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
    from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
    from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
    from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
    from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
    from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
    from batchgeneratorsv2.transforms.utils.random import RandomTransform

    factors, powers = BGContrast((0.75, 1.25)), BGContrast((0.7, 1.5))
    changes = {
        "noise": GaussianNoiseTransform((0, 0.1)),
        "blur": GaussianBlurTransform((0.5, 1.0), benchmark=True),
        "brightness": MultiplicativeBrightnessTransform(factors, False),
        "contrast": ContrastTransform(factors, True, False),
        "low_resolution": SimulateLowResolutionTransform((0.5, 1), False, True, None),
        "inverted_gamma": GammaTransform(powers, 1, False, 1, 1),
        "gamma": GammaTransform(powers, 0, False, 1, 1),
    }
    spatial = SpatialTransform(
        (SIZE,) * 3,
        0,
        False,
        p_rotation=chances["rotate"],
        rotation=(-math.pi / 6, math.pi / 6),
        p_scaling=chances["scale"],
        scaling=(0.7, 1.4),
        p_synchronize_scaling_across_axes=1,
        bg_style_seg_sampling=False,
        mode_seg="nearest",
    )
    steps = (RandomTransform(change, chances[name]) for name, change in changes.items())
    chain, cut = (
        ComposeTransforms([spatial, *steps, MirrorTransform((0, 1, 2))]),
        wide_patches(subjects),
    )

    def patch(n):
        item = chain(**dict(zip(("image", "segmentation"), cut(n))))
        return item["image"], item["segmentation"]

    return patch


def geometry_chance(chances):
    return 1 - (1 - chances["rotate"]) * (1 - chances["scale"])


def with_monai(subjects, chances, folder):
    from monai import transforms as t

    both, cut, powers = (
        ["t1", "seg"],
        wide_patches(subjects),
        {"gamma": (0.7, 1.5), "retain_stats": True},
    )
    ranges = {"rotate_range": [math.pi / 6] * 3, "scale_range": [(-0.3, 0.4)] * 3}
    turn = t.RandAffined(
        both, (SIZE,) * 3, 1, **ranges, mode=("bilinear", "nearest"), cache_grid=True
    )
    share = geometry_chance(chances)
    chain = t.Compose(
        [
            t.OneOf([turn, t.CenterSpatialCropd(both, SIZE)], [share, 1 - share]),
            t.RandGaussianNoised("t1", chances["noise"], std=0.1),
            t.RandGaussianSmoothd("t1", *[(0.5, 1)] * 3, prob=chances["blur"]),
            t.RandScaleIntensityd("t1", 0.25, chances["brightness"]),
            t.RandScaleIntensityFixedMeand(
                "t1", 0.25, preserve_range=True, prob=chances["contrast"]
            ),
            t.RandSimulateLowResolutiond("t1", chances["low_resolution"]),
            t.RandAdjustContrastd("t1", chances["inverted_gamma"], invert_image=True, **powers),
            t.RandAdjustContrastd("t1", chances["gamma"], **powers),
            *(t.RandFlipd(both, 0.5, axis) for axis in range(3)),
        ]
    )
    return lambda n: [*map(chain(dict(zip(both, cut(n)))).get, both)]


def with_torchio(subjects, chances, folder):
    """It has no change of brightness or contrast, and so does less than the others."""
    import torchio as tio

    cut = wide_patches(subjects)
    chain = tio.Compose(
        [
            tio.RandomAffine(
                (0.7, 1.4), 30, isotropic=True, p=geometry_chance(chances), copy=False
            ),
            tio.Crop((WIDE - SIZE) // 2),
            tio.RandomNoise(std=0.1, p=chances["noise"]),
            tio.RandomBlur((0.5, 1), p=chances["blur"]),
            tio.RandomAnisotropy(downsampling=(1, 2), p=chances["low_resolution"]),
            tio.RandomGamma(p=chances["inverted_gamma"]),
            tio.RandomGamma(p=chances["gamma"]),
            tio.RandomFlip((0, 1, 2)),
        ]
    )

    def patch(n):
        t1, seg = cut(n)
        item = chain(tio.Subject(t1=tio.ScalarImage(tensor=t1), seg=tio.LabelMap(tensor=seg)))
        return item.t1.data, item.seg.data

    return patch


def seconds_per_patch(contestant, subjects, chances, count):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with TemporaryDirectory() as folder:
        # This lets each fill its cache and compile what it needs.
        for n in range(SUBJECTS if contestant is with_slabwise else 0):
            contestant(subjects, dict.fromkeys(chances, 1), folder)(n)
        patch, total = contestant(subjects, chances, folder), 0
        for n in range(-SUBJECTS, count):
            started = time.process_time()
            image, seg = map(np.asarray, patch(n))
            total += (time.process_time() - started) * (n >= 0)
            assert image.shape == seg.shape == (1, SIZE, SIZE, SIZE)
            assert np.isfinite(image).all()
            assert ((seg == 0) | (seg == 1)).all()
    return total / count


def main():
    given = harness.arguments(__doc__, patches=200, only="")
    subjects = subjects_in(inputs.subjects(given.folder))[:SUBJECTS]
    contestants = {"slabwise": with_slabwise, "batchgeneratorsv2": with_batchgenerators}
    contestants |= {"MONAI": with_monai, "TorchIO": with_torchio}
    for title, chances, count in [
        ("nnU-Net's probabilities", USUAL, given.patches),
        ("Every change forced on", dict.fromkeys(USUAL, 1), given.patches // 20),
    ]:
        print(f"\n{title:<32}{'CPU ms per patch':>18}{'ratio':>8}")
        times = []
        for name, contestant in (own for own in contestants.items() if given.only in own[0]):
            # TorchIO takes seconds for each patch that it turns.
            own_count = count // 4 if name == "TorchIO" else count
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                times.append(
                    pool.submit(
                        seconds_per_patch, contestant, subjects, chances, own_count
                    ).result()
                )
            print(f"{name:<32}{1000 * times[-1]:>18.1f}{times[-1] / times[0]:>8.1f}", flush=True)


if __name__ == "__main__":
    main()
