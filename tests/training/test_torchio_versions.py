"""What must work with every major version of TorchIO. CI also runs this on the next one."""

import numpy as np
import torchio
from support import assert_same, noise

import slabwise as sw


def test_its_images_read_through_the_cache():
    sw.asarray(noise((5, 6, 7), "i2")).with_meta(affine=np.diag([1, 2, 3, 1])).save("a.nii.gz")
    ours, theirs = (
        torchio.Flip(axes=0)(torchio.ScalarImage("a.nii.gz", **reader))
        for reader in ({"reader": sw.Cache("cache").torchio_reader}, {})
    )
    assert_same(ours.data.numpy(), theirs.data.numpy())
    assert_same(np.asarray(ours.affine), np.asarray(theirs.affine))


def test_its_transforms_get_label_maps_places_and_plain_values():
    image, seg, seen = noise((5, 6, 7), "f4"), noise((5, 6, 7), "u1"), []

    def transform(subject):
        seen.append((type(subject["seg"]), subject["t1"].spacing))
        return torchio.Flip(axes=1)(subject)

    subjects = [{"t1": sw.asarray(image, spacing=(1, 2, 3)), "seg": seg, "age": 61}]
    item = sw.Patches(subjects, None, labels="seg", transform=sw.from_torchio(transform))[0]
    assert seen == [(torchio.LabelMap, (1, 2, 3))]
    assert_same(item["t1"][0], image[:, ::-1])
    assert_same(item["seg"][0], seg[:, ::-1])
    assert item["age"] == 61
