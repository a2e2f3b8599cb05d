"""What newcomers try: it either works, or says what to do instead."""

import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
from command import slabwise
from support import assert_same, noise

import slabwise as sw

MOVIE = noise((3, 4, 10, 12)) % 300 + 100
TURNED = np.array([[0, -2, 0, 30], [1.2, 0, -2.4, -5], [1.6, 0, 1.8, 7], [0, 0, 0, 1]])


def scan(affine=TURNED):
    nibabel.save(nibabel.Nifti1Image(np.zeros((12, 14, 9), "u1"), affine), "scan.nii")
    return sw.open("scan.nii")


def cohort():
    sw.asarray(MOVIE[0, 0].T, axes=["variants", "samples"]).save("all.zarr", "calls")
    names = np.array([f"HG{n}" for n in range(9)] + ["HG8"], np.dtypes.StringDType())
    sw.asarray(names, axes=["samples"]).save("all.zarr", "sample_id")
    return sw.open_group("all.zarr")


def warning_of(*arguments):
    command = [sys.executable, "-m", "slabwise", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_balls_at_a_scanners_coordinates(order):
    image, point = scan().transpose(order), [17.3, -6.1, 22.4]
    voxels = np.moveaxis(np.indices(image.shape), 0, -1)
    expected = (
        np.linalg.norm(nibabel.affines.apply_affine(image.affine, voxels) - point, axis=-1) <= 6
    )
    assert expected.sum() > 50
    for points in ([point], pd.DataFrame([point], columns=["x", "y", "z"])):
        assert_same(sw.balls(points, like=image, radius=6, coords="ras"), expected)


def test_physical_units_on_a_turned_scan_warn_unless_they_were_measured_there():
    labels = sw.balls([[5, 6, 4]], like=scan(), radius=2, ids=True)
    table = sw.measure(labels, physical=True)
    found = sw.measure(sw.balls(table, like=labels, radius=3.5, ids=True, coords="world"))
    assert found.filter(like="centroid").values.tolist() == [[5, 6, 4]]
    with pytest.warns(UserWarning, match='coords="ras"'):
        sw.balls(table.filter(like="centroid").values, like=labels, coords="world")
    with pytest.raises(ValueError, match="right angles"):
        sw.balls([[0, 0, 0]], like=scan(np.triu(np.ones((4, 4)))), coords="ras")


def test_a_radius_for_each_point():
    points = pd.DataFrame({"y": [4, 14], "x": [4, 12], "r": [2, 5]})
    expected = sw.balls(points, (20, 20), radius="r").compute()
    assert_same(sw.balls(points, (20, 20), radius=points["r"]), expected)
    assert_same(sw.balls([[4, 4], [14, 12], [4, 4]], (20, 20), radius=[2, 5, 1]), expected)


def test_labels_without_a_spacing_take_the_images():
    labels, image = np.pad([[1, 1]], 2), sw.asarray(np.ones((5, 6)), axes="yx", spacing=(2, 3))
    table = sw.measure(labels, image, properties=["area", "centroid"], physical=True)
    assert table.values.tolist() == [[1, 12, 4, 7.5]]


def test_a_window_whose_found_bound_lies_beyond_the_given_one():
    assert_same(sw.window(MOVIE, high=50), np.full(MOVIE.shape, 255, "u1"))
    assert_same(sw.window(MOVIE, low=500), np.zeros(MOVIE.shape, "u1"))
    expected = (MOVIE > 380).astype("u1") * 255
    assert_same(sw.window(MOVIE, low=380, percentiles=(1, 50)), expected)


def test_samples_by_name():
    group, expected = cohort(), MOVIE[0, 0].T[:, [7, 2]]
    assert_same(group.isel(samples=["HG7", "HG2"])["calls"], expected)
    assert_same(group.isel(samples="HG7")["calls"], expected[:, 0])
    Path("names.txt").write_text("HG7 \r\n\r\nHG2\r\n", "utf-8-sig")
    for what in ("HG7,HG2", "names.txt"):
        said = slabwise(
            "select", "all.zarr", "two.zarr", "--take", f"samples={what}", "--overwrite"
        )
        assert "2 samples" in said
        assert_same(sw.open("two.zarr", "calls"), expected)


def test_other_libraries_keywords_that_work():
    array = sw.asarray(MOVIE)
    assert array.save("a.zarr", chunks=True).chunks == array.save("b.zarr").chunks
    assert array.save("c.zarr", chunks="auto", shards="auto").chunks == sw.open("b.zarr").chunks
    array.save("a.h5:/data")
    assert_same(sw.open("a.h5", "data"), MOVIE)
    assert (f"{array.max()}", round(array.mean(), 2)) == (f"{MOVIE.max()}", round(MOVIE.mean(), 2))
    assert array[0, 0].tolist() == MOVIE[0, 0].tolist()
    assert sw.Patches(pd.DataFrame([{"image": "a.zarr"}]), (2, 2))[0]["image"].shape == (12, 2, 2)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: sw.balls([[1, 50], [2, 60]], (70, 9)), "2 of 2 balls lie outside"),
        (lambda: sw.balls({"y": [1], "x": [1], "frame": [0]}, (9, 9), frame=9), "frames 0 to 0"),
        (lambda: sw.measure([[1]], physical=True), "sizes are in voxels"),
        (lambda: sw.zoom(MOVIE, spacing=2), "taken as 1"),
        (lambda: sw.zoom(sw.asarray(MOVIE[0], axes=["angle", "y", "x"]), 2), "spatial="),
        (lambda: sw.asarray(sw.asarray(MOVIE, axes="tzyx"), axes="ztyx"), "only renames"),
        (lambda: cohort().isel(variants=np.arange(12) % 2), "dtype bool"),
        (lambda: sw.Patches([{"a": np.ones((9, 9, 9, 2))}], (8, 8, 8))[0], "if they are last"),
        (lambda: list(sw.Patches([{"a": (a := scan())}, {"a": a.T}], 4)), "sw.reorient"),
        (
            lambda: sw.Patches([{"a": scan(), "b": Path("scan.nii").rename("x").resolve()}], 4),
            "plain value",
        ),
        (
            lambda: sw.Patches(
                [{"a": MOVIE[0]}],
                4,
                sampler=sw.LabelSampler("a"),
                transform=sw.from_torchio(lambda s: s),
            )[0],
            r"labels=\['a'\]",
        ),
    ],
)
def test_what_is_hardly_meant_warns(mistake, advice):
    with pytest.warns(UserWarning, match=advice):
        mistake()


@pytest.mark.parametrize(
    ("mistake", "error", "advice"),
    [
        (lambda a: a.save("a.zarr", overwrite="False"), TypeError, "True or False"),
        (lambda a: cohort().save("a.zarr", overwrite="no"), TypeError, "True or False"),
        (lambda a: a.to_zarr, AttributeError, "a.save"),
        (lambda a: sw.imread, AttributeError, "sw.open"),
        (lambda a: a.sum("depth"), ValueError, "no axis is named 'depth'"),
        (lambda a: a[[0, 1], [0, 1, 2]], IndexError, "oindex"),
        (lambda a: sw.window(a, (1, 2)), TypeError, "as in window"),
        (lambda a: sw.snapshot(a, "a.png", at=(1, 2)), TypeError, "positions by axis"),
        (lambda a: sw.view(a, colormap="green"), TypeError, "names a layer"),
        (lambda a: sw.balls([[1, 1]], a[0, 0]), TypeError, "like="),
        (lambda a: sw.balls([[1, 1]], like=(9, 9)), TypeError, "shape="),
        (lambda a: sw.LabelSampler("seg", 0.5), TypeError, "foreground=0.5"),
        (lambda a: sw.Patches([{"a": a[0], "m": np.eye(4)}], 4)[0], ValueError, "'m' has the"),
        (lambda a: sw.Patches([{"a": a[0], "b": MOVIE[0].T}], 4)[0], ValueError, r"\.T, if"),
        (
            lambda a: sw.Patches([{"a": a}], 4, prepare=sw.from_torchio(abs)),
            TypeError,
            "whole lazy",
        ),
        (lambda a: cohort().isel(samples=["HG1", "HG77"]), KeyError, "none of .* 'HG77'"),
        (lambda a: cohort().isel(samples=["HG8"]), KeyError, "2 of the samples"),
        (lambda a: cohort().isel(variants=["rs1"]), IndexError, "no array names the variants"),
    ],
)
def test_errors_say_what_to_do(mistake, error, advice):
    with pytest.raises(error, match=advice):
        mistake(sw.asarray(MOVIE, axes="tzyx"))


def test_the_commands_calibrate_and_zoom_by_name():
    np.save("a.npy", MOVIE)
    slabwise("convert", "a.npy", "a.zarr", "--axes", "tzyx", "--spacing", "2,1,1", "--units", "um")
    assert sw.open("a.zarr").spacing == (1, 2, 1, 1)
    assert sw.open("a.zarr").units[1:] == ("um",) * 3
    slabwise("zoom", "a.zarr", "b.zarr", "--factor", "z=2")
    assert_same(sw.open("b.zarr"), sw.zoom(MOVIE, (1, 2, 1, 1)).compute())
    assert "is empty" in slabwise("zoom", "a.zarr", "c.zarr", "--factor", 0.1, status=1)
    assert "all 4 axes" in warning_of("zoom", "a.npy", "c.zarr", "--factor", "2")
    assert "nothing is selected" in warning_of("select", "a.zarr", "d.zarr", "--take", "t=9:12")


def test_the_commands_share_their_options():
    import typer

    from slabwise.cli.main import app

    commands = typer.main.get_command(app).commands
    options = {name: {o for p in own.params for o in p.opts} for name, own in commands.items()}
    reading = {"--key", "--level", "--axes", "--storage-option"}
    working = {"--memory", "--workers", "--device", "--cluster", "--scratch", "--progress"}
    assert reading <= options["info"]
    assert working <= options["balls"]
    for name in (
        "stats",
        "convert",
        "window",
        "zoom",
        "label",
        "measure",
        "select",
        "view",
        "snapshot",
    ):
        assert reading | working <= options[name], name


def test_what_real_files_make_of_the_gallery_s_lines_is_named():
    import pandas as pd

    stack = sw.asarray(np.ones((4, 2, 5, 6), "u1"), axes="zcyx")
    stack.save("a.zarr")
    with pytest.warns(UserWarning, match="makes its channels the axis z"):
        sw.open("a.zarr", axes="tzyx")
    with pytest.raises(ValueError, match=r"whose axes are \('z', 'c', 'y', 'x'\)"):
        sw.open("a.zarr", axes="tyx")
    with pytest.raises(IndexError, match="slice with a step"):
        sw.open("a.zarr", level=3)
    with pytest.raises(ValueError, match="transpose one to the other's order"):
        sw.measure(stack.transpose("c", "z", "y", "x"), stack)
    with pytest.warns(UserWarning, match="angle is in degrees"):
        sw.deskew(stack[:, 0].with_meta(spacing=(2, 1, 1)), np.pi / 6)
    with pytest.warns(UserWarning, match="names in its index are ignored"):
        sw.count_alleles(np.zeros((3, 2, 2), "i1"), 2, cohorts=pd.Series({"b": "x", "a": "y"}))
    scan = stack[:, 0].with_meta(affine=np.diag([-1, 1, 2, 1]))
    with pytest.warns(UserWarning, match="identity as its affine"):
        sw.resample(scan.with_meta(affine=np.eye(4)), like=scan)
    scan.with_meta(affine=None).save("a.ome.zarr")
    (scan > 0).with_meta(affine=None).save("a.ome.zarr", "labels/a")
    with pytest.raises(FileExistsError, match="which also removes its labels"):
        scan.with_meta(affine=None).save("a.ome.zarr")
    with pytest.raises(AttributeError, match="prepare got it as text"):
        sw.Patches([{"t1": ".", "seg": scan}], 2, prepare=lambda subject: subject["t1"].mean())[0]
