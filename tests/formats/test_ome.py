"""The OME-Zarr that we write is valid, opens in other tools, and has a true pyramid."""

import json
import os
import shutil
from pathlib import Path

import jsonschema
import ngff_zarr
import numpy as np
import ome_zarr_models
import pytest
import referencing
import scipy.stats
import zarr
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader
from support import CORPUS, Chunked, assert_same, noise, require_corpus, snapshot

import slabwise as sw

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:taking the axes")
VALUES = noise((2, 2, 9, 70, 81)) // 16
NUCLEI = noise((2, 9, 70, 81), "u1") // 100


def movie():
    a = sw.asarray(VALUES, axes="tczyx", spacing=(30, 1, 2, 0.5, 0.5))
    units = ("s", None, "µm", "µm", "µm")
    return a.with_meta(
        units=units, origin=(7, 8, 9), channel_names=["DAPI", "GFP"], attrs={"who": "me"}
    )


def blocks(values, factors):
    """With the values of each block along a last axis."""
    padded = np.pad(values, [(0, -n % f) for n, f in zip(values.shape, factors)], "edge")
    split = padded.reshape([k for n, f in zip(padded.shape, factors) for k in (n // f, f)])
    moved = split.transpose([*range(0, split.ndim, 2), *range(1, split.ndim, 2)])
    return moved.reshape(*moved.shape[: values.ndim], -1)


def validate(path, version, *names):
    require_corpus()
    schemas = {
        p.stem: json.loads(p.read_text())
        for p in (CORPUS / "ngff_json" / version / "schemas").iterdir()
    }
    resources = (
        (s["$id"], referencing.jsonschema.DRAFT202012.create_resource(s)) for s in schemas.values()
    )
    registry = referencing.Registry().with_resources(resources)
    for name in names:
        validator = jsonschema.Draft202012Validator(schemas[name], registry=registry)
        validator.validate(dict(zarr.open_group(path, mode="r").attrs))


@pytest.mark.parametrize(("zarr_format", "version"), [(None, "0.5"), (2, "0.4")])
def test_other_tools_accept_an_image_and_its_labels(zarr_format, version):
    saved = movie().save("a.ome.zarr", zarr_format=zarr_format, levels=3)
    sw.asarray(NUCLEI).save("a.ome.zarr", "labels/nuclei")
    sw.asarray(NUCLEI > 0).save("a.ome.zarr/labels/mask")
    assert (saved.channel_names, saved.attrs, saved.units[2]) == (
        ("DAPI", "GFP"),
        {"who": "me"},
        "micrometer",
    )
    model = ome_zarr_models.open_ome_zarr(zarr.open_group("a.ome.zarr", mode="r"))
    assert (type(model).__name__, model.ome_zarr_version) == ("Image", version)
    ome_zarr_models.open_ome_zarr(zarr.open_group("a.ome.zarr/labels/nuclei", mode="r"))
    image, _, nuclei, mask = Reader(parse_url("a.ome.zarr"))()
    assert image.metadata["channel_names"] == ["DAPI", "GFP"]
    assert_same(mask.data[0].compute(), (NUCLEI > 0).astype("u1"))
    levels = ngff_zarr.from_ngff_zarr("a.ome.zarr").images
    assert len(levels) == len(image.data) == len(nuclei.data) == 3
    for number, level in enumerate(levels):
        mine = sw.open("a.ome.zarr", level=number)
        assert_same(mine, level.data.compute())
        assert_same(mine, image.data[number].compute())
        assert (level.scale["x"], level.translation["z"]) == (mine.spacing[4], mine.origin[2])
        labels = sw.open("a.ome.zarr", "labels/nuclei", level=number)
        assert (labels.kind, labels.spacing[1:], labels.origin[1:]) == (
            "labels",
            mine.spacing[2:],
            mine.origin[2:],
        )
    validate("a.ome.zarr", version, "strict_image")
    validate("a.ome.zarr/labels/nuclei", version, "strict_image", "strict_label")


@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "i8", "u8", "f4", "?"])
@pytest.mark.parametrize("kind", ["image", "labels"])
@pytest.mark.filterwarnings("ignore:viewers such as Neuroglancer refuse")
def test_each_level_is_the_mean_or_the_mode_of_the_one_below(dtype, kind, small_regions):
    values = noise((9, 21, 30), dtype)
    if kind == "labels":
        values = (noise(values.shape, "u1") // 64).astype(dtype.replace("f", "i"))
    source = Chunked(values, (2, 8, 30))
    with sw.options(workers=3):
        sw.asarray(source, axes="zyx", spacing=(3, 1, 1), kind=kind).save(
            "a.ome.zarr", levels=4, chunks=5
        )
    assert len(source.asked) == 15
    values = sw.open("a.ome.zarr").compute()
    for level, factors in enumerate([(1, 2, 2), (1, 2, 2), (2, 2, 2)], 1):
        parts = blocks(values, factors)
        if kind == "labels" or dtype == "?":
            expected = scipy.stats.mode(parts.astype(int), axis=-1).mode
        elif dtype == "f4":
            expected = parts.mean(-1, float)
        else:
            sums, count = parts.astype(object).sum(-1), parts.shape[-1]
            ties_go_up = np.indices(sums.shape).sum(0).astype(object) % 2
            expected = (2 * sums + count - 1 + ties_go_up) // (2 * count)
        values = sw.open("a.ome.zarr", level=level).compute()
        assert_same(values, expected.astype(values.dtype))


@pytest.mark.filterwarnings("ignore:OME-Zarr has no field for an affine")
def test_means_do_not_drift_and_a_landmark_keeps_its_place():
    values = noise((1024, 1024), "u1") // 64
    sw.asarray(values, axes="yx").save("a.ome.zarr")
    assert sw.open("a.ome.zarr", level=-1).shape == (256, 256)
    assert float(sw.open("a.ome.zarr", level=-1).mean()) == pytest.approx(values.mean(), abs=0.01)
    affine = np.array([[0, 0, 0.5, 5], [0, 0.5, 0, 6], [-2, 0, 0, 7], [0, 0, 0, 1]])
    for axis, positions in enumerate(np.indices((16, 64, 64), float)):
        a = sw.asarray(positions, axes="zyx", spacing=(2, 0.5, 0.5)).with_meta(
            origin=3, affine=affine
        )
        a.save("b.ome.zarr", levels=5, overwrite=True)
        for level in (sw.open("b.ome.zarr", level=n) for n in range(5)):
            was = float(level[1, 1, 1])
            assert level.origin[axis] + level.spacing[axis] == 3 + was * a.spacing[axis]
            assert np.linalg.solve(affine, level.affine @ np.ones(4))[axis] == pytest.approx(was)


def test_display_limits_ignore_hot_pixels_and_nan():
    values = np.random.default_rng(0).uniform(10, 20, (2, 300, 300)).astype("f4")
    values[0, 5, :3], values[1] = (1000, np.nan, -np.inf), np.nan
    sw.asarray(values, axes="cyx").save("a.ome.zarr")
    first, second = (c["window"] for c in zarr.open("a.ome.zarr").attrs["ome"]["omero"]["channels"])
    assert first == pytest.approx({"min": 10, "max": 1000, "start": 10, "end": 20}, abs=0.05)
    assert second == {"min": 0, "max": 1, "start": 0, "end": 1}


@pytest.mark.parametrize("axes", ["yx", "zyx", "tzyx", "tczyx"])
def test_unnamed_axes_are_guessed_and_the_user_is_told(axes):
    with pytest.warns(UserWarning, match=f"taking the axes to be {axes};") as told:
        assert sw.asarray(np.ones((2,) * len(axes))).save("a.ome.zarr").axes == tuple(axes)
    assert told[0].filename == __file__


def test_axes_are_transposed_by_name():
    saved = movie().transpose("xyzct").save("a.ome.zarr.zip", chunks=(40, 30, 3, 1, 1), levels=2)
    assert_same(saved, VALUES)
    assert (saved.chunks, saved.spacing) == ((1, 1, 3, 30, 40), movie().spacing)


def test_labels_fit_another_writer_s_image_and_renew_its_summary():
    image = ngff_zarr.to_ngff_image(VALUES[0, 0], dims=list("zyx"), scale={"z": 4, "y": 1, "x": 1})
    factors = [{"z": 1, "y": 3, "x": 3}]
    method = ngff_zarr.Methods.DASK_IMAGE_NEAREST
    ngff_zarr.to_ngff_zarr(
        "a.zarr", ngff_zarr.to_multiscales(image, factors, method), version="0.5"
    )
    zarr.consolidate_metadata("a.zarr")
    sw.asarray(NUCLEI[0]).save("a.zarr", "labels/a")
    small = sw.open("a.zarr", "labels/a", level=1)
    assert small.shape == sw.open("a.zarr", level=1).shape
    assert_same(
        small, scipy.stats.mode(blocks(NUCLEI[0], (1, 3, 3)), axis=-1).mode[:, : small.shape[1]]
    )
    assert zarr.open("a.zarr")["labels"].attrs["ome"]["labels"] == ["a"]


def test_what_is_refused_changes_nothing():
    saved = movie().save("a.ome.zarr")
    sw.asarray(NUCLEI).save("a.ome.zarr", "labels/a")
    sw.asarray(NUCLEI).save("plain.zarr", "a"), Path("plain.zarr").rename("plain.ome.zarr")
    before = snapshot()
    for array, arguments, error, message in [
        (NUCLEI, ("a.ome.zarr", "labels/a"), FileExistsError, "overwrite=True"),
        (NUCLEI / 2, ("a.ome.zarr", "labels/b"), TypeError, "labels must be integers"),
        (NUCLEI[..., 1:], ("a.ome.zarr", "labels/b"), ValueError, "80 voxels along x"),
        (NUCLEI, ("b.ome.zarr", "labels/b"), FileNotFoundError, "labels of no image"),
        (saved + 1, ("a.ome.zarr",), ValueError, "the expression reads"),
        (movie(), ("plain.ome.zarr",), FileExistsError, "an image never replaces"),
        (np.ones(5), ("b.ome.zarr",), ValueError, "two or three of z, y and x"),
        (np.ones((2, 2), complex), ("b.ome.zarr",), TypeError, "cannot store the dtype"),
    ]:
        with pytest.raises(error, match=message):
            sw.asarray(array).save(*arguments)
    for name, levels in [("b.zarr", 2), ("b.h5", 2), ("b.ome.zarr", 0)]:
        with pytest.raises(ValueError, match="levels"):
            movie().save(name, levels=levels)
    assert snapshot() == before
    assert_same(
        (saved[:, 0] > 9).save("a.ome.zarr", "labels/a", overwrite=True),
        (VALUES[:, 0] > 9).view("u1"),
    )


def test_a_pyramid_and_its_labels_on_s3(bucket):
    url, options = f"{bucket.url}/a.ome.zarr", {"storage_options": bucket.options}
    movie().save("a.ome.zarr", levels=3)
    for overwrite in (False, True):
        movie().save(url, levels=3, overwrite=overwrite, **options)
    sw.asarray(NUCLEI).save(url, "labels/a", **options)
    assert_same(sw.open(url, level=2, **options), sw.open("a.ome.zarr", level=2).compute())
    assert sw.open(url, "labels", level=2, **options).kind == "labels"


def test_labels_that_were_sliced_count_the_image_s_voxels():
    sw.asarray(VALUES[0, 0], axes="zyx", spacing=(2, 0.5, 0.5)).save("a.ome.zarr")
    with pytest.warns(UserWarning, match="taking the axes to be zyx"):
        saved = sw.asarray(np.pad(NUCLEI[0], [(4, 4), (0, 0), (0, 0)]))[4:-4, ::2, 20:].save(
            "a.ome.zarr/labels/a"
        )
    assert (saved.spacing, saved.origin) == ((2, 1, 0.5), (0, 0, 10))


def test_labels_follow_an_image_that_states_no_translations():
    require_corpus()
    shutil.copytree(
        CORPUS / "ome_zarr/fiji_yx_v5.ome.zarr", "a.ome.zarr", copy_function=shutil.copyfile
    )
    os.chmod("a.ome.zarr", 0o755)
    (sw.open("a.ome.zarr") > 10).save("a.ome.zarr", "labels/new")
    image, labels = (sw.open("a.ome.zarr", key, level=1) for key in (None, "labels/new"))
    assert (labels.shape, labels.spacing, labels.origin) == (
        image.shape,
        image.spacing,
        image.origin,
    )
