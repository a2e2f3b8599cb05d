"""The table of `slabwise measure` keeps its points' text, ids and units."""

import csv
from pathlib import Path

import numpy as np
import pytest
from support import assert_same

import slabwise as sw
from slabwise.cli.main import app


def run(command):
    app(command.split(), standalone_mode=False)


def rows_of(path, delimiter=","):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=delimiter))


def measured(names, rows, ids="rows"):
    """The header and the rows, for points that have these further columns."""
    with open("points.csv", "w", newline="", encoding="utf-8") as file:
        points = ([2, 2 + 4 * i, *row] for i, row in enumerate(rows))
        csv.writer(file).writerows([["y", "x", *names], *points])
    run(f"balls points.csv labels.zarr --shape 5,40 --radius 1 --ids {ids}")
    run(f"measure labels.zarr table.csv --properties area --points points.csv --ids {ids}")
    header, *found = rows_of("table.csv")
    return header, found


def test_carried_cells_keep_their_text():
    cells = ["007", "1e5", "NA", "1,5", "TRUE", "1" * 30, "-5", "+1.50", "5.0", "", "µ", 'a "b"']
    _, found = measured([f"c{i}" for i in range(len(cells))], [cells, ["1"] * len(cells)])
    assert [row[4:] for row in found] == [cells, ["1"] * len(cells)]


def test_any_name_is_carried():
    names = ["self", "a", "a", "area", "area_of_point", "label", "label_of_point", "=a", "'=a"]
    header, (row,) = measured(names, [[f"v{i}" for i in range(len(names))]])
    assert header[4:] == [
        *("self", "a", "a.1", "area_of_point.1", "area_of_point"),
        *("label_of_point.1", "label_of_point", "'=a", "'=a"),
    ]
    assert row == ["1", "5.0", "2.0", "2.0", *(f"v{i}" for i in range(len(names)))]


@pytest.mark.parametrize("text", ["=1+1", "a;=1+1;", "a\t@b\t", "a\n-b\n", 'a;"+b', "-1+A1"])
@pytest.mark.parametrize("is_name", [False, True])
def test_no_separator_starts_a_formula(text, is_name):
    measured([text], [[5]]) if is_name else measured(["note"], [[text]])
    for delimiter in ",;\t":
        cells = [cell for row in rows_of("table.csv", delimiter) for cell in row]
        assert not [cell for cell in cells if cell.lstrip('" ').startswith(tuple("=+-@"))]
    assert text.strip() in [cell.replace("'", "") for row in rows_of("table.csv") for cell in row]


@pytest.mark.parametrize("first", [2**53, 2**63 - 1, 2**64 - 3])
def test_neighbouring_long_ids_find_their_own_points(first):
    _, found = measured(["id", "name"], [[first + 1, "b"], [first, "a"]], "id --id-offset 1")
    assert [[row[0], *row[4:]] for row in found] == [
        [str(first + 1), str(first), "a"],
        [str(first + 2), str(first + 1), "b"],
    ]


def test_rows_are_matched_by_well_and_frame():
    Path("points.csv").write_text("Well,frame,y,x,id,name\n1,0,2,2,7,c\n0,1,2,2,7,b\n0,0,2,2,7,a")
    sw.asarray(np.zeros((2, 2, 5, 5), "u1"), axes=("well", "T", "y", "x")).save("plate.zarr")
    run("balls points.csv labels.zarr --like plate.zarr --radius 1 --ids id")
    run("measure labels.zarr table.csv --points points.csv --ids id")
    assert [row[:2] + row[-1:] for row in rows_of("table.csv")[1:]] == [
        [*"00a"],
        [*"01b"],
        [*"10c"],
    ]


@pytest.mark.parametrize(
    "meta",
    [
        {"axes": "yx", "spacing": 0.5, "units": "um"},
        {"axes": ("X", "Y"), "spacing": (0.5, 500), "units": ("um", "nm")},
        {"axes": "yx", "spacing": 0.5},
        {"spacing": 0.5, "origin": (1, 2)},
    ],
)
def test_physical_centroids_are_not_taken_for_voxels(meta):
    mask = sw.balls([[8, 12]], (20, 20), 0)
    labels = sw.label(mask).with_meta(**meta).save("labels.zarr")
    run("measure labels.zarr table.csv --physical")
    for table in ("table.csv", sw.measure(labels, physical=True)):
        with pytest.raises(ValueError, match='not in voxels; pass coords="world"'):
            sw.balls(table, like=labels)
        assert_same(sw.balls(table, like=labels, radius=0.1, coords="world"), mask.compute())


def test_the_points_keep_their_unit_beside_the_centroids():
    Path("points.csv").write_text("x [nm],y [nm]\n2000,1000\n")
    sw.asarray(np.zeros((9, 9), "u1"), axes="yx", spacing=0.5, units="um").save("image.zarr")
    run("balls points.csv labels.zarr --like image.zarr --coords world --radius 0.6 --ids rows")
    run("measure labels.zarr table.csv --physical --points points.csv --ids rows")
    table = sw.read_points("table.csv")
    assert (table.x[0], table.attrs["units"]["x"]) == (2000, "nanometer")
    table = sw.read_points("table.csv", columns={"y": "centroid-0", "x": "centroid-1"})
    assert (table.x[0], table.attrs["units"]["x"]) == (2, "micrometer")


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("z,y [nm],x [nm]", {"y": "nanometer", "x": "nanometer"}),
        ("z,y [um],x [nm]", {"y": "micrometer", "x": "nanometer"}),
        ("z [um],y [nm],x [nm]", {"z": "micrometer", "y": "nanometer", "x": "nanometer"}),
    ],
)
def test_each_coordinate_of_the_points_keeps_its_own_unit(header, expected):
    Path("points.csv").write_text(f"{header}\n1,1,1\n")
    sw.asarray(np.ones((2, 2, 2), "u1"), axes="zyx", kind="labels").save("labels.zarr")
    run("measure labels.zarr table.csv --points points.csv --ids rows")
    assert sw.read_points("table.csv").attrs["units"] == expected
    in_plane = {role: expected[role] for role in "yx"}
    assert sw.read_points("table.csv", columns={"z": None}).attrs["units"] == in_plane
    in_voxels = {role: f"centroid-{number}" for number, role in enumerate("zyx")}
    assert "units" not in sw.read_points("table.csv", columns=in_voxels).attrs


def test_some_of_the_centroids_keep_their_own_units():
    meta = {"axes": "zyx", "spacing": 2, "units": ("um", "nm", "nm")}
    sw.asarray(np.ones((2, 2, 2), "u1"), kind="labels", **meta).save("labels.zarr")
    run("measure labels.zarr table.csv --physical")
    table = sw.read_points("table.csv", columns={"z": None})
    assert table.attrs["units"] == {"y": "nanometer", "x": "nanometer"}


def test_centroids_come_back_where_z_is_not_space():
    mask = np.zeros((9, 7, 3), "u1")
    mask[6, 2, 1] = 1
    labels = sw.asarray(mask, axes="XYZ", spatial="XY", kind="labels").save("labels.zarr")
    run("measure labels.zarr table.csv")
    assert_same(sw.balls("table.csv", like=labels, radius=0), mask > 0)


def test_a_scan_s_physical_centroids_come_back_without_a_warning():
    mask = np.zeros((9, 7, 3), "u1")
    mask[6, 2, 1] = 1
    scan = sw.asarray(mask, axes="xyz", kind="labels").with_meta(affine=np.diag([-2, 2, 3, 1]))
    labels = scan.save("labels.zarr")
    run("measure labels.zarr table.csv --physical")
    assert_same(sw.balls("table.csv", like=labels, radius=0.5, coords="world"), mask > 0)
