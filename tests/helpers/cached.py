"""What the tests of the cache on disk share."""

from pathlib import Path

import nibabel
import numpy as np
from support import assert_same, noise

VALUES = noise((5, 37, 45)) // 16
AFFINE = np.array([[0, -2, 0, 5], [1.5, 0, 0, -3], [0, 0, 3, 9], [0, 0, 0, 1]])
FIELDS = ("axes", "spacing", "origin", "units", "kind", "channel_names", "attrs")


def nifti(path, values=VALUES):
    nibabel.Nifti1Image(values, AFFINE).to_filename(path)
    return path


def blocks(folder="c"):
    return [p for p in Path(folder).glob("*/entries/*/*") if p.suffix != ".json"]


def bytes_in(folder="c"):
    return sum(
        p.stat().st_size for p in Path(folder).rglob("*") if p.is_file() and p.name != "usage"
    )


def assert_alike(cached, direct):
    assert_same(cached, direct.compute())
    assert [getattr(cached, f) for f in FIELDS] == [getattr(direct, f) for f in FIELDS]
    assert np.array_equal(cached.affine, direct.affine)
