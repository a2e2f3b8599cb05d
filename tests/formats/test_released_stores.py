"""What the release 8d0ac98 saved opens whole, and it can read what we save wherever that fits."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import zarr

import slabwise as sw

FOLDER = Path(__file__).parents[1] / "released" / "stores"
OPENED = json.loads((FOLDER / "opened.json").read_text())
description = runpy.run_path(str(FOLDER / "make.py"))["description"]


@pytest.mark.parametrize(("name", "key", "expected"), OPENED, ids=[row[0] for row in OPENED])
def test_a_released_store_opens_as_it_did(name, key, expected):
    opened = sw.open(FOLDER / name, key)
    assert description(opened) == expected
    assert description(opened.save("again.zarr")) == expected


def test_wells_of_a_released_store_are_space_again_on_request():
    assert sw.open(FOLDER / "wells.h5").spatial_axes == (1, 2)
    assert sw.zoom(sw.open(FOLDER / "wells.h5", spatial=[0, 1, 2]), 2).shape == (4, 6, 8)


def test_the_record_is_of_version_2_only_where_version_1_cannot_tell():
    def version(**meta):
        sw.asarray(np.zeros((2, 3, 4)), spacing=2, **meta).save("a.zarr", overwrite=True)
        return zarr.open_array("a.zarr").attrs["slabwise"]["version"]

    assert [version(axes="tyx"), version(axes="zyx", spatial="zyx"), version()] == [1, 1, 1]
    assert version(axes="zyx", spatial="yx") == 2
