"""The commands `deskew` and `fuse`."""

import numpy as np
from command import slabwise
from support import assert_same, noise

import slabwise as sw


def test_deskew_takes_the_spacing_that_a_file_lacks():
    np.save("raw.npy", values := noise((9, 10, 20)))
    assert "--spacing" in slabwise("deskew", "raw.npy", "up.zarr", "--angle", 30, status=1)
    slabwise("deskew", "raw.npy", "up.zarr", "--angle", 150, "--along", "x", "--spacing", "2,1,1")
    assert_same(
        sw.open("up.zarr"), sw.deskew(sw.asarray(values, spacing=(2, 1, 1)), 150, along="x")
    )


def test_fuse_deskews_and_corrects_the_stage():
    raw = sw.asarray(noise((9, 10, 20)), axes="zyx", spacing=(2, 1, 1))
    tiles = [raw.with_meta(origin=(0, 0, 15 * n)).save(f"tile{n}.zarr") for n in range(2)]
    slabwise("fuse", "tile*.zarr", "all.zarr", "--angle", 30, "--flip", "x", "--blend", "max")
    expected = sw.fuse([sw.deskew(tile, 30) for tile in tiles], flip="x", blend="max")
    assert_same(sw.open("all.zarr"), expected)
    assert sw.open("all.zarr").origin == expected.origin
