"""OME-Zarr 0.6, zipped images and plates."""

import json
import zipfile
from pathlib import Path

import ngff_zarr
import numpy as np
import pytest
import zarr
from support import CORPUS, assert_same, noise, require_corpus

import slabwise as sw

VALUES = noise((2, 6, 20, 24))
IMAGE = sw.asarray(
    VALUES,
    axes="tzyx",
    spacing=(5, 2, 1, 0.5),
    origin=(0, 1, 2, 3),
    units=("second", *["micrometer"] * 3),
)
TURN = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0.6, -0.8], [0, 0, 0.8, 0.6]]


def attributes(path):
    return json.loads(Path(path, "zarr.json").read_text())["attributes"]


def test_what_we_write_is_valid_and_its_labels_follow():
    saved = IMAGE.save("a.ome.zarr", ome_version="0.6", levels=2)
    labels = (IMAGE > 9).astype("u1").save("a.ome.zarr", "labels/mask")
    assert (saved.spacing, saved.origin, saved.units) == (IMAGE.spacing, IMAGE.origin, IMAGE.units)
    assert (labels.kind, labels.spacing) == ("labels", IMAGE.spacing)
    for path, model in [("a.ome.zarr", "image"), ("a.ome.zarr/labels/mask", "label")]:
        assert attributes(path)["ome"]["version"] == "0.6"
        ngff_zarr.validate(attributes(path), "0.6", model)
    theirs = ngff_zarr.from_ngff_zarr("a.ome.zarr").images
    assert_same(theirs[0].data.compute(), VALUES)
    assert tuple(theirs[1].scale.values()) == sw.open("a.ome.zarr", level=1).spacing
    IMAGE.save("b.ome.zarr")
    assert attributes("b.ome.zarr")["ome"]["version"] == "0.5"


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("a.zarr", {"ome_version": "0.6"}, "does not apply to plain Zarr"),
        ("a.tif", {"ome_version": "0.6"}, "does not apply to a.tif"),
        ("a.ome.zarr", {"ome_version": 0.6}, "must be '0.5' or '0.6'"),
        ("a.ome.zarr", {"ome_version": "0.6", "zarr_format": 2}, "need Zarr version 3"),
        ("a.ozx", {"zarr_format": 2}, "need Zarr version 3"),
    ],
)
def test_a_version_that_does_not_fit(target, settings, message):
    with pytest.raises(ValueError, match=message):
        IMAGE.save(target, **settings)


def with_further(*steps):
    IMAGE.save("a.ome.zarr", ome_version="0.6", levels=1)
    group = zarr.open_group("a.ome.zarr")
    section = group.attrs["ome"]
    (multiscale,) = section["multiscales"]
    multiscale["coordinateSystems"].append(multiscale["coordinateSystems"][0] | {"name": "world"})
    ends = {"input": {"name": "physical"}, "output": {"name": "world"}}
    multiscale["coordinateTransformations"] = [ends | step for step in steps]
    group.attrs["ome"] = section
    return sw.open("a.ome.zarr")


def test_a_rotation_in_a_sequence_puts_each_voxel_in_its_place():
    steps = [
        {"type": "rotation", "rotation": TURN},
        {"type": "translation", "translation": [0, 7, 8, 9]},
    ]
    a = with_further({"type": "sequence", "transformations": steps})
    voxel = np.array([3, 11, 17])
    world = np.array(TURN)[1:, 1:] @ (voxel * (2, 1, 0.5) + (1, 2, 3)) + (7, 8, 9)
    np.testing.assert_allclose(a.affine @ [*voxel, 1], [*world[::-1] / 1000, 1])
    assert (a.axes, a.spacing) == (IMAGE.axes, pytest.approx(IMAGE.spacing))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([{"type": "displacements", "name": "warp", "path": "field"}], "displacements .* 'warp'"),
        ([{"type": "affine", "path": "matrix"}], "in the array 'matrix'"),
        ([{"type": "rotation", "rotation": np.flip(TURN).tolist()}], "does not keep space apart"),
        ([{"type": "identity"}] * 2, "identity to 'world', identity to 'world'"),
    ],
)
def test_a_transformation_that_is_not_applied_is_named(steps, message):
    with pytest.warns(UserWarning, match=message):
        a = with_further(*steps)
    assert (a.spacing, a.affine) == (IMAGE.spacing, None)


def test_a_link_to_the_labels_is_not_applied_to_the_image():
    link = {"type": "scale", "scale": [4] * 4, "output": {"name": "physical", "path": "labels/n"}}
    a = with_further(link, {"type": "translation", "translation": [0, 1, 1, 1]})
    assert (a.spacing, a.origin) == (IMAGE.spacing, (0, 2, 3, 4))


def test_a_zipped_image():
    assert_same(saved := IMAGE.save("a.ozx", levels=2), VALUES)
    assert (saved.spacing, sw.open("a.ozx", level=1).shape[-1]) == (IMAGE.spacing, 12)
    with zipfile.ZipFile("a.ozx") as archive:
        assert archive.namelist()[:3] == ["zarr.json", "0/zarr.json", "1/zarr.json"]
        assert json.loads(archive.comment) == {"ome": {"version": "0.5"}}
    assert_same(ngff_zarr.from_ngff_zarr("a.ozx").images[0].data.compute(), VALUES)


def test_a_plate():
    require_corpus()
    plate = sw.open_plate(path := CORPUS / "ome_zarr/zarr_java_v0.5_hcs.ome.zarr")
    assert (list(plate), plate.wells) == (["A/1/0"], ("A/1",))
    assert_same(plate["A/1/0"], sw.open(path, "A/1/0").compute())
    for key, message in {"A/1": "fields there are A/1/0", "B/2/0": "wells are A/1"}.items():
        with pytest.raises(KeyError, match=message):
            plate[key]
    with pytest.raises(ValueError, match="is not an OME-Zarr plate"):
        sw.open_plate(path / "A/1/0")
