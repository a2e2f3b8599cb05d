"""The command, run as users run it."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import pytest
import zarr
from command import slabwise
from PIL import Image
from scipy import ndimage
from support import (
    CORPUS,
    assert_same,
    noise,
    read_with_tensorstore,
    require_corpus,
    snapshot,
    write_zarr,
)

import slabwise as sw

VALUES = noise((4, 30, 40)) % 300


@pytest.mark.filterwarnings("ignore:Found an empty list of filters")
def test_window_on_a_real_mri():
    require_corpus()
    source = CORPUS / "ome_zarr/mri-stack.ome.zarr"
    slabwise("window", source, "out.zarr", "--low", 20, "--high", 200)
    values = zarr.open_array(source / "s0", mode="r")[...].astype(float)
    expected = np.rint((np.clip(values, 20, 200) - 20) / 180 * 255).astype("u1")
    assert_same(zarr.open_array("out.zarr")[...], expected)
    assert_same(read_with_tensorstore("out.zarr"), expected)
    assert sw.open("out.zarr").axes == ("z", "y", "x")
    assert "(27, 226, 186), (13, 113, 93)" in slabwise("info", source)


def test_convert_with_its_options():
    write_zarr("g.zarr", VALUES, (1, 7, 7), name="raw")
    options = ["--key", "raw", "--axes", "tyx", "--chunks", "2,10,10", "--zarr-format", 2]
    options += ["--compression", "gzip", "--target-key", "copy", "--memory", "8MB", "--workers", 2]
    assert "read amplification" in slabwise("convert", "g.zarr", "h.zarr", *options, "--explain")
    assert not os.path.exists("h.zarr")
    assert "Saved h.zarr" in slabwise("convert", "g.zarr", "h.zarr", *options)
    copy = zarr.open_array("h.zarr/copy")
    assert (copy.chunks, copy.attrs["_ARRAY_DIMENSIONS"]) == ((2, 10, 10), ["t", "y", "x"])
    assert_same(copy[...], VALUES)


def test_the_demo_and_the_advice_on_its_files():
    assert "values equal NumPy's" in slabwise("demo", "out")
    movie = zarr.open_array("out/movie.zarr")[...]
    expected = (np.clip(movie, 0, 1000) / 1000 * 255).astype("u1")
    assert_same(zarr.open_array("out/windowed.zarr")[...], expected)
    assert (expected.min() < 30, expected.max()) == (True, 255)
    poor, good = slabwise("info", "out/movie.zarr"), slabwise("info", "out/windowed.zarr")
    for part in ("(6, 40, 256, 256) uint16", "(1, 20, 16, 32)", "1,538 files", "slabwise convert"):
        assert part in poor
    assert "Advice" not in good
    slabwise("demo", "out")


def test_info_lists_a_group_and_keeps_text_as_text():
    write_zarr("g.zarr", VALUES, (2, 9, 9), name="[red]\x1b[2J")
    listing = slabwise("info", "g.zarr")
    assert "[red]\\x1b[2J  (4, 30, 40) uint16" in listing


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("info missing.zarr", "missing.zarr does not exist"),
        ("info photos", "is not a Zarr store"),
        ("info broken.zarr", "zarr.json is broken"),
        ("convert damaged.zarr old.zarr --overwrite", "damaged.zarr/c/1/0/0 is damaged"),
        ("convert movie.zarr old.zarr", "pass --overwrite"),
        ("convert movie.zarr photos --overwrite", "never replaced"),
        ("convert movie.zarr movie.zarr --overwrite", "the expression reads"),
        ("convert movie.zarr new.zarr --key raw", "has no key 'raw'"),
        ("convert movie.zarr new.zarr --memory lots", "'lots' is not a size"),
        ("convert movie.zarr new.zarr --memory 9 --chunks 999", "raise it with --memory"),
        ("convert movie.zarr new.zarr --chunks a,b", "--chunks takes whole numbers"),
        ("window movie.zarr new.zarr --low 9 --high 1", "low is 9 and high is 1"),
        ("window movie.zarr new.zarr --low 0 --high 1 --dtype byte8", "byte8"),
        ("window movie.zarr new.zarr --dtype u8", "must be one of uint8"),
        ("window movie.zarr new.zarr --percentiles 99", "two rising numbers"),
        ("window movie.zarr new.zarr --per t", "name them with --axes"),
        ("select movie.zarr new.zarr --take 0", "needs AXIS=WHAT"),
        ("select movie.zarr new.zarr --take 0=1,4", "index 4 is out of bounds for axis 0"),
        ("select movie.zarr new.zarr --take 0=gone.npy", "gone.npy: No such file"),
        ("stats movie.zarr --percentiles 101", "between 0 and 100"),
        ("demo .", "the demo did not make it"),
    ],
)
def test_a_failure_is_one_line_and_changes_nothing(arguments, message):
    for name in ("movie", "old", "damaged", "broken"):
        write_zarr(f"{name}.zarr", VALUES, (2, 30, 40))
    Path("damaged.zarr/c/1/0/0").write_bytes(b"junk")
    Path("broken.zarr/zarr.json").write_text("{")
    os.mkdir("photos")
    Path("photos/cat.webp").write_text("precious")
    before = snapshot()
    (line,) = slabwise(*arguments.split(), status=1).splitlines()
    assert message in line
    assert snapshot() == before


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
def test_a_write_that_the_system_refuses_midway():
    import resource

    write_zarr("movie.zarr", noise((9, 400, 400)), (1, 400, 400))
    write_zarr("old.zarr", VALUES, (2, 30, 40))
    before = snapshot()

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

    error = slabwise("convert", "movie.zarr", "old.zarr", "--overwrite", status=1, preexec_fn=limit)
    assert "old.zarr: File too large" in error
    assert snapshot() == before


@pytest.mark.parametrize("command", ["info", "stats", "convert", "window", "select", "demo"])
def test_help_has_an_example(command):
    assert f"Example: slabwise {command}" in slabwise(command, "--help")


def test_select_in_an_array_and_in_a_group():
    write_zarr("g.zarr", VALUES, (2, 9, 9), name="calls", dimension_names=["v", "s", "p"])
    keep = np.array([True, False, True, True])
    write_zarr("g.zarr", keep, (3,), name="passed", dimension_names=["v"])
    np.save("ids.npy", [7, 2])
    slabwise("select", "g.zarr", "all.zarr", "--take", "v=passed", "--take", "s=ids.npy")
    assert_same(zarr.open_array("all.zarr/calls")[...], VALUES[keep][:, [7, 2]])
    assert_same(zarr.open_array("all.zarr/passed")[...], keep[keep])
    takes = ["--take=0=passed", "--take=s=5", "--take=-1=::-2"]
    slabwise("select", "g.zarr", "one.zarr", "--key", "calls", *takes)
    assert_same(zarr.open_array("one.zarr")[...], VALUES[keep][:, 5, ::-2])


@pytest.mark.parametrize(
    ("what", "expected"),
    [("002,1", [0, 3]), ("2,1", [2, 1]), ("03", [3]), ("names.txt", [2, 3, 0])],
)
def test_select_tells_names_from_positions(what, expected):
    group = zarr.create_group("g.zarr")
    for key, values in (
        ("sample_id", np.array(["002", "a", "Zoë", "1"], "T")),
        ("n", np.arange(4)),
    ):
        group.create_array(key, data=values, dimension_names=["samples"])
    Path("names.txt").write_bytes("Zoë\r\n1 \r\n\r\n002".encode("utf-16"))
    slabwise("select", "g.zarr", "part.zarr", "--take", f"samples={what}")
    assert zarr.open_array("part.zarr/n")[...].tolist() == expected


def test_stats_per_frame_leave_out_what_is_not_finite():
    values = VALUES.astype("f4")
    values[0, 0, :2], values[3] = (np.nan, np.inf), np.nan
    write_zarr("a.zarr", values, (2, 9, 9))
    rows = json.loads(slabwise("stats", "a.zarr", "--axes", "tyx", "--per", "t", "--json"))
    finite = values[0][np.isfinite(values[0])].astype(float)
    expected = {"t": 0, "count": 1200, "nonfinite": 2, "min": finite.min(), "max": finite.max()}
    expected |= {"mean": finite.mean(), "std": finite.std()}
    expected |= {f"p{q}": np.percentile(finite, q) for q in (1, 50, 99)}
    assert rows[0] == pytest.approx(expected, rel=1e-12)
    assert (rows[3]["nonfinite"], rows[3]["mean"], rows[3]["p50"]) == (1200, None, None)
    write_zarr("b.zarr", VALUES, (2, 9, 9))
    assert f"{VALUES.mean():.7g}" in slabwise("stats", "b.zarr")


@pytest.mark.filterwarnings("ignore:the key .* holds the control character")
def test_other_formats_from_the_command_line():
    values = noise((3, 20, 30))
    for z, plane in enumerate(values):
        sw.asarray(plane).save(f"my planes/z{z}.tif")
    slabwise("convert", "my planes/z{z}.tif", "a.h5", "--target-key", "raw")
    slabwise("convert", "a.h5", "a.nii.gz")
    assert_same(sw.open("a.nii.gz"), values.T)
    sw.asarray(values[0]).save("a.h5", "first\x1b[2J")
    assert "first\\x1b[2J  (20, 30) uint16" in slabwise("info", "a.h5")
    assert "HDF5, shuffle, deflate" in slabwise("info", "a.h5", "--key", "raw")
    assert "NIfTI-1, gzip" in slabwise("info", "a.nii.gz")
    assert "in 3 files" in slabwise("info", "my planes")
    assert "so give --key; its keys are" in slabwise("convert", "a.h5", "b.zarr", status=1)


def test_zoom_and_a_pyramid():
    np.save("a.npy", VALUES)
    slabwise("zoom", "a.npy", "b.h5", "--factor", "1,2,0.5", "--order", 1, "--dtype", "float32")
    assert_same(sw.open("b.h5"), sw.zoom(VALUES, (1, 2, 0.5), order=1, dtype="f4").compute())
    slabwise("zoom", "a.npy", "c.npy", "--shape", "8,60,80", "--labels")
    assert_same(np.load("c.npy"), sw.zoom(VALUES, 2, order=0).compute())
    assert "one of --factor, --shape" in slabwise("zoom", "a.npy", "d.zarr", status=1)
    slabwise("convert", "a.npy", "a.ome.zarr", "--axes", "zyx", "--levels", 2)
    assert "(4, 30, 40), (2, 15, 20)" in slabwise("info", "a.ome.zarr")


def test_from_points_to_a_table_in_which_text_is_no_formula():
    Path("spots.csv").write_text('id;frame;y;x;=note\n0;0;3;4;=1+1\n0;1;5;6;" @a"\n1;1;5;20;-b\n')
    sw.asarray(VALUES, axes="tyx").save("movie.zarr")
    ids = ["--ids", "id", "--id-offset", 1]
    assert "--id-offset 1" in slabwise(
        "balls", "spots.csv", "a.zarr", "--shape", "2,9,9", *ids[:2], status=1
    )
    slabwise("balls", "spots.csv", "ids.zarr", "--like", "movie.zarr", "--radius", 1, *ids)
    slabwise("label", "ids.zarr", "labels.tif", "--threshold", 0.5, "--min-size", 5)
    assert int(sw.open("labels.tif").max()) == 3
    arguments = [
        "measure",
        "ids.zarr",
        "table.csv",
        "--image",
        "movie.zarr",
        "--points",
        "spots.csv",
        *ids,
    ]
    slabwise(*arguments)
    with open("table.csv") as file:
        rows = list(csv.DictReader(file))
    assert [row["'=note"] for row in rows] == ["'=1+1", "'@a", "'-b"]
    assert float(rows[0]["intensity_sum"]) == VALUES[0, [2, 3, 3, 3, 4], [4, 3, 4, 5, 4]].sum()
    assert "--overwrite" in slabwise(*arguments, status=1)


def test_balls_take_numbered_centroids_in_the_order_of_their_image():
    labels = np.zeros((12, 9, 6), "u1")
    labels[10, 4, 1] = 1
    sw.asarray(labels, axes="xyz").save("a.nii")
    slabwise("measure", "a.nii", "table.csv")
    slabwise("balls", "table.csv", "b.npy", "--like", "a.nii", "--radius", 0.5)
    assert_same(np.load("b.npy"), labels > 0)


@pytest.mark.parametrize("command", [["convert", "--dtype", "uint32"], ["select", "--take", "0=:"]])
def test_the_command_can_be_told_of_labels_and_of_space(command):
    np.save("a.npy", VALUES * 10)
    options = ["--labels", "--axes", "zyx", "--spatial", "yx", "--levels", 2]
    slabwise(command[0], "a.npy", "a.ome.zarr", *command[1:], *options)
    small = sw.open("a.ome.zarr", level=1)
    assert (small.kind, small.shape, small.spatial_axes) == ("labels", (4, 15, 20), (1, 2))
    assert not (small.compute() % 10).any()


def test_commands_take_a_palette_s_indices_for_labels():
    classes = np.arange(48, dtype="u1").reshape(6, 8) % 3
    picture = Image.fromarray(classes)
    picture.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    picture.save("mask.png")
    slabwise("zoom", "mask.png", "a.zarr", "--factor", "2", "--labels")
    assert_same(sw.open("a.zarr"), ndimage.zoom(classes, 2, order=0))
    slabwise("select", "mask.png", "b.zarr", "--take", "y=1:3", "--labels")
    assert_same(selected := sw.open("b.zarr"), classes[1:3])
    assert selected.kind == "labels"
    slabwise("measure", "mask.png", "c.csv", "--properties", "area")
    assert Path("c.csv").read_text().split() == ["label,area", "1,16.0", "2,16.0"]


def test_distances_split_objects_and_spots():
    mask = sw.balls([[10, 10], [10, 22]], (21, 33), radius=7).compute()
    sw.asarray(np.uint16(900) * mask, axes="yx", spacing=(2, 2)).save("a.zarr")
    slabwise("distance", "a.zarr", "b.zarr", "--physical")
    assert_same(sw.open("b.zarr"), ndimage.distance_transform_edt(mask, 2).astype("f4"))
    slabwise("split", "a.zarr", "c.zarr", "--threshold", "otsu", "--min-distance", 5)
    assert_same(sw.open("c.zarr"), sw.split_touching(mask, 5).compute())
    assert "2 spots" in slabwise("spots", "a.zarr", "d.csv", "--sigma", 4, "--threshold", 300)
    assert sw.read_points("d.csv")["y"].tolist() == [10, 10]
